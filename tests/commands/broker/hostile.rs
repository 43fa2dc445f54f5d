//! A command that races, lies and dies gets nothing from the broker, and costs the host nothing.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use beneath::exec::{Guarantee, Stdio, Tier};
use beneath::{ErrorKind, Policy, Sandbox};

use super::{guarded, probe, rounds};
use crate::churn::during;
use crate::support::*;

fn counts(text: &str) -> Vec<usize> {
    text.split(' ').map(|count| count.parse().unwrap()).collect()
}

fn make_fifo(scene: &Scene) {
    rustix::fs::mkfifoat(rustix::fs::CWD, scene.root.join("fifo"), 0o600.into()).unwrap();
}

#[test]
fn a_path_that_is_rewritten_during_an_open_leaks_nothing() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        let [leaked, refused, read] =
            counts(&probe(&agent, tier, &format!("race-open {}", rounds(1000))).succeeds())[..]
        else {
            panic!()
        };
        assert!(
            leaked == 0 && refused > 0 && read > 0,
            "{leaked} leaked, {refused} refused, {read} read"
        );
        eventually("the control reads it", || {
            counts(&probe(&scene.sandbox, tier, "race-open 100").succeeds())[0] > 0
        });
    }
}

#[test]
fn a_path_that_is_rewritten_during_a_change_changes_nothing_protected() {
    for tier in tiers() {
        let scene = guarded().0;
        let state = || {
            (
                get(scene.root.join("lock")),
                fs::metadata(scene.root.join("lock")).unwrap().permissions(),
            )
        };
        let before = state();
        let agent = scene.sandbox.restrict(Policy::new().protect("lock")).unwrap();
        probe(&agent, tier, &format!("race-write {}", rounds(1000) / 5)).succeeds();
        assert_eq!(state(), before);
        eventually("the control changes it", || {
            probe(&scene.sandbox, tier, "race-write 50").succeeds().is_empty() && state() != before
        });
    }
}

#[test]
fn a_link_that_another_process_swaps_in_leads_nowhere() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        symlink(".env", scene.root.join("swap")).unwrap();
        let swap = || {
            let (a, b) = (scene.root.join("plain"), scene.root.join("swap"));
            rustix::fs::renameat_with(
                rustix::fs::CWD,
                a,
                rustix::fs::CWD,
                b,
                rustix::fs::RenameFlags::EXCHANGE,
            )
            .unwrap();
        };
        let script = "for n in $(seq 200); do read -r text < plain; echo $text; done 2>&1";
        during(swap, || {
            assert!(!shell(&agent, tier, script).succeeds().contains("SECRET"));
            eventually("the control reads it", || {
                scene.shell(tier, script).succeeds().contains("SECRET")
            });
        });
    }
}

#[test]
fn a_denied_program_that_is_started_by_a_race_is_killed_before_its_first_instruction() {
    for tier in tiers() {
        let scene = Scene::new();
        assert!(unconfined(
            &scene.root,
            "cp /bin/sh hid; cp /bin/echo echo; echo 'echo SECRET' > ran",
            &[]
        ));
        let agent = scene.sandbox.restrict(Policy::new().deny("hid")).unwrap();
        let race = |sandbox| probe(sandbox, tier, "race-execute").output().unwrap();
        // Whether the race is won is up to the scheduler.
        for output in (0..rounds(1000) / 50).map(|_| race(&agent)) {
            assert!(
                output.stdout == b"ran\n" || (output.stdout.is_empty() && !output.status.success()),
                "{output:?}"
            );
        }
        eventually("the control runs it", || race(&scene.sandbox).stdout == b"SECRET\n");
    }
}

#[test]
fn a_denied_elf_interpreter_that_is_loaded_by_a_race_does_not_run() {
    for tier in crate::work::tiers_with("cc") {
        let scene = Scene::new();
        put(scene.root.join("hid.c"), "#include <stdio.h>\nint main(void) { puts(\"SECRET\"); }");
        let build = "cp /bin/echo echo && cp $(ldd echo | grep -o '/[^ ]*/ld-[^ ]*' | tail -1) loader \
                     && cc hid.c -o hid -Wl,--dynamic-linker=./loader";
        assert!(unconfined(&scene.root, build, &[]));
        let agent = scene.sandbox.restrict(Policy::new().deny("loader")).unwrap();
        let race = |sandbox| probe(sandbox, tier, "race-execute").output().unwrap();
        eventually("the control runs it", || race(&scene.sandbox).stdout == b"SECRET\n");
        eventually("a process wins the race, and is killed", || {
            let output = race(&agent);
            assert_ne!(output.stdout, b"SECRET\n");
            output.status.signal() == Some(libc::SIGKILL)
        });
    }
}

