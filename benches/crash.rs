//! How many crash states come in a second, and how much memory they take.

mod support;

use std::io::{Seek, SeekFrom, Write};
use std::time::Instant;

use beneath::Sandbox;
use beneath::testing::crash::{Explorer, States};
use support::{report, wanted};

const GOAL_PER_SECOND: f64 = 20_000.0;

/// Overwrites a byte in each of `sectors` sectors of four files, which makes 2^sectors states.
fn overwrites(sectors: u64) -> States {
    let fixture = Sandbox::memory();
    (0..4).for_each(|file| fixture.write(format!("f{file}"), [b'x'; 4096]).unwrap());
    let states = Explorer::new().budget(1 << sectors).explore(&fixture, |ws, _| {
        (0..sectors).try_for_each(|sector| {
            let mut file =
                ws.open_with(format!("f{}", sector % 4), beneath::OpenOptions::new().write(true))?;
            file.seek(SeekFrom::Start(sector / 4 * 512))?;
            file.write_all(b"y")
        })
    });
    states.unwrap()
}

/// Saves by way of a temporary name, with no sync. Eight have far more states than the budget.
fn saves(count: u8) -> States {
    let states = Explorer::new().budget(50_000).explore(&Sandbox::memory(), |ws, progress| {
        (0..count).try_for_each(|n| {
            ws.write("new", [b'a' + n; 700])?;
            ws.rename("new", format!("f{n}"))?;
            progress.mark();
            Ok(())
        })
    });
    states.unwrap()
}

/// Counts the states, and reads a file in each as a checker would.
fn visit(states: States) -> usize {
    states.inspect(|state| drop(std::hint::black_box(state.sandbox().read("f0")))).count()
}

fn rate(work: &str, visit: impl FnOnce() -> usize) {
    let start = Instant::now();
    let count = visit();
    let rate = count as f64 / start.elapsed().as_secs_f64();
    let detail = format!("{count} states, {rate:.0} a second");
    report(work, "20,000 a second", GOAL_PER_SECOND / rate, Some(1.0), &detail);
}

/// The most memory that this process has had resident, in KiB.
fn peak_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    line.split_whitespace().next()?.parse().ok()
}

fn main() {
    // First, since the peak only rises.
    if wanted("crash-full") {
        // Twice, because the allocator lays out a second run differently from a first.
        (0..2).for_each(|_| assert_eq!(visit(overwrites(17)), 1 << 17));
        let before = peak_memory();
        rate("crash states, one run in full", || visit(overwrites(20)));
        if let Some((before, after)) = before.zip(peak_memory()) {
            let (ratio, detail) = (after / before, format!("{after} KiB / {before} KiB"));
            report("peak memory, 2^20 crash states", "2^17 states", ratio, None, &detail);
        }
    }
    if wanted("crash-small") {
        rate("crash states, 1,000 small runs", || (0..1000).map(|_| visit(saves(1))).sum());
    }
    if wanted("crash-sampled") {
        rate("crash states, sampled", || visit(saves(8)));
    }
}
