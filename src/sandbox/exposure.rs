//! A handle's authority, spelled out for the command launcher.

#![allow(dead_code, reason = "the launcher is not wired to this yet")]

use std::path::{Path, PathBuf};

use super::Sandbox;
use super::call::trace_refusal;
use crate::audit::{CommandRecord, Record};
use crate::error::Attempt;
use crate::policy::Effect;
use crate::resolve::{Descent, Mount, Place, View, Visit};
use crate::{Error, FileType, Operation, Result, path};

#[derive(Debug)]
pub(crate) struct Exposure<'a> {
    /// The root first.
    pub(crate) mounts: Vec<ExposedMount<'a>>,
    /// Host paths of audit logs and policy files, which no grant may make writable.
    pub(crate) guarded: &'a [PathBuf],
}

#[derive(Debug)]
pub(crate) struct ExposedMount<'a> {
    /// Its absolute path in the sandbox. Under a root with no host path, this resolves nowhere.
    pub(crate) location: PathBuf,
    /// Its location, directory (`dir.host()`, `host_path()`) and rights.
    pub(crate) mount: &'a Mount,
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
        let expose = |mount| {
            let barred = find_barred(view, &Place::root_of(mount))?;
            Ok(ExposedMount {
                location: path::from_location(mount.location.clone()),
                mount,
                barred,
            })
        };
        let mounts = view.mounts().map(expose).collect::<Attempt<_>>()?;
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
        if !std::sync::Arc::ptr_eq(&site.mount, &root.mount) {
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
            descent.enter(view, &entry.name)?;
        }
    }
    Ok(found)
}
