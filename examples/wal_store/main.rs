//! Crash exploration finds each of nine bugs that are planted in a small store, and passes the store
//! without them.
//!
//! `cargo run --example wal_store --features testing`

mod store;

use std::io;

use beneath::Sandbox;
use beneath::testing::crash::{self, State};
use beneath::testing::faults::{Fault, Faults};
use store::{Bug, Data, Store};

const BUGS: [Bug; 9] = [
    Bug::LogNotSynced,
    Bug::LogNameNotSynced,
    Bug::WriteTakenAsAtomic,
    Bug::FailedSyncRetried,
    Bug::CommitBeforeData,
    Bug::OverwriteInPlace,
    Bug::RenameBeforeSync,
    Bug::UnlinkBeforeDirSync,
    Bug::TornTailKept,
];

type Put = (&'static str, String);

/// Recovery must give every put that had returned, and may give the one that had not.
fn recover(state: &State, bug: Option<Bug>, before: &Data, puts: &[Put]) -> Result<Data, String> {
    let after = |count| {
        let made = puts.iter().take(count).map(|(key, value)| (key.to_string(), value.clone()));
        before.clone().into_iter().chain(made).collect::<Data>()
    };
    // On a fork, so that the state can still be crashed again as it is.
    match state.sandbox().fork().map_err(io::Error::from).and_then(|ws| Store::open(&ws, bug)) {
        Ok(Store { data, .. })
            if data == after(state.marks()) || data == after(state.marks() + 1) =>
        {
            Ok(data)
        }
        Ok(store) => Err(format!("wrong data, under the keys {:?}\n{state}", store.data.keys())),
        Err(error) => Err(format!("{error}\n{state}")),
    }
}

/// The number of states that were checked, or what went wrong in the first bad one.
fn check(bug: Option<Bug>) -> io::Result<Result<usize, String>> {
    let puts = [("a", "1".into()), ("b", "2".repeat(1200)), ("a", "3".into()), ("c", "4".into())];
    let states = crash::explore(&Sandbox::memory(), |ws, progress| {
        let faults = Faults::new(ws);
        faults.inject(Fault::failed_sync().named("log-1").nth(0));
        let mut store = Store::open(faults.sandbox(), bug)?;
        for (index, (key, value)) in puts.iter().enumerate() {
            store.put(key, value)?;
            progress.mark();
            if index == 1 {
                store.checkpoint()?;
            }
        }
        Ok(())
    })?;
    assert!(states.is_exhaustive());

    let recovered = states.map(|state| Ok((recover(&state, bug, &Data::new(), &puts)?, state)));
    let recovered = match recovered.collect::<Result<Vec<_>, String>>() {
        Ok(all) => all,
        Err(why) => return Ok(Err(why)),
    };
    let mut count = recovered.len();
    for (data, state) in recovered {
        // The power fails again, during the recovery or the first put after it.
        for again in crash::explore(state.sandbox(), |ws, progress| {
            Store::open(ws, bug)?.put("z", "5")?;
            progress.mark();
            Ok(())
        })? {
            if let Err(why) = recover(&again, bug, &data, &[("z", "5".into())]) {
                return Ok(Err(format!("{why}\nin the recovery from a {state}")));
            }
            count += 1;
        }
    }
    Ok(Ok(count))
}

fn main() -> io::Result<()> {
    for bug in BUGS {
        let why = check(Some(bug))?.expect_err(&format!("{bug:?} was missed"));
        println!("{bug:?}: {why}\n");
    }
    let count = check(None)?.map_err(io::Error::other)?;
    println!("With no bug, the store recovers from all {count} states.");
    Ok(())
}

#[test]
fn each_bug_is_found_and_the_fixed_store_passes() {
    main().unwrap();
}
