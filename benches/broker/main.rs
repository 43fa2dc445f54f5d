//! What the broker costs a command, against the unconfined command and against a bare broker.
//! Needs cc, make, git and cargo.
//!
//! Groups: `launch`, `default`, `floor`, `deny`, `landlock`, `branch`.

#[cfg(target_os = "linux")]
mod bare;
#[path = "../support/mod.rs"]
mod support;

use std::process;
use std::time::Duration;

use beneath::branch::Branch;
use beneath::exec::{Command, Stdio, Tier, Toolchain};
use beneath::{Policy, Sandbox};

use crate::support::{compare, time, wanted};

/// A shell script that is timed, and one that prepares for it and is not.
struct Work {
    name: &'static str,
    reset: &'static str,
    script: &'static str,
    rounds: usize,
}

const LAUNCH: Work = Work { name: "launch, 100,000 entries", reset: "", script: "", rounds: 101 };
const C_BUILD: Work =
    Work { name: "C build", reset: "rm -f c/*.o", script: "make -s -j2 -C c", rounds: 9 };
const CARGO_BUILD: Work = Work {
    name: "cargo build",
    reset: "rm -rf rust/target",
    script: "cd rust && cargo build --quiet --offline",
    rounds: 7,
};
const GIT_STATUS: Work =
    Work { name: "`git status`", reset: "", script: "git -C repo status", rounds: 21 };
const TAR: Work = Work {
    name: "`tar x`",
    reset: "rm -rf out; mkdir out; sync -f .",
    script: "tar --no-same-owner --no-same-permissions -xf src.tar -C out",
    rounds: 9,
};
/// As it does by default for root: two more calls for each file.
const TAR_WITH_MODES: Work = Work {
    name: "`tar x` with owners and modes",
    script: "tar --same-owner -pxf src.tar -C out",
    ..TAR
};
const GREP: Work =
    Work { name: "`grep -r`", reset: "", script: "! grep -r needle repo/src", rounds: 21 };

