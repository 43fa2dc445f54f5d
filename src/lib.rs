//! A capability-safe filesystem and command sandbox on one directory handle.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

#[cfg(feature = "contract")]
pub mod contract;
#[cfg(feature = "exec")]
pub mod exec;
pub mod snapshot;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tools")]
pub mod tools;
