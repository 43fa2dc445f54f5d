//! The placeholder addresses, or stand-ins, that allowed names resolve to inside a command.
//!
//! The command never learns a name's real address. It gets an address in `198.18.0.0/16`, which RFC
//! 2544 reserves, and a `connect` to that address tells the broker which name was meant.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use super::hosts::{AllowedHosts, Host, HostAndPort};
use crate::exec::plan::NetworkGrants;

const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 2).to_bits();
const MAX_NAMES: usize = 65_000;

/// Where the command finds the gateway's DNS server.
pub(super) const RESOLVER: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 1), 53));

#[derive(Debug, Default)]
pub(super) struct StandIns {
    addresses: HashMap<String, Ipv4Addr>,
    /// The names in the order of their addresses, starting at [`FIRST`].
    names: Vec<String>,
}

impl StandIns {
    /// Assigns an address to each name that is allowed without a wildcard, except `localhost`,
    /// which keeps its usual addresses.
    pub(super) fn new(hosts: &AllowedHosts) -> Self {
        let mut all = Self::default();
        for name in hosts.exact_names().filter(|name| *name != "localhost") {
            all.address_of(name);
        }
        all
    }

    /// Returns the stand-in address for `name`, assigning one if needed. Returns `None` if all the
    /// addresses are taken.
    pub(super) fn address_of(&mut self, name: &str) -> Option<Ipv4Addr> {
        if !self.addresses.contains_key(name) && self.names.len() < MAX_NAMES {
            self.addresses.insert(name.into(), (FIRST + self.names.len() as u32).into());
            self.names.push(name.into());
        }
        self.addresses.get(name).copied()
    }

    /// Translates a stand-in address back to its name. Any other address is returned unchanged.
    pub(super) fn destination_of(&self, address: SocketAddr) -> HostAndPort {
        let name = match address.ip() {
            IpAddr::V4(ip) => self.names.get(ip.to_bits().wrapping_sub(FIRST) as usize),
            IpAddr::V6(_) => None,
        };
        name.map_or(address.into(), |name| HostAndPort {
            host: Host::Name(name.clone()),
            port: address.port(),
        })
    }
}

/// Returns the lines of the command's `/etc/hosts` for the names that are allowed without a
/// wildcard.
pub(in crate::exec) fn hosts_lines(grants: &NetworkGrants) -> String {
    let all =
        AllowedHosts::parse(&grants.hosts).map(|hosts| StandIns::new(&hosts)).unwrap_or_default();
    all.names.iter().map(|name| format!("{} {name}\n", all.addresses[name])).collect()
}

/// Returns the command's `/etc/resolv.conf`, if it has allowed hosts. `use-vc` selects TCP, since
/// UDP never reaches the gateway.
pub(in crate::exec) fn resolv_conf(grants: &NetworkGrants) -> Option<String> {
    (!grants.hosts.is_empty())
        .then(|| format!("nameserver {}\nsearch .\noptions use-vc\n", RESOLVER.ip()))
}
