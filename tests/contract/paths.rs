//! `FilesystemRoot` and `confine_path`.

use std::fs;
use std::path::Path;

use beneath::contract::{FilesystemRoot, confine_path};

use crate::Scene;

#[test]
fn a_root_must_be_a_directory_and_is_made_canonical() {
    let scene = Scene::new();
    assert!(FilesystemRoot::new(scene.root.join("missing")).is_err());
    assert!(FilesystemRoot::new(scene.root.join("file")).is_err());
    scene.link("../root", "../outside/alias");
    let root = FilesystemRoot::new(scene.outside.join("alias")).unwrap();
    assert_eq!(root.root(), scene.root);
    assert_eq!(root.sandbox().read_to_string("file").unwrap(), "inside\n");
}

#[test]
fn resolve_accepts_what_exists_and_new_files_whose_parent_does() {
    let scene = Scene::new();
    scene.put("sub/a..b", "");
    scene.link("sub", "link");
    let root = FilesystemRoot::new(&scene.root).unwrap();
    let absolute = scene.root.join("file");
    for (path, real) in [
        (".", ""),
        ("./file", "file"),
        (absolute.to_str().unwrap(), "file"),
        ("sub/a..b", "sub/a..b"),
        ("link/new", "sub/new"),
    ] {
        assert_eq!(root.resolve(path), Ok(scene.root.join(real)), "{path}");
    }
    assert!(root.resolve("").unwrap_err().contains("empty"));
    assert!(root.resolve("missing/new").unwrap_err().contains("parent"));
    assert!(root.resolve("file/new").is_err());
}

#[test]
fn resolve_refuses_any_dot_dot() {
    let scene = Scene::new();
    scene.put("sub/other", "");
    let root = FilesystemRoot::new(&scene.root).unwrap();
    for path in ["..", "sub/../file", "sub/..", "../outside/secret"] {
        assert!(scene.root.join(path).exists());
        assert!(root.resolve(path).unwrap_err().contains(r#"".." component"#), "{path}");
    }
}

#[test]
fn confine_path_takes_a_missing_tail_and_an_empty_path() {
    let scene = Scene::new();
    for (path, real) in [("", ""), ("a/b/c", "a/b/c"), ("a/../file", "file")] {
        assert_eq!(confine_path(&scene.root, path.as_ref()), Ok(scene.root.join(real)));
    }
    assert!(confine_path(&scene.root, "a/../../outside".as_ref()).is_err());
    assert!(confine_path(&scene.root.join("missing"), "a".as_ref()).is_err());
}

fn assert_both_refuse(scene: &Scene, path: &str) {
    let refusal = confine_path(&scene.root, Path::new(path)).unwrap_err();
    assert!(refusal.0.contains(path) && refusal.to_string().contains("escapes"), "{refusal}");
    let refusal = FilesystemRoot::new(&scene.root).unwrap().resolve(path).unwrap_err();
    assert!(path.starts_with("..") || refusal.contains("escapes sandbox root"), "{refusal}");
}

#[test]
fn every_way_out_is_refused() {
    let scene = Scene::new();
    for path in scene.ways_out("secret") {
        assert_eq!(scene.text(&path), "hidden\n");
        assert_both_refuse(&scene, &path);
    }
    scene.put("../root-twin/file", "");
    assert_both_refuse(&scene, scene.root.with_file_name("root-twin/file").to_str().unwrap());
}

#[test]
fn fault_a_dangling_link_that_points_outside_is_refused() {
    let scene = Scene::new();
    for path in scene.ways_out("new") {
        assert_both_refuse(&scene, &path);
        fs::write(scene.root.join(&path), "").unwrap();
        fs::remove_file(scene.outside.join("new")).expect("the control lands outside");
    }
}
