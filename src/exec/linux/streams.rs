//! Keeps a standard stream from granting the command more access than the caller intended.
//!
//! An inherited descriptor refers to the host's mount, where nothing is masked or read-only, and
//! paths such as `/dev/stdin` reopen the file on that mount. So each stream is replaced by one with
//! less access, or else the guarantees that it breaks are reported as not enforced.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, Stat};

use super::assess::Assessment;
use super::c_string;
use super::child::reopen::ReadOnlyStream;
use crate::error::Cause;
use crate::exec::allowed::{AllowedPath, AllowedPaths, Handle, Protection, join};
use crate::exec::guarantee::Availability;
use crate::exec::plan::AccessMode;
use crate::exec::stdio::Streams;
use crate::exec::{Guarantee, Obstacle, Tier};

const NAMES: [&str; 3] = ["standard input", "standard output", "standard error"];

/// The standard streams that the command gets, after any replacements that its tier needs.
pub(super) struct Connections<'a> {
    pub(super) handles: [Handle<'a>; 3],
    /// Which streams are replaced by the new root's `/dev/null`.
    null: [bool; 3],
    /// The streams that the keeper must reopen on a read-only mount.
    pub(super) read_only: Vec<ReadOnlyStream>,
    gaps: Vec<(Guarantee, Obstacle)>,
}

impl<'a> Connections<'a> {
    /// Examines the three standard streams, and replaces those that grant too much. `reopen_failed`
    /// marks the streams that the keeper could not reopen on a read-only mount in an earlier
    /// attempt to launch.
    pub(super) fn new(
        streams: &'a Streams,
        assessment: &Assessment<'_>,
        reopen_failed: [bool; 3],
    ) -> Result<Self, Cause> {
        let mut connections = Self {
            handles: streams.standard.each_ref().map(|stream| Handle::Borrowed(stream.as_fd())),
            null: [false; 3],
            read_only: Vec::new(),
            gaps: Vec::new(),
        };
        for (index, fd) in streams.standard.iter().enumerate() {
            let stream = StandardStream::examine(index, fd.as_fd())?;
            if stream.is_terminal && stream.reads && !stream.is_input_terminal(streams)? {
                connections.make_write_only(&stream);
            }
            // Only the `namespaces` tier relies on its own read-only and masking mounts, which a
            // stream that was opened on the host's mount would bypass.
            if assessment.tier == Tier::Namespaces {
                connections.keep_off_host_mounts(
                    &stream,
                    assessment.paths,
                    reopen_failed[index],
                )?;
            }
        }
        Ok(connections)
    }

    /// Returns the descriptor of each stream. `None` selects the new root's `/dev/null`.
    pub(super) fn descriptors(&self) -> [Option<RawFd>; 3] {
        [0, 1, 2].map(|index| (!self.null[index]).then(|| self.handles[index].as_fd().as_raw_fd()))
    }

    /// Marks the guarantees that a stream breaks as not enforced.
    pub(super) fn amend(&self, guarantees: &mut [(Guarantee, Availability)]) {
        for (name, availability) in
            guarantees.iter_mut().filter(|(_, availability)| availability.is_ok())
        {
            if let Some((_, obstacle)) = self.gaps.iter().find(|(broken, _)| broken == name) {
                *availability = Err(obstacle.clone());
            }
        }
    }

    fn report(&mut self, guarantee: Guarantee, stream: &StandardStream<'_>, what: &str) {
        let cause = format!("{} {what}", NAMES[stream.index]);
        self.gaps.push((guarantee, Obstacle::new(cause, "connect a pipe in its place")));
    }

    /// Reopens an output terminal as write-only. Shells open a terminal for reading and writing, so
    /// the command could otherwise read the user's keystrokes from its standard output or error.
    fn make_write_only(&mut self, stream: &StandardStream<'_>) {
        match stream.terminal_for_writing() {
            Some(narrower) => self.handles[stream.index] = Handle::Owned(narrower),
            None => {
                let what = "is a terminal that cannot be reopened for writing only";
                self.report(Guarantee::OutsideProcesses, stream, what);
            }
        }
    }

    fn keep_off_host_mounts(
        &mut self,
        stream: &StandardStream<'_>,
        paths: &AllowedPaths<'_>,
        reopen_failed: bool,
    ) -> Result<(), Cause> {
        if stream.is_null() {
            self.null[stream.index] = true;
            return Ok(());
        }
        if stream.is_nameless()? {
            return Ok(());
        }
        let path = stream.path();
        let is_file = stream.file_type == FileType::RegularFile;
        if let Some(path) =
            path.as_ref().filter(|_| is_file && stream.reads && !stream.writes && !reopen_failed)
        {
            self.read_only.push(ReadOnlyStream {
                index: stream.index,
                fd: stream.fd.as_raw_fd(),
                link: c_string(stream.link())?.into(),
                path: c_string(path)?.into(),
                identity: (stream.stat.st_dev, stream.stat.st_ino),
            });
            return Ok(());
        }
        // A caller that passes a file, terminal or FIFO for writing grants full write access to it,
        // including the right to change its mode.
        let is_fully_granted = is_file || stream.is_terminal || stream.file_type == FileType::Fifo;
        if !(stream.writes && is_fully_granted) {
            self.report(Guarantee::FileMetadata, stream, "stays on a mount of the host");
        }
        if path.is_none_or(|path| stream.bypasses_a_rule(&path, paths)) {
            self.report(Guarantee::PathRules, stream, "could be reopened against a rule");
        }
        Ok(())
    }
}

