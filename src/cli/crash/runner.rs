//! Runs the workload and the check, both confined.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Sandbox;
use crate::exec::{Command, Guarantee, Output, Signal, Signaller, Stdio, Toolchain};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::{Args, Result};

/// The commands that are running, by thread, or `None` once this process has been interrupted.
type RunningCommands = Arc<Mutex<Option<HashMap<std::thread::ThreadId, Signaller>>>>;

pub(super) struct Runner<'a> {
    args: &'a Args,
    running: RunningCommands,
}

impl<'a> Runner<'a> {
    /// From now on, a signal kills the commands and makes each call fail, so that temporary trees are removed.
    pub(super) fn new(args: &'a Args) -> Result<Self> {
        let running = RunningCommands::new(Mutex::new(Some(HashMap::new())));
        let (mut signals, shared) =
            (signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?, running.clone());
        std::thread::Builder::new().spawn(move || {
            signals.forever().next();
            let commands = shared.lock().unwrap_or_else(PoisonError::into_inner).take();
            commands.iter().flatten().for_each(|(_, command)| command.send(Signal::Kill));
        })?;
        Ok(Self { args, running })
    }

    fn with_grants(&self, mut command: Command) -> Result<Command> {
        self.args.flags.apply(command.toolchain(Toolchain::VirtualEnv))?;
        // The guards protect the user's own trees, which only a write grant reaches. On a private copy
        // they would only change the calls that git makes.
        if self.args.flags.grants.write.is_empty() {
            command.no_git_guard().no_settings_guard();
        }
        Ok(command)
    }

    pub(super) fn workload(&self, sandbox: &Sandbox) -> Result<Command> {
        let (program, arguments) = self.args.words.split_first().ok_or("no workload was given")?;
        let mut command = self.with_grants(at_fixed_path(sandbox).command(program))?;
        // Only the broker sees `sync` and `syncfs`.
        command.args(arguments).require(Guarantee::LiveRules);
        Ok(command)
    }

    /// Runs the check on a copy of `tree` on disk. `printed` is the workload's output so far, and
    /// `status` its exit code, if it has ended.
    pub(super) fn check(
        &self,
        tree: &Sandbox,
        printed: &[u8],
        status: Option<i32>,
    ) -> Result<Output> {
        let scratch = Sandbox::temp()?;
        write_state(tree, printed, &scratch, "state")?;
        let (state, output) = (scratch.subdir("state")?, scratch.root().join("state.output"));
        let mut command = self.with_grants(at_fixed_path(&state).shell(&self.args.check))?;
        command.allow_read(&output).env("BENEATH_OUTPUT", &output).timeout(self.args.check_timeout);
        command.envs(status.map(|code| ("BENEATH_STATUS", code.to_string())));
        self.finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    pub(super) fn finish(&self, command: &mut Command) -> Result<Output> {
        let running = || self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let (child, thread) = (command.spawn()?, std::thread::current().id());
        running().as_mut().ok_or("interrupted")?.insert(thread, child.signaller());
        let output = child.wait_with_output();
        running().as_mut().ok_or("interrupted")?.remove(&thread);
        Ok(output?)
    }
}

/// Gives the workload and every check the same path, so that a path which the workload stores stays valid.
fn at_fixed_path(sandbox: &Sandbox) -> Sandbox {
    sandbox.with_vfs(sandbox.vfs().shown_at("/fixture".as_ref()))
}

/// Writes `tree` to the directory `name`, and `printed` to the file `name.output`.
pub(super) fn write_state(
    tree: &Sandbox,
    printed: &[u8],
    parent: &Sandbox,
    name: &str,
) -> Result<()> {
    if let Some(path) = tree
        .copy_dir_all(".", parent, name)?
        .iter()
        .find(|path| parent.symlink_metadata(std::path::Path::new(name).join(path)).is_err())
    {
        return Err(format!(
            "{path:?} cannot be copied for the check, since its mode makes it unreadable"
        )
        .into());
    }
    Ok(parent.write(format!("{name}.output"), printed)?)
}
