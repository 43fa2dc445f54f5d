//! The listeners in a caller's network namespace, from `/proc/net`. See proc_net(5).

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::super::caller::Caller;

pub(super) struct SocketRow {
    /// The socket's local address. An IPv4-mapped address is converted to IPv4.
    pub(super) ip: IpAddr,
    pub(super) inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Transport {
    Tcp,
    Udp,
}

impl super::Sockets {
    /// Lists the TCP listeners or the UDP sockets on `port` in the caller's network namespace, for
    /// IPv4 and IPv6.
    pub(super) fn on_port(
        &self,
        caller: Caller<'_>,
        transport: Transport,
        port: u16,
    ) -> Result<Vec<SocketRow>> {
        // Prefer `sock_diag`, which is much faster than reading `/proc/net`. Fall back to
        // `/proc/net` if the kernel lacks `sock_diag`, or if the command has its own network
        // namespace, which the broker's `sock_diag` query would not see.
        let listed =
            self.scope.shares_loopback.then(|| super::diag::bound_sockets(transport, port));
        listed.and_then(Result::ok).map_or_else(|| read_table(caller, transport, port), Ok)
    }
}

fn read_table(caller: Caller<'_>, transport: Transport, port: u16) -> Result<Vec<SocketRow>> {
    const LISTEN: &str = "0A";
    let (mut found, port) = (Vec::new(), format!(":{port:04X}"));
    for table in if transport == Transport::Tcp { ["tcp", "tcp6"] } else { ["udp", "udp6"] } {
        let path = format!("{}/net/{table}", caller.thread);
        let file = match rustix::fs::openat(caller.proc, path, OFlags::CLOEXEC, Mode::empty()) {
            // `tcp6` and `udp6` are missing if the kernel has no IPv6.
            Err(Errno::NOENT) if table.ends_with('6') => continue,
            opened => File::from(opened?),
        };
        // The TCP table lists listeners before connections, so the loop stops at the first
        // connection. A small buffer keeps the kernel from formatting the rest of the table.
        for line in BufReader::with_capacity(256, file).lines().skip(1) {
            let line = line.map_err(|_| Errno::IO)?;
            let columns: Vec<_> = line.split_whitespace().collect();
            let [_, local, _, state, _, _, _, _, _, inode, ..] = columns[..] else { break };
            if transport == Transport::Tcp && state != LISTEN {
                break;
            }
            if let Some(ip) = local.strip_suffix(&port) {
                let (ip, inode) = parse_ip(ip).zip(inode.parse().ok()).ok_or(Errno::IO)?;
                found.push(SocketRow { ip, inode });
            }
        }
    }
    Ok(found)
}

/// Parses an address from `/proc/net`, where each 32-bit word is printed as a native-endian
/// integer.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let words = u128::from_str_radix(hex, 16).ok()?;
    let word = |index: u32| ((words >> (32 * index)) as u32).to_ne_bytes();
    if hex.len() == 8 {
        return Some(Ipv4Addr::from(word(0)).into());
    }
    let bytes: [u8; 16] = [3, 2, 1, 0].map(word).as_flattened().try_into().ok()?;
    Some(Ipv6Addr::from(bytes).to_canonical())
}

/// Returns the inode numbers of the Unix listeners whose abstract name may be `name`.
///
/// `/proc/net/unix` does not escape newlines, so only the first line of a name is compared. A
/// crafted name can therefore add false matches, but cannot hide a real one.
pub(super) fn abstract_listeners(caller: Caller<'_>, name: &[u8]) -> Result<Vec<u64>> {
    const LISTENING: &[u8] = b"00010000";
    let first_line = name.iter().take_while(|&&byte| byte != b'\n');
    let spelled = first_line.map(|&byte| if byte == 0 { b'@' } else { byte });
    let suffix: Vec<_> = b" @".iter().copied().chain(spelled).collect();
    let table = caller.read_file("net/unix")?;
    let rows = table.split(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(&*suffix));
    let inode = |row: &[u8]| {
        let columns: Vec<_> = row.split(|&byte| byte == b' ').filter(|it| !it.is_empty()).collect();
        let [_, _, _, LISTENING, _, _, inode] = columns[..] else { return None };
        str::from_utf8(inode).ok()?.parse().ok()
    };
    Ok(rows.filter_map(inode).collect())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn both_sources_give_a_sockets_address_and_inode() {
        let proc = crate::exec::linux::broker::open_host_proc().unwrap();
        let caller = Caller { thread: std::process::id(), proc: proc.as_fd() };
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let (Ok(tcp), Ok(udp)) = (TcpListener::bind(address), UdpSocket::bind(address)) else {
                assert_eq!(address, "[::1]:0", "only IPv6 may be missing");
                continue;
            };
            for (transport, socket, local) in [
                (Transport::Tcp, tcp.as_fd(), tcp.local_addr()),
                (Transport::Udp, udp.as_fd(), udp.local_addr()),
            ] {
                let (local, inode) = (local.unwrap(), rustix::fs::fstat(socket).unwrap().st_ino);
                let has = |rows: Vec<SocketRow>| {
                    rows.iter().any(|it| (it.ip, it.inode) == (local.ip(), inode))
                };
                assert!(has(read_table(caller, transport, local.port()).unwrap()));
                match super::super::diag::bound_sockets(transport, local.port()) {
                    Ok(rows) => assert!(has(rows)),
                    Err(errno) => eprintln!("NOT RUN: no sock_diag: {errno}"),
                }
            }
        }
    }
}
