//! Ten times the input. A ratio of 10 is linear time.

use beneath::{Policy, Sandbox};

use crate::support::{compare, time};

fn tenfold(what: &str, small: usize, work: impl Fn(usize)) {
    let (large, peer) = (format!("{} {what}", small * 10), small.to_string());
    let [ours, theirs] = &mut [small * 10, small].map(|size| {
        let work = &work;
        move || time(1, || work(size))
    });
    compare(&large, &peer, None, 7, ours, theirs);
}

pub(crate) fn growth() {
    tenfold("mounts", 200, |count| {
        let mount = |ws: Sandbox, n| ws.mount(format!("m{n}"), Sandbox::memory()).unwrap();
        (0..count).fold(Sandbox::memory(), mount);
    });
    tenfold("calls of `restrict` in a chain", 200, |count| {
        let restrict = |ws: Sandbox, n| ws.restrict(Policy::new().deny(format!("{n}"))).unwrap();
        (0..count).fold(Sandbox::memory(), restrict);
    });
}
