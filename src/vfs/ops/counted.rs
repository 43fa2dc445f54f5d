//! Writing to a file, and changing its length, under quotas.

use std::io;
use std::sync::Arc;

use super::usage::Tracked;
use crate::error::Cause;
use crate::metadata::FileId;
use crate::vfs::backend;
use crate::vfs::lock::Key;
use crate::vfs::policy::{Meter, Quotas, Reservation};

/// The quotas as they apply to one open file.
#[derive(Default)]
pub(super) struct FileQuotas {
    pub(super) quotas: Quotas,
    /// The lock that each write takes under `max_file_size`, so that an append does not read the
    /// file's length during another write.
    size_lock: Option<Key>,
    pub(super) tracked: Option<Arc<Tracked>>,
}

/// The amounts reserved for one operation on a file: `bytes` from the `max_bytes_written` quota,
/// and `room` from the `max_usage` quota. The operation adds to them as needed, with `top_up`.
pub(super) struct Budget {
    pub(super) bytes: Reservation,
    pub(super) room: Reservation,
}

/// Where a write goes.
#[derive(Clone, Copy)]
pub(super) enum Offset {
    /// At the file's current position. If [`FileQuotas::needs_offset`] is true, that position must
    /// be the end of the file.
    Position,
    At(u64),
    /// At the end of the file, without moving its position. Use this only if
    /// [`FileQuotas::needs_offset`] is true.
    End,
}

impl Budget {
    pub(super) fn new(quotas: &Quotas) -> Self {
        Self { bytes: quotas.begin(Meter::Bytes), room: quotas.begin(Meter::Usage) }
    }
}

impl FileQuotas {
    /// Creates the quotas for a regular file that has just been opened by name.
    pub(super) fn open(
        quotas: &Quotas,
        file: &dyn backend::File,
        id: FileId,
    ) -> Result<Self, Cause> {
        let tracked = quotas.limits_usage().then(|| Tracked::open(quotas, file, id)).transpose()?;
        Ok(Self::new(quotas, id, tracked))
    }

    /// Creates the quotas for an unnamed file that has just been created and charged as an entry.
    pub(super) fn unnamed(quotas: &Quotas, id: FileId) -> Self {
        Self::new(quotas, id, quotas.limits_usage().then(|| Tracked::unnamed(quotas, id)))
    }

    /// Creates the quotas for a file whose length is neither changed nor counted.
    pub(super) fn sizeless(quotas: &Quotas) -> Self {
        Self { quotas: quotas.clone(), ..Self::default() }
    }

    fn new(quotas: &Quotas, id: FileId, tracked: Option<Arc<Tracked>>) -> Self {
        let size_lock = quotas.limits_size().then_some(Key::Size(id));
        Self { quotas: quotas.clone(), size_lock, tracked }
    }

    /// Returns whether a quota needs to know the offset of each write.
    pub(super) fn needs_offset(&self) -> bool {
        self.size_lock.is_some() || self.tracked.is_some()
    }

    /// Returns the [`Offset`] for the next write to a file that is being written from its start,
    /// and has `position` bytes so far.
    pub(super) fn sequential(&self, position: u64) -> Offset {
        if self.needs_offset() { Offset::At(position) } else { Offset::Position }
    }

    /// Writes `data` at `offset`, and charges the quotas. A write that would exceed a quota is
    /// refused entirely, not shortened.
    pub(super) fn write(
        &self,
        file: &dyn backend::File,
        data: &[u8],
        offset: Offset,
        budget: &mut Budget,
    ) -> Result<usize, Cause> {
        let write = |start| match offset {
            Offset::Position => file.write(data),
            Offset::At(_) | Offset::End => file.write_at(data, start),
        };
        let fixed = if let Offset::At(start) = offset { Some(start) } else { None };
        let (mut start, count) = (fixed.unwrap_or(0), data.len() as u64);
        if count == 0 {
            return Ok(write(start)?);
        }
        let size = self.size_lock.map(Key::lock);
        if size.is_some() {
            start = fixed.map_or_else(|| file.type_and_len().map(|(_, len)| len), Ok)?;
            self.quotas.check_size(start.saturating_add(count))?;
        }
        budget.bytes.top_up(count)?;
        let written = match &self.tracked {
            None => write(start)?,
            Some(tracked) => {
                let mut state = tracked.lock();
                let (len, start) = (state.len(), fixed.unwrap_or(state.len()));
                budget.room.top_up(start.saturating_add(count).saturating_sub(len))?;
                let written = write(start)?;
                if written > 0 {
                    state.set_len(len.max(start + written as u64), &mut budget.room);
                }
                written
            }
        };
        budget.bytes.spend(written as u64);
        Ok(written)
    }

    /// Writes all of `data` at `offset`, which must be the file's position.
    pub(super) fn write_all(
        &self,
        file: &dyn backend::File,
        mut data: &[u8],
        mut offset: u64,
        budget: &mut Budget,
    ) -> Result<(), Cause> {
        while !data.is_empty() {
            match self.write(file, data, self.sequential(offset), budget) {
                Ok(0) => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                Ok(written) => (data, offset) = (&data[written..], offset + written as u64),
                Err(Cause::Os(error)) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Checks and charges the quotas for a change of length, which `change` performs. `new_len`
    /// computes the new length from the current one.
    pub(super) fn resize(
        &self,
        file: &dyn backend::File,
        new_len: impl Fn(u64) -> u64,
        room: &mut Reservation,
        change: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), Cause> {
        let size = self.size_lock.map(Key::lock);
        if size.is_some() {
            // A file that already exceeds `max_file_size` may still be shortened.
            let old = file.type_and_len()?.1;
            if new_len(old) > old {
                self.quotas.check_size(new_len(old))?;
            }
        }
        let Some(tracked) = &self.tracked else { return Ok(change()?) };
        let mut state = tracked.lock();
        let wanted = new_len(state.len());
        room.top_up(wanted.saturating_sub(state.len()))?;
        let changed = change();
        // A failed change may have been partly applied, so read the actual length.
        let len = if changed.is_ok() { wanted } else { file.type_and_len()?.1 };
        state.set_len(len, room);
        Ok(changed?)
    }

    pub(super) fn set_len(
        &self,
        file: &dyn backend::File,
        len: u64,
        room: &mut Reservation,
    ) -> Result<(), Cause> {
        self.resize(file, |_| len, room, || file.set_len(len))
    }
}
