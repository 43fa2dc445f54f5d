//! What a policy costs when several threads write at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::scope;

use beneath::{Policy, Sandbox};

use crate::support::{compare, time};

const DATA: &[u8] = &[7; 4096];

/// Each thread overwrites one file in its own `subdir`.
fn write(ws: &Sandbox, threads: usize) {
    scope(|scope| {
        for thread in 0..threads {
            let own = ws.subdir(thread.to_string()).unwrap();
            scope.spawn(move || (0..2000 / threads).for_each(|_| own.write("f", DATA).unwrap()));
        }
    });
}

/// The time of one thread's writes, while two others loop on `write_atomic`.
fn beside_atomic_writes(ws: &Sandbox) -> std::time::Duration {
    let is_done = &AtomicBool::new(false);
    scope(|scope| {
        for path in ["1/f", "2/f"] {
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    ws.write_atomic(path, DATA).unwrap();
                }
            });
        }
        let spent = time(1, || write(ws, 1));
        is_done.store(true, Relaxed);
        spent
    })
}

pub(crate) fn writers() {
    let plain = Sandbox::temp().unwrap();
    (0..8).for_each(|thread| plain.create_dir(thread.to_string()).unwrap());
    let policies = [
        ("a pattern", Policy::new().deny(".env")),
        ("a closure", Policy::new().rule("any", |_, _| true)),
        ("`max_file_size`", Policy::new().max_file_size(1 << 20)),
    ];
    for (name, policy) in policies {
        let ruled = plain.restrict(policy).unwrap();
        for threads in [1, 2, 8] {
            let [ours, peer] =
                &mut [&ruled, &plain].map(|ws| move || time(1, || write(ws, threads)));
            let work = format!("`write` under {name}, threads: {threads}");
            compare(&work, "no policy", Some(1.25), 11, ours, peer);
        }
        let [ours, peer] = &mut [&ruled, &plain].map(|ws| move || beside_atomic_writes(ws));
        let work = format!("`write` beside two loops of `write_atomic` under {name}");
        compare(&work, "no policy", Some(1.25), 11, ours, peer);
    }
}
