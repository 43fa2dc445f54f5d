//! Faults, generators and assertions for test harnesses.
