//! The result types of a backend's operations.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{ErrorKind, tools};

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExecuteResponse {
    /// Standard output, then `"\n[stderr]\n"` and standard error if there was any. After a timeout
    /// or a refusal to run, the last line gives the cause.
    pub output: String,
    /// `None` after a signal, a timeout or a refusal to run.
    pub exit_code: Option<i32>,
    /// Whether the output was cut to fit [`max_output_size`](super::SandboxConfig::max_output_size).
    pub truncated: bool,
}

/// One entry of a listing. A symlink is described, not followed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    /// The path from the root.
    pub path: String,
    /// Whether it is a directory.
    #[serde(default)]
    pub is_dir: bool,
    /// Its length in bytes.
    #[serde(default)]
    pub size: u64,
    /// When it was last changed, as in RFC 3339, if that is between the years 1970 and 9999.
    pub modified_at: Option<String>,
}

/// A line that holds the text that was searched for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrepMatch {
    /// The file's path from the root.
    pub path: String,
    /// The line's number, from 1.
    pub line: u32,
    /// The line without its ending.
    pub text: String,
}

/// The outcome of [`Backend::write_file`](super::Backend::write_file).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteResult {
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// The path as it was given, if it was written.
    pub path: Option<String>,
    /// For a backend that keeps files in an agent's state. `None` on disk.
    pub files_update: Option<HashMap<String, serde_json::Value>>,
}

/// The outcome of [`Backend::edit_file`](super::Backend::edit_file).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EditResult {
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// The path as it was given, if it was edited.
    pub path: Option<String>,
    /// For a backend that keeps files in an agent's state. `None` on disk.
    pub files_update: Option<HashMap<String, serde_json::Value>>,
    /// How many places were replaced, if it was edited.
    pub occurrences: Option<u32>,
}

/// One file of [`Backend::download_files`](super::Backend::download_files).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDownloadResponse {
    /// The path as it was given.
    pub path: String,
    /// The file's exact bytes, if it was read.
    pub content: Option<Vec<u8>>,
    /// Why it was not.
    pub error: Option<FileOperationError>,
}

/// One file of [`Backend::upload_files`](super::Backend::upload_files).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileUploadResponse {
    /// The path as it was given.
    pub path: String,
    /// Why it was not written, if it was not.
    pub error: Option<FileOperationError>,
}

/// Why a file could not be read or written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum FileOperationError {
    /// There is no such file.
    #[error("file not found")]
    FileNotFound,
    /// The operating system refused.
    #[error("permission denied")]
    PermissionDenied,
    /// The path names a directory.
    #[error("is a directory")]
    IsDirectory,
    /// The path is empty or malformed, loops, or goes on beneath a file.
    #[error("invalid path")]
    InvalidPath,
    /// The sandbox refused a path inside the root, such as that of a FIFO or a device.
    #[error("security violation: {0}")]
    SecurityViolation(String),
    /// The path leads out of the root.
    #[error("path escapes root: {0}")]
    PathEscapesRoot(String),
    /// Any other failure.
    #[error("I/O error: {0}")]
    IoError(String),
}

impl FileOperationError {
    pub(super) fn of(error: tools::Error) -> Self {
        let tools::ErrorKind::Sandbox(kind) = error.kind() else {
            return Self::IoError(error.to_string());
        };
        match kind {
            ErrorKind::NotFound => Self::FileNotFound,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnly => Self::PermissionDenied,
            ErrorKind::IsADirectory => Self::IsDirectory,
            ErrorKind::InvalidPath | ErrorKind::NotADirectory | ErrorKind::SymlinkLoop => {
                Self::InvalidPath
            }
            ErrorKind::SpecialFile => Self::SecurityViolation(error.to_string()),
            ErrorKind::PathEscapesSandbox => Self::PathEscapesRoot(error.to_string()),
            _ => Self::IoError(error.to_string()),
        }
    }
}
