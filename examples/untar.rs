//! Unpacks an untrusted tar archive, plain or gzipped, through a sandbox.
//!
//! `cargo run --example untar -- ARCHIVE DIR`, where ARCHIVE may be `-` for standard input.
//!
//! It checks no path itself: every name and link goes to the sandbox as the archive spells it. An
//! entry that is refused is reported and skipped, and the exit code is then 1.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use beneath::{ErrorKind, FileTimes, OpenOptions, Permissions, Policy, Sandbox};
use tar::EntryType;

/// Against archives that unpack to far more than their size.
const MAX_BYTES: u64 = 8 << 30;
const MAX_ENTRIES: u64 = 1_000_000;
/// Against a long name or an extended header, which the `tar` crate reads into memory.
const MAX_HEADER: u64 = 1 << 20;

fn main() -> ExitCode {
    let args: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [archive, dir] = &*args else {
        eprintln!("usage: untar ARCHIVE DIR");
        return ExitCode::from(2);
    };
    match untar(archive, dir) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            // The `tar` crate quotes the archive's own bytes.
            eprintln!("untar: {}", error.to_string().replace(char::is_control, "?"));
            ExitCode::from(2)
        }
    }
}

/// Gives the number of entries that were skipped.
fn untar(archive: &Path, dir: &Path) -> Result<usize, Box<dyn Error>> {
    let allowance = std::cell::Cell::new(MAX_HEADER);
    let mut archive = tar::Archive::new(Bounded(open(archive)?, &allowance));
    std::fs::create_dir_all(dir)?;
    let limits = Policy::new().max_bytes_written(MAX_BYTES).max_entries_created(MAX_ENTRIES);
    let sandbox = Sandbox::new(dir)?.restrict(limits)?;

    let (mut unpacked, mut skipped, mut dirs) = (0, 0, Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        match unpack(&sandbox, &mut entry, &mut dirs) {
            Ok(()) => unpacked += 1,
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => return Err(error.into()),
            Err(error) => {
                eprintln!("skipped: {}", error.to_string().replace(char::is_control, "?"));
                skipped += 1;
            }
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER);
        if unpacked + skipped > MAX_ENTRIES as usize {
            return Err("the archive has too many entries".into());
        }
    }
    // Last and deepest first: filling a directory changes its time, and its mode may bar that.
    for (path, mode, times) in dirs.iter().rev() {
        if let Err(error) =
            sandbox.set_times(path, *times).and(sandbox.set_permissions(path, *mode))
        {
            eprintln!("skipped: {error}");
            skipped += 1;
        }
    }
    println!("{unpacked} entries unpacked, {skipped} skipped");
    Ok(skipped)
}

fn open(archive: &Path) -> io::Result<Box<dyn Read>> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{archive:?}: {error}"));
    let input: Box<dyn Read> = match archive.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(std::fs::File::open(archive).map_err(named)?),
    };
    let mut input = BufReader::new(input);
    Ok(match input.fill_buf().map_err(named)? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        _ => Box::new(input),
    })
}

fn unpack(
    sandbox: &Sandbox,
    entry: &mut tar::Entry<'_, impl Read>,
    dirs: &mut Vec<(PathBuf, Permissions, FileTimes)>,
) -> io::Result<()> {
    let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let mode = Permissions::from_mode(entry.header().mode()?);
    let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
    let times = modified.map_or(FileTimes::new(), |time| FileTimes::new().set_modified(time));
    if kind == EntryType::Directory {
        sandbox.create_dir_all(&path)?;
        dirs.push((path, mode, times));
        return Ok(());
    }

    if let Some(parent) = path.parent().filter(|parent| *parent != "") {
        sandbox.create_dir_all(parent)?;
    }
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let create = |entry: &mut dyn Read| -> io::Result<()> {
        match kind {
            EntryType::Symlink => Ok(sandbox.symlink(&target, &path)?),
            EntryType::Link => Ok(sandbox.hard_link(&target, &path)?),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut options = OpenOptions::new();
                let mut file =
                    sandbox.open_with(&path, options.write(true).create_new(true).mode(0o600))?;
                io::copy(entry, &mut file)?;
                file.set_permissions(mode).and(file.set_times(times))
            }
            _ => Err(io::Error::other(format!("{path:?} is a {kind:?}, which is never made"))),
        }
    };
    // As in tar, a later entry takes an earlier one's name, and is not written through it.
    match create(entry) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let id =
                |path| sandbox.symlink_metadata(path).map(|found| (found.dev(), found.ino())).ok();
            if kind == EntryType::Link && id(&target) == id(&path) {
                return Ok(());
            }
            match sandbox.remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::IsADirectory => {
                    sandbox.remove_dir(&path)?
                }
                removed => removed?,
            }
            create(entry)
        }
        created => created,
    }
}

/// A reader that fails once its allowance is used up.
struct Bounded<'a, R>(R, &'a std::cell::Cell<u64>);

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(read as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is larger than 1 MiB"))?);
        Ok(read)
    }
}
