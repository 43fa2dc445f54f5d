//! Reports the paths that a command changes to each `Journal`, which is the list of changed paths
//! that is kept for a checkpoint.

use std::path::PathBuf;

use rustix::fs::{OFlags, RenameFlags, UTIME_OMIT};
use rustix::path::DecInt;

use super::BrokerLog;
use crate::ambient;
use crate::exec::allowed::Handle;
use crate::exec::linux::broker::call::Action;
use crate::exec::plan::GrantOrigin;
use crate::journal::{Journal, Touch};
use crate::vfs::{InodeChange, path};

impl BrokerLog {
    /// Tells the journals which files the command can write through its standard streams, since the
    /// broker sees no call for those writes.
    ///
    /// Also sets `sees_every_change`, which can be true only if `has_rules` is. Without rules,
    /// Landlock lets the command make changes that the broker does not see.
    pub(in super::super) fn open_journals(self, has_rules: bool, streams: &[Handle<'_>]) -> Self {
        let note_streams = || {
            for stream in streams {
                if rustix::fs::fcntl_getfl(stream)?.intersects(OFlags::ACCMODE) {
                    let link = DecInt::from_fd(stream);
                    let target = rustix::fs::readlinkat(ambient::proc_fd_dir()?, link, [])?;
                    self.note(Touch::Held(path::as_path(target.to_bytes())));
                }
            }
            std::io::Result::Ok(())
        };
        let has_journals = self.sinks.of_type::<Journal>().next().is_some();
        Self { sees_every_change: has_journals && has_rules && note_streams().is_ok(), ..self }
    }

    /// Tells the journals of a successful change. `locations` are the call's resolved paths.
    pub(super) fn note_in_journals(&self, action: &Action, locations: &[Option<PathBuf>]) {
        if self.sinks.of_type::<Journal>().next().is_none() {
            return;
        }
        let mut known = locations.iter().flatten();
        let Some(first) = known.next() else { return };
        let last = known.next_back().unwrap_or(first);
        let lasts =
            |at| matches!(self.origin_of(at), Some(GrantOrigin::Sandbox | GrantOrigin::Caller));
        if !lasts(first) && !lasts(last) {
            return;
        }
        match action {
            Action::Rename(RenameFlags::EXCHANGE) => self.note(Touch::Exchanged(first, last)),
            Action::Rename(_) => self.note(Touch::Renamed(first, last)),
            Action::Unlink | Action::Rmdir => self.note(Touch::Removed(last)),
            // The broker opens the file for writing to truncate it or change its flags, so those
            // count as opens too.
            Action::Open { .. } | Action::Truncate(_) | Action::Change(InodeChange::Flags(_)) => {
                self.note(Touch::Opened(last));
            }
            // Record the source of the link too, because that file can now be written through its
            // new name.
            Action::Link => [first, last].into_iter().for_each(|at| self.note(Touch::Changed(at))),
            Action::Change(change) if is_reported_as_attrib(change) => {
                self.note(Touch::Attributes(last));
            }
            _ => self.note(Touch::Changed(last)),
        }
    }

    /// Tells the journals that the command has ended, if the broker has seen all of its changes.
    /// Call this once every process of the command has ended.
    pub(in super::super) fn close_journals(&self) {
        for journal in self.sinks.of_type::<Journal>().filter(|_| self.sees_every_change) {
            let mounts = self.origins.iter().filter(|(_, origin)| *origin == GrantOrigin::Sandbox);
            journal.end_command(self.command_id, mounts.map(|(top, _)| &**top));
        }
    }

    fn note(&self, touch: Touch<'_>) {
        self.sinks.of_type::<Journal>().for_each(|journal| journal.note(touch));
    }
}

/// Whether inotify reports `change` as `IN_ATTRIB`.
fn is_reported_as_attrib(change: &InodeChange) -> bool {
    match change {
        InodeChange::Owner { user: u32::MAX, group: u32::MAX } => false,
        InodeChange::Times(times) => {
            [times.last_access, times.last_modification].iter().all(|it| it.tv_nsec != UTIME_OMIT)
        }
        _ => true,
    }
}
