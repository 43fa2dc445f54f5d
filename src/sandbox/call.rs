//! What surrounds every operation: taking turns, naming the error, and the audit trail.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use super::Sandbox;
use crate::audit::Record;
use crate::error::Cause;
use crate::vfs::path;
use crate::vfs::policy::Rights;
use crate::vfs::resolve::{Last, Place, Reach, Site, View};
use crate::{Error, ErrorKind, Operation, Result};

/// What an operation may do to the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Look,
    /// It changes nothing, but no rename may come in its midst.
    Hold,
    Change,
    /// It gives a name to an entry that it has judged, so no other change may come in its midst.
    Move,
}

/// One operation in progress.
pub(crate) struct Call<'a> {
    pub(crate) view: &'a View,
    /// Where each path has landed, in order. Kept only if there is a sink to tell.
    landed: Option<RefCell<Vec<Option<PathBuf>>>>,
}

impl Call<'_> {
    /// [`View::resolve`], noting where the path lands.
    #[inline(always)]
    pub(crate) fn resolve<T>(
        &self,
        path: &Path,
        last: Last,
        reach: Reach,
        mut act: impl FnMut(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let Some(landed) = &self.landed else { return self.view.resolve(path, last, reach, act) };
        self.resolve_noting(landed, path, last, reach, &mut act)
    }

    fn resolve_noting<T>(
        &self,
        landed: &RefCell<Vec<Option<PathBuf>>>,
        path: &Path,
        last: Last,
        reach: Reach,
        act: &mut dyn FnMut(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let kind = |result: &Result<T, Cause>| result.as_ref().err().map(Cause::kind);
        let mut landing = None;
        let result = self.view.resolve(path, last, reach, |place| {
            let result = act(place);
            // A whole path that was refused is only a spelling, and the walk will look again.
            let spelled =
                place.name.contains(&b'/') && result.as_ref().is_err_and(Cause::is_refusal);
            landing = (!spelled).then(|| (place.location(), kind(&result)));
            result
        });
        // If it ended otherwise than the last attempt, that was at a link which led nowhere.
        let ended = kind(&result);
        let landing =
            landing.filter(|(_, at)| *at == ended && ended != Some(ErrorKind::SymlinkLoop));
        landed.borrow_mut().push(landing.map(|(location, _)| path::from_location(location)));
        result
    }

    /// The entry that `path` names, for an operation that needs two.
    pub(crate) fn entry(&self, path: &Path) -> Result<Place<'static>, Cause> {
        self.resolve(path, Last::Entry, Reach::Name, |place| {
            // The kernel says so before it looks at the other path.
            place.expect_searchable().map(|()| place.to_owned())
        })
    }

    /// Notes a landing that was found some other way.
    pub(crate) fn note(&self, site: &Site<'_>) {
        if let Some(landed) = &self.landed {
            landed.borrow_mut().push(Some(path::from_location(site.location())));
        }
    }
}

/// The two ends of an operation. An escape at either comes before any other complaint.
pub(super) fn both<A, B>(from: Result<A, Cause>, to: Result<B, Cause>) -> Result<(A, B), Cause> {
    match to {
        Err(cause) if cause.kind() == ErrorKind::PathEscapesSandbox => Err(cause),
        to => Ok((from?, to?)),
    }
}

impl Sandbox {
    /// Runs `work` as the operation on `path`. `work` must not start another on this sandbox.
    #[inline(always)]
    pub(crate) fn perform<T>(
        &self,
        operation: Operation,
        intent: Intent,
        path: &Path,
        work: impl FnOnce(&Call<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        self.perform_between(operation, intent, path, None, work)
    }

    /// [`Self::perform`] for an operation with a second path.
    #[inline(always)]
    pub(crate) fn perform_between<T>(
        &self,
        operation: Operation,
        intent: Intent,
        path: &Path,
        destination: Option<&Path>,
        work: impl FnOnce(&Call<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        let audited = self.is_audited();
        let call = Call { view: self.view(), landed: audited.then(RefCell::default) };
        let result = {
            let _turn = self.take_turn(intent);
            work(&call)
        };
        let changes = matches!(intent, Intent::Change | Intent::Move);
        let event = || {
            let landed = call.landed.map(RefCell::into_inner).unwrap_or_default();
            Event { operation, path, destination, landed }
        };
        match result {
            Ok(value) if audited && changes => self.report_change(event()).map(|()| value),
            Ok(value) => Ok(value),
            Err(cause) => Err(self.report_failure(event(), cause, changes)),
        }
    }

    #[inline]
    pub(crate) fn is_audited(&self) -> bool {
        !self.inner.sinks.is_empty()
    }

    #[inline]
    pub(crate) fn take_turn(&self, intent: Intent) -> Option<impl Sized + '_> {
        if intent == Intent::Look
            && self.view().others.is_empty()
            && !self.view().root.rights.has_closures()
        {
            return None;
        }
        let any = |test: fn(&Rights) -> bool| self.view().mounts().any(|mount| test(&mount.rights));
        let alone = match intent {
            // No rename that patterns allow can alter their verdict on a read. A closure's it can.
            Intent::Look => any(Rights::has_closures).then_some(false),
            // Removing a name changes a file's count of links.
            Intent::Change | Intent::Move if any(|rights| rights.no_hard_link_writes) => Some(true),
            _ => any(Rights::has_rules).then_some(intent == Intent::Move),
        }?;
        let take = |turn| {
            let turn: &RwLock<()> = Arc::as_ref(turn);
            match alone {
                true => (None, Some(turn.write().unwrap_or_else(PoisonError::into_inner))),
                false => (Some(turn.read().unwrap_or_else(PoisonError::into_inner)), None),
            }
        };
        Some(self.inner.turns.iter().map(take).collect::<smallvec::SmallVec<[_; 2]>>())
    }

    fn report_change(&self, event: Event<'_>) -> Result<()> {
        self.record(&event.to_record(None)).map_err(|cause| event.to_error(cause))
    }

    /// A change that failed is recorded like a refusal, as part of it may have been made.
    #[cold]
    fn report_failure(&self, event: Event<'_>, cause: Cause, changes: bool) -> Error {
        let refused = cause.is_refusal();
        let error = event.to_error(cause);
        if refused {
            trace_refusal(&error);
        }
        if self.is_audited()
            && (refused || changes)
            && let Err(Cause::Audit(failure)) = self.record(&event.to_record(Some(&error)))
        {
            return error.with_audit_failure(failure);
        }
        error
    }

    /// Gives `record` to every sink, and reports the first that fails.
    pub(crate) fn record(&self, record: &Record) -> Result<(), Cause> {
        let mut result = Ok(());
        for error in self.inner.sinks.iter().filter_map(|sink| sink.record(record).err()) {
            tracing::error!(target: "beneath", error = ?error.to_string(), "an audit sink failed");
            result = result.and(Err(Cause::Audit(error)));
        }
        result
    }
}

struct Event<'a> {
    operation: Operation,
    path: &'a Path,
    destination: Option<&'a Path>,
    landed: Vec<Option<PathBuf>>,
}

impl Event<'_> {
    fn to_error(&self, cause: Cause) -> Error {
        Error::new(self.operation, self.path, cause).with_destination(self.destination)
    }

    fn to_record(&self, error: Option<&Error>) -> Record {
        Record::new(self.operation, self.path, error).landed(self.destination, &self.landed)
    }
}

pub(crate) fn trace_refusal(error: &Error) {
    let (operation, kind) = (error.operation().as_str(), error.kind().as_str());
    tracing::warn!(target: "beneath", operation, kind, path = ?error.path(), "refused: {error}");
}
