//! The audit log as a file with one JSON object on each line.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Outcome, Record, Sink};
use crate::{Error, Operation, Result, ambient};

/// Goes up only if a field changes its meaning. New fields may appear under the same version.
const VERSION: u32 = 1;

/// A [`Sink`] that appends each record to a file as one line of JSON.
///
/// Lines stay whole when several threads or processes share the file. They are ASCII: whatever a
/// name holds is escaped, so none can forge a line or drive a terminal. They are not synced.
#[derive(Debug)]
pub struct JsonLines {
    path: PathBuf,
    file: Mutex<File>,
}

impl JsonLines {
    /// Opens the host file at `path` for appending. A new one is readable by its owner alone.
    ///
    /// A link or a FIFO at `path` is refused, since an earlier run may have planted it; `/dev/stderr`
    /// and the like work. The directories on the way are trusted, so keep the log outside the root.
    ///
    /// # Errors
    ///
    /// If `path` is such a link or FIFO, or the system cannot open or make the file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || -> io::Result<Self> {
            Ok(Self { file: ambient::open_log(path)?.into(), path: std::path::absolute(path)? })
        };
        open().map_err(|error| Error::new(Operation::Audit, path, error))
    }
}

impl Sink for JsonLines {
    fn record(&self, record: &Record) -> io::Result<()> {
        let line = to_line(record);
        append(&self.file.lock().unwrap_or_else(PoisonError::into_inner), &line)
    }

    fn files(&self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }
}

/// One `write` in append mode is never mixed with another. No file lock is taken: a confined
/// command that can read the log could hold it for ever.
fn append(mut file: &File, line: &str) -> io::Result<()> {
    // A full disk or a crash may have cut the last line short. That must not spoil this one.
    let mut last = [b'\n'];
    if file.metadata()?.is_file() && file.seek(SeekFrom::End(-1)).is_ok() {
        // A standard stream is open for writing alone.
        let _ = file.read_exact(&mut last);
    }
    // While another process's write is under way, the file may end in its midst. Look twice.
    let torn = last != [b'\n'] && {
        let seen = file.stream_position()?;
        std::thread::sleep(Duration::from_millis(50));
        file.seek(SeekFrom::End(0))? == seen
    };
    file.write_all([if torn { "\n" } else { "" }, line].concat().as_bytes())
}

fn to_line(record: &Record) -> String {
    // RFC 3339 has four digits for the year, and the formatter none before 1970.
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    let time = record.time.clamp(SystemTime::UNIX_EPOCH, latest);
    let outcome = match record.outcome {
        Outcome::Done => "done",
        Outcome::Refused => "refused",
        Outcome::Failed => "failed",
    };
    let path = |path: &Option<PathBuf>| path.as_deref().map(|path| text(path.as_os_str()));
    let command = (record.operation == Operation::Command).then_some(&record.command);
    let has_args = matches!(record.operation, Operation::Command | Operation::CommandStart);
    let fields = [
        ("version", Some(json!(VERSION))),
        ("time", Some(json!(humantime::format_rfc3339_micros(time).to_string()))),
        ("operation", Some(json!(record.operation.as_str()))),
        ("outcome", Some(json!(outcome))),
        ("path", Some(text(record.path.as_os_str()))),
        ("location", path(&record.location)),
        ("destination", path(&record.destination)),
        ("destination_location", path(&record.destination_location)),
        ("error", record.error.map(|kind| json!(kind.as_str()))),
        ("rule", record.rule.as_ref().map(|rule| json!(rule))),
        ("command_id", record.command.id.map(|id| json!(id))),
        ("args", has_args.then(|| record.command.args.iter().map(|arg| text(arg)).collect())),
        ("exit_code", record.command.exit_code.map(|code| json!(code))),
        ("signal", record.command.signal.map(|signal| json!(signal))),
        ("timed_out", record.command.timed_out.then_some(json!(true))),
        ("tier", record.command.tier.map(|tier| json!(tier))),
        ("enforced", command.map(|command| json!(command.enforced))),
        ("not_enforced", command.map(|command| json!(command.not_enforced))),
    ];
    let members =
        fields.iter().filter_map(|(key, value)| Some(format!(r#""{key}":{}"#, value.as_ref()?)));
    let mut line = String::from("{");
    for unit in members.collect::<Vec<_>>().join(",").encode_utf16() {
        match u8::try_from(unit) {
            Ok(ascii @ b' '..=b'~') => line.push(ascii.into()),
            _ => drop(write!(line, r"\u{unit:04x}")),
        }
    }
    line + "}\n"
}

/// A string or, for a name that is not UTF-8, an object with its exact bytes.
fn text(name: &OsStr) -> Value {
    name.to_str().map_or_else(
        || json!({ "lossy": name.to_string_lossy(), "bytes": name.as_encoded_bytes() }),
        Value::from,
    )
}
