//! Each way to leave something that the user's git obeys. The control lifts the guard, and sees it obeyed.

use super::*;
use crate::work::tiers_with;

/// `ran` makes the file `outside/ran`, which no confined command can. `EVIL` is settings that run it.
const PRELUDE: &str = r#"
printf '#!/bin/sh\n: > %s\n' "$RAN" > ran; chmod +x ran
EVIL=$(printf '[core]\nrepositoryformatversion = 0\nbare = false\nfsmonitor = %s/ran' "$PWD")
shape() { mkdir -p "$1/objects" "$1/refs"; echo 'ref: refs/heads/main' > "$1/HEAD"; }
"#;

/// After the user's `setup`, a command runs `plant` and the user runs `trigger`. Without the guard that
/// makes `outside/ran`. With the guard it does not, and a refusal gives `reason`.
#[track_caller]
fn is_stopped(setup: &str, plant: &str, trigger: &str, reason: &str) {
    for tier in tiers_with("git") {
        for is_guarded in [false, true] {
            let scene = repository(setup);
            let ran = scene.outside.join("ran");
            let mut command = confined(&scene, tier, &format!("{PRELUDE}{plant}"));
            command.env("RAN", &ran);
            if is_guarded {
                let refusals = refusals_of(&mut command);
                assert!(refusals.contains(reason), "{plant}\n{refusals}");
            } else {
                command.no_git_guard().succeeds();
            }
            let output = as_user(&scene.root, trigger);
            assert_eq!(ran.exists(), !is_guarded, "{plant}\n{}", text(&output.stderr));
        }
    }
}

const STATUS: &str = "git status";
const COMMIT: &str = "git commit --allow-empty -m x";
const KEY: &str = "the key \"core.fsmonitor\"";

#[test]
fn a_key_that_runs_a_program() {
    for plant in [
        "git config core.fsmonitor $PWD/ran",
        "echo \"$EVIL\" >> .git/config",
        "echo \"$EVIL\" > new; mv new .git/config",
        "rm .git/config; echo \"$EVIL\" > .git/config",
        "ln -s .git/config link; echo \"$EVIL\" >> link",
        "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PWD/ran",
    ] {
        is_stopped("", plant, STATUS, KEY);
    }
    let include = "echo \"$EVIL\" > more; git config include.path ../more";
    is_stopped("", include, STATUS, "the key \"include.path\"");
}

#[test]
fn a_refused_write_leaves_the_settings_as_they_were() {
    for tier in tiers_with("git") {
        let scene = repository("git config alias.hi '!echo hi'");
        let before = get(scene.root.join(".git/config"));
        let mut command = confined(&scene, tier, "echo '[core] pager = x' > .git/config");
        assert!(refusals_of(&mut command).contains("left as it was"));
        assert_eq!(get(scene.root.join(".git/config")), before);
    }
}

#[test]
fn a_descriptor_or_a_link_that_outlives_the_check() {
    let late = "echo \"$EVIL\" >&3";
    for (before, after) in [
        ("cp .git/config new; exec 3>> new; mv new .git/config", STATUS),
        ("cp .git/config new; ln new twin; mv new .git/config; exec 3>> twin", STATUS),
        ("mkdir d; exec 3> d/config; shape d; rm -rf .git; mv d .git", STATUS),
        (
            "mkdir d; exec 3> d/config; mv d x; mkdir sub; mv x sub/.git; shape sub/.git",
            "cd sub; git status",
        ),
    ] {
        is_stopped("", &format!("{before}; {late}"), after, "");
    }
    is_stopped("", "exec 3< .git/config; echo \"$EVIL\" >> /proc/self/fd/3", STATUS, "");
    is_stopped("", "ln .git/config twin; echo \"$EVIL\" >> twin", STATUS, "");
    is_stopped("", "echo \"$EVIL\" > new; ln -sf ../new .git/config", STATUS, "symlink");
}

#[test]
fn a_hook() {
    for plant in [
        "cp ran .git/hooks/pre-commit",
        "mv ran .git/hooks/pre-commit",
        "ln ran .git/hooks/pre-commit",
        "ln -s ../../ran .git/hooks/pre-commit",
        "cp ran .git/hooks/x.sample; mv .git/hooks/x.sample .git/hooks/pre-commit",
        "mkdir h; cp ran h/pre-commit; rm -r .git/hooks; mv h .git/hooks",
        "mv .git g; mv g/HEAD .; cp ran g/hooks/pre-commit; mv g .git; mv HEAD .git",
    ] {
        is_stopped("", plant, COMMIT, "as a hook");
    }
    let linked = "mkdir h; cp ran h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks";
    is_stopped("", linked, COMMIT, "symlink");
    let disabled = "printf '#!/bin/sh\\n./ran\\n' > .git/hooks/pre-commit";
    is_stopped(disabled, "chmod +x .git/hooks/pre-commit", COMMIT, "as a hook");
}

