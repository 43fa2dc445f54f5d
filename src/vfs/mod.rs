//! The trusted core.

pub(crate) mod backend;
pub(crate) mod path;
pub(crate) mod policy;
pub(crate) mod resolve;
