//! Which destinations a command may connect to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::error::Cause;
use crate::exec::error::invalid;

/// A host name or an IP address, normalized so that equal hosts compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::exec) enum Host {
    /// A name in lower case, with no trailing dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// Parses the host part of a URL, where an IPv6 address is in brackets.
    pub(super) fn parse(text: &str) -> Option<Self> {
        if let Some(inner) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            return Some(Self::Address(inner.parse::<Ipv6Addr>().ok()?.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Some(Self::Address(address.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Reject a name that ends in a number, because the resolver would read `127.1` or
        // `0x7f000001` as an address.
        let last = name.rsplit('.').next()?;
        let is_number = match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => last.bytes().all(|byte| byte.is_ascii_digit()),
        };
        (name.len() <= 253 && name.split('.').all(is_label) && !is_number)
            .then_some(Self::Name(name))
    }
}

/// Where a command wants to connect.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::exec) struct HostAndPort {
    pub(super) host: Host,
    pub(super) port: u16,
}

impl From<SocketAddr> for HostAndPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip().to_canonical()), port: address.port() }
    }
}

/// Formats the destination as a URL's authority, which is also the pattern that would allow it.
impl fmt::Display for HostAndPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(f, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(f),
        }
    }
}

#[derive(Debug)]
struct HostPattern {
    host: Host,
    /// Whether the pattern matches the subdomains of `host` instead of `host` itself.
    is_wildcard: bool,
    /// The allowed port, or `None` for any port.
    port: Option<u16>,
}

impl HostPattern {
    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains('/') {
            return Err("expected NAME or NAME:PORT, with no scheme, path or prefix length");
        }
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            let host = Host::Address(address.to_canonical());
            return Ok(Self { host, is_wildcard: false, port: None });
        }
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => {
                let port = port.parse().ok().filter(|port| *port != 0);
                (host, Some(port.ok_or("expected a port from 1 to 65535 after the colon")?))
            }
            None => (text, None),
        };
        let parent = host.strip_prefix("*.");
        match Host::parse(parent.unwrap_or(host)) {
            Some(Host::Address(_)) if parent.is_some() => Err("an address cannot have a wildcard"),
            Some(host) => Ok(Self { host, is_wildcard: parent.is_some(), port }),
            None if parent.unwrap_or(host).contains('*') => {
                Err("a wildcard can only be the first label, as in *.example.org")
            }
            None if !host.is_ascii() => Err("write an international name in its xn-- form"),
            None => Err("expected one host name or IP address"),
        }
    }

    fn matches(&self, destination: &HostAndPort) -> bool {
        self.matches_host(&destination.host)
            && self.port.is_none_or(|port| port == destination.port)
    }

    fn matches_host(&self, host: &Host) -> bool {
        match (&self.host, host) {
            (Host::Name(parent), Host::Name(name)) if self.is_wildcard => {
                name.strip_suffix(parent).is_some_and(|labels| labels.ends_with('.'))
            }
            (own, other) => own == other,
        }
    }
}

#[derive(Debug)]
pub(super) struct AllowedHosts(Vec<HostPattern>);

impl AllowedHosts {
    pub(super) fn parse(patterns: &[String]) -> Result<Self, Cause> {
        let parse = |text: &String| {
            HostPattern::parse(text)
                .map_err(|why| invalid(format!("cannot allow the host {text:?}: {why}")))
        };
        patterns.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn allows(&self, destination: &HostAndPort) -> bool {
        self.0.iter().any(|pattern| pattern.matches(destination))
    }

    /// Whether the command may connect to `address`, which an allowed name has resolved to. Whoever
    /// controls the name's DNS could point it at a loopback or private address, so such an address
    /// is accepted only if it is also allowed explicitly.
    pub(super) fn allows_resolved(&self, address: SocketAddr) -> bool {
        !is_local(address.ip()) || self.allows(&address.into())
    }

    /// Whether some port of `name` is allowed.
    pub(super) fn allows_name(&self, name: &str) -> bool {
        let host = Host::Name(name.into());
        self.0.iter().any(|pattern| pattern.matches_host(&host))
    }

    /// The names that are allowed without a wildcard.
    pub(super) fn exact_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|pattern| match &pattern.host {
            Host::Name(name) if !pattern.is_wildcard => Some(&**name),
            _ => None,
        })
    }

    /// Whether a pattern without a wildcard allows `host` on some port.
    pub(super) fn names(&self, host: &Host) -> bool {
        self.0.iter().any(|pattern| !pattern.is_wildcard && pattern.host == *host)
    }
}

