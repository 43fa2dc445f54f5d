//! A damaged store gives an error before the tree is touched, or else the right result.

use beneath::ErrorKind;

use crate::*;

struct Case {
    database: Vec<u8>,
    changed: Sandbox,
    wanted: Tree,
}

impl Case {
    fn new() -> Self {
        let (ws, store) = (build(Sandbox::memory(), "a = first; d/b = second"), Sandbox::memory());
        ws.write("z", noise(1, 9000)).unwrap();
        Checkpoints::with_store(&ws, &store).unwrap().create(Some("start")).unwrap();
        let wanted = Tree::read(&ws).unwrap();
        ws.remove_dir_all("d").unwrap();
        ["a", "new", "z"].iter().for_each(|path| ws.write(path, "changed").unwrap());
        Self { database: store.read(DATABASE).unwrap(), changed: ws, wanted }
    }

    /// Restores from a copy of the store that `damage` has changed, and gives the error if any.
    #[track_caller]
    fn restore(&self, damage: impl FnOnce(&mut Vec<u8>)) -> Option<beneath::Error> {
        let (ws, store, mut bytes) =
            (self.changed.fork().unwrap(), Sandbox::memory(), self.database.clone());
        damage(&mut bytes);
        store.write(DATABASE, bytes).unwrap();
        let error = Checkpoints::with_store(&ws, &store).unwrap().restore("start", &[]).err();
        let expected =
            if error.is_some() { &Tree::read(&self.changed).unwrap() } else { &self.wanted };
        assert!(Tree::read(&ws).unwrap() == *expected, "{error:?}");
        error
    }
}

#[track_caller]
fn assert_damaged(error: &beneath::Error) {
    let is_named = error.to_string().contains("the checkpoint store is damaged");
    assert!(error.kind() == ErrorKind::InvalidData && is_named, "{error}");
}

#[test]
fn a_flipped_bit_in_any_page() {
    let case = Case::new();
    assert!(case.restore(|_| {}).is_none());
    // The start of a page has its structure, and the middle its data.
    let offsets =
        (64 + 4100..case.database.len()).step_by(4100).flat_map(|page| [page + 2, page + 2000]);
    let errors: Vec<_> = offsets.filter_map(|at| case.restore(|bytes| bytes[at] ^= 0x10)).collect();
    errors.iter().for_each(assert_damaged);
    assert!(errors.len() >= 10, "{errors:?}");
}

/// The header has no checksum of ours, so this holds the database to its own checks.
#[test]
fn a_flipped_bit_in_the_header() {
    let case = Case::new();
    let flags = (0..8).map(|bit| (64 + 9, bit));
    for (at, bit) in (0..64 + 320).map(|at| (at, at % 8)).chain(flags) {
        let error = case.restore(|bytes| bytes[at] ^= 1 << bit);
        // A flip can make the version another digit.
        error.filter(|error| error.kind() != ErrorKind::Unsupported).inspect(assert_damaged);
    }
}

#[test]
fn a_file_that_is_cut_short_or_overwritten() {
    let case = Case::new();
    let len = case.database.len();
    for cut in [0, 20, 64, 400, 5000, len / 4] {
        assert_damaged(&case.restore(|bytes| bytes.truncate(cut)).unwrap());
    }
    for start in [0, 64, 4164] {
        assert_damaged(&case.restore(|bytes| bytes[start..].fill(0)).unwrap());
        assert_damaged(
            &case.restore(|bytes| drop(bytes.splice(start.., noise(2, len - start)))).unwrap(),
        );
    }
}

#[test]
fn a_restore_does_not_replace_a_file_whose_only_copy_is_damaged() {
    let (ws, store, precious) = (Sandbox::memory(), Sandbox::memory(), noise(3, 20_000));
    let checkpoints = Checkpoints::with_store(&ws, &store).unwrap();
    checkpoints.create(Some("empty")).unwrap();
    ws.write("f", &precious).unwrap();
    checkpoints.create(Some("full")).unwrap();

    let mut bytes = store.read(DATABASE).unwrap();
    let at = bytes.windows(16).position(|window| window == &precious[10_000..10_016]).unwrap();
    bytes[at] ^= 1;
    store.write(DATABASE, bytes).unwrap();
    assert_damaged(&checkpoints.restore("empty", &[]).unwrap_err());
    assert!(ws.read("f").unwrap() == precious);
}
