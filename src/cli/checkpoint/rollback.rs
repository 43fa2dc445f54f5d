//! What `restore` and `undo` share: their flags, their report, and the command that reverses them.

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::ErrorKind;
use crate::checkpoint::{Checkpoints, Rollback, RollbackMode, RunReport};

use super::{StoreFlags, TreeFlags, explain, progress, say_list};
use crate::cli::output::say;
use crate::cli::policy_flags::PolicyFlags;
use crate::cli::shell::quote;

#[derive(clap::Args)]
#[command(after_help = "\
Whatever is not in the checkpoint is removed, unless it is excluded or the policy keeps it. That \
includes your own later work, which `beneath undo` would keep. The tree is first saved as a new \
checkpoint, so a restore can be undone.

Exits with 0 if all was restored, 1 if anything had to be skipped, and 2 on an error.")]
pub(crate) struct RestoreArgs {
    /// The checkpoint
    name: String,
    #[command(flatten)]
    flags: RollbackFlags,
}

#[derive(clap::Args)]
#[command(after_help = "\
What you or other programs changed, during the run or after it, stays. A path that both sides changed \
is a conflict: it is left alone and reported. What is replaced is saved first, so an undo can be undone.

Exits with 0 if all was undone, 1 on a conflict or if anything had to be skipped, and 2 on an error.")]
pub(crate) struct UndoArgs {
    /// The checkpoint that `run --checkpoint` took [default: that of the last run]
    name: Option<String>,
    #[command(flatten)]
    flags: RollbackFlags,
}

