//! proptest strategies. They shrink towards fewer entries, fewer steps and shorter, plainer paths.
//!
//! ```
//! use beneath::testing::{EscapeDetector, strategies};
//! use proptest::prelude::*;
//!
//! proptest!(ProptestConfig::with_cases(16), |(tree in strategies::tree(), ops in strategies::ops(0..20))| {
//!     let detector = EscapeDetector::new()?;
//!     let sandbox = beneath::Sandbox::new(detector.root())?;
//!     tree.build(&sandbox)?;
//!     for op in &ops {
//!         let _ = op.apply(&sandbox);
//!     }
//!     detector.assert_intact();
//! });
//! ```

use proptest::collection::{SizeRange, vec};
use proptest::prelude::{Strategy, any};

use super::generate::{MAX_PICKS, SPROUT_KINDS, filler, grow};
use super::hostile_string::MAX_NAMES;
use super::op::KINDS;
use super::{HostilePath, HostileString, Op, Tree};

/// Mostly short lists, since a long path rarely exists.
fn picks(most: usize) -> impl Strategy<Value = Vec<u8>> {
    (vec(any::<u8>(), 1..=most), 1..=most + 1).prop_map(|(mut picks, len)| {
        picks.truncate(len);
        picks
    })
}

/// A [`HostilePath`].
pub fn hostile_path() -> impl Strategy<Value = HostilePath> {
    picks(MAX_PICKS).prop_map(|picks| HostilePath::from_picks(&picks))
}

/// The text of a [`HostileString`].
pub fn hostile_string() -> impl Strategy<Value = String> {
    vec(any::<(u8, u8)>(), 1..=MAX_NAMES).prop_map(|picks| HostileString::from_picks(&picks).into())
}

/// A [`Tree`] of up to 12 entries and their parents, with hard links, and symlinks whose targets
/// are hostile paths.
pub fn tree() -> impl Strategy<Value = Tree> {
    vec((0..SPROUT_KINDS, picks(3), picks(MAX_PICKS)), 0..=12).prop_map(|sprouts| grow(&sprouts))
}

/// A sequence of `length` operations on hostile paths.
pub fn ops(length: impl Into<SizeRange>) -> impl Strategy<Value = Vec<Op>> {
    let op = (0..KINDS, hostile_path(), hostile_path(), any::<u8>());
    let op = op.prop_map(|(kind, path, other, number)| {
        Op::pick(kind, path.as_ref(), other.as_ref(), &filler(number), number)
    });
    vec(op, length)
}