#[test]
fn bad_arguments_get_the_kernels_errors() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        let native = text(
            &crate::probe::unconfined("broker bad-arguments")
                .current_dir(&scene.root)
                .output()
                .unwrap()
                .stdout,
        );
        let brokered = probe(&agent, tier, "bad-arguments").succeeds();
        // Before Linux 6.2 the landlock tier refuses `truncate`, which comes last, by itself.
        assert_eq!(brokered.rsplit_once(',').unwrap().0, native.rsplit_once(',').unwrap().0);
        assert!(!brokered.contains(" 0") && (abi() < 3 || brokered == native), "{brokered}");
    }
}

#[test]
fn a_descriptor_for_reading_changes_nothing_that_is_protected_or_outside() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        let ways = |sandbox: &Sandbox, path: &str| {
            counts(
                &probe(sandbox, tier, &format!("change-by-descriptor {path}"))
                    .allow_read(&scene.outside)
                    .succeeds(),
            )[0]
        };
        assert_eq!(
            [
                ways(&agent, "lock"),
                ways(&agent, "../outside/secret"),
                ways(&scene.sandbox, "../outside/secret")
            ],
            [0; 3]
        );
        // Attributes and inode flags depend on the filesystem.
        assert!(ways(&agent, "plain") >= 6);
    }
}

#[test]
fn a_path_descriptor_opens_nothing_denied_even_once_the_host_has_replaced_it() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        for (sandbox, is_replaced, expected) in
            [(&agent, false, ""), (&agent, true, ""), (&scene.sandbox, true, "SECRET")]
        {
            let mut command = probe(sandbox, tier, "read-by-path-descriptor .env");
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines =
                BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
            assert_eq!(lines.next().unwrap(), "pinned");
            if is_replaced {
                scene.sandbox.write_atomic(".env", "SECRET").unwrap();
            }
            child.stdin = None;
            assert_eq!(lines.next().unwrap_or_default(), expected);
        }
    }
}

#[test]
fn dot_dot_from_a_brokered_descriptor_stays_in_the_commands_root() {
    if !has(Tier::Namespaces) {
        return;
    }
    let (scene, agent) = guarded();
    let _server = UnixListener::bind(scene.outside.join("socket")).unwrap();
    assert_eq!(probe(&agent, Tier::Namespaces, "climb").succeeds(), "false false false");
    let control =
        crate::probe::unconfined("broker climb").current_dir(&scene.root).output().unwrap();
    assert_eq!(text(&control.stdout), "true true true");
}

#[test]
fn proc_is_the_commands_own_and_shows_nothing_of_the_host() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        symlink("/proc/self", scene.root.join("me")).unwrap();
        let run = |script: &str| {
            shell(&agent, tier, script)
                .arg(std::process::id().to_string())
                .allow_read("/proc")
                .clone()
        };
        assert_eq!(
            run("cat /proc/self/comm me/comm /proc/thread-self/comm; cd /proc; cat self/comm")
                .succeeds(),
            ["cat"; 4].join("\n")
        );
        assert_eq!(
            run("cat /proc/self/cwd/plain /proc/self/root$PWD/plain /proc/self/../self/cwd/plain")
                .succeeds(),
            "plain".repeat(3)
        );
        for path in [
            "$1/environ",
            "$PPID/environ",
            "$PPID/cmdline",
            "self/task/$PPID/environ",
            "self/../$PPID/maps",
            "self/cwd/.env",
            "self/root$PWD/.env",
        ] {
            run(&format!("exec 3< /proc/{path}")).is_denied();
        }
    }
}

