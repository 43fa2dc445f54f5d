//! The keeper has no more authority than it needs, and does the slow clean-up itself.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use beneath::exec::{Child, Stdio, Tier};
use rustix::process::{Pid, Signal, kill_process};

use crate::host::in_thread;
use crate::support::*;

/// A command in the `landlock` tier that has filled its temporary directory and waits for its input.
struct Running {
    child: Child,
    keeper: Pid,
    temp: PathBuf,
}

impl Running {
    fn start(scene: &Scene) -> Self {
        let script = "cd; mkdir -p a/b/c/d; touch a/b/c/f; chmod 0 a/b/c a/b a .
                      echo $PPID; echo $HOME; read _; exit 0";
        let mut command = scene.shell(Tier::Landlock, script);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let keeper = Pid::from_raw(lines.next().unwrap().parse().unwrap()).unwrap();
        let temp = PathBuf::from(lines.next().unwrap());
        assert!(temp.exists());
        Self { child, keeper, temp }
    }

    fn keeper_status(&self, field: &str) -> u64 {
        status(&self.keeper.as_raw_pid().to_string(), field)
    }

    /// Ends the command, and polls it from a thread that cannot remove anything itself.
    fn assert_keeper_cleans_up(mut self) {
        self.child.stdin = None;
        in_thread("poller".into(), || {
            fail_call(libc::SYS_unlinkat, libc::EPERM);
            eventually("it ends", || self.child.try_wait().unwrap().is_some());
        });
        assert!(!self.temp.exists());
        assert!(self.child.try_wait().unwrap().unwrap().success());
        assert!(self.child.wait().unwrap().success());
    }
}

fn status(process: &str, field: &str) -> u64 {
    let status = get(format!("/proc/{process}/status"));
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t"));
    u64::from_str_radix(value.unwrap(), 16).unwrap()
}

#[test]
fn the_keeper_drops_its_capabilities_and_installs_a_filter() {
    if !has(Tier::Landlock) {
        return;
    }
    let scene = Scene::new();
    let running = Running::start(&scene);
    for set in ["CapEff", "CapPrm", "CapInh", "CapAmb"] {
        assert_eq!(running.keeper_status(set), 0, "{set}");
    }
    assert_eq!(running.keeper_status("NoNewPrivs"), 1);
    let hosts_filters = status("thread-self", "Seccomp_filters");
    assert_eq!(running.keeper_status("Seccomp_filters"), hosts_filters + 1);
    assert!(!is_root() || status("thread-self", "CapEff") != 0, "the host keeps its own");
}

#[test]
fn the_keeper_keeps_dac_override_where_clean_up_needs_it() {
    const CAP_DAC_OVERRIDE: u64 = 1 << 1;
    if !is_root() {
        return say_not_run("only root can use another user's directory");
    }
    let others = Scene::new();
    chown(&others.root, Some(65534), Some(65534)).unwrap();
    fs::set_permissions(&others.root, fs::Permissions::from_mode(0o755)).unwrap();
    let test = || {
        if has(Tier::Landlock) {
            let scene = Scene::new();
            let running = Running::start(&scene);
            assert_eq!(running.keeper_status("CapPrm"), CAP_DAC_OVERRIDE);
            running.assert_keeper_cleans_up();
        }
    };
    alone(|host| _ = host.env("TMPDIR", &others.root), test);
}

#[test]
fn nothing_runs_if_the_keeper_cannot_confine_itself() {
    if !has(Tier::Landlock) {
        return;
    }
    let scene = Scene::new();
    let mut touch = scene.shell(Tier::Landlock, "touch ran");
    in_thread("host".into(), || {
        // Only the keeper makes this call.
        fail_call(libc::SYS_capget, libc::EPERM);
        assert!(touch.is_refused(beneath::ErrorKind::NotEnforceable).contains("capabilities"));
    });
    assert!(names(&scene.root).is_empty());
    touch.succeeds();
}

#[test]
fn the_keeper_cleans_up_so_that_try_wait_need_not() {
    if has(Tier::Landlock) {
        Running::start(&Scene::new()).assert_keeper_cleans_up();
    }
}

#[test]
fn try_wait_leaves_a_killed_keepers_clean_up_to_the_drop() {
    if !has(Tier::Landlock) {
        return;
    }
    let scene = Scene::new();
    let Running { mut child, keeper, temp } = Running::start(&scene);
    kill_process(keeper, Signal::KILL).unwrap();
    eventually("its death is seen", || child.try_wait().is_err());
    assert!(temp.exists());
    drop(child);
    assert!(!temp.exists());
}

#[test]
fn the_keeper_removes_a_mount_point_after_the_hosts_death() {
    if role().is_some() {
        let open = |path| beneath::Sandbox::new(path).unwrap();
        let sandbox = open("root").mount("extra", open("outside")).unwrap();
        // The script makes no more brokered calls, which would fail and end it as the host dies.
        let status =
            shell(&sandbox, Tier::Namespaces, "true > extra/up; while :; do :; done").status();
        panic!("not killed: {status:?}");
    }
    if !has(Tier::Namespaces) {
        return;
    }
    let scene = Scene::new();
    let mut host = rerun("host");
    let mut host =
        host.current_dir(&scene.top).stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("the command runs", || scene.outside.join("up").exists());
    assert_eq!(names(&scene.root), ["extra"]);
    host.kill().unwrap();
    host.wait().unwrap();
    eventually("the mount point is gone", || names(&scene.root).is_empty());
}
