//! Signals that are sent to `beneath run`.

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{BENEATH, Scene, tiers};

/// A command that has printed `ready`. Its script must end by itself, so that no read hangs.
struct Running(Child, Lines<BufReader<ChildStdout>>);

impl Running {
    fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::null()).stderr(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut running = Self(child, lines);
        assert_eq!(running.line().unwrap(), "ready");
        running
    }

    fn send(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn line(&mut self) -> Option<String> {
        self.1.next().map(Result::unwrap)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// `beneath run` with no signal ignored but those in `flags`, however the tests were started.
fn with_signals(scene: &Scene, env_flags: &str, flags: &str, script: &str) -> Running {
    let words = format!("--default-signal {env_flags}");
    let run = format!("run --root root --timeout 20 {flags} sh -c");
    let mut env = scene.command("env");
    env.args(words.split_whitespace()).arg(BENEATH).args(run.split_whitespace());
    Running::start(env.arg(script))
}

const REPORTER: &str = r#"for name in HUP INT QUIT USR1 USR2 WINCH; do trap "echo $name" $name; done
    trap 'exit 7' TERM; echo ready; while :; do sleep 0.02; done"#;

#[test]
fn each_reaches_the_command_which_decides_what_follows() {
    let scene = Scene::new();
    for tier in tiers() {
        let mut running = with_signals(&scene, "", &tier, &format!("ulimit -c 0; {REPORTER}"));
        for (signal, name) in [
            (Signal::HUP, "HUP"),
            (Signal::INT, "INT"),
            (Signal::QUIT, "QUIT"),
            (Signal::USR1, "USR1"),
            (Signal::USR2, "USR2"),
            (Signal::WINCH, "WINCH"),
        ] {
            running.send(signal);
            assert_eq!(running.line().unwrap(), name);
        }
        running.send(Signal::TERM);
        assert_eq!(running.0.wait().unwrap().code(), Some(7));
    }
}

#[test]
fn one_that_is_ignored_as_under_nohup_stays_ignored() {
    let scene = Scene::new();
    let mut running = with_signals(&scene, "--ignore-signal=HUP", "", REPORTER);
    running.send(Signal::HUP);
    running.send(Signal::USR1);
    assert_eq!(running.line().unwrap(), "USR1");
}

#[test]
fn an_interrupt_that_ends_the_command_ends_beneath_alike() {
    let scene = Scene::new();
    let mut running = with_signals(&scene, "", "", "echo ready; exec sleep 600");
    running.send(Signal::INT);
    assert_eq!(running.0.wait().unwrap().signal(), Some(libc::SIGINT));
}

#[test]
fn killing_beneath_kills_the_whole_tree() {
    let scene = Scene::new();
    for tier in tiers() {
        let script = "setsid sh -c 'echo ready; sleep 10 && echo survived' & wait";
        let mut running = with_signals(&scene, "", &tier, script);
        running.send(Signal::KILL);
        assert_eq!(running.line(), None);
    }
}
