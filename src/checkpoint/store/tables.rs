//! The store's tables: checkpoints, and compressed objects that are named by their hashes.

use std::collections::HashSet;
use std::io::{self, Read};

use flate2::{Compress, Compression, FlushCompress, Status};
use redb::{
    ReadOnlyTable, ReadTransaction, ReadableTable, Table, TableDefinition, TableError, TableHandle,
    WriteTransaction,
};

use super::{damaged, failure};
use crate::checkpoint::format::v1::RecordV1;
use crate::checkpoint::format::{self, CheckpointRecord, Digest};

/// The checkpoint records, keyed by a number that increases with each checkpoint.
const CHECKPOINTS: TableDefinition<u64, &[u8]> = TableDefinition::new("checkpoints-2");
/// The checkpoint records of a version 1 store. The first write transaction moves them to
/// `CHECKPOINTS`.
const CHECKPOINTS_V1: TableDefinition<u64, &[u8]> = TableDefinition::new("checkpoints");
/// How many checkpoints there have ever been, so that no number is used twice.
const COUNT: TableDefinition<(), u64> = TableDefinition::new("count");
/// Each object's key in `OBJECTS`.
const INDEX: TableDefinition<&Digest, u64> = TableDefinition::new("index");
/// The objects, as raw DEFLATE streams, keyed in insertion order. If they were keyed by hash, each
/// insertion would touch a random page.
const OBJECTS: TableDefinition<u64, &[u8]> = TableDefinition::new("objects");

/// Enough for the list of chunks of a file with 4 TiB of data.
const MAX_OBJECT: u64 = 1 << 30;

pub(in crate::checkpoint) fn digest_of(object: &[u8]) -> Digest {
    blake3::hash(object).into()
}

/// The tables, as a read or a write transaction has them.
pub(in crate::checkpoint) struct Tables<Numbered, Index> {
    checkpoints: Numbered,
    /// Whether `checkpoints` is the table of version 1.
    is_version_1: bool,
    index: Index,
    objects: Numbered,
}

pub(in crate::checkpoint) type Reader =
    Tables<ReadOnlyTable<u64, &'static [u8]>, ReadOnlyTable<&'static Digest, u64>>;

/// What can be read in either kind of transaction.
pub(in crate::checkpoint) trait Lookup {
    /// Returns every checkpoint record with its number, the oldest first.
    fn records(&self) -> io::Result<Vec<(u64, CheckpointRecord)>>;

    fn has(&self, digest: &Digest) -> io::Result<bool>;

    fn get_packed(&self, digest: &Digest) -> io::Result<Packed>;

    /// An object, which has been checked against its digest.
    fn get(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        self.get_packed(digest)?.unpack()
    }
}

/// An object as it is stored, which another thread can unpack.
pub(in crate::checkpoint) struct Packed {
    digest: Digest,
    deflated: Vec<u8>,
}

impl Packed {
    pub(in crate::checkpoint) fn unpack(&self) -> io::Result<Vec<u8>> {
        let mut object = Vec::with_capacity(self.deflated.len() * 4);
        let decoder = flate2::bufread::DeflateDecoder::new(&*self.deflated);
        decoder.take(MAX_OBJECT).read_to_end(&mut object).map_err(damaged)?;
        match digest_of(&object) == self.digest {
            true => Ok(object),
            false => Err(damaged("an object does not match its hash")),
        }
    }
}

impl<Numbered, Index> Lookup for Tables<Numbered, Index>
where
    Numbered: ReadableTable<u64, &'static [u8]>,
    Index: ReadableTable<&'static Digest, u64>,
{
    fn records(&self) -> io::Result<Vec<(u64, CheckpointRecord)>> {
        let rows = self.checkpoints.iter().map_err(failure)?;
        rows.map(|row| {
            let (number, record) = row.map_err(failure)?;
            let record = match self.is_version_1 {
                true => format::decode::<RecordV1>(record.value())?.into(),
                false => format::decode(record.value())?,
            };
            Ok((number.value(), record))
        })
        .collect()
    }

    fn has(&self, digest: &Digest) -> io::Result<bool> {
        Ok(self.index.get(digest).map_err(failure)?.is_some())
    }

    fn get_packed(&self, digest: &Digest) -> io::Result<Packed> {
        let missing = || damaged("an object is missing");
        let key = self.index.get(digest).map_err(failure)?.ok_or_else(missing)?.value();
        let stored = self.objects.get(key).map_err(failure)?.ok_or_else(missing)?;
        Ok(Packed { digest: *digest, deflated: stored.value().to_vec() })
    }
}

impl Reader {
    pub(super) fn new(transaction: &ReadTransaction) -> io::Result<Self> {
        let (checkpoints, is_version_1) = match transaction.open_table(CHECKPOINTS) {
            Err(TableError::TableDoesNotExist(_)) => (transaction.open_table(CHECKPOINTS_V1), true),
            table => (table, false),
        };
        Ok(Self {
            checkpoints: checkpoints.map_err(failure)?,
            is_version_1,
            index: transaction.open_table(INDEX).map_err(failure)?,
            objects: transaction.open_table(OBJECTS).map_err(failure)?,
        })
    }
}

