//! Keeping a denied program from running.
//!
//! The broker cannot call `execve` for the command. It checks the path, so that a refusal is an
//! ordinary `EACCES`, and then lets the kernel execute the call. Another thread can swap the path
//! between the check and the call. So the keeper stops each process after `execve`, before its
//! first instruction, and the broker checks the files that the kernel has mapped: the program and
//! its ELF interpreter.

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};

use super::call::Argument;
use super::listener::CallReply;
use super::operand::{DELETED, Operand};
use super::{Handler, Server};
use crate::error::Cause;
use crate::exec::linux::child::tracer::TraceRequest;
use crate::vfs::{Context, Follow, Intent};
use crate::{ErrorKind, FileType};

/// The kernel follows no more interpreters than this.
const MAX_INTERPRETERS: usize = 6;

impl Handler<'_> {
    /// Checks a program, and the interpreters that the kernel would load for it.
    pub(super) fn check_execute(
        &self,
        cx: &Context<'_>,
        program: &Operand,
    ) -> Result<CallReply, Cause> {
        let mut next = self.check_program(cx, program)?;
        for _ in 0..MAX_INTERPRETERS {
            let Some(path) = next else { break };
            let interpreter = self
                .operand(cx, &Argument::Path { dir: libc::AT_FDCWD, path, follow: Follow::Yes })?;
            cx.forget_locations();
            next = match self.check_program(cx, &interpreter) {
                Err(Cause::InProcfs(_)) => {
                    return Err(rustix::io::Errno::ACCESS.into());
                }
                checked => checked?,
            };
        }
        Ok(CallReply::Continue)
    }

    /// Checks that the command may read `program`, and returns the path of its interpreter, if it
    /// has one.
    fn check_program(&self, cx: &Context<'_>, program: &Operand) -> Result<Option<Vec<u8>>, Cause> {
        let pinned = self.server.pin(cx, program, Intent::Read)?;
        if pinned.is_masked() {
            return Err(Cause::new(ErrorKind::PolicyDenied, "it is masked"));
        }
        if !pinned.file_type().is_file() {
            return Ok(None);
        }
        // Refuse a program that the broker cannot open, because it is unreadable or has a file
        // lease (`F_SETLEASE`). The kernel would run the program, but the broker could not read
        // which interpreter it names.
        let file = pinned.open(OFlags::RDONLY | OFlags::NONBLOCK);
        Ok(interpreter_of(file.map_err(|_| rustix::io::Errno::ACCESS)?))
    }

    /// Whether the caller is the keeper's child, and has not yet executed the command's program.
    pub(super) fn is_launcher(&self) -> bool {
        let program = self.caller.stat_program().ok().map(|stat| (stat.st_dev, stat.st_ino));
        self.server.started.get().is_none()
            && program.is_none_or(|program| program == self.server.host_program)
    }
}

impl Server {
    /// Whether `process`, which is stopped at the end of `execve`, has no denied file mapped.
    pub(super) fn check_new_program(&self, process: c_int) -> bool {
        let mapped = || {
            let (path, flags) = (format!("{process}/map_files"), OFlags::RDONLY | OFlags::CLOEXEC);
            let dir = rustix::fs::openat(&self.command_proc, path, flags, Mode::empty())?;
            let mut paths = Vec::new();
            for entry in rustix::fs::Dir::read_from(&dir)? {
                let entry = entry?;
                if !entry.file_name().to_bytes().starts_with(b".") {
                    paths.push(rustix::fs::readlinkat(&dir, entry.file_name(), Vec::new())?);
                }
            }
            paths.dedup();
            rustix::io::Result::Ok(paths)
        };
        let is_allowed = |path: &[u8]| {
            ![path].into_iter().chain(path.strip_suffix(DELETED)).any(|path| self.is_hidden(path))
        };
        // Every program maps at least its own file, so an empty list means that `map_files` could
        // not be read.
        self.credentials.restore()
            && mapped()
                .is_ok_and(|all| !all.is_empty() && all.iter().all(|it| is_allowed(it.to_bytes())))
    }

    pub(super) fn answer_new_program(&self, process: c_int, is_allowed: bool) {
        // Sending fails only if the keeper is gone. `process` has then been killed and needs no
        // answer, so ignore the error.
        let _ = self
            .tracer
            .tell(if is_allowed { TraceRequest::Approve } else { TraceRequest::Reject }, process);
    }

    /// Whether a rule denies or masks the file at `path`, which is free of symlinks.
    pub(super) fn is_hidden(&self, path: &[u8]) -> bool {
        let check = |cx: &Context<'_>| cx.check_spelling(path, FileType::File, Intent::Read);
        self.view
            .run_for_command(check)
            .0
            .is_err_and(|cause| cause.kind() == ErrorKind::PolicyDenied)
    }
}

/// Returns the interpreter that `file` names after `#!`, or in its ELF `PT_INTERP` header.
fn interpreter_of(file: OwnedFd) -> Option<Vec<u8>> {
    let file = std::fs::File::from(file);
    let read = |offset: u64, len: usize| {
        let mut bytes = vec![0; len];
        let count = file.read_at(&mut bytes, offset).ok()?;
        bytes.truncate(count);
        Some(bytes)
    };
    let word = |bytes: &[u8], at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let head = read(0, 256)?;
    let name = if let Some(line) = head.strip_prefix(b"#!") {
        let line = line.split(|&byte| byte == b'\n').next()?;
        line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?.to_vec()
    } else if head.starts_with(b"\x7fELF") {
        // The offsets are those of `Elf64_Ehdr` and `Elf64_Phdr`. 32-bit programs need no support,
        // because the seccomp filter lets them make no system call.
        const ENTRY: usize = 56;
        let table =
            read(word(&head, 32)?, (word(&head, 56)? as u16 as usize * ENTRY).min(64 << 10))?;
        let entry = table
            .chunks_exact(ENTRY)
            .find(|entry| entry.starts_with(&libc::PT_INTERP.to_ne_bytes()))?;
        read(word(entry, 8)?, word(entry, 32)?.min(4096) as usize)?
    } else {
        return None;
    };
    name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}
