//! Two ways to read a file inside a root, while a thread swaps its directory for a symlink.
//!
//! `cargo run --release --example race [TRIES]`

use std::error::Error;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use beneath::Sandbox;

/// The usual way: check where the path leads, then open it.
fn canonicalize_then_read(root: &Path, path: &str) -> Option<Vec<u8>> {
    let real = root.join(path).canonicalize().ok()?;
    if real.starts_with(root) { std::fs::read(real).ok() } else { None }
}

fn main() -> Result<(), Box<dyn Error>> {
    let tries = std::env::args().nth(1).map_or(Ok(200_000), |text| text.parse())?;
    let scratch = Sandbox::temp()?;
    for (dir, contents) in [("root/real", "inside"), ("out", "outside")] {
        scratch.create_dir_all(dir)?;
        scratch.write(format!("{dir}/file"), contents)?;
    }
    let sandbox = scratch.subdir("root")?;
    sandbox.symlink("../out", "link")?;

    let done = AtomicBool::new(false);
    let escapes = |read: &dyn Fn() -> Option<Vec<u8>>| {
        (0..tries).filter(|_| read().as_deref() == Some(b"outside")).count()
    };
    let (usual, ours) = std::thread::scope(|scope| {
        scope.spawn(|| {
            for name in ["real", "link"].iter().cycle().take_while(|_| !done.load(Relaxed)) {
                let _ = sandbox.rename(name, "dir").and_then(|()| sandbox.rename("dir", name));
            }
        });
        let usual = escapes(&|| canonicalize_then_read(sandbox.root(), "dir/file"));
        let ours = escapes(&|| sandbox.read("dir/file").ok());
        done.store(true, Relaxed);
        (usual, ours)
    });

    println!("canonicalize, then compare: {usual} escapes in {tries} reads");
    println!("beneath:                    {ours} escapes in {tries} reads");
    if ours == 0 { Ok(()) } else { Err("the sandbox was escaped".into()) }
}
