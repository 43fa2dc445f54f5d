//! Any text as a policy file, as a pattern and as a name.

#![no_main]

use beneath::{ErrorKind, Policy, Sandbox};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let fs = Sandbox::memory();
    for policy in [text.parse(), Ok(Policy::new().deny(text))] {
        match policy.and_then(|policy| fs.restrict(policy)) {
            Ok(narrowed) => drop(narrowed.validate_write(text)),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
            }
        }
    }

    // A name with its symbols escaped is a pattern for that name, in any case.
    let escape =
        |c: char| if c.is_ascii_punctuation() || c == ' ' { format!("\\{c}") } else { c.into() };
    let pattern: String = text.chars().map(escape).collect();
    if let Ok(narrowed) = fs.restrict(Policy::new().deny(pattern)) {
        for name in [text.to_owned(), text.to_uppercase(), text.to_lowercase()] {
            assert!(
                matches!(text, "." | "..") || narrowed.validate_path(&name).is_err(),
                "{name:?}"
            );
        }
    }
});
