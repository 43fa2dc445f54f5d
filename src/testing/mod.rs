//! Faults, generators and assertions for test harnesses.
//!
//! - [`Tree`] and [`assert_tree`]: a short notation for building a tree and checking one.
//! - [`HostilePath`], [`Tree`] and [`Op`] implement [`arbitrary::Arbitrary`] for fuzzers, and
//!   [`strategies`] has the same generators for proptest.
//! - [`EscapeDetector`]: a scratch root ringed by decoys, for code that calls `std::fs` itself.
//! - [`faults`]: failures and crashes on demand.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::testing::{Tree, assert_tree};
//!
//! let fs = Sandbox::temp()?;
//! "src/main.rs = fn main() {}; latest -> src".parse::<Tree>()?.build(&fs)?;
//! fs.rename("latest/main.rs", "main.rs")?;
//! assert_tree(&fs, "src/; main.rs = fn main() {}; latest -> src");
//! # Ok::<(), beneath::Error>(())
//! ```

mod detector;
pub mod faults;
mod generate;
mod notation;
mod op;
pub mod strategies;
mod tree;

pub use self::detector::EscapeDetector;
pub use self::generate::HostilePath;
pub use self::op::{Op, Reply};
pub use self::tree::{Tree, assert_tree};
