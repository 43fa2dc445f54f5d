//! Distinguishes build outputs from sources, using the project's `.gitignore` and `CACHEDIR.TAG`
//! files.

use std::collections::HashSet;

use super::{Snapshot, Source};
use crate::tree::Ino;
use crate::vfs::policy::Gitignore;

/// A file of this name marks a directory of generated files, such as cargo's `target`. See
/// <https://bford.info/cachedir/>.
const CACHE_TAG: &[u8] = b"CACHEDIR.TAG";
const MAX_GITIGNORE: usize = 1 << 20;

/// Returns the entries of `tree` that a `.gitignore` ignores, or that lie in a directory with a
/// `CACHEDIR.TAG`.
///
/// The `.gitignore` files come from the snapshot `rules`, and are read through `source`.
/// `CACHEDIR.TAG` is also looked up in `rules`, unless the directory exists only in `tree`. By
/// passing an earlier snapshot as `rules`, a caller can disregard later edits to those files.
pub(crate) fn generated(tree: &Snapshot, rules: &Snapshot, source: &dyn Source) -> HashSet<Ino> {
    let mut found = HashSet::new();
    // Each item is a directory in `tree`, the same directory in `rules`, and the `.gitignore`
    // patterns that apply there. The patterns are `None` if the whole directory is generated.
    let mut pending = vec![(Ino::ROOT, Some(Ino::ROOT), Some(Gitignore::default()))];
    while let Some((dir, rules_dir, mut patterns)) = pending.pop() {
        if let Some(patterns) = &mut patterns
            && let Some(file) = rules.file(rules.child(rules_dir, b".gitignore"))
        {
            let text = source.read(file, MAX_GITIGNORE).unwrap_or_default();
            for line in String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').lines() {
                // Ignore errors, since git also skips blank lines, comments and malformed patterns.
                let _ = patterns.add(line);
            }
        }
        let children = tree.tree.get(dir).and_then(|dir| dir.children());
        for (name, &(ino, file_type)) in children.into_iter().flatten() {
            let in_rules = rules.child(rules_dir, name);
            let tag = match in_rules {
                Some(_) => rules.child(in_rules, CACHE_TAG),
                None => tree.child(Some(ino), CACHE_TAG),
            };
            let patterns = patterns
                .as_ref()
                .filter(|patterns| tag.is_none() && !patterns.matches(name, file_type.is_dir()));
            if patterns.is_none() {
                found.insert(ino);
            }
            if file_type.is_dir() {
                pending.push((ino, in_rules, patterns.map(|patterns| patterns.enter(name))));
            }
        }
    }
    found
}
