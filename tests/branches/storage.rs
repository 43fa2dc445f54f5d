//! What a branch shows to file calls and commands, and how it is kept.

use std::os::unix::fs::{FileExt, MetadataExt};

use beneath::branch::{Branch, Storage};
use beneath::exec::Tier;
use beneath::testing::assert_tree;
use beneath::{ErrorKind, Policy, Sandbox};

use crate::{Project, STORAGES, TIERS, run};

#[test]
fn commands_and_file_calls_see_one_tree_and_the_base_is_untouched() {
    for (storage, tier) in
        STORAGES.into_iter().flat_map(|storage| TIERS.map(|tier| (storage, tier)))
    {
        let project = Project::new("src/deep/a = 1; src/b = 2; lib/c = 3; gone = 4");
        let branch = project.branch(storage);
        let ws = branch.sandbox();
        ws.write("note", "from a call").unwrap();
        ws.rename("lib", "moved").unwrap();
        let script = "rm gone; python3 -c 'import os; os.rename(\"src\", \"new\")'; echo -n 5 >> new/b; cat note; echo; pwd -P";
        let output = run(ws.shell(script).tier(tier));
        let has_own_path = storage == Storage::Overlay || tier == Tier::Namespaces;
        assert_eq!(
            output == format!("from a call\n{}", project.base.root().display()),
            has_own_path,
            "{output}"
        );
        assert_tree(ws, "moved/c = 3; new/b = 25; new/deep/a = 1; note = from a call");

        let mut session = ws.session();
        session.defaults().tier(tier).no_git_guard().no_settings_guard();
        run(&mut session.shell("echo -n 6 > ~/f"));
        run(&mut session.shell("mv ~/f note"));
        assert_eq!(ws.read("note").unwrap(), b"6");
        assert_tree(&project.base, "gone = 4; lib/c = 3; src/b = 2; src/deep/a = 1");
    }
}

#[test]
fn hard_links_stay_together_as_they_do_in_place() {
    let tree = "a = 1; d/a2 => a; d/a3 => a; b = 1; b2 => b; c = 1; e/c2 => c; f = 1; f2 => f";
    let script = "rm d/a3; printf 2 >> a; mv b moved; printf 2 >> b2; mv e e2; printf 2 >> c
        ln f f3; chmod 600 f3; printf 2 >> f3; cat d/a2 moved e2/c2 f2; stat -c %h%a d/a2 b2 c f2";
    for tier in TIERS {
        let (project, in_place) = (Project::new(tree), Project::new(tree));
        let branch = project.branch(Storage::Overlay);
        let outputs = [branch.sandbox(), &in_place.base].map(|ws| run(ws.shell(script).tier(tier)));
        assert!(outputs[0] == outputs[1] && outputs[0].starts_with("12121212"), "{outputs:?}");
        assert!(project.apply(&branch, &[]).is_complete());
        let [applied, expected] = [&project, &in_place].map(|it| it.base.snapshot().unwrap());
        assert_eq!(applied.diff(&expected).to_string(), "");
    }

    let project = Project::new(tree);
    let branch = project.branch(Storage::Overlay);
    let ws = branch.sandbox();
    ws.write("a", "2").and_then(|()| ws.hard_link("b", "b3")).unwrap();
    ws.write("b3", "2").and_then(|()| ws.rename("e", "e2")).unwrap();
    ws.write("c", "2").and_then(|()| ws.set_xattr("f", "user.note", "2")).unwrap();
    assert_eq!(["d/a2", "b2", "e2/c2"].map(|path| ws.read(path).unwrap()), [b"2"; 3]);
    assert_eq!(ws.get_xattr("f2", "user.note").unwrap().unwrap(), b"2");
}

#[test]
fn no_process_is_left_in_a_directory_that_a_rename_has_copied() {
    for tier in TIERS {
        let project = Project::new("d/sub/a = 1");
        let branch = project.branch(Storage::Overlay);
        let script = "(cd d/sub; LC_ALL=C mv ../../d ../../e 2>&1 | grep -o busy; ls); mv d e; cd e; mv ../e ../f; ls";
        assert_eq!(run(branch.sandbox().shell(script).tier(tier)), "busy\na\nsub");
    }
}

