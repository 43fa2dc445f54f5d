//! The short text by which one state of a run can be made again.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::history::History;

/// A simple kind of loss. Whatever the model ties to a lost or a kept effect goes the same way.
#[derive(Clone, Copy, Hash)]
pub(super) enum Pattern {
    Nothing,
    /// One change whole, or only its data.
    OneChange,
    /// One effect, or a change from that effect on.
    OneEffect,
    /// Everything, or all but one change.
    Everything,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Method {
    Pattern(Pattern),
    Random,
    Every,
}

impl Method {
    pub(super) fn letter(self) -> char {
        match self {
            Self::Pattern(pattern) => char::from(b'a' + pattern as u8),
            Self::Random => 'r',
            Self::Every => 'x',
        }
    }
}

/// Which outcome of a run this is.
#[derive(Clone, Copy, Hash)]
pub(super) struct Id {
    pub(super) point: usize,
    pub(super) method: Method,
    pub(super) number: usize,
}

impl Id {
    /// As in `12b3-9f0c`. It ends in a checksum over the id and the run, so that an id which is
    /// mistyped, or is another run's, is refused.
    pub(super) fn display(self, history: &History) -> impl fmt::Display + use<> {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((self, history.checksum));
        let Self { point, method, number } = self;
        fmt::from_fn(move |f| write!(f, "{point}{}{number}-{:04x}", method.letter(), hash as u16))
    }
}