fn shell(ws: &Sandbox, tier: Tier, script: &str) -> Command {
    let mut command = ws.shell(script);
    if script.contains("cargo") {
        command.toolchain(Toolchain::Rust);
    }
    command.tier(tier).stdout(Stdio::null());
    command
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

/// 5,000 source files in a repository and in an archive, 40 C files, and 8 crates.
fn projects() -> Sandbox {
    let ws = Sandbox::temp().unwrap();
    let put = |path: String, text: &str| {
        ws.create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        ws.write(path, text).unwrap();
    };
    let lines = |line: &dyn Fn(usize) -> String, count| (0..count).map(line).collect::<String>();
    let text = lines(&|n| format!("let value_{n} = compute({n});\n"), 150);
    (0..5000).for_each(|n| put(format!("repo/src/{}/{}/{n}.txt", n % 20, n % 500), &text));

    let c = ["stdio", "stdlib", "string", "unistd"]
        .map(|name| format!("#include <{name}.h>\n"))
        .concat()
        + &lines(
            &|n| format!("int f{n}(char *s) {{ return printf(\"%zu\", strlen(s) + {n}); }}\n"),
            30,
        );
    (0..40).for_each(|n| put(format!("c/{n}.c"), &c));
    put("c/Makefile".into(), "CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n");

    let item =
        |n| format!("#[derive(Clone, Debug, Hash, PartialEq)] pub struct S{n}(pub Vec<String>);\n");
    for n in 0..8 {
        let manifest = format!("[package]\nname = 'c{n}'\nedition = '2021'\n");
        put(format!("rust/c{n}/Cargo.toml"), &manifest);
        put(
            format!("rust/c{n}/src/main.rs"),
            &format!("#![allow(dead_code)]\n{}fn main() {{}}", lines(&item, 100)),
        );
    }
    put("rust/Cargo.toml".into(), "[workspace]\nmembers = ['c*']\nresolver = '2'\n");

    let commit = "cd repo && tar -cf ../src.tar src && find . -exec touch -d yesterday {} + && git init -q \
                  && git add . && git -c user.name=A -c user.email=a@b commit -qm one";
    run(&mut ws.shell(commit));
    ws
}

fn unconfined(ws: &Sandbox, script: &str) -> process::Command {
    let mut command = process::Command::new("/bin/sh");
    command.args(["-c", script]).current_dir(ws.root()).stdout(process::Stdio::null());
    // `cargo bench` sets this, and the loader would search each of its directories for every library.
    command.env_remove("LD_LIBRARY_PATH");
    if !script.contains("cargo") {
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
    }
    command
}

#[derive(Clone, Copy)]
enum Peer {
    Unconfined,
    #[cfg(target_os = "linux")]
    BareBroker,
    NoRule,
}

/// Times `work` in `ws` under `policy`, beside `peer`.
fn measure(work: &Work, ws: &Sandbox, (label, tier, policy): &Way, peer: Peer, goal: Option<f64>) {
    let native = |script| assert!(unconfined(ws, script).status().unwrap().success(), "{script}");
    let timed = |run: &mut dyn FnMut()| {
        native(work.reset);
        // The kernel frees a network namespace later, in the next contender's time.
        std::thread::sleep(Duration::from_millis(30));
        time(1, run)
    };
    let mut ours = shell(&ws.restrict(policy.clone()).unwrap(), *tier, work.script);
    let (name, theirs): (_, &mut dyn FnMut()) = match peer {
        Peer::Unconfined => ("unconfined", &mut || native(work.script)),
        #[cfg(target_os = "linux")]
        Peer::BareBroker => ("a bare broker", &mut || bare::run(&mut unconfined(ws, work.script))),
        Peer::NoRule => ("no rule", &mut || run(&mut shell(ws, *tier, work.script))),
    };
    let (ours, theirs) = (&mut || timed(&mut || run(&mut ours)), &mut || timed(theirs));
    compare(&format!("{} {label}", work.name), name, goal, work.rounds, ours, theirs);
}

fn in_a_branch(ws: &Sandbox) {
    let branch = Branch::open(ws, "bench").unwrap();
    let timed = |ws: &Sandbox, work: &Work, run_it: &mut dyn FnMut()| {
        run(&mut ws.shell(work.reset));
        std::thread::sleep(Duration::from_millis(30));
        time(1, run_it)
    };
    let confined = |ws: &Sandbox, work: &Work| {
        timed(ws, work, &mut || run(&mut shell(ws, Tier::Namespaces, work.script)))
    };
    // The peer works in a second copy, since the base may not change under overlayfs.
    let other = projects();
    for work in [&C_BUILD, &CARGO_BUILD] {
        let peer = &mut || {
            timed(&other, work, &mut || {
                assert!(unconfined(&other, work.script).status().unwrap().success())
            })
        };
        let ours = &mut || confined(branch.sandbox(), work);
        compare(
            &format!("{} in a branch", work.name),
            "unconfined",
            Some(1.15),
            work.rounds,
            ours,
            peer,
        );
    }
    let (ours, peer) = (&mut || confined(branch.sandbox(), &TAR), &mut || confined(&other, &TAR));
    compare("`tar x` in a branch", "outside a branch", Some(1.0), TAR.rounds, ours, peer);
    drop(branch);
    Branch::remove(ws, "bench").unwrap();

    let (overlay, path) = (ws.overlay().unwrap(), "repo/src/0/0/0.txt");
    let (ours, peer) = (&mut || time(500, || overlay.read(path).unwrap()), &mut || {
        time(500, || ws.read(path).unwrap())
    });
    compare("`read` in an overlay, 4 KiB", "its base", Some(1.25), 41, ours, peer);
}

/// A label, and how the command is confined.
type Way = (&'static str, Tier, Policy);

fn main() {
    if cfg!(not(target_os = "linux")) {
        return println!("the broker's benchmarks need Linux");
    }
    let default = ("with the defaults", Tier::Namespaces, Policy::new());
    let deny = ("under `deny`", Tier::Namespaces, Policy::new().deny(".env"));
    let landlock = ("in the landlock tier", Tier::Landlock, Policy::new());
    if wanted("launch") {
        let ws = Sandbox::temp().unwrap();
        (0..1000).for_each(|n| ws.create_dir(n.to_string()).unwrap());
        (0..99_000).for_each(|n| ws.write(format!("{}/{n}", n % 1000), "").unwrap());
        measure(&LAUNCH, &ws, &deny, Peer::NoRule, Some(1.5));
    }
    let ws = projects();
    if wanted("default") {
        let builds = [(&C_BUILD, Some(1.1)), (&CARGO_BUILD, Some(1.1))];
        let files =
            [(&TAR, Some(2.5)), (&TAR_WITH_MODES, None), (&GIT_STATUS, None), (&GREP, None)];
        for (work, goal) in builds.into_iter().chain(files) {
            measure(work, &ws, &default, Peer::Unconfined, goal);
        }
    }
    #[cfg(target_os = "linux")]
    if wanted("floor") {
        measure(&TAR, &ws, &default, Peer::BareBroker, None);
    }
    if wanted("deny") {
        #[cfg(target_os = "linux")]
        for (work, goal) in [(&C_BUILD, 1.05), (&GREP, 1.15)] {
            measure(work, &ws, &deny, Peer::BareBroker, Some(goal));
        }
        for work in [&C_BUILD, &CARGO_BUILD, &GIT_STATUS, &GREP] {
            measure(work, &ws, &deny, Peer::Unconfined, None);
        }
    }
    if wanted("branch") {
        in_a_branch(&ws);
    }
    for work in [&C_BUILD, &TAR, &GREP].into_iter().filter(|_| wanted("landlock")) {
        measure(work, &ws, &landlock, Peer::Unconfined, None);
    }
}
