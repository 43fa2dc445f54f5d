//! `beneath run`: one confined command, in the place of this process.

mod flags;
mod hint;
pub(crate) mod refusals;
#[cfg(unix)]
mod signals;
#[cfg(unix)]
mod supervise;
#[cfg(unix)]
mod terminal;

use std::error::Error;
use std::process::ExitCode;

use beneath::exec::{Child, Command, Enforcement, ExitStatus, Guarantee};
use beneath::{ErrorKind, Sandbox};

pub(crate) use self::flags::Args;
use crate::say;

/// As `timeout(1)` has it.
const TIMED_OUT: u8 = 124;

pub(crate) fn main(args: &Args) -> Result<ExitCode, Box<dyn Error>> {
    let mut sandbox = args.policy.apply(crate::open_root(&args.root)?)?;
    let before = args.checkpoint.take(&mut sandbox, &args.policy)?;
    let report = || before.iter().for_each(|checkpoint| checkpoint.report());
    let start = |command: &mut Command| start(command, args, &sandbox);
    let status = cfg_select! {
        unix => { supervise::run(args.command(&sandbox)?, start, report)? }
        _ => { start(&mut args.command(&sandbox)?)?.wait().inspect(|_| report())? }
    };
    if !args.quiet {
        refusals::summary(&status)
            .into_iter()
            .chain(hint::after(&status, args, &sandbox))
            .for_each(say);
    }
    Ok(exit_code(&status).into())
}

fn start(command: &mut Command, args: &Args, sandbox: &Sandbox) -> Result<Child, Box<dyn Error>> {
    let child = command.spawn().map_err(|error| {
        let unstartable = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied);
        match unstartable.then(|| hint::missing_grant(args, sandbox)).flatten() {
            Some(hint) => format!("{error}\nbeneath: hint: {hint}").into(),
            None => Box::<dyn Error>::from(error),
        }
    })?;
    if !args.quiet {
        warn_of_gaps(child.enforcement());
    }
    Ok(child)
}

fn warn_of_gaps(enforcement: &Enforcement) {
    // Giving up `exec-rules` for `live-rules` is the default, and nothing that this host lacks.
    let is_traded =
        |name| name == Guarantee::ExecRules && enforcement.is_enforced(Guarantee::LiveRules);
    let missing = enforcement.not_enforced().filter(|(name, _)| !is_traded(*name));
    let missing: Vec<_> = missing.map(|(name, _)| name.as_str()).collect();
    if !missing.is_empty() {
        let (tier, missing) = (enforcement.tier(), missing.join(", "));
        say(format_args!("warning: not enforced in the {tier} tier: {missing}"));
    }
}

fn exit_code(status: &ExitStatus) -> u8 {
    match (status.code(), status.signal()) {
        (Some(code), _) => code as u8,
        (_, Some(signal)) => (128 + signal) as u8,
        (None, None) => TIMED_OUT,
    }
}
