//! The restrictions on one mount, and the access checks that enforce them.

#[cfg(feature = "exec")]
pub(super) mod needs;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rpds::ListSync;

use super::glob::{GlobPattern, fold_case};
use super::patterns::List;
use super::{Access, ClosureRule, Effect, MatchState, Patterns, Policy, Quotas};
use crate::Metadata;
use crate::error::{Cause, ErrorKind};
use crate::vfs::path;

/// A [`Policy`] compiled for one call of `restrict`.
#[derive(Debug, Default)]
pub(crate) struct PolicyLayer {
    patterns: Patterns,
    closures: Vec<Arc<Closure>>,
    quotas: Quotas,
    read_only: bool,
}

impl PolicyLayer {
    /// Compiles `policy` for the sandbox whose root is at the location `root`.
    pub(crate) fn new(policy: &Policy, root: &[u8]) -> Result<Self, Cause> {
        let compile = |text: &String| {
            let host_path = text.starts_with('/')
                && !root.is_empty()
                && path::strip_prefix(text.as_bytes(), root).is_some();
            let pattern = match GlobPattern::parse(text) {
                Ok(_) if host_path => Err("it is a host path; write it from the root, as ./name"),
                other => other,
            };
            pattern.map(|pattern| (pattern, Arc::from(&**text))).map_err(|why| {
                Cause::new(ErrorKind::InvalidPolicy, format!("bad pattern {text:?}: {why}"))
            })
        };
        let mut lists = Vec::new();
        for (effect, texts) in [
            (Effect::Deny, &policy.deny),
            (Effect::Mask, &policy.mask),
            (Effect::Protect, &policy.protect),
        ] {
            lists.extend(List::new(
                effect,
                texts.iter().map(compile).collect::<Result<_, Cause>>()?,
            ));
        }
        let closure =
            |rule: &ClosureRule| Arc::new(Closure { rule: rule.clone(), roots: Mutex::default() });
        Ok(Self {
            patterns: Patterns(lists),
            closures: policy.rules.iter().map(closure).collect(),
            quotas: Quotas::new(policy.limits),
            read_only: policy.read_only,
        })
    }

    /// Creates a layer that applies `effect` to the single entry at the plain path `within`.
    pub(crate) fn literal(effect: Effect, within: &[u8]) -> Result<Self, Cause> {
        let pattern = GlobPattern::literal(path::names(within)).ok_or_else(|| {
            Cause::new(ErrorKind::InvalidPolicy, "the file lies too deep in the root to protect")
        })?;
        let text = format!("/{}", String::from_utf8_lossy(within));
        let list = List::new(effect, vec![(pattern, text.into())]);
        Ok(Self { patterns: Patterns(list.into_iter().collect()), ..Self::default() })
    }

    /// Creates a layer from those `patterns` that are absolute paths strictly beneath one of the
    /// directories `tops`. Each pattern is rewritten to be relative to that directory.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) fn rebased(patterns: &Patterns, tops: &[Vec<u8>]) -> Self {
        let rebase = |text: &Arc<str>| {
            let (mark, line) = text.split_at(usize::from(text.starts_with('!')));
            let beneath = |top: &Vec<u8>| path::strip_prefix(line.as_bytes(), top);
            let rest = tops.iter().find_map(beneath).filter(|_| line.starts_with('/'))?;
            let pattern =
                GlobPattern::parse(&format!("{mark}/{}", str::from_utf8(rest).ok()?)).ok()?;
            Some((pattern, text.clone()))
        };
        let lists = patterns
            .0
            .iter()
            .filter_map(|list| List::new(list.effect, list.texts().filter_map(rebase).collect()));
        Self { patterns: Patterns(lists.collect()), ..Self::default() }
    }

    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Returns the layer's patterns for a mount whose root is at the path `within`, relative to the
    /// directory that the patterns start from.
    fn patterns_at(&self, within: &[u8]) -> MountRules {
        let mut root_state = self.patterns.origin();
        self.patterns.advance(&mut root_state, within, true);
        MountRules { patterns: self.patterns.clone(), root_state, ..MountRules::default() }
    }
}

#[derive(Debug)]
struct Closure {
    rule: ClosureRule,
    /// The root path of each mount that uses this closure, with the number of mounts that have that
    /// root. A mount passes the closure paths that start with its root path. Those paths would be
    /// wrong if the root directory moved, so `check_holds_no_root` refuses such a move.
    roots: Mutex<BTreeMap<Vec<u8>, usize>>,
}

impl Closure {
    fn roots(&self) -> MutexGuard<'_, BTreeMap<Vec<u8>, usize>> {
        self.roots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_root_within(&self, dir: &[u8]) -> bool {
        let (roots, beneath) = (self.roots(), [dir, b"/"].concat());
        let next = roots.range(beneath.clone()..).next();
        roots.contains_key(dir) || next.is_some_and(|(root, _)| root.starts_with(&beneath))
    }
}

