//! Copying a tree from one sandbox to another.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{InodeRecord, Omission, Recorder, Selection, StatCache, Visited, WalkScope, walk};
use crate::error::Cause;
use crate::metadata::FileId;
use crate::vfs::{Context, Follow, Identity, ListingOrder, TreeFailure, path};
use crate::{ErrorKind, FileType, Operation, Permissions, Result, Sandbox};

impl Sandbox {
    /// Copies the directory `from` and everything in it to the new directory `to` in `other`.
    /// Returns the paths, relative to `from`, of the entries that were left out or were copied
    /// without one of their attributes.
    ///
    /// Holes, modification times, symlinks, hard links, modes, owners and extended attributes are
    /// kept. Data is shared where the filesystem has reflinks. No symlink beneath `from` is
    /// followed. Sockets, devices and unreadable entries are left out. Entries that this handle's
    /// rules hide are left out too, but are not among the returned paths.
    ///
    /// # Errors
    /// Returns [`AlreadyExists`](ErrorKind::AlreadyExists) if `to` exists,
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `to` is inside `from`, and
    /// [`InvalidPath`](ErrorKind::InvalidPath) if a path beneath `from` is over 4,096 bytes. After
    /// an error, the entries that were already copied are not removed.
    ///
    /// # Examples
    /// ```
    /// let (ws, backup) = (beneath::Sandbox::temp()?, beneath::Sandbox::memory());
    /// ws.create_dir("src")?;
    /// ws.write("src/main.rs", "fn main() {}")?;
    /// ws.copy_dir_all("src", &backup, "copy")?;
    /// assert_eq!(backup.read("copy/main.rs")?, b"fn main() {}");
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn copy_dir_all(
        &self,
        from: impl AsRef<Path>,
        other: &Self,
        to: impl AsRef<Path>,
    ) -> Result<Vec<PathBuf>> {
        let source = self.subdir(from)?.no_symlinks();
        other.create_dir(&to)?;
        source.copy_contents(&other.subdir(to)?)
    }

    /// Returns a [`memory`](Self::memory) sandbox of at most `limit` bytes that holds a copy of
    /// this tree, for example as a fixture for a crash test. As on disk, the copy's files belong to
    /// this process's user, and their times come from the system clock. The copy has none of this
    /// handle's rules, and lacks the entries that those rules hide.
    ///
    /// # Errors
    /// Returns [`StorageFull`](ErrorKind::StorageFull) if the copy would exceed `limit`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if an entry is unreadable, or is neither a file, a
    /// directory nor a symlink.
    pub fn copy_to_memory(&self, limit: u64) -> Result<Self> {
        let copy = Self::memory_like_disk(limit);
        let incomplete = self.no_symlinks().copy_contents(&copy)?;
        let is_missing = |path: &PathBuf| {
            copy.symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        incomplete.into_iter().find(is_missing).map_or(Ok(copy), |path| {
            let why = "only readable files, directories and symlinks can be copied into memory";
            Err(crate::Error::new(
                Operation::CopyDirAll,
                &path,
                Cause::new(ErrorKind::InvalidInput, why),
            ))
        })
    }

    /// Copies this tree into the empty root of `target`.
    fn copy_contents(&self, target: &Self) -> Result<Vec<PathBuf>> {
        let (source, target) = (self, target.no_symlinks());
        target.set_permissions(".", Permissions::from_mode(0o700))?;
        let mut copier = Copier {
            target_id: target.metadata(".")?.id,
            source,
            target: &target,
            dir: PathBuf::from("."),
            entered: Vec::new(),
            dirs: Vec::new(),
            linked: HashMap::new(),
            incomplete: Vec::new(),
            cache: StatCache::default(),
        };
        source.vfs().run_on_tree(Operation::CopyDirAll, |cx| {
            let everything = Selection::all();
            let scope = WalkScope { omits_unreadable: true, ..WalkScope::new(&everything) };
            let (_, root) = walk(cx, &scope, &mut copier)?;
            // Set the directories' modes only after the whole tree is copied. A final mode may deny
            // search permission, and `link` could then not reach a file in that directory.
            for (path, record) in
                std::mem::take(&mut copier.dirs).into_iter().chain([(".".into(), root)])
            {
                copier.preserve(&path, &record).map_err(|cause| TreeFailure { path, cause })?;
            }
            Ok(copier.incomplete)
        })
    }
}

struct Copier<'a> {
    source: &'a Sandbox,
    target: &'a Sandbox,
    target_id: FileId,
    /// The directory that the walk is in.
    dir: PathBuf,
    entered: Vec<InodeRecord>,
    /// The directories whose contents have been copied, innermost first. Their modes and attributes
    /// are set after the walk.
    dirs: Vec<(PathBuf, InodeRecord)>,
    /// The path of the first copy of each hard-linked file. The file's other names are created as
    /// hard links to that path.
    linked: HashMap<FileId, PathBuf>,
    incomplete: Vec<PathBuf>,
    cache: StatCache,
}

