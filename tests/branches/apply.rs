//! Applying overlays and branches: conflicts, rules, guards and undo.

use beneath::snapshot::Applied;
use beneath::testing::{assert_tree, crash};
use beneath::{ErrorKind, Permissions, Policy, Sandbox};

use crate::{Project, STORAGES, run, to_paths};

/// Runs `test` with an overlay and with each kind of branch. It gets the base, the private copy, and a
/// function that applies some paths of the copy.
fn on_every_copy(tree: &str, test: impl Fn(&Sandbox, &Sandbox, &dyn Fn(&[&str]) -> Applied)) {
    let project = Project::new(tree);
    let overlay = project.base.overlay().unwrap();
    test(&project.base, &overlay, &|paths| project.base.apply(&overlay, &to_paths(paths)).unwrap());
    for storage in STORAGES {
        let project = Project::new(tree);
        let branch = project.branch(storage);
        test(&project.base, branch.sandbox(), &|paths| project.apply(&branch, paths));
    }
}

#[test]
fn hard_links_stay_linked_whichever_name_is_changed() {
    let changes: [fn(&Sandbox) -> beneath::Result<()>; 5] = [
        |ws| ws.set_xattr("d/a", "user.note", "new"),
        |ws| ws.rename("d/a", "a"),
        |ws| ws.rename("d/a", "z"),
        |ws| ws.rename("d", "z"),
        |ws| ws.hard_link("d/a", "z"),
    ];
    for change in changes {
        let tree = "d/a = 1; e/b => d/a";
        let in_place = Project::new(tree);
        change(&in_place.base).unwrap();
        on_every_copy(tree, |base, copy, apply| {
            change(copy).unwrap();
            assert!(apply(&[]).is_complete());
            let diff = in_place.base.snapshot().unwrap().diff(&base.snapshot().unwrap());
            assert_eq!(diff.to_string(), "");
        });
    }
}

#[test]
fn the_users_changes_to_other_paths_stay() {
    on_every_copy(
        "d/theirs = 1; d/mine = 1; old/x = 1; removed = 1; kind = 1",
        |base, copy, apply| {
            copy.write("d/theirs", "2").unwrap();
            copy.rename("old", "new").unwrap();
            copy.remove_file("kind").and_then(|()| copy.create_dir("kind")).unwrap();
            base.write("d/mine", "3").and_then(|()| base.write("d/added", "3")).unwrap();
            base.remove_file("removed").unwrap();
            assert!(apply(&[]).is_complete());
            assert_tree(base, "d/added = 3; d/mine = 3; d/theirs = 2; kind/; new/x = 1");
        },
    );
}

#[test]
fn the_users_chmod_of_a_directory_is_never_taken_back() {
    on_every_copy("d/theirs = 1", |base, copy, apply| {
        copy.write("d/theirs", "2").unwrap();
        base.set_permissions("d", Permissions::from_mode(0o750)).unwrap();
        // overlayfs does not tell which side changed the mode, so there it is a conflict.
        let applied = apply(&[]);
        assert!(applied.is_complete() || applied.conflicts().contains(&"d".into()));
        assert_eq!(base.metadata("d").unwrap().permissions().mode(), 0o750);
    });
}

#[test]
fn nothing_is_applied_if_both_changed_a_path_unless_paths_are_named() {
    type Edit = fn(&Sandbox) -> beneath::Result<()>;
    let cases: [(&str, Edit, Edit); 5] = [
        ("d/f", |copy| copy.write("d/f", "theirs"), |base| base.write("d/f", "mine")),
        ("d/f", |copy| copy.write_atomic("d/f", "theirs"), |base| base.write_atomic("d/f", "mine")),
        ("d/f", |copy| copy.remove_file("d/f"), |base| base.write("d/f", "mine")),
        ("d/g", |copy| copy.write("d/g", "theirs"), |base| base.write("d/g", "mine")),
        ("d/f", |copy| copy.remove_dir_all("d"), |base| base.write("d/f", "mine")),
    ];
    for (path, theirs, mine) in cases {
        on_every_copy("d/f = old", |base, copy, apply| {
            theirs(copy)
                .and_then(|()| copy.create_dir("e"))
                .and_then(|()| copy.write("e/other", "1"))
                .unwrap();
            let wanted = copy.read(path).ok();
            mine(base).unwrap();
            let before = base.snapshot().unwrap();
            let refused = apply(&[]);
            assert!(
                refused.conflicts().contains(&path.into()) && refused.changes().is_empty(),
                "{refused:?}"
            );
            assert!(before.diff(&base.snapshot().unwrap()).is_empty());
            assert!(apply(&["e/other"]).is_complete());
            assert_eq!(
                [base.read("e/other").unwrap(), base.read(path).unwrap()],
                [&b"1"[..], b"mine"]
            );
            assert!(apply(&[path]).is_complete());
            assert_eq!(base.read(path).ok(), wanted);
        });
    }
}

