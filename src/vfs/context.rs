//! Wraps each public operation with error context and auditing.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Vfs;
use super::resolve::{Components, Dentry, Dir, Last, MountTable, OwnedDentry, RealPath};
use crate::audit::{Record, trace_refusal};
use crate::error::Cause;
use crate::{Error, ErrorKind, Operation, Result};

/// What an operation acts on.
#[derive(Clone, Copy)]
pub(crate) enum At<'a> {
    /// A path and the directory that it starts from, as the `*at` system calls take them.
    Path(Dir<'a>, &'a Path),
    /// An entry that a listing has already resolved. No symlink is followed: an operation that
    /// finds a symlink fails with [`Cause::ResolveAgain`].
    Entry(&'a Dentry<'a>),
}

impl<'a> From<&'a Dentry<'a>> for At<'a> {
    fn from(dentry: &'a Dentry<'a>) -> Self {
        Self::Entry(dentry)
    }
}

/// How errors and audit records describe an operation.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) operation: Operation,
    pub(crate) path: &'a Path,
    pub(crate) destination: Option<&'a Path>,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn new(operation: Operation, path: &'a Path) -> Self {
        Self { operation, path, destination: None }
    }

    pub(crate) fn to(self, destination: &'a Path) -> Self {
        Self { destination: Some(destination), ..self }
    }

    fn to_error(self, cause: Cause) -> Error {
        Error::new(self.operation, self.path, cause).with_destination(self.destination)
    }
}

/// A failure in an operation on a whole tree, with the path of the entry that caused it.
pub(crate) struct TreeFailure {
    pub(crate) path: PathBuf,
    pub(crate) cause: Cause,
}

impl<C: Into<Cause>> From<C> for TreeFailure {
    fn from(cause: C) -> Self {
        Self { path: ".".into(), cause: cause.into() }
    }
}

/// One public operation in progress. The operations themselves are its methods, defined in `ops`.
pub(crate) struct Context<'a> {
    pub(super) vfs: &'a Arc<Vfs>,
    /// The operation's path, as the caller wrote it.
    pub(super) path: &'a Path,
    /// Whether the operation has tried to change anything, and so must get an audit record.
    is_change: Cell<bool>,
    /// The real location that each of the operation's paths resolved to, in order. This is `None`
    /// if there is no audit sink to report them to.
    locations: Option<RefCell<Vec<Option<PathBuf>>>>,
}

impl Vfs {
    /// Runs `work` as one operation, and writes an audit record if it is a change or is refused.
    #[inline(always)]
    pub(crate) fn run<T>(
        self: &Arc<Self>,
        request: Request<'_>,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        let locations = (!self.sinks.is_empty()).then(RefCell::default);
        let context =
            Context { vfs: self, path: request.path, is_change: Cell::new(false), locations };
        let result = work(&context);
        context.finish(request, result)
    }

    /// Like [`Self::run`], for work on the whole tree. The error names the entry at which `work`
    /// stopped.
    pub(crate) fn run_on_tree<T>(
        self: &Arc<Self>,
        operation: Operation,
        work: impl FnOnce(&Context<'_>) -> Result<T, TreeFailure>,
    ) -> Result<T> {
        let path = Path::new(".");
        let context = Context { vfs: self, path, is_change: Cell::new(false), locations: None };
        match work(&context) {
            Ok(value) => context.finish(Request::new(operation, path), Ok(value)),
            Err(TreeFailure { path, cause }) => {
                context.finish(Request::new(operation, &path), Err(cause))
            }
        }
    }
}

#[cfg(all(feature = "exec", target_os = "linux"))]
impl Vfs {
    /// Runs `work` for a command's system call. No audit record is written, because the broker
    /// reports the call. Also returns the real location that each path resolved to.
    pub(crate) fn run_for_command<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> (Result<T, Cause>, Vec<Option<PathBuf>>) {
        crate::ambient::keep_proc_fd_dir();
        let (path, locations) = (Path::new("."), Some(RefCell::default()));
        let context = Context { vfs: self, path, is_change: Cell::new(false), locations };
        (work(&context), context.locations.unwrap_or_default().into_inner())
    }
}

impl<'v> Context<'v> {
    /// Returns `path` as an [`At`] that starts from the sandbox's root.
    #[inline(always)]
    pub(crate) fn at<'a>(&'a self, path: &'a Path) -> At<'a> {
        At::Path(Dir::root_of(self.mounts().root()), path)
    }

