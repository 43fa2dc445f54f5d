//! Everything that narrows one mount, and the verdicts that follow from it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::glob::Pattern;
use super::patterns::List;
use super::{Access, Effect, Patterns, Policy, Quotas, Rule, Standing};
use crate::Metadata;
use crate::error::{Cause, ErrorKind};
use crate::vfs::path;

/// A policy made ready for one call of `restrict`.
#[derive(Debug, Default)]
pub(crate) struct Layer {
    patterns: Patterns,
    closures: Vec<Arc<Closure>>,
    quotas: Quotas,
    read_only: bool,
}

impl Layer {
    /// `root` is the location of the sandbox that it is for.
    pub(crate) fn new(policy: &Policy, root: &[u8]) -> Result<Self, Cause> {
        let compile = |text: &String| {
            let host_path = text.starts_with('/')
                && !root.is_empty()
                && path::strip_prefix(text.as_bytes(), root).is_some();
            let pattern = match Pattern::parse(text) {
                Ok(_) if host_path => Err("it is a host path; write it from the root, as ./name"),
                other => other,
            };
            pattern.map(|pattern| (pattern, Arc::from(&**text))).map_err(|why| {
                Cause::new(ErrorKind::InvalidPolicy, format!("bad pattern {text:?}: {why}"))
            })
        };
        let mut lists = Vec::new();
        for (effect, texts) in [(Effect::Deny, &policy.deny), (Effect::Protect, &policy.protect)] {
            lists.extend(List::new(
                effect,
                texts.iter().map(compile).collect::<Result<_, Cause>>()?,
            ));
        }
        let closure =
            |rule: &Rule| Arc::new(Closure { rule: rule.clone(), roots: Mutex::default() });
        Ok(Self {
            patterns: Patterns(lists),
            closures: policy.rules.iter().map(closure).collect(),
            quotas: Quotas::new(policy.limits),
            read_only: policy.read_only,
        })
    }

    /// Protects the one entry at the plain path `within`.
    pub(crate) fn guarding(within: &[u8]) -> Result<Self, Cause> {
        let pattern = Pattern::literal(path::names(within)).ok_or_else(|| {
            Cause::new(ErrorKind::InvalidPolicy, "the file lies too deep in the root to protect")
        })?;
        let text = format!("/{}", String::from_utf8_lossy(within));
        let list = List::new(Effect::Protect, vec![(pattern, text.into())]);
        Ok(Self { patterns: Patterns(list.into_iter().collect()), ..Self::default() })
    }
}

#[derive(Debug)]
struct Closure {
    rule: Rule,
    /// The roots of the handles that ask it. Each knows its place by name, so none may move.
    roots: Mutex<Vec<Weak<[u8]>>>,
}