#[test]
fn a_file_that_the_user_deletes_while_the_branch_changes_it_is_a_conflict() {
    for storage in STORAGES {
        let project =
            Project::new("edited = 1; remade = 1; replaced = 1; saved = 1; old = 1; tree/f = 1");
        let branch = project.branch(storage);
        let ws = branch.sandbox();
        let script = "echo 2 >> edited; sed -i s/1/2/ replaced; rm remade; echo 2 > remade
            mv old moved; echo 2 >> moved; echo 2 > new";
        run(&mut ws.shell(script));
        ws.write_atomic("saved", "2").and_then(|()| ws.remove_dir_all("tree")).unwrap();
        ws.create_dir("tree").and_then(|()| ws.write("tree/f", "2")).unwrap();
        let deleted = ["edited", "remade", "replaced", "saved", "tree/f"];
        deleted.iter().for_each(|path| project.base.remove_file(path).unwrap());
        let other = Branch::open(&project.base, "fix").unwrap();
        assert_eq!(project.apply(&other, &[]).conflicts(), crate::to_paths(&deleted));
    }
}

#[test]
fn a_branch_keeps_the_rules_and_no_grant_reaches_its_storage() {
    for (storage, tier) in
        STORAGES.into_iter().flat_map(|storage| TIERS.map(|tier| (storage, tier)))
    {
        let project = Project::new(".env = TOKEN; a = 1");
        let base = project.base.restrict(Policy::new().deny(".env")).unwrap();
        let branch = Branch::open_with(&base, "fix", storage).unwrap();
        assert_eq!(branch.sandbox().read(".env").unwrap_err().kind(), ErrorKind::PolicyDenied);
        assert_eq!(run(branch.sandbox().shell("cat .env a 2>/dev/null; true").tier(tier)), "1");

        let state = std::env::var("XDG_STATE_HOME").unwrap();
        let mut list = project.base.shell("ls $1/beneath/branches 2>&1; true");
        assert!(run(list.arg(&state).allow_read(&state).tier(tier)).contains("Permission denied"));
        assert!(std::fs::read_dir(format!("{state}/beneath/branches")).unwrap().count() > 0);
    }
}

#[test]
fn a_branch_lasts_is_shared_while_open_and_can_be_removed() {
    for storage in STORAGES {
        let project = Project::new("a = 1");
        project.branch(storage).sandbox().write("a", "2").unwrap();
        project.base.write("later", "3").unwrap();
        let (first, second) = (
            Branch::open(&project.base, "fix").unwrap(),
            Branch::open(&project.base, "fix").unwrap(),
        );
        assert_eq!(first.storage(), storage);
        assert_eq!(first.sandbox().try_exists("later").unwrap(), storage == Storage::Overlay);
        assert!(!second.sandbox().try_exists("shared").unwrap());
        first.sandbox().write("shared", "4").unwrap();
        drop(first);
        assert_eq!(run(&mut second.sandbox().shell("cat a shared")), "24");

        assert_eq!(
            Branch::remove(&project.base, "fix").unwrap_err().kind(),
            ErrorKind::ResourceBusy
        );
        drop(second);
        assert_eq!(Branch::list(&project.base).unwrap(), ["fix"]);
        Branch::remove(&project.base, "fix").unwrap();
        assert_eq!(Branch::remove(&project.base, "fix").unwrap_err().kind(), ErrorKind::NotFound);
        assert_tree(project.branch(storage).sandbox(), "a = 1; later = 3");
    }
}

