//! Policies: the rules and quotas that restrict a handle.

mod gitignore;
mod glob;
mod patterns;
mod quota;
mod restrictions;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::gitignore::Gitignore;
pub(crate) use self::glob::{check_pattern, fold_case};
pub(crate) use self::patterns::{Effect, MatchState, Patterns};
pub(crate) use self::quota::usage::QuotaUsage;
pub(crate) use self::quota::{ENTRY_COST, Extent, Ledger, Meter, Quotas, Reservation};
#[cfg(feature = "exec")]
pub(crate) use self::restrictions::needs::{Needs, QuotaNeed};
pub(crate) use self::restrictions::{PolicyLayer, Restrictions};

/// Rules and quotas, for [`Sandbox::restrict`](crate::Sandbox::restrict).
///
/// A rule applies to where a path really leads, so a symlink, hard link, copy or rename cannot
/// bypass it. Patterns are read as lines of a `.gitignore` in the root, and match regardless of
/// letter case and Unicode normal form. A new policy refuses nothing.
///
/// ```
/// use beneath::{ErrorKind, Policy, Sandbox};
///
/// let owner = Sandbox::temp()?;
/// owner.write(".env", "TOKEN=1")?;
/// let agent = owner.restrict(Policy::new().deny(".env").protect(".git/hooks"))?;
///
/// agent.symlink(".env", "innocent")?;
/// let error = agent.read("innocent").unwrap_err();
/// assert_eq!((error.kind(), error.rule()), (ErrorKind::PolicyDenied, Some(".env")));
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Policy {
    deny: Vec<String>,
    protect: Vec<String>,
    mask: Vec<String>,
    rules: Vec<ClosureRule>,
    read_only: bool,
    limits: quota::QuotaLimits,
    pub(crate) modes: Vec<HandleMode>,
    /// The host paths of the policy file that this policy was loaded from. `restrict` protects
    /// those paths from changes.
    pub(crate) sources: Vec<PathBuf>,
}

/// A restriction that a [`Sandbox`](crate::Sandbox) method switches on, such as `no_symlinks`. A
/// policy file enables the restriction by that method's name.
#[derive(Clone, Copy, Debug)]
pub(crate) enum HandleMode {
    Rooted,
    Strict,
    NoSymlinks,
    NoMountCrossing,
    NoHardLinkWrites,
    NoEscapingSymlinks,
}

impl Policy {
    /// Creates a policy that refuses nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses reading, changing and listing whatever matches, and all that is beneath it.
    ///
    /// A leading `!` makes an exception to this policy's earlier `deny` patterns. A malformed
    /// pattern is reported by `restrict`.
    pub fn deny(mut self, pattern: impl Into<String>) -> Self {
        self.deny.push(pattern.into());
        self
    }

    /// Refuses changing, creating, moving and removing whatever matches, and all that is beneath
    /// it.
    ///
    /// A leading `!` makes an exception to this policy's earlier `protect` patterns.
    pub fn protect(mut self, pattern: impl Into<String>) -> Self {
        self.protect.push(pattern.into());
        self
    }

    /// Makes each file that matches, or lies beneath a match, open as empty and refuse every
    /// change. This suits programs that crash on a `.env` that they cannot read.
    ///
    /// A masked file is still listed, with a length of 0. It cannot be copied, and snapshots leave
    /// it out, so that its empty contents never replace real data. A leading `!` makes an exception
    /// to this policy's earlier `mask` patterns.
    ///
    /// ```
    /// let owner = beneath::Sandbox::temp()?;
    /// owner.write(".env", "TOKEN=1")?;
    /// let agent = owner.restrict(beneath::Policy::new().mask(".env"))?;
    /// assert_eq!(agent.read(".env")?, b"");
    /// assert!(agent.write(".env", "").is_err());
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn mask(mut self, pattern: impl Into<String>) -> Self {
        self.mask.push(pattern.into());
        self
    }