#[test]
fn a_file_that_the_user_added_keeps_its_directory_from_being_removed() {
    on_every_copy("d/f = old", |base, copy, apply| {
        copy.remove_dir_all("d").and_then(|()| base.write("d/new", "mine")).unwrap();
        assert!(!apply(&[]).conflicts().is_empty());
        assert_tree(base, "d/f = old; d/new = mine");
    });
}

#[test]
fn a_hook_or_a_setting_cannot_be_smuggled_in() {
    on_every_copy(
        ".git/HEAD = ref: refs/heads/main; .git/objects/; .git/refs/; .git/hooks/; .git/config = ",
        |base, copy, apply| {
            let planted = [".git/config", ".git/hooks/pre-commit", ".mcp.json"];
            planted.iter().for_each(|path| copy.write(path, "[core]\nfsmonitor = evil\n").unwrap());
            copy.write("honest", "1").unwrap();
            assert_eq!(apply(&[]).skipped(), to_paths(&planted));
            assert_tree(
                base,
                ".git/HEAD = ref: refs/heads/main; .git/objects/; .git/refs/; .git/hooks/; .git/config = ; honest = 1",
            );
            copy.write(".git/config", "[user]\nname = Ann\n").unwrap();
            assert!(apply(&[".git/config"]).is_complete());
            assert_eq!(base.read(".git/config").unwrap(), b"[user]\nname = Ann\n");
        },
    );
}

#[test]
fn a_link_that_is_swapped_in_leads_nowhere() {
    on_every_copy("d/f = old", |base, copy, apply| {
        let outside = Sandbox::temp().unwrap();
        copy.write("d/f", "theirs").unwrap();
        base.remove_dir_all("d").and_then(|()| base.symlink(outside.root(), "d")).unwrap();
        assert!(!apply(&[]).is_complete());
        assert!(apply(&["d"]).is_complete());
        assert_tree(&outside, "");
    });
}

#[test]
fn the_bases_rules_hold_and_only_an_overlay_can_be_applied() {
    let project = Project::new("LICENSE = MIT");
    let overlay = project.base.overlay().unwrap();
    overlay.write("LICENSE", "none").unwrap();
    let protected = project.base.restrict(Policy::new().protect("LICENSE")).unwrap();
    assert_eq!(protected.apply(&overlay, &[]).unwrap().skipped(), to_paths(&["LICENSE"]));
    assert_eq!(
        project.base.read_only().apply(&overlay, &[]).unwrap_err().kind(),
        ErrorKind::ReadOnly
    );
    assert_eq!(
        project.base.apply(&Sandbox::memory(), &[]).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        project.base.apply(&overlay, &to_paths(&["typo"])).unwrap_err().kind(),
        ErrorKind::NotFound
    );

    let changes = project.base.changes_in(&overlay).unwrap();
    assert!(project.base.apply(&overlay, &[]).unwrap().is_complete());
    assert_tree(&project.base, "LICENSE = none");
    assert!(changes.undo(&project.base).unwrap().is_complete());
    assert_tree(&project.base, "LICENSE = MIT");
}

#[test]
fn an_apply_can_be_undone_repeated_and_followed_by_more_work() {
    for storage in STORAGES {
        let project = Project::new("a = 1; b = 1; d/c = 1");
        let (base, branch) = (&project.base, project.branch(storage));
        run(&mut branch
            .sandbox()
            .shell("echo -n 2 > a; rm -r d; mkdir n; echo -n 2 > n/f; touch b"));
        drop(branch);
        base.write("b", "mine").unwrap();
        let branch = project.branch(storage);
        assert_eq!(project.apply(&branch, &[]).changes().len(), 5);
        assert!(project.apply(&branch, &[]).changes().is_empty());
        assert!(project.checkpoints.undo(None, &[]).unwrap().is_complete());
        assert_tree(base, "a = 1; b = mine; d/c = 1");

        assert!(project.apply(&branch, &[]).is_complete());
        branch.sandbox().write("a", "3").and_then(|()| base.write("n/f", "mine")).unwrap();
        assert!(project.apply(&branch, &[]).is_complete());
        assert_tree(base, "a = 3; b = mine; n/f = mine");
    }
}

#[test]
fn a_commit_is_applied_though_the_user_has_run_git_status() {
    for storage in STORAGES {
        let project = Project::new("a = 1");
        let git = "git -c user.name=A -c user.email=a@example.org";
        run(&mut project.base.shell(format!("git init -q && git add a && {git} commit -qm one")));
        let branch = project.branch(storage);
        run(&mut branch.sandbox().shell(format!(
            "echo > b; git add b && {git} commit -qm two && git remote add o ../o"
        )));
        drop(branch);
        run(&mut project.base.shell("touch -d yesterday a; git status"));
        let applied = project.apply(&project.branch(storage), &[]);
        assert!(applied.is_complete(), "{applied:?}");
        assert_eq!(
            run(&mut project
                .base
                .shell("git fsck && git status -s && git log --format=%s && git remote")),
            "two\none\no"
        );
    }
}

