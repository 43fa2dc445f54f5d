//! Commits in a branch, beside the user's own.

use beneath::Sandbox;
use beneath::branch::Storage;

use crate::{Project, STORAGES, run};

fn git(ws: &Sandbox, script: &str) -> String {
    let git = "git() { command git -c user.name=A -c user.email=a@example.org \"$@\"; }";
    run(&mut ws.shell(format!("set -e; {git}; {script}")))
}

fn repository(setup: &str) -> Project {
    let project = Project::new("a = 1; b = 1");
    git(&project.base, &format!("git init -qb main; git add .; git commit -qm init; {setup}"));
    project
}

const LOG: &str = "git fsck --no-dangling; git log --format=%s";

#[test]
fn an_applied_commit_is_undone_unless_the_user_has_built_on_it() {
    for (storage, later, expected) in STORAGES.into_iter().flat_map(|storage| {
        [
            (":", "init"),
            ("git tag kept", "init"),
            ("git commit -qm mine --allow-empty", "mine\nagent\ninit"),
        ]
        .map(|(later, expected)| (storage, later, expected))
    }) {
        let project = repository("git gc -q; git worktree add -q --detach w");
        let branch = project.branch(storage);
        git(branch.sandbox(), "echo 2 > a; git commit -qam agent");
        assert!(project.apply(&branch, &[]).is_complete());
        git(&project.base, later);
        let undone = project.checkpoints.undo(None, &[]).unwrap();
        assert_eq!(git(&project.base, LOG), expected, "{later}");
        assert_eq!(undone.is_complete(), expected == "init", "{later}");
    }
}

#[test]
fn a_commit_in_a_reopened_branch_does_not_revert_the_users() {
    for setup in [":", "git gc -q"] {
        let project = repository(setup);
        let in_branch = |script| git(project.branch(Storage::Overlay).sandbox(), script);
        in_branch("touch a; git status");
        git(&project.base, "echo > one; git add one; git commit -qm one");
        assert_eq!(in_branch("git status -s; git log --format=%s"), "one\ninit");

        git(&project.base, setup);
        in_branch("echo 2 > a; git add a");
        git(&project.base, "echo > two; git add two; git commit -qm two");
        assert_eq!(
            in_branch("git commit -qm agent; git show --name-only --format=%s"),
            "agent\n\na"
        );
    }
}

#[test]
fn a_commit_in_a_nested_repository_does_not_revert_the_users() {
    let project = repository("git clone -q . lib");
    let in_branch = |script| git(project.branch(Storage::Overlay).sandbox(), script);
    in_branch("cd lib; echo 2 > a; git add a");
    git(&project.base, "cd lib; echo > new; git add new; git commit -qm mine");
    assert_eq!(in_branch("cd lib; git commit -qm agent; git show --name-only --format="), "a");
}

#[test]
fn when_both_have_committed_the_users_commit_stays() {
    for storage in STORAGES {
        let project = repository(":");
        let branch = project.branch(storage);
        git(branch.sandbox(), "echo 2 > a; git commit -qam agent; git branch one");
        git(&project.base, "echo 2 > b; git commit -qam mine");
        assert!(!project.apply(&branch, &[]).conflicts().is_empty());

        assert!(project.apply(&branch, &[".git/refs/heads/one"]).is_complete());
        assert_eq!(git(&project.base, &format!("{LOG} one")), "agent\ninit");

        git(branch.sandbox(), "git branch two");
        let applied = project.apply(&branch, &["."]);
        assert!(applied.skipped().contains(&".git/refs/heads/main".into()), "{applied:?}");
        let script = format!("{LOG}; git status -s; git log --format=%s two");
        assert_eq!(git(&project.base, &script), "mine\ninit\n M a\nagent\ninit");
    }
}
