//! A handle's authority, spelled out for the command launcher.

#![cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::call::trace_refusal;
use super::{NOWHERE, Sandbox};
use crate::audit::{CommandRecord, Record};
use crate::error::{Attempt, Cause};
use crate::policy::Effect;
use crate::resolve::{Descent, Mount, Place, Role, View, Visit};
use crate::{Error, ErrorKind, FileType, Operation, Result, path};

#[derive(Debug, Default)]
pub(crate) struct Exposure<'a> {
    /// The root first.
    pub(crate) mounts: Vec<ExposedMount<'a>>,
    /// Host paths of audit logs and policy files, which no grant may make writable.
    pub(crate) guarded: &'a [PathBuf],
}

#[derive(Debug)]
pub(crate) struct ExposedMount<'a> {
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
    /// are only protected. An empty path is the whole mount.
    pub(crate) barred: Vec<Barred>,
}

#[derive(Debug)]
pub(crate) struct Barred {
    /// Relative to the mount.
    pub(crate) path: PathBuf,
    pub(crate) file_type: FileType,
    pub(crate) effect: Effect,
}

impl Sandbox {
    /// Searches as much of the tree as the patterns could match.
    pub(crate) fn exposure(&self) -> Attempt<Exposure<'_>> {
        let view = self.view();
        let mounts = view.mounts().map(|mount| expose(view, mount)).collect::<Attempt<_>>()?;
        Ok(Exposure { mounts, guarded: &self.inner.guarded })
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

fn expose<'a>(view: &View, mount: &'a Arc<Mount>) -> Attempt<ExposedMount<'a>> {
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
    // Fencing a handle that is fenced already gives the same handle.
    let is_fenced = Arc::ptr_eq(&mount.dir, &mount.dir.clone().fenced());
    Ok(ExposedMount {
        dir,
        alias: alias.filter(|alias| *alias != location && is_plain(alias)),
        location,
        host,
        read_only: rights.read_only,
        has_patterns: rights.standing.is_watched() || rights.standing.barred().is_some(),
        has_custom_rules: rights.has_closures()
            || rights.no_symlinks
            || (rights.no_hard_link_writes && !rights.read_only)
            || is_fenced,
        has_quotas: !rights.quotas.is_empty() && !rights.read_only,
        barred: find_barred(view, &Place::root_of(mount))?,
    })
}

fn on_host(mount: &Mount) -> Attempt<(&cap_std::fs::Dir, PathBuf)> {
    let unsupported = |why| Cause::new(ErrorKind::Unsupported, why);
    let dir = mount.dir.host().ok_or(unsupported("a command cannot see a sandbox in memory"))?;
    Ok((dir, mount.host_path().ok_or(unsupported("the sandbox has no path on this host"))?))
}

fn find_barred(view: &View, root: &Place<'_>) -> Attempt<Vec<Barred>> {
    let mut found = Vec::new();
    let standing = &root.rights().standing;
    if let Some((effect, _)) = standing.barred() {
        found.push(Barred { path: PathBuf::new(), file_type: FileType::Dir, effect });
    }
    if !standing.is_watched() || found.iter().any(|whole| whole.effect == Effect::Deny) {
        return Ok(found);
    }
    let mut descent = Descent::new(view, root)?;
    while let Some(visit) = descent.next() {
        let Visit::Entry(entry) = visit? else { continue };
        let site = descent.site(view, &entry.name);
        if !Arc::ptr_eq(&site.mount, &root.mount) {
            continue;
        }
        let effect_of = |name: &[u8], file_type| {
            let standing = site.sibling(name).standing_as(file_type);
            (standing.barred().map(|(effect, _)| effect), standing.is_watched())
        };
        let (effect, watched) = effect_of(&entry.name, entry.file_type);
        if let Some(effect) = effect.filter(|_| effect > effect_of(b".", FileType::Dir).0) {
            let path = path::to_os(&site.within()).into_owned();
            found.push(Barred { path, file_type: entry.file_type, effect });
        }
        if entry.file_type.is_dir() && watched && effect != Some(Effect::Deny) {
            let path = path::to_os(&site.within()).into_owned();
            match descent.enter(view, &entry.name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // A command could have locked it, so as to unlock it and read what it holds now.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    found.push(Barred { path, file_type: FileType::Dir, effect: Effect::Deny });
                }
                other => other?,
            }
        }
    }
    Ok(found)
}
