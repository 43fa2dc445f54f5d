//! [`Command`], the builder that configures and starts a confined command.

mod launch;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::guarantee::Requirement;
use super::plan::{AccessMode, CommandRequest, Grant, GrantOrigin, Membership, User};
use super::{Child, ExitStatus, Guarantee, Output, Stdio, Tier, Toolchain};
use crate::guard::Guards;
use crate::{Result, Sandbox};

const CAPTURE_TIMEOUT: Duration = Duration::from_secs(30);
const CAPTURE_LIMIT: usize = 1 << 20;

/// A confined command to be run, created by [`Sandbox::command`] or [`Sandbox::shell`].
///
/// It works like [`std::process::Command`], from any thread. By default the command
///
/// - starts in the sandbox's root, which it can change unless the handle is read-only;
/// - can read the system's programs and libraries, and the few files of `/etc` that they need;
/// - has a private temporary directory, which is its `HOME` and `TMPDIR` and is gone afterwards;
/// - gets a fixed `PATH`, and of this process's variables only the locale, `TERM` and `TZ`;
/// - has an empty standard input and no network;
/// - can use git, but cannot leave hooks or settings that make your own git, editor or agent run a
///   program. See [`no_git_guard`](Self::no_git_guard) and
///   [`no_settings_guard`](Self::no_settings_guard).
///
/// When the command's main process exits, all of its other processes are killed, unless it runs in
/// a [`Session`](super::Session).
///
/// ```
/// # if cfg!(not(target_os = "linux")) { return Ok(()); }
/// use std::time::Duration;
///
/// let work = beneath::Sandbox::temp()?;
/// let output = work
///     .shell("echo $GREETING; sleep 60")
///     .env("GREETING", "hello")
///     .timeout(Duration::from_secs(1))
///     .output()?;
/// assert!(output.status.timed_out());
/// assert_eq!(output.stdout, b"hello\n");
/// # Ok::<(), beneath::Error>(())
/// ```
///
/// # Errors
///
/// If starting the command fails with one of these errors, nothing has run:
///
/// | Kind | Meaning |
/// |---|---|
/// | [`NotEnforceable`](crate::ErrorKind::NotEnforceable) | a required guarantee or the chosen tier is unavailable |
/// | [`NotFound`](crate::ErrorKind::NotFound) | there is no such program |
/// | [`PermissionDenied`](crate::ErrorKind::PermissionDenied) | the program is not executable, or lies outside the grants |
/// | [`InvalidInput`](crate::ErrorKind::InvalidInput) | a grant, an argument, a variable or the working directory is unusable |
/// | [`PolicyDenied`](crate::ErrorKind::PolicyDenied), [`ReadOnly`](crate::ErrorKind::ReadOnly) | a grant or the working directory goes against the sandbox's rules |
/// | [`Unsupported`](crate::ErrorKind::Unsupported) | the sandbox is in memory, and FUSE or the `fuse` feature is missing |
/// | any other | the system failed, as when it is out of processes, memory or descriptors |
///
/// [`Error::is_refusal`](crate::Error::is_refusal) tells whether the sandbox refused the command or the system
/// failed to start it.
///
/// With [`AuditFailed`](crate::ErrorKind::AuditFailed), nothing has run, with one exception. A
/// launch writes one audit record before the command starts and one after. If only the second
/// fails, the command has started and was killed at once.
#[derive(Clone, Debug)]
pub struct Command {
    sandbox: Sandbox,
    request: CommandRequest,
    current_dir: Option<PathBuf>,
    streams: [Option<Stdio>; 3],
    terminal: Option<Stdio>,
    timeout: Timeout,
    output_limit: usize,
    guards: Guards,
    session: Option<Membership>,
    cache: CacheUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum CacheUse {
    Unneeded,
    Wanted,
    TurnedOff,
}

#[derive(Clone, Copy, Debug)]
enum Timeout {
    Default,
    Chosen(Option<Duration>),
}

impl Command {
    pub(super) fn new(sandbox: Sandbox, program: &OsStr) -> Self {
        Self {
            sandbox,
            request: CommandRequest { program: program.to_owned(), ..CommandRequest::default() },
            current_dir: None,
            streams: [None, None, None],
            terminal: None,
            timeout: Timeout::Default,
            output_limit: CAPTURE_LIMIT,
            guards: Guards::default(),
            session: None,
            cache: CacheUse::Unneeded,
        }
    }