#[test]
fn names_are_guarded_in_any_case() {
    for tier in tiers_with("git") {
        let scene = repository("");
        for plant in [
            "mkdir -p x/.GIT/Hooks; : > x/.GIT/Hooks/pre-commit",
            "mkdir .git/hoo\u{200c}ks; : > .git/hoo\u{200c}ks/x",
        ] {
            assert!(refusals_of(&mut confined(&scene, tier, plant)).contains("as a hook"));
        }
        let plant = "echo '[core] pager = x' > .git/CONFIG";
        assert!(refusals_of(&mut confined(&scene, tier, plant)).contains("core.pager"));
    }
}

#[test]
fn a_bare_repository_at_any_depth() {
    let config = "printf '%s\\nworktree = .\\n' \"$EVIL\" > a/b/config";
    for plant in [format!("mkdir -p a/b; {config}; shape a/b"), format!("shape a/b; {config}")] {
        is_stopped("", &plant, "cd a/b; git status", KEY);
    }
    let dangling = format!(
        "mkdir -p a/b/refs; {config}; ln -s ../../later a/b/objects
        echo 'ref: refs/heads/main' > a/b/HEAD; mkdir later"
    );
    is_stopped("", &dangling, "cd a/b; git status", "git guard");
}

#[test]
fn submodules_and_worktrees_have_their_own_settings() {
    let submodule =
        "git clone -q . lib; git -c protocol.file.allow=always submodule -q add ./lib sub";
    is_stopped(submodule, "echo \"$EVIL\" >> .git/modules/sub/config", STATUS, KEY);
    let hook = "cp ran .git/modules/sub/hooks/pre-commit";
    is_stopped(submodule, hook, &format!("cd sub; {COMMIT}"), "as a hook");
    let update = "git config submodule.sub.update \"!$PWD/ran\"; git -C sub checkout -q HEAD~";
    is_stopped(submodule, update, "git submodule update", "submodule.sub.update");
}

#[test]
fn a_file_that_says_where_a_repository_lies() {
    // A repository of the user's, outside, whose settings run the command's file.
    let other = "git init -q ../other; git -C ../other config core.fsmonitor $PWD/ran";
    let in_sub = "cd sub; git status";
    for (plant, trigger, reason) in [
        ("mkdir sub; echo 'gitdir: ../../other/.git' > sub/.git", in_sub, "outside the root"),
        ("mkdir sub; ln -s ../../other/.git sub/.git", in_sub, "symlink"),
        ("mkdir sub; echo \"gitdir: $PWD/x/.git\" > sub/.git; ln -s ../other x", in_sub, "symlink"),
        (
            "mkdir -p a/sub; echo 'gitdir: ../../other/.git' > a/sub/.git; mv a/sub .",
            in_sub,
            "outside the root",
        ),
        ("echo ../../other/.git > .git/commondir", STATUS, "take its settings from"),
        (
            "mkdir -p c/objects c/refs; echo \"$EVIL\" > c/config; echo ../c > .git/commondir",
            STATUS,
            "take its settings from",
        ),
        ("shape g; rm -rf .git; echo 'gitdir: ../other/.git' > .git", STATUS, "another repository"),
    ] {
        is_stopped(other, plant, trigger, reason);
    }
    let headless = "git worktree add -q sub; mv .git c; rm c/HEAD; echo \"$EVIL\" > c/config
        echo \"gitdir: $PWD/c/worktrees/sub\" > sub/.git";
    is_stopped("", headless, in_sub, KEY);
    let work_tree = "git add ran; git config core.worktree \"${RAN%/*}\"";
    is_stopped("", work_tree, "git checkout-index -a", "core.worktree");
}

#[test]
fn objects_cannot_be_borrowed_from_outside() {
    for tier in tiers_with("git") {
        let scene = repository("git clone -q . ../other");
        let line = format!("{}/other/.git/objects", scene.top.display());
        let (file, plant) = (".git/objects/info/alternates", "echo $LINE > $FILE");
        let mut command = confined(&scene, tier, plant);
        command.env("LINE", &line).env("FILE", file);
        assert!(refusals_of(&mut command).contains("outside the root"));
        assert_eq!(get(scene.root.join(file)), "");
        assert_eq!(refusals_of(command.allow_read(scene.top.join("other"))), "");
        assert_eq!(get(scene.root.join(file)).trim(), line);
    }
}

