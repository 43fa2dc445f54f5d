//! [`Session`], in which commands share a home, a temporary directory and a loopback.

use std::ffi::OsStr;
use std::sync::Arc;

use super::plan::Membership;
use super::{Command, os};
use crate::Sandbox;

/// A run of commands that share one private `HOME`, temporary directory and loopback.
///
/// Each command has its own timeout, output and exit status. A process that a command leaves in the
/// background keeps running, and a later command can connect to it or `kill` it. Dropping the
/// session kills every process, waits until all are gone, and removes the private directory. The
/// session's processes also die if this process dies. Two sessions cannot reach each other.
///
/// ```
/// # if cfg!(not(target_os = "linux")) { return Ok(()); }
/// let work = beneath::Sandbox::temp()?;
/// let mut session = work.session();
/// session.defaults().env("GREETING", "hello");
/// session.shell("echo $GREETING > ~/note").status()?;
/// assert_eq!(session.shell("cat ~/note").output()?.stdout, b"hello\n");
/// # Ok::<(), beneath::Error>(())
/// ```
///
/// The first command sets the session up, and fixes its tier, its user and its published ports.
/// Commands can influence each other through what they share, so give a secret to one command only
/// if every command of the session may have it. On macOS, commands share only the directory.
#[derive(Debug)]
pub struct Session {
    defaults: Command,
    state: Arc<os::SessionState>,
}

impl Sandbox {
    /// Creates a [`Session`] whose commands have this handle's authority.
    pub fn session(&self) -> Session {
        Session { defaults: self.command(""), state: Arc::default() }
    }
}

impl Session {
    /// The grants, limits and variables that later commands start with. Changing them does not
    /// affect a command that has already been created.
    pub fn defaults(&mut self) -> &mut Command {
        &mut self.defaults
    }

    /// Like [`Sandbox::command`], in this session and with its [defaults](Self::defaults).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.defaults.with_program(program.as_ref());
        command.session(self);
        command
    }

    /// Like [`Sandbox::shell`], in this session and with its [defaults](Self::defaults).
    pub fn shell(&self, script: impl AsRef<OsStr>) -> Command {
        self.command("/bin/sh").with_script(script.as_ref())
    }
}

impl Command {
    /// Runs the command in `session`, with the command's own sandbox and grants instead of the
    /// session's [defaults](Session::defaults). Starting fails once the session has been dropped.
    pub fn session(&mut self, session: &Session) -> &mut Self {
        let ports = session.defaults.published_ports().clone();
        self.join(Membership { state: session.state.clone(), ports })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.state.end();
    }
}
