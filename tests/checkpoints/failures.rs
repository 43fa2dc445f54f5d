//! A failed call, a full disk or a power cut at any point loses no finished checkpoint.

use std::io;

use beneath::ErrorKind;
use beneath::testing::crash::Explorer;
use beneath::testing::faults::{Fault, sweep};

use crate::*;

/// A store with the checkpoints "doomed" and "old", and a tree that has changed since.
struct Case {
    ws: Sandbox,
    store: Sandbox,
    old: Tree,
    new: Tree,
}

impl Case {
    fn new() -> Self {
        let (ws, store) = (build(Sandbox::memory(), "d/same = same"), Sandbox::memory());
        let checkpoints = Checkpoints::with_store(&ws, &store).unwrap();
        let [_, old] = [("doomed", 40_000), ("old", 3000)].map(|(name, len)| {
            ws.write("f", noise(len as u64, len)).unwrap();
            checkpoints.create(Some(name)).unwrap();
            Tree::read(&ws).unwrap()
        });
        ws.write("f", noise(0, 20_000)).unwrap();
        Self { new: Tree::read(&ws).unwrap(), ws, store, old }
    }

    fn open(&self, store: &Sandbox) -> beneath::Result<Checkpoints> {
        Checkpoints::with_store(&self.ws, store)
    }

    /// Asserts that "old" is whole, and "new" too if it is there, which it must be if `is_finished`.
    #[track_caller]
    fn check(&self, store: &Sandbox, is_finished: bool, context: &dyn std::fmt::Debug) {
        let holds = |name, wanted: &Tree| contents(store, name).map(|tree| tree == *wanted);
        assert!(
            matches!(holds("old", &self.old), Ok(true)),
            "{:?} {context:?}",
            contents(store, "old")
        );
        match holds("new", &self.new) {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_finished => {}
            held => assert!(matches!(held, Ok(true)), "{held:?} {context:?}"),
        }
    }
}

#[test]
fn any_one_call_fails() {
    let case = Case::new();
    let work = |store: &Sandbox| case.open(store)?.create(Some("new"));
    let mut failures = 0;
    for run in sweep(Fault::error(io::ErrorKind::StorageFull), || case.store.fork(), work) {
        let run = run.unwrap();
        case.check(run.sandbox(), run.outcome().is_ok(), &run);
        if let Err(error) = run.outcome() {
            assert_eq!(error.kind(), ErrorKind::StorageFull, "{run:?}");
            failures += 1;
        }
    }
    assert!(failures > 20, "{failures}");
}

#[test]
fn the_power_fails_while_one_is_taken_and_another_removed() {
    explore_taking_and_removing(200);
}

#[test]
#[ignore = "it takes minutes"]
fn the_power_fails_in_many_more_ways() {
    explore_taking_and_removing(5000);
}

fn explore_taking_and_removing(budget: usize) {
    let case = Case::new();
    let states = Explorer::new().budget(budget).explore(&case.store, |store, progress| {
        let checkpoints = case.open(store)?;
        checkpoints.create(Some("new"))?;
        progress.mark();
        checkpoints.remove("doomed")?;
        progress.mark();
        Ok(())
    });
    let mut seen = [0; 3];
    for state in states.unwrap() {
        case.check(state.sandbox(), state.marks() > 0, &state);
        let is_listed = names(&case.open(state.sandbox()).unwrap()).contains(&"doomed".into());
        assert!(state.marks() == 1 || is_listed == (state.marks() == 0), "{state}");
        seen[state.marks()] += 1;
    }
    assert!(seen[0] > 10 && seen[1] > 10, "{seen:?}");
}

#[test]
fn the_power_fails_while_the_store_is_being_made() {
    let ws = build(Sandbox::memory(), "f = text");
    let states = Explorer::new().budget(60).explore(&Sandbox::memory(), |store, progress| {
        Checkpoints::with_store(&ws, store)?.create(Some("first"))?;
        progress.mark();
        Ok(())
    });
    let mut whole = 0;
    for state in states.unwrap() {
        match contents(state.sandbox(), "first") {
            Ok(tree) if tree == Tree::read(&ws).unwrap() => whole += 1,
            Err(error) if error.kind() == ErrorKind::NotFound && state.marks() == 0 => {}
            other => panic!("{other:?}\n{state}"),
        }
    }
    assert!(whole > 0);
}

#[test]
fn a_real_disk_fills_up_and_gets_its_space_back() {
    host::in_subprocess(&["unshare", "--user", "--map-root-user", "--mount"], || {
        let (ws, disk) = (build(Sandbox::temp().unwrap(), "f = old"), tempfile::tempdir().unwrap());
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("tmpfs", disk.path(), "tmpfs", flags, c"size=2m").unwrap();
        let checkpoints = Checkpoints::open(&ws, disk.path().join("store")).unwrap();
        checkpoints.create(Some("old")).unwrap();

        ws.write("f", noise(1, 3 << 20)).unwrap();
        for error in [checkpoints.create(None).err(), checkpoints.restore("old", &[]).err()] {
            assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::StorageFull));
        }
        assert_eq!(ws.metadata("f").unwrap().len(), 3 << 20);
        let filler = disk.path().join("filler");
        std::fs::write(&filler, vec![1; 1 << 20]).expect("the failed checkpoint has left no data");

        // Reading takes no room.
        std::fs::write(&filler, vec![1; 3 << 20]).unwrap_err();
        assert_eq!(changes(&checkpoints, "old"), ["Modified f"]);
        std::fs::remove_file(filler).unwrap();
        ws.write("f", "new").unwrap();
        checkpoints.restore("old", &[]).unwrap();
        assert_eq!(ws.read("f").unwrap(), b"old");
        rustix::mount::unmount(disk.path(), rustix::mount::UnmountFlags::DETACH).unwrap();
    });
}
