//! What the launcher must do to enforce a mount's restrictions on a command.

use super::{MountRules, Restrictions};
use crate::vfs::policy::{Effect, Meter};

/// What must be enforced for a command in one mount, beyond read or write access to all of it.
///
/// The launcher decides from this value alone whether it needs the broker, which system calls the
/// broker must intercept, and which guarantees to report.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    /// Whether a `deny`, `mask` or `protect` pattern matches an entry of the mount, or could match
    /// one that is created later.
    #[cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]
    pub(crate) has_patterns: bool,
    /// A pattern denies or masks something. The broker or a mount can enforce that.
    pub(crate) denies: bool,
    /// A pattern protects something that would be writable. The broker or a mount can enforce that.
    pub(crate) protects: bool,
    /// A guard reviews changes.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has the broker"))]
    pub(crate) has_guard: bool,
    /// Opens for reading need a check that only the broker can make.
    checks_reads: bool,
    /// Changes need a check that only the broker can make.
    checks_changes: bool,
    /// New entries must be counted, which only the broker can do.
    counts_entries: bool,
    /// Whether a file must be replaced by a private copy before a write, if it has another hard
    /// link that the handle may not change. The broker makes the copy at the first change. Without
    /// the broker, all such copies are made at launch.
    pub(crate) copies_shared_files: bool,
    pub(crate) quota: Option<QuotaNeed>,
}

/// Which of a writable mount's quotas is the hardest to enforce on a command. The variants are
/// ordered from easiest to hardest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QuotaNeed {
    /// Only `max_file_size` is set, which `RLIMIT_FSIZE` enforces.
    FileSize,
    /// `max_entries_created` is set, which the broker enforces.
    Entries,
    /// `max_bytes_written` or `max_usage` is set. Neither can be enforced, because nothing counts
    /// what a command writes to an open file.
    Bytes,
}

#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has the broker"))]
impl Needs {
    /// Returns whether the broker must intercept opens for reading, because Landlock would allow
    /// some that the policy refuses.
    pub(crate) fn limits_reads(self) -> bool {
        self.denies || self.checks_reads
    }

    /// Returns whether the policy refuses anything that Landlock would allow.
    pub(crate) fn has_rules(self) -> bool {
        self.limits_reads()
            || self.protects
            || self.checks_changes
            || self.counts_entries
            || self.copies_shared_files
    }

    /// Returns whether some restriction cannot be enforced with mounts, and so needs the broker.
    pub(crate) fn has_custom_rules(self) -> bool {
        self.checks_reads || self.checks_changes
    }
}

impl Restrictions {
    /// Returns what must be enforced for a command in this mount. `no_xdev` is a parameter because
    /// it is stored in the mount's directory handle, not in `Restrictions`.
    ///
    /// Both destructuring patterns below name every field, so a new restriction does not compile
    /// until this function says what it means for commands.
    pub(in crate::vfs) fn needs(&self, no_xdev: bool) -> Needs {
        let Self {
            read_only,
            no_symlinks,
            no_hard_link_writes,
            writes_through_hard_links,
            no_escaping_symlinks,
            ref guard,
            // `no_access` and `allows_devices` describe a command's grants, which Landlock
            // enforces.
            no_access: _,
            #[cfg(target_os = "linux")]
                allows_devices: _,
            // The remaining fields are covered by `self.rules()`, which is destructured below.
            has_patterns: _,
            has_masks: _,
            has_closures: _,
            layers: _,
            merged: _,
        } = *self;
        let MountRules { patterns, root_state, closures, quotas } = self.rules();
        // Count a guard as having patterns. Only the broker can run a guard, so without the broker
        // the guard is replaced by `protect` patterns.
        let has_patterns = patterns.may_match(root_state, Effect::Protect) || guard.is_some();
        let counts_entries = quotas.counts(Meter::Entries);
        let quota = if read_only || quotas.is_empty() {
            None
        } else if quotas.counts(Meter::Bytes) || quotas.limits_usage() {
            Some(QuotaNeed::Bytes)
        } else if counts_entries {
            Some(QuotaNeed::Entries)
        } else {
            Some(QuotaNeed::FileSize)
        };
        Needs {
            has_patterns,
            denies: patterns.may_match(root_state, Effect::Mask),
            protects: has_patterns && !read_only,
            has_guard: guard.is_some(),
            checks_reads: !closures.is_empty() || no_symlinks || no_xdev,
            checks_changes: !read_only && (no_hard_link_writes || no_escaping_symlinks),
            counts_entries: !read_only && counts_entries,
            copies_shared_files: !(read_only || no_hard_link_writes || writes_through_hard_links),
            quota,
        }
    }
}
