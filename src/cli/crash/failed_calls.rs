//! Runs the workload once for each of its calls, with that call failed.

use std::io::{self, BufRead, IsTerminal, Read, Seek, Write};
use std::sync::{Arc, Mutex, PoisonError};

use crate::Sandbox;
use crate::exec::{Output, Stdio};
use crate::testing::faults::{Call, Fault, Faults};
use serde_json::json;

use super::findings::{FailedCheck, FailedCommand, Findings, LossKinds, generalize};
use super::flags::Errno;
use super::runner::Runner;
use super::{Args, Result, expect_pass, fixture, in_parallel};

/// The calls that can fail with `ENOSPC`, and then those that can fail only with `EIO`.
const NEED_SPACE: &[Call] = &[
    Call::Write,
    Call::Sync,
    Call::Create,
    Call::Rename,
    Call::SetLen,
    Call::CreateDir,
    Call::Link,
    Call::Symlink,
];
const NEED_NO_SPACE: &[Call] = &[Call::Remove, Call::Read];

/// Returns the findings, and whether they cover every call.
pub(super) fn sweep(args: &Args, runner: &Runner<'_>, errno: Errno) -> Result<(Findings, bool)> {
    let fixture = fixture(args)?;
    let (first_input, input) = tee_input()?;
    let (clean, output) = run(args, runner, &fixture, first_input, None)?;
    let input = input.lock().unwrap_or_else(PoisonError::into_inner).clone();
    if !output.status.success() {
        return Err(
            format!("with no fault, {}", FailedCommand { command: "workload", output }).into()
        );
    }
    let kinds = NEED_SPACE.iter().chain(NEED_NO_SPACE.iter().filter(|_| errno == Errno::Io));
    let counts = Vec::from_iter(kinds.map(|&kind| (kind, clean.count(kind))));
    let total: u64 = counts.iter().map(|(_, count)| count).sum();
    if total == 0 {
        return Err(
            "the workload made no call on the fixture that can fail, so there is nothing to test"
                .into(),
        );
    }
    clean.clear();
    expect_pass(runner, clean.sandbox(), &output.stdout)?;

    let calls = counts.into_iter().flat_map(|(kind, count)| (0..count).map(move |nth| (kind, nth)));
    let stride = (total as usize).div_ceil(args.budget.get());
    let findings = in_parallel(args, calls.step_by(stride), |index, (kind, nth)| {
        let fault = match errno {
            Errno::Io => Fault::errno(rustix::io::Errno::IO.raw_os_error()),
            Errno::NoSpace => Fault::errno(rustix::io::Errno::NOSPC.raw_os_error()),
        };
        let (faults, output) =
            run(args, runner, &fixture, file_with(&input)?.into(), Some(fault.on(kind).nth(nth)))?;
        let struck = faults.trace().into_iter().find(|call| call.is_faulty());
        let names = Vec::from_iter(struck.iter().flat_map(|call| call.names()));
        faults.clear();
        // The workload may give up, but it may not hang or die of a signal.
        let (status, printed) = (output.status.to_string(), output.stdout.clone());
        let verdict = match output.status.code() {
            Some(code) => FailedCommand {
                command: "check",
                output: runner.check(faults.sandbox(), &printed, Some(code))?,
            },
            None => FailedCommand { command: "workload", output },
        };
        if verdict.output.status.success() {
            return Ok(None);
        }
        let shown = Vec::from_iter(names.iter().map(|name| format!("{name:?}"))).join(" and ");
        let failure = FailedCheck {
            rank: (1, index),
            account: format!(
                "{kind:?} number {} failed, on {shown}\n  the workload ended with {status}",
                nth + 1
            ),
            details: json!({
                "call": format!("{kind:?}"),
                "number": nth + 1,
                "names": Vec::from_iter(names.iter().copied().map(crate::cli::output::text)),
            }),
            tree: faults.sandbox().clone(),
            printed,
            verdict,
        };
        let cause = format!("{kind:?} {:?}", Vec::from_iter(names.into_iter().map(generalize)));
        Ok(Some((LossKinds::from([cause]), failure)))
    })?;
    Ok((findings, stride == 1))
}

fn run(
    args: &Args,
    runner: &Runner<'_>,
    fixture: &Sandbox,
    input: Stdio,
    fault: Option<Fault>,
) -> Result<(Faults, Output)> {
    let faults = Faults::new(&fixture.fork()?);
    let mut command = runner.workload(faults.sandbox())?;
    command.stdin(input).timeout(args.flags.timeout().unwrap_or(args.check_timeout));
    fault.into_iter().for_each(|fault| faults.inject(fault));
    // The check needs all of the output, and capturing keeps only its ends.
    let mut printed = file_with(b"")?;
    let mut output = runner.finish(command.stdout(printed.try_clone()?).stderr(Stdio::piped()))?;
    printed.rewind()?;
    printed.read_to_end(&mut output.stdout)?;
    Ok((faults, output))
}

fn file_with(contents: &[u8]) -> Result<std::fs::File> {
    let file = Sandbox::temp()?.tempfile()?;
    file.write_all_at(contents, 0)?;
    Ok(file.into_std()?)
}

/// Returns this process's input for the first run, and a copy of what that run is given, for the others.
fn tee_input() -> Result<(Stdio, Arc<Mutex<Vec<u8>>>)> {
    let ((reader, mut writer), copy) = (io::pipe()?, Arc::<Mutex<Vec<u8>>>::default());
    let kept = copy.clone();
    let pass_on = move || {
        let mut input = io::stdin().lock();
        while !input.is_terminal()
            && let Ok(data @ [_, ..]) = input.fill_buf()
        {
            kept.lock().unwrap_or_else(PoisonError::into_inner).extend(data);
            let Ok(len) = writer.write_all(data).map(|()| data.len()) else { return };
            input.consume(len);
        }
    };
    std::thread::Builder::new().spawn(pass_on)?;
    Ok((reader.into(), copy))
}
