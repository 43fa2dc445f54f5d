//! What the broker opens in place of certain host files that are not granted, for a command without
//! its own root: a few generated files of `/etc`, and private pseudo-terminals.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self as sys, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

use super::open::{constant_file, finish_open, reply_with};
use super::operand::{Operand, same_inode};
use super::{Answer, Handler};
use crate::error::Cause;
use crate::exec::Tier;
use crate::vfs::{Context, Intent, Pinned};

/// The most pseudo-terminals for one command. Each uses a host descriptor and one of the system's
/// few thousand pseudo-terminals.
const MAX_TERMINALS: usize = 64;

/// `O_PATH` descriptors for the slave ends of the pseudo-terminals that the command has created.
/// Such a descriptor cannot be reopened once its terminal is gone, so it never leads to another
/// user's terminal that reuses the number.
#[derive(Default)]
pub(super) struct Terminals(Mutex<Vec<OwnedFd>>);

impl Terminals {
    fn live(&self) -> MutexGuard<'_, Vec<OwnedFd>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|peer| sys::fstat(peer).is_ok_and(|stat| stat.st_nlink > 0));
        all
    }

    pub(super) fn find(&self, is_wanted: impl Fn(&Stat) -> bool) -> Option<OwnedFd> {
        let all = self.live();
        all.iter()
            .find(|peer| sys::fstat(peer).is_ok_and(|stat| is_wanted(&stat)))?
            .try_clone()
            .ok()
    }

    /// Creates a pseudo-terminal, remembers its slave end, and returns the master.
    #[allow(clippy::disallowed_methods, reason = "it makes a new terminal, and opens no other")]
    fn make(&self, access: OFlags) -> Result<OwnedFd, Errno> {
        let mut all = self.live();
        if all.len() == MAX_TERMINALS {
            return Err(Errno::NOSPC);
        }
        let flags = access | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let master = sys::open(c"/dev/ptmx", flags, Mode::empty())?;
        let path_only = OpenptFlags::from_bits_retain(OFlags::PATH.bits()) | OpenptFlags::CLOEXEC;
        all.push(ioctl_tiocgptpeer(&master, path_only)?);
        Ok(master)
    }
}

enum Substitute<'a> {
    Text(&'a str),
    NewTerminal,
    Terminal(OwnedFd),
}

impl Handler<'_> {
    /// Opens the substitute for `operand`. Returns `None` if there is none, and the open should
    /// proceed normally.
    pub(super) fn open_substitute(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        flags: OFlags,
        intent: Intent,
    ) -> Result<Option<Answer>, Cause> {
        let server = self.server;
        if server.config.tier == Tier::Namespaces
            || flags.intersects(OFlags::DIRECTORY | OFlags::EXCL)
        {
            return Ok(None);
        }
        let Some(substitute) = self.substitute_for(operand, intent) else { return Ok(None) };
        // Substitute only a path that is not granted. A granted path opens the real file, and a
        // path that a rule denies stays denied.
        let is_ungranted = server.pin(cx, operand, intent).is_err_and(|cause| {
            use crate::ErrorKind::{PathEscapesSandbox, ReadOnly};
            matches!(cause.kind(), PathEscapesSandbox | ReadOnly)
        });
        cx.forget_locations();
        if !is_ungranted {
            return Ok(None);
        }
        Ok(Some(match substitute {
            Substitute::Text(text) => {
                reply_with(constant_file(b"constant", text, None)?, flags).into()
            }
            Substitute::NewTerminal => {
                finish_open(server.terminals.make(flags & OFlags::ACCMODE)?, flags)?
            }
            Substitute::Terminal(peer) => {
                self.open_pinned(&Pinned::stream(peer, intent)?, flags)?
            }
        }))
    }

    fn substitute_for(&self, operand: &Operand, intent: Intent) -> Option<Substitute<'_>> {
        let (server, path) = (self.server, operand.spelling());
        if path == b"/dev/ptmx" {
            return Some(Substitute::NewTerminal);
        }
        if let Some(number) = path.strip_prefix(b"/dev/pts/") {
            let peer = match operand {
                Operand::Descriptor { fd, .. } => {
                    let wanted = sys::fstat(fd).ok()?;
                    server.terminals.find(|stat| same_inode(stat, &wanted))
                }
                _ => server
                    .terminals
                    .find(|stat| sys::minor(stat.st_rdev).to_string().as_bytes() == number),
            };
            return peer.map(Substitute::Terminal);
        }
        let (_, text) = server
            .config
            .generated_files
            .iter()
            .find(|(at, _)| at.as_os_str().as_encoded_bytes() == path)?;
        (!intent.writes()).then_some(Substitute::Text(text))
    }
}