    /// Returns the entry for the sandbox's root directory.
    pub(crate) fn root(&self) -> Dentry<'v> {
        Dentry::root_of(self.mounts().root())
    }

    #[inline(always)]
    pub(super) fn mounts(&self) -> &'v MountTable {
        &self.vfs.mounts
    }

    /// Marks the operation as a change, so that it gets an audit record whether it succeeds or
    /// fails. Every operation that can change anything calls this method.
    #[inline]
    pub(crate) fn begin_change(&self) {
        self.is_change.set(true);
    }

    /// Calls `act` on the entry that `at` names. See [`MountTable::resolve`].
    #[inline(always)]
    pub(super) fn resolve<T>(
        &self,
        at: At<'_>,
        last: Last,
        components: Components,
        mut act: impl FnMut(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        match at {
            At::Path(start, path) if self.locations.is_none() => {
                self.mounts().resolve(start, path, last, components, act)
            }
            _ => self.resolve_and_note(at, last, components, &mut act),
        }
    }

    fn resolve_and_note<T>(
        &self,
        at: At<'_>,
        last: Last,
        components: Components,
        act: &mut dyn FnMut(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let (start, path) = match at {
            At::Path(start, path) => (start, path),
            At::Entry(dentry) => return act(dentry),
        };
        let kind = |result: &Result<T, Cause>| result.as_ref().err().map(Cause::kind);
        let mut last_attempt = None;
        let result = self.mounts().resolve(start, path, last, components, |dentry| {
            let result = act(dentry);
            // A name that contains a slash is the caller's whole path, which the resolver's fast
            // path checks before it knows whether the path contains a symlink. If that check
            // refused the path, the path may not be the entry's real location, so do not record it.
            let is_spelling =
                dentry.name().contains(&b'/') && result.as_ref().is_err_and(Cause::is_refusal);
            last_attempt = (!is_spelling).then(|| (dentry.to_record_path(), kind(&result)));
            result
        });
        // Keep the location from the last call of `act` only if the resolver ended with that call's
        // result. Otherwise the entry was a symlink that the resolver then failed to follow, so the
        // location is that of the symlink and not where the path leads.
        let ended = kind(&result);
        let last_attempt =
            last_attempt.filter(|(_, at)| *at == ended && ended != Some(ErrorKind::SymlinkLoop));
        self.note_location(|| last_attempt.map(|(location, _)| location));
        result
    }

    /// Resolves `at` to an owned entry, for an operation that needs two entries at once.
    pub(super) fn entry(&self, at: At<'_>) -> Result<OwnedDentry, Cause> {
        self.resolve(at, Last::Entry, Components::One, |dentry| {
            // Linux returns `EACCES` for an unsearchable directory before it resolves the second
            // path, so do the same.
            dentry.expect_searchable().map(|()| dentry.to_owned_dentry())
        })
    }

    /// Runs `attempt`, an operation on two entries. Repeats it, a limited number of times, while it
    /// fails because an entry changed between the policy check and the system call.
    pub(super) fn retry<T>(&self, attempt: impl Fn() -> Result<T, Cause>) -> Result<T, Cause> {
        const MAX_RETRIES: usize = 40;
        for _ in 0..MAX_RETRIES {
            match attempt() {
                Err(Cause::ResolveAgain) => self.forget_locations(),
                result => return result,
            }
        }
        attempt()
    }

    /// Clears the locations noted so far, for an operation that is starting over.
    pub(crate) fn forget_locations(&self) {
        self.locations.iter().for_each(|all| drop(all.take()));
    }

    /// Runs `work`, a part of this operation, on the other handle `vfs`. The locations that `work`
    /// resolves are added to this operation's audit record.
    pub(super) fn on<T>(&self, vfs: &Arc<Vfs>, work: impl FnOnce(&Context<'_>) -> T) -> T {
        let locations = self.locations.as_ref().map(|_| RefCell::default());
        let other = Context { vfs, path: self.path, is_change: Cell::new(false), locations };
        let result = work(&other);
        for location in other.locations.into_iter().flat_map(RefCell::into_inner) {
            self.note_location(|| location);
        }
        result
    }

    /// Adds `path` to the locations in the audit record. Use this for a path that did not go
    /// through [`Self::resolve`], which notes locations itself.
    pub(super) fn note(&self, path: &RealPath<'_>) {
        self.note_location(|| Some(path.to_record_path()));
    }

    pub(super) fn note_location(&self, location: impl FnOnce() -> Option<PathBuf>) {
        if let Some(locations) = &self.locations {
            locations.borrow_mut().push(location());
        }
    }

    /// Writes an audit record for one entry that an operation on a whole tree has changed.
    pub(crate) fn record_change(
        &self,
        operation: Operation,
        entry: &RealPath<'_>,
    ) -> Result<(), Cause> {
        if self.vfs.sinks.is_empty() {
            return Ok(());
        }
        let path = entry.to_record_path_from(&self.mounts().root().location);
        let record = Record::new(operation, &path, None);
        self.vfs.sinks.record(&record.with_locations(None, &[Some(entry.to_record_path())]))
    }

    /// Writes an audit record for an entry that an operation on a whole tree skipped because of
    /// `error`.
    pub(crate) fn record_skip(&self, error: &Error) -> Result<(), Cause> {
        trace_refusal(error);
        self.vfs.sinks.record(&Record::new(error.operation(), error.path(), Some(error)))
    }

    #[inline(always)]
    fn finish<T>(self, request: Request<'_>, result: Result<T, Cause>) -> Result<T> {
        match result {
            Ok(value) if self.is_change.get() && !self.vfs.sinks.is_empty() => {
                self.record(request, None).map_err(|cause| request.to_error(cause))?;
                Ok(value)
            }
            Ok(value) => Ok(value),
            Err(cause) => Err(self.report_failure(request, cause)),
        }
    }

    /// Converts `cause` to an [`Error`], and writes an audit record if the operation was refused or
    /// was a change. A failed change is recorded because part of it may have taken effect.
    #[cold]
    fn report_failure(self, request: Request<'_>, cause: Cause) -> Error {
        let error = request.to_error(cause);
        trace_refusal(&error);
        if !self.vfs.sinks.is_empty()
            && (error.is_refusal() || self.is_change.get())
            && let Err(Cause::Audit(failure)) = self.record(request, Some(&error))
        {
            return error.with_audit_failure(failure);
        }
        error
    }

    fn record(self, request: Request<'_>, error: Option<&Error>) -> Result<(), Cause> {
        let locations = self.locations.map(RefCell::into_inner).unwrap_or_default();
        let record = Record::new(request.operation, request.path, error);
        self.vfs.sinks.record(&record.with_locations(request.destination, &locations))
    }
}

/// Combines the results for an operation's source and destination. If either path escapes the
/// sandbox, that error takes priority over any other.
pub(super) fn both<A, B>(from: Result<A, Cause>, to: Result<B, Cause>) -> Result<(A, B), Cause> {
    match to {
        Err(cause) if cause.kind() == ErrorKind::PathEscapesSandbox => Err(cause),
        to => Ok((from?, to?)),
    }
}
