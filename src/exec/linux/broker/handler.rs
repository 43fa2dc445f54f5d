//! Handles one system call, from its seccomp notification to its reply.

use std::os::fd::AsFd;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::call::{self, Action, Argument};
use super::caller::Caller;
use super::debuggers::is_debugging;
use super::listener::{CallReply, Notification};
use super::live_view::Which;
use super::log::Event;
use super::masked::SlotCall;
use super::nested::Layers;
use super::operand::Operand;
use super::{Answer, Handler, Server};
use crate::ErrorKind;
use crate::error::{Cause, OsError};
use crate::exec::Tier;
use crate::vfs::{Context, Follow};

/// The most times that the broker attempts one call. It starts again after translating a path that
/// leads into `/proc`, and when a file on the path is moved or replaced during the attempt.
const MAX_ATTEMPTS: usize = 40;

impl Server {
    pub(super) fn handle(&self, notification: &Notification) -> Answer {
        let caller = Caller { thread: notification.thread, proc: self.host_proc.as_fd() };
        if !self.credentials.restore() {
            return CallReply::Fail(Errno::ACCESS).into();
        }
        if let Some(reply) = self.install_staged(notification, caller) {
            return reply.into();
        }
        if notification.call == libc::SYS_umask {
            self.umasks.note(notification.arguments[0] as u32);
            return CallReply::Continue.into();
        }
        if is_debugging(notification) {
            return self
                .handle_debugging(notification, caller)
                .unwrap_or_else(CallReply::Fail)
                .into();
        }
        if super::syncs::CALLS.contains(&notification.call) {
            return self.handle_sync(notification, caller).into();
        }
        if notification.call == libc::SYS_kill {
            return self.handle_kill(notification).into();
        }
        if let Some(reply) = self.handle_scheduling(notification) {
            return reply.into();
        }
        if let Some(reply) = self.handle_network(notification, caller) {
            return reply.into();
        }
        if let Some(reply) = self.ipc.handle(notification) {
            return reply.into();
        }
        // If the sandbox has no rules, the command's Landlock ruleset allows exactly what is
        // granted. The kernel can then execute any call that Landlock checks.
        let can_defer = !self.config.scope.has_rules
            && call::is_governed_by_landlock(notification.call)
            && self.config.sockets.may_continue(notification.call);
        let layers = match self.domains.layers_of(caller.thread, self.config.scope.has_rules) {
            Ok(Layers::InKernel) | Err(_) if can_defer => return CallReply::ContinueAndWait.into(),
            Ok(layers) => layers,
            Err(errno) => return CallReply::Fail(errno).into(),
        };
        let handler = Handler { server: self, caller, notification, layers };
        match handler.run() {
            Ok(outcome) => outcome,
            // The broker's attempt has failed, so let the kernel execute the call under Landlock.
            // Landlock allows some valid calls that the broker refuses, such as access to a granted
            // directory that has been moved, or a rename from one grant to another.
            Err(cause)
                if can_defer && !matches!(self.errno(&cause), Errno::NOENT | Errno::EXIST) =>
            {
                CallReply::Continue.into()
            }
            Err(cause) => CallReply::Fail(self.errno(&cause)).into(),
        }
    }

    fn errno(&self, cause: &Cause) -> Errno {
        match (cause, cause.kind()) {
            (Cause::Os(error), _) => Errno::from_io_error(error).unwrap_or(Errno::IO),
            (_, ErrorKind::ReadOnly) if self.config.tier == Tier::Namespaces => Errno::ROFS,
            (_, ErrorKind::QuotaExceeded) => Errno::DQUOT,
            (_, ErrorKind::SymlinkRefused) => Errno::LOOP,
            (_, ErrorKind::InvalidPath) => Errno::NAMETOOLONG,
            (_, ErrorKind::ResourceBusy) => Errno::BUSY,
            (_, ErrorKind::AuditFailed) => Errno::IO,
            _ => Errno::ACCESS,
        }
    }
}

