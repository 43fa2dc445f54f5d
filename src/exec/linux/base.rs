//! The namespaces that are created before a command's keeper starts, and that the keeper enters.
//! They belong to the command's session, or hold the overlayfs mounts of its branch or of its
//! disposable grants (directories whose changes are discarded).

use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use rustix::fs::Mode;

use super::child::cleanup::DirKind;
use super::landlock::Abi;
use super::overlays::{OverlayDirs, Overlays};
use super::process::LaunchError;
use super::session::Shared;
use super::temp_dirs::TempDirs;
use crate::error::Cause;
use crate::exec::allowed::{AllowedPaths, Handle, NodeType};
use crate::exec::error::invalid;
use crate::exec::plan::{AccessMode, GrantOrigin, Plan, User};
use crate::exec::{Obstacle, Tier};

/// The existing namespaces that a keeper starts in, and the values that keep them alive.
#[derive(Clone, Debug, Default)]
pub(super) struct Base {
    /// The namespaces that the keeper enters, in order. Each entry is the pidfd of a holder (a
    /// process that keeps namespaces alive) and the `CLONE_NEW*` flags of the namespaces to enter.
    pub(super) joined: Vec<(RawFd, c_int)>,
    pub(super) session: Option<Arc<Shared>>,
    disposable: Option<Arc<Overlays>>,
}

impl Base {
    /// Collects the namespaces for the command of `plan`, and creates those of its session and its
    /// disposable grants if they do not exist yet. Replaces the handle of each disposable grant in
    /// `paths` with a descriptor of the grant's overlay.
    pub(super) fn enter(
        plan: &Plan<'_>,
        tier: Tier,
        abi: Abi,
        paths: &mut AllowedPaths<'_>,
    ) -> Result<Self, LaunchError> {
        let mut base = Self::default();
        let mut branches =
            plan.mount_plan.mounts.iter().filter_map(|it| it.mount.attachment::<Overlays>());
        base.joined.extend(branches.next().map(Overlays::namespaces));
        if branches.any(|other| base.joined != [other.namespaces()]) {
            return Err(invalid("a command cannot work in two branches at once".into()).into());
        }
        if let Some(membership) = plan.session {
            let shared = membership.state.enter(plan, tier, abi, &base.joined)?;
            base.joined.extend(shared.namespaces());
            base.session = Some(shared);
        }
        if !plan.request.disposable.is_empty() {
            base.add_disposable(plan, paths)?;
        }
        Ok(base)
    }

    /// Whether the keeper starts in a mount namespace other than the host's.
    pub(super) fn has_overlays(&self) -> bool {
        self.joined.iter().any(|(_, kinds)| kinds & libc::CLONE_NEWNS != 0)
    }

    fn add_disposable(
        &mut self,
        plan: &Plan<'_>,
        paths: &mut AllowedPaths<'_>,
    ) -> Result<(), Cause> {
        if User::to_become(plan.request)?.is_some() {
            return Err(invalid(
                "a command that runs as another user cannot have a disposable grant".into(),
            ));
        }
        let indexes = find_disposable(plan, paths)?;
        let dirs = Vec::from_iter(indexes.iter().map(|&index| paths.list[index].host.clone()));
        let mut own = None;
        let mut of_session = self
            .session
            .as_ref()
            .map(|it| it.disposable.lock().unwrap_or_else(PoisonError::into_inner));
        let slot = of_session.as_deref_mut().unwrap_or(&mut own);
        let overlays = match slot {
            Some((known, overlays)) if *known == dirs => overlays.clone(),
            Some((known, _)) => {
                let why = format!(
                    "the session's disposable grants are {known:?}, and a later command cannot have others"
                );
                return Err(invalid(why));
            }
            None => {
                let mounted = mount_disposable(&dirs, &self.joined).map_err(|cause| {
                    let remedy =
                        "allow unprivileged user namespaces, and keep TMPDIR on a local filesystem";
                    Obstacle::new(cause.to_string(), remedy).refusal("a disposable grant")
                })?;
                slot.insert((dirs, Arc::new(mounted))).1.clone()
            }
        };
        drop(of_session);
        for index in indexes {
            paths.list[index].handle = Some(Handle::Owned(overlays.open(&paths.list[index].host)?));
        }
        self.joined.push(overlays.namespaces());
        self.disposable = Some(overlays);
        Ok(())
    }
}