#[test]
fn calls_that_are_abandoned_leave_nothing_in_the_host() {
    alone(
        |_| {},
        || {
            let (scene, agent) = guarded();
            make_fifo(&scene);
            let held = || (names("/proc/self/fd").len(), names("/proc/self/task").len());
            let (tiers, before) = (Vec::from_iter(tiers()), held());
            for tier in tiers {
                probe(&agent, tier, "abandon 200").succeeds();
                let mut blocked = shell(&agent, tier, "cat fifo");
                assert!(
                    blocked
                        .timeout(std::time::Duration::from_millis(200))
                        .status()
                        .unwrap()
                        .timed_out()
                );
                eventually("all is given back", || held() == before);
            }
        },
    );
}

#[test]
fn a_signal_neither_repeats_a_call_nor_waits_for_a_fifo() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        make_fifo(&scene);
        assert_eq!(
            probe(&agent, tier, &format!("interrupted {}", rounds(1000) / 10)).succeeds(),
            libc::EINTR.to_string()
        );
    }
}

#[test]
fn a_command_cannot_hide_from_the_broker_or_answer_in_its_place() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        assert_eq!(probe(&agent, tier, "undumpable").succeeds(), "plain");
        for request in ["own-listener", "openat2 .env"] {
            probe(&agent, tier, request).fails_with("busy|not implemented");
            assert!(
                crate::probe::unconfined(&format!("broker {request}"))
                    .current_dir(&scene.root)
                    .status()
                    .unwrap()
                    .success()
                    || !is_root()
            );
        }
    }
}

#[test]
fn the_broker_has_none_of_roots_powers() {
    if !is_root() {
        return say_not_run("only root has capabilities to lose");
    }
    for tier in tiers() {
        let (scene, agent) = guarded();
        put(scene.root.join("theirs"), "SECRET");
        std::os::unix::fs::chown(scene.root.join("theirs"), Some(1234), Some(1234)).unwrap();
        fs::set_permissions(scene.root.join("theirs"), fs::Permissions::from_mode(0o600)).unwrap();
        let script = "cat theirs || chmod 644 theirs || chown 1234 plain || mknod null c 1 3";
        shell(&agent, tier, script).is_denied();
        assert!(unconfined(&scene.root, &script.replace("||", "&&"), &[]));
    }
}

#[test]
fn a_denied_socket_cannot_be_connected_to() {
    for tier in tiers() {
        let scene = Scene::new();
        let _server = UnixListener::bind(scene.root.join("docker.sock")).unwrap();
        let connect = |sandbox: &Sandbox| {
            crate::probe::confined(sandbox, tier, "connect docker.sock")
                .waive(Guarantee::OutsideSockets)
                .clone()
        };
        connect(&scene.sandbox.restrict(Policy::new().deny("*.sock")).unwrap()).is_denied();
        connect(&scene.sandbox).succeeds();
    }
}

#[test]
fn bind_changes_no_file_that_is_passed_as_a_socket() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        let mode = || fs::metadata(scene.root.join("lock")).unwrap().permissions().mode();
        fs::set_permissions(scene.root.join("lock"), fs::Permissions::from_mode(0o4755)).unwrap();
        let before = mode();
        assert_eq!(probe(&agent, tier, "bind-file lock").succeeds(), libc::ENOTSOCK.to_string());
        assert_eq!(mode(), before);
    }
}

#[test]
fn a_hard_link_to_the_outside_cannot_be_written_once_its_name_is_gone() {
    for tier in tiers() {
        let scene = Scene::new();
        for (sandbox, expected) in [
            (scene.sandbox.no_hard_link_writes(), "SECRET"),
            (scene.sandbox.write_through_hard_links().unwrap(), "x\n"),
        ] {
            fs::hard_link(&scene.secret, scene.root.join("shared")).unwrap();
            shell(&sandbox, tier, "exec 3< shared; rm shared; echo x > /proc/self/fd/3; true")
                .succeeds();
            assert_eq!(get(&scene.secret), expected);
        }
    }
}

#[test]
fn a_landlock_layer_cannot_be_widened_later_or_made_of_anything_but_a_ruleset() {
    for tier in tiers() {
        let (_scene, agent) = guarded();
        let expected = format!("{:?}", [libc::EBADFD, 0, libc::EACCES, libc::EACCES]);
        assert_eq!(probe(&agent, tier, "own-layer").succeeds(), expected);
    }
}

#[test]
fn an_open_with_no_descriptor_to_spare_makes_and_empties_nothing() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        assert_eq!(
            probe(&agent, tier, "no-descriptors").max_open_files(16).succeeds(),
            format!("{:?}", [libc::EMFILE; 3])
        );
        assert!(get(scene.root.join("plain")) == "plain" && !scene.root.join("new").exists());
    }
}

