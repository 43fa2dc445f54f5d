use beneath::Policy;
use beneath::tools::{ErrorKind, Grep, Scope, SkipReason};

use crate::{Fixture, all_pages, fails, items, utf16};

#[test]
fn literal_and_regex() {
    let fixture = Fixture::new(&[("a", "x.y\r\nxzy\r\nX.Y"), ("b", "\u{feff}x.y\t\u{1b}[0m\n")]);
    fixture.put("c", utf16("é\r\nx.y\r\n", u16::to_le_bytes));
    let grep = |path, grep| items(&fixture.tools.grep(path, &grep, &Scope::new()).unwrap());
    assert_eq!(grep(".", Grep::literal("x.y")), ["a:1:x.y", "b:1:x.y\t\\u001b[0m", "c:2:x.y"]);
    assert_eq!(grep(".", Grep::regex("^x.y$")), ["a:1:x.y", "a:2:xzy", "c:2:x.y"]);
    assert_eq!(grep("a", Grep::literal("x.y").ignore_case(true)), ["a:1:x.y", "a:3:X.Y"]);
    assert_eq!(grep("a", Grep::regex("x").first_only(true)), ["a:1:x.y"]);

    let bad = |grep| fixture.tools.grep(".", &grep, &Scope::new());
    fails(bad(Grep::regex("f(")), ErrorKind::InvalidArgument, "unclosed group. Mend");
    fails(bad(Grep::literal("a\nb")), ErrorKind::InvalidArgument, "one line");
}

#[test]
fn results_keep_their_order_across_threads_and_pages() {
    let fixture = Fixture::new(&[]);
    let mut expected = Vec::new();
    for n in 0..400 {
        let path = format!("{:02}/{n:03}", n / 7);
        // Files of very different sizes finish out of order.
        let filler = if n % 50 == 0 { 20_000 } else { 0 };
        fixture.put(&path, format!("hit\nnear\n{}far\nnear\nhit\n", "-\n".repeat(filler)));
        let [before, last] = [filler + 4, filler + 5];
        let lines =
            [":1:hit".into(), "-2-near".into(), format!("-{before}-near"), format!(":{last}:hit")];
        expected.extend(lines.map(|line: String| format!("{path}{line}")));
    }
    let grep = Grep::literal("hit").context(1);
    let tools = || fixture.tools.clone();
    for tools in [tools().max_results(5000), tools().max_results(131), tools().max_bytes(3000)] {
        let found = all_pages(|at| tools.grep(".", &grep, &Scope::new().resume(at)).unwrap());
        assert_eq!(found, expected);
    }
}

#[test]
fn a_million_matches_are_cut_with_a_cursor() {
    let fixture = Fixture::new(&[("f", &"x\n".repeat(1_000_000))]);
    let page = |scope| fixture.tools.grep(".", &Grep::literal("x"), &scope).unwrap();
    let first = page(Scope::new());
    assert_eq!(first.items().len(), 1000);
    assert!(first.to_string().ends_with("f:1000:x\n[cut; go on with cursor t1001:f]"));
    assert_eq!(page(Scope::new().resume(first.next().cloned())).items()[0].line(), 1001);
}

#[test]
fn skips_are_reported_and_can_be_turned_off() {
    let fixture = Fixture::new(&[
        (".env", "hit"),
        (".git/config", "hit"),
        (".gitignore", "target"),
        ("blob", "hit\0"),
        ("src/a", "hit"),
        ("target/b", "hit"),
    ]);
    fixture.put("../outside/secret", "hit");
    fixture.link("../outside/secret", "link");
    fixture.fifo("pipe");
    let (tools, grep) = (fixture.under(Policy::new().deny(".env")), Grep::literal("hit"));
    assert_eq!(
        tools.grep(".", &grep, &Scope::new()).unwrap().to_string(),
        r#"src/a:1:hit
[skipped 2 as ignored: ".git", "target"]
[skipped 1 as binary: "blob"]
[skipped 2 as links or special files: "link", "pipe"]"#
    );
    let all = tools.grep(".", &grep.include_binary(true), &Scope::new().include_ignored(true));
    assert_eq!(
        items(&all.unwrap()),
        [".git/config:1:hit", "blob:1:hit\\u0000", "src/a:1:hit", "target/b:1:hit"]
    );
}

#[cfg(target_os = "linux")]
#[test]
fn what_is_unreadable_is_reported_and_the_search_goes_on() {
    use std::os::unix::fs::PermissionsExt;

    let fixture = Fixture::new(&[("closed/a", "hit"), ("file", "hit"), ("open/b", "hit")]);
    let set_mode = |mode| {
        for name in ["closed", "file"] {
            std::fs::set_permissions(fixture.host(name), PermissionsExt::from_mode(mode)).unwrap();
        }
    };
    let search = || {
        // Root reads anything, unless this thread gives that up.
        let mut capabilities = rustix::thread::capabilities(None).unwrap();
        capabilities.effective = rustix::thread::CapabilitySet::empty();
        rustix::thread::set_capabilities(None, capabilities).unwrap();
        fixture.tools.grep(".", &Grep::literal("hit"), &Scope::new()).unwrap().to_string()
    };
    set_mode(0);
    let found = std::thread::scope(|threads| threads.spawn(search).join().unwrap());
    set_mode(0o700);
    assert_eq!(found, "open/b:1:hit\n[skipped 2 as unreadable: \"closed\", \"file\"]");
}

#[test]
fn long_lines_are_bounded() {
    let wide = format!("{0}hit{0}", "é".repeat(5000));
    let fixture =
        Fixture::new(&[("huge", &format!("hit\n{}hit", "x".repeat(17 << 20))), ("wide", &wide)]);
    let page = fixture.tools.grep(".", &Grep::literal("hit"), &Scope::new()).unwrap();
    let [first, wide] = page.items() else { panic!("{page}") };
    assert_eq!((first.text(), first.is_cut(), wide.is_cut()), ("hit", false, true));
    assert!(wide.text().len() <= 500 && wide.text().trim_matches('é') == "hit");
    assert_eq!(page.skipped()[0].reason(), SkipReason::LongLine);
}
