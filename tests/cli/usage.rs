//! Help, mistakes and completions.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::{Finish, Scene};

const SUBCOMMANDS: [&str; 5] = ["check", "run", "doctor", "mcp", "completions"];

#[test]
fn every_subcommand_has_help() {
    let scene = Scene::new();
    let overview = scene.beneath("--help").finish();
    for name in SUBCOMMANDS {
        assert!(overview.out.contains(&format!("\n  {name} ")), "{overview:?}");
        let help = scene.beneath(&format!("{name} --help")).finish();
        assert!(help.code == Some(0) && help.out.contains(&format!("Usage: beneath {name}")));
    }
    scene
        .beneath("--version")
        .finish()
        .expect(0, concat!("beneath ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn the_manual_names_every_flag() {
    let scene = Scene::new();
    let manual = include_str!("../../docs/cli.md");
    let help = ["check", "run", "doctor"].map(|name| scene.beneath(name).arg("-h").finish().out);
    let words = help.iter().flat_map(|help| help.split_whitespace());
    let flags: Vec<_> = words.filter(|word| word.starts_with("--")).collect();
    assert!(flags.contains(&"--root"));
    for flag in flags {
        assert!(manual.contains(flag), "{flag}");
    }
}

#[test]
fn a_mistake_exits_with_2_but_under_run_with_125() {
    let scene = Scene::new();
    scene.beneath("").finish().complains(2, "Usage");
    scene.beneath("check x").finish().complains(2, "--root");
    scene.beneath("run --root root").finish().complains(125, "<CMD>");
    for (flags, words) in [
        ("--nett", "--net"),
        ("--timeout 0", "seconds"),
        ("--timeout nan", "seconds"),
        ("--timeout 1e99", "seconds"),
        ("--max-file-size 1X", "bytes"),
        ("--max-memory 99999999999T", "bytes"),
        ("--waive all", "tree-kill"),
        ("--require network --waive network", "both required and waived"),
        ("--env =x", "variable"),
        ("--read absent", "absent"),
        ("--current-dir ../outside", "outside the sandbox"),
    ] {
        scene.shell(flags, "touch ran").finish().complains(125, words);
    }
    assert_eq!(scene.text("root/ran"), None);
}

#[test]
fn bash_completes_subcommands_flags_and_their_values() {
    let scene = Scene::new();
    scene.put("completions", &scene.beneath("completions bash").finish().out);
    let script = r#"source ./completions; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _beneath beneath "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
    for (typed, offered) in
        [("do", "doctor\n"), ("run --too", "--toolchain\n"), ("run --tier l", "landlock\n")]
    {
        let mut bash = scene.command("bash");
        bash.args(["-c", script, "bash", "beneath"]).args(typed.split(' '));
        bash.finish().expect(0, offered);
    }
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(scene.beneath("completions").arg(shell).finish().out.contains("max-open-files"));
    }
}

#[test]
fn a_closed_pipe_is_an_error_and_no_panic() {
    let scene = Scene::new();
    for words in ["completions bash", "doctor", "check --root root file"] {
        let (writer, _) = UnixStream::pair().unwrap();
        writer.shutdown(Shutdown::Write).unwrap();
        scene.beneath(words).stdout(OwnedFd::from(writer)).finish().complains(2, "Broken pipe");
    }
}
