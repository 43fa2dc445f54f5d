//! The names of what confinement promises, and whether each holds for one command.

use std::borrow::Cow;
use std::fmt;

use crate::ErrorKind;
use crate::error::Cause;

/// Declares an enum in which each variant has one textual name, used in command-line flags,
/// messages and audit records.
macro_rules! named {
    (
        $(#[$meta:meta])*
        pub enum $type:ident { $($(#[$doc:meta])* $variant:ident => $name:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`:")] $(#[$doc])* $variant,)*
        }

        impl $type {
            /// Every variant. A later release may add to it.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name that `Display` writes and `FromStr` reads.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::exec::UnknownNameError;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err($crate::exec::UnknownNameError::among(&[$($name),*])),
                }
            }
        }
    };
}
pub(super) use named;

named! {
    /// One thing that confinement promises.
    ///
    /// By default, every guarantee is required except `file-metadata`, `outside-sockets`,
    /// `outside-processes`, `live-rules` and `exec-rules`. The first four are still enforced
    /// wherever the host supports them. See [`Command::require`](super::Command::require) and
    /// [`Command::waive`](super::Command::waive).
    ///
    /// ```
    /// use beneath::exec::Guarantee;
    ///
    /// assert_eq!("tree-kill".parse(), Ok(Guarantee::TreeKill));
    /// assert_eq!(Guarantee::FileContents.to_string(), "file-contents");
    /// ```
    pub enum Guarantee {
        /// nothing that was not granted can be read, listed, written, created, renamed or removed.
        FileContents => "file-contents",
        /// what was not granted cannot be seen by `stat`, `readlink` or inotify, and the modes,
        /// times and attributes of what is not writable cannot be changed.
        FileMetadata => "file-metadata",
        /// the command can reach only its own loopback, its allowed hosts and its published ports.
        /// This guarantee is not listed if the whole network is granted.
        Network => "network",
        /// the Unix sockets of other processes are out of reach, unless they lie in a writable
        /// directory.
        OutsideSockets => "outside-sockets",
        /// other processes cannot be signalled, limited or slowed, and their command lines and
        /// System V objects are out of reach.
        OutsideProcesses => "outside-processes",
        /// every descendant is killed when the command exits, times out or is dropped, or when the
        /// process that started the command dies.
        TreeKill => "tree-kill",
        /// `deny`, `mask` and `protect` patterns hold for the paths that exist at launch, and no
        /// grant makes a read-only directory, an audit log or a policy file writable.
        PathRules => "path-rules",
        /// each mounted sandbox appears at the same path as in the file API.
        Mounts => "mounts",
        /// the closures given to `Policy::rule` hold, and so do `no_symlinks`,
        /// `no_hard_link_writes` and `no_mount_crossing`. This needs the broker.
        CustomRules => "custom-rules",
        /// a policy's quotas hold. `max_entries_created` needs the broker. A quota on bytes cannot
        /// count a command's writes, so a command under such a quota must waive this guarantee.
        Quotas => "quotas",
        /// the limits that were set on memory and on the number of processes hold.
        ResourceLimits => "resource-limits",
        /// the rules are checked at each system call, so they hold for names that appear after
        /// launch too. This needs the broker, and requiring this guarantee turns the broker on.
        LiveRules => "live-rules",
        /// the command cannot run a denied program or connect to a denied socket, even by changing
        /// the path between the check and the system call.
        ExecRules => "exec-rules",
    }
}

named! {
    /// A set of kernel mechanisms that confines a command.
    pub enum Tier {
        /// Landlock and seccomp inside user, mount, pid, ipc and network namespaces, with a root
        /// that holds only what was granted. Linux.
        Namespaces => "namespaces",
        /// Landlock and seccomp alone, for hosts that block user namespaces. Linux.
        Landlock => "landlock",
        /// a generated `sandbox-exec` profile, for macOS. This tier compiles, but has never been
        /// run.
        Seatbelt => "seatbelt",
    }
}

/// The error from parsing a [`Guarantee`], a [`Tier`] or a [`Toolchain`](super::Toolchain).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected one of: {}", .0.join(", "))]
pub struct UnknownNameError(&'static [&'static str]);

impl UnknownNameError {
    pub(super) fn among(names: &'static [&'static str]) -> Self {
        Self(names)
    }
}

/// Why a guarantee or a tier is unavailable, and how to get it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    cause: Cow<'static, str>,
    remedy: &'static str,
}

