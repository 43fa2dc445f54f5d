//! What the resolver hands to an operation: a name in an open directory, and the verdicts on it.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Mount, View};
use crate::error::{Cause, OsError};
use crate::vfs::backend::DirRef;
use crate::vfs::path;
use crate::vfs::policy::{Effect, Rights, Standing};
use crate::{Access, FileType, Metadata};

/// How a path ends. The kernel treats each way differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Name,
    /// A name and a slash.
    Slash,
    /// `.`, or a top's own absolute path.
    Dot,
    DotDot,
    /// The name of a mount.
    Mount,
}

/// A real location, which need not exist.
#[derive(Clone, Debug)]
pub(crate) struct Site<'a> {
    pub(crate) mount: Cow<'a, Arc<Mount>>,
    /// The location of the directory that `name` is in.
    pub(super) parent: Cow<'a, [u8]>,
    /// Of that directory.
    pub(super) standing: Cow<'a, Standing>,
    /// One name, or `.` for that directory itself. Under [`Reach::Path`](super::Reach::Path) it
    /// may be a plain path.
    pub(crate) name: Cow<'a, [u8]>,
}

impl<'a> Site<'a> {
    /// `name` at the top of `mount`.
    #[inline]
    pub(crate) fn in_mount(mount: &'a Arc<Mount>, name: &'a [u8]) -> Self {
        Self {
            mount: Cow::Borrowed(mount),
            parent: Cow::Borrowed(&mount.location),
            standing: Cow::Borrowed(&mount.rights.standing),
            name: Cow::Borrowed(name),
        }
    }

    /// The same directory, with another name.
    pub(crate) fn sibling<'b>(&'b self, name: &'b [u8]) -> Site<'b> {
        Site {
            mount: Cow::Borrowed(&self.mount),
            parent: Cow::Borrowed(&self.parent),
            standing: Cow::Borrowed(&self.standing),
            name: Cow::Borrowed(name),
        }
    }

    pub(crate) fn to_owned(&self) -> Site<'static> {
        Site {
            mount: Cow::Owned(Arc::clone(&self.mount)),
            parent: self.parent.to_vec().into(),
            standing: Cow::Owned(Standing::clone(&self.standing)),
            name: self.name.to_vec().into(),
        }
    }

    #[inline]
    pub(crate) fn rights(&self) -> &Rights {
        &self.mount.rights
    }

    /// The absolute location.
    pub(crate) fn location(&self) -> Vec<u8> {
        path::join(&self.parent, &self.name)
    }

    /// The plain path from the mount's root; empty for that root.
    pub(crate) fn within(&self) -> Vec<u8> {
        path::skip_slashes(&self.location()[self.mount.location.len()..]).to_vec()
    }

    /// How this entry stands with the patterns, if it is of the given type.
    #[inline]
    pub(crate) fn standing_as(&self, file_type: FileType) -> Standing {
        let mut standing = Standing::clone(&self.standing);
        self.rights().patterns.advance(&mut standing, &self.name, file_type.is_dir());
        standing
    }

    /// Whether the handle may do this to an entry of this type here.
    #[inline(always)]
    pub(crate) fn judge(&self, access: Access, file_type: FileType) -> Result<(), Cause> {
        let rights = self.rights();
        if rights.patterns.is_empty() {
            return rights.judge(access, &self.standing, || self.within());
        }
        rights.judge(access, &self.standing_as(file_type), || self.within())
    }

    /// Whether a path may pass through an entry of this type here. Gives the entry's standing.
    #[inline]
    pub(crate) fn judge_passage(&self, file_type: FileType) -> Result<Standing, Cause> {
        let standing = self.standing_as(file_type);
        match standing.barred() {
            Some((Effect::Deny, name)) => Err(Cause::rule("it is denied by", name)),
            _ => Ok(standing),
        }
    }

    /// Whether a new entry of this type may appear here.
    ///
    /// A symlink may not stand where a pattern expects a directory: as `.git`, it would lead the
    /// host's own tools to a `hooks` that no rule covers.
    pub(crate) fn judge_arrival(&self, file_type: FileType) -> Result<(), Cause> {
        self.judge(Access::Write, file_type)?;
        if file_type.is_symlink() {
            let as_dir = self.standing_as(FileType::Dir);
            let barred = as_dir.barred().map(|(_, name)| name);
            if let Some(name) = barred.or_else(|| self.rights().patterns.leading_through(&as_dir)) {
                return Err(Cause::rule("a symlink there would lead round", name));
            }
        }
        Ok(())
    }

    /// [`Self::judge_arrival`] for an entry that exists under another name.
    ///
    /// A process that takes no turns with this handle could swap that entry for a directory or a
    /// link at the last moment. So nothing at all arrives where a pattern names a directory.
    pub(crate) fn judge_transfer(&self, file_type: FileType) -> Result<(), Cause> {
        self.judge_arrival(file_type)?;
        match self.rights().patterns.naming(&self.standing, &self.standing_as(FileType::Dir)) {
            Some(name) => Err(Cause::rule("that name is kept for a directory by", name)),
            None => Ok(()),
        }
    }

    /// Whether a mount lies at or beneath this entry, which then cannot go away.
    pub(crate) fn holds_mount(&self, view: &View) -> bool {
        view.has_mount_under(&self.parent, &self.name)
    }

    /// The mount that covers this entry.
    #[inline]
    pub(crate) fn covered_by<'v>(&self, view: &'v View) -> Option<&'v Arc<Mount>> {
        if view.others.is_empty() {
            return None;
        }
        view.mounts_in(&self.parent).find(|(name, _)| **name == *self.name).map(|(_, mount)| mount)
    }
}

