//! `beneath undo`.

use beneath::testing::assert_tree;

use crate::scene::{RUN, Scene, UNDO, undo_in};
use crate::*;

impl Scene {
    /// Runs `before`, then `after`, as one command. Between them the user runs `meanwhile`, in the root.
    pub(crate) fn interleave(&self, run: &str, [before, meanwhile, after]: [&str; 3]) -> String {
        let command = format!("{run} '{before}; echo; read line; {after}' < go");
        let user = format!("exec 3> go; read line; (cd root; {meanwhile}) && echo >&3");
        self.run(0, &format!("rm -f go; mkfifo go; {command} | ({user})")).1
    }
}

#[test]
fn the_users_work_during_and_after_the_run_stays() {
    let scene = Scene::new("a = old; gone = old; mine = old; both = old; d/");
    let steps = [
        "printf new > a; printf 1 > both",
        "printf during | tee mine d/mine > both",
        "rm gone; : > d/new",
    ];
    let message = scene.interleave(RUN, steps);
    let (own, others) = message.split_once("changed meanwhile by other programs").unwrap();
    assert!(
        own.contains("removed \"gone\"") && !own.contains("mine") && others.contains("\"d/mine\"")
    );
    scene.root.write("later", "mine").unwrap();
    let after = Tree::read(&scene.root).unwrap();

    let (planned, _) = scene.run(1, &format!("{UNDO} --dry-run"));
    let verbs = Vec::from_iter(planned.lines().map(|line| line.split(':').next().unwrap()));
    assert_eq!(verbs, [r#"modified "a""#, r#"removed "d/new""#, r#"added "gone""#]);
    assert_eq!(Tree::read(&scene.root).unwrap(), after);

    let (_, undone) = scene.run(1, undo_in(&message));
    assert!(
        undone.contains("conflict: \"both\"") && undone.contains("removed \"d/new\""),
        "{undone}"
    );
    assert_tree(
        &scene.root,
        "a = old; gone = old; mine = during; both = during; d/mine = during; later = mine",
    );
    scene.complains(1, UNDO, "undid nothing");
    scene.run(0, undo_in(&undone));
    assert_eq!(Tree::read(&scene.root).unwrap(), after);
}

#[test]
fn an_edit_in_a_directory_that_the_command_moves_or_makes_stays() {
    let scene = Scene::new("d/edited = old; d/same = old");
    let user = "printf mine | tee d/edited d/new > made/mine";
    scene.interleave(RUN, ["mkdir made; : > made/theirs", user, "mv d e"]);
    let (_, message) = scene.run(1, UNDO);
    assert_eq!(message.matches("conflict: ").count(), 3, "{message}");
    assert_tree(
        &scene.root,
        "d/edited = old; d/same = old; e/edited = mine; e/new = mine; made/mine = mine",
    );
}

#[test]
fn each_way_of_changing_the_same_path_is_a_conflict() {
    let scene = Scene::new("removed = old; moved = old");
    let command = "mkdir -p x/y; echo 1 > x/y/f; echo 1 >> moved; sleep 1";
    let user = "echo mine | tee -a removed >> x/y/f; mv moved elsewhere";
    scene.interleave(RUN, [command, user, "rm removed"]);
    let (_, message) = scene.run(1, UNDO);
    for path in ["moved", "removed", "x/y/f"] {
        assert!(message.contains(&format!("conflict: {path:?}")), "{message}");
    }
}

#[test]
fn what_happens_to_a_moved_excluded_entry_is_reported_as_it_is() {
    let scene = Scene::new("a.log = log; m = stored; target/x");
    let run = "beneath run --checkpoint --root root --exclude '*.log' --exclude target/ --";
    scene.run(0, &format!("{run} mv a.log m; {UNDO}"));
    let (_, message) = scene.run(1, "mv root/target root/t2; beneath restore --root root 1");
    assert!(message.contains("skipped \"t2\"") && !message.contains("removed"), "{message}");
    assert_tree(&scene.root, "m = stored; t2/x");
}

#[test]
fn an_earlier_run_or_some_paths_are_undone() {
    let scene = Scene::new("a = old; b = old");
    scene.complains(2, UNDO, "no command has been run");
    scene.run(0, &format!("{RUN} 'printf 1 | tee a > b'; {RUN} 'printf 2 > c'"));
    scene.run(0, &format!("{UNDO} 1 a"));
    assert_tree(&scene.root, "a = old; b = 1; c = 2");
    scene.complains(2, &format!("{UNDO} 1 typo"), "has that path");
    // What an undo needs outlives the removal of other checkpoints.
    scene.run(0, "beneath checkpoint --root root mine; beneath checkpoint --root root --remove 2");
    scene.complains(2, &format!("{UNDO} mine"), "not a run");
    scene.run(0, UNDO);
    assert_tree(&scene.root, "a = old; b = old; c = 2");
    scene.run(0, "beneath restore --root root before-undo-3");
    assert_tree(&scene.root, "a = 1; b = old; c = 2");
}

#[test]
fn a_write_through_an_inherited_descriptor_or_another_name_is_the_commands() {
    let scene = Scene::new("log = old; a = old; a2 => a; b = old; b2 => b; c = old; c2 => c");
    let script = "echo more; echo new | tee a b > c; rm a; : > t; mv t b; mv c2 c3";
    scene.run(0, &format!("{RUN} '{script}' >> root/log"));
    scene.run(0, UNDO);
    assert_tree(&scene.root, "log = old; a = old; a2 => a; b = old; b2 => b; c = old; c2 => c");
}

#[test]
fn the_brokers_private_copy_of_a_shared_file_is_no_conflict() {
    let scene = Scene::new("f = old");
    scene.run(0, &format!("ln root/f outside; {RUN} 'echo new >> f'; {UNDO}"));
    assert_eq!(scene.run(0, "cat root/f outside").0, "oldold");
}

#[test]
fn with_no_broker_it_says_what_it_cannot_know_and_loses_nothing() {
    let scene = Scene::new("f = old");
    let run = "beneath run --checkpoint --no-broker --root root -- sh -c";
    let message = scene.interleave(run, ["printf new > f", "printf x > during", "true"]);
    assert!(message.contains("no broker saw"), "{message}");
    scene.root.write("later", "mine").unwrap();
    let (_, message) = scene.run(0, UNDO);
    assert!(
        message.contains("no broker saw") && message.contains("removed \"during\""),
        "{message}"
    );
    assert_tree(&scene.root, "f = old; later = mine");
    scene.run(0, &format!("{} during", undo_in(&message)));
    assert_tree(&scene.root, "f = old; later = mine; during = x");
}

#[test]
fn a_run_that_was_never_finished_is_not_guessed_at() {
    let checkpoints = checkpoints_of(&Sandbox::memory());
    checkpoints.start_run().unwrap().sandbox().write("f", "").unwrap();
    let error = checkpoints.undo(None, &[]).unwrap_err();
    assert!(error.to_string().contains("still running or was killed"), "{error}");
}

#[test]
fn root_gives_another_users_files_back_to_that_user() {
    let scene = Scene::new("d/f = old; l -> d");
    if is_root() {
        scene.run(0, "chmod 755 .; chown -hR 1234:5678 root");
        scene.run(0, "beneath run --checkpoint --root root --user 1234:5678 -- rm -r d l");
        let (owners, _) = scene.run(0, &format!("{UNDO}; cd root; stat -c %u:%g d d/f l"));
        assert_eq!(owners, "1234:5678\n".repeat(3));
    }
}

#[test]
fn there_is_a_way_out_when_the_command_fills_the_disk() {
    host::in_subprocess(&["unshare", "--user", "--map-root-user", "--mount"], || {
        let scene = Scene::new("");
        let (disk, flags) = (scene.top.root().join("home"), rustix::mount::MountFlags::empty());
        rustix::mount::mount("tmpfs", &disk, "tmpfs", flags, c"size=6m").unwrap();
        scene.run(0, "rmdir root; mkdir home/p; ln -s home/p root; echo 1 | tee root/a > root/b");
        scene.run(1, &format!("{RUN} 'echo 2 | tee a > b; cat /dev/urandom > filler'"));

        scene.run(0, "beneath restore --root root 1 a");
        scene.complains(2, "beneath restore --root root 1", "--no-save");
        scene.complains(2, UNDO, "--no-save");
        assert_eq!(scene.run(0, "cat root/a root/b; test -s root/filler").0, "1\n2\n");
        scene.run(0, &format!("{UNDO} --no-save"));
        assert_eq!(scene.run(0, "ls root; cat root/b").0, "a\nb\n1\n");
        rustix::mount::unmount(&disk, rustix::mount::UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn a_users_change_of_the_mode_is_a_conflict_and_the_commands_own_is_not() {
    let scene = Scene::new("mine = old; replaced = old; theirs = old; touched = old");
    let command = "printf new | tee mine touched > theirs; chmod 600 theirs; chmod 700 theirs";
    scene.interleave(
        RUN,
        [command, "chmod 755 mine replaced; touch -h touched", "sed -i s/old/new/ replaced"],
    );
    let (_, message) = scene.run(1, UNDO);
    assert_eq!(message.matches("conflict: ").count(), 2, "{message}");
    assert_tree(
        &scene.root,
        "mine (755) = new; replaced (755) = new; theirs (644) = old; touched = old",
    );
}

#[test]
fn a_writer_that_keeps_its_file_open_is_a_conflict_and_a_reader_is_not() {
    let scene = Scene::new("log = old; read = old; idle = old");
    scene.run(0, "touch -d yesterday root/idle");
    let open = |name: &str, append| {
        std::fs::File::options()
            .read(true)
            .append(append)
            .open(scene.root.root().join(name))
            .unwrap()
    };
    let (mut log, _reader, _idle) = (open("log", true), open("read", false), open("idle", true));
    let checkpoints = checkpoints_of(&scene.root);
    let run = checkpoints.start_run().unwrap();
    assert!(
        run.sandbox().shell("printf 1 | tee -a log >> read; rm idle").status().unwrap().success()
    );
    std::io::Write::write_all(&mut log, b"mine").unwrap();
    run.finish().unwrap();
    assert_eq!(checkpoints.undo(None, &[]).unwrap().conflicts(), paths(&["log"]));
    assert_tree(&scene.root, "log = old1mine; read = old; idle = old");
}

#[test]
fn neither_many_writes_of_the_run_nor_another_agents_atomic_one_hide_a_conflict() {
    let scene = Scene::new("busy = old; atomic = old");
    let agent = "printf mine > ../atomic; tar -C .. -c atomic | beneath extract - .";
    let command = "for n in $(seq 200); do : >> busy; done; printf 1 | tee busy > atomic";
    scene.interleave(RUN, [command, &format!("printf mine > busy; {agent}"), ":"]);
    scene.run(1, UNDO);
    assert_tree(&scene.root, "busy = mine; atomic = mine");

    let checkpoints = checkpoints_of(&scene.root);
    let run = checkpoints.start_run().unwrap();
    ["busy", "busy", "atomic", "new"]
        .iter()
        .for_each(|path| run.sandbox().write(path, "run").unwrap());
    scene.root.write("busy", "again").unwrap();
    run.finish().unwrap();
    assert_eq!(checkpoints.undo(None, &[]).unwrap().conflicts(), paths(&["busy"]));
    assert_tree(&scene.root, "busy = again; atomic = mine");
}

#[test]
fn a_file_that_inotify_could_not_watch_is_left_as_a_conflict() {
    for (limit, expected) in [
        ("watches 2", "top = old; a/b/deep = new"),
        ("instances 0", "top = new; a/b/deep = new"),
        ("watches 100", "top = old; a/b/deep = old"),
    ] {
        let scene = Scene::new("top = old; a/b/deep = old");
        // These limits belong to the new user namespace.
        let (name, value) = limit.split_once(' ').unwrap();
        let lower = format!("echo {value} > /proc/sys/user/max_inotify_{name} && exec \"$@\"");
        let within = format!("unshare --map-root-user sh -c '{lower}' sh");
        if !scene.shell(&format!("{within} true")).status().unwrap().success() {
            return host::cannot_run("no user namespace can have its own inotify limits");
        }
        let (_, message) =
            scene.run(0, &format!("{within} {RUN} 'printf new | tee top > a/b/deep'"));
        let is_limited = expected.contains("new");
        assert_eq!(message.contains("could not be watched"), is_limited, "{message}");
        scene.run(is_limited.into(), UNDO);
        assert_tree(&scene.root, expected);
    }
}

#[test]
fn a_restore_does_not_change_a_fifo_that_has_a_name_outside() {
    let scene = Scene::new("");
    scene.run(0, &format!("mkfifo -m 666 root/p; mkfifo -m 600 q; ln q root/q; {RUN} 'mv q p'"));
    scene.run(0, "beneath restore --root root 1");
    assert_eq!(scene.run(0, "stat -c %a q root/p root/q").0, "600\n666\n600\n");
}

#[test]
fn a_file_in_a_directory_that_the_user_makes_or_moves_is_the_users() {
    let scene = Scene::new("old/f = mine");
    let user = "mv old moved; mkdir ../in; printf mine > ../in/f; mv ../in .; mkdir made; printf mine > made/f";
    scene.interleave(RUN, [":", user, "printf + | tee -a moved/f in/f >> made/f"]);
    scene.run(1, UNDO);
    assert_tree(&scene.root, "moved/f = mine+; in/f = mine+; made/f = mine+");
}