/// Returns the index in `paths.list` of each disposable grant.
fn find_disposable(plan: &Plan<'_>, paths: &AllowedPaths<'_>) -> Result<Vec<usize>, Cause> {
    let host_of = |spelled: &PathBuf| {
        let spelled = std::path::absolute(spelled).ok()?;
        paths.explicit.iter().find(|(known, _)| *known == spelled).map(|(_, host)| host)
    };
    let request = plan.request;
    let written = request
        .grants
        .iter()
        .filter(|it| it.access == AccessMode::Write && it.origin == GrantOrigin::Caller);
    let lasting = written
        .filter(|grant| !request.disposable.contains(&grant.path))
        .filter_map(|it| host_of(&it.path));
    let lasting = Vec::from_iter(lasting.chain(paths.mounts().map(|mount| &mount.host)));
    let mut indexes = Vec::new();
    for spelled in &request.disposable {
        let refuse = |why| invalid(format!("cannot make {spelled:?} disposable: {why}"));
        let host = host_of(spelled).ok_or_else(|| refuse("it is not granted"))?;
        if lasting.iter().any(|other| other.starts_with(host) || host.starts_with(other)) {
            return Err(refuse("it overlaps the sandbox or a write grant"));
        }
        // A disposable grant inside another disposable grant has no entry in `paths.list`, so use
        // the entry of the outer grant.
        let outermost = paths.list.iter().position(|it| {
            it.access == AccessMode::Write
                && it.origin == GrantOrigin::Caller
                && host.starts_with(&it.host)
        });
        let index = outermost.filter(|&index| paths.list[index].node_type == NodeType::Dir);
        indexes.push(index.ok_or_else(|| refuse("it is not a directory"))?);
    }
    indexes.sort_unstable();
    indexes.dedup();
    Ok(indexes)
}

#[allow(clippy::disallowed_methods, reason = "a grant is a host path")]
fn mount_disposable(dirs: &[PathBuf], joined: &[(RawFd, c_int)]) -> Result<Overlays, Cause> {
    let mut temp_dirs = TempDirs::default();
    let (temp, fd) = temp_dirs.add_in_temp_dir(DirKind::Temp)?;
    let layers = dirs.iter().enumerate().map(|(index, lower)| {
        let (stat, [upper, work]) =
            (rustix::fs::stat(lower)?, ["upper", "work"].map(|name| format!("{name}{index}")));
        rustix::fs::mkdirat(fd, &work, Mode::RWXU)?;
        rustix::fs::mkdirat(fd, &upper, Mode::from_raw_mode(stat.st_mode) | Mode::RWXU)?;
        let identity = (stat.st_dev, stat.st_ino);
        io::Result::Ok(OverlayDirs {
            lower: lower.clone(),
            identity,
            upper: temp.join(upper),
            work: temp.join(work),
        })
    });
    let layers = layers.collect::<Result<Vec<_>, _>>()?;
    // Start the process that holds the overlays in only the user and mount namespaces of `joined`.
    // It shares the host's memory, so it must stay out of a session's pid namespace, where the
    // commands could see it.
    let for_mounts = |&(pidfd, kinds): &(RawFd, c_int)| {
        (pidfd, kinds & (libc::CLONE_NEWUSER | libc::CLONE_NEWNS))
    };
    Overlays::mount_within(&layers, &Vec::from_iter(joined.iter().map(for_mounts)), temp_dirs)
}
