//! A handle's authority, spelled out for the command launcher.

#![cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]

mod scan;

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use self::scan::find_barred;
use crate::audit::{CommandRecord, Record};
use crate::error::Cause;
use crate::metadata::FileId;
use crate::sandbox::{NOWHERE, Sandbox, trace_refusal};
use crate::vfs::path;
use crate::vfs::policy::Effect;
use crate::vfs::resolve::{Mount, Role, View};
use crate::{Error, ErrorKind, FileType, Operation, Result};

#[derive(Debug, Default)]
pub(crate) struct MountPlan<'a> {
    /// The root first.
    pub(crate) mounts: Vec<PlannedMount<'a>>,
    /// Host paths of audit logs and policy files, which no grant may make writable.
    pub(crate) guarded: &'a [PathBuf],
}

#[derive(Debug)]
pub(crate) struct PlannedMount<'a> {
    pub(crate) dir: &'a cap_std::fs::Dir,
    /// Where a command should find it.
    pub(crate) location: PathBuf,
    /// The other spelling that the file API accepts.
    pub(crate) alias: Option<PathBuf>,
    pub(crate) host: PathBuf,
    pub(crate) read_only: bool,
    /// Whether a pattern bars, or could come to bar, anything in it.
    pub(crate) has_patterns: bool,
    /// Whether it has restrictions that only the file API can judge.
    pub(crate) has_custom_rules: bool,
    pub(crate) has_quotas: bool,
    /// The topmost entries that patterns bar at this moment, and what is denied beneath those that
    /// are only protected; or a folder in their stead. An empty path is the whole mount.
    pub(crate) matches: Vec<RuleMatch>,
}

#[derive(Debug)]
pub(crate) struct RuleMatch {
    /// Relative to the mount.
    pub(crate) path: PathBuf,
    pub(crate) file_type: FileType,
    pub(crate) effect: Effect,
    /// The whole mount has none.
    pub(crate) expected_inode: Option<ExpectedInode>,
}

/// What the search found at a path, which may lead elsewhere by the time that it is covered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpectedInode {
    pub(crate) id: FileId,
    /// It was made after the launch began. Nothing is promised of it, so it may vanish without
    /// holding the launch up.
    pub(crate) is_new: bool,
}

/// The failure of a launch for which [`Sandbox::with_mount_plan`] searches again.
pub(crate) fn tree_changed() -> Cause {
    let why = "what the rules cover kept being moved or removed during the launch; try again";
    io::Error::new(io::ErrorKind::StaleNetworkFileHandle, why).into()
}

impl Sandbox {
    /// Searches as much of the tree as the patterns could match, and calls `launch`; again if that
    /// fails with [`tree_changed`].
    pub(crate) fn with_mount_plan<T>(
        &self,
        deadline: Option<Instant>,
        mut launch: impl FnMut(MountPlan<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        const MOST_ATTEMPTS: usize = 32;
        const PATIENCE: Duration = Duration::from_secs(5);
        let (view, began, clock) = (self.view(), SystemTime::now(), Instant::now());
        let mut attempts = 0;
        loop {
            attempts += 1;
            let mounts = view.mounts().map(|mount| expose(view, mount, began));
            let outcome = (mounts.collect::<Result<_, Cause>>())
                .and_then(|mounts| launch(MountPlan { mounts, guarded: &self.inner.guarded }));
            let is_stale = matches!(&outcome, Err(Cause::Os(error))
                if error.kind() == io::ErrorKind::StaleNetworkFileHandle);
            let is_late = (attempts > 1 && clock.elapsed() > PATIENCE)
                || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if !is_stale || is_late || attempts == MOST_ATTEMPTS {
                return outcome;
            }
        }
    }

    /// Tells the sinks of a command that starts, or of the `error` that kept it from starting.
    pub(crate) fn record_command(
        &self,
        program: &Path,
        command: CommandRecord,
        error: Option<&Error>,
    ) -> Result<()> {
        if let Some(refusal) = error.filter(|error| error.cause().is_refusal()) {
            trace_refusal(refusal);
        }
        self.record(&Record::new(Operation::Command, program, error).with_command(command))
            .map_err(|cause| Error::new(Operation::Command, program, cause))
    }
}

fn expose<'a>(
    view: &View,
    mount: &'a Arc<Mount>,
    began: SystemTime,
) -> Result<PlannedMount<'a>, Cause> {
    let (dir, host) = on_host(mount)?;
    let mut location = path::from_location(mount.location.clone());
    // A tree with no path of its own appears where it really is.
    if let Some((top, rest)) =
        view.top_of(&mount.location).filter(|_| location.starts_with(NOWHERE))
    {
        location = on_host(top)?.1.join(path::to_os(rest)).components().collect();
    }
    let alias = match &mount.role {
        Role::Top { alias: Some(alias) } => Some(path::from_location(alias.clone())),
        _ => None,
    };
    let is_plain = |alias: &PathBuf| alias.components().all(|part| part != Component::ParentDir);
    let rights = &mount.rights;
    let prefix = location.as_os_str().len().max(host.as_os_str().len());
    Ok(PlannedMount {
        dir,
        alias: alias.filter(|alias| *alias != location && is_plain(alias)),
        location,
        host,
        read_only: rights.read_only,
        has_patterns: rights.standing.is_watched() || rights.standing.barred().is_some(),
        has_custom_rules: rights.has_closures()
            || rights.no_symlinks
            || (rights.no_hard_link_writes && !rights.read_only)
            || is_fenced(mount),
        has_quotas: !rights.quotas.is_empty() && !rights.read_only,
        matches: find_barred(view, mount, prefix, began)?,
    })
}

pub(super) fn is_fenced(mount: &Mount) -> bool {
    // Fencing a handle that is fenced already gives the same handle.
    Arc::ptr_eq(&mount.dir, &mount.dir.clone().fenced())
}

fn on_host(mount: &Mount) -> Result<(&cap_std::fs::Dir, PathBuf), Cause> {
    let unsupported = |why| Cause::new(ErrorKind::Unsupported, why);
    let dir = mount.dir.host().ok_or(unsupported("a command cannot see a sandbox in memory"))?;
    Ok((dir, mount.host_path().ok_or(unsupported("the sandbox has no path on this host"))?))
}