impl Handler<'_> {
    fn run(&self) -> Result<Answer, Cause> {
        let server = self.server;
        let (action, arguments) = match self.slot_call() {
            None => call::decode(self.notification, self.caller)?,
            Some(SlotCall::Answered(reply)) => return Ok(reply.into()),
            Some(SlotCall::Map(path)) => (
                Action::MapMasked,
                vec![Argument::Path { dir: libc::AT_FDCWD, path, follow: Follow::No }],
            ),
        };
        match action {
            // `handle_network` passes a socket call on only if its address is a path. The address
            // is no longer a path, so another of the command's threads has changed it.
            Action::Other => return Err(Errno::ACCESS.into()),
            Action::Native => return Ok(CallReply::Continue.into()),
            Action::RestrictSelf { ruleset } => return Ok(self.restrict_self(ruleset).into()),
            _ => {}
        }
        let event = Event::new(&action, &arguments);
        server.log.check_sinks(&event)?;
        let mode = action.mode_to_create();
        // Linux returns `EMFILE` before it creates or truncates the file, so do the same.
        if matches!(action, Action::Open { flags, .. } if mode.is_some() || flags.contains(OFlags::TRUNC))
            && !self.caller.has_free_descriptor()?
        {
            return Err(Errno::MFILE.into());
        }
        let umask = mode.map_or(Ok(0), |mode| server.umasks.for_mode(mode, self.caller))?;
        let _names = server.config.sockets.lock_names(&action);
        let mut operands = Vec::new();
        let mut attempts = 0;
        loop {
            attempts += 1;
            server.view.follow_moves(Which::Nested, &server.own_fds)?;
            let version = server.view.version();
            let (prepared, mut locations) =
                server.view.run_for_command(|cx| self.prepare(cx, &arguments, &mut operands));
            let result = prepared.and_then(|()| {
                let perform = |cx: &Context<'_>| self.perform(cx, &action, &operands, umask);
                let is_rename = matches!(action, Action::Rename(_));
                let _no_search = is_rename.then(|| server.denied_programs.hold_off_search());
                let _no_deep_lookup = is_rename.then(|| server.dir_paths.forget_during_rename());
                let result;
                (result, locations) = self.layers.run(|| server.view.run_for_command(perform));
                result
            });
            // If another process has renamed a mount's directory during the call, a file may have
            // been opened under the wrong rules, or a path may wrongly have been refused as outside
            // the sandbox. So check for such a move, and retry if there was one.
            let moves = match &result {
                Ok(Answer::Reply(CallReply::File { .. })) => Some(Which::Nested),
                Err(cause) if cause.kind() == ErrorKind::PathEscapesSandbox => Some(Which::All),
                _ => None,
            };
            moves.iter().try_for_each(|which| server.view.follow_moves(*which, &server.own_fds))?;
            let result = match moves.is_some() && server.view.version() != version {
                true => Err(Cause::ResolveAgain),
                false => result,
            };
            // If the path of the call's descriptor cannot be resolved, retry without checking the
            // path. This is safe only for a descriptor that is open for writing, because the right
            // to change that file was checked when it was opened.
            if let (Err(cause), [Argument::OpenFile(fd)], 1) = (&result, &*arguments, attempts)
                && (cause.is(OsError::Access) || cause.is(OsError::NameTooLong))
                && let Some(fd) = self.caller.pin_if_writable(*fd)
            {
                operands = vec![Operand::Descriptor { fd, path: Vec::new() }];
                continue;
            }
            match result {
                Err(Cause::ResolveAgain) if attempts < MAX_ATTEMPTS => operands.clear(),
                Err(Cause::InProcfs(_)) if matches!(action, Action::Open { limits, .. } if limits.no_magic_links) =>
                {
                    return Err(Errno::LOOP.into());
                }
                Err(Cause::InProcfs(_)) if attempts == MAX_ATTEMPTS => {
                    return Err(Errno::LOOP.into());
                }
                Err(Cause::InProcfs(_)) => {}
                Ok(Answer::OwnTerminal) => {
                    return self.layers.run(|| self.open_own_terminal(&action));
                }
                result => {
                    server.log.record(&event, &operands, &locations, result.as_ref());
                    self.note_missing(&action, &arguments, result.as_ref().err());
                    return result;
                }
            }
        }
    }

    /// Converts `arguments` to `operands`. Then confirms that the caller is still waiting, which
    /// proves that its thread id was not reused during the conversion. If an earlier attempt has
    /// already filled `operands`, only translates the operands that lead into `/proc`.
    fn prepare(
        &self,
        cx: &Context<'_>,
        arguments: &[Argument],
        operands: &mut Vec<Operand>,
    ) -> Result<(), Cause> {
        if operands.is_empty() {
            for argument in arguments {
                match self.operand(cx, argument) {
                    Ok(operand) => operands.push(operand),
                    Err(cause) => return Err(self.earlier_error(cx, operands).unwrap_or(cause)),
                }
            }
        } else {
            for operand in operands {
                if let Operand::Path { follow, .. } = *operand
                    && let Err(Cause::InProcfs(rest)) = cx.lookup(operand.at(cx)?, follow)
                {
                    cx.forget_locations();
                    *operand = self.in_procfs(cx, &rest, follow)?;
                }
            }
        }
        self.expect_waiting()
    }

    /// Returns the error, if any, from resolving the first path of a call such as `rename` or
    /// `link`. It is used when the second path is invalid, because Linux reports the first path's
    /// error if both paths are invalid.
    fn earlier_error(&self, cx: &Context<'_>, operands: &[Operand]) -> Option<Cause> {
        let first @ Operand::Path { follow, .. } = operands.first()? else { return None };
        let at = first.at(cx).ok()?;
        let is_link = self.notification.call == libc::SYS_linkat;
        let looked_up = if is_link { cx.lookup(at, *follow) } else { cx.lookup_parent(at) };
        looked_up.err().filter(|cause| matches!(cause, Cause::Os(_)))
    }

    pub(super) fn expect_waiting(&self) -> Result<(), Cause> {
        if self.server.listener.is_waiting(self.notification.id) {
            Ok(())
        } else {
            Err(Errno::SRCH.into())
        }
    }

    /// Handles `landlock_restrict_self`: records the new Landlock layer, then lets the kernel add
    /// it. If recording fails, so does the call, because the broker must know of every layer.
    fn restrict_self(&self, ruleset: i32) -> CallReply {
        let note = || {
            let mut domain = None;
            if self.server.config.scope.has_rules {
                let copy = self.caller.duplicate(ruleset, &self.server.closing);
                let copy = copy
                    .map_err(|errno| if errno == Errno::BADF { errno } else { Errno::OPNOTSUPP })?;
                domain = Some(self.layers.with(&copy)?);
            }
            self.expect_waiting()?;
            Ok(self.server.domains.enter(self.caller.thread, domain)?)
        };
        // With a ruleset of -1, the call adds no layer and only changes Landlock's logging.
        let noted = if ruleset == -1 { Ok(()) } else { note() };
        noted.map_or_else(
            |cause| CallReply::Fail(self.server.errno(&cause)),
            |()| CallReply::Continue,
        )
    }
}
