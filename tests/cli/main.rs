//! The `beneath` binary, run as a user would run it.

#![cfg(all(target_os = "linux", feature = "cli"))]

mod cache;
mod check;
mod doctor;
mod extract;
mod hints;
#[path = "../support/host.rs"]
mod host;
mod profile;
mod run;
mod signals;
mod terminal;
mod usage;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use beneath::exec::{Support, Tier};

const BENEATH: &str = env!("CARGO_BIN_EXE_beneath");

/// A scratch directory with `root/file`, `outside/secret` and an empty `home`. Programs start in it.
struct Scene {
    _scratch: tempfile::TempDir,
    top: PathBuf,
}

impl Scene {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let scene = Self { top: scratch.path().canonicalize().unwrap(), _scratch: scratch };
        scene.put("root/file", "inside\n");
        scene.put("outside/secret", "hidden\n");
        fs::create_dir(scene.top.join("home")).unwrap();
        scene
    }

    fn put(&self, path: &str, text: &str) {
        let path = self.top.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// By another process: one that a parallel test starts could hold it open for writing.
    fn put_program(&self, path: &str, text: &str) {
        self.put("draft", text);
        self.command("install").args(["-D", "draft", path]).finish().expect(0, "");
    }

    fn text(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.top.join(path)).ok()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.top).env_clear();
        command.env("HOME", self.top.join("home")).env("PATH", "/usr/bin:/bin");
        command
    }

    /// `beneath` with these words, which are split at spaces.
    fn beneath(&self, words: &str) -> Command {
        let mut command = self.command(BENEATH);
        command.args(words.split_whitespace());
        command
    }

    /// `beneath run` in the root, on a shell script.
    fn shell(&self, flags: &str, script: &str) -> Command {
        let mut command = self.beneath(&format!("run --root root {flags} -- sh -c"));
        command.arg(script);
        command
    }
}

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

trait Finish {
    fn finish(&mut self) -> Outcome;
}

impl Finish for Command {
    fn finish(&mut self) -> Outcome {
        let output = self.output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Outcome { code: output.status.code(), out, err }
    }
}

impl Outcome {
    #[track_caller]
    fn expect(self, code: i32, out: &str) -> Self {
        assert_eq!((self.code, &*self.out), (Some(code), out), "{}", self.err);
        self
    }

    #[track_caller]
    fn complains(self, code: i32, words: &str) -> Self {
        assert!(self.code == Some(code) && self.err.contains(words), "{self:?}");
        self
    }
}

fn has_tier(tier: Tier) -> bool {
    let works = Support::probe().tiers().any(|(name, works)| name == tier && works.is_ok());
    if !works {
        host::cannot_run(&format!("this host lacks the {tier} tier"));
    }
    works
}

/// The flag for each tier that this host has.
fn tiers() -> impl Iterator<Item = String> {
    let tiers = [Tier::Namespaces, Tier::Landlock].into_iter();
    tiers.filter(|tier| has_tier(*tier)).map(|tier| format!("--tier {tier}"))
}

/// Runs `test` where a system call does not exist, for it and for the programs that it starts.
fn without_call(number: libc::c_long, test: impl FnOnce() + Send) {
    host::in_thread(format!("without system call {number}"), || {
        host::fail_call(number, libc::ENOSYS);
        test();
    });
}
