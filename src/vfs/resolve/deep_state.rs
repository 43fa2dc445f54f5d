//! A per-thread cache of pattern states, so that a call in a deep directory need not match every
//! name above that directory again.
//!
//! A state depends only on the text of the path, so a cached state never becomes stale.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::Mount;
use crate::vfs::path;
use crate::vfs::policy::MatchState;

/// The approximate distance along a path, in bytes, from one cached state to the next.
const STRIDE: usize = 64;

/// The last path that this thread passed to [`state_at`], with the states cached along it.
#[derive(Default)]
struct Trail {
    mount: Weak<Mount>,
    path: Vec<u8>,
    /// The cached states. Each is paired with the length of the prefix of `path` that it belongs
    /// to, including the trailing slash.
    marks: Vec<(usize, MatchState)>,
}

thread_local! {
    static TRAIL: RefCell<Trail> = RefCell::default();
}

/// Returns the pattern state of the directory at `within`, a plain path from the root of `mount`.
pub(super) fn state_at(mount: &Arc<Mount>, within: &[u8]) -> MatchState {
    TRAIL.with_borrow_mut(|trail| {
        if trail.mount.as_ptr() != Arc::as_ptr(mount) {
            *trail = Trail { mount: Arc::downgrade(mount), ..Trail::default() };
        }
        let kept = trail.marks.partition_point(|(end, _)| within.starts_with(&trail.path[..*end]));
        trail.marks.truncate(kept);
        within.clone_into(&mut trail.path);
        let (patterns, root) = (mount.restrictions.patterns(), mount.restrictions.root_state());
        let (mut done, mut state) =
            trail.marks.last().cloned().unwrap_or_else(|| (0, root.clone()));
        while let Some(far) = within.get(done + STRIDE..)
            && let (_, rest @ [_, ..]) = path::split_first(far)
        {
            let end = within.len() - rest.len();
            patterns.advance(&mut state, &within[done..end - 1], true);
            trail.marks.push((end, state.clone()));
            done = end;
        }
        patterns.advance(&mut state, &within[done..], true);
        state
    })
}
