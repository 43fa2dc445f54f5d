//! Any bytes as the body of a saved crash recording. One that loads must also be explored.

#![no_main]

use std::io::Write;

use beneath::ErrorKind;
use beneath::testing::crash::{Explorer, Recording};
use flate2::Compression;
use flate2::write::GzEncoder;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let mut file = GzEncoder::new(b"beneath crash recording 1\n".to_vec(), Compression::none());
    file.write_all(body).unwrap();
    match Recording::load(&*file.finish().unwrap()) {
        Ok(recording) => {
            let states = Explorer::new().budget(8).states(&recording);
            states.into_iter().flatten().for_each(|state| drop(state.losses()));
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
    }
});
