//! Looking up, making, moving and removing names.
//!
//! Where several things are wrong, Linux reports the one that it meets first. The order of the
//! checks in each function here is therefore part of its behaviour.

use std::io;

#[cfg(feature = "testing")]
use super::log::LoggedChange;
use super::user::Need;
use super::volume::VolumeState;
use crate::Permissions;
use crate::error::OsError;
use crate::tree::{Body, Ino, NAME_COST, Owner};
use crate::vfs::backend::{Create, Open, Replace};

const NAME_MAX: usize = 255;
const SETGID: u32 = 0o2000;

/// A name in a directory.
#[derive(Clone, Copy)]
pub(super) struct DirName<'a> {
    pub(super) dir: Ino,
    pub(super) name: &'a [u8],
}

fn refuse_if(wrong: bool, errno: OsError) -> io::Result<()> {
    if wrong { Err(errno.into()) } else { Ok(()) }
}

impl VolumeState {
    fn masked(&self, mode: u32) -> Permissions {
        Permissions::from_mode(self.user.masked(mode))
    }

    /// Creates an inode with no name, which takes the group of `dir` if `dir` is setgid.
    fn add(&mut self, dir: Ino, body: Body, permissions: Permissions) -> io::Result<Ino> {
        let (dir, ids) = (self.tree.get(dir)?, self.user.ids);
        let gid = if dir.permissions.mode() & SETGID == 0 { ids.gid } else { dir.owner.gid };
        self.tick();
        let ino = self.tree.add(body, permissions);
        self.tree.edit(ino, |inode| inode.owner = Owner { gid, ..ids });
        #[cfg(feature = "testing")]
        self.record_inode(ino, LoggedChange::New);
        Ok(ino)
    }

    /// `None` if the name is free to be made.
    fn look_up(&self, at: DirName<'_>) -> io::Result<Option<Ino>> {
        // As on disk, no name from the resolver is trusted to stay in its directory.
        refuse_if(at.name == b".." || at.name.contains(&b'/'), OsError::Loop)?;
        self.require(at.dir, Need::Search)?;
        if at.name == b"." {
            return Ok(Some(at.dir));
        }
        let dir = self.tree.get(at.dir)?;
        refuse_if(dir.nlink == 0 || at.name.is_empty(), OsError::NoEntry)?;
        refuse_if(at.name.len() > NAME_MAX, OsError::NameTooLong)?;
        Ok(dir.children()?.get(at.name).map(|&(ino, _)| ino))
    }

    pub(super) fn find(&self, at: DirName<'_>) -> io::Result<Ino> {
        Ok(self.look_up(at)?.ok_or(OsError::NoEntry)?)
    }

    /// [`Self::find`], where a link will not do.
    pub(super) fn find_target(&self, at: DirName<'_>) -> io::Result<Ino> {
        let ino = self.find(at)?;
        refuse_if(self.tree.get(ino)?.body.file_type().is_symlink(), OsError::Loop)?;
        Ok(ino)
    }

    fn expect_free(&self, at: DirName<'_>) -> io::Result<()> {
        refuse_if(self.look_up(at)?.is_some(), OsError::Exists)?;
        self.require(at.dir, Need::Write)
    }