impl Obstacle {
    pub(super) fn new(cause: impl Into<Cow<'static, str>>, remedy: &'static str) -> Self {
        Self { cause: cause.into(), remedy }
    }

    /// Why the guarantee or tier is unavailable, worded as a clause for use in a message.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// How to make the guarantee or tier available, worded as a clause for use in a message.
    pub fn remedy(&self) -> &str {
        self.remedy
    }

    /// Returns the error that refuses to run a command because `what` is unavailable.
    pub(super) fn refusal(&self, what: impl fmt::Display) -> Cause {
        Cause::new(ErrorKind::NotEnforceable, format!("cannot enforce {what}: {self}"))
    }
}

#[cfg(target_os = "linux")]
impl Obstacle {
    /// Converts this obstacle to `Cause::NoBroker`, which makes the launch try again without the
    /// broker.
    pub(super) fn of_broker(self) -> Cause {
        Cause::NoBroker(Box::new((self.cause.into_owned(), self.remedy)))
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

/// `Ok` if a guarantee, a tier or the broker is available, and otherwise the reason why not.
pub(super) type Availability = Result<(), Obstacle>;

/// Which guarantees held for one command, and which did not.
///
/// A guarantee that does not apply to the command, such as `quotas` on a sandbox without quotas, is
/// listed neither as enforced nor as not enforced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enforcement {
    tier: Tier,
    guarantees: Vec<(Guarantee, Availability)>,
}

impl Enforcement {
    pub(super) fn new(tier: Tier, mut guarantees: Vec<(Guarantee, Availability)>) -> Self {
        guarantees.sort_by_key(|(name, _)| *name);
        Self { tier, guarantees }
    }

    pub(super) fn with(mut self, guarantee: Guarantee, availability: Availability) -> Self {
        self.guarantees.push((guarantee, availability));
        Self::new(self.tier, self.guarantees)
    }

    /// The tier that confined the command.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// Whether `guarantee` is among the [`enforced`](Self::enforced).
    pub fn is_enforced(&self, guarantee: Guarantee) -> bool {
        self.enforced().any(|held| held == guarantee)
    }

    /// The guarantees that were enforced.
    pub fn enforced(&self) -> impl Iterator<Item = Guarantee> {
        self.guarantees
            .iter()
            .filter(|(_, availability)| availability.is_ok())
            .map(|(name, _)| *name)
    }

    /// The guarantees that were not enforced, each with the reason.
    pub fn not_enforced(&self) -> impl Iterator<Item = (Guarantee, &Obstacle)> {
        self.guarantees
            .iter()
            .filter_map(|(name, availability)| Some((*name, availability.as_ref().err()?)))
    }
}

/// The guarantees that the caller has explicitly required or waived. Only the latest choice for
/// each guarantee is kept.
#[derive(Clone, Debug, Default)]
pub(super) struct Requirements(Vec<(Guarantee, Requirement)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Requirement {
    Required,
    Waived,
}

impl Requirements {
    pub(super) fn set(&mut self, guarantee: Guarantee, requirement: Requirement) {
        self.0.retain(|(name, _)| *name != guarantee);
        self.0.push((guarantee, requirement));
    }

    pub(super) fn is(&self, guarantee: Guarantee, requirement: Requirement) -> bool {
        self.0.contains(&(guarantee, requirement))
    }

    fn requires(&self, guarantee: Guarantee) -> bool {
        use Guarantee::{ExecRules, FileMetadata, LiveRules, OutsideProcesses, OutsideSockets};
        match guarantee {
            FileMetadata | OutsideSockets | OutsideProcesses | LiveRules | ExecRules => {
                self.is(guarantee, Requirement::Required)
            }
            _ => !self.is(guarantee, Requirement::Waived),
        }
    }

    /// Fails if any required guarantee is not enforced. The error names all such guarantees.
    pub(super) fn check(&self, enforcement: &Enforcement) -> Result<(), Cause> {
        let unmet: Vec<String> = enforcement
            .not_enforced()
            .filter(|(name, _)| self.requires(*name))
            .map(|(name, obstacle)| format!("{name}: {obstacle}, or waive {name}"))
            .collect();
        if unmet.is_empty() {
            return Ok(());
        }
        let message = format!("cannot enforce {}", unmet.join(". Nor "));
        Err(Cause::new(ErrorKind::NotEnforceable, message))
    }
}
