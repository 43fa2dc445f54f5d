//! Network access by host, and published ports.
//!
//! ```text
//! hosts          which destinations are allowed
//! names          the addresses that stand for allowed names inside the command
//! certificates   the user's own certificate authorities
//! shared         the state that the network thread, the broker and `Gateway` share
//! gateway        `Gateway`, the host's handle: the listeners, the proxy variables and the thread
//! server         the network thread: it accepts connections, and relays those to a published port
//!   proxy        answers the command's HTTP and CONNECT requests
//!   resolver     answers the command's DNS queries
//!   tunnel       serves a connection that the broker has redirected
//!   dial         connects to an allowed host; `upstream` reads the host's own proxy variables
//!   relay        copies bytes between the command and the outside
//! log            reports a refused destination
//! ```
//!
//! The gateway's listener is the command's only route to the network. In the `namespaces` tier the
//! listener is inside the command's network namespace. In the `landlock` tier the broker answers
//! every `connect`.

#![cfg_attr(not(feature = "network"), allow(dead_code, reason = "no host can be allowed then"))]

pub(super) mod certificates;
mod hosts;

#[cfg(all(target_os = "linux", feature = "network"))]
mod dial;
#[cfg(target_os = "linux")]
pub(super) mod gateway;
#[cfg(target_os = "linux")]
mod log;
#[cfg(target_os = "linux")]
pub(super) mod names;
#[cfg(all(target_os = "linux", feature = "network"))]
mod proxy;
#[cfg(all(target_os = "linux", feature = "network"))]
mod relay;
#[cfg(all(target_os = "linux", feature = "network"))]
mod resolver;
#[cfg(all(target_os = "linux", feature = "network"))]
mod server;
#[cfg(target_os = "linux")]
pub(super) mod shared;
#[cfg(all(target_os = "linux", feature = "network"))]
mod tunnel;
#[cfg(all(target_os = "linux", feature = "network"))]
mod upstream;

use self::hosts::AllowedHosts;
use super::Obstacle;
use super::error::invalid;
use super::plan::CommandRequest;
use crate::error::Cause;

/// How error messages refer to the grants of `allow_host` and `publish`.
const GRANTS: &str = "allowed hosts and published ports";

/// Refuses grants that are malformed, or that no tier of this platform can enforce.
pub(super) fn check(request: &CommandRequest) -> Result<(), Cause> {
    let grants = &request.network_grants;
    if grants.is_empty() {
        return Ok(());
    }
    AllowedHosts::parse(&grants.hosts)?;
    if grants.ports.contains(&0) {
        return Err(invalid("cannot publish port 0: name the port that the command uses".into()));
    }
    if request.network {
        return Err(invalid(format!(
            "the whole network is granted, so {GRANTS} would limit nothing"
        )));
    }
    if cfg!(not(target_os = "linux")) {
        return Err(
            Obstacle::new("they need Linux", "grant the whole network, or none").refusal(GRANTS)
        );
    }
    Ok(())
}
