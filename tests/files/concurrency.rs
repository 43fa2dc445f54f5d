//! Under a policy, no handle holds another up, and no race between two gets round a quota.

use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::mpsc;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use beneath::audit::{Record, Sink};
use beneath::{Access, ErrorKind, Policy, Sandbox};

use crate::churn::during;
use crate::{assert_fails, failure, on_each_backend, planted};

/// Fails instead of hanging if `work` deadlocks.
fn finishes(work: impl FnOnce() + Send + 'static) {
    let (done, waiting) = mpsc::channel();
    std::thread::spawn(move || {
        work();
        done.send(())
    });
    waiting.recv_timeout(Duration::from_secs(120)).expect("it panicked or is stuck");
}

/// Every kind of change, in `dir`.
fn work_in(ws: &Sandbox, dir: &str) {
    let ws = ws.subdir(dir).unwrap();
    ws.write("a", "1").and(ws.write_atomic("a", "2")).unwrap();
    ws.create_dir("d").and(ws.rename("a", "d/b")).and(ws.rename("d", "e")).unwrap();
    ws.hard_link("e/b", "c").and(ws.remove_file("c")).and(ws.remove_dir_all("e")).unwrap();
}

#[test]
fn a_tenant_that_is_stopped_inside_any_check_holds_no_other_up() {
    // The closure does the other tenant's work on another thread and waits for it, so whatever lock
    // the first holds at that point is held throughout.
    let shared = Arc::new(OnceLock::<Sandbox>::new());
    let (inner, asked) = (shared.clone(), Arc::new(Mutex::new(0)));
    let count = asked.clone();
    let rule = move |_, path: &std::path::Path| {
        if path.starts_with("slow") {
            let ws = inner.get().unwrap().clone();
            finishes(move || work_in(&ws, "other"));
            *count.lock().unwrap() += 1;
        }
        true
    };
    let policy = Policy::new().deny(".env").max_file_size(1 << 20).rule("waits", rule);
    let owner = Sandbox::memory();
    owner.create_dir("slow").and(owner.create_dir("other")).unwrap();
    work_in(shared.get_or_init(|| owner.restrict(policy).unwrap()), "slow");
    assert!(*asked.lock().unwrap() > 10);
}

#[test]
fn an_atomic_write_in_progress_holds_nobody_up() {
    let policy = Policy::new().deny(".env").max_file_size(1 << 20).max_entries_created(100);
    let ws = planted("t/a = old").restrict(policy).unwrap();
    let mut slow = ws.create_atomic("t/a").unwrap();
    slow.write_all(b"new").unwrap();
    let other = ws.clone();
    finishes(move || work_in(&other, "t"));
    slow.commit().unwrap();
    assert_eq!(ws.read("t/a").unwrap(), b"new");
}

#[test]
fn a_closure_and_a_sink_may_call_the_sandbox() {
    struct Reads(Sandbox);
    impl Sink for Reads {
        fn record(&self, _: &Record) -> std::io::Result<()> {
            Ok(self.0.write("log", "seen")?)
        }
    }
    on_each_backend("d/.locked; d/f; e/f", |owner| {
        let helper = owner.restrict(Policy::new().rule("all", |_, _| true)).unwrap();
        let sink = Reads(helper.clone());
        let rule = move |access, path: &std::path::Path| {
            helper.write("asked", "").unwrap();
            matches!(access, Access::Read | Access::Inspect)
                || !helper.try_exists(path.with_file_name(".locked")).unwrap()
        };
        let ws = owner.restrict(Policy::new().rule("locked", rule)).unwrap().audit(sink).unwrap();
        finishes(move || {
            assert_fails!(PolicyDenied: ws.write("d/f", ""), ws.rename("d", "moved"));
            ws.rename("e", "moved").unwrap();
            work_in(&ws, "moved");
        });
        assert_eq!(owner.read("log").unwrap(), b"seen");
    });
}

#[test]
fn replacing_a_file_that_has_been_moved_away_counts_as_a_new_entry() {
    let owner = planted("f = x");
    let ws = owner.restrict(Policy::new().max_entries_created(0)).unwrap();
    let replace = || {
        assert!(matches!(failure(ws.write_atomic("f", "y")), None | Some(ErrorKind::QuotaExceeded)))
    };
    during(replace, || {
        for _ in 0..100 {
            ws.rename("f", "g").unwrap();
            std::thread::sleep(Duration::from_millis(5));
            ws.rename_noreplace("g", "f").expect("there is a second file");
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn handles_can_be_used_in_catch_unwind() {
    fn is_safe<T: UnwindSafe + RefUnwindSafe>(_: &T) -> bool {
        true
    }
    // The closure's own state is not unwind safe, and need not be.
    let state: Box<dyn Fn() -> bool + Send + Sync> = Box::new(|| panic!("in a rule"));
    let policy = Policy::new().rule("panics", move |_, path| path != "bad" || state());
    let ws = planted("f").restrict(policy).unwrap();
    assert!(is_safe(&ws) && is_safe(&ws.open("f").unwrap()));
    assert!(std::panic::catch_unwind(|| ws.rename("f", "bad")).is_err());
    ws.rename("f", "good").unwrap();
}

#[test]
fn a_closure_cannot_slip_a_link_into_a_directory_that_has_been_checked() {
    on_each_backend("p/q/c/; c/", |owner| {
        let plain = owner.no_escaping_symlinks();
        let (inner, tried) = (plain.clone(), Arc::new(Mutex::new(Vec::new())));
        let outcomes = tried.clone();
        let rule = move |access, path: &std::path::Path| {
            if access == Access::Remove && path == "c" {
                outcomes.lock().unwrap().push(failure(inner.symlink("../../../x", "p/q/c/l")));
            }
            true
        };
        plain.restrict(Policy::new().rule("slips", rule)).unwrap().rename("p/q/c", "c").unwrap();
        assert_eq!(*tried.lock().unwrap(), [Some(ErrorKind::ResourceBusy)]);
    });
}