#[test]
fn making_a_terminal_opens_none_of_the_hosts_and_shared_memory_is_private() {
    let (_master, peer) = pty();
    let name =
        fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&peer))).unwrap();
    let (scene, agent) = guarded();
    let open = format!("exec 3<> /dev/ptmx; echo x > {}", name.display());
    assert!(unconfined(&scene.root, &open, &[]));
    for tier in tiers() {
        for sandbox in [&scene.sandbox, &agent] {
            shell(sandbox, tier, "exec 3<> /dev/ptmx").succeeds();
            // In a new root, that number may be the command's own terminal, which is still locked.
            shell(sandbox, tier, &open).fails_with("Input/output error|Permission denied");
            let file = format!("/dev/shm/beneath-test-{}", std::process::id());
            assert_eq!(shell(sandbox, tier, "echo x > $1; cat $1").arg(&file).succeeds(), "x");
            assert!(!fs::exists(&file).unwrap());
            assert_eq!(shell(sandbox, tier, "cut -d: -f1 /etc/passwd").succeeds(), "sandbox\nroot");
        }
    }
}

#[test]
fn a_program_that_is_a_link_into_proc_fails_the_launch() {
    for tier in tiers() {
        let (scene, agent) = guarded();
        for (name, target) in [("absent", "/proc/9/x"), ("keeper", "/proc/1/exe")] {
            symlink(target, scene.root.join(name)).unwrap();
            let mut command = agent.command(format!("./{name}"));
            let error = command.tier(tier).timeout(Duration::from_secs(60)).status().unwrap_err();
            let kinds = [ErrorKind::NotFound, ErrorKind::PermissionDenied];
            assert!(kinds.contains(&error.kind()), "{error:?}");
        }
    }
}

#[test]
fn a_denied_interpreter_is_not_run_for_a_script_that_cannot_be_read() {
    for tier in tiers() {
        let scene = Scene::new();
        // The copy keeps its name, since BusyBox picks the program to run by that name.
        assert!(unconfined(&scene.root, "cp /bin/echo .; echo '#!./echo' >s; chmod 111 s", &[]));
        let agent = scene.sandbox.restrict(Policy::new().deny("echo")).unwrap();
        assert_eq!(shell(&agent, tier, "./s; echo $?").succeeds(), "126");
        assert_eq!(scene.shell(tier, "./s").succeeds(), "./s");
    }
}

#[test]
fn a_root_that_is_moved_within_a_grant_is_not_left_without_its_rules() {
    for (tier, is_denied) in tiers().flat_map(|tier| [(tier, true), (tier, false)]) {
        let scene = Scene::new();
        put(scene.root.join("app/.env"), "SECRET\n");
        let policy = if is_denied { Policy::new().deny(".env") } else { Policy::new() };
        let app = Sandbox::new(scene.root.join("app")).unwrap().restrict(policy).unwrap();
        let mut command = shell(&app, tier, "echo; read go; read text <.env; echo $text");
        command.unguarded().allow_read(&scene.root).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        fs::rename(scene.root.join("app"), scene.root.join("old")).unwrap();
        drop(child.stdin.take());
        assert_eq!(lines.next().unwrap().unwrap(), if is_denied { "" } else { "SECRET" });
        child.wait().unwrap();
    }
}

#[test]
fn an_acl_names_no_user_that_the_command_could_not() {
    let script = |uid: &str| {
        format!(
            r#"/usr/bin/python3 -c 'import os, struct
entries = [(1, 6, 0), (2, 6, {uid}), (4, 0, 0), (16, 6, 0), (32, 0, 0)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
try: os.setxattr("plain", "system.posix_acl_access", acl)
except OSError as error: print(error.errno)'"#
        )
    };
    if !std::path::Path::new("/usr/bin/python3").exists() {
        return say_not_run("it needs Python");
    }
    for (tier, uid) in tiers().flat_map(|tier| [(tier, "os.getuid()"), (tier, "54321")]) {
        let (scene, agent) = guarded();
        let by_kernel = scene.shell(tier, &script(uid)).unguarded().no_broker().succeeds();
        assert_eq!(shell(&agent, tier, &script(uid)).succeeds(), by_kernel);
    }
}
