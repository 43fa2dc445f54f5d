//! The race scheduler: what it covers, what it finds, and that it never hangs.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use beneath::ErrorKind::*;
use beneath::testing::race::{self, Explorer};
use beneath::testing::{Op, Tree};
use beneath::{OpenOptions, Policy, Sandbox};

use crate::planted;

fn memory() -> beneath::Result<Sandbox> {
    Ok(Sandbox::memory())
}

/// Makes `count` calls.
fn calls(count: usize) -> impl Fn(&Sandbox) + Send {
    move |ws| (0..count).for_each(|_| drop(ws.try_exists("f")))
}

#[test]
fn every_interleaving_runs_once_with_the_fewest_preemptions_first() {
    let mut runs = race::explore(memory, calls(4), calls(3));
    let ids: Vec<_> = runs.by_ref().map(|run| run.unwrap().schedule().id()).collect();
    // Seven steps, of which the attacker takes any three.
    assert_eq!((ids.len(), ids.iter().collect::<HashSet<_>>().len()), (35, 35));
    assert_eq!(ids[..5], ["v4a3", "a3v4", "v1a3v3", "v2a3v2", "v3a3v1"]);
    assert!(runs.is_exhaustive());
}

#[test]
fn limits_are_kept_and_a_spent_budget_is_told() {
    for (explorer, count, is_exhaustive) in [
        (Explorer::new().max_preemptions(1), 5, true),
        (Explorer::new().budget(34), 34, false),
        (Explorer::new().budget(35), 35, true),
    ] {
        let mut runs = explorer.explore(memory, calls(4), calls(3));
        assert_eq!((runs.by_ref().count(), runs.is_exhaustive()), (count, is_exhaustive));
    }
}

#[test]
fn check_then_use_is_found_on_both_backends_and_replays() {
    let careless = |ws: &Sandbox| {
        ws.symlink_metadata("f").unwrap().is_file().then(|| ws.read_to_string("f").unwrap())
    };
    let careful = |ws: &Sandbox| ws.no_symlinks().read_to_string("f").ok();
    let swap = |ws: &Sandbox| ws.rename("link", "f").unwrap();
    for backend in [memory, Sandbox::temp] {
        let tree: Tree = "f = fine; secret = key; link -> secret".parse().unwrap();
        let set_up = || backend().inspect(|ws| tree.build(ws).unwrap());
        let leaks = |run: &race::Run<Option<String>, ()>| run.victim().as_deref() == Some("key");
        assert!(!race::explore(set_up, careful, swap).map(Result::unwrap).any(|run| leaks(&run)));

        let leak = race::explore(set_up, careless, swap).map(Result::unwrap).find(leaks).unwrap();
        let text = leak.to_string();
        assert!(text.starts_with("  victim: Metadata \"f\"\nattacker: "), "{text}");
        assert!(text.contains("attacker: Rename \"link\" \"f\"\n  victim: Open \"f\""), "{text}");
        let mut runs = race::explore(set_up, careless, swap);
        let again = runs.replay(&leak.schedule().id()).unwrap();
        assert!(leaks(&again) && again.to_string() == text);
        for wrong in ["", "v1", "v99", "x1", "v", "a99999999999999999999", "é"] {
            assert_eq!(runs.replay(wrong).unwrap_err().kind(), InvalidInput, "{wrong}");
        }
    }
}

#[test]
fn a_step_schedules_code_that_uses_std() {
    let set_up = || Sandbox::temp().inspect(|ws| ws.write("f", "").unwrap());
    let victim = |ws: &Sandbox| {
        let exists = race::step("check", || ws.root().join("f").exists());
        exists && race::step("use", || std::fs::read(ws.root().join("f"))).is_err()
    };
    let runs = race::explore(set_up, victim, |ws| ws.remove_file("f")).map(Result::unwrap);
    let lost: Vec<_> = runs.filter(|run| *run.victim()).map(|run| run.schedule().id()).collect();
    assert_eq!(lost, ["v1a1v1"]);
}

#[test]
fn a_side_that_waits_for_one_of_the_crates_locks_lets_the_other_run() {
    let fixture =
        planted("log").restrict(Policy::new().max_file_size(4).max_bytes_written(6)).unwrap();
    let append =
        |ws: &Sandbox| ws.open_with("log", OpenOptions::new().append(true))?.write_all(b"abc");
    let mut runs = race::explore(|| fixture.fork(), append, append);
    let mut winners = HashSet::new();
    for run in runs.by_ref().map(Result::unwrap) {
        assert_eq!(run.sandbox().read("log").unwrap(), b"abc", "{run}");
        winners.insert((run.victim().is_ok(), run.attacker().is_ok()));
    }
    assert!(runs.is_exhaustive());
    assert_eq!(winners, [(true, false), (false, true)].into());
}

