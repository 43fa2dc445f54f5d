//! Resolves a path one name at a time through directory handles, reading each symlink itself
//! instead of letting the kernel follow it.
//!
//! It follows <https://man7.org/linux/man-pages/man7/path_resolution.7.html>, except that it stops
//! where the kernel would leave the root.

use std::borrow::Cow;
use std::path::PathBuf;

use smallvec::SmallVec;

use super::stack::{DirStack, StackLevel};
use super::{Dentry, Dir, Ending, Last, MountTable, RealPath};
use crate::error::{Cause, ErrorKind, OsError};
use crate::vfs::backend::LookupError;
use crate::vfs::path;
use crate::{Access, FileType};

/// The most links followed in one path, as in Linux.
const MAX_LINKS: u32 = 40;

/// The most times that a walk restarts because another thread keeps changing the path's entries.
const MAX_RETRIES: u32 = 40;

type StepName = SmallVec<[u8; 64]>;

/// What to do at a directory that does not exist.
pub(in crate::vfs) enum Missing<'a> {
    Fail,
    /// Call the closure with the directory's path, then continue as if the directory existed and
    /// were empty.
    Assume(&'a mut dyn FnMut(&RealPath<'_>) -> Result<(), Cause>),
    /// Call the closure to create the directory, unless its name comes from a symlink's target.
    Make(&'a mut dyn FnMut(&Dentry<'_>) -> Result<(), Cause>),
}

/// A path or symlink target that has not been fully resolved yet.
struct Pending<'a> {
    text: Cow<'a, [u8]>,
    /// The offset in `text` at which the next name starts.
    at: usize,
    from_link: bool,
}

/// One name of a path.
struct PathStep {
    name: StepName,
    from_link: bool,
    is_last: bool,
}

/// The result of looking up a name that the walk needs to pass through.
enum Found {
    Dir(StackLevel),
    Link(PathBuf),
    /// The entry was replaced between two lookups, so it must be looked up again.
    Changed,
}

pub(super) struct Walker<'a> {
    mounts: &'a MountTable,
    start: Dir<'a>,
    path: &'a [u8],
    retries: u32,
    stack: DirStack<()>,
    /// A stack with the caller's path at the bottom, and the targets of the symlinks being followed
    /// above it.
    pending: SmallVec<[Pending<'a>; 2]>,
    /// How many levels at the end of `stack` do not exist, and were pushed under
    /// [`Missing::Assume`].
    assumed: usize,
    links: u32,
    /// Whether the caller's path, or the target of a symlink at the end of that path, ends in a
    /// slash.
    slash: bool,
}

fn stack_at(start: Dir<'_>) -> DirStack<()> {
    let path = RealPath { parent: start.path, name: b"." };
    let level = StackLevel::new(&path, Some(start.handle.clone()), start.path.state.clone());
    DirStack::new(&path, level, ())
}

impl<'a> Walker<'a> {
    /// Starts a walk of `path`, which must be relative to `start` and not empty.
    pub(super) fn new(mounts: &'a MountTable, start: Dir<'a>, path: &'a [u8]) -> Self {
        let mut pending = SmallVec::new();
        pending.push(Pending { text: path.into(), at: 0, from_link: false });
        let stack = stack_at(start);
        Self { mounts, start, path, retries: 0, stack, pending, assumed: 0, links: 0, slash: false }
    }