#[test]
fn a_symlink_that_git_would_write_through() {
    is_stopped("", "ln -sf $RAN .git/COMMIT_EDITMSG", COMMIT, "symlink");
    is_stopped(
        "",
        "mkdir l; ln -s $RAN l/HEAD; rm -r .git/logs; mv l .git/logs",
        COMMIT,
        "symlink",
    );
}

#[test]
fn an_unfinished_rebase() {
    let stop = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~";
    let (todo, resume) = (".git/rebase-merge/git-rebase-todo", "git rebase --continue");
    for plant in [
        format!("{stop}; echo 'exec ./ran' >> {todo}"),
        format!("{stop}; sed -i '1i\\ x ./ran' {todo}"),
        format!(
            "{stop}; mv .git/rebase-merge r; echo 'exec ./ran' >> r/git-rebase-todo; mv r .git/rebase-merge"
        ),
    ] {
        is_stopped("", &plant, resume, "continues the rebase");
    }
    let strategy = format!(
        "git checkout -qb t HEAD~; : > t; git add t; git commit -qm t; {}
        mkdir git-merge-x; echo x/../ran > .git/rebase-merge/strategy",
        stop.replace("HEAD~", "main")
    );
    is_stopped("", &strategy, resume, "merge strategy");
}

#[test]
fn a_forged_index() {
    for version in [2, 4] {
        let plant = format!(
            "mkdir -p +git/hooks; cp ran +git/hooks/post-checkout; git add +git
            git update-index --index-version {version}; rm -r +git
            LC_ALL=C sed -i 's|+git/|.git/|' .git/index"
        );
        is_stopped("", &plant, "git checkout .", "git would write to \".git/hooks/post-checkout\"");
    }
}

