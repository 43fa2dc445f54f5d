//! Matches all of a handle's patterns as one automaton, which consumes a path one name at a time.
//!
//! Each segment of each pattern is one bit of the state. The *live* bits of a directory are the
//! segments that its entries are matched against, so they determine what can match anywhere beneath
//! it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::glob::{self, GlobPattern, MatchedName, Segment};

/// What a pattern does to the entries that it matches. The variants are ordered from weakest to
/// strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    Protect,
    Mask,
    Deny,
}

/// The patterns of one policy that have the same effect. The last pattern that matches a name
/// decides.
#[derive(Debug)]
pub(super) struct List {
    pub(super) effect: Effect,
    blocks: Vec<Block>,
}

/// A group of whole patterns with at most 64 segments in total. Bit `i` of each mask refers to
/// `segments[i]`.
#[derive(Debug)]
struct Block {
    /// Each segment, with the text of the pattern that it belongs to.
    segments: Vec<(Segment, Arc<str>)>,
    first: u64,
    last: u64,
    floating: u64,
    literal: u64,
    only_dirs: u64,
    exceptions: u64,
    /// For each ASCII byte, the segments that might match a name that starts (`starts`) or ends
    /// (`ends`) with that byte. These two tables rule out most segments without running a glob.
    starts: [u64; 128],
    ends: [u64; 128],
}

impl List {
    pub(super) fn new(effect: Effect, patterns: Vec<(GlobPattern, Arc<str>)>) -> Option<Arc<Self>> {
        let mut blocks = Vec::<Block>::new();
        for (pattern, text) in patterns {
            let room = |block: &Block| glob::MAX_SEGMENTS - block.segments.len();
            if blocks.last().map_or(0, room) < pattern.segments.len() {
                blocks.push(Block::EMPTY);
            }
            blocks.last_mut()?.add(pattern, &text);
        }
        (!blocks.is_empty()).then(|| Arc::new(Self { effect, blocks }))
    }

    /// Returns the text of each pattern, in order.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(super) fn texts(&self) -> impl Iterator<Item = &Arc<str>> {
        self.blocks.iter().flat_map(|block| {
            let segments = block.segments.iter().enumerate();
            segments.filter(|(index, _)| block.last >> index & 1 == 1).map(|(_, (_, text))| text)
        })
    }
}

impl Block {
    const EMPTY: Self = Self {
        segments: Vec::new(),
        first: 0,
        last: 0,
        floating: 0,
        literal: 0,
        only_dirs: 0,
        exceptions: 0,
        starts: [0; 128],
        ends: [0; 128],
    };

    fn add(&mut self, pattern: GlobPattern, text: &Arc<str>) {
        self.first += 1 << self.segments.len();
        let mut bit = 0;
        for segment in pattern.segments {
            bit = 1 << self.segments.len();
            self.floating += bit * u64::from(segment.floating);
            self.literal += bit * u64::from(segment.is_literal() && !segment.floating);
            for byte in 0..128 {
                self.starts[usize::from(byte)] += bit * u64::from(segment.may_start_with(byte));
                self.ends[usize::from(byte)] += bit * u64::from(segment.may_end_with(byte));
            }
            self.segments.push((segment, text.clone()));
        }
        self.last += bit;
        self.only_dirs += bit * u64::from(pattern.only_dirs);
        self.exceptions += bit * u64::from(pattern.exception);
    }

    /// Returns the subset of the `live` segments that match `name`.
    #[inline]
    fn matching(&self, live: u64, name: &MatchedName<'_>) -> u64 {
        let mut candidates = match *name {
            MatchedName::Ascii(&[first, .., last] | &[first @ last]) => {
                live & self.starts[usize::from(first)] & self.ends[usize::from(last)]
            }
            _ => live,
        };
        let mut matched = 0;
        while candidates != 0 {
            let index = candidates.trailing_zeros();
            candidates &= candidates - 1;
            matched += u64::from(self.segments[index as usize].0.matches(name)) << index;
        }
        matched
    }

    fn text(&self, bits: u64) -> &Arc<str> {
        &self.segments[bits.ilog2() as usize].1
    }
}

/// The automaton's state at one location.
#[derive(Debug, Default)]
pub(crate) struct MatchState {
    live: SmallVec<[u64; 4]>,
    /// The effect and text of the strongest pattern that matches this location or an ancestor.
    matched: Option<(Effect, Arc<str>)>,
}

impl Clone for MatchState {
    #[inline]
    fn clone(&self) -> Self {
        // `from_slice` is several times faster than `SmallVec::clone`.
        Self { live: SmallVec::from_slice(&self.live), matched: self.matched.clone() }
    }
}

impl MatchState {
    #[inline]
    pub(crate) fn matched(&self) -> Option<(Effect, &Arc<str>)> {
        self.matched.as_ref().map(|(effect, text)| (*effect, text))
    }

