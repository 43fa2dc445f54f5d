//! Opening files.

use std::io;
use std::path::Path;

use super::{File, Sandbox};
use crate::vfs::{Create, Open};
use crate::{FileType, Operation, Permissions, Result};

/// How to open a file, as [`std::fs::OpenOptions`], for [`Sandbox::open_with`].
///
/// ```
/// use std::io::Write;
///
/// let ws = beneath::Sandbox::temp()?;
/// let mut log = ws.open_with("log", beneath::OpenOptions::new().append(true).create(true))?;
/// writeln!(log, "started")?;
/// assert_eq!(ws.read("log")?, b"started\n");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    mode: Option<u32>,
}

impl OpenOptions {
    /// With every option off.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows reading.
    pub fn read(&mut self, read: bool) -> &mut Self {
        self.read = read;
        self
    }

    /// Allows writing.
    pub fn write(&mut self, write: bool) -> &mut Self {
        self.write = write;
        self
    }

    /// Allows writing, always at the end.
    pub fn append(&mut self, append: bool) -> &mut Self {
        self.append = append;
        self
    }

    /// Empties the file. Needs `write`.
    pub fn truncate(&mut self, truncate: bool) -> &mut Self {
        self.truncate = truncate;
        self
    }

    /// Makes the file if it is missing. Needs `write` or `append`.
    pub fn create(&mut self, create: bool) -> &mut Self {
        self.create = create;
        self
    }

    /// Makes the file, and fails if the name is taken, even by a symlink. Needs `write` or `append`.
    pub fn create_new(&mut self, create_new: bool) -> &mut Self {
        self.create_new = create_new;
        self
    }

    /// The mode of a new file before the umask; by default `0o666`. The setuid and setgid bits are
    /// dropped, and Windows ignores it all.
    pub fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode = Some(mode);
        self
    }

    fn to_open(&self) -> io::Result<Open> {
        let write = self.write || self.append;
        let invalid = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if !write && (self.truncate || self.create || self.create_new) {
            return invalid("creating or truncating a file takes write or append access");
        } else if !write && !self.read {
            return invalid("one of read, write and append must be set");
        } else if self.append && self.truncate && !self.create_new {
            return invalid("append and truncate do not go together");
        }
        let create = match (self.create_new, self.create) {
            (true, _) => Create::New,
            (false, true) => Create::IfMissing,
            (false, false) => Create::No,
        };
        let permissions = Permissions::from_mode(self.mode.unwrap_or(0o666));
        Ok(Open {
            read: self.read,
            write,
            append: self.append,
            truncate: self.truncate && !self.create_new,
            create,
            permissions: permissions.safe_for(FileType::File).mode(),
        })
    }
}

impl Sandbox {
    /// Opens a file for reading, as [`std::fs::File::open`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::File::open`].
    ///
    /// A FIFO, socket or device fails at once with [`SpecialFile`](crate::ErrorKind::SpecialFile),
    /// here and in every other operation that needs a file's data.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_as(Operation::Open, path.as_ref(), Open::READ)
    }

    /// Opens a file for writing, made or emptied, as [`std::fs::File::create`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::File::create`].
    pub fn create(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_as(Operation::Create, path.as_ref(), Open::CREATE)
    }

    /// Opens a file as [`std::fs::OpenOptions::open`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::OpenOptions::open`].
    pub fn open_with(&self, path: impl AsRef<Path>, options: &OpenOptions) -> Result<File> {
        let (operation, path) = (Operation::OpenWith, path.as_ref());
        let how = options.to_open().map_err(|error| crate::Error::new(operation, path, error))?;
        self.open_as(operation, path, how)
    }

    #[inline(always)]
    fn open_as(&self, operation: Operation, path: &Path, how: Open) -> Result<File> {
        self.run(operation, path, |cx| cx.open(cx.at(path), how)).map(File)
    }
}