/// A rule's closure, and the path of one mount's root as that closure sees it.
#[derive(Debug)]
struct RootedClosure {
    closure: Arc<Closure>,
    root: Vec<u8>,
}

impl RootedClosure {
    fn new(closure: &Arc<Closure>, root: Vec<u8>) -> Arc<Self> {
        *closure.roots().entry(fold_case(&root)).or_default() += 1;
        Arc::new(Self { closure: closure.clone(), root })
    }
}

impl Drop for RootedClosure {
    fn drop(&mut self) {
        let (mut roots, root) = (self.closure.roots(), fold_case(&self.root));
        match roots.get_mut(&root) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(roots.remove(&root)),
        }
    }
}

/// The rules of one or more [`PolicyLayer`]s, as they apply to one mount.
#[derive(Debug, Default)]
struct MountRules {
    patterns: Patterns,
    root_state: MatchState,
    closures: Vec<Arc<RootedClosure>>,
    quotas: Quotas,
}

/// All the restrictions on one mount.
#[derive(Clone, Debug, Default)]
pub(crate) struct Restrictions {
    pub(crate) read_only: bool,
    pub(crate) no_symlinks: bool,
    pub(crate) no_hard_link_writes: bool,
    /// Whether a file with hard links is changed in place, instead of being copied first. See
    /// `ops::hard_links`.
    pub(crate) writes_through_hard_links: bool,
    pub(crate) no_escaping_symlinks: bool,
    /// The guard that reviews each change. The guard identifies entries by their paths from this
    /// mount's root, so no handle on a subdirectory may be derived from a guarded handle.
    pub(in crate::vfs) guard: Option<Arc<dyn crate::vfs::guard::Guard>>,
    /// Whether this mount stands for all the host paths that a command was not granted. It is set
    /// only in a command's view of the filesystem (see `vfs::view`).
    pub(crate) no_access: bool,
    /// Whether device files may be opened, even for writing when `read_only` is set. It is set only
    /// in a command's view of the filesystem (see `vfs::view`).
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) allows_devices: bool,
    has_patterns: bool,
    has_masks: bool,
    has_closures: bool,
    /// The rules from each call of `restrict`, newest first. Handles share the list's tail, so
    /// adding a layer takes constant time.
    layers: ListSync<MountRules>,
    /// All of `layers` merged into one, computed on first use.
    merged: OnceLock<Arc<MountRules>>,
}

impl Restrictions {
    /// Adds `layer` to this mount. `within` is the path of the mount's root, relative to the
    /// directory that the layer's patterns start from. `origin` is the path of that directory as
    /// the layer's closures see it.
    pub(crate) fn add(&mut self, layer: &PolicyLayer, origin: &[u8], within: &[u8]) {
        let rooted = |closure| RootedClosure::new(closure, closure_path(origin, within));
        let closures = layer.closures.iter().map(rooted).collect();
        self.read_only |= layer.read_only;
        self.push(MountRules {
            closures,
            quotas: layer.quotas.clone(),
            ..layer.patterns_at(within)
        });
    }

    /// Like [`Self::add`], but adds only the layer's patterns.
    pub(crate) fn add_patterns(&mut self, layer: &PolicyLayer, within: &[u8]) {
        self.push(layer.patterns_at(within));
    }

    fn push(&mut self, rules: MountRules) {
        self.has_patterns |= !rules.patterns.is_empty();
        self.has_masks |= rules.patterns.has_masks();
        self.has_closures |= !rules.closures.is_empty();
        self.layers.push_front_mut(rules);
        self.merged.take();
    }

    pub(crate) fn set_quotas(&mut self, quotas: Quotas) {
        let MountRules { patterns, root_state, closures, .. } = self.rules();
        let (patterns, root_state, closures) =
            (patterns.clone(), root_state.clone(), closures.clone());
        self.layers = ListSync::default();
        self.push(MountRules { patterns, root_state, closures, quotas });
    }

    /// Returns the same restrictions for a mount whose root is this mount's subdirectory `within`.
    pub(crate) fn beneath(&self, within: &[u8]) -> Self {
        let MountRules { patterns, root_state, closures, quotas } = self.rules();
        let mut root_state = root_state.clone();
        patterns.advance(&mut root_state, within, true);
        let rooted = |outer: &Arc<RootedClosure>| {
            RootedClosure::new(&outer.closure, closure_path(&outer.root, within))
        };
        let closures = closures.iter().map(rooted).collect();
        let mut inner = Self { layers: ListSync::default(), ..self.clone() };
        inner.push(MountRules {
            patterns: patterns.clone(),
            root_state,
            closures,
            quotas: quotas.clone(),
        });
        inner
    }

    #[inline(always)]
    fn rules(&self) -> &MountRules {
        self.merged.get_or_init(|| {
            let mut merged = MountRules::default();
            for layer in &self.layers.reverse() {
                merged.patterns.0.extend_from_slice(&layer.patterns.0);
                merged.root_state.extend(layer.root_state.clone());
                merged.closures.extend_from_slice(&layer.closures);
                merged.quotas.extend(&layer.quotas);
            }
            Arc::new(merged)
        })
    }

