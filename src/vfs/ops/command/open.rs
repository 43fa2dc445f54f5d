//! `open`, with a command's own flags.

use std::os::fd::OwnedFd;

use rustix::fs::OFlags;

use super::create::{NewEntry, create_entry};
use super::{Intent, Pinned, Umask};
use crate::error::{Cause, OsError};
use crate::vfs::backend::disk::raw;
use crate::vfs::resolve::{Components, Dentry, Ending, Last, Reading, WalkLimits, sticky};
use crate::vfs::{At, Context, Follow, Vfs, path};
use crate::{FileType, Permissions};

/// The arguments of `open`, and the umask of its caller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenHow {
    pub(crate) flags: OFlags,
    pub(crate) mode: u32,
    pub(crate) umask: Umask,
    pub(crate) limits: OpenLimits,
}

/// The restrictions that a caller of `openat2` can request, which `open` does not have.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OpenLimits {
    pub(crate) walk: WalkLimits,
    /// The path must not lead through a link such as `/proc/self/fd/3`.
    pub(crate) no_magic_links: bool,
    pub(crate) only_regular: bool,
}

impl OpenHow {
    fn permissions(self) -> Permissions {
        Permissions::from_mode(self.mode).safe_for(FileType::File)
    }
}

#[allow(clippy::large_enum_variant, reason = "it is returned once, and never stored")]
pub(crate) enum OpenOutcome {
    /// A regular file or a directory, open with the flags that were asked for.
    Open(OwnedFd),
    /// An existing entry that has passed the policy check but is not open yet. The caller opens it
    /// in the way that its type requires.
    Pinned(Pinned),
}

impl Context<'_> {
    /// Opens or creates the file at `at`. `how` must not include `O_TMPFILE`.
    pub(crate) fn open_for_command(
        &self,
        at: At<'_>,
        follow: Follow,
        how: OpenHow,
    ) -> Result<OpenOutcome, Cause> {
        if how.limits.walk == WalkLimits::default() {
            return self.open_or_create(at, follow, how);
        }
        let mut limited = Vfs::clone(self.vfs);
        limited.mounts.limits = how.limits.walk;
        self.on(&limited.into(), |cx| match at {
            // Resolve an absolute path as relative to `/`. Otherwise the resolver would start at
            // the innermost mount, and `RESOLVE_NO_XDEV` would miss the mount points on the way.
            At::Path(_, path) if how.limits.walk.no_xdev && path.has_root() => {
                let relative = [b".", &*path::to_bytes(path)].concat();
                cx.open_or_create(cx.at(path::as_path(&relative)), follow, how)
            }
            _ => cx.open_or_create(at, follow, how),
        })
    }

    fn open_or_create(
        &self,
        at: At<'_>,
        follow: Follow,
        how: OpenHow,
    ) -> Result<OpenOutcome, Cause> {
        let intent = Intent::of_open(how.flags);
        if !how.flags.contains(OFlags::CREATE) {
            return self.resolve(at, follow.last(), Components::Many, |dentry| {
                match (intent == Intent::Read).then(|| open_directly(dentry, how.flags)).flatten() {
                    Some(opened) => opened.map(OpenOutcome::Open),
                    None => {
                        self.pin_entry(dentry, follow, intent, how.flags).map(OpenOutcome::Pinned)
                    }
                }
            });
        }
        let last = if follow == Follow::Yes { Last::Create } else { Last::Entry };
        let is_exclusive = how.flags.contains(OFlags::EXCL);
        self.resolve(at, last, Components::Many, |dentry| {
            // Linux refuses to create `name/`, whether or not the name exists.
            if dentry.ending == Ending::Slash {
                return Err(OsError::IsDir.into());
            }
            if !is_exclusive {
                match self.pin_entry(dentry, follow, intent, how.flags) {
                    Err(cause) if cause.is(OsError::NoEntry) => {}
                    Ok(existing) if existing.file_type().is_symlink() => {
                        return Ok(OpenOutcome::Pinned(existing));
                    }
                    existing => {
                        let existing = existing?;
                        return sticky::check(dentry, existing.file_type())
                            .map(|()| OpenOutcome::Pinned(existing));
                    }
                }
            }
            let new = NewEntry::File { is_readable: intent.reads() };
            let created = create_entry(dentry, new, |dir, name| {
                let create = |mode| Ok(raw::create(dir, name, how.flags, mode)?);
                how.umask.create(how.permissions(), dir, name, create)
            });
            match created {
                Err(cause) if cause.is(OsError::Exists) && !is_exclusive => {
                    Err(Cause::ResolveAgain)
                }
                created => created.map(OpenOutcome::Open),
            }
        })
    }
}

/// Opens a regular file or a directory for reading in one step, without first pinning it with an
/// `O_PATH` descriptor. Returns `None` if the caller must pin the entry instead.
fn open_directly(dentry: &Dentry<'_>, flags: OFlags) -> Option<Result<OwnedFd, Cause>> {
    let expected = if flags.contains(OFlags::DIRECTORY) { FileType::Dir } else { FileType::File };
    // A rule's closure is asked only about entries that exist and whose type is known, which
    // requires pinning the entry first.
    if dentry.restrictions().has_closures() {
        return None;
    }
    match dentry.authorize(Reading, expected).ok()?.open_ordinary(flags)? {
        Ok(file) => {
            let device = rustix::fs::fstat(&file).ok()?.st_dev;
            (!raw::is_on_procfs(&file, device).ok()?).then_some(Ok(file))
        }
        Err(error) => Some(Err(error.into())),
    }
}

impl Pinned {
    /// Opens an unnamed file in this directory, as `open` with `O_TMPFILE` does.
    pub(crate) fn create_unnamed(&self, how: OpenHow) -> Result<OwnedFd, Cause> {
        let dir = self.directory_to_write_in()?;
        how.umask.create_unnamed(how.permissions(), |mode| dir.create_unnamed(how.flags, mode))
    }
}
