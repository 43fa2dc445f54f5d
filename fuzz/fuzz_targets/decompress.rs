//! Any bytes as a compressed tar. It is extracted in memory, which is fast enough to exercise the decoders.

#![no_main]

use beneath::Sandbox;
use beneath::archive::{Extractor, Limit};

const MAX_BYTES: u64 = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ws = Sandbox::memory();
    let _ = Extractor::new(&ws).limit(Limit::Bytes, MAX_BYTES).extract_stream(bytes);
    let files = ws.read_dir(".").unwrap().flat_map(|entry| entry.unwrap().metadata());
    assert!(files.filter(|it| it.is_file()).map(|it| it.len()).sum::<u64>() <= MAX_BYTES);
});
