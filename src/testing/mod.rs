//! Faults, generators and assertions for test harnesses.

pub mod faults;
