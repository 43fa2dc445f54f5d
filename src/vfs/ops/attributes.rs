//! Changing permissions, times and owners.

use std::io;

use super::hard_links::{OldContents, pin_unshared, unshare};
use crate::error::Cause;
use crate::vfs::backend::Node;
use crate::vfs::resolve::{Components, Last, Writing};
use crate::vfs::{At, Context};
use crate::{Access, FileTimes, FileType, Metadata, Operation, Permissions};

/// A new value for part of an inode's metadata.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Attribute {
    /// New permission bits. Setuid and setgid are dropped unless the inode is a directory.
    Permissions(Permissions),
    Times(FileTimes),
    Owner {
        uid: Option<u32>,
        gid: Option<u32>,
    },
}

impl Attribute {
    pub(super) fn operation(self) -> Operation {
        match self {
            Self::Permissions(_) => Operation::SetPermissions,
            Self::Times(_) => Operation::SetTimes,
            Self::Owner { .. } => Operation::Chown,
        }
    }

    pub(super) fn set_on(self, node: &dyn Node, file_type: FileType) -> io::Result<()> {
        match self {
            Self::Permissions(permissions) => node.set_permissions(permissions.safe_for(file_type)),
            Self::Times(times) => node.set_times(times),
            Self::Owner { uid, gid } => {
                // `chown` treats an ID of -1 as "leave unchanged".
                let [uid, gid] = [uid, gid].map(|id| id.filter(|&id| id != u32::MAX));
                node.set_owner(uid, gid)
            }
        }
    }
}

impl Context<'_> {
    /// Sets `attribute` on the file at `at`, following symlinks.
    pub(crate) fn set_attr(&self, at: At<'_>, attribute: Attribute) -> Result<(), Cause> {
        self.set_attr_if(at, attribute, |_| true)
    }

    /// Like [`Self::set_attr`], but changes a symlink itself instead of its target. A symlink has
    /// no permissions to change.
    pub(crate) fn set_link_attr(&self, at: At<'_>, attribute: Attribute) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Keep, Components::One, |dentry| {
            let seen = dentry.stat(Access::Write)?;
            let authorized = dentry.authorize(Writing, seen.file_type)?;
            // If the first iteration replaces a hard-linked file with a private copy, the second
            // changes that copy.
            for _ in 0..2 {
                let node = authorized.apply(|dir, name| dir.pin_entry(name))?;
                let found = node.metadata()?;
                if found.file_type != seen.file_type {
                    break;
                } else if !unshare(self.mounts(), dentry, &found, OldContents::KeepWithOwner)? {
                    return Ok(attribute.set_on(&*node, found.file_type)?);
                }
            }
            Err(Cause::ResolveAgain)
        })
    }

    /// Like [`Self::set_attr`], but first passes the entry's metadata to `is_expected`. If that
    /// returns `false`, nothing is changed, and the path is resolved again as if another process
    /// had replaced the entry.
    pub(crate) fn set_attr_if(
        &self,
        at: At<'_>,
        attribute: Attribute,
        is_expected: impl Fn(&Metadata) -> bool,
    ) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Follow, Components::Many, |dentry| {
            let (node, found) = pin_unshared(self.mounts(), dentry, &is_expected)?;
            Ok(attribute.set_on(&*node, found.file_type)?)
        })
    }
}
