//! `FilesystemRoot` and `confine_path`.

use std::fs;
use std::path::Path;

use beneath::contract::{FilesystemRoot, confine_path};

use crate::Fixture;

#[test]
fn a_root_must_be_a_directory_and_is_made_canonical() {
    let fixture = Fixture::new();
    assert!(FilesystemRoot::new(fixture.root.join("missing")).is_err());
    assert!(FilesystemRoot::new(fixture.root.join("file")).is_err());
    fixture.link("../root", "../outside/alias");
    let root = FilesystemRoot::new(fixture.outside.join("alias")).unwrap();
    assert_eq!(root.root(), fixture.root);
    assert_eq!(root.sandbox().read_to_string("file").unwrap(), "inside\n");
}

#[test]
fn resolve_accepts_what_exists_and_new_files_whose_parent_does() {
    let fixture = Fixture::new();
    fixture.put("sub/a..b", "");
    fixture.link("sub", "link");
    let root = FilesystemRoot::new(&fixture.root).unwrap();
    let absolute = fixture.root.join("file");
    for (path, real) in [
        (".", ""),
        ("./file", "file"),
        (absolute.to_str().unwrap(), "file"),
        ("sub/a..b", "sub/a..b"),
        ("link/new", "sub/new"),
    ] {
        assert_eq!(root.resolve(path), Ok(fixture.root.join(real)), "{path}");
    }
    assert!(root.resolve("").unwrap_err().contains("empty"));
    assert!(root.resolve("missing/new").unwrap_err().contains("parent"));
    assert!(root.resolve("file/new").is_err());
}

#[test]
fn resolve_refuses_any_dot_dot() {
    let fixture = Fixture::new();
    fixture.put("sub/other", "");
    let root = FilesystemRoot::new(&fixture.root).unwrap();
    for path in ["..", "sub/../file", "sub/..", "../outside/secret"] {
        assert!(fixture.root.join(path).exists());
        assert!(root.resolve(path).unwrap_err().contains(r#"".." component"#), "{path}");
    }
}

#[test]
fn confine_path_takes_a_missing_tail_and_an_empty_path() {
    let fixture = Fixture::new();
    for (path, real) in [("", ""), ("a/b/c", "a/b/c"), ("a/../file", "file")] {
        assert_eq!(confine_path(&fixture.root, path.as_ref()), Ok(fixture.root.join(real)));
    }
    assert!(confine_path(&fixture.root, "a/../../outside".as_ref()).is_err());
    assert!(confine_path(&fixture.root.join("missing"), "a".as_ref()).is_err());
}

fn assert_both_refuse(fixture: &Fixture, path: &str) {
    let refusal = confine_path(&fixture.root, Path::new(path)).unwrap_err();
    assert!(refusal.0.contains(path) && refusal.to_string().contains("escapes"), "{refusal}");
    let refusal = FilesystemRoot::new(&fixture.root).unwrap().resolve(path).unwrap_err();
    assert!(path.starts_with("..") || refusal.contains("escapes sandbox root"), "{refusal}");
}

#[test]
fn every_way_out_is_refused() {
    let fixture = Fixture::new();
    for path in fixture.ways_out("secret") {
        assert_eq!(fixture.text(&path), "hidden\n");
        assert_both_refuse(&fixture, &path);
    }
    fixture.put("../root-twin/file", "");
    assert_both_refuse(&fixture, fixture.root.with_file_name("root-twin/file").to_str().unwrap());
}

#[test]
fn fault_a_dangling_link_that_points_outside_is_refused() {
    let fixture = Fixture::new();
    for path in fixture.ways_out("new") {
        assert_both_refuse(&fixture, &path);
        fs::write(fixture.root.join(&path), "").unwrap();
        fs::remove_file(fixture.outside.join("new")).expect("the control lands outside");
    }
}