    pub(super) fn create(
        &mut self,
        at: DirName<'_>,
        body: Body,
        permissions: Permissions,
    ) -> io::Result<Ino> {
        self.expect_free(at)?;
        self.admit(NAME_COST + body.cost())?;
        let ino = self.add(at.dir, body, permissions)?;
        self.tree.link(at.dir, at.name, ino);
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::Link(at.into()));
        Ok(ino)
    }

    pub(super) fn create_dir(&mut self, at: DirName<'_>, mode: u32) -> io::Result<()> {
        let inherited = self.tree.get(at.dir)?.permissions.mode() & SETGID;
        self.create(at, Body::empty_dir(at.dir), self.masked((mode & 0o1777) | inherited)).map(drop)
    }

    pub(super) fn create_unnamed(&mut self, dir: Ino, mode: u32) -> io::Result<Ino> {
        self.require(dir, Need::Search)?;
        self.require(dir, Need::Write)?;
        self.add(dir, Body::File(Default::default()), self.masked(mode))
    }

    pub(super) fn open(&mut self, at: DirName<'_>, how: Open) -> io::Result<Ino> {
        let ino = match (self.look_up(at)?, how.create) {
            (None, Create::No) => return Err(OsError::NoEntry.into()),
            // The mode of a new file does not bind the call that makes it.
            (None, _) => {
                return self.create(
                    at,
                    Body::File(Default::default()),
                    self.masked(how.permissions),
                );
            }
            (Some(_), Create::New) => return Err(OsError::Exists.into()),
            (Some(ino), _) => ino,
        };
        let file_type = self.tree.get(ino)?.body.file_type();
        refuse_if(file_type.is_symlink(), OsError::Loop)?;
        refuse_if(file_type.is_dir() && how.write, OsError::IsDir)?;
        if how.read {
            self.require(ino, Need::Read)?;
        }
        if how.write {
            self.require(ino, Need::Write)?;
        }
        if how.truncate {
            self.set_len(ino, 0);
        }
        Ok(ino)
    }

    pub(super) fn link(&mut self, ino: Ino, to: DirName<'_>) -> io::Result<()> {
        self.expect_free(to)?;
        refuse_if(self.tree.get(ino)?.is_dir(), OsError::NotPermitted)?;
        self.admit(NAME_COST)?;
        self.tick();
        self.tree.link(to.dir, to.name, ino);
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::Link(to.into()));
        Ok(())
    }

    pub(super) fn remove_file(&mut self, at: DirName<'_>) -> io::Result<()> {
        let ino = self.find(at)?;
        refuse_if(at.name == b".", OsError::IsDir)?;
        self.may_remove(at.dir, ino, false)?;
        self.remove(at, ino)?;
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::Unlink(at.into()));
        Ok(())
    }

    pub(super) fn remove_dir(&mut self, at: DirName<'_>) -> io::Result<()> {
        let ino = self.find(at)?;
        refuse_if(at.name == b".", OsError::Invalid)?;
        self.may_remove(at.dir, ino, true)?;
        self.remove(at, ino)?;
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::Unlink(at.into()));
        Ok(())
    }

    fn may_remove(&self, dir: Ino, ino: Ino, as_dir: bool) -> io::Result<()> {
        self.require(dir, Need::Write)?;
        let wrong_type = if as_dir { OsError::NotDir } else { OsError::IsDir };
        refuse_if(self.tree.get(ino)?.is_dir() != as_dir, wrong_type)
    }

    fn remove(&mut self, at: DirName<'_>, ino: Ino) -> io::Result<()> {
        if let Body::Dir { children, .. } = &self.tree.get(ino)?.body {
            refuse_if(!children.is_empty(), OsError::NotEmpty)?;
        }
        self.tick();
        self.tree.unlink(at.dir, at.name, ino);
        self.collect(ino);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        from: DirName<'_>,
        to: DirName<'_>,
        how: Replace,
    ) -> io::Result<()> {
        self.require(from.dir, Need::Search)?;
        self.require(to.dir, Need::Search)?;
        refuse_if(from.name == b".", OsError::Busy)?;
        refuse_if(
            to.name == b".",
            if how == Replace::No { OsError::Exists } else { OsError::Busy },
        )?;
        let (moved, replaced) = (self.find(from)?, self.look_up(to)?);
        refuse_if(how == Replace::No && replaced.is_some(), OsError::Exists)?;

        let is_dir = self.tree.get(moved)?.is_dir();
        let leaves = from.dir != to.dir;
        refuse_if(leaves && is_dir && self.tree.is_within(to.dir, moved), OsError::Invalid)?;
        let onto_ancestor = |old| leaves && self.tree.is_within(from.dir, old);
        refuse_if(replaced.is_some_and(onto_ancestor), OsError::NotEmpty)?;
        if replaced == Some(moved) {
            return Ok(());
        }

        self.require(from.dir, Need::Write)?;
        match replaced {
            Some(old) => self.may_remove(to.dir, old, is_dir)?,
            None => self.require(to.dir, Need::Write)?,
        }
        if leaves && is_dir {
            // Its `..` changes.
            self.require(moved, Need::Write)?;
        }
        match replaced {
            Some(old) => self.remove(to, old)?,
            None => _ = self.tick(),
        }
        self.tree.unlink(from.dir, from.name, moved);
        self.tree.link(to.dir, to.name, moved);
        #[cfg(feature = "testing")]
        self.record(moved, || LoggedChange::Rename { from: from.into(), to: to.into(), replaced });
        Ok(())
    }
}
