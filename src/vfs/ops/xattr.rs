//! Extended attributes. Only the `user` namespace is allowed, because the others hold capabilities,
//! ACLs and security labels.

use std::io;

use super::hard_links::pin_unshared;
use crate::error::Cause;
use crate::vfs::backend::Node;
use crate::vfs::lock::Key;
use crate::vfs::policy::{ENTRY_COST, Meter, Quotas};
use crate::vfs::resolve::{Components, Last, Reading};
use crate::vfs::{At, Context};
use crate::{Access, ErrorKind, Operation};

const PREFIX: &[u8] = b"user.";
/// Linux's limits on the length of an attribute's name and value.
const MAX_NAME: usize = 255;
const MAX_VALUE: usize = 64 << 10;

/// A change to one extended attribute. The first field is the attribute's name.
#[derive(Clone, Copy)]
pub(crate) enum Xattr<'a> {
    Set(&'a [u8], &'a [u8]),
    Remove(&'a [u8]),
}

impl Xattr<'_> {
    pub(crate) fn operation(self) -> Operation {
        match self {
            Self::Set(..) => Operation::SetXattr,
            Self::Remove(_) => Operation::RemoveXattr,
        }
    }

    pub(super) fn apply(self, node: &dyn Node, quotas: &Quotas) -> Result<(), Cause> {
        match self {
            Self::Set(name, value) => set(node, checked(name)?, value, quotas),
            Self::Remove(name) if node.remove_xattr(checked(name)?)? => Ok(()),
            Self::Remove(_) => {
                Err(io::Error::new(io::ErrorKind::NotFound, "it has no such attribute").into())
            }
        }
    }
}

impl Context<'_> {
    pub(crate) fn change_xattr(&self, at: At<'_>, change: Xattr<'_>) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Follow, Components::Many, |dentry| {
            let (node, _) = pin_unshared(self.mounts(), dentry, |_| true)?;
            change.apply(&*node, dentry.restrictions().quotas())
        })
    }

    pub(crate) fn get_xattr(&self, at: At<'_>, name: &[u8]) -> Result<Option<Vec<u8>>, Cause> {
        get(self.pin_for_reading(at)?.as_deref(), name)
    }

    pub(crate) fn list_xattrs(&self, at: At<'_>) -> Result<Vec<Vec<u8>>, Cause> {
        list(self.pin_for_reading(at)?.as_deref())
    }

    /// Pins the inode at `at` to read its attributes. Returns `None` if the entry is masked.
    fn pin_for_reading(&self, at: At<'_>) -> Result<Option<Box<dyn Node>>, Cause> {
        self.resolve(at, Last::Follow, Components::Many, |dentry| {
            let file_type = dentry.stat_target(Access::Inspect)?.file_type;
            if dentry.is_masked() {
                return Ok(None);
            }
            let node = dentry.authorize(Reading, file_type)?.pin()?;
            // Check again, because the entry may have been replaced by one of another type, to
            // which other rules apply.
            dentry.check(Access::Read, node.metadata()?.file_type)?;
            Ok(Some(node))
        })
    }
}

pub(super) fn get(node: Option<&dyn Node>, name: &[u8]) -> Result<Option<Vec<u8>>, Cause> {
    let name = checked(name)?;
    Ok(node.map_or(Ok(None), |node| node.get_xattr(name))?)
}

/// Lists the `user.*` attributes, sorted by bytes so that every backend returns the same order.
pub(super) fn list(node: Option<&dyn Node>) -> Result<Vec<Vec<u8>>, Cause> {
    let mut names = node.map_or(Ok(Vec::new()), Node::list_xattrs)?;
    names.retain(|name| name.starts_with(PREFIX));
    names.sort_unstable();
    Ok(names)
}

fn set(node: &dyn Node, name: &[u8], value: &[u8], quotas: &Quotas) -> Result<(), Cause> {
    if value.len() > MAX_VALUE {
        return Err(Cause::new(ErrorKind::InvalidInput, "an attribute holds at most 64 KiB"));
    }
    let size = (name.len() + value.len()) as u64;
    let mut bytes = quotas.reserve(Meter::Bytes, size)?;
    let id = quotas.limits_usage().then(|| node.metadata()).transpose()?.map(|found| found.id);
    let lock = id.map(|id| Key::Size(id).lock());
    // `max_usage` does not measure extended attributes. It charges a fixed `ENTRY_COST` for each
    // entry, so all of a file's attributes together must fit in that amount.
    if lock.is_some() && size + size_of_others(node, name)? > ENTRY_COST {
        let why = "under max_usage, a file's extended attributes hold at most 4,096 bytes in all";
        return Err(Cause::new(ErrorKind::FileTooLarge, why));
    }
    node.set_xattr(name, value)?;
    bytes.spend(size);
    Ok(())
}

fn size_of_others(node: &dyn Node, except: &[u8]) -> Result<u64, Cause> {
    let size =
        |name: &Vec<u8>| Ok((name.len() + node.get_xattr(name)?.unwrap_or_default().len()) as u64);
    list(Some(node))?.iter().filter(|name| *name != except).map(size).sum()
}

fn checked(name: &[u8]) -> Result<&[u8], Cause> {
    let why = if !name.starts_with(PREFIX) || name == PREFIX {
        "only attributes named `user.*` can be used"
    } else if name.len() > MAX_NAME || name.contains(&0) {
        "an attribute's name has at most 255 bytes, and no NUL"
    } else {
        return Ok(name);
    };
    Err(Cause::new(ErrorKind::InvalidInput, why))
}
