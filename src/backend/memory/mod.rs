//! A filesystem in memory.