    #[inline(always)]
    pub(crate) fn patterns(&self) -> &Patterns {
        &self.rules().patterns
    }

    /// Returns the pattern state at the mount's root.
    #[inline(always)]
    pub(crate) fn root_state(&self) -> &MatchState {
        &self.rules().root_state
    }

    #[inline(always)]
    pub(crate) fn quotas(&self) -> &Quotas {
        &self.rules().quotas
    }

    #[inline(always)]
    pub(crate) fn has_patterns(&self) -> bool {
        self.has_patterns
    }

    #[inline(always)]
    pub(crate) fn has_masks(&self) -> bool {
        self.has_masks
    }

    #[inline(always)]
    pub(crate) fn has_closures(&self) -> bool {
        self.has_closures
    }

    /// Returns whether the mount has patterns, closures or a guard, all of which decide by an
    /// entry's path.
    #[inline(always)]
    pub(crate) fn has_rules(&self) -> bool {
        self.has_patterns || self.has_closures || self.guard.is_some()
    }

    /// Returns whether a check could be invalidated by another thread that creates, removes or
    /// renames an entry.
    #[inline(always)]
    pub(crate) fn depends_on_names(&self) -> bool {
        self.has_rules() || !self.quotas().is_empty()
    }

    /// Returns the strongest effect of any pattern that matches the path `within` in the mount, or
    /// a directory above it.
    pub(crate) fn effect_at(&self, within: &[u8], is_dir: bool) -> Option<Effect> {
        let mut state = self.root_state().clone();
        self.patterns().advance(&mut state, within, is_dir);
        state.matched().map(|(effect, _)| effect)
    }

    /// Returns whether anything other than a quota could refuse a change.
    pub(crate) fn limits_changes(&self) -> bool {
        self.read_only || self.no_hard_link_writes || self.no_escaping_symlinks || self.has_rules()
    }

    /// Checks that `access` is allowed to an entry with the pattern state `state`. `within` returns
    /// the entry's path in the mount, and is called only if there are closures.
    #[inline]
    pub(crate) fn check(
        &self,
        access: Access,
        state: &MatchState,
        within: impl FnOnce() -> Vec<u8>,
    ) -> Result<(), Cause> {
        match state.matched() {
            Some((Effect::Deny, name)) => return Err(Cause::rule("it is denied by", name)),
            Some((Effect::Mask, name)) if access.changes() => {
                return Err(Cause::rule("it is masked by", name));
            }
            Some((Effect::Protect, name)) if access.changes() => {
                return Err(Cause::rule("it is protected by", name));
            }
            _ => {}
        }
        if self.no_access && access != Access::Inspect {
            return Err(Cause::ESCAPE);
        }
        if self.read_only && access.changes() {
            return Err(Cause::new(ErrorKind::ReadOnly, "the sandbox is read-only there"));
        }
        if self.has_closures { self.ask_closures(access, &within()) } else { Ok(()) }
    }

    fn ask_closures(&self, access: Access, within: &[u8]) -> Result<(), Cause> {
        self.rules().closures.iter().try_for_each(|rooted| {
            let ClosureRule { name, allows } = &rooted.closure.rule;
            match allows(access, &path::to_os(&closure_path(&rooted.root, within))) {
                true => Ok(()),
                false => Err(Cause::rule("it is refused by", name)),
            }
        })
    }

    /// Refuses to move the directory `within` if it contains the root of an open handle that has a
    /// `Policy::rule` closure. After the move, that handle would still pass the old paths to the
    /// closure.
    pub(crate) fn check_holds_no_root(&self, within: &[u8]) -> Result<(), Cause> {
        for rooted in &self.rules().closures {
            if rooted.closure.has_root_within(&fold_case(&closure_path(&rooted.root, within))) {
                let why = "it holds the root of an open sandbox that is under";
                return Err(Cause::rule(why, &rooted.closure.rule.name));
            }
        }
        Ok(())
    }

    /// Refuses to change a file that has several hard links, if `no_hard_link_writes` is set.
    pub(crate) fn check_links(&self, metadata: &Metadata) -> Result<(), Cause> {
        if self.no_hard_link_writes && metadata.nlink > 1 && !metadata.is_dir() {
            return Err(Cause::new(ErrorKind::HardLinkRefused, "the file has several hard links"));
        }
        Ok(())
    }
}

/// Returns the path that a `Policy::rule` closure gets for an entry. `within` is the entry's path
/// in its mount, and `root` is the path that the closure gets for the mount's root.
fn closure_path(root: &[u8], within: &[u8]) -> Vec<u8> {
    match root {
        b"." if !within.is_empty() => within.to_vec(),
        _ => path::join(root, within),
    }
}