impl Closure {
    fn roots(&self) -> MutexGuard<'_, Vec<Weak<[u8]>>> {
        self.roots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A closure, with the mount's root as the closure would spell it.
#[derive(Clone, Debug)]
struct Anchored {
    closure: Arc<Closure>,
    root: Arc<[u8]>,
}

impl Anchored {
    fn new(closure: &Arc<Closure>, root: Arc<[u8]>) -> Self {
        let mut roots = closure.roots();
        roots.retain(|root| root.strong_count() > 0);
        roots.push(Arc::downgrade(&root));
        Self { closure: closure.clone(), root }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rights {
    pub(crate) read_only: bool,
    pub(crate) no_symlinks: bool,
    pub(crate) no_hard_link_writes: bool,
    pub(crate) patterns: Patterns,
    /// Of the mount's root.
    pub(crate) standing: Standing,
    pub(crate) quotas: Quotas,
    closures: Vec<Anchored>,
}

impl Rights {
    /// Stacks `layer` on a mount that lies at `within` the folder that its patterns start from.
    /// Its closures know that folder as `origin`.
    pub(crate) fn add(&mut self, layer: &Layer, origin: &[u8], within: &[u8]) {
        self.add_patterns(layer, within);
        self.quotas.extend(&layer.quotas);
        self.read_only |= layer.read_only;
        let root: Arc<[u8]> = spell(origin, within).into();
        self.closures.extend(layer.closures.iter().map(|rule| Anchored::new(rule, root.clone())));
    }

    /// [`Self::add`] for the patterns alone.
    pub(crate) fn add_patterns(&mut self, layer: &Layer, within: &[u8]) {
        let mut standing = layer.patterns.origin();
        layer.patterns.advance(&mut standing, within, true);
        self.standing.extend(standing);
        self.patterns.0.extend_from_slice(&layer.patterns.0);
    }

    /// The same rights, for a handle on the directory `within` this mount.
    pub(crate) fn beneath(&self, within: &[u8]) -> Self {
        let mut rights = self.clone();
        rights.patterns.advance(&mut rights.standing, within, true);
        for anchored in &mut rights.closures {
            *anchored = Anchored::new(&anchored.closure, spell(&anchored.root, within).into());
        }
        rights
    }

    #[inline]
    pub(crate) fn has_closures(&self) -> bool {
        !self.closures.is_empty()
    }

    /// Whether verdicts depend on where things are.
    #[inline]
    pub(crate) fn has_rules(&self) -> bool {
        !self.patterns.is_empty() || self.has_closures()
    }

    /// The verdict on an entry with this `standing`, whose path in the mount `within` gives.
    #[inline]
    pub(crate) fn judge(
        &self,
        access: Access,
        standing: &Standing,
        within: impl FnOnce() -> Vec<u8>,
    ) -> Result<(), Cause> {
        match standing.barred() {
            Some((Effect::Deny, name)) => return Err(Cause::rule("it is denied by", name)),
            Some((Effect::Protect, name)) if access.changes() => {
                return Err(Cause::rule("it is protected by", name));
            }
            _ => {}
        }
        if self.read_only && access.changes() {
            return Err(Cause::new(ErrorKind::ReadOnly, "the sandbox is read-only there"));
        }
        if self.has_closures() { self.ask_closures(access, &within()) } else { Ok(()) }
    }

    fn ask_closures(&self, access: Access, within: &[u8]) -> Result<(), Cause> {
        self.closures.iter().try_for_each(|Anchored { closure, root }| {
            match (closure.rule.allows)(access, &path::to_os(&spell(root, within))) {
                true => Ok(()),
                false => Err(Cause::rule("it is refused by", &closure.rule.name)),
            }
        })
    }

    /// Refuses to move a directory that holds the root of a handle which asks a closure: that
    /// handle would go on reporting the old location.
    pub(crate) fn judge_uprooting(&self, within: &[u8]) -> Result<(), Cause> {
        for Anchored { closure, root } in &self.closures {
            let moved = spell(root, within);
            let held = |root: Arc<[u8]>| path::strip_prefix(&root, &moved).is_some();
            if closure.roots().iter().filter_map(Weak::upgrade).any(held) {
                let why = "it holds the root of an open sandbox that is judged by";
                return Err(Cause::rule(why, &closure.rule.name));
            }
        }
        Ok(())
    }

    /// Refuses to change a file that may have a name elsewhere, if the handle is set to.
    pub(crate) fn judge_links(&self, metadata: &Metadata) -> Result<(), Cause> {
        if self.no_hard_link_writes && metadata.nlink > 1 && !metadata.is_dir() {
            return Err(Cause::new(ErrorKind::HardLinkRefused, "the file has several hard links"));
        }
        Ok(())
    }
}

/// The path that a closure gets for the entry `within` a folder that it knows as `root`.
fn spell(root: &[u8], within: &[u8]) -> Vec<u8> {
    match root {
        b"." if !within.is_empty() => within.to_vec(),
        _ => path::join(root, within),
    }
}
