//! Drop-in versions of three existing sandbox APIs.
