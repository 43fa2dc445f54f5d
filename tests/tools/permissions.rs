//! Files that are read-only, and writable files that a rename cannot replace.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use beneath::tools::{Edit, Lines, Tools};
use beneath::{ErrorKind as SandboxErrorKind, Policy, Sandbox};

use crate::{Fixture, fails, host, refused};

fn chmod(fixture: &Fixture, path: &str, mode: u32) {
    fs::set_permissions(fixture.host(path), PermissionsExt::from_mode(mode)).unwrap();
}

#[test]
fn a_read_only_file_is_refused_even_for_root() {
    host::on_every_host(|_| {
        let fixture = Fixture::new(&[("f", "old")]);
        fixture.link("f", "link");
        chmod(&fixture, "f", 0o444);
        let (tools, edit) = (&fixture.tools, Edit::new().replace("old", "new"));
        let denied = refused(SandboxErrorKind::PermissionDenied);
        let version = tools.read("f", &Lines::all()).unwrap().version();
        for path in ["f", "link"] {
            fails(tools.edit(path, &edit), denied, "read-only");
            fails(tools.write(path, "new"), denied, "read-only");
            fails(tools.write_if_unchanged(path, "new", version), denied, "read-only");
            fails(tools.save(path, "new", None), denied, "read-only");
        }
        assert_eq!(fixture.text("f"), "old");
        chmod(&fixture, "f", 0o644);
        assert!(!tools.edit("f", &edit).unwrap().is_in_place());
    });
}

#[test]
fn a_read_only_file_in_memory_is_refused_too() {
    let tools = Tools::new(Sandbox::memory());
    tools.write("f", "old").unwrap();
    tools.write("f", "older").unwrap();
    let mut permissions = tools.sandbox().metadata("f").unwrap().permissions();
    permissions.set_readonly(true);
    tools.sandbox().set_permissions("f", permissions).unwrap();
    fails(tools.write("f", "new"), refused(SandboxErrorKind::PermissionDenied), "read-only");
}

#[test]
fn a_writable_file_in_a_read_only_directory_is_edited_in_place() {
    host::unprivileged(|| {
        let fixture = Fixture::new(&[("d/f", "a long text"), ("d/linked", "shared")]);
        fs::hard_link(fixture.host("d/linked"), fixture.host("../outside/other")).unwrap();
        chmod(&fixture, "d", 0o555);
        let (tools, inode) = (&fixture.tools, || fixture.host("d/f").metadata().unwrap().ino());
        let before = inode();
        let edited = tools.edit("d/f", &Edit::new().replace(" long", "")).unwrap();
        assert!(edited.is_in_place());
        assert_eq!((fixture.text("d/f"), inode()), ("a text".into(), before));
        let saved = tools.save("d/f", "a longer text", Some(edited.version())).unwrap();
        assert!(saved.is_in_place());

        // A hard link may be outside, and rules still hold.
        let denied = refused(SandboxErrorKind::PermissionDenied);
        fails(tools.save("d/linked", "x", None), denied, "hard links");
        let protected = fixture.under(Policy::new().protect("f"));
        fails(protected.save("d/f", "x", None), refused(SandboxErrorKind::PolicyDenied), "rule");
        let limited = fixture.under(Policy::new().max_file_size(15));
        assert!(limited.save("d/f", "x".repeat(16), None).is_err());
        assert_eq!([fixture.text("d/f"), fixture.text("d/linked")], ["a longer text", "shared"]);
        chmod(&fixture, "d", 0o755);
    });
}

#[test]
fn another_users_file_is_edited_only_if_its_mode_allows() {
    if !rustix::process::geteuid().is_root() {
        return host::say_not_run("it takes root to make another user's file");
    }
    let fixture = Fixture::new(&[("sticky/shared", ""), ("open/private", "old")]);
    for (path, mode) in
        [("..", 0o755), ("sticky", 0o1777), ("sticky/shared", 0o666), ("open", 0o777)]
    {
        chmod(&fixture, path, mode);
    }
    host::unprivileged(|| {
        assert!(fixture.tools.save("sticky/shared", "new", None).unwrap().is_in_place());
        let private = fixture.tools.save("open/private", "new", None);
        fails(private, refused(SandboxErrorKind::PermissionDenied), "read-only");
    });
    assert_eq!([fixture.text("sticky/shared"), fixture.text("open/private")], ["new", "old"]);
    assert_eq!(fs::read_dir(fixture.host("sticky")).unwrap().count(), 1);
}

#[test]
fn a_change_to_a_masked_file_is_refused_by_the_rule() {
    let fixture = Fixture::new(&[(".env", "S=1")]);
    let (tools, denied) =
        (fixture.under(Policy::new().mask(".env")), refused(SandboxErrorKind::PolicyDenied));
    fails(tools.write(".env", "x"), denied, "masked");
    fails(tools.edit(".env", &Edit::new().replace("S", "T")), denied, "masked");
    fails(tools.rename(".env", "moved"), denied, "masked");
    fails(tools.delete(".env"), denied, "masked");
    assert_eq!(fixture.text(".env"), "S=1");
}
