//! Sweeps and crashes hold `write_atomic` to its word, and catch what does not keep it.

use std::io::{self, Write};

use beneath::testing::faults::{Call, Fault, Faults, Loss, Run, sweep};
use beneath::{Result, Sandbox};

use crate::support::*;

const OLD: &str = "old secret";
const NEW: &str = "the new secret";

type Save = fn(&Sandbox) -> io::Result<()>;

const ATOMIC: Save = |ws| Ok(ws.write_atomic("d/key", NEW)?);
const PLAIN: Save = |ws| Ok(ws.write("d/key", NEW)?);

#[derive(Clone, Copy, Debug)]
struct Case {
    backend: fn() -> Result<Sandbox>,
    old: Option<&'static str>,
    has_unnamed_files: bool,
}

const MEMORY: Case =
    Case { backend: || Ok(Sandbox::memory()), old: Some(OLD), has_unnamed_files: true };
const DISK: Case = Case { backend: Sandbox::temp, ..MEMORY };

impl Case {
    fn variants(self) -> impl Iterator<Item = Self> {
        [(Some(OLD), true), (Some(OLD), false), (None, true), (None, false)]
            .into_iter()
            .map(move |(old, has_unnamed_files)| Self { old, has_unnamed_files, ..self })
    }

    fn sweep(self, fault: Fault, save: Save) -> Vec<Run<io::Result<()>>> {
        let set_up = || {
            let ws = (self.backend)()?;
            ws.create_dir("d")?;
            if let Some(old) = self.old {
                ws.write("d/key", old)?;
                chmod(&ws, "d/key", 0o640);
            }
            let faults = Faults::new(&ws);
            faults.inject(Fault::short_write(5));
            if !self.has_unnamed_files {
                faults.inject(Fault::error(io::ErrorKind::Unsupported).on(Call::CreateUnnamed));
            }
            Ok(faults)
        };
        let runs: Vec<_> = sweep(fault, set_up, save).map(Result::unwrap).collect();
        assert!(runs.len() > 3 && runs.last().unwrap().outcome().is_ok(), "{runs:?}");
        runs
    }

    /// Whether `ws` has the new contents, or the old ones after a save that did not succeed.
    fn is_sound(self, ws: &Sandbox, run: &Run<io::Result<()>>) -> bool {
        let found = ws.read_to_string("d/key").ok();
        found.as_deref() == Some(NEW) || (found.as_deref() == self.old && run.outcome().is_err())
    }

    fn outlasts(self, loss: Loss, save: Save) -> bool {
        let runs = self.sweep(Fault::halt(), save);
        runs.iter().all(|run| self.is_sound(&run.crash(loss).unwrap(), run))
    }
}

fn names(ws: &Sandbox) -> Vec<String> {
    let name = |entry: Result<beneath::DirEntry>| entry.unwrap().path().display().to_string();
    ws.read_dir("d").unwrap().map(name).collect()
}

#[test]
fn any_failure_leaves_the_old_or_the_new_and_no_litter() {
    for case in MEMORY.variants().chain(DISK.variants()) {
        for fault in [Fault::error(io::ErrorKind::Other), Fault::full_disk(0), Fault::interrupted()]
        {
            let runs = case.sweep(fault, ATOMIC);
            for run in &runs {
                assert!(case.is_sound(run.sandbox(), run), "{case:?} {run:?}");
                assert!(names(run.sandbox()).iter().all(|name| name == "d/key"), "{run:?}");
            }
            // Only a failure of the very last call, the directory's sync, may leave the new.
            for run in runs.iter().filter(|run| run.outcome().is_err()) {
                let is_last = run.struck() == Some((runs.len() as u64 - 2, Call::Sync));
                let found = run.sandbox().read_to_string("d/key").ok();
                assert_eq!(found.as_deref(), if is_last { Some(NEW) } else { case.old }, "{run:?}");
            }
        }
    }
}

#[test]
fn at_no_moment_is_the_file_torn_or_any_mode_wider() {
    for case in MEMORY.variants().chain(DISK.variants()).filter(|case| case.old.is_some()) {
        let runs = case.sweep(Fault::halt(), ATOMIC);
        for run in &runs {
            let ws = run.sandbox();
            assert!(case.is_sound(ws, run), "{case:?} {run:?}");
            assert_eq!(mode(ws, "d/key"), 0o640, "{run:?}");
            assert!(names(ws).iter().all(|name| mode(ws, name) & !0o640 == 0), "{run:?}");
        }
        let littered = runs.iter().filter(|run| names(run.sandbox()).len() > 1);
        let littered: Vec<_> = littered.map(|run| run.struck().unwrap().1).collect();
        if !case.has_unnamed_files {
            assert!(littered.contains(&Call::Write), "the fallback did not run");
        } else if runs.iter().any(|run| matches!(run.struck(), Some((_, Call::Link)))) {
            assert_eq!(littered, [Call::Rename]);
        }
    }
}

#[test]
fn a_crash_at_any_moment_leaves_the_old_or_the_new() {
    for case in MEMORY.variants() {
        for loss in [Loss::Unsynced, Loss::UnsyncedData] {
            assert!(case.outlasts(loss, ATOMIC), "{case:?} {loss:?}");
        }
    }
    for run in MEMORY.sweep(Fault::halt(), ATOMIC) {
        let restarted = run.crash(Loss::Unsynced).unwrap();
        assert_eq!((names(&restarted).len(), mode(&restarted, "d/key")), (1, 0o640), "{run:?}");
    }
}

#[test]
fn a_plain_write_is_caught() {
    for case in [MEMORY, DISK] {
        let runs = case.sweep(Fault::error(io::ErrorKind::Other), PLAIN);
        assert!(runs.iter().any(|run| !case.is_sound(run.sandbox(), run)));
    }
    assert!(!MEMORY.outlasts(Loss::Unsynced, PLAIN));
    assert!(!MEMORY.outlasts(Loss::UnsyncedData, PLAIN));
}

#[test]
fn a_rename_that_lacks_either_sync_is_caught() {
    fn save<const FILE: bool, const DIR: bool>(ws: &Sandbox) -> io::Result<()> {
        let mut file = ws.create("d/new")?;
        file.write_all(NEW.as_bytes())?;
        if FILE {
            file.sync_data()?;
        }
        ws.rename("d/new", "d/key")?;
        if DIR { ws.open("d")?.sync_all() } else { Ok(()) }
    }
    let survives =
        |save| [Loss::Unsynced, Loss::UnsyncedData].map(|loss| MEMORY.outlasts(loss, save));
    assert_eq!(survives(save::<true, true>), [true, true]);
    assert_eq!(survives(save::<true, false>), [false, true]);
    assert_eq!(survives(save::<false, true>), [false, false]);
}