/// A site, with the handle of the directory that it is in.
#[derive(Debug)]
pub(crate) struct Place<'a> {
    pub(crate) dir: Cow<'a, DirRef>,
    pub(crate) site: Site<'a>,
    pub(crate) ending: Ending,
}

impl<'a> std::ops::Deref for Place<'a> {
    type Target = Site<'a>;

    fn deref(&self) -> &Site<'a> {
        &self.site
    }
}

impl<'a> Place<'a> {
    /// `site` in `dir`, or the root of the mount that covers it.
    #[inline]
    pub(crate) fn new(view: &'a View, dir: &'a DirRef, site: Site<'a>, ending: Ending) -> Self {
        match site.covered_by(view) {
            Some(mount) => Self::root_of(mount),
            None => Self { dir: Cow::Borrowed(dir), site, ending },
        }
    }

    pub(crate) fn root_of(mount: &'a Arc<Mount>) -> Self {
        let site = Site::in_mount(mount, b".");
        Self { dir: Cow::Borrowed(&mount.dir), site, ending: Ending::Mount }
    }

    pub(crate) fn to_owned(&self) -> Place<'static> {
        let dir = Cow::Owned(DirRef::clone(&self.dir));
        Place { dir, site: self.site.to_owned(), ending: self.ending }
    }

    /// Whether this is an entry of `dir`, rather than `dir` itself.
    pub(crate) fn is_entry(&self) -> bool {
        matches!(self.ending, Ending::Name | Ending::Slash)
    }

    /// The entry's own metadata, if the handle may do `access` to it. Whatever is missing or
    /// unreadable is judged as a file, so that a refusal does not tell whether a name exists.
    #[inline(always)]
    pub(crate) fn examine(&self, access: Access) -> Result<Metadata, Cause> {
        let found = self.dir.metadata(&self.name);
        self.judge(access, found.as_ref().map_or(FileType::File, |found| found.file_type))?;
        Ok(found?)
    }

    /// [`Self::examine`] for an operation that follows links: a link is left to the resolver.
    #[inline(always)]
    pub(crate) fn examine_target(&self, access: Access) -> Result<Metadata, Cause> {
        match self.examine(access)? {
            found if found.is_symlink() => Err(OsError::Loop.into()),
            found => Ok(found),
        }
    }

    /// Refuses to change `found`, which was opened here, if the handle spares files with other names.
    pub(crate) fn judge_links(&self, found: &Metadata) -> Result<(), Cause> {
        self.rights().judge_links(found)?;
        // If this name has just been removed, the one that is left may be outside.
        if self.rights().no_hard_link_writes && self.dir.metadata(&self.name)?.id != found.id {
            return Err(OsError::Loop.into());
        }
        Ok(())
    }

    /// Fails if no name can be looked up in the directory.
    pub(crate) fn expect_searchable(&self) -> Result<(), Cause> {
        Ok(self.dir.metadata(b".").map(drop)?)
    }

    /// Fails as the kernel does when asked to make a link or file at a path that ends like this.
    pub(crate) fn expect_new_name(&self) -> Result<(), Cause> {
        match self.ending {
            Ending::Name => Ok(()),
            Ending::Slash => {
                self.dir.metadata(&self.name).map_err(Cause::Os).and(Err(OsError::Exists.into()))
            }
            _ => Err(OsError::Exists.into()),
        }
    }
}