/// Whether `address` is a loopback, private, link-local, multicast or other special-purpose
/// address.
fn is_local(address: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match address.to_canonical() {
        IpAddr::V4(address) => {
            // In order, the patterns match 0.0.0.0/8, carrier-grade NAT, IETF protocol assignments,
            // multicast and reserved addresses, and Azure's platform address.
            matches!(
                address.octets(),
                [0, ..]
                    | [100, 64..=127, ..]
                    | [192, 0, 0, _]
                    | [224..=255, ..]
                    | [168, 63, 129, 16]
            ) || address.is_loopback()
                || address.is_private()
                || address.is_link_local()
        }
        IpAddr::V6(address) => match address.segments() {
            // A NAT64 or 6to4 address leads to the IPv4 address that is embedded in it.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_local(embedded(high, low).into())
            }
            // All global unicast addresses are in 2000::/3.
            [first, ..] => !(0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowing(pattern: &str) -> AllowedHosts {
        AllowedHosts::parse(&[pattern.into()]).unwrap()
    }

    #[test]
    fn a_pattern_matches_its_hosts_and_no_other() {
        let table = [
            ("example.org", "example.org", 22, true),
            ("Example.ORG.", "EXAMPLE.org", 443, true),
            ("example.org", "example.org.", 443, true),
            ("example.org", "www.example.org", 443, false),
            ("example.org:443", "example.org", 443, true),
            ("example.org:443", "example.org", 80, false),
            ("*.example.org", "a.example.org", 443, true),
            ("*.example.org:443", "a.b.example.org", 443, true),
            ("*.example.org", "example.org", 443, false),
            ("*.example.org", "badexample.org", 443, false),
            ("*.example.org", "a.example.org.test", 443, false),
            ("127.0.0.1", "[::ffff:127.0.0.1]", 80, true),
            ("127.0.0.1", "localhost", 80, false),
            ("::1", "[0:0::1]", 80, true),
            ("[::1]", "[::1]", 80, true),
            ("[::1]:81", "[::1]", 80, false),
        ];
        for (pattern, host, port, expected) in table {
            let destination = HostAndPort { host: Host::parse(host).unwrap(), port };
            assert_eq!(
                allowing(pattern).allows(&destination),
                expected,
                "{pattern} on {destination}"
            );
        }
    }

    #[test]
    fn a_malformed_pattern_is_told_what_is_wrong() {
        let table = [
            ("https://example.org", "no scheme"),
            ("10.0.0.0/8", "prefix length"),
            ("example.org:", "a port"),
            ("example.org:0", "a port"),
            ("example.org:65536", "a port"),
            ("*", "first label"),
            ("a.*.org", "first label"),
            ("*example.org", "first label"),
            ("*.10.0.0.1", "an address"),
            ("bücher.example", "xn--"),
            ("", "one host name"),
            (".example.org", "one host name"),
            ("a.org,b.org", "one host name"),
            ("user@example.org", "one host name"),
            ("127.1", "one host name"),
            ("0x7f000001", "one host name"),
        ];
        for (pattern, expected) in table {
            let why = HostPattern::parse(pattern).unwrap_err();
            assert!(why.contains(expected), "{pattern}: {why}");
        }
    }

    #[test]
    fn a_name_leads_to_a_local_address_only_if_that_is_allowed_too() {
        let at = |address: &str| SocketAddr::new(address.parse().unwrap(), 443);
        let local = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 168.63.129.16 169.254.1.1 172.31.0.1 192.0.0.8 192.168.0.1 \
            224.0.0.1 255.255.255.255 :: ::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:c0a8:1:: fd00::1 fe80::1 ff02::1";
        for address in local.split(' ') {
            assert!(!allowing("example.org").allows_resolved(at(address)), "{address}");
            assert!(allowing(address).allows_resolved(at(address)), "{address}");
        }
        for address in [
            "100.128.0.1",
            "168.63.129.17",
            "172.32.0.1",
            "203.0.113.1",
            "2001:db8::1",
            "64:ff9b::cb00:7101",
        ] {
            assert!(allowing("example.org").allows_resolved(at(address)), "{address}");
        }
        assert!(!allowing("10.1.2.3:80").allows_resolved(at("10.1.2.3")));
    }
}
