//! Checks each state that a power cut could leave.

use std::fs::File;
use std::io::{self, BufReader, BufWriter};

use crate::exec::Stdio;
use crate::testing::crash::{self, Explorer, LostChange, Recording, State};
use serde_json::{Value, json};

use super::findings::{FailedCheck, FailedCommand, Findings, LossKinds, generalize};
use super::flags::ModelFlag;
use super::runner::Runner;
use super::{Args, Result, expect_pass, fixture, in_parallel};

/// Returns the findings, and whether they cover every state.
pub(super) fn explore(args: &Args, runner: &Runner<'_>) -> Result<(Findings, bool)> {
    let recording = match &args.load {
        Some(path) => {
            let loaded =
                File::open(path).and_then(|file| Ok(Recording::load(BufReader::new(file))?));
            loaded.map_err(|error| format!("cannot load {path:?}: {error}"))?
        }
        None => record(args, runner)?,
    };
    if let Some(path) = &args.save {
        let saved = File::create(path).and_then(|file| Ok(recording.save(BufWriter::new(file))?));
        saved.map_err(|error| format!("cannot save to {path:?}: {error}"))?;
    }
    let model = match args.model {
        ModelFlag::Portable => crash::Model::Portable,
        ModelFlag::Ext4 => crash::Model::Ext4,
    };
    let explorer = Explorer::new().model(model).sector_size(args.sector_size);
    let states = explorer.budget(args.budget.get()).seed(args.seed).states(&recording)?;
    expect_pass(runner, &recording.finished()?, &Vec::from_iter(recording.labels()).concat())?;
    let check = |index, state| check(runner, index, &state);
    Ok(match &args.state {
        Some(id) => (in_parallel(args, [states.replay(id)?].into_iter(), check)?, false),
        None => {
            let is_exhaustive = states.is_exhaustive();
            (in_parallel(args, states, check)?, is_exhaustive)
        }
    })
}

fn record(args: &Args, runner: &Runner<'_>) -> Result<Recording> {
    Ok(Recording::of(&fixture(args)?, |copy, progress| {
        let mut command = runner.workload(copy).map_err(io::Error::other)?;
        let output = runner.finish(command.stdin(Stdio::inherit()).stdout(progress.pipe()?));
        match output.map_err(io::Error::other)?.status {
            status if status.success() => Ok(()),
            status => Err(io::Error::other(status.to_string())),
        }
    })?)
}

fn check(
    runner: &Runner<'_>,
    index: usize,
    state: &State,
) -> Result<Option<(LossKinds, FailedCheck)>> {
    let printed = Vec::from_iter(state.labels()).concat();
    let output = runner.check(state.sandbox(), &printed, None)?;
    if output.status.success() {
        return Ok(None);
    }
    let losses = state.losses();
    let cause = |lost: &LostChange| format!("{:?} {:?}", lost.kind(), lost.path().map(generalize));
    // The last line of a state's own account tells a Rust caller how to replay it.
    let account = state.to_string();
    let account = account.rsplit_once('\n').map_or(&*account, |(story, _)| story);
    let failure = FailedCheck {
        rank: (losses.len(), index),
        account: format!("{account}\n  --state {} checks this state alone", state.id()),
        details: json!({ "id": state.id(), "lost": Vec::from_iter(losses.iter().map(to_json)) }),
        tree: state.sandbox().clone(),
        printed,
        verdict: FailedCommand { command: "check", output },
    };
    Ok(Some((losses.iter().map(cause).collect(), failure)))
}

fn to_json(lost: &LostChange) -> Value {
    json!({
        "kind": format!("{:?}", lost.kind()),
        "path": lost.path().map(crate::cli::output::text),
        "ranges": Vec::from_iter(lost.ranges().iter().map(|range| [range.start, range.end])),
    })
}