#[test]
fn unusable_names_and_bases_are_refused() {
    let project = Project::new("a = 1");
    for name in ["", "..", "a/b", ".hidden", "-x", "é", &"n".repeat(101)] {
        assert_eq!(
            Branch::open(&project.base, name).unwrap_err().kind(),
            ErrorKind::InvalidInput,
            "{name}"
        );
    }
    let branch = project.branch(Storage::Overlay);
    let mounted = project.base.mount("m", Sandbox::temp().unwrap()).unwrap();
    for base in [&Sandbox::memory(), branch.sandbox(), &mounted] {
        assert_eq!(Branch::open(base, "x").unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

/// The record of a copy in which `a` started as an empty file with mode 644.
const VERSION_1: &[u8] = include_bytes!("history-v1");

#[test]
fn version_1_of_a_branch_opens_and_damage_is_reported() {
    let project = Project::new("a = ");
    project.base.set_permissions("a", beneath::Permissions::from_mode(0o644)).unwrap();
    let branch = project.branch(Storage::Copy);
    let tree = std::path::PathBuf::from(run(branch
        .sandbox()
        .shell("echo new > a; pwd -P")
        .tier(Tier::Landlock)));
    drop(branch);
    let history = tree.with_file_name("history");
    // The rest of the record depends on the owner of the files.
    assert_eq!(std::fs::read(&history).unwrap()[..60], VERSION_1[..60]);
    for (index, kind) in
        [(15, ErrorKind::Unsupported), (20, ErrorKind::InvalidData), (0, ErrorKind::InvalidData)]
    {
        let mut changed = VERSION_1.to_vec();
        changed[index] += 1;
        std::fs::write(&history, changed).unwrap();
        assert_eq!(Branch::open(&project.base, "fix").unwrap_err().kind(), kind);
    }
    std::fs::write(&history, VERSION_1).unwrap();
    assert!(project.apply(&project.branch(Storage::Copy), &[]).is_complete());
    assert_eq!(project.base.read("a").unwrap(), b"new\n");
}

#[test]
fn a_copy_keeps_holes_times_links_and_attributes() {
    let (from, to) = (Sandbox::temp().unwrap(), Sandbox::temp().unwrap());
    "d/sub/a = 1; d/link -> ../../outside"
        .parse::<beneath::testing::Tree>()
        .unwrap()
        .build(&from)
        .unwrap();
    from.hard_link("d/sub/a", "d/b").unwrap();
    from.set_xattr("d/b", "user.note", "kept").unwrap();
    std::fs::File::create(from.root().join("d/sparse"))
        .unwrap()
        .write_all_at(b"end", 1 << 30)
        .unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(from.root().join("d/socket")).unwrap();
    from.set_permissions("d/sub", beneath::Permissions::from_mode(0o500)).unwrap();
    assert_eq!(from.copy_dir_all("d", &to, "copy").unwrap(), crate::to_paths(&["socket"]));

    let [before, after] = [from.subdir("d").unwrap(), to.subdir("copy").unwrap()];
    assert_eq!(before.snapshot().unwrap().diff(&after.snapshot().unwrap()).len(), 1);
    for path in [".", "sub", "sub/a", "link", "sparse"] {
        let [old, new] =
            [&before, &after].map(|side| side.root().join(path).symlink_metadata().unwrap());
        assert_eq!(
            (old.modified().unwrap(), old.mode()),
            (new.modified().unwrap(), new.mode()),
            "{path}"
        );
        assert!(new.blocks() < 1000);
    }
    assert_eq!(from.copy_dir_all("d", &to, "copy").unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(
        from.copy_dir_all("d", &from, "d/inside").unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn a_tree_with_a_mount_in_it_is_copied() {
    crate::host::in_subprocess(&["unshare", "--mount", "--map-root-user"], || {
        let project = Project::new("a volume/");
        let mut mount = std::process::Command::new("mount");
        assert!(
            mount
                .args(["-t", "tmpfs", "none"])
                .arg(project.base.root().join("a volume"))
                .status()
                .unwrap()
                .success()
        );
        project.base.write("a volume/log", "1").unwrap();
        let branch = Branch::open(&project.base, "fix").unwrap();
        assert_eq!(
            (branch.storage(), &*branch.sandbox().read("a volume/log").unwrap()),
            (Storage::Copy, &b"1"[..])
        );
        rustix::mount::unmount(
            project.base.root().join("a volume"),
            rustix::mount::UnmountFlags::DETACH,
        )
        .unwrap();
    });
}
