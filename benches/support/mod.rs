//! Times contenders in turn within one run, so that drift hits all of them alike.

#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::time::{Duration, Instant};

/// Does some work and returns how long the part that counts took.
pub(crate) type Contender<'a> = &'a mut dyn FnMut() -> Duration;

/// How long `work` takes, as the mean of `repeats` calls.
pub(crate) fn time<T>(repeats: u32, mut work: impl FnMut() -> T) -> Duration {
    let start = Instant::now();
    for _ in 0..repeats {
        std::hint::black_box(work());
    }
    start.elapsed() / repeats
}

/// Whether the command line names this group, or names none.
pub(crate) fn wanted(group: &str) -> bool {
    let mut names = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    names.peek().is_none() || names.any(|name| group.contains(&name))
}

/// Prints the median over `rounds` of our time divided by the peer's, and returns it.
pub(crate) fn compare(
    work: &str,
    peer_name: &str,
    limit: Option<f64>,
    rounds: usize,
    ours: Contender<'_>,
    peer: Contender<'_>,
) -> f64 {
    ours();
    peer();
    let mut pairs: Vec<(Duration, Duration)> = (0..rounds)
        .map(|round| {
            if round % 2 == 0 {
                (ours(), peer())
            } else {
                let theirs = peer();
                (ours(), theirs)
            }
        })
        .collect();
    let ratio = |pair: &(Duration, Duration)| pair.0.div_duration_f64(pair.1);
    pairs.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    let median = pairs[rounds / 2];
    report(work, peer_name, ratio(&median), limit, &format!("{:.2?} / {:.2?}", median.0, median.1));
    ratio(&median)
}

/// Prints one row of the results table.
pub(crate) fn report(work: &str, peer: &str, ratio: f64, limit: Option<f64>, detail: &str) {
    let goal = match limit {
        Some(limit) if ratio <= limit => format!("{limit}"),
        Some(limit) => format!("{limit} (missed)"),
        None => String::new(),
    };
    let digits = if 0.0 < ratio && ratio < 0.1 { 4 } else { 2 };
    println!("| {work} | {peer} | {ratio:.digits$} | {goal} | {detail} |");
}
