//! Processes that share a store, are killed in it, or have little memory.

use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::scene::Scene;
use crate::*;

const CHECKPOINT: &str = "exec beneath checkpoint --root root --store store";

fn open(scene: &Scene) -> Checkpoints {
    Checkpoints::open(&scene.root, scene.top.root().join("store")).unwrap()
}

#[test]
fn processes_make_and_use_one_store_at_once() {
    let scene = Scene::new("f = text");
    let start = |n| {
        scene
            .shell(&format!("{CHECKPOINT} p{n} --keep-last 9"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut child in Vec::from_iter((0..6).map(start)) {
        assert!(child.wait().unwrap().success());
    }
    let (checkpoints, mut all) = (open(&scene), names(&open(&scene)));
    all.sort();
    assert_eq!(all, ["p0", "p1", "p2", "p3", "p4", "p5"]);
    assert!(all.iter().all(|name| changes(&checkpoints, name).is_empty()));
}

#[test]
fn a_kill_at_any_moment_loses_no_finished_checkpoint() {
    const ROUNDS: u32 = 12;
    let scene = Scene::new("");
    let data = |round: u32| noise(round.into(), 100_000);
    let start = |round| {
        scene.root.write("f", data(round)).unwrap();
        scene.shell(&format!("{CHECKPOINT} r{round}")).stdout(Stdio::null()).spawn().unwrap()
    };
    let clock = Instant::now();
    assert!(start(0).wait().unwrap().success());
    let (whole, mut finished) = (clock.elapsed(), vec!["r0".to_owned()]);
    for round in 1..=ROUNDS {
        let mut child = start(round);
        // Spread over the time that one takes. Whatever it hits, the result must be the same.
        std::thread::sleep(whole.min(Duration::from_secs(1)) * (round - 1) / (ROUNDS - 2));
        child.kill().unwrap();
        finished.extend(child.wait().unwrap().success().then(|| format!("r{round}")));
    }
    let (checkpoints, found) = (open(&scene), names(&open(&scene)));
    assert!(finished.iter().all(|name| found.contains(name)), "{finished:?} {found:?}");
    for name in found {
        checkpoints.restore(&name, &[]).unwrap();
        assert!(scene.root.read("f").unwrap() == data(name[1..].parse().unwrap()), "{name}");
    }
}

#[test]
fn a_file_larger_than_memory_is_streamed() {
    let scene = Scene::new("");
    let limited =
        |words| scene.run(0, &format!("ulimit -d 12000; beneath {words} --root root start"));
    scene.run(0, "yes | head -c 16M > original; cp original root/large");
    limited("checkpoint");
    scene.root.remove_file("large").unwrap();
    limited("restore");
    scene.run(0, "cmp original root/large");
}
