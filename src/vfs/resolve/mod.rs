//! Finds where a path really lands. Every operation comes through [`View::resolve`].
//!
//! The resolver does not check a path for someone else to use. It hands the operation an open
//! directory and a name in it, and the backend never follows that name. If the name turns out to
//! be a link, the operation fails with `ELOOP`, and the resolver reads the link and goes on. So
//! there is no moment at which swapping an entry gains anything.

mod descent;
mod place;
mod trail;
mod view;
mod walker;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::descent::{Descent, Order, Visit};
pub(crate) use self::place::{Ending, Place, Site};
pub(crate) use self::view::{Mount, Role, View};
pub(crate) use self::walker::Missing;
use self::walker::Walker;
use crate::error::OsError;
use crate::error::{Cause, ErrorKind};
use crate::vfs::path;
use crate::{Access, FileType};

/// What to do if the last name is a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Last {
    /// Follow it, as `stat` does.
    Follow,
    /// Follow it only if a slash comes after it, as `lstat` does.
    Keep,
    /// Follow it unless a slash comes after it, as `open` with `O_CREAT` does.
    Create,
    /// Never follow it, as `mkdir`, `unlink` and `rename` do.
    Entry,
}

impl Last {
    fn follows(self, ending: Ending) -> bool {
        match ending {
            Ending::Name => matches!(self, Self::Follow | Self::Create),
            Ending::Slash => matches!(self, Self::Follow | Self::Keep),
            _ => false,
        }
    }
}

/// What an operation can take as a [`Place`]'s name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// A plain path: it uses only the primitives that take one.
    Path,
    /// One name.
    Name,
}

impl View {
    /// Calls `act` on the place where `path` lands.
    ///
    /// `act` judges the place before it changes anything, and reports a link with
    /// [`OsError::Loop`]. After that error or a refusal it may be called again, further on.
    ///
    /// The fast path is inlined whole: after a system call, each return is mispredicted.
    #[inline(always)]
    pub(crate) fn resolve<T>(
        &self,
        path: &Path,
        last: Last,
        reach: Reach,
        mut act: impl FnMut(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let text = path::parse(path)?;
        let (top, rest) = self.start(&text)?;
        if let Some(plain) = self.leapable(top, rest) {
            match leap(top, plain, reach, &mut act) {
                // A refusal judged the spelling, which is not yet known to be the real location.
                Some(Err(cause)) if cause.is(OsError::Loop) || cause.is_refusal() => {}
                Some(result) => return result,
                None => {}
            }
        }
        self.resolve_by_walking(top, rest, last, &mut act)
    }

    /// `path`, if the backend can show in one call that it is spelled as it really is.
    #[inline(always)]
    fn leapable<'p>(&self, top: &Mount, path: &'p [u8]) -> Option<&'p [u8]> {
        path::plain(path).filter(|plain| {
            top.dir.takes_paths()
                && !top.rights.has_closures()
                && (self.others.is_empty()
                    || !self.has_mount_under(&top.location, path::split_first(plain).0))
        })
    }

    fn resolve_by_walking<T>(
        &self,
        top: &Arc<Mount>,
        path: &[u8],
        last: Last,
        act: &mut dyn FnMut(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        Walker::new(self, top, path).resolve(last, &mut |place| {
            // `link/` names what the link points to, even where the kernel would not go there.
            if place.ending == Ending::Slash && !last.follows(place.ending) {
                let mut look = |place: &Place<'_>| place.examine_target(Access::Inspect);
                match Walker::new(self, top, path).resolve(Last::Follow, &mut look) {
                    Err(cause) if cause.kind() == ErrorKind::PathEscapesSandbox => {
                        return Err(cause);
                    }
                    _ => {}
                }
            }
            act(place)
        })
    }

    /// Follows all of `path`, through directories that do not exist as `missing` says.
    pub(crate) fn traverse(
        &self,
        path: &Path,
        missing: Missing<'_>,
    ) -> Result<Site<'static>, Cause> {
        let text = path::parse(path)?;
        let (top, rest) = self.start(&text)?;
        Walker::new(self, top, rest).traverse(missing)
    }

    /// Calls `found` on where `path` lands, or would land if what it lacks were made.
    #[inline]
    pub(crate) fn locate<T>(
        &self,
        path: &Path,
        found: impl FnOnce(&Site<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let text = path::parse(path)?;
        let (top, rest) = self.start(&text)?;
        if let Some(plain) = self.leapable(top, rest).filter(|_| !top.rights.has_rules()) {
            // No link came before the first missing name, and none can come after it.
            match top.dir.pin(plain) {
                Err(error) if !OsError::NoEntry.is(&error) => {}
                _ => return found(&Site::in_mount(top, plain)),
            }
        }
        found(&Walker::new(self, top, rest).traverse(Missing::Imagine(&mut |_| Ok(())))?)
    }
}

/// The fast path: one call takes the place of the walk. `None` leaves the verdict to the walk.
#[inline(always)]
fn leap<T>(
    top: &Arc<Mount>,
    plain: &[u8],
    reach: Reach,
    act: &mut impl FnMut(&Place<'_>) -> Result<T, Cause>,
) -> Option<Result<T, Cause>> {
    let (dir, site) = match path::split_last(plain) {
        (parent, name) if reach == Reach::Name && !parent.is_empty() => {
            let standing = Site::in_mount(top, parent).judge_passage(FileType::Dir).ok()?;
            let dir = top.dir.open_dir(parent).ok()?;
            let parent = path::join(&top.location, parent).into();
            let site = Site { parent, standing: Cow::Owned(standing), ..Site::in_mount(top, name) };
            (Cow::Owned(dir), site)
        }
        _ => (Cow::Borrowed(&top.dir), Site::in_mount(top, plain)),
    };
    Some(act(&Place { dir, site, ending: Ending::Name }))
}
