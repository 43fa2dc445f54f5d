//! The memory backend, snapshots and faults.

#![cfg(feature = "testing")]

mod backend;
mod support;
