//! Names for the temporary files of atomic writes, and the set of those that this process is using.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::policy::fold_case;

/// The length of every temporary name. The name of the file being written is not part of the
/// temporary name, so an atomic write works even for a name of `NAME_MAX` bytes.
const LEN: usize = ".beneath-0123456789abcdef.tmp".len();

fn in_use() -> MutexGuard<'static, BTreeSet<Vec<u8>>> {
    static IN_USE: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());
    IN_USE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the prefix of this process's temporary names. The prefix ends with the process ID as six
/// hexadecimal digits, which is enough for any Linux PID.
fn own_prefix() -> String {
    format!(".beneath-{:06x}", std::process::id() & 0xff_ffff)
}

/// Returns whether `name` has the length and the prefix of this process's temporary names.
#[cfg(all(feature = "checkpoint", target_os = "linux"))]
pub(crate) fn is_own_temp_name(name: &[u8]) -> bool {
    name.len() == LEN && name.starts_with(own_prefix().as_bytes())
}

/// A random name, which is registered as in use until this value is dropped.
#[derive(Debug)]
pub(super) struct TempName(Vec<u8>);

impl TempName {
    pub(super) fn new() -> Self {
        let random = RandomState::new().hash_one(std::process::id());
        let name = format!("{}{:010x}.tmp", own_prefix(), random >> 24).into_bytes();
        in_use().insert(name.clone());
        Self(name)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns whether `name` is a temporary name in use, ignoring case and Unicode normal form.
    #[inline]
    pub(super) fn is_in_use(name: &[u8]) -> bool {
        name.len() >= LEN && {
            let name = fold_case(name);
            name.starts_with(b".beneath-") && in_use().contains(&name)
        }
    }
}

impl Drop for TempName {
    fn drop(&mut self) {
        in_use().remove(&self.0);
    }
}
