//! Commands confined by the kernel.
