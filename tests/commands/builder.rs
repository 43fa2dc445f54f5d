//! The builder's defaults and options, and its errors.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use beneath::exec::{Guarantee, Stdio, Tier, Toolchain};
use beneath::{ErrorKind, Sandbox};

use crate::support::*;

#[test]
fn it_starts_in_a_writable_root_at_its_own_path() {
    for tier in tiers() {
        let scene = Scene::new();
        let script =
            "mkdir a b && echo hi > a/f && mv a/f b/f && ln b/f a/g && echo x >/dev/null && pwd -P";
        assert_eq!(Path::new(&scene.shell(tier, script).succeeds()), scene.root);
        assert_eq!(get(scene.root.join("a/g")), "hi\n");
    }
}

#[test]
fn codes_signals_and_both_streams_come_through() {
    for tier in tiers() {
        let scene = Scene::new();
        let output = scene.shell(tier, "echo out; echo err >/dev/stderr; exit 3").output().unwrap();
        assert_eq!((&*output.stdout, &*output.stderr), (&b"out\n"[..], &b"err\n"[..]));
        assert_eq!((output.status.code(), output.status.signal()), (Some(3), None));
        assert_eq!(output.status.to_string(), "exit code 3");
        // Rust ignores SIGPIPE, and that must not be handed down.
        let status = scene.shell(tier, "kill -PIPE $$").status().unwrap();
        assert_eq!((status.code(), status.signal()), (None, Some(libc::SIGPIPE)));
    }
}

