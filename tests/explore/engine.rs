//! redb, a storage engine from elsewhere, under the crash explorer.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use beneath::testing::crash::{Explorer, Model, State, States};
use beneath::{File, OpenOptions, Sandbox};
use redb::{
    BackendError, Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
};

const TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("table");
const COMMITS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Syncs {
    Made,
    Dropped,
}

#[derive(Debug)]
struct Backend(Mutex<File>, Syncs);

impl Backend {
    fn at<T>(
        &self,
        offset: u64,
        io: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> Result<T, BackendError> {
        let mut file = self.0.lock().unwrap();
        file.seek(SeekFrom::Start(offset))?;
        Ok(io(&mut file)?)
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        self.at(0, |file| Ok(file.metadata()?.len()))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.at(offset, |file| file.read_exact(out))
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.at(0, |file| file.set_len(len))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.at(0, |file| if self.1 == Syncs::Made { file.sync_data() } else { Ok(()) })
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.at(offset, |file| file.write_all(data))
    }
}

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;
type Rows = BTreeMap<u64, Vec<u8>>;

fn open(ws: &Sandbox, syncs: Syncs) -> Fallible<Database> {
    let file = ws.open_with("db", OpenOptions::new().read(true).write(true).create(true))?;
    Ok(Database::builder().create_with_backend(Backend(Mutex::new(file), syncs))?)
}

/// The table after `commits` commits. Each overwrites, adds and removes rows, some of several pages.
fn rows(commits: usize) -> Rows {
    let keys = commits as u64..3 + 2 * commits as u64;
    keys.map(|key| (key, vec![commits as u8 + 1; if key % 4 == 3 { 9000 } else { 300 }])).collect()
}

fn commit(db: &Database, number: usize) -> Fallible<()> {
    let mut transaction = db.begin_write()?;
    transaction.set_two_phase_commit(number.is_multiple_of(2));
    let mut table = transaction.open_table(TABLE)?;
    table.retain(|key, _| key >= number as u64)?;
    for (key, value) in rows(number) {
        table.insert(key, &*value)?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

fn explore(model: Model, syncs: Syncs) -> States {
    let fixture = Sandbox::memory();
    commit(&open(&fixture, Syncs::Made).unwrap(), 0).unwrap();
    let budget = std::env::var("BENEATH_REDB_STATES").map_or(150, |text| text.parse().unwrap());
    let states = Explorer::new().model(model).budget(budget).explore(&fixture, |ws, progress| {
        let db = open(ws, syncs).map_err(io::Error::other)?;
        (1..=COMMITS)
            .try_for_each(|n| commit(&db, n).map(|()| progress.mark()))
            .map_err(io::Error::other)
    });
    states.unwrap()
}

/// Recovery must give the last commit that returned, or the one after it, in a sound database.
fn recover(state: &State, committed: usize) -> Fallible<()> {
    let mut db = open(&state.sandbox().fork()?, Syncs::Made)?;
    db.check_integrity()?;
    let mut found = Rows::new();
    for row in db.begin_read()?.open_table(TABLE)?.iter()? {
        let (key, value) = row?;
        found.insert(key.value(), value.value().to_vec());
    }
    if found == rows(committed) || found == rows(committed + 1) {
        Ok(())
    } else {
        Err("wrong rows".into())
    }
}

#[test]
fn redb_survives_a_power_cut() {
    for model in [Model::Portable, Model::Ext4] {
        for state in explore(model, Syncs::Made) {
            recover(&state, state.marks()).unwrap_or_else(|error| panic!("{error}\n{state}"));
        }
    }
}

#[test]
fn redb_survives_another_during_its_recovery() {
    for state in explore(Model::Portable, Syncs::Made).step_by(15) {
        let reopen =
            |ws: &Sandbox, _: &_| open(ws, Syncs::Made).map(drop).map_err(io::Error::other);
        for again in Explorer::new().budget(10).explore(state.sandbox(), reopen).unwrap() {
            recover(&again, state.marks())
                .unwrap_or_else(|error| panic!("{error}\n{again}\n{state}"));
        }
    }
}

#[test]
fn redb_does_not_survive_without_its_syncs() {
    for model in [Model::Portable, Model::Ext4] {
        let fails = |state: State| {
            !matches!(catch_unwind(AssertUnwindSafe(|| recover(&state, state.marks()))), Ok(Ok(())))
        };
        assert!(explore(model, Syncs::Dropped).any(fails));
    }
}
