//! Unpacks an untrusted tar or zip archive.
//!
//! `cargo run --features archive --example untar -- ARCHIVE DIR`

use std::error::Error;
use std::fs::{self, File};

use beneath::Sandbox;
use beneath::archive::Extractor;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [archive, dir] = &*args else { return Err("usage: untar ARCHIVE DIR".into()) };
    fs::create_dir_all(dir)?;
    let report = Extractor::new(&Sandbox::new(dir)?).extract(File::open(archive)?)?;
    report.skipped().iter().for_each(|entry| eprintln!("skipped {entry}"));
    println!("{} entries unpacked, {} skipped", report.entries(), report.skipped().len());
    Ok(())
}
