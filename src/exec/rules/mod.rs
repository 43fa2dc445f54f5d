//! Turns a sandbox's mounts and rules into the launcher's mount plan.

#![cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]

mod scan;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::refusal::{Refusal, Refusals};
use crate::audit::{CommandRecord, Record, trace_refusal};
use crate::error::Cause;
use crate::metadata::FileId;
use crate::vfs::policy::{Effect, Needs};
use crate::vfs::{LauncherKey, Mount, Vfs};
use crate::{Error, ErrorKind, FileType, Operation, Result, Sandbox};

#[derive(Debug, Default)]
pub(crate) struct MountPlan<'a> {
    /// The sandbox's mounts. The first is the root.
    pub(crate) mounts: Vec<PlannedMount<'a>>,
    /// Host paths of audit logs and policy files, which no grant may make writable.
    pub(crate) guarded: &'a [PathBuf],
    /// The sandbox's filesystem. It is `None` when there is no sandbox: in `confine_std`, and in
    /// the dry run that tests whether a tier works.
    pub(crate) vfs: Option<&'a Vfs>,
}

#[derive(Debug)]
pub(crate) struct PlannedMount<'a> {
    pub(crate) mount: &'a Mount,
    pub(crate) dir: &'a cap_std::fs::Dir,
    /// The path at which a command sees the mount.
    pub(crate) location: PathBuf,
    /// Another path for the same mount that the file API accepts, if there is one.
    pub(crate) alias: Option<PathBuf>,
    pub(crate) host: PathBuf,
    pub(crate) read_only: bool,
    pub(crate) needs: Needs,
    /// The entries that the launcher must restrict, as found by the scan at launch: the topmost
    /// entries that patterns match, and the denied entries beneath protected ones. A directory may
    /// be listed in place of the matches inside it (see `RuleMatch::is_widened`). An empty path
    /// means the whole mount.
    pub(crate) matches: Vec<RuleMatch>,
}

#[derive(Debug)]
pub(crate) struct RuleMatch {
    /// The entry's path, relative to the mount.
    pub(crate) path: PathBuf,
    pub(crate) file_type: FileType,
    pub(crate) effect: Effect,
    /// The inode that the scan found at `path`, or `None` if the match is the whole mount.
    pub(crate) expected_inode: Option<ExpectedInode>,
    /// Whether this is a directory that no pattern requires to be restricted entirely, but that is
    /// restricted anyway because it was unreadable, too deep, too large or had too many matches.
    pub(crate) is_widened: bool,
}

impl MountPlan<'_> {
    /// Returns a refusal for each directory that is marked `is_widened`, to tell the caller that
    /// the command has less access there than the rules allow.
    pub(super) fn widened(&self) -> Refusals {
        let mut refusals = Refusals::default();
        for mount in &self.mounts {
            for directory in mount.matches.iter().filter(|matched| matched.is_widened) {
                let operation = if directory.effect == Effect::Protect {
                    Operation::Write
                } else {
                    Operation::Read
                };
                let why = "without the broker this whole directory is restricted, since it is \
                           unreadable, too deep, too large or has too many matches";
                let path = PathBuf::from_iter(mount.location.join(&directory.path).components());
                let error = Error::new(operation, &path, Cause::new(ErrorKind::PolicyDenied, why));
                trace_refusal(&error);
                refusals.push(Refusal::new(&error, path, None, None));
            }
        }
        refusals
    }
}

/// The inode that the scan found at a path. The path may lead to another inode by the time the
/// launcher mounts over it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpectedInode {
    pub(crate) id: FileId,
    /// Whether the entry was created after the launch began. No guarantee covers such an entry, so
    /// the launch continues if it vanishes.
    pub(crate) is_new: bool,
}

/// Whether to search the tree for entries that the patterns match. With the broker, no search is
/// needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShouldScan {
    Yes,
    No,
}

impl Sandbox {
    /// Calls `launch` with the sandbox's mount plan, and retries with a new plan if it fails with
    /// [`Cause::TreeChanged`].
    pub(crate) fn with_mount_plan<T>(
        &self,
        scan: ShouldScan,
        deadline: Option<Instant>,
        mut launch: impl FnMut(MountPlan<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        const MAX_ATTEMPTS: usize = 32;
        const PATIENCE: Duration = Duration::from_secs(5);
        let protected_files = self.vfs().host_rules().paths(crate::vfs::policy::Effect::Protect);
        let protected_files: Vec<_> = protected_files.cloned().collect();
        let (vfs, began, clock) = (self.vfs(), SystemTime::now(), Instant::now());
        if scan == ShouldScan::Yes {
            vfs.unshare_all()?;
        }
        let mut attempts = 0;
        loop {
            attempts += 1;
            let mounts = vfs.mounts().map(|mount| plan_mount(vfs, mount, scan, began));
            let outcome = (mounts.collect::<Result<_, Cause>>()).and_then(|mounts| {
                launch(MountPlan { mounts, guarded: &protected_files, vfs: Some(vfs) })
            });
            let is_stale = matches!(outcome, Err(Cause::TreeChanged));
            let is_late = (attempts > 1 && clock.elapsed() > PATIENCE)
                || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if !is_stale || is_late || attempts == MAX_ATTEMPTS {
                return outcome;
            }
        }
    }

    /// Sends the audit sinks a record of a command's start or exit, or of the `error` that kept it
    /// from starting.
    pub(crate) fn record_command(
        &self,
        operation: Operation,
        program: &Path,
        command: CommandRecord,
        error: Option<&Error>,
    ) -> Result<()> {
        error.into_iter().for_each(trace_refusal);
        self.vfs()
            .sinks()
            .record(&Record::new(operation, program, error).with_command(command))
            .map_err(|cause| Error::new(Operation::Command, program, cause))
    }
}

#[expect(clippy::disallowed_methods, reason = "this module plans the launcher's mounts")]
fn launcher_key() -> LauncherKey {
    LauncherKey::new()
}

fn plan_mount<'a>(
    vfs: &Vfs,
    mount: &'a Mount,
    scan: ShouldScan,
    began: SystemTime,
) -> Result<PlannedMount<'a>, Cause> {
    let (dir, host) = (mount.export(launcher_key())?, mount.host_dir()?);
    let location = vfs.command_path(mount)?;
    let prefix = location.as_os_str().len().max(host.as_os_str().len());
    Ok(PlannedMount {
        mount,
        dir,
        alias: mount.alias().filter(|alias| *alias != location),
        location,
        host,
        read_only: mount.restrictions.read_only,
        needs: mount.needs(),
        matches: if scan == ShouldScan::Yes {
            scan::find_matches(vfs, mount, prefix, began)?
        } else {
            Vec::new()
        },
    })
}