#[derive(clap::Args)]
struct RollbackFlags {
    /// Change only these, relative to the root or absolute
    #[arg(value_name = "PATH", value_hint = clap::ValueHint::AnyPath)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    tree: TreeFlags,
    /// Change nothing, and print what would change
    #[arg(long)]
    dry_run: bool,
    /// Do not save what is replaced, as when the disk is full; this cannot be undone
    #[arg(long)]
    no_save: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

#[derive(Clone, Copy)]
pub(crate) enum Subcommand {
    Restore,
    Undo,
}

pub(crate) fn restore(
    RestoreArgs { name, flags }: &RestoreArgs,
) -> Result<ExitCode, Box<dyn Error>> {
    flags.run(Subcommand::Restore, |it, mode| it.restore_with(name, &flags.paths, mode))
}

pub(crate) fn undo(UndoArgs { name, flags }: &UndoArgs) -> Result<ExitCode, Box<dyn Error>> {
    flags.run(Subcommand::Undo, |it, mode| it.undo_with(name.as_deref(), &flags.paths, mode))
}

impl RollbackFlags {
    fn run(
        &self,
        subcommand: Subcommand,
        work: impl FnOnce(&Checkpoints, RollbackMode) -> crate::Result<Rollback>,
    ) -> Result<ExitCode, Box<dyn Error>> {
        let mode = match (self.dry_run, self.no_save) {
            (true, _) => RollbackMode::DryRun,
            (_, true) => RollbackMode::NoSave,
            _ => RollbackMode::Save,
        };
        let checkpoints = self.tree.open(&self.policy)?;
        let newest = || checkpoints.list().ok()?.pop();
        let before = progress::show(&checkpoints, |_| newest());
        let done = progress::show(&checkpoints, |it| work(it, mode)).map_err(|error| {
            match newest().filter(|it| Some(it) != before.as_ref()) {
                Some(saved) if saved.name().starts_with("before-") => {
                    let back = self.command(Subcommand::Restore, saved.name());
                    format!("{error}\nbeneath: it may be partly done; to undo that: {back}")
                }
                _ if error.kind() == ErrorKind::StorageFull && mode == RollbackMode::Save => format!(
                    "{error}\nbeneath: nothing was changed, as there is no room to save what would be \
                     replaced. Name only the paths that you need, or pass --no-save"
                ),
                _ => explain(error),
            }
        })?;

        let name = done.name();
        if self.dry_run {
            let mut out = io::stdout().lock();
            changes(&done).iter().try_for_each(|line| writeln!(out, "{line}"))?;
        } else {
            say_list("changed:", &changes(&done));
        }
        shortfalls(&done).into_iter().for_each(say);
        let part = if done.is_complete() { "" } else { " in part" };
        let outcome = match subcommand {
            _ if self.dry_run => "that was a dry run, and nothing was changed".into(),
            Subcommand::Restore => format!("restored {name:?}{part}"),
            Subcommand::Undo if done.changes().is_empty() => {
                format!("undid nothing of {name:?}; to undo an earlier run, give its name")
            }
            Subcommand::Undo => format!("undid {name:?}{part}"),
        };
        let back = done.saved().map(|saved| self.command(subcommand, saved.name()));
        say(back.iter().fold(outcome, |outcome, back| format!("{outcome}; to undo that: {back}")));
        Ok(if done.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn command(&self, subcommand: Subcommand, name: &str) -> String {
        let TreeFlags { root, original_root, store } = &self.tree;
        command(subcommand, root, store, original_root.as_deref(), &self.policy, name)
    }
}

/// The lines that say what was removed, replaced and brought back. Commits come first, since a long
/// list is cut short.
pub(crate) fn changes(done: &Rollback) -> Vec<String> {
    let commits = done.commits().iter().map(|commit| format!("removed {commit}"));
    commits.chain(done.changes().summary()).collect()
}

/// The lines that say what was left as it is, and what could not be known.
pub(crate) fn shortfalls(done: &Rollback) -> Vec<String> {
    let conflict =
        |path| format!("conflict: {path:?} may hold others' work too, and is left as it is");
    let shared = |moved| format!("not undone, as it is outside the root: {moved}");
    let lines = (done.conflicts().iter().map(conflict))
        .chain(done.skipped().iter().map(|path| format!("skipped {path:?}")))
        .chain(done.shared_refs().iter().map(shared));
    let is_unknown = !done.is_attributed() && !done.changes().is_empty();
    lines.chain(is_unknown.then(|| UNATTRIBUTED.into())).collect()
}

/// The lines that say what could not be known about a run that has just ended.
pub(crate) fn warnings(report: &RunReport) -> impl Iterator<Item = String> {
    let unwatched = (report.unwatched() > 0).then(|| {
        format!(
            "warning: {} files could not be watched for other writers, so an undo leaves them as \
             conflicts; raise the limits in /proc/sys/fs/inotify, or exclude large directories",
            report.unwatched()
        )
    });
    (!report.is_attributed()).then(|| UNATTRIBUTED.into()).into_iter().chain(unwatched)
}

const UNATTRIBUTED: &str = "warning: no broker saw all that the command changed, so what \
    other programs changed while it ran counts as its own";

/// The command line for a POSIX shell in any directory. It has the same rules, or it would copy denied
/// files into the store, and undo changes to protected ones.
pub(crate) fn command(
    subcommand: Subcommand,
    root: &Path,
    store: &StoreFlags,
    original_root: Option<&Path>,
    policy: &PolicyFlags,
    name: &str,
) -> String {
    let flags = [
        ("--root", Some(root)),
        ("--store", store.store.as_deref()),
        ("--original-root", original_root),
    ];
    let files = policy.files().map(|(flag, path)| (flag, Some(path)));
    let rules = policy.rules().map(|(flag, glob)| format!(" {flag}={}", quote(glob)));
    let flags = flags.into_iter().chain(files).filter_map(|(flag, path)| {
        let path = std::path::absolute(path?).ok()?;
        Some(format!(" {flag} {}", quote(path.as_os_str())))
    });
    let subcommand = match subcommand {
        Subcommand::Restore => "restore",
        Subcommand::Undo => "undo",
    };
    format!("beneath {subcommand}{} {}", String::from_iter(flags.chain(rules)), quote(name))
}
