//! Filesystems that lack a call, as NFS, 9p and FUSE may. A seccomp filter stands in for them.

use beneath::testing::assert_tree;
use beneath::testing::faults::{Call, Fault, Faults};

use crate::host::{fail_call, in_thread};
use crate::{assert_fails, planted};

#[test]
fn rename_noreplace_works_without_the_flag() {
    // Where `renameat` is `renameat2`, the filter would take plain renames away too.
    if cfg!(not(target_arch = "x86_64")) {
        return crate::host::say_not_run("renameat2 cannot be failed alone");
    }
    let ws = planted("a = A; b = B; l -> a; d/f = F; e/");
    in_thread("without RENAME_NOREPLACE".into(), || {
        fail_call(libc::SYS_renameat2, libc::EINVAL);
        assert_fails!(AlreadyExists: ws.rename_noreplace("a", "b"), ws.rename_noreplace("d", "e"));
        for (from, to) in [("a", "a2"), ("l", "l2"), ("d", "d2")] {
            ws.rename_noreplace(from, to).unwrap();
        }
        fail_call(libc::SYS_linkat, libc::EPERM);
        let error = ws.rename_noreplace("b", "b2").unwrap_err();
        assert!(error.to_string().contains("allows no hard link"), "{error}");
    });
    assert_tree(&ws, "a2 = A; b = B; l2 -> a; d2/f = F; e/");
}

#[test]
fn write_atomic_succeeds_where_a_directory_cannot_be_synced() {
    use std::io::ErrorKind::{InvalidInput, Other};
    for (kind, succeeds) in [(InvalidInput, true), (Other, false)] {
        let faults = Faults::new(&planted("f = old"));
        faults.inject(Fault::error(kind).on(Call::Sync).nth(1));
        assert_eq!(faults.sandbox().write_atomic("f", "new").is_ok(), succeeds);
        assert_eq!(faults.strikes(), 1);
    }
}