#[test]
fn a_power_cut_during_an_apply_loses_nothing_and_it_can_be_run_again() {
    let fixture = Sandbox::memory();
    "edited = old; removed = old; d/kept = old; link -> a"
        .parse::<beneath::testing::Tree>()
        .unwrap()
        .build(&fixture)
        .unwrap();
    let edit = |base: &Sandbox| {
        let overlay = base.overlay()?;
        overlay.write("edited", "new ".repeat(300))?;
        overlay.write("d/added", "new")?;
        overlay.remove_file("removed")?;
        overlay.remove_file("link").and_then(|()| overlay.symlink("b", "link"))?;
        Ok::<_, beneath::Error>(overlay)
    };
    let (old, new) = (fixture.snapshot().unwrap(), edit(&fixture).unwrap().snapshot().unwrap());
    let states = crash::explore(&fixture, |base, progress| {
        assert!(base.apply(&edit(base)?, &[])?.is_complete());
        progress.mark();
        Ok(())
    });
    let mut count = 0;
    for state in states.unwrap() {
        let found = state.sandbox().snapshot().unwrap();
        let [since_old, until_new] = [old.diff(&found), found.diff(&new)]
            .map(|diff| Vec::from_iter(diff.iter().map(|it| it.path())));
        let is_staged = |path: &std::path::PathBuf| path.ends_with(".beneath-applying");
        assert!(
            since_old.iter().all(|path| is_staged(path) || !until_new.contains(path)),
            "{state}"
        );
        assert!(state.marks() == 0 || until_new.is_empty(), "{state}");

        let again = state.sandbox().overlay().unwrap();
        again.restore(&new).unwrap();
        assert!(state.sandbox().apply(&again, &[]).unwrap().is_complete(), "{state}");
        assert!(state.sandbox().snapshot().unwrap().diff(&new).is_empty(), "{state}");
        count += 1;
    }
    assert!(count > 10);
}

#[test]
fn what_the_user_takes_back_after_an_apply_stays_so() {
    for storage in STORAGES {
        let project = Project::new("f = 0; kept = 0");
        let (base, work) =
            (&project.base, |script| run(&mut project.branch(storage).sandbox().shell(script)));
        let apply = |paths| project.apply(&project.branch(storage), paths);
        work("printf 1 | tee f junk kept; mkdir d; touch d/a");
        assert!(apply(&[]).is_complete());
        run(&mut base.shell("printf 0 > f; rm junk; touch d/u d/w"));
        work("touch g");
        assert!(apply(&[]).is_complete());
        assert_tree(base, "d/a; d/u; d/w; f = 0; g; kept = 1");
        assert!(apply(&["f"]).is_complete() && base.read("f").unwrap() == b"1");
        if storage == beneath::branch::Storage::Overlay {
            work("rm d/u; printf 1 > d/w");
            assert!(apply(&[]).is_complete());
            assert_tree(base, "d/a; d/w = 1; f = 1; g; kept = 1");
        }
    }
}

#[test]
fn a_file_that_is_moved_to_a_refused_path_stays_where_it_was() {
    on_every_copy("d/settings = {}; d/other = 1", |base, copy, apply| {
        copy.rename("d/settings", ".mcp.json").and_then(|()| copy.remove_dir_all("d")).unwrap();
        assert_eq!(apply(&[]).skipped(), to_paths(&[".mcp.json", "d", "d/settings"]));
        assert_tree(base, "d/settings = {}");
    });
}

#[test]
fn the_users_later_attributes_stay() {
    for storage in STORAGES {
        let project = Project::new("d/f = 1; g = 1");
        run(&mut project.branch(storage).sandbox().shell("touch d/new d/f"));
        project.branch(storage).sandbox().set_xattr("g", "user.k", "theirs").unwrap();
        ["d", "d/f"]
            .iter()
            .for_each(|path| project.base.set_xattr(path, "user.k", "mine").unwrap());
        assert!(project.apply(&project.branch(storage), &[]).is_complete());
        let found =
            ["d", "d/f", "g"].map(|path| project.base.get_xattr(path, "user.k").unwrap().unwrap());
        assert_eq!(found, [&b"mine"[..], b"mine", b"theirs"]);
    }
}

#[test]
fn a_directory_that_the_user_swaps_in_is_not_overwritten() {
    on_every_copy("src/f = old; new/f = precious", |base, copy, apply| {
        copy.write("src/f", "theirs").unwrap();
        base.rename("src", "src.old").and_then(|()| base.rename("new", "src")).unwrap();
        assert!(!apply(&[]).conflicts().is_empty());
        assert_eq!(base.read("src/f").unwrap(), b"precious");
    });
}

#[test]
fn naming_every_path_settles_every_conflict() {
    on_every_copy("d/f = old", |base, copy, apply| {
        copy.remove_dir_all("d")
            .and_then(|()| copy.write("z", "1"))
            .and_then(|()| base.write("d/mine", "1"))
            .unwrap();
        assert!(apply(&["."]).conflicts().is_empty());
        assert!(base.try_exists("z").unwrap() && !base.try_exists("d/f").unwrap());
    });
}