    /// Returns a command with these settings that runs `program`, with no arguments.
    pub(super) fn with_program(&self, program: &OsStr) -> Self {
        let mut command = self.clone();
        (command.request.program, command.request.arguments) = (program.to_owned(), Vec::new());
        command
    }

    pub(super) fn join(&mut self, membership: Membership) -> &mut Self {
        self.session = Some(membership);
        self
    }

    pub(super) fn published_ports(&self) -> &std::collections::BTreeSet<u16> {
        &self.request.network_grants.ports
    }

    /// Adds the arguments that make a POSIX shell run `script`, with `$0` set to `sh`.
    pub(super) fn with_script(mut self, script: &OsStr) -> Self {
        self.args(["-c", "--"]).arg(script).arg("sh");
        self
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.request.arguments.push(argument.as_ref().to_owned());
        self
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.request.environment.change(name.as_ref(), Some(value.as_ref()));
        self
    }

    /// Sets several environment variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        variables.into_iter().fold(self, |command, (name, value)| command.env(name, value))
    }

    /// Removes an environment variable, even one that is set by default.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.request.environment.change(name.as_ref(), None);
        self
    }

    /// Removes every environment variable, including those that are set by default. The command
    /// gets only the variables that are set after this call.
    pub fn env_clear(&mut self) -> &mut Self {
        self.request.environment.clear();
        self
    }

    /// Starts the command in a directory of the sandbox, spelled as for the file API.
    pub fn current_dir(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.current_dir = Some(path.as_ref().to_owned());
        self
    }

    /// Connects standard input. By default the command's input is empty.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[0] = Some(stream.into());
        self
    }

    /// Connects standard output. By default [`output`](Self::output) captures it, and otherwise it
    /// is inherited.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[1] = Some(stream.into());
        self
    }

    /// Connects standard error. The default is as for [`stdout`](Self::stdout).
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[2] = Some(stream.into());
        self
    }

    /// Makes the terminal side of a new pseudo-terminal the command's controlling terminal, and the
    /// default for its three streams, so that a shell has job control. Linux only.
    ///
    /// Otherwise a command has no controlling terminal, even if it inherits a terminal as a stream.
    #[cfg(unix)]
    pub fn terminal(&mut self, terminal: impl Into<std::os::fd::OwnedFd>) -> &mut Self {
        self.terminal = Some(terminal.into().into());
        self
    }

    /// Lets the command read and execute a host file, or everything beneath a host directory.
    ///
    /// The path must exist at launch. A grant never overrides a rule of the sandbox, and never
    /// follows a symlink from inside the sandbox to the outside.
    pub fn allow_read(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.grant(path.as_ref().to_owned(), AccessMode::Read, GrantOrigin::Caller)
    }

    /// Like [`allow_read`](Self::allow_read), but also lets the command modify `path`.
    pub fn allow_write(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.grant(path.as_ref().to_owned(), AccessMode::Write, GrantOrigin::Caller)
    }

    /// Like [`allow_write`](Self::allow_write) for a directory, but the changes are discarded when the
    /// command or its session ends. A build can thus fill your package cache without changing it.
    ///
    /// Starting fails unless this process may mount overlayfs, as it may in a user namespace on Linux.
    /// It also fails if the directory overlaps the sandbox or another write grant.
    pub fn allow_disposable(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.request.disposable.push(directory.as_ref().to_owned());
        self.allow_write(directory)
    }

    /// Passes this process's environment variable `name` to the command, if it is set.
    pub fn allow_env(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        match std::env::var_os(&name) {
            Some(value) => self.env(name, value),
            None => self,
        }
    }

    /// Lets the command use the host's network, its loopback included.
    pub fn allow_network(&mut self) -> &mut Self {
        self.request.network = true;
        super::network::certificates::add_to(&mut self.request);
        self
    }

    /// Lets the command open TCP connections to `host`, which this process relays. The command may
    /// connect directly, or use the HTTP proxy that `http_proxy` names. All other outgoing traffic
    /// is blocked. Linux only.
    ///
    /// `host` is a domain name, a wildcard such as `*.example.com` for all subdomains, or an IP
    /// address. With `:PORT`, only that port is allowed. A name that resolves to a loopback,
    /// private or link-local address is refused, unless that address is allowed too. This process's
    /// own proxy variables are honoured.
    ///
    /// Starting fails if `host` is malformed, if [`allow_network`](Self::allow_network) is also
    /// set, or if the `landlock` tier is used without the broker.
    #[cfg(feature = "network")]
    pub fn allow_host(&mut self, host: impl AsRef<str>) -> &mut Self {
        self.request.network_grants.hosts.push(host.as_ref().to_owned());
        super::network::certificates::add_to(&mut self.request);
        self
    }

    /// Makes a TCP port that the command listens on reachable at the same port of the host's
    /// `127.0.0.1`, until the command has been waited for. Linux only.
    ///
    /// Starting fails if the port is 0 or in use, if [`allow_network`](Self::allow_network) is also
    /// set, or if the `landlock` tier is used without the broker.
    #[cfg(feature = "network")]
    pub fn publish(&mut self, port: u16) -> &mut Self {
        self.request.network_grants.ports.insert(port);
        self
    }

    /// Lets the command use a toolchain, read-only and without its credentials, and puts it on the
    /// default `PATH`. The toolchain is located during this call, and parts that are not installed
    /// are skipped.
    ///
    /// With a language's toolchain, the command also gets its root's private cache, which is kept
    /// under `$XDG_STATE_HOME/beneath/caches`. The cache is passed as `XDG_CACHE_HOME`, and in
    /// variables such as `CARGO_HOME` for the tools that ignore `XDG_CACHE_HOME`. Only that root's
    /// confined commands use the cache, so they cannot poison one that you or another project
    /// trust. A renamed root keeps its cache, and a new directory at the same path gets a new
    /// cache. `beneath cache` lists and removes caches.
    pub fn toolchain(&mut self, toolchain: Toolchain) -> &mut Self {
        if !matches!(toolchain, Toolchain::Git | Toolchain::VirtualEnv) {
            self.cache = self.cache.max(CacheUse::Wanted);
        }
        toolchain.add_to(&mut self.request, &mut self.sandbox);
        self
    }

    /// Keeps the command from using its root's [cache](Self::toolchain). Tools then keep their
    /// caches in its `HOME`.
    pub fn no_cache(&mut self) -> &mut Self {
        self.cache = CacheUse::TurnedOff;
        self
    }

    /// Whether the host's `path` exists and lies outside all that the command may read: the
    /// sandbox, its grants and the system's files. The CLI uses this to explain why a command
    /// failed. The sandbox's rules are not consulted.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
    pub(crate) fn lacks_grant_for(&self, path: impl AsRef<Path>) -> bool {
        super::reach::lacks_grant(&self.request, &self.sandbox, path.as_ref())
    }

    fn grant(&mut self, path: PathBuf, access: AccessMode, origin: GrantOrigin) -> &mut Self {
        self.request.grants.push(Grant { path, access, origin });
        self
    }

    /// Runs the command as this user and group, with no supplementary groups. The command's broker
    /// accesses files as that user too. The default is this process's user and group. Linux only.
    ///
    /// Starting fails unless this process is root, or is that user already. The kernel clears this
    /// process's dumpable flag during the launch, and the flag is restored before the launch
    /// returns.
    pub fn user(&mut self, uid: u32, gid: u32) -> &mut Self {
        self.request.user = Some(User { uid, gid });
        self
    }

    /// Refuses to run unless `guarantee` holds.
    pub fn require(&mut self, guarantee: Guarantee) -> &mut Self {
        self.request.requirements.set(guarantee, Requirement::Required);
        self
    }

    /// Lets the command run even if `guarantee` cannot be enforced. The guarantee is still enforced
    /// where possible.
    ///
    /// The exception is [`Guarantee::OutsideSockets`]. Before Linux 7.1 enforcing it can mean
    /// denying some kinds of Unix socket, and waiving it allows them.
    pub fn waive(&mut self, guarantee: Guarantee) -> &mut Self {
        self.request.requirements.set(guarantee, Requirement::Waived);
        self
    }

    /// Uses `tier`, and refuses to run if it is unavailable. The default is the strongest tier that
    /// works on this host.
    pub fn tier(&mut self, tier: Tier) -> &mut Self {
        self.request.tier = Some(tier);
        self
    }

    /// Disables the broker, which checks the command's system calls against the rules as the
    /// command makes them.
    ///
    /// System calls on paths are then faster. Rules are instead applied by a scan at launch, which
    /// needs the `namespaces` tier and covers only the files that exist at launch. Refused system
    /// calls are not listed in [`ExitStatus::refusals`].
    pub fn no_broker(&mut self) -> &mut Self {
        self.request.no_broker = true;
        self
    }

    /// Lets the command write git's hooks, and any of git's settings. Your own git will run
    /// whatever the command leaves there, unconfined.
    ///
    /// By default, in each repository in the sandbox, the command cannot change the hooks or the
    /// files that your git settings refer to, and can write to `.git/config` only keys that run no
    /// program.
    pub fn no_git_guard(&mut self) -> &mut Self {
        self.guards.git = false;
        self
    }

    /// Lets the command change the settings files that coding agents and editors obey without
    /// asking, such as `.mcp.json` and `.vscode/tasks.json`. By default, the command cannot change
    /// these paths relative to the sandbox's root.
    pub fn no_settings_guard(&mut self) -> &mut Self {
        self.guards.settings = false;
        self
    }

    /// Kills the command and all its descendants after `timeout`; `None` means never. The default
    /// is 30 seconds for [`output`](Self::output), and otherwise none.
    ///
    /// The timeout includes the time that the launch takes. Timing out is not an error: see
    /// [`ExitStatus::timed_out`].
    pub fn timeout(&mut self, timeout: impl Into<Option<Duration>>) -> &mut Self {
        self.timeout = Timeout::Chosen(timeout.into());
        self
    }

    /// Keeps at most this many bytes of each captured stream; the default is 1 MiB. The rest is
    /// read and discarded, so the command keeps running.
    pub fn max_output(&mut self, bytes: usize) -> &mut Self {
        self.output_limit = bytes;
        self
    }

    /// Limits the processor time of each process, rounded up to whole seconds.
    pub fn max_cpu_time(&mut self, time: Duration) -> &mut Self {
        let seconds = time.as_secs().saturating_add(u64::from(time.subsec_nanos() > 0));
        self.request.limits.cpu_seconds = Some(seconds.max(1));
        self
    }

    /// Limits the size to which the command can write any one file.
    pub fn max_file_size(&mut self, bytes: u64) -> &mut Self {
        self.request.limits.file_size = Some(bytes);
        self
    }

    /// Limits the open descriptors of each process.
    pub fn max_open_files(&mut self, count: u64) -> &mut Self {
        self.request.limits.open_files = Some(count);
        self
    }

    /// Limits the memory of the whole process tree, and disables swap. This needs a delegated
    /// cgroup: see [`cgroup_parent`](Self::cgroup_parent).
    pub fn max_memory(&mut self, bytes: u64) -> &mut Self {
        self.request.limits.memory = Some(bytes);
        self
    }

    /// Limits the number of processes and threads in the whole process tree. This needs a delegated
    /// cgroup: see [`cgroup_parent`](Self::cgroup_parent).
    pub fn max_processes(&mut self, count: u64) -> &mut Self {
        self.request.limits.processes = Some(count);
        self
    }

    /// Names the delegated cgroup v2 in which the command gets a group of its own for its memory
    /// and process limits.
    ///
    /// The default is this process's cgroup, or else its parent. Under systemd, these are used only
    /// within a unit that has `Delegate=yes`. A cgroup whose `cgroup.subtree_control` lacks the
    /// needed controllers cannot be used, and that file is never changed.
    pub fn cgroup_parent(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.request.limits.cgroup = Some(directory.as_ref().to_owned());
        self
    }

    /// Runs the command to its end and captures its output, within a [`timeout`](Self::timeout) and
    /// [`max_output`](Self::max_output).
    ///
    /// # Errors
    ///
    /// Returns the [errors of starting](Self#errors), and those of [`Child::wait_with_output`].
    pub fn output(&mut self) -> Result<Output> {
        self.spawn_captured()?.wait_with_output()
    }

    pub(crate) fn spawn_captured(&mut self) -> Result<Child> {
        self.start(&Stdio::piped(), Some(CAPTURE_TIMEOUT))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn program(&self) -> &OsStr {
        &self.request.program
    }

    /// Runs the command to its end. Output that was set to be piped is discarded.
    ///
    /// # Errors
    ///
    /// Returns the [errors of starting](Self#errors), and those of [`Child::wait_with_output`].
    pub fn status(&mut self) -> Result<ExitStatus> {
        Ok(self.spawn()?.wait_with_output()?.status)
    }

    /// Starts the command.
    ///
    /// # Errors
    ///
    /// Returns the [errors of starting](Self#errors).
    pub fn spawn(&mut self) -> Result<Child> {
        self.start(&Stdio::inherit(), None)
    }
}
