//! Starts a command: applies the git and settings guards, retries without the broker if the broker
//! is unavailable, and writes the audit record.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{CacheUse, Command, Timeout};
use crate::audit::CommandRecord;
use crate::error::Cause;
use crate::exec::child::RunningCommand;
use crate::exec::error::{invalid, invalid_because, system_failure};
use crate::exec::guarantee::Availability;
use crate::exec::plan::{AccessMode, GrantOrigin, Plan};
use crate::exec::rules::ShouldScan;
use crate::exec::stdio::Streams;
use crate::exec::{Child, Guarantee, Obstacle, Stdio, cache, network, os, toolchain};
use crate::guard::Outside;
use crate::{Error, ErrorKind, Operation, Result, ambient};

impl Command {
    pub(super) fn start(&self, output: &Stdio, default_timeout: Option<Duration>) -> Result<Child> {
        let timeout = match self.timeout {
            Timeout::Default => default_timeout,
            Timeout::Chosen(timeout) => timeout,
        };
        let program = Path::new(&self.request.program);
        // Keep the id to 53 bits, so that JSON parsers that use floating point read it exactly.
        let id = RandomState::new().hash_one(std::process::id()) >> 11;
        let args = self.request.arguments.clone();
        let mut record = CommandRecord { id: Some(id), args, ..<_>::default() };
        self.sandbox.record_command(Operation::CommandStart, program, record.clone(), None)?;
        let child = self.launch(output, timeout, id);
        let child = child.map_err(|cause| Error::new(Operation::Command, program, cause));
        if let Ok(enforcement) = child.as_ref().map(Child::enforcement) {
            record.tier = Some(enforcement.tier().as_str());
            record.enforced = enforcement.enforced().map(Guarantee::as_str).collect();
            record.not_enforced =
                enforcement.not_enforced().map(|(name, _)| name.as_str()).collect();
        }
        // If an audit sink fails, `child` is dropped, which kills it. So no command keeps running
        // without a record.
        let recorded =
            self.sandbox.record_command(Operation::Command, program, record, child.as_ref().err());
        child.and_then(|child| recorded.map(|()| child))
    }

    fn launch(&self, output: &Stdio, timeout: Option<Duration>, id: u64) -> Result<Child, Cause> {
        os::supported()?;
        network::check(&self.request)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if let Some(name) = self.request.environment.invalid_name() {
            // Show the name only up to the `=`, because the rest is probably a value, which may be
            // secret.
            let name = name.to_string_lossy();
            let name = name.split_inclusive('=').next().unwrap_or_default();
            return Err(invalid(format!("{name:?} cannot start the name of a variable")));
        }
        let start = self.start_directory()?;
        let request = toolchain::with_git_settings(&self.request, &self.sandbox);
        let sandbox = cfg_select! {
            all(feature = "fuse", target_os = "linux") => { &self.sandbox.for_commands()? }
            _ => { &self.sandbox }
        };
        // An in-memory sandbox may be a private copy of a directory on disk. Give it no cache,
        // because it must not write to the cache of that directory.
        let wants_cache = self.cache == CacheUse::Wanted && sandbox.volumes.is_empty();
        let (request, sandbox) = cache::with_state(request, sandbox, wants_cache)?;
        let stream = |index: usize, default| {
            self.streams[index].as_ref().or(self.terminal.as_ref()).unwrap_or(default)
        };
        let null = Stdio::null();
        let chosen = [stream(0, &null), stream(1, output), stream(2, output)];
        let (streams, pipes) = Streams::open(chosen, self.terminal.as_ref())?;
        let launch = |broker: Availability| {
            let (sandbox, scan) = match broker {
                Ok(()) => (self.guards.apply(&sandbox, self.outside())?, ShouldScan::No),
                Err(_) => (self.guards.apply_as_patterns(&sandbox)?, ShouldScan::Yes),
            };
            let launched = sandbox.with_mount_plan(scan, deadline, |mount_plan| {
                let (start, broker) = (start.clone(), broker.clone());
                let (request, session) = (&*request, self.session.as_ref());
                let plan = Plan { request, mount_plan, start, deadline, broker, id, session };
                Ok((os::launch(&plan, &streams)?, plan.mount_plan.widened()))
            });
            launched.map_err(|cause| self.with_remedy_for_guards(cause))
        };
        let ((process, enforcement), widened) =
            launch(self.broker()).or_else(|cause| match cause {
                Cause::NoBroker(obstacle) => launch(Err(Obstacle::new(obstacle.0, obstacle.1))),
                cause => Err(cause),
            })?;
        let running = RunningCommand::new(
            process,
            enforcement,
            widened,
            self.request.program.clone().into(),
            id,
            self.sandbox.clone(),
        )
        .in_session(self.session.as_ref().map(|it| it.state.clone()));
        Ok(Child::new(running, pipes, self.output_limit))
    }

    /// If `cause` says that `path-rules` cannot be enforced, extends its message to say that the
    /// default guards need `path-rules`, and how to disable them. Without that hint, the error
    /// would puzzle a caller who has set no rule.
    fn with_remedy_for_guards(&self, cause: Cause) -> Cause {
        let is_for_rules = cause.kind() == ErrorKind::NotEnforceable
            && cause.to_string().contains(Guarantee::PathRules.as_str());
        if !is_for_rules || !(self.guards.git || self.guards.settings) {
            return cause;
        }
        let remedy = "The default guards are path rules; --no-git-guard and --no-settings-guard, or \
                      the methods of those names, lift them";
        Cause::new(ErrorKind::NotEnforceable, format!("{cause}. {remedy}"))
    }

    /// What the command can reach besides the sandbox: its grants, and its temporary directory.
    fn outside(&self) -> Outside {
        let granted = |access: fn(AccessMode) -> bool| {
            let grants = self.request.grants.iter();
            let chosen =
                grants.filter(move |it| it.origin == GrantOrigin::Caller && access(it.access));
            chosen.filter_map(|grant| {
                Some(ambient::resolve(&std::path::absolute(&grant.path).ok()?).0)
            })
        };
        let temporary = ["/tmp".into(), "/dev/shm".into(), std::env::temp_dir()];
        Outside {
            readable: granted(|_| true).collect(),
            writable: granted(|access| access == AccessMode::Write).chain(temporary).collect(),
        }
    }

    fn broker(&self) -> Availability {
        if self.request.no_broker {
            Err(Obstacle::new("the broker is turned off", "leave it on"))
        } else {
            os::check_broker()
        }
    }

    fn start_directory(&self) -> Result<PathBuf, Cause> {
        let Some(path) = &self.current_dir else { return Ok(PathBuf::new()) };
        let unusable = |error: Error| match error.cause() {
            cause @ Cause::Os(_) => {
                invalid_because(format_args!("cannot start in {path:?}"), cause)
            }
            cause => Cause::new(error.kind(), format!("cannot start in {path:?}: {cause}")),
        };
        if !self.sandbox.metadata(path).map_err(unusable)?.is_dir() {
            let message = format!("cannot start in {path:?}: it is not a directory");
            return Err(system_failure(io::ErrorKind::InvalidInput, message));
        }
        let real = self.sandbox.validate_path(path).map_err(unusable)?;
        Ok(real.strip_prefix(self.sandbox.root()).unwrap_or(&real).to_owned())
    }
}