#[test]
fn a_file_lock_prevents_the_lost_update() {
    for takes_lock in [false, true] {
        let add_one = |ws: &Sandbox| {
            let mut file = ws.open_with("n", OpenOptions::new().read(true).write(true)).unwrap();
            let mut count = [0];
            let may_go_on = !takes_lock || file.try_lock().is_ok();
            if may_go_on {
                file.read_exact(&mut count).unwrap();
                race::step("store", || ws.write("n", [count[0] + 1])).unwrap();
            }
            u8::from(may_go_on)
        };
        let fixture = planted(r"n = \x00");
        let mut runs = race::explore(|| fixture.fork(), add_one, add_one).map(Result::unwrap);
        let is_sound =
            runs.all(|run| run.sandbox().read("n").unwrap() == [run.victim() + run.attacker()]);
        assert_eq!(is_sound, takes_lock);
    }
}

#[test]
fn a_side_may_wait_for_a_file_lock_and_a_deadlock_is_an_error() {
    let lock_both = |names: [&'static str; 2]| {
        move |ws: &Sandbox| {
            drop(names.map(|name| ws.open(name).inspect(|file| file.lock().unwrap())))
        }
    };
    let fixture = planted("a; b");
    let mut runs = race::explore(|| fixture.fork(), lock_both(["a", "b"]), lock_both(["a", "b"]));
    assert!(runs.by_ref().all(|run| run.is_ok()) && runs.is_exhaustive());

    let impatient = Explorer::new().timeout(Duration::from_millis(500));
    let runs = impatient.explore(|| fixture.fork(), lock_both(["a", "b"]), lock_both(["b", "a"]));
    assert_eq!(runs.last().unwrap().unwrap_err().kind(), ResourceBusy);
}

#[test]
fn max_usage_is_right_after_every_schedule() {
    let set_up = || planted("f = old").restrict(Policy::new().max_usage(1 << 20));
    for op in Op::all_on("f", "g") {
        let explorer = Explorer::new().max_preemptions(1);
        for run in explorer.explore(set_up, |ws| op.apply(ws), |ws| ws.remove_file("f")) {
            let run = run.unwrap();
            let counted = run.sandbox().usage();
            run.sandbox().recount_usage().unwrap();
            assert_eq!(counted, run.sandbox().usage(), "{op:?}\n{run}");
        }
    }
}

#[test]
fn a_panic_comes_with_its_schedule() {
    let victim = |ws: &Sandbox| assert!(!ws.try_exists("d").unwrap(), "it is there");
    let explore = || race::explore(memory, victim, |ws| ws.create_dir("d")).count();
    let message =
        catch_unwind(AssertUnwindSafe(explore)).unwrap_err().downcast::<String>().unwrap();
    assert!(
        message.starts_with("the victim panicked: it is there\nattacker: CreateDir"),
        "{message}"
    );
}

#[track_caller]
fn assert_ends_with<T>(runs: impl Iterator<Item = beneath::Result<T>>, why: &str) {
    let error = runs.last().unwrap().err().unwrap().to_string();
    assert!(error.contains(why), "{error}");
}

#[test]
fn a_run_that_cannot_be_scheduled_is_an_error_and_no_hang() {
    let poll = |ws: &Sandbox| while !ws.try_exists("d").unwrap() {};
    assert_ends_with(race::explore(memory, poll, calls(1)), "passed 10000 calls");

    let mutex = Mutex::new(());
    let locked = |ws: &Sandbox| drop(mutex.lock().map(|_guard| calls(1)(ws)));
    let impatient = Explorer::new().timeout(Duration::from_millis(50));
    assert_ends_with(impatient.explore(memory, locked, locked), "only through the sandbox");

    let mut count = 4;
    let fewer_each_time = |ws: &Sandbox| calls(std::mem::replace(&mut count, 1))(ws);
    assert_ends_with(race::explore(memory, fewer_each_time, calls(1)), "do not fit the schedule");

    assert_ends_with(
        race::explore(|| Sandbox::memory().subdir("absent"), calls(1), calls(1)),
        "absent",
    );
}
