//! The command line. It is in the library so that the Python package can hold it too.

#![allow(clippy::disallowed_methods, reason = "the user names host paths on the command line")]

mod branch;
mod cache;
mod check;
mod checkpoint;
mod command_flags;
#[cfg(target_os = "linux")]
mod crash;
mod doctor;
mod extract;
mod mcp;
mod output;
mod policy_flags;
mod profile;
#[cfg(unix)]
mod pty;
mod run;
mod shell;
mod ungranted;
mod values;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub use self::profile::Profile;

/// Keeps untrusted paths and commands inside one directory.
#[derive(Parser)]
#[command(name = "beneath", version, defer = true)]
enum Cli {
    /// Say where each path lands in the root, or why it is refused
    Check(check::Args),
    /// Run a command that the kernel confines to the root
    Run(Box<run::Args>),
    /// Unpack an untrusted tar or zip archive into a directory
    Extract(extract::Args),
    /// Record the tree, so that changes to it can be reviewed and undone
    Checkpoint(checkpoint::manage::Args),
    /// Say what has changed since a checkpoint, or in a branch
    Diff(checkpoint::diff::Args),
    /// Make the tree, or some paths in it, what a checkpoint holds
    Restore(checkpoint::rollback::RestoreArgs),
    /// Take back what a `run --checkpoint` changed, and keep all other work
    Undo(checkpoint::rollback::UndoArgs),
    /// Make a branch's changes in the root
    Apply(branch::ApplyArgs),
    /// List or remove the root's branches
    Branch(branch::ManageArgs),
    /// List or remove the caches that toolchains keep for each root
    Cache(cache::Args),
    /// Check a program's files in each state that a power cut could leave
    #[cfg(target_os = "linux")]
    Crash(Box<crash::Args>),
    /// Say what this host can enforce, and how to get the rest
    Doctor(doctor::Args),
    /// Serve file tools for the given directories over MCP, on standard input and output
    Mcp(mcp::Args),
    /// Print a profile for coding agents, to save as a file and give to --profile
    Profile,
    /// Print the completion script for a shell
    Completions {
        /// The shell that will load it
        shell: clap_complete::Shell,
    },
}

/// `run` passes its command's exit code on, so it needs one of its own that commands rarely use.
const RUN_FAILED: u8 = 125;
const FAILED: u8 = 2;

/// Runs the `beneath` command. The first of `arguments` is the program's name.
///
/// It takes over the process: it handles signals, uses the standard streams, and may exit.
pub fn main(arguments: Vec<OsString>) -> ExitCode {
    let is_run = arguments.get(1).is_some_and(|name| name == "run");
    let failed = ExitCode::from(if is_run { RUN_FAILED } else { FAILED });
    let result = match Cli::try_parse_from(arguments) {
        Ok(Cli::Check(args)) => check::main(args),
        Ok(Cli::Run(args)) => run::main(&args.with_profile()),
        Ok(Cli::Extract(args)) => extract::main(&args),
        Ok(Cli::Checkpoint(args)) => checkpoint::manage::main(&args),
        Ok(Cli::Diff(args)) => checkpoint::diff::main(&args),
        Ok(Cli::Restore(args)) => checkpoint::rollback::restore(&args),
        Ok(Cli::Undo(args)) => checkpoint::rollback::undo(&args),
        Ok(Cli::Apply(args)) => branch::apply(&args),
        Ok(Cli::Branch(args)) => branch::manage(&args),
        Ok(Cli::Cache(args)) => cache::main(&args),
        #[cfg(target_os = "linux")]
        Ok(Cli::Crash(args)) => crash::main(&args),
        Ok(Cli::Doctor(args)) => doctor::main(args),
        Ok(Cli::Mcp(args)) => mcp::main(args),
        Ok(Cli::Profile) => print(profile::FOR_AGENTS.as_bytes()),
        Ok(Cli::Completions { shell }) => print_completions(shell),
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { failed } else { ExitCode::SUCCESS };
        }
    };
    result.unwrap_or_else(|error| {
        output::say(error);
        failed
    })
}

fn print_completions(shell: clap_complete::Shell) -> Result<ExitCode, Box<dyn Error>> {
    // The generator panics if its writer fails, as a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "beneath", &mut script);
    print(&script)
}

fn print(text: &[u8]) -> Result<ExitCode, Box<dyn Error>> {
    io::stdout().write_all(text)?;
    Ok(ExitCode::SUCCESS)
}