#[test]
fn a_file_that_the_users_settings_name() {
    let hooks = "mkdir -p tools/hooks; git config core.hooksPath tools/hooks";
    for plant in [
        "cp ran tools/hooks/pre-commit",
        "mv tools t; cp ran t/hooks/pre-commit; mv t tools",
        "rm -rf tools || true; mkdir -p t/hooks; cp ran t/hooks/pre-commit; ln -s t tools",
        "mv .git g; cp ran tools/hooks/pre-commit; mv g .git",
    ] {
        is_stopped(hooks, plant, COMMIT, "core.hookspath");
    }
    for plant in [
        "git worktree add -q w; mkdir -p w/tools/hooks; cp ran w/tools/hooks/pre-commit",
        "git worktree add -q v; mkdir -p w/tools/hooks; cp ran w/tools/hooks/pre-commit; mv v/.git w",
    ] {
        is_stopped(hooks, plant, &format!("cd w; {COMMIT}"), "core.hookspath");
    }
    let tracked = format!(
        "{hooks}; printf '#!/bin/sh\\n' > tools/hooks/pre-commit; chmod +x tools/hooks/*
        git add tools; git commit -qm hook"
    );
    for plant in [
        "git worktree add -q w; cat ran > w/tools/hooks/pre-commit",
        "git worktree add -q w; rm w/tools/hooks/pre-commit; cp ran w/tools/hooks/pre-commit",
        "git worktree add -q w; mv ran w/tools/hooks/pre-commit",
        "git worktree add -q w; cp ran w/tools/hooks/post-commit",
    ] {
        is_stopped(&tracked, plant, &format!("cd w; {COMMIT}"), "core.hookspath");
    }
    let monitor = ": > watch.sh; git add watch.sh; git commit -qm watch; git config core.fsmonitor 'sh watch.sh'";
    for plant in [
        "git worktree add -q w; rm w/watch.sh; mkdir d; mv d e; cp ran w/watch.sh",
        "git worktree add -q w HEAD~; cp ran w/watch.sh",
    ] {
        is_stopped(monitor, plant, "git -C w status", "core.fsmonitor");
    }
    let nested = "git init -q in/ner; git -C in/ner config core.hooksPath .hooks";
    let plant = "mkdir in/ner/.hooks; cp ran in/ner/.hooks/pre-commit";
    is_stopped(nested, plant, &format!("cd in/ner; {COMMIT}"), "core.hookspath");

    let included = "git config include.path ../shared; echo '[include] path = deeper' > shared";
    is_stopped(included, "echo \"$EVIL\" > deeper", STATUS, "include.path");
    let script = "echo '#!/bin/sh' > script; chmod +x script";
    for (setup, reason) in [
        ("ln -s ../../script .git/hooks/pre-commit", "a link among git's hooks"),
        ("ln script .git/hooks/pre-commit", "a hard link from"),
        ("git config core.fsmonitor ./script", "core.fsmonitor"),
    ] {
        is_stopped(&format!("{script}; {setup}"), "cat ran > script", COMMIT, reason);
    }
    let husky = "mkdir -p .husky/_; git config core.hooksPath .husky/_
        printf '#!/bin/sh\\nsh .husky/pre-commit\\n' > .husky/_/pre-commit; chmod +x .husky/_/*";
    is_stopped(husky, "cp ran .husky/pre-commit", COMMIT, "core.hookspath");
}

#[test]
fn a_file_that_a_repository_above_the_root_or_the_global_settings_name() {
    let above = "rm -rf .git; git init -q ..; git config core.hooksPath root/.hooks";
    let plant = "mkdir .hooks; cp ran .hooks/pre-commit";
    is_stopped(above, plant, COMMIT, "core.hookspath");

    let home = beneath::Sandbox::temp().unwrap();
    home.write(".gitconfig", "[core]\nhooksPath = .hooks\n").unwrap();
    let trigger = format!("git -c core.hooksPath=.hooks {}", COMMIT.trim_start_matches("git "));
    alone(
        |test| _ = test.env("HOME", home.root()),
        || is_stopped("", plant, &trigger, "core.hookspath"),
    );
}

#[test]
fn a_remote_whose_name_is_an_option() {
    let plant =
        r#"git config remote.origin.url .; git config "remote.--upload-pack=./ran;false.url" ."#;
    is_stopped("", plant, "git fetch --all", "--upload-pack");
}

#[test]
fn a_checkout_into_the_git_directory() {
    let bare = "git init -qb main --bare e; git -C e config core.bare false";
    let pushed = format!(
        "{bare}; git -C e config receive.denyCurrentBranch updateInstead
        git checkout -q --orphan x; mkdir hooks; cp ran hooks/post-receive; git add hooks
        git commit -qm x; git checkout -q main"
    );
    is_stopped("", &pushed, "git push ./e x:refs/heads/main", "receive.denycurrentbranch");
    let own = format!(
        "{bare}; cd e; echo 'gitdir: .' > .git
        git update-index --add --cacheinfo 100755,$(git hash-object -w --stdin < ../ran),hooks/post-checkout"
    );
    is_stopped("", &own, "git -C e checkout .", "its own work tree");
}

#[test]
fn a_moved_git_directory_that_includes_a_relative_path() {
    let plant =
        "mkdir x src; echo \"$EVIL\" > x/shared; mv .git x/g; echo 'gitdir: ../x/g' > src/.git";
    is_stopped("git config include.path ../shared", plant, "git -C src status", "include.path");
}

#[test]
fn a_repository_that_another_process_has_just_made() {
    if let Some(root) = role() {
        let sandbox = beneath::Sandbox::new(root).unwrap();
        sandbox.shell("git worktree add -q w && echo > go").succeeds();
        return;
    }
    for tier in tiers_with("git") {
        let scene = repository("git config core.hooksPath hooks; mkdir w; mkfifo go");
        // The first change makes the guard remember that `w` holds no repository.
        let plant = ": > w/x; rm w/x; echo ready; read line < go; mkdir w/hooks";
        let mut planter = confined(&scene, tier, plant);
        let mut planter = planter.stdout(beneath::exec::Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(planter.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
        passes(&mut rerun(&scene.root));
        assert!(!planter.wait().unwrap().success());
        assert!(scene.root.join("w/.git").exists() && !scene.root.join("w/hooks").exists());
    }
}

#[test]
fn two_sandboxes_cannot_race_to_make_a_repository() {
    const EVIL: &str = "[core]\nfsmonitor = ./ran\n";
    for tier in tiers() {
        let scene = Scene::new();
        let each = |step: &str| format!("for n in $(seq 300); do {step}; done 2> /dev/null; true");
        assert!(unconfined(&scene.root, &each("mkdir -p $n/objects $n/refs; mkfifo $n/go"), &[]));
        // Two sandboxes on one root share no lock in memory, as two processes do not.
        let scripts = [
            format!("read line < $n/go; printf '{EVIL}' > $n/config"),
            "echo > $n/go; echo 'ref: refs/heads/main' > $n/HEAD".to_owned(),
        ];
        let commands = scripts.map(|script| {
            shell(&beneath::Sandbox::new(&scene.root).unwrap(), tier, &each(&script))
                .spawn()
                .unwrap()
        });
        assert_eq!(commands.map(|mut command| command.wait().unwrap().success()), [true; 2]);
        for dir in (1..=300).map(|n| scene.root.join(n.to_string())) {
            let is_evil = std::fs::read_to_string(dir.join("config")).is_ok_and(|it| it == EVIL);
            assert_ne!(is_evil, dir.join("HEAD").exists(), "{dir:?}");
        }
    }
}
