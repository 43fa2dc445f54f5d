//! The flags of `crash`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;

use crate::cli::command_flags::CommandFlags;

#[derive(clap::Args)]
#[command(after_help = "\
The workload runs once, confined, on a copy of the fixture in memory. The check then runs, confined, \
in each state that a power cut could leave. $BENEATH_OUTPUT names a file with what the workload had \
printed by then. With --fail, $BENEATH_STATUS is its exit code. The fixture is never changed, and may hold up to 1 GiB.

Exits with 0 if the check passes in every state, 1 if it fails in any, and 2 on an error, such as a \
check that fails on the finished run with nothing lost.")]
pub(crate) struct Args {
    /// The directory that the workload starts from
    #[arg(long, value_name = "FIXTURE", value_hint = ValueHint::DirPath, required_unless_present = "load")]
    pub(super) root: Option<PathBuf>,
    /// A shell command that recovers a state, and exits with 0 if the state is acceptable
    #[arg(long, value_name = "COMMAND")]
    pub(super) check: OsString,
    /// What the filesystem promises
    #[arg(long, value_enum, default_value_t = ModelFlag::Portable)]
    pub(super) model: ModelFlag,
    /// The unit that the disk writes whole or not at all
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = crate::cli::values::bytes)]
    pub(super) sector_size: u64,
    /// The most states to check; a workload that has more is sampled
    #[arg(long, value_name = "N", default_value = "10000")]
    pub(super) budget: NonZeroUsize,
    /// Chooses the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) seed: u64,
    /// Check only the state that has this id
    #[arg(long, value_name = "ID")]
    pub(super) state: Option<String>,
    /// Instead of cutting the power, run the workload once for each call, and fail that call
    #[arg(long, value_enum, value_name = "ERRNO", ignore_case = true)]
    #[arg(conflicts_with_all = ["load", "save", "state", "model", "seed", "sector_size"])]
    pub(super) fail: Option<Errno>,
    /// Save the fixture and the workload's run in this file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(super) save: Option<PathBuf>,
    /// Explore a saved run instead of running a workload
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with_all = ["root", "words"])]
    pub(super) load: Option<PathBuf>,
    /// Write the simplest failing state of each cause into this new directory
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(super) keep: Option<PathBuf>,
    /// How long one check may run, and one workload under --fail
    #[arg(long, value_name = "SECS", default_value = "30", value_parser = crate::cli::values::seconds)]
    pub(super) check_timeout: Duration,
    /// How many states to check at once [default: the number of CPUs]
    #[arg(long, short, value_name = "N")]
    pub(super) jobs: Option<NonZeroUsize>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub(super) json: bool,
    /// The program to test, and its arguments
    #[arg(value_name = "WORKLOAD", required_unless_present = "load", trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    pub(super) words: Vec<OsString>,
    #[command(flatten)]
    pub(super) flags: CommandFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum ModelFlag {
    /// Only what a sync has saved is certain
    Portable,
    /// What ext4 adds with its default options
    Ext4,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Errno {
    #[value(name = "EIO")]
    Io,
    #[value(name = "ENOSPC")]
    NoSpace,
}