    /// Refuses each access for which `allows` returns false. `name` is for errors and logs.
    ///
    /// The closure gets the entry's real path. That path is relative to the root (`.` for the root
    /// itself), or absolute for an entry in a directory that is mounted outside the root. The
    /// closure is asked only about that entry and not about its ancestors, and may be asked more
    /// than once.
    ///
    /// The closure may call the sandbox. While it is being asked about the move of a directory,
    /// such a call fails with [`ResourceBusy`](crate::ErrorKind::ResourceBusy) if it moves anything
    /// within that directory, or accesses a directory that another thread is moving.
    ///
    /// To avoid deadlock, the closure must hold no lock of its own while it calls the sandbox. It
    /// must also never wait for another thread that uses the sandbox, since that thread may be
    /// waiting for the move to finish.
    ///
    /// ```
    /// use beneath::{Access, Policy, Sandbox};
    ///
    /// let policy = Policy::new().rule("keep everything", |access, _| access != Access::Remove);
    /// let archive = Sandbox::temp()?.restrict(policy)?;
    /// archive.write("a", "")?;
    /// assert_eq!(archive.remove_file("a").unwrap_err().rule(), Some("keep everything"));
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn rule(
        mut self,
        name: impl Into<String>,
        allows: impl Fn(Access, &Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.rules.push(ClosureRule { name: name.into().into(), allows: Arc::new(allows) });
        self
    }

    /// Refuses every change, as [`Sandbox::read_only`](crate::Sandbox::read_only) does.
    pub fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }

    /// Limits the total bytes written, counted from the call to `restrict`. Removing a file does
    /// not lower the count.
    pub fn max_bytes_written(mut self, bytes: u64) -> Self {
        self.limits.bytes_written = Some(bytes);
        self
    }

    /// Limits the size of each file: no write may end past this offset, and no file may be extended
    /// beyond this length.
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.limits.file_size = Some(bytes);
        self
    }

    /// Limits the number of files, directories and links created, counted from the call to
    /// `restrict`. Removing an entry does not lower the count.
    pub fn max_entries_created(mut self, entries: u64) -> Self {
        self.limits.entries_created = Some(entries);
        self
    }

    /// Limits the space that the tree takes: each file's length, holes included, and 4,096 bytes
    /// for each entry. `restrict` counts the existing contents. Space is freed when a file is
    /// truncated, or has lost its last name and been closed.
    ///
    /// The quota tracks changes made from any thread through the handle that `restrict` returns,
    /// and through handles derived from it. After changes by other handles, processes or commands,
    /// call [`recount_usage`](crate::Sandbox::recount_usage).
    ///
    /// ```
    /// use beneath::{Policy, Quota, Sandbox};
    ///
    /// let tenant = Sandbox::temp()?.restrict(Policy::new().max_usage(10_000))?;
    /// tenant.write("a", [0; 5000])?;
    /// assert_eq!(tenant.usage(), Some(4096 + 5000));
    /// assert_eq!(tenant.write("b", "").unwrap_err().quota(), Some(Quota::Usage));
    /// tenant.remove_file("a")?;
    /// tenant.write("b", "")?;
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn max_usage(mut self, bytes: u64) -> Self {
        self.limits.usage = Some(bytes);
        self
    }

    /// Moves `max_usage`, if it is set, to a policy of its own.
    pub(super) fn take_max_usage(&mut self) -> Option<Self> {
        self.limits.usage.take().map(|bytes| Self::new().max_usage(bytes))
    }
}

/// The kind of access that an operation needs to an entry, as passed to a [`Policy::rule`].
///
/// Every operation is expressed in these terms, so that a rule cannot overlook an operation. A
/// rename needs `Read`, `Write` and `Remove` at the source and `Write` at the destination, for
/// every entry that it moves. A hard link needs `Read` and `Write` on the original and `Write` on
/// the new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Learning that the entry exists, and reading its metadata. Listings leave out entries that
    /// may not be inspected.
    Inspect,
    /// Reading a file's contents, a directory's entries, a link's target or extended attributes.
    Read,
    /// Creating the entry, or changing its contents or any of its metadata.
    Write,
    /// Removing the entry's name, as deleting or renaming the entry does.
    Remove,
}

impl Access {
    pub(crate) fn changes(self) -> bool {
        matches!(self, Self::Write | Self::Remove)
    }
}

type Allows = dyn Fn(Access, &Path) -> bool + Send + Sync;

#[derive(Clone)]
struct ClosureRule {
    name: Arc<str>,
    allows: Arc<Allows>,
}

impl fmt::Debug for ClosureRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
