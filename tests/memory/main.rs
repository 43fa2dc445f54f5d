//! The memory backend, snapshots and faults.

#![cfg(feature = "testing")]

mod atomic;
mod backend;
mod faults;
mod restrictions;
mod snapshot;
mod support;
