//! What rules cost a command, against the same command with none. Needs cc, make, git and cargo.
//!
//! Groups: `launch`, `builds`, `files`, `default`.

mod support;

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

fn measure(work: &Work, ws: &Sandbox, label: [&str; 2], goal: Option<f64>, commands: [Command; 2]) {
    let [ours, peer] = &mut commands.map(|mut command| {
        move || {
            run(&mut ws.shell(work.reset));
            // The kernel frees a network namespace later, in the next contender's time.
            std::thread::sleep(std::time::Duration::from_millis(30));
            time(1, || run(&mut command))
        }
    });
    compare(&format!("{} {}", work.name, label[0]), label[1], goal, work.rounds, ours, peer);
}

fn under_rule(work: &Work, ws: &Sandbox, (name, policy): &(&str, Policy), goal: Option<f64>) {
    let ruled = ws.restrict(policy.clone()).unwrap();
    let commands = [&ruled, ws].map(|ws| shell(ws, Tier::Namespaces, work.script));
    measure(work, ws, [&format!("under `{name}`"), "no rule"], goal, commands);
}

fn main() {
    if cfg!(not(target_os = "linux")) {
        return println!("the broker's benchmarks need Linux");
    }
    let deny = ("deny", Policy::new().deny(".env"));
    let protect = ("protect", Policy::new().protect(".mcp.json"));
    if wanted("launch") {
        let ws = Sandbox::temp().unwrap();
        (0..1000).for_each(|n| ws.create_dir(n.to_string()).unwrap());
        (0..99_000).for_each(|n| ws.write(format!("{}/{n}", n % 1000), "").unwrap());
        under_rule(&LAUNCH, &ws, &deny, Some(1.5));
    }
    let ws = projects();
    for work in [&C_BUILD, &CARGO_BUILD].into_iter().filter(|_| wanted("builds")) {
        under_rule(work, &ws, &protect, Some(1.1));
        under_rule(work, &ws, &deny, Some(1.3));
    }
    for (work, goal) in
        [(&GIT_STATUS, Some(2.4)), (&TAR, Some(3.5)), (&TAR_WITH_MODES, None), (&GREP, Some(4.5))]
    {
        if wanted("files") {
            under_rule(work, &ws, &deny, goal);
        }
    }
    for work in
        [&C_BUILD, &GIT_STATUS, &TAR_WITH_MODES, &GREP].into_iter().filter(|_| wanted("default"))
    {
        let brokered = shell(&ws, Tier::Landlock, work.script);
        let commands = [brokered.clone(), brokered.clone().no_broker().clone()];
        measure(work, &ws, ["in the landlock tier", "`--no-broker`"], None, commands);
    }
}