struct StandardStream<'a> {
    index: usize,
    fd: BorrowedFd<'a>,
    stat: Stat,
    file_type: FileType,
    flags: OFlags,
    reads: bool,
    writes: bool,
    is_terminal: bool,
}

impl<'a> StandardStream<'a> {
    fn examine(index: usize, fd: BorrowedFd<'a>) -> io::Result<Self> {
        let (stat, flags) = (rustix::fs::fstat(fd)?, rustix::fs::fcntl_getfl(fd)?);
        let file_type = FileType::from_raw_mode(stat.st_mode);
        let mode = flags & (OFlags::ACCMODE | OFlags::PATH);
        Ok(Self {
            index,
            fd,
            stat,
            file_type,
            flags,
            reads: mode == OFlags::RDONLY || mode == OFlags::RDWR,
            writes: mode == OFlags::WRONLY || mode == OFlags::RDWR,
            is_terminal: file_type == FileType::CharacterDevice && rustix::termios::isatty(fd),
        })
    }

    fn is_null(&self) -> bool {
        self.file_type == FileType::CharacterDevice
            && self.stat.st_rdev == rustix::fs::makedev(1, 3)
    }

    /// Whether no host path leads to the stream, as for a pipe, a socket, a memfd or a deleted
    /// file.
    fn is_nameless(&self) -> io::Result<bool> {
        const PIPEFS: u64 = 0x5049_5045;
        Ok(match self.file_type {
            FileType::Fifo => rustix::fs::fstatfs(self.fd)?.f_type as u64 == PIPEFS,
            FileType::Socket => !self.flags.contains(OFlags::PATH),
            _ => self.stat.st_nlink == 0,
        })
    }

    /// Whether this stream is the same file as the command's standard input or its controlling
    /// terminal, which the command is meant to read.
    fn is_input_terminal(&self, streams: &Streams) -> io::Result<bool> {
        for input in [&streams.standard[0]].into_iter().chain(&streams.terminal) {
            let stat = rustix::fs::fstat(input)?;
            if (stat.st_dev, stat.st_ino) == (self.stat.st_dev, self.stat.st_ino) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[allow(clippy::disallowed_methods, reason = "the path is this process's link to the stream")]
    fn terminal_for_writing(&self) -> Option<OwnedFd> {
        use rustix::fs::{major, minor};
        // Do not reopen `/dev/tty0`, `/dev/tty`, `/dev/console` or `/dev/ptmx`, because each may
        // open a different terminal from the one that this stream refers to.
        let is_alias =
            matches!((major(self.stat.st_rdev), minor(self.stat.st_rdev)), (4, 0) | (5, 0..=2));
        if is_alias || !self.writes {
            return None;
        }
        // Without `O_NONBLOCK`, opening a serial line would wait for its carrier signal.
        let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = rustix::fs::open(self.link(), flags, Mode::empty()).ok()?;
        rustix::fs::fcntl_setfl(&opened, self.flags).ok()?;
        rustix::io::fcntl_dupfd_cloexec(opened, 3).ok()
    }

    fn link(&self) -> String {
        format!("/proc/thread-self/fd/{}", self.fd.as_raw_fd())
    }

    #[allow(clippy::disallowed_methods, reason = "the path is this process's link to the stream")]
    fn path(&self) -> Option<PathBuf> {
        let path = rustix::fs::readlink(self.link(), []).ok()?;
        Some(crate::vfs::path::to_os(path.as_bytes()).into())
    }

    /// Whether reopening the stream, whose file is at `path`, could grant access that a rule
    /// denies. Only Landlock checks such an open. It gives a file the rights of every allowed
    /// directory above it, and ignores the rules that restrict paths inside those directories.
    fn bypasses_a_rule(&self, path: &Path, paths: &AllowedPaths<'_>) -> bool {
        let above = || paths.list.iter().filter(|allowed| path.starts_with(&allowed.host));
        let has_rule = |protection| {
            let applies = |allowed: &AllowedPath<'_>| {
                let mut subpath_rules =
                    allowed.subpath_rules.iter().filter(|rule| rule.protection == protection);
                subpath_rules.any(|rule| path.starts_with(join(&allowed.host, &rule.path)))
            };
            above().any(applies)
        };
        let is_read_only = |mount: &AllowedPath<'_>| {
            mount.access == AccessMode::Read && path.starts_with(&mount.host)
        };
        let is_protected = has_rule(Protection::Mask)
            || has_rule(Protection::ReadOnly)
            || paths.mounts().any(is_read_only);
        let opens_for_writing = above().any(|allowed| allowed.access == AccessMode::Write);
        (!self.reads && has_rule(Protection::Mask))
            || (!self.writes && is_protected && opens_for_writing)
    }
}