pub(in crate::checkpoint) struct Writer<'t> {
    tables: Tables<Table<'t, u64, &'static [u8]>, Table<'t, &'static Digest, u64>>,
    count: Table<'t, (), u64>,
    next_key: u64,
    fast: Compress,
    /// For data that the fast level would make longer.
    verbatim: Compress,
}

impl<'t> Writer<'t> {
    pub(super) fn new(transaction: &'t WriteTransaction) -> io::Result<Self> {
        let mut checkpoints = transaction.open_table(CHECKPOINTS).map_err(failure)?;
        let mut tables = transaction.list_tables().map_err(failure)?;
        if tables.any(|table| table.name() == CHECKPOINTS_V1.name()) {
            let old = transaction.open_table(CHECKPOINTS_V1).map_err(failure)?;
            for row in old.iter().map_err(failure)? {
                let (number, record) = row.map_err(failure)?;
                let record = CheckpointRecord::from(format::decode::<RecordV1>(record.value())?);
                checkpoints.insert(number.value(), &*format::encode(&record)?).map_err(failure)?;
            }
            transaction.delete_table(old).map_err(failure)?;
        }
        let tables = Tables {
            checkpoints,
            is_version_1: false,
            index: transaction.open_table(INDEX).map_err(failure)?,
            objects: transaction.open_table(OBJECTS).map_err(failure)?,
        };
        let next_key = tables.objects.last().map_err(failure)?.map_or(0, |last| last.0.value() + 1);
        let count = transaction.open_table(COUNT).map_err(failure)?;
        let [fast, verbatim] =
            [Compression::fast(), Compression::none()].map(|level| Compress::new(level, false));
        Ok(Self { tables, count, next_key, fast, verbatim })
    }

    pub(in crate::checkpoint) fn lookup(&self) -> &dyn Lookup {
        &self.tables
    }

    /// Stores an object, unless it is there already.
    pub(in crate::checkpoint) fn put(&mut self, object: &[u8]) -> io::Result<Digest> {
        if object.len() as u64 > MAX_OBJECT {
            let why = "it is too large for the checkpoint store";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        }
        let digest = digest_of(object);
        if self.tables.index.get(&digest).map_err(failure)?.is_none() {
            let mut stored = deflate(&mut self.fast, object)?;
            if stored.len() > object.len() + object.len() / 128 {
                stored = deflate(&mut self.verbatim, object)?;
            }
            self.tables.objects.insert(self.next_key, &*stored).map_err(failure)?;
            self.tables.index.insert(&digest, self.next_key).map_err(failure)?;
            self.next_key += 1;
        }
        Ok(digest)
    }

    /// A number that no checkpoint has had.
    pub(in crate::checkpoint) fn take_number(&mut self) -> io::Result<u64> {
        let number = self.count.get(()).map_err(failure)?.map_or(0, |count| count.value()) + 1;
        self.count.insert((), number).map_err(failure)?;
        Ok(number)
    }

    pub(in crate::checkpoint) fn add(
        &mut self,
        number: u64,
        record: &CheckpointRecord,
    ) -> io::Result<()> {
        self.tables.checkpoints.insert(number, &*format::encode(record)?).map_err(failure)?;
        Ok(())
    }

    pub(in crate::checkpoint) fn remove(&mut self, number: u64) -> io::Result<()> {
        self.tables.checkpoints.remove(number).map_err(failure)?;
        Ok(())
    }

    /// Deletes every object that is not in `live`, and returns the number of bytes freed.
    pub(in crate::checkpoint) fn retain(&mut self, live: &HashSet<Digest>) -> io::Result<u64> {
        let dead = self.tables.index.extract_if(.., |digest, _| !live.contains(digest));
        let keys = dead.map_err(failure)?.map(|row| Ok(row.map_err(failure)?.1.value()));
        let mut keys = keys.collect::<io::Result<Vec<_>>>()?;
        keys.sort_unstable();
        keys.into_iter().try_fold(0, |freed, key| {
            let stored = self.tables.objects.remove(key).map_err(failure)?;
            Ok(freed + stored.map_or(0, |stored| stored.value().len() as u64))
        })
    }
}

/// The compressor is reused, since creating one takes longer than compressing a typical source
/// file.
fn deflate(compressor: &mut Compress, object: &[u8]) -> io::Result<Vec<u8>> {
    let mut stored = Vec::new();
    compressor.reset();
    loop {
        stored.reserve(object.len() / 2 + 64);
        let rest = &object[compressor.total_in() as usize..];
        if compressor.compress_vec(rest, &mut stored, FlushCompress::Finish)? == Status::StreamEnd {
            return Ok(stored);
        }
    }
}
