use beneath::tools::{Edit, ErrorKind, Grep, Lines, Order, Scope};
use beneath::{ErrorKind as Refusal, Policy};

use crate::{Scene, fails, refused};

#[test]
fn a_write_makes_its_folders_and_a_refused_one_leaves_none() {
    let scene = Scene::new(&[]);
    let tools = scene.under(Policy::new().protect("*.lock"));
    fails(tools.write("a/b/x.lock", "x"), refused(Refusal::PolicyDenied), "*.lock");
    assert!(!scene.host("a").exists());
    tools.create_dir("empty").unwrap();
    assert!(tools.write("a/../empty/x.lock", "x").is_err());
    assert!(scene.host("empty").exists() && !scene.host("a").exists());
    tools.write("a/b/x.txt", "x\r\n").unwrap();
    assert_eq!(scene.text("a/b/x.txt"), "x\r\n");

    fails(tools.write("../outside/new/f", "x"), refused(Refusal::PathEscapesSandbox), "outside");
    assert!(!scene.host("../outside/new").exists());
}

#[test]
fn a_move_replaces_nothing() {
    let scene = Scene::new(&[("one", "1"), ("two", "2")]);
    fails(scene.tools.rename("one", "two"), refused(Refusal::AlreadyExists), "another name");
    assert_eq!((scene.text("one"), scene.text("two")), ("1".into(), "2".into()));

    fails(scene.tools.rename("one", "new/one"), refused(Refusal::NotFound), "destination's folder");
    fails(scene.tools.rename("onne", "x"), refused(Refusal::NotFound), r#"Did you mean "one""#);
    scene.tools.create_dir("new").unwrap();
    scene.tools.rename("one", "new/one").unwrap();
    assert_eq!(scene.text("new/one"), "1");
}

#[test]
fn a_delete_takes_only_what_it_names() {
    let scene = Scene::new(&[("dir/sub/f", ""), ("keep", "")]);
    scene.link("../outside", "out");
    scene.link("../../outside", "dir/out");
    fails(scene.tools.delete("dir"), refused(Refusal::DirectoryNotEmpty), "recursively");
    assert!(scene.tools.delete_recursively(".").is_err());
    assert!(scene.host("dir/sub/f").exists());

    assert!(scene.tools.delete_recursively("out/").is_err());
    scene.tools.delete_recursively("out").unwrap();
    scene.tools.delete_recursively("dir").unwrap();
    assert_eq!(scene.tools.list(".", Order::Name, None).unwrap().to_string(), "keep");
    assert_eq!(scene.text("../outside/secret"), "secret");
}

#[test]
fn a_stopped_call_fails_and_changes_nothing() {
    let scene = Scene::new(&[("f", "a")]);
    let tools = scene.tools.clone().stop_when(|| true);
    for result in [
        tools.read("f", &Lines::all()).map(drop),
        tools.write("new/f", "b").map(drop),
        tools.edit("f", &Edit::new().replace("a", "b")).map(drop),
        tools.rename("f", "g"),
        tools.delete("f"),
        tools.list(".", Order::Name, None).map(drop),
        tools.tree(".", &Scope::new()).map(drop),
        tools.grep(".", &Grep::literal("a"), &Scope::new()).map(drop),
    ] {
        fails(result, ErrorKind::Stopped, "stopped");
    }
    assert_eq!(scene.tools.tree(".", &Scope::new()).unwrap().to_string(), "f");
    assert_eq!(scene.text("f"), "a");
}

#[test]
fn a_file_moves_between_mounts_whole_or_not_at_all() {
    use std::os::unix::fs::PermissionsExt;

    let scene = Scene::new(&[("run.sh", "echo"), ("big", "0123456789"), ("dir/f", "")]);
    std::fs::set_permissions(scene.host("run.sh"), PermissionsExt::from_mode(0o750)).unwrap();
    let other = beneath::Sandbox::new(scene.host("../outside")).unwrap();
    let other = other.restrict(Policy::new().max_file_size(5)).unwrap();
    let tools = beneath::tools::Tools::new(scene.tools.sandbox().mount("other", other).unwrap());

    fails(tools.rename("run.sh", "other/secret"), refused(Refusal::AlreadyExists), "another name");
    fails(tools.rename("big", "other/big"), refused(Refusal::QuotaExceeded), "Write less");
    fails(tools.rename("dir", "other/dir"), refused(Refusal::CrossesDevices), "one by one");
    tools.rename("run.sh", "other/run.sh").unwrap();
    assert_eq!(
        tools.tree(".", &Scope::new()).unwrap().to_string(),
        "big\ndir/\ndir/f\nother/\nother/run.sh\nother/secret"
    );
    assert_eq!(scene.text("../outside/run.sh") + &scene.text("../outside/secret"), "echosecret");
    assert_eq!(tools.metadata("other/run.sh").unwrap().permissions().mode() & 0o777, 0o750);
}

#[test]
fn the_tools_work_in_memory() {
    let tools = beneath::tools::Tools::new(beneath::Sandbox::memory());
    tools.write(".gitignore", "*.log").unwrap();
    tools.write("src/a.log", "one").unwrap();
    tools.write("src/a", "one\n").unwrap();
    tools.edit("src/a", &Edit::new().replace("one", "one two")).unwrap();
    tools.rename("src/a", "src/b").unwrap();
    let found = tools.grep("src", &Grep::literal("one"), &Scope::new()).unwrap();
    assert_eq!(crate::items(&found), ["src/b:1:one two"]);
}