#[test]
fn arguments_stay_text() {
    let hostile = OsStr::from_bytes(b"'; touch pwned; $(touch pwned)\n\xff");
    for tier in tiers() {
        let scene = Scene::new();
        let output = scene.shell(tier, r#"printf %s "$1""#).arg(hostile).output().unwrap();
        assert_eq!(output.stdout, hostile.as_bytes());
        assert!(names(&scene.root).is_empty());
        let output = scene.shell(tier, "-x").output().unwrap();
        assert_eq!(output.status.code(), Some(127), "a script is never an option");
    }
}

#[test]
fn the_environment_is_scrubbed() {
    let prepare = |host: &mut std::process::Command| {
        host.env("TOKEN", "t").env("LC_TOKEN", "t").env("LC_TIME", "C");
        host.env(OsStr::from_bytes(b"BAD\xff"), "t");
    };
    alone(prepare, || {
        for tier in tiers() {
            let scene = Scene::new();
            let mut env = scene.sandbox.command("env");
            let shown = env.tier(tier).succeeds();
            assert!(!shown.contains("=t\n") && !shown.contains("TOKEN"), "{shown}");
            assert!(shown.contains("LC_TIME=C") && shown.contains("PATH=/usr/local/bin:"));
            let shown = env.allow_env("TOKEN").allow_env("UNSET").env_remove("HOME").succeeds();
            assert!(shown.contains("TOKEN=t") && !shown.contains("HOME="), "{shown}");
            assert_eq!(env.env_clear().envs([("A", "hunter2")]).succeeds(), "A=hunter2");
            assert!(!format!("{env:?}").contains("hunter2"));
        }
    });
}

#[test]
fn the_hosts_accounts_and_home_are_out_of_reach() {
    let home = Scene::new();
    alone(
        |host| _ = host.env("HOME", &home.outside),
        || {
            let secret = std::env::home_dir().unwrap().join("secret");
            let scene = Scene::new();
            assert!(unconfined(&scene.root, "cat ~/secret && grep -q ^nobody: /etc/passwd", &[]));
            for tier in tiers() {
                scene.shell(tier, r#"cat ~/secret || cat "$1""#).arg(&secret).is_denied();
                scene.shell(tier, "grep -q ^nobody: /etc/passwd || : < /etc/shadow").is_denied();
            }
            if has(Tier::Namespaces) {
                assert_eq!(scene.shell(Tier::Namespaces, "id -un").succeeds(), "sandbox");
            }
        },
    );
}

#[test]
fn the_temporary_directory_is_private_and_gone_afterwards() {
    let script = r#"f=$(mktemp) && echo "$f" && stat -c %a "$TMPDIR" && cd && mkdir -p a/b/c/d aaaaaaaaaaaaaaaa
        touch a/b/c/d/f baaaaaaaaaaaaaaa; ln -s "$1" a/b/link; chmod 0 a/b/c; chmod 500 a/b a .
        cat > /dev/null"#;
    for tier in tiers() {
        let scene = Scene::new();
        let mut first = scene.shell(tier, script);
        first.arg(&scene.outside).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut first = first.spawn().unwrap();
        let mut lines =
            std::io::BufRead::lines(std::io::BufReader::new(first.stdout.take().unwrap()));
        let file = lines.next().unwrap().unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "700");
        scene.shell(tier, r#"cat "$1""#).arg(&file).is_denied();
        assert!(first.wait().unwrap().success());
        assert!(!Path::new(&file).exists());
        assert!(tier == Tier::Namespaces || !Path::new(&file).parent().unwrap().exists());
        assert_eq!(get(&scene.secret), "SECRET");
    }
}

#[test]
fn standard_input_is_empty_unless_connected() {
    for tier in tiers() {
        let scene = Scene::new();
        assert_eq!(scene.shell(tier, "cat").succeeds(), "");

        let mut cat = scene.shell(tier, "cat");
        let mut child = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut echo = [0; 4];
        child.stdin.as_mut().unwrap().write_all(b"ping").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut echo).unwrap();
        assert_eq!((&echo, child.try_wait().unwrap()), (b"ping", None));
        child.stdin = None;
        eventually("it ends", || child.try_wait().unwrap().is_some_and(|status| status.success()));
    }
}

#[test]
fn a_file_given_as_a_stream_can_be_reopened_with_no_more_access() {
    for tier in tiers() {
        let scene = Scene::new();
        let log = scene.outside.join("log");
        let mut command = scene.shell(tier, "cat /dev/stdin > /dev/stdout; echo x >> /dev/stdin");
        command
            .stdin(fs::File::open(&scene.secret).unwrap())
            .stdout(fs::File::create(&log).unwrap());
        command.is_denied();
        let appending = fs::OpenOptions::new().append(true).open(&scene.secret).unwrap();
        let mut peek = scene.shell(tier, "exec 3>&1; cat /dev/fd/3 >&2");
        assert!(!peek.stdout(appending).fails().contains("SECRET"));
        let mut truncate = crate::probe::confined(&scene.sandbox, tier, "truncate /dev/stdin");
        truncate.stdin(fs::File::open(&scene.secret).unwrap()).is_denied();
        truncate.stdin(fs::File::open(&scene.outside).unwrap()).is_refused(ErrorKind::InvalidInput);
        assert_eq!((get(log), get(&scene.secret)), ("SECRET".into(), "SECRET".into()));
    }
}

#[test]
fn a_terminal_gives_job_control() {
    for tier in tiers() {
        let (scene, (mut driver, terminal)) = (Scene::new(), pty());
        scene.shell(tier, "echo hi > /dev/tty").fails_with("No such device");
        let script =
            "set -m; trap : INT; sh -c 'echo ready > /dev/tty; exec sleep 100'; echo job=$?";
        let mut child = scene.shell(tier, script).terminal(terminal).spawn().unwrap();
        let mut seen = Vec::new();
        let mut wait_for = |driver: &mut fs::File, wanted: &str| {
            while !text(&seen).contains(wanted) {
                let mut byte = [0];
                driver.read_exact(&mut byte).unwrap_or_else(|_| panic!("{}", text(&seen)));
                seen.extend(byte);
            }
        };
        wait_for(&mut driver, "ready");
        driver.write_all(b"\x03").unwrap();
        wait_for(&mut driver, "job=130");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn output_is_cut_and_the_command_runs_on() {
    for tier in tiers() {
        let scene = Scene::new();
        let mut command = scene.shell(tier, "head -c 300000 /dev/zero; printf 12345 >&2; exit 7");
        let output = command.max_output(5).output().unwrap();
        assert_eq!((output.stdout.len(), output.stdout_truncated), (5, true));
        assert_eq!((&*output.stderr, output.stderr_truncated), (&b"12345"[..], false));
        assert_eq!(output.status.code(), Some(7));
        assert_eq!(
            command.stdout(Stdio::piped()).stderr(Stdio::null()).status().unwrap().code(),
            Some(7)
        );

        let flood = scene
            .shell(tier, "yes")
            .timeout(Duration::from_secs(2))
            .max_output(1 << 16)
            .output()
            .unwrap();
        assert!(flood.status.timed_out() && flood.stdout_truncated);
        assert!(flood.stdout.len() == 1 << 16 && flood.stdout.capacity() <= 1 << 17);
    }
}

#[test]
fn the_working_directory_is_a_path_of_the_sandbox() {
    for tier in tiers() {
        let scene = Scene::new();
        put(scene.root.join("sub/file"), "here");
        scene.sandbox.symlink(&scene.outside, "out").unwrap();
        for inside in ["sub".into(), scene.root.join("sub")] {
            assert_eq!(scene.shell(tier, "cat file").current_dir(inside).succeeds(), "here");
        }
        for (path, kind) in [
            ("..", ErrorKind::PathEscapesSandbox),
            ("out", ErrorKind::PathEscapesSandbox),
            ("missing", ErrorKind::InvalidInput),
            ("sub/file", ErrorKind::InvalidInput),
        ] {
            scene.shell(tier, "true").current_dir(path).is_refused(kind);
        }
    }
}

#[test]
fn the_handle_is_the_authority_whatever_happens_to_its_path() {
    for tier in tiers() {
        let scene = Scene::new();
        put(scene.root.join("file"), "mine");
        fs::rename(&scene.root, scene.top.join("moved")).unwrap();
        fs::rename(&scene.outside, &scene.root).unwrap();
        assert_eq!(scene.shell(tier, "cat file; touch new").succeeds(), "mine");
        scene.shell(tier, r#"cat "$1/secret""#).arg(&scene.root).is_denied();
        assert_eq!(names(scene.top.join("moved")), ["file", "new"]);
    }
}

#[test]
fn every_kind_of_root_on_disk_runs_commands() {
    for tier in tiers() {
        let scene = Scene::new();
        put(scene.root.join("sub/file"), "here");
        let dir = cap_std::fs::Dir::from_std_file(fs::File::open(&scene.root).unwrap());
        let sub = Sandbox::from_dir(dir).subdir("sub").unwrap();
        assert_eq!(Path::new(&shell(&sub, tier, "pwd -P").succeeds()), scene.root.join("sub"));
        shell(&sub, tier, "touch ../up").is_denied();

        let alias = scene.top.join("alias");
        std::os::unix::fs::symlink("root", &alias).unwrap();
        let mut cat = shell(&Sandbox::new(&alias).unwrap(), tier, r#"cat "$1/sub/file""#);
        assert_eq!(cat.arg(&alias).succeeds(), "here");

        let mut late = shell(&Sandbox::temp().unwrap(), tier, "cat; touch file");
        let mut child = late.stdin(Stdio::piped()).spawn().unwrap();
        drop(late);
        assert!(child.wait().unwrap().success(), "a temporary root outlives its command");
    }
    #[cfg(not(feature = "fuse"))]
    Sandbox::memory().shell("true").is_refused(ErrorKind::Unsupported);
}

#[test]
fn a_program_that_does_not_start_says_why() {
    for tier in tiers() {
        let scene = Scene::new();
        let run = |program: &Path| scene.sandbox.command(program).tier(tier).clone();
        run("no-such-program".as_ref()).is_refused(ErrorKind::NotFound);
        run("".as_ref()).is_refused(ErrorKind::NotFound);
        put(scene.root.join("plain"), "");
        run("./plain".as_ref()).is_refused(ErrorKind::PermissionDenied);

        let tool = scene.outside.join("tool");
        let make = r#"printf '#!/bin/sh\necho ran' > "$1"; chmod +x "$1""#;
        assert!(unconfined(&scene.root, make, &[&tool]));
        assert!(run(&tool).is_refused(ErrorKind::PermissionDenied).contains("is not granted"));
        // The hint must not tell whether a link's outside target exists.
        scene.sandbox.symlink(&tool, "link").unwrap();
        let error = run(&scene.root.join("link")).output().unwrap_err();
        assert!(!error.to_string().contains("is not granted"), "{error}");
        assert_eq!(run(&tool).allow_read(&tool).succeeds(), "ran");
        let mut by_name = run("tool".as_ref());
        assert_eq!(
            by_name.env("PATH", &scene.outside).allow_read(&scene.outside).succeeds(),
            "ran"
        );
    }
}

#[test]
fn bad_input_is_an_error_that_shows_no_value() {
    for tier in tiers() {
        let scene = Scene::new();
        let touch = || scene.shell(tier, "touch ran");
        let messages = [
            touch().arg("hunter2\0").is_refused(ErrorKind::InvalidInput),
            touch().env("A", "hunter2\0").is_refused(ErrorKind::InvalidInput),
            touch().env("A=hunter2", "").is_refused(ErrorKind::InvalidInput),
            touch().env("", "hunter2").is_refused(ErrorKind::InvalidInput),
            touch().allow_read(scene.top.join("missing")).is_refused(ErrorKind::InvalidInput),
            touch().allow_write("").is_refused(ErrorKind::InvalidInput),
            touch().tier(Tier::Seatbelt).is_refused(ErrorKind::NotEnforceable),
        ];
        assert!(!messages.concat().contains("hunter2"), "{messages:?}");
        assert!(touch().arg("x".repeat(1 << 22)).output().is_err());
        assert!(names(&scene.root).is_empty());
        touch()
            .timeout(Duration::MAX)
            .max_cpu_time(Duration::MAX)
            .max_open_files(u64::MAX)
            .succeeds();
    }
}

#[test]
fn a_required_guarantee_that_cannot_hold_stops_the_command() {
    if !has(Tier::Landlock) {
        return;
    }
    let scene = Scene::new();
    let mut touch = scene.shell(Tier::Landlock, "touch ran");
    let message = touch.require(Guarantee::FileMetadata).is_refused(ErrorKind::NotEnforceable);
    assert!(message.contains("file-metadata") && message.contains("namespaces tier"), "{message}");
    touch.waive(Guarantee::FileMetadata).allow_network().require(Guarantee::Network);
    assert!(touch.is_refused(ErrorKind::NotEnforceable).contains("network"));
    assert!(names(&scene.root).is_empty());
    touch.waive(Guarantee::Network).succeeds();
}

#[test]
fn names_are_read_as_they_are_written() {
    assert!(Guarantee::ALL.iter().all(|name| name.to_string().parse() == Ok(*name)));
    assert!(Tier::ALL.iter().all(|name| name.as_str().parse() == Ok(*name)));
    let error = "ruby".parse::<Toolchain>().unwrap_err();
    assert_eq!(error.to_string(), "expected one of: rust, python, node, git, java, go, venv");
}
