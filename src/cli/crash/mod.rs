//! `beneath crash`: tests an unmodified program against power cuts and failed calls.

mod failed_calls;
mod findings;
mod flags;
mod power_cuts;
mod runner;

use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use crate::Sandbox;
use indicatif::ProgressBar;

use self::findings::{FailedCheck, FailedCommand, Findings, LossKinds};
pub(crate) use self::flags::Args;
use self::runner::{Runner, write_state};

type Result<T, E = Box<dyn Error + Send + Sync>> = std::result::Result<T, E>;

/// The most that the fixture and the workload's files may hold together.
const MAX_TREE: u64 = 1 << 30;

pub(crate) fn main(args: &Args) -> Result<ExitCode, Box<dyn Error>> {
    test(args).map_err(|error| match error.downcast_ref::<crate::Error>() {
        // The operation and the path `.` mean nothing to a user of the command line.
        Some(error) if error.operation() == crate::Operation::Explore => {
            error.reason().to_string().into()
        }
        _ => error as _,
    })
}

fn test(args: &Args) -> Result<ExitCode> {
    if let Some(dir) =
        args.keep.as_ref().filter(|dir| dir.read_dir().is_ok_and(|mut it| it.next().is_some()))
    {
        return Err(format!("--keep {dir:?} is not empty").into());
    }
    let runner = Runner::new(args)?;
    let (mut findings, is_exhaustive) = match args.fail {
        Some(errno) => failed_calls::sweep(args, &runner, errno)?,
        None => power_cuts::explore(args, &runner)?,
    };
    let groups = findings.take_groups();
    let report = match args.json {
        true => crate::cli::output::to_line(&findings.to_json(&groups, is_exhaustive)) + "\n",
        false => findings.to_text(&groups, is_exhaustive),
    };
    io::stdout().write_all(report.as_bytes())?;
    if let Some(dir) = args.keep.as_ref().filter(|_| !groups.is_empty()) {
        std::fs::create_dir_all(dir).map_err(|error| format!("cannot create {dir:?}: {error}"))?;
        let kept = Sandbox::new(dir)?;
        for (number, FailedCheck { tree, printed, .. }) in
            (1..).zip(groups.iter().map(|it| &it.simplest))
        {
            write_state(tree, printed, &kept, &format!("{number}"))?;
        }
    }
    Ok(if groups.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Copies the fixture into memory.
fn fixture(args: &Args) -> Result<Sandbox> {
    let fixture = Sandbox::new(args.root.as_ref().ok_or("no fixture was given")?)?;
    let overlaps = |grant: &&std::path::PathBuf| {
        grant
            .canonicalize()
            .is_ok_and(|real| real.starts_with(fixture.root()) || fixture.root().starts_with(real))
    };
    match args.flags.grants.write.iter().find(overlaps) {
        Some(grant) => {
            Err(format!("--write {grant:?} would let the workload change the fixture itself")
                .into())
        }
        None => Ok(fixture.copy_to_memory(MAX_TREE)?),
    }
}

/// Fails unless the check passes on the tree that a whole run left.
fn expect_pass(runner: &Runner<'_>, tree: &Sandbox, printed: &[u8]) -> Result<()> {
    let output = runner.check(tree, printed, Some(0))?;
    if output.status.success() {
        return Ok(());
    }
    Err(format!(
        "on the finished run, with nothing lost, {}",
        FailedCommand { command: "check", output }
    )
    .into())
}

/// Calls `check` on each of `cases` with its index, and shows the progress. The first error ends the work.
fn in_parallel<T>(
    args: &Args,
    cases: impl Iterator<Item = T> + Send,
    check: impl Fn(usize, T) -> Result<Option<(LossKinds, FailedCheck)>> + Sync,
) -> Result<Findings> {
    let (cases, findings) = (Mutex::new(Some(cases.enumerate())), Mutex::new(Findings::default()));
    let cases = || cases.lock().unwrap_or_else(PoisonError::into_inner);
    let (next, bar) = (|| cases().as_mut()?.next(), ProgressBar::new_spinner());
    let work = || -> Result<()> {
        while let Some((index, case)) = next() {
            let outcome = check(index, case).inspect_err(|_| *cases() = None)?;
            let mut findings = findings.lock().unwrap_or_else(PoisonError::into_inner);
            findings.add(outcome);
            bar.set_message(format!(
                "{} states checked, {} failed",
                findings.checked, findings.failed
            ));
        }
        Ok(())
    };
    let jobs = args
        .jobs
        .or_else(|| std::thread::available_parallelism().ok())
        .map_or(1, NonZeroUsize::get);
    let ended = std::thread::scope(|scope| {
        // With fewer threads than were asked for, the work only takes longer.
        let helpers = Vec::from_iter(
            (1..jobs).map_while(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()),
        );
        let own = work();
        helpers
            .into_iter()
            .map(|it| it.join().unwrap_or(Err("a thread panicked".into())))
            .fold(own, Result::and)
    });
    bar.finish_and_clear();
    ended.map(|()| findings.into_inner().unwrap_or_else(PoisonError::into_inner))
}
