//! `beneath extract`.

use crate::{BENEATH, Finish, Outcome, Scene};

/// Runs a script in which `beneath` is the binary. `a.tgz` and `a.zip` hold `root/file`.
fn run(scene: &Scene, script: &str) -> Outcome {
    let script = format!(
        "beneath() {{ \"$0\" \"$@\"; }}
        [ -e a.tgz ] || {{ tar -czf a.tgz root; zip -qr a.zip root; }}
        {script}"
    );
    scene.command("bash").args(["-c", &script, BENEATH]).finish()
}

#[test]
fn it_reads_a_file_a_pipe_or_standard_input_and_makes_the_directory() {
    for script in [
        "beneath extract a.tgz new/dir",
        "cp a.zip misnamed.tar; beneath extract misnamed.tar new/dir",
        "cat a.tgz | beneath extract - new/dir",
        "cat a.zip | beneath extract - new/dir",
        "beneath extract <(cat a.zip) new/dir",
    ] {
        let scene = Scene::new();
        assert_eq!(run(&scene, script).expect(0, "").err, "");
        assert_eq!(scene.text("new/dir/root/file").as_deref(), Some("inside\n"), "{script}");
    }
}

#[test]
fn it_warns_of_names_that_it_reads_as_cp437() {
    let scene = Scene::new();
    let said = "beneath: names that are not UTF-8 (1) were read as cp437; --encoding names another code page\n";
    // `sed` puts a byte of cp437 in the name, and marks the entry as made on MS-DOS.
    let script = r"echo 1 > cafX; zip -q b.zip cafX; export LC_ALL=C
        sed -i 's/cafX/caf\x82/g; s/PK\x01\x02\(.\)\x03/PK\x01\x02\1\x00/' b.zip
        beneath extract b.zip guessed";
    assert_eq!(run(&scene, script).expect(0, "").err, said);
    assert_eq!(scene.text("guessed/café").as_deref(), Some("1\n"));
    assert_eq!(run(&scene, "beneath extract --encoding cp437 b.zip told").expect(0, "").err, "");
}

#[test]
fn a_skipped_entry_is_named_and_exits_with_1() {
    let scene = Scene::new();
    let script = "ln -s ../outside root/$'\\e[2J'; tar -cf a.tar root
        beneath extract --strip-components 1 a.tar out";
    let said = "beneath: skipped \"root/\\u{1b}[2J\": the link leads outside the destination\n";
    assert_eq!(run(&scene, script).expect(1, "").err, said);
    assert_eq!(scene.text("out/file").as_deref(), Some("inside\n"));
    run(&scene, "beneath extract --strip-components 1 --rooted a.tar out").expect(0, "");

    let denied = "beneath extract --deny file --audit log a.zip denied";
    run(&scene, denied).complains(1, r#"skipped "root/file""#);
    assert!(scene.text("log").unwrap().contains("policy_denied"));
    assert_eq!(scene.text("denied/root/file"), None);
}

#[test]
fn existing_files() {
    let scene = Scene::new();
    scene.put("out/root/file", "old");
    run(&scene, "beneath extract --existing keep a.tgz out").complains(1, "exists already");
    run(&scene, "beneath extract --existing fail a.tgz out").complains(2, "exists already");
    assert_eq!(scene.text("out/root/file").as_deref(), Some("old"));
    run(&scene, "beneath extract a.tgz out").expect(0, "");
    assert_eq!(scene.text("out/root/file").as_deref(), Some("inside\n"));
}

#[test]
fn an_error_exits_with_2_and_names_its_cause() {
    let scene = Scene::new();
    for (script, words) in [
        ("beneath extract absent never", r#"cannot open "absent""#),
        ("beneath extract root never", "is a directory"),
        ("beneath extract a.tgz root/file", r#"cannot make "root/file""#),
        ("beneath extract root/file out", "not a zip archive"),
        ("zcat a.tgz | head -c 1027 | beneath extract - out", r#""root/file": the archive is cut"#),
        ("beneath extract --max-bytes 3 a.zip out", "3 bytes; --max-bytes"),
        ("beneath extract --max-entries 1 a.tgz out", "--max-entries"),
        ("beneath extract --max-name-bytes 1 a.tgz out", "--max-name-bytes"),
        ("tar -c -Hpax root | beneath extract --max-header-size 1 - out", "--max-header-size"),
        ("tar -cJ root | beneath extract --max-window-size 1M - out", "--max-window-size"),
        ("beneath extract --read-only a.tgz out", "read-only"),
    ] {
        run(&scene, script).complains(2, words);
    }
    assert!(!scene.top.join("never").exists());
    assert_eq!(scene.text("out/root/file"), None);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let scene = Scene::new();
    let script = r#"TERM=xterm script -qec "'$0' extract a.tgz out" /dev/null"#;
    let shown = run(&scene, script);
    assert!(shown.code == Some(0) && shown.out.contains(" left"), "{shown:?}");
}

#[test]
fn a_zip_time_without_a_zone_is_local() {
    let scene = Scene::new();
    let script = "touch -d '2020-07-01 12:00Z' root/file; TZ=UTC0 zip -qX b.zip root/file
        TZ=EST5EDT,M3.2.0,M11.1.0 beneath extract b.zip out; date -ur out/root/file +%R";
    run(&scene, script).expect(0, "16:00\n");
}

#[test]
fn the_manual_names_every_flag() {
    let manual =
        [include_str!("../../docs/archives.md"), include_str!("../../docs/cli.md")].concat();
    let help = Scene::new().beneath("extract -h").finish().out;
    let flags: Vec<_> = help.split_whitespace().filter(|word| word.starts_with("--")).collect();
    assert!(flags.contains(&"--rooted"));
    assert_eq!(flags.iter().find(|flag| !manual.contains(**flag)), None);
}