    /// Calls `act` on the last entry of the path. See [`MountTable::resolve`].
    pub(super) fn resolve<T>(
        mut self,
        last: Last,
        act: &mut dyn FnMut(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        while let Some(step) = self.next_step() {
            if self.mounts.is_procfs(self.stack.location(), &step.name) {
                return Err(self.leave_to_broker());
            }
            if !step.is_last {
                self.enter(&step, &mut Missing::Fail)?;
                continue;
            }
            let (name, ending) = match &*step.name {
                b"." => (&b"."[..], Ending::Dot),
                b".." => self.leave().map(|()| (&b"."[..], Ending::DotDot))?,
                name => (name, if self.slash { Ending::Slash } else { Ending::Name }),
            };
            let dentry = self.stack.dentry(self.mounts, name, ending)?;
            if name != b"." {
                self.mounts.limits.check_crossing(&dentry)?;
            }
            match finish(&dentry, last, act)? {
                WalkStep::Done(value) => return Ok(value),
                WalkStep::Link(target) => self.follow(name, target)?,
                WalkStep::Changed => self.restart()?,
            }
        }
        Err(OsError::NoEntry.into())
    }

    /// Resolves the whole path, and calls `found` on the result. Every name but the last must be a
    /// directory, or is handled as `missing` says. Under [`Missing::Make`], that also applies to
    /// the last name.
    pub(super) fn traverse<T>(
        mut self,
        mut missing: Missing<'_>,
        found: impl FnOnce(&RealPath<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let making = matches!(missing, Missing::Make(_));
        while let Some(step) = self.next_step() {
            match self.enter(&step, &mut missing) {
                Err(Cause::ResolveAgain) => self.restart()?,
                Err(cause) if !making && self.may_be_file(&step) => {
                    let path = self.stack.real_path(&step.name);
                    match missing {
                        Missing::Assume(show) if cause.is(OsError::NoEntry) => show(&path)?,
                        _ if cause.is(OsError::NotDir) => {}
                        _ => return Err(cause),
                    }
                    return found(&path);
                }
                // `mkdir` returns `EEXIST` if the name is taken, even by a dangling symlink.
                Err(cause) if making && self.blocks_making(&step, &cause) => {
                    return Err(OsError::Exists.into());
                }
                entered => entered?,
            }
        }
        found(&self.stack.real_path(b"."))
    }

    /// Goes back to the start, because the last entry or a directory above it has changed.
    fn restart(&mut self) -> Result<(), Cause> {
        self.retries += 1;
        if self.retries > MAX_RETRIES {
            return Err(Cause::ResolveAgain);
        }
        *self = Self { retries: self.retries, ..Self::new(self.mounts, self.start, self.path) };
        Ok(())
    }

    fn may_be_file(&self, step: &PathStep) -> bool {
        step.is_last && !self.slash
    }

    fn blocks_making(&self, step: &PathStep, cause: &Cause) -> bool {
        let at_end = self.pending.iter().all(|pending| pending.from_link);
        match step.from_link {
            true => cause.is(OsError::NoEntry) || (at_end && !cause.is_refusal()),
            false => at_end && cause.is(OsError::NotDir),
        }
    }

    fn next_step(&mut self) -> Option<PathStep> {
        let pending = self.pending.last_mut()?;
        let text = &pending.text[pending.at..];
        let (name, rest) = path::split_first(text);
        let (name, slash) = (StepName::from_slice(name), name.len() < text.len());
        let from_link = pending.from_link;
        pending.at = pending.text.len() - rest.len();
        if pending.at == pending.text.len() {
            self.pending.pop();
        }
        let is_last = self.pending.is_empty();
        self.slash |= is_last && slash;
        Some(PathStep { name, from_link, is_last })
    }

    /// Enters the directory that `step` names. If `step` names a symlink, queues its target
    /// instead.
    fn enter(&mut self, step: &PathStep, missing: &mut Missing<'_>) -> Result<(), Cause> {
        let name = match &*step.name {
            b"." if step.is_last && self.assumed == 0 => return self.expect_searchable(),
            b"." => return Ok(()),
            b".." => return self.leave(),
            name => name,
        };
        loop {
            let found =
                if self.assumed > 0 { Err(OsError::NoEntry.into()) } else { self.look_up(name) };
            match (found, &mut *missing) {
                (Ok(Found::Dir(level)), _) => {
                    self.stack.push(name, level, ());
                    return Ok(());
                }
                (Ok(Found::Link(target)), _) => return self.follow(name, target),
                (Ok(Found::Changed), _) => self.count_link()?,
                (Err(cause), Missing::Assume(show))
                    if cause.is(OsError::NoEntry) && !self.may_be_file(step) =>
                {
                    let path = self.stack.real_path(name);
                    let level = StackLevel::new(&path, None, path.check_search(FileType::Dir)?);
                    show(&path)?;
                    self.stack.push(name, level, ());
                    self.assumed += 1;
                    return Ok(());
                }
                (Err(cause), Missing::Make(make))
                    if cause.is(OsError::NoEntry) && !step.from_link =>
                {
                    match make(&self.stack.dentry(self.mounts, name, Ending::Name)?) {
                        Err(cause) if !cause.is(OsError::Exists) => return Err(cause),
                        // Another thread may have created the directory first, or may remove it
                        // again. Look it up once more, without a second attempt to create it.
                        _ => return self.enter(step, &mut Missing::Fail),
                    }
                }
                (Err(cause), _) => return Err(cause),
            }
        }
    }

    fn look_up(&mut self, name: &[u8]) -> Result<Found, Cause> {
        let dentry = self.stack.dentry(self.mounts, name, Ending::Name)?;
        let opened = match dentry.ending {
            Ending::Mount if dentry.name() != b"." => return Err(OsError::NotDir.into()),
            Ending::Mount => Ok(dentry.dir.clone()),
            _ => dentry.dir.open_dir(name),
        };
        let error = match opened {
            Ok(dir) => {
                self.mounts.limits.check_crossing(&dentry)?;
                let state = dentry.check_search(FileType::Dir)?;
                return Ok(Found::Dir(StackLevel::new(&dentry, Some(dir), state)));
            }
            Err(error) => error,
        };
        if error.is(OsError::NoEntry) {
            // A missing entry has no type, and a pattern such as `name/` denies only directories.
            // Report a refusal only if the name is denied both as a directory and as a file.
            // Otherwise return `ENOENT`.
            dentry.check_search(FileType::Dir).or_else(|_| dentry.check_search(FileType::File))?;
            return Err(error.into());
        }
        dentry.check_search(FileType::File)?;
        if !matches!(error, LookupError::ResolveAgain) && !error.is(OsError::NotDir) {
            return Err(error.into());
        }
        match dentry.link_target() {
            Some(target) => Ok(Found::Link(target)),
            None => match dentry.peek()?.file_type {
                FileType::Dir | FileType::Symlink => Ok(Found::Changed),
                _ => Err(OsError::NotDir.into()),
            },
        }
    }

    /// Fails if the current directory cannot be searched. Linux looks up `.` and `..` like any
    /// other name, so they need search permission too.
    fn expect_searchable(&mut self) -> Result<(), Cause> {
        self.stack.dentry(self.mounts, b".", Ending::Dot)?.expect_searchable()
    }

    fn leave(&mut self) -> Result<(), Cause> {
        if self.assumed > 0 {
            self.assumed -= 1;
        } else if self.stack.depth() > 0 {
            self.expect_searchable()?;
        }
        let limits = self.mounts.limits;
        if limits.in_root && self.stack.depth() == 0 {
            return Ok(());
        } else if limits.no_xdev && !self.stack.location().is_empty() {
            limits.check_crossing(&self.stack.dentry(self.mounts, b".", Ending::Dot)?)?;
        }
        if self.stack.pop().is_some() {
            return Ok(());
        } else if limits.beneath {
            return Err(OsError::CrossDevice.into());
        }
        if self.mounts.is_view {
            self.expect_searchable()?;
            // In a command's view, `..` can leave a top-level mount. Rebuild the stack with every
            // level down to the parent, so that the next `..` is a plain pop. The levels are opened
            // only when needed.
            let parent = path::split_last(self.stack.location()).0.to_vec();
            let (top, rest) = self.mounts.start_absolute(&parent)?;
            self.stack = stack_at(top);
            for name in path::names(rest) {
                let dir = self.stack.real_path(name);
                let level = StackLevel::new(&dir, None, dir.state_as(FileType::Dir));
                self.stack.push(name, level, ());
            }
        }
        if self.mounts.rooted { Ok(()) } else { Err(Cause::ESCAPE) }
    }

    #[cold]
    fn leave_to_broker(&self) -> Cause {
        let parts = self.pending.iter().rev().map(|pending| &pending.text[pending.at..]);
        let rest = parts.chain(self.slash.then_some(&b"."[..])).collect::<Vec<_>>().join(&b'/');
        Cause::InProcfs(rest)
    }

    /// Follows the symlink `name` in the current directory, by queueing its `target` to be resolved
    /// next.
    fn follow(&mut self, name: &[u8], target: PathBuf) -> Result<(), Cause> {
        let link = self.stack.real_path(name);
        link.check_search(FileType::Symlink)?;
        if link.restrictions().no_symlinks {
            return Err(Cause::new(ErrorKind::SymlinkRefused, "the path holds a symlink"));
        }
        let limits = self.mounts.limits;
        if limits.no_symlinks {
            return Err(OsError::Loop.into());
        }
        #[cfg(target_os = "linux")]
        {
            let link = self.stack.dentry(self.mounts, name, Ending::Name)?;
            if self.pending.is_empty() {
                super::sticky::check(&link, FileType::Symlink)?;
            }
            super::limits::check_mount_follows(&link)?;
        }
        self.count_link()?;
        let text = path::parse(&target)?;
        let mut rest = &*text;
        if path::is_absolute(rest) && limits.in_root {
            rest = Some(path::skip_slashes(rest)).filter(|rest| !rest.is_empty()).unwrap_or(b".");
            self.stack = stack_at(self.start);
        } else if path::is_absolute(rest) && (limits.beneath || limits.no_xdev) {
            return Err(OsError::CrossDevice.into());
        } else if path::is_absolute(rest) {
            let top;
            (top, rest) = self.mounts.start_absolute(rest)?;
            self.stack = stack_at(top);
        }
        self.pending.push(Pending { text: rest.to_vec().into(), at: 0, from_link: true });
        Ok(())
    }

    /// Counts one symlink, and fails with `ELOOP` past the limit. A repeated lookup of an entry
    /// that changed counts too, so that no race can keep a walk running forever.
    fn count_link(&mut self) -> Result<(), Cause> {
        self.links += 1;
        if self.links > MAX_LINKS { Err(OsError::Loop.into()) } else { Ok(()) }
    }
}

enum WalkStep<T> {
    Done(T),
    Link(PathBuf),
    Changed,
}

/// Calls `act` on the last entry of the path, unless it is a symlink that must be followed.
fn finish<T>(
    dentry: &Dentry<'_>,
    last: Last,
    act: &mut dyn FnMut(&Dentry<'_>) -> Result<T, Cause>,
) -> Result<WalkStep<T>, Cause> {
    // Linux checks search permission on the directory first. Check it here, because `act` may
    // reject a trailing `.` or slash without making any system call.
    if matches!(dentry.ending, Ending::Dot | Ending::Slash) {
        dentry.expect_searchable()?;
    }
    let follows =
        last.follows(dentry.ending) && !(dentry.ending == Ending::Name && dentry.is_masked());
    // Follow a symlink without calling `act` in two cases. A trailing slash always refers to the
    // symlink's target. And a `Policy::rule` closure must be asked only about the target, whereas
    // `act` would ask it about the symlink.
    if follows
        && (dentry.ending == Ending::Slash || dentry.restrictions().has_closures())
        && let Some(target) = dentry.link_target()
    {
        return Ok(WalkStep::Link(target));
    }
    let mut attempt = || {
        if follows && dentry.ending == Ending::Slash && !dentry.stat(Access::Inspect)?.is_dir() {
            return Err(OsError::NotDir.into());
        }
        act(dentry)
    };
    match attempt() {
        // `act` found a symlink, or was refused at this name. If the name is a symlink to follow,
        // ignore the refusal: the policy check on the symlink's target decides instead.
        Err(cause) if matches!(cause, Cause::ResolveAgain) || cause.is_refusal() => {
            match (follows.then(|| dentry.link_target()).flatten(), cause) {
                (Some(target), _) => Ok(WalkStep::Link(target)),
                (None, Cause::ResolveAgain) => Ok(WalkStep::Changed),
                (None, cause) => Err(cause),
            }
        }
        result => result.map(WalkStep::Done),
    }
}
