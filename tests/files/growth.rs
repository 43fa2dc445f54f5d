//! Inputs so large that quadratic work on them would not end. `benches/files` measures the growth.

use beneath::{Policy, Sandbox};

use crate::assert_fails;

#[test]
fn a_long_pattern_is_read_or_refused() {
    let ws = Sandbox::memory();
    for piece in ["{", "[", "[[:", "{a,", "*", "**/", "\\"] {
        match ws.restrict(Policy::new().deny(piece.repeat(200_000) + "x")) {
            Ok(ws) => ws.write("a", "").unwrap(),
            Err(error) => assert!(error.to_string().len() < 2000, "{piece}"),
        }
    }
}

#[test]
fn twenty_thousand_mounts() {
    let inner = Sandbox::memory();
    inner.write("f", "inner").unwrap();
    let mount = |ws: Sandbox, n| ws.mount(format!("m{n}"), inner.clone()).unwrap();
    let ws = (0..20_000).fold(Sandbox::memory(), mount);
    assert_eq!(ws.read("m19999/f").unwrap(), b"inner");
}

#[test]
fn a_chain_of_twenty_thousand_policies() {
    let restrict = |ws: Sandbox, n| ws.restrict(Policy::new().deny(format!("{n}.key"))).unwrap();
    let ws = (0..20_000).fold(Sandbox::memory(), restrict);
    ws.write("plain", "").unwrap();
    assert_fails!(PolicyDenied: ws.write("0.key", ""), ws.write("19999.key", ""));
}
