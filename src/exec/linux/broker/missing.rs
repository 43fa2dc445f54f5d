//! Records the ungranted paths for which a command got `ENOENT`. In a command's own root, a path
//! that is not granted simply does not exist, so this list helps to explain why the command failed.
//!
//! Nothing is looked up on the host, so the command learns nothing from this.

use std::path::Path;

use super::Handler;
use super::call::{Action, Argument};
use crate::error::{Cause, OsError};
use crate::exec::Tier;
use crate::vfs::path;
use crate::{Access, Operation};

/// A missing path in these directories is not recorded. Programs search them for libraries and
/// settings, and most such lookups fail.
const SEARCHED: [&str; 5] = ["/etc", "/lib", "/proc", "/sys", "/usr"];

impl Handler<'_> {
    pub(super) fn note_missing(&self, action: &Action, paths: &[Argument], error: Option<&Cause>) {
        let is_missing = error.is_some_and(|cause| cause.is(OsError::NoEntry));
        let Some(Argument::Path { dir, path, .. }) = paths.first() else { return };
        if !is_missing || self.server.config.tier != Tier::Namespaces {
            return;
        }
        let path = path::as_path(path);
        let log = &self.server.log;
        let absolute = if path.starts_with("..") {
            self.caller.path_of(*dir).ok().map(|start| path::as_path(&start).join(path))
        } else {
            let is_searched = SEARCHED.iter().any(|top| path.starts_with(top));
            (path.is_absolute() && !is_searched && !log.is_granted(path))
                .then(|| Path::to_owned(path))
        };
        let is_read = matches!(action.operation(), Operation::Read | Operation::Execute);
        let access = if is_read { Access::Read } else { Access::Write };
        absolute.into_iter().for_each(|path| log.note_missing(access, path));
    }
}
