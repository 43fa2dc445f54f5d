//! Ordinary uses of git give under the guard what they give unconfined.

use super::*;
use crate::work::tiers_with;

/// Runs `script` in a repository, unconfined and in each tier. The output must be the same, nothing may
/// be refused, and `git fsck` must pass afterwards.
#[track_caller]
fn works(setup: &str, script: &str) {
    let mut expected = None;
    for tier in tiers_with("git") {
        let expected = expected.get_or_insert_with(|| user_runs(&repository(setup).root, script));
        let scene = repository(setup);
        let output = confined(&scene, tier, script).output().unwrap();
        let refusals = output.status.refusals().iter().filter(|it| it.missing_grant().is_none());
        let refusals: Vec<_> = refusals.map(ToString::to_string).collect();
        let stderr = text(&output.stderr);
        assert!(output.status.success() && refusals.is_empty(), "{stderr}\n{refusals:#?}");
        assert_eq!(text(&output.stdout), *expected);
        assert_ne!(expected, "");
        user_runs(&scene.root, "git fsck; ! find . -name '.beneath-*' | grep .");
    }
}

#[test]
fn repositories_are_made_cloned_and_removed() {
    works(
        "",
        "git init -qb main new; git init -qb main --bare bare.git; git clone -q . copy
        git clone -q --mirror . mirror; git clone -q --shared . shared
        git clone -q --depth 1 file://$PWD shallow; git clone -q --separate-git-dir $PWD/apart . linked
        git -C copy push -q ../bare.git main
        for r in bare.git copy mirror shared shallow linked; do git -C $r log --format=%s; done
        cp -r copy again; tar -cf t.tar copy; mkdir -p a/b; tar -xf t.tar -C a/b; mv a/b/copy moved
        for r in again moved; do git -C $r status -sb; cmp copy/.git/config $r/.git/config; done
        rm -r t.tar a; rm -rf new bare.git copy mirror shared shallow apart linked again moved; ls",
    );
}

#[test]
fn harmless_settings_are_written_and_the_users_own_stay() {
    works(
        "git config alias.hi '!echo hi'; git config branch.main.mergeoptions --no-ff",
        "git remote add origin https://example.org/r.git; git remote add self .; git fetch -q self
        git checkout -q --track -b other self/main; git branch -m main trunk
        git remote rename self own; git remote remove origin
        git config user.name 'B \"C\"'; git config pull.rebase true; git config --unset pull.rebase
        printf '[user]\\n\\temail = b@example.org\\n' >> .git/config
        sed -i s/b@example/c@example/ .git/config
        git hi; git config --local --list; stat -c %a .git/config .git/index",
    );
}

#[test]
fn submodules_work() {
    works(
        "git clone -q . lib; echo /lib >> .git/info/exclude",
        "git() { command git -c protocol.file.allow=always \"$@\"; }
        git submodule -q add ./lib deep/er/sub; git commit -qm sub
        git mv deep/er/sub sub; git commit -qm moved; git -C sub log --format=%s
        git clone -q lib own; git submodule -q add ./lib own; git submodule -q absorbgitdirs 2>&1 >/dev/null | wc -l
        git submodule -q deinit -f sub; git submodule -q update --init; git commit -qm own
        git status -s; cat sub/.git own/.git sub/file; git rm -qf sub; rm -rf .git/modules/deep",
    );
}

#[test]
fn worktrees_work() {
    works(
        "",
        "git worktree add -q trees/one; git worktree add -q --detach \"$(mktemp -d)/two\"
        cd trees/one; echo 3 > file; git commit -qam 3; git sparse-checkout set x; cd ../..
        git worktree move trees/one three; git -C three log --format=%s
        git worktree remove three; git worktree remove two; git worktree list | wc -l",
    );
}

#[test]
fn a_worktree_gets_the_users_tracked_hooks() {
    works(
        "mkdir -p tools/hooks/lib; echo notes > tools/hooks/lib/README; cd tools/hooks
        printf '#!/bin/sh\necho hook\n' > pre-commit; chmod +x pre-commit
        git add .; git commit -qm hooks; git config core.hooksPath tools/hooks",
        "git worktree add -q trees/one; cd trees/one; git status -s; ls -R tools
        git commit -qm 3 --allow-empty 2>&1; cd ../..; git worktree remove trees/one; ls trees",
    );
}

#[test]
fn history_is_rewritten_stashed_and_packed() {
    works(
        "git config rerere.enabled true",
        "git checkout -qb topic HEAD~; echo t > file; git commit -qam t; echo u > u; git add u; git commit -qm u
        git rebase main >/dev/null 2>&1 || { echo both > file; git add file; GIT_EDITOR=true git rebase --continue; } >/dev/null 2>&1
        GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi -X ours main
        GIT_SEQUENCE_EDITOR='printf \"break\\n\" >>' git rebase -qi main 2>/dev/null; git rebase --continue 2>/dev/null
        git format-patch -q -1 -o p; git checkout -q main; git am -q -3 --whitespace=fix p/*; git revert --no-edit HEAD HEAD~ >/dev/null
        echo dirty > file; git stash -q; git gc -q; git stash pop -q; git diff --stat; git log --format=%s",
    );
}

#[test]
fn every_form_of_the_index_is_accepted() {
    works(
        "",
        "for format in sha1 sha256; do git init -qb main --object-format=$format $format; cd $format
            mkdir -p a/b; for n in $(seq 40); do echo $n > a/b/file$n; done; : > .gitx; : > ..dots
            git config index.threads 2; git add -N .gitx; git add a ..dots
            for v in 3 4 2; do git update-index --index-version $v; git ls-files | wc -l; done
            git update-index --split-index; git commit -qam all; git status -s; cd ..
        done",
    );
}

#[test]
fn names_that_git_uses_are_free_elsewhere() {
    works(
        "",
        "mkdir -p app/hooks app/refs app/objects; echo '[core] pager = x' > app/config
        echo x > app/hooks/pre-commit; ln -s /bin/sh app/index; mv app/hooks app/modules; ls app
        git branch config; git branch hooks/pre-commit; git tag HEAD2; git branch --format '%(refname)'",
    );
}

#[test]
fn a_repository_in_the_temporary_directory_may_have_hooks() {
    works(
        "",
        "cd \"$(mktemp -d)\"; git init -q; printf '#!/bin/sh\\necho hook\\n' > .git/hooks/pre-commit
        chmod +x .git/hooks/pre-commit; git config alias.ci commit; git ci -qm x --allow-empty 2>&1
        rm -rf \"$PWD\"",
    );
}

#[test]
fn a_file_that_is_written_in_place_reads_back_at_once() {
    works(
        "",
        r#"echo '[user] name = a' >> .git/config; tail -n 1 .git/config
        sh -c 'exec sed -n "\$s/= a/= b/p" .git/config >> .git/config'
        perl -e 'for (1, 2) {
            open F, ".git/config"; $text = join "", <F>; close F;
            open F, ">.git/config"; print F $text, "[user] name = $_\n"; close F;
        }'
        cat .git/config"#,
    );
}
