//! `no_escaping_symlinks`.

use std::cell::Cell;
use std::path::Path;

use beneath::Sandbox;
use beneath::testing::{Op, assert_tree, strategies};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::churn::during;
use crate::properties::check;
use crate::{assert_fails, on_each_backend, planted};

/// Whether the kernel, following any link in the tree, would leave it.
fn has_escaping_link(ws: &Sandbox) -> bool {
    let root = std::fs::File::open(ws.root()).unwrap();
    let escapes = |path: &Path| loop {
        match rustix::fs::openat2(&root, path, OFlags::PATH, Mode::empty(), ResolveFlags::BENEATH) {
            Err(Errno::AGAIN) => {}
            opened => break opened.err() == Some(Errno::XDEV),
        }
    };
    ws.walk(".").unwrap().any(|entry| escapes(entry.unwrap().path()))
}

#[test]
fn a_link_is_neither_made_nor_moved_to_lead_outside() {
    const TREE: &str = "a/b/up -> ../../f; a/b/c/near -> ../up; a/here -> .; f; other/l -> ../f";
    on_each_backend(TREE, |owner| {
        let ws = owner.no_escaping_symlinks();
        let (a, absolute) = (ws.subdir("a").unwrap(), ws.root().join("f"));
        assert_fails!(PathEscapesSandbox:
            ws.symlink("..", "l"), ws.symlink("./../../x", "a/l"), ws.symlink("../..", "a/here/here/l"),
            ws.symlink("here/../..", "a/l"), ws.symlink(&absolute, "l"), a.symlink("../f", "l"),
            ws.rename("a/b/up", "a/up"), ws.hard_link("a/b/up", "a/up"), ws.rename("a/b", "b"),
            owner.rename_to("other/l", &a, "l"), owner.hard_link_to("other/l", &a, "l"),
        );
        assert_fails!(CrossesDevices: owner.rename_to("other", &a, "other"));
        assert_tree(&owner, TREE);
        ws.symlink("../a/./b/", "a/l")
            .and(ws.rename("a/b/c", "c"))
            .and(ws.rename("a/b", "other/b"))
            .unwrap();
    });
}

#[test]
fn no_sequence_of_operations_leaves_a_link_that_the_kernel_follows_out() {
    let control_escaped = Cell::new(0);
    check(60, strategies::ops(100..200), |ops| {
        let [free, guarded] = [(); 2].map(|()| planted("a/a/up -> ../..; a/b/; b/a -> ../a"));
        let ws = guarded.no_escaping_symlinks();
        let names = |op: &&Op| {
            matches!(op, Op::Symlink(..) | Op::Rename(..) | Op::HardLink(..) | Op::CreateDir(_))
        };
        for op in ops.iter().filter(names) {
            let _ = (op.apply(&ws), op.apply(&free));
            assert!(!has_escaping_link(&guarded), "{op:?}");
        }
        control_escaped.set(control_escaped.get() + usize::from(has_escaping_link(&free)));
    });
    assert!(control_escaped.get() > 3);
}

#[test]
fn nor_does_a_directory_that_moves_up_while_a_link_is_made_in_it() {
    let ws = planted("a/d/").no_escaping_symlinks();
    let (held, mut made) = (ws.subdir("a").unwrap(), 0);
    let shuttle = || drop((ws.rename("a/d", "d"), ws.rename("d", "a/d")));
    during(shuttle, || {
        while made < 300 {
            if ws.symlink("../..", "a/d/l").is_ok() {
                // With the link in it, the directory can no longer leave.
                held.remove_file("d/l").unwrap();
                made += 1;
            }
        }
    });
}