/// Wraps an error from the target sandbox as `io::ErrorKind::Other`. Otherwise the walk could
/// mistake it for a hidden, missing or unreadable source entry, and leave that entry out.
fn in_target(error: crate::Error) -> Cause {
    std::io::Error::other(error).into()
}

impl Copier<'_> {
    fn note_incomplete(&mut self, path: &Path) {
        self.incomplete.push(path.strip_prefix(".").unwrap_or(path).to_owned());
    }

    fn in_target<T>(
        &self,
        path: &Path,
        work: impl Fn(&Context<'_>, &crate::vfs::Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let run = |cx: &Context<'_>| cx.on_entry_at(path, |dentry| work(cx, dentry));
        self.target.run(Operation::CopyDirAll, path, run).map_err(in_target)
    }

    fn preserve(&mut self, path: &Path, record: &InodeRecord) -> Result<(), Cause> {
        let attributes = record.attributes.as_ref();
        let preserved = self.in_target(path, |cx, dentry| {
            let live = cx.stat(dentry.into(), Follow::No)?;
            cx.set_attributes(
                dentry,
                &live,
                record.permissions,
                attributes,
                attributes.map(|it| it.modified),
            )
        })?;
        if !preserved.is_complete {
            self.note_incomplete(path);
        }
        Ok(())
    }
}

impl Recorder for Copier<'_> {
    const ORDER: ListingOrder = ListingOrder::Any;

    fn examine_dir(&mut self, dir: &Visited<'_>) -> Result<InodeRecord, Cause> {
        if dir.found.id == self.target_id {
            return Err(Cause::new(
                ErrorKind::InvalidInput,
                "a directory cannot be copied into itself",
            ));
        }
        dir.examine(&self.cache)
    }

    fn enter(&mut self, name: &[u8], record: InodeRecord) -> Result<(), Cause> {
        self.dir.push(path::to_os(name));
        self.entered.push(record);
        self.target.create_dir(&self.dir).map_err(in_target)
    }

    fn leave(&mut self) {
        self.dirs.extend(self.entered.pop().map(|record| (self.dir.clone(), record)));
        self.dir.pop();
    }

    fn omit(&mut self, name: &[u8], why: Omission, _: Option<Identity>) {
        if why == Omission::Unreadable {
            self.note_incomplete(&self.dir.join(path::to_os(name)));
        }
    }

    fn leaf(&mut self, name: &[u8], leaf: &Visited<'_>) -> Result<(), Cause> {
        let (path, record) = (self.dir.join(path::to_os(name)), leaf.examine(&self.cache)?);
        let first = record.shared.and_then(|id| self.linked.get(&id));
        if first.is_some_and(|first| self.target.hard_link(first, &path).is_ok()) {
            return Ok(());
        }
        match leaf.found.file_type {
            FileType::File => {
                self.source.copy_to(&path, self.target, &path).map_err(in_target)?;
            }
            FileType::Symlink => {
                self.target.symlink(leaf.read_link()?, &path).map_err(in_target)?
            }
            FileType::Fifo if self.in_target(&path, |cx, dentry| cx.mkfifo(dentry)).is_ok() => {}
            _ => {
                self.note_incomplete(&path);
                return Ok(());
            }
        }
        self.linked.extend(record.shared.map(|id| (id, path.clone())));
        self.preserve(&path, &record)
    }
}
