//! `beneath run --checkpoint`: a checkpoint before the command, and what changed after it.

use std::error::Error;
use std::io::{self, Write};

use beneath::Sandbox;
use beneath::checkpoint::Checkpoints;

use super::{StoreFlags, explain, progress, restore};
use crate::policy_flags::PolicyFlags;
use crate::say;

/// More would push the command's own output off the screen.
const MAX_SHOWN: usize = 100;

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
    checkpoints: Checkpoints,
    name: String,
    undo: String,
}

impl Flags {
    /// Takes the checkpoint if one is wanted, and keeps the commands of `sandbox` out of its store.
    pub(crate) fn take(
        &self,
        sandbox: &mut Sandbox,
        policy: &PolicyFlags,
    ) -> Result<Option<Before>, Box<dyn Error>> {
        if !self.checkpoint {
            return Ok(None);
        }
        let checkpoints = self.store.open(sandbox)?;
        *sandbox = checkpoints.sandbox().clone();
        let taken = progress::show(&checkpoints, |it| it.create(None)).map_err(explain)?;
        let undo = restore::command(sandbox.root(), &self.store, None, policy, taken.name());
        Ok(Some(Before { checkpoints, name: taken.name().into(), undo }))
    }
}

impl Before {
    /// It goes to standard error, and a failure here does not replace the command's exit code.
    pub(crate) fn report(&self) {
        // They were caught for the command, and nothing would answer them now.
        #[cfg(unix)]
        for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
            let always = std::sync::Arc::new(true.into());
            let _ = signal_hook::flag::register_conditional_default(signal, always);
        }
        let Self { checkpoints, name, undo } = self;
        match progress::show(checkpoints, |it| it.diff(Some(name), &[])) {
            Ok(diff) if diff.is_empty() => {
                return say(format_args!("nothing has changed since checkpoint {name}"));
            }
            Ok(diff) => {
                say(format_args!("changed since checkpoint {name}:"));
                let lines = diff.iter().take(MAX_SHOWN).map(|change| format!("  {change}\n"));
                let _ = io::stderr().write_all(String::from_iter(lines).as_bytes());
                if let more @ 1.. = diff.len().saturating_sub(MAX_SHOWN) {
                    say(format_args!("and {more} more, which `beneath diff` shows"));
                }
            }
            Err(error) => say(format_args!("cannot tell what changed: {}", explain(error))),
        }
        say(format_args!("to undo it: {undo}"));
    }
}