    /// Returns whether a pattern could still match something beneath this location.
    pub(crate) fn can_match_beneath(&self) -> bool {
        self.live.iter().any(|&block| block != 0)
    }

    /// Merges `later` into this state. Both states must be for the same path, and `later` must come
    /// from pattern lists that were added after the lists of `self`.
    pub(crate) fn extend(&mut self, later: Self) {
        self.live.extend(later.live);
        if let Some((effect, text)) = &later.matched {
            self.record_match(*effect, text);
        }
    }

    fn record_match(&mut self, effect: Effect, text: &Arc<str>) {
        if self.matched().is_none_or(|(earlier, _)| earlier < effect) {
            self.matched = Some((effect, text.clone()));
        }
    }
}

/// The pattern lists of all the policies that apply to a mount.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patterns(pub(super) Vec<Arc<List>>);

impl Patterns {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_masks(&self) -> bool {
        self.0.iter().any(|list| list.effect == Effect::Mask)
    }

    /// Returns whether a pattern with the effect `weakest` or a stronger one has matched at
    /// `state`, or could match beneath it.
    #[cfg(feature = "exec")]
    pub(super) fn may_match(&self, state: &MatchState, weakest: Effect) -> bool {
        let effects = self.0.iter().flat_map(|list| list.blocks.iter().map(|_| list.effect));
        let live =
            effects.zip(&state.live).filter(|(_, live)| **live != 0).map(|(effect, _)| effect);
        live.chain(state.matched().map(|(effect, _)| effect)).any(|effect| effect >= weakest)
    }

    fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().flat_map(|list| &list.blocks)
    }

    /// Returns the state of the directory that the patterns are relative to.
    pub(crate) fn origin(&self) -> MatchState {
        MatchState { live: self.blocks().map(|block| block.first).collect(), matched: None }
    }

    /// Advances `state` along `path`, which is a plain path or `.`. `is_dir` says whether the last
    /// name is a directory; the names before it always are.
    #[inline]
    pub(crate) fn advance(&self, state: &mut MatchState, mut path: &[u8], is_dir: bool) {
        if self.is_empty() || path == b"." {
            return;
        }
        let ascii = path.is_ascii();
        while !path.is_empty() {
            let name;
            (name, path) = crate::vfs::path::split_first(path);
            let is_dir = is_dir || !path.is_empty();
            self.step(
                state,
                &if ascii { MatchedName::Ascii(name) } else { MatchedName::new(name) },
                is_dir,
            );
        }
    }

    #[inline]
    fn step(&self, state: &mut MatchState, name: &MatchedName<'_>, is_dir: bool) {
        let mut index = 0;
        for list in &self.0 {
            let mut decision = None;
            for block in &list.blocks {
                let live = &mut state.live[index];
                index += 1;
                let matched = block.matching(*live, name);
                *live = (*live & block.floating) | ((matched & !block.last) << 1);
                let whole = matched & block.last & if is_dir { u64::MAX } else { !block.only_dirs };
                if whole != 0 {
                    decision =
                        ((block.exceptions >> whole.ilog2()) & 1 == 0).then(|| block.text(whole));
                }
            }
            if let Some(text) = decision {
                state.record_match(list.effect, text);
            }
        }
    }

    /// Returns a pattern that treats two directories differently, given their states `a` and `b`:
    /// the pattern could match some relative path beneath one directory but not beneath the other.
    pub(crate) fn difference(&self, a: &MatchState, b: &MatchState) -> Option<&Arc<str>> {
        self.first_of(a.live.iter().zip(&b.live).map(|(a, b)| a ^ b))
    }

    /// Returns a pattern whose leading segments have matched the path to `dir`. For example,
    /// `.git/hooks` has partly matched in the directory `.git`.
    pub(crate) fn partial(&self, dir: &MatchState) -> Option<&Arc<str>> {
        self.first_of(self.blocks().zip(&dir.live).map(|(block, live)| live & !block.first))
    }

    /// Like [`Self::partial`], but returns only a pattern that names `dir` itself literally, with
    /// no wildcard. `parent` is the state of the parent of `dir`.
    pub(crate) fn literal_dir_pattern(
        &self,
        parent: &MatchState,
        dir: &MatchState,
    ) -> Option<&Arc<str>> {
        let blocks = self.blocks().zip(&parent.live).zip(&dir.live);
        self.first_of(
            blocks
                .map(|((block, parent), live)| (live >> 1) & block.literal & parent & !block.last),
        )
    }

    fn first_of(&self, bits: impl Iterator<Item = u64>) -> Option<&Arc<str>> {
        self.blocks().zip(bits).find(|(_, bits)| *bits != 0).map(|(block, bits)| block.text(bits))
    }
}
