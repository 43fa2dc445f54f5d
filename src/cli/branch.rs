//! `beneath apply` and `beneath branch`, and the `--branch` of `run` and `mcp`.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::Sandbox;
use crate::branch::Branch;
use clap::ValueHint;

use crate::cli::checkpoint::rollback::{self, Subcommand};
use crate::cli::checkpoint::{StoreFlags, say_list};
use crate::cli::command_flags::GuardFlags;
use crate::cli::output::say;
use crate::cli::policy_flags::{PolicyFlags, open_existing_branch, open_root};

#[derive(clap::Args)]
#[command(after_help = "\
Your own changes to other paths stay. If you and the branch have both changed a path, nothing is \
applied; name the paths to take from the branch instead. What is replaced is saved first, for `beneath undo`. \
The branch stays until it is removed.

Exits with 0 if all was applied, 1 on a conflict or if anything had to be skipped, and 2 on an error.")]
#[command(mut_arg("exclude", |flag| flag.help("Do not apply what matches this gitignore pattern, such as target/")))]
pub(crate) struct ApplyArgs {
    /// Apply only these, even where you have changed them too; relative to the root or absolute
    #[arg(value_name = "PATH", value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,
    /// The directory that the branch is of
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    root: PathBuf,
    /// The branch
    #[arg(long, value_name = "NAME")]
    branch: String,
    /// Change nothing, and print what would change
    #[arg(long, conflicts_with = "exclude")]
    dry_run: bool,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    guards: GuardFlags,
    #[command(flatten)]
    policy: PolicyFlags,
}

#[derive(clap::Args)]
pub(crate) struct ManageArgs {
    /// The directory that the branches are of
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    root: PathBuf,
    /// Print the name of each branch, which is the default
    #[arg(long)]
    list: bool,
    /// Discard this branch, with all its changes
    #[arg(long, value_name = "NAME", conflicts_with = "list")]
    remove: Option<String>,
}

/// Opens the branch that `--branch` names, if it names one, and makes `sandbox` that branch's.
pub(crate) fn enter(name: Option<&str>, sandbox: &mut Sandbox) -> crate::Result<Option<Branch>> {
    let branch = name.map(|name| Branch::open(sandbox, name)).transpose()?;
    branch.iter().for_each(|branch| *sandbox = branch.sandbox().clone());
    Ok(branch)
}

pub(crate) fn apply(args: &ApplyArgs) -> Result<ExitCode, Box<dyn Error>> {
    let (base, mut guards) = (args.policy.apply(open_root(&args.root)?)?, args.guards.clone());
    guards.add_profile(&args.policy.profile().commands.guards);
    let branch = guards.apply_to_branch(open_existing_branch(&base, &args.branch)?);
    let (done, saved) = if args.dry_run {
        let done = branch.dry_run(&args.paths)?;
        done.changes().summary().iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
        (done, None)
    } else {
        let applied = branch.apply(&args.store.open(&base)?, &args.paths)?;
        say_list("changed:", &applied.result().changes().summary());
        (applied.result().clone(), applied.saved().cloned())
    };
    let quoted = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|path| format!("{path:?}")));
    say_list(
        "conflict: these were changed both in the root and in the branch:",
        &quoted(done.conflicts()),
    );
    say_list(
        "skipped, as they are refused or would replace your own work:",
        &quoted(done.skipped()),
    );
    if done
        .skipped()
        .iter()
        .any(|path| path.ends_with(".git/index") || path.starts_with(".git/refs"))
    {
        say(
            "hint: to get the branch's commits beside yours, run `git branch NAME` in it and apply . again",
        );
    }
    let (name, part) = (&args.branch, if done.is_complete() { "" } else { " in part" });
    match saved {
        _ if !done.conflicts().is_empty() => {
            say("nothing was applied; name the paths to take from the branch, or . for all")
        }
        _ if args.dry_run => say("that was a dry run, and nothing was changed"),
        Some(saved) => {
            let undo = rollback::command(
                Subcommand::Undo,
                base.root(),
                &args.store,
                None,
                &args.policy,
                saved.name(),
            );
            say(format_args!("applied {name:?}{part}; to undo it: {undo}"));
        }
        None => say(format_args!("{name:?} has nothing to apply")),
    }
    Ok(if done.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(crate) fn manage(args: &ManageArgs) -> Result<ExitCode, Box<dyn Error>> {
    let base = open_root(&args.root)?;
    match &args.remove {
        Some(name) => Branch::remove(&base, name)?,
        None => {
            Branch::list(&base)?.iter().try_for_each(|name| writeln!(io::stdout(), "{name}"))?
        }
    }
    Ok(ExitCode::SUCCESS)
}
