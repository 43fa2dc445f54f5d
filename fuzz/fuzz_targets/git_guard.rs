//! Any bytes as each file that the git guard checks. Git itself must find no program in settings that
//! the guard has accepted.

#![no_main]

use std::process::Command;

use beneath::Sandbox;
use beneath::tools::Tools;

const FILES: [&str; 11] = [
    ".git/config",
    ".git/index",
    ".git/commondir",
    ".git/gitdir",
    ".git/MERGE_RR",
    ".git/objects/info/alternates",
    ".git/rebase-merge/git-rebase-todo",
    ".git/rebase-merge/strategy",
    ".git/rebase-apply/apply-opt",
    ".git/sequencer/opts",
    "sub/.git",
];

/// An input byte from 128 to 191 stands for one of these, so that the fuzzer finds them at once.
const WORDS: [&str; 16] = [
    "[core]",
    "[user]",
    "[remote \"a\"]",
    "[include]",
    "[alias]",
    "fsmonitor = x",
    "name = ",
    "url = ",
    "path = x",
    "\\\n",
    "\r\n",
    "\u{feff}",
    "DIRC\0\0\0\x02\0\0\0\x01",
    "DIRC\0\0\0\x04\0\0\0\x02",
    "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
    "gitdir: ",
];

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let expand = |byte: &u8| match byte {
        128..192 => WORDS[usize::from(*byte) % WORDS.len()].as_bytes().to_vec(),
        _ => vec![*byte],
    };
    let (file, contents) = (
        FILES[usize::from(input.0) % FILES.len()],
        Vec::from_iter(input.1.iter().flat_map(expand)),
    );
    let ws = Sandbox::temp().unwrap();
    ws.create_dir(".git").unwrap();
    match Tools::new(ws.clone()).write(file, &contents) {
        Ok(_) if file == FILES[0] && input.1.iter().any(|byte| (128..192).contains(byte)) => {
            let mut git = Command::new("git");
            git.args(["config", "--list", "--name-only", "-z", "--file"]).arg(ws.root().join(file));
            for key in String::from_utf8_lossy(&git.output().unwrap().stdout).split('\0') {
                let runs =
                    matches!(key, "core.fsmonitor" | "include.path") || key.starts_with("alias.");
                assert!(!runs, "{key} in \"{}\"", contents.escape_ascii());
            }
        }
        Ok(_) => {}
        Err(_) => assert!(!ws.try_exists(file).unwrap()),
    }
});
