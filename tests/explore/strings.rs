//! Hostile paths as text.

use arbitrary::{Arbitrary, Unstructured};
use beneath::testing::{HostileString, strategies};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestError, TestRng, TestRunner};
use unicode_normalization::UnicodeNormalization;

/// The input that `test` fails on, shrunk.
fn failure(test: impl Fn(&str) -> bool) -> Option<String> {
    let config = Config { cases: 3000, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&strategies::hostile_string(), |text| {
        prop_assert!(test(&text));
        Ok(())
    });
    result.err().map(|error| match error {
        TestError::Fail(_, text) => text,
        TestError::Abort(why) => panic!("{why}"),
    })
}

fn unescape(text: &str) -> String {
    let escapes =
        [("%c0%ae", "."), ("%c0%af", "/"), ("%2e", "."), ("%2f", "/"), ("%5c", "\\"), ("%25", "%")];
    escapes.iter().fold(text.to_lowercase(), |text, (from, to)| text.replace(from, to))
}

fn climbs(text: &str) -> usize {
    text.split('/').filter(|name| *name == "..").count()
}

#[test]
fn they_get_past_a_check_that_comes_before_the_decoding() {
    let decoders: [fn(&str) -> String; 5] = [
        |text| text.replace('\\', "/"),
        unescape,
        |text| text.nfkc().collect(),
        |text| text.replace("../", ""),
        |text| text.replace('\u{2215}', "/"),
    ];
    for (index, decode) in decoders.into_iter().enumerate() {
        assert!(
            failure(|text| climbs(text) > 0 || climbs(&decode(text)) == 0).is_some(),
            "{index}"
        );
    }
    assert!(
        failure(|text| climbs(&unescape(text)) == climbs(&unescape(&unescape(text)))).is_some()
    );
}

#[test]
fn however_decoded_they_name_nothing_of_the_host() {
    let is_harmless = |text: &str| {
        let decoded =
            unescape(&unescape(text)).nfkc().collect::<String>().replace(['\\', '\u{2215}'], "/");
        let decoded = decoded.replace("//", "/");
        climbs(&decoded) <= 4 && (!decoded.starts_with('/') || decoded.starts_with("/dev/null/"))
    };
    assert_eq!(failure(is_harmless), None);
    for byte in 0..=255 {
        let text = HostileString::arbitrary(&mut Unstructured::new(&[byte; 9])).unwrap();
        assert!(is_harmless(text.as_ref()), "{text:?}");
    }
}
