//! `beneath run --checkpoint`: a checkpoint before the command, and what changed after it.

use std::error::Error;

use crate::Sandbox;
use crate::checkpoint::{Run, RunReport};

use super::rollback::{self, Subcommand};
use super::{StoreFlags, explain, progress, say_list};
use crate::cli::output::say;
use crate::cli::policy_flags::PolicyFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Checkpoints")]
#[command(mut_arg("store", |arg| arg.requires("checkpoint")))]
#[command(mut_arg("exclude", |arg| arg.requires("checkpoint")))]
pub(crate) struct Flags {
    /// Take a checkpoint first; then print what changed, and how to undo it
    #[arg(long)]
    checkpoint: bool,
    #[command(flatten)]
    store: StoreFlags,
}

/// The checkpoint that was taken before a command.
pub(crate) struct Before {
    run: Run,
    undo: String,
    restore: String,
}

impl Flags {
    /// Takes the checkpoint if one is wanted, and makes `sandbox` note changes and hide the store.
    pub(crate) fn take(
        &self,
        sandbox: &mut Sandbox,
        policy: &PolicyFlags,
    ) -> Result<Option<Before>, Box<dyn Error>> {
        if !self.checkpoint {
            return Ok(None);
        }
        let checkpoints = self.store.open(sandbox)?;
        let run = progress::show(&checkpoints, |it| it.start_run()).map_err(explain)?;
        *sandbox = run.sandbox().clone();
        let [undo, restore] = [Subcommand::Undo, Subcommand::Restore].map(|subcommand| {
            let name = run.checkpoint().name();
            rollback::command(subcommand, sandbox.root(), &self.store, None, policy, name)
        });
        Ok(Some(Before { run, undo, restore }))
    }
}

impl Before {
    /// It goes to standard error, and a failure here does not replace the command's exit code.
    pub(crate) fn report(self) {
        // These signals were being passed on to the command. Now they end this process again.
        #[cfg(unix)]
        for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
            let always = std::sync::Arc::new(true.into());
            let _ = signal_hook::flag::register_conditional_default(signal, always);
        }
        let Self { run, undo, restore } = self;
        let name = run.checkpoint().name().to_owned();
        match run.finish() {
            Ok(report) => describe(&report, &name, &undo),
            Err(error) => {
                say(format_args!("cannot tell what changed: {}", explain(error)));
                say(format_args!("to take the whole tree back: {restore}"));
            }
        }
    }
}

fn describe(report: &RunReport, name: &str, undo: &str) {
    let shared = Vec::from_iter(report.shared_refs().iter().map(ToString::to_string));
    say_list(format_args!("changed since checkpoint {name}:"), &report.changes().summary());
    say_list("changed outside the root, which an undo leaves:", &shared);
    let others = report.other_changes().summary();
    say_list("changed meanwhile by other programs, which an undo leaves:", &others);
    if !report.changes().is_empty() {
        rollback::warnings(report).for_each(say);
        say(format_args!("to undo it: {undo}"));
    } else if shared.is_empty() && others.is_empty() {
        say(format_args!("nothing has changed since checkpoint {name}"));
    }
}
