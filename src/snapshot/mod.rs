//! Snapshots of a tree.
