//! The memory backend, snapshots and faults.

#![cfg(feature = "testing")]

mod backend;
mod restrictions;
mod snapshot;
mod support;
