//! A masked file opens as empty, and its emptiness never becomes lost data.

use std::io::Read;

use beneath::testing::assert_tree;
use beneath::{OpenOptions, Policy, Sandbox};

use crate::{assert_fails, names, on_each_backend};

const TREE: &str = ".env = TOKEN; d/.env = INNER; link -> .env; plain = text";

fn masked(owner: &Sandbox) -> Sandbox {
    owner.restrict(Policy::new().mask(".env")).unwrap()
}

#[test]
fn it_is_listed_and_reads_as_empty_by_every_route() {
    on_each_backend(TREE, |owner| {
        for ws in [masked(&owner), masked(&owner).no_hard_link_writes()] {
            assert_eq!(names(ws.read_dir(".").unwrap()), ".env d link plain");
            for path in [".env", "d/.env", "d/../.env", "link"] {
                assert_eq!(ws.read(path).unwrap(), b"");
                assert_eq!(ws.open(path).unwrap().read(&mut [0; 8]).unwrap(), 0);
                assert_eq!(ws.metadata(path).unwrap().len(), 0);
            }
            assert_eq!(ws.subdir("d").unwrap().read(".env").unwrap(), b"");
            assert_eq!(ws.read("plain").unwrap(), b"text");
        }
    });
}

#[test]
fn it_cannot_be_changed_or_given_another_name() {
    on_each_backend(TREE, |owner| {
        let ws = masked(&owner);
        assert_fails!(PolicyDenied:
            ws.write(".env", ""),
            ws.write("link", ""),
            ws.write_atomic(".env", ""),
            ws.open_with(".env", OpenOptions::new().read(true).write(true)),
            ws.remove_file(".env"),
            ws.rename(".env", "out"),
            ws.rename("plain", ".env"),
            ws.rename("d", "e"),
            ws.hard_link(".env", "out"),
            ws.remove_dir_all("d"),
            // The copy would pass for a backup.
            ws.copy(".env", "plain"),
        );
        assert_tree(&owner, TREE);
    });
}

#[test]
fn a_snapshot_taken_through_the_mask_restores_nothing_over_it() {
    on_each_backend(TREE, |owner| {
        let ws = masked(&owner);
        let snapshot = ws.snapshot().unwrap();
        for restorer in [&ws, &owner] {
            ws.write("plain", "changed").unwrap();
            restorer.restore(&snapshot).unwrap();
            assert_tree(&owner, TREE);
        }
    });
}
