//! Allowed hosts and published ports. Every server is the test's own, on the loopback, and the only
//! name is `localhost`, so that no DNS query is made even if a check fails.

mod direct;
pub(crate) mod probes;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{process, thread};

use beneath::audit::{Outcome, Record, Sink};
use beneath::exec::{Child, Command, Guarantee, Stdio, Tier};
use beneath::{ErrorKind, Operation, Policy, Sandbox};

use crate::probe;
use crate::support::*;

/// More than a socket's buffers hold at first.
const LARGE: usize = 1 << 20;

fn read_head(from: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && from.read_line(&mut head)? > 0 {}
    Ok(head)
}

/// Answers each request with the request itself. It accepts a `CONNECT` first, like a proxy.
struct Echo {
    port: u16,
    connections: Arc<AtomicUsize>,
}

impl Echo {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, connections) =
            (listener.local_addr().unwrap().port(), Arc::<AtomicUsize>::default());
        let count = connections.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                count.fetch_add(1, SeqCst);
                thread::spawn(|| Self::answer(BufReader::new(client)));
            }
        });
        Self { port, connections }
    }

    fn answer(mut client: BufReader<TcpStream>) -> io::Result<()> {
        let mut seen = read_head(&mut client)?;
        if seen.starts_with("CONNECT") {
            client.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            seen += &read_head(&mut client)?;
        }
        let length = seen.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        (&mut client)
            .take(length.map_or(0, |length| length.parse().unwrap()))
            .read_to_string(&mut seen)?;
        let status = if seen.contains("/missing ") { "404 Not Found" } else { "200 OK" };
        write!(
            client.get_mut(),
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{seen}",
            seen.len()
        )
    }

    fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The connections before one that this makes itself, so none is still waiting to be counted.
    fn connections(&self) -> usize {
        let mut own = TcpStream::connect(self.address()).unwrap();
        own.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        own.read_to_end(&mut Vec::new()).unwrap();
        self.connections.fetch_sub(1, SeqCst) - 1
    }
}

fn without_upstream(command: &mut process::Command) {
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
}

fn probing(sandbox: &Sandbox, tier: Tier, action: &str) -> Command {
    let mut command = probe::confined(sandbox, tier, action);
    command.timeout(Duration::from_secs(120));
    command
}

fn http_get(authority: &str) -> String {
    format!(
        "network ask GET http://{authority}/a?b HTTP/1.1\r\nHost: {authority}\r\nConnection: close\r\n\r\n"
    )
}

fn tunnel(authority: &str) -> String {
    format!(
        "network ask CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n|GET /inside HTTP/1.1\r\n\r\n"
    )
}

/// A `CONNECT` with nothing after it, for when it is to be refused.
fn bare_connect(authority: &str) -> String {
    format!("network ask CONNECT {authority} HTTP/1.1\r\nConnection: close\r\n\r\n")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.to_lowercase().contains(&part.to_lowercase()), "no {part:?} in {text:?}");
    }
}

#[test]
fn an_allowed_host_is_reached_by_http_and_by_connect() {
    alone(without_upstream, || {
        let (scene, server) = (Scene::new(), Echo::start());
        let with_rules = scene.sandbox.restrict(Policy::new().deny(".env")).unwrap();
        let address = server.address();
        for tier in tiers() {
            for sandbox in [&scene.sandbox, &with_rules] {
                let run =
                    |action: &str| probing(sandbox, tier, action).allow_host(&address).succeeds();
                assert_has(&run(&http_get(&address)), &["HTTP/1.1 200", "GET /a?b HTTP/1.1"]);
                assert_has(&run(&tunnel(&address)), &["GET /inside HTTP/1.1"]);
                let posted = run(&format!(
                    "network ask POST http://{address} HTTP/1.1\r\nHost: other.invalid\r\nHop: 1\r\nKept: 1\r\n\
                     Proxy-Authorization: x\r\nConnection: close, hop\r\nContent-Length: 4\r\n\r\nbody"
                ));
                assert_has(
                    &posted,
                    &["POST / HTTP/1.1", &format!("Host: {address}"), "Kept: 1", "\r\n\r\nbody"],
                );
                assert!(
                    !["other.invalid", "Hop", "Proxy-"].iter().any(|gone| posted.contains(gone)),
                    "{posted}"
                );
            }
        }
    });
}

struct Refused(mpsc::Sender<Record>);

impl Sink for Refused {
    fn record(&self, record: &Record) -> io::Result<()> {
        if record.operation() == Operation::Connect {
            self.0.send(record.clone()).unwrap();
        }
        Ok(())
    }
}

#[test]
fn another_host_or_port_is_refused_and_reported() {
    alone(without_upstream, || {
        let (scene, allowed, other) = (Scene::new(), Echo::start(), Echo::start());
        let (sender, records) = mpsc::channel();
        let sandbox = scene.sandbox.audit(Refused(sender)).unwrap();
        for tier in tiers() {
            for target in [other.address(), format!("localhost:{}", allowed.port)] {
                for action in [http_get(&target), bare_connect(&target)] {
                    let output = probing(&sandbox, tier, &action)
                        .allow_host(allowed.address())
                        .output()
                        .unwrap();
                    assert_has(&text(&output.stdout), &["HTTP/1.1 403", &target]);
                    assert!(output.status.enforcement().is_enforced(Guarantee::Network));
                    let refusal = &output.status.refusals()[0];
                    assert_eq!(
                        refusal.to_string(),
                        format!("connect {target:?}: the host is not allowed")
                    );
                    assert_eq!(refusal.missing_host(), Some(&*target));
                    let record = records.try_recv().unwrap();
                    assert_eq!(
                        (record.outcome(), record.path()),
                        (Outcome::Refused, target.as_ref())
                    );
                    assert!(record.command_id().is_some());
                }
            }
        }
        assert_eq!([allowed.connections(), other.connections()], [0, 0]);
    });
}

#[test]
fn a_name_leads_to_a_local_address_only_if_that_is_allowed_too() {
    alone(without_upstream, || {
        for tier in tiers() {
            let (scene, server) = (Scene::new(), Echo::start());
            let mut command =
                probing(&scene.sandbox, tier, &http_get(&format!("LocalHost:{}", server.port)));
            let output = command.allow_host("localhost").output().unwrap();
            assert_has(
                &text(&output.stdout),
                &["HTTP/1.1 403", "resolves to the local address 127.0.0.1"],
            );
            assert_eq!(server.connections(), 0);
            let remedy = output.status.refusals()[0].missing_host().unwrap();
            assert_eq!(remedy, server.address());
            assert_has(&command.allow_host(remedy).succeeds(), &["HTTP/1.1 200"]);
        }
    });
}

#[test]
fn a_malformed_request_gets_an_error() {
    alone(without_upstream, || {
        let (scene, server) = (Scene::new(), Echo::start());
        let (address, port) = (server.address(), server.port);
        let lines = [
            "GET /".into(),
            format!("GET https://{address}/"),
            format!("GET http://127.1:{port}/"),
            "CONNECT localhost".into(),
            "GET http://localhost:65616/".into(),
            "not a request".into(),
        ];
        for tier in tiers() {
            for line in &lines {
                let action = format!(
                    "network ask {line} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n"
                );
                assert_has(
                    &probing(&scene.sandbox, tier, &action).allow_host(&address).succeeds(),
                    &["HTTP/1.1 400"],
                );
            }
        }
    });
}

#[test]
fn nothing_gets_out_but_tcp_to_an_allowed_host() {
    alone(without_upstream, || {
        let (scene, server, allowed) = (Scene::new(), Echo::start(), Echo::start());
        let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (tcp, udp) = (server.address(), datagrams.local_addr().unwrap().to_string());
        let actions = [
            format!("tcp {tcp}"),
            format!("tcp [::ffff:127.0.0.1]:{}", server.port),
            format!("mptcp {tcp}"),
            format!("network fast-open {tcp}"),
            format!("network race {tcp}"),
            format!("network datagram {udp}"),
        ];
        for tier in tiers() {
            for action in &actions {
                let output = probing(&scene.sandbox, tier, action)
                    .allow_host(allowed.address())
                    .allow_host(&udp)
                    .output()
                    .unwrap();
                // In a network namespace a datagram can be sent, and arrives nowhere.
                let may_succeed = tier == Tier::Namespaces && action.contains("datagram");
                assert!(
                    may_succeed || output.status.code() == Some(probe::REFUSED),
                    "{action}: {output:?}"
                );
                if tier == Tier::Landlock && *action == actions[0] {
                    assert_has(&output.status.refusals()[0].to_string(), &[&tcp, "not allowed"]);
                }
            }
        }
        assert_eq!(server.connections(), 0);
        datagrams.set_nonblocking(true).unwrap();
        assert_eq!(datagrams.recv(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);

        for action in &actions {
            let is_optional =
                ["::ffff", "mptcp", "fast-open"].iter().any(|part| action.contains(part));
            if !probe::unconfined(action).status().unwrap().success() {
                assert!(is_optional, "{action} fails unconfined");
                say_not_run(&format!("this kernel cannot do {action}"));
            }
        }
        eventually("the control's datagram arrives", || datagrams.recv(&mut [0]).is_ok());
    });
}

#[test]
fn the_hosts_own_proxy_is_used_with_its_credentials() {
    let prepare = |command: &mut process::Command| {
        without_upstream(command);
        let url = format!("http://user:secret@{}", Echo::start().address());
        command.env("http_proxy", &url).env("HTTPS_PROXY", &url).env("no_proxy", "localhost");
    };
    alone(prepare, || {
        const CREDENTIALS: &str = "Proxy-Authorization: Basic dXNlcjpzZWNyZXQ=";
        for tier in tiers() {
            let (scene, server, other) = (Scene::new(), Echo::start(), Echo::start());
            let address = server.address();
            let run = |action: &str| {
                probing(&scene.sandbox, tier, action)
                    .allow_host(&address)
                    .allow_host("localhost")
                    .succeeds()
            };
            assert_has(
                &run(&http_get(&address)),
                &[&format!("GET http://{address}/a?b"), CREDENTIALS],
            );
            assert_has(
                &run(&tunnel(&address)),
                &[&format!("CONNECT {address}"), CREDENTIALS, "GET /inside"],
            );
            assert_has(&run(&http_get(&other.address())), &["HTTP/1.1 403"]);
            assert_eq!(server.connections(), 0);
            let direct = run(&http_get(&format!("localhost:{}", server.port)));
            assert!(direct.contains("GET /a?b") && !direct.contains("Basic"), "{direct}");
            assert!(!scene.shell(tier, "env").allow_host(&address).succeeds().contains("secret"));
        }
    });
}

#[test]
fn an_upstream_proxy_that_cannot_be_used_is_not_bypassed() {
    let prepare = |command: &mut process::Command| {
        without_upstream(command);
        command.env("all_proxy", format!("socks5://user:secret@{}", Echo::start().address()));
    };
    alone(prepare, || {
        for tier in tiers() {
            let why = Scene::new()
                .shell(tier, "true")
                .allow_host("localhost")
                .is_refused(ErrorKind::InvalidInput);
            assert!(
                why.contains("all_proxy: it is a socks5://") && !why.contains("secret"),
                "{why}"
            );
        }
    });
}

#[test]
fn the_proxy_serves_only_its_command() {
    alone(without_upstream, || {
        if !has(Tier::Landlock) {
            return;
        }
        let (scene, server) = (Scene::new(), Echo::start());
        let mut command =
            scene.shell(Tier::Landlock, r#"printf '%s\r\n\r\n' "${HTTP_PROXY#http://}"; cat"#);
        command.allow_host(server.address()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stranger = TcpStream::connect(first_words(&mut child)).unwrap();
        let _ = write!(stranger, "GET http://{}/ HTTP/1.1\r\n\r\n", server.address());
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
        assert_eq!(server.connections(), 0);
    });
}

#[test]
fn the_commands_own_loopback_is_not_proxied_unless_the_hosts_is_allowed() {
    alone(without_upstream, || {
        for tier in tiers() {
            let no_proxy =
                |host| Scene::new().shell(tier, "echo $no_proxy").allow_host(host).succeeds();
            assert_eq!(no_proxy("example.invalid"), "localhost,127.0.0.1,::1");
            assert_eq!(no_proxy("127.0.0.1:80"), "localhost,::1");
        }
    });
}

fn first_words(child: &mut Child) -> String {
    read_head(&mut BufReader::new(child.stdout.as_mut().unwrap())).unwrap().trim().into()
}

/// A port, and the socket that keeps the kernel from giving it to anyone else. The socket does not
/// listen, so a server that sets `SO_REUSEADDR` can bind the port.
fn reserve_port() -> (u16, std::os::fd::OwnedFd) {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
    let socket = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    rustix::net::bind(&socket, &std::net::SocketAddr::from(([0; 4], 0))).unwrap();
    let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap());
    (address.unwrap().port(), socket)
}

fn is_free(ip: &str, port: u16) -> bool {
    // Closing is not enough while another test's fork holds a copy.
    let release = |listener| rustix::net::shutdown(listener, rustix::net::Shutdown::Both).unwrap();
    TcpListener::bind((ip, port)).map(release).is_ok()
}

#[test]
fn a_published_port_is_reached_from_the_hosts_loopback_and_freed_afterwards() {
    let (scene, (port, _reserved)) = (Scene::new(), reserve_port());
    let has_ipv6 =
        TcpListener::bind("[::1]:0").map_err(|_| say_not_run("no IPv6 loopback")).is_ok();
    for tier in tiers() {
        for ip in ["127.0.0.1", "0.0.0.0"].into_iter().chain(has_ipv6.then_some("[::1]")) {
            let mut command = probing(&scene.sandbox, tier, &format!("network serve {ip}:{port}"));
            let mut child = command.publish(port).stdout(Stdio::piped()).spawn().unwrap();
            assert_eq!(first_words(&mut child), "ready");
            assert_eq!(["127.0.0.1", "127.0.0.2"].map(|ip| is_free(ip, port)), [false, true]);
            let exited = thread::spawn(move || child.wait().unwrap());
            for _ in 0..2 {
                let (mut client, mut answer) =
                    (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
                client.write_all(b"hello\r\n\r\n").unwrap();
                client.read_to_string(&mut answer).unwrap();
                assert_eq!((answer.len(), &answer[..5]), (LARGE + 9, "hello"));
            }
            assert!(exited.join().unwrap().success());
            assert!(is_free("127.0.0.1", port));
        }
        probing(&scene.sandbox, tier, &format!("network bind 127.0.0.1:{port}"))
            .publish(port)
            .succeeds();
    }
}

#[test]
fn what_cannot_be_granted_keeps_the_command_from_starting() {
    use ErrorKind::{InvalidInput, NotEnforceable};
    let (scene, taken) = (Scene::new(), Echo::start());
    for tier in tiers() {
        let command = || scene.shell(tier, "touch ran");
        assert_has(
            &command().allow_host("http://localhost").is_refused(InvalidInput),
            &["no scheme"],
        );
        assert_has(&command().publish(0).is_refused(InvalidInput), &["port 0"]);
        assert_has(
            &command().allow_host("localhost").allow_network().is_refused(InvalidInput),
            &["whole network"],
        );
        let in_use = command().publish(taken.port).output().unwrap_err().to_string();
        assert_has(&in_use, &[&format!("cannot publish port {}", taken.port), "in use"]);
        assert!(names(&scene.root).is_empty());
        let mut without_broker = scene.shell(tier, "true");
        let (port, _reserved) = reserve_port();
        without_broker.publish(port).no_broker();
        match tier {
            Tier::Landlock => assert_has(&without_broker.is_refused(NotEnforceable), &["broker"]),
            _ => drop(without_broker.succeeds()),
        }
    }
}

#[test]
fn requests_that_are_answered_early_do_not_pile_up_in_the_host() {
    alone(without_upstream, || {
        for tier in tiers() {
            let (scene, server) = (Scene::new(), TcpListener::bind("127.0.0.1:0").unwrap());
            // With small segments the buffers stay small, and the proxy cannot send all of a body.
            rustix::net::sockopt::set_socket_recv_buffer_size(&server, 2048).unwrap();
            let segment = [536];
            crate::call!(
                SYS_setsockopt,
                server.as_raw_fd(),
                libc::SOL_TCP,
                libc::TCP_MAXSEG,
                segment.as_ptr(),
                4
            )
            .unwrap();
            let address = server.local_addr().unwrap().to_string();
            let mut command = probing(&scene.sandbox, tier, &format!("network flood {address}"));
            command.allow_host(&address).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap();
            let before = names("/proc/self/fd").len();
            let answer_early = |(mut client, _): (TcpStream, _)| {
                thread::sleep(Duration::from_millis(20));
                client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
                client
            };
            server.set_nonblocking(true).unwrap();
            let mut unread = Vec::new();
            // On a slow host the proxy may hang up on a body that it has not read by then.
            let output = child.stdout.take().unwrap();
            rustix::io::ioctl_fionbio(&output, true).unwrap();
            eventually("the command has posted all", || {
                unread.extend(server.accept().ok().map(answer_early));
                rustix::io::read(&output, &mut [0]).is_ok()
            });
            assert!(names("/proc/self/fd").len() < before + unread.len() + 8);
        }
    });
}

#[test]
fn an_upstream_proxys_error_page_does_not_bring_its_credentials_back() {
    let prepare = |command: &mut process::Command| {
        without_upstream(command);
        command.env("http_proxy", format!("http://user:secret@{}", Echo::start().address()));
    };
    alone(prepare, || {
        let (scene, address) = (Scene::new(), Echo::start().address());
        for tier in tiers() {
            let action = http_get(&address).replace("/a?b", "/missing");
            let reply = probing(&scene.sandbox, tier, &action).allow_host(&address).succeeds();
            assert!(reply.contains(" 404 ") && !reply.contains("Basic"), "{reply}");
        }
    });
}

#[test]
fn the_proxy_follows_rfc_9110() {
    alone(without_upstream, || {
        let (scene, address) = (Scene::new(), Echo::start().address());
        let request = |line: &str, field: &str| {
            format!("{}\r\n{field}\r\n\r\n", line.replace("URL", &format!("http://{address}/")))
        };
        let table: [(_, &[&str]); 6] = [
            (
                request("GET URL HTTP/1.1", "Via: 1.1 a"),
                &["200 OK", "Date: ", "Via: 1.1 a\r\nVia: 1.1 beneath"],
            ),
            (request("GET URL HTTP/1.0", "A: b"), &["GET / HTTP/1.1", "Via: 1.0 beneath"]),
            (request("OPTIONS URL HTTP/1.1", "Max-Forwards: 5"), &["Max-Forwards: 4"]),
            (request("OPTIONS URL HTTP/1.1", "Max-Forwards: 0"), &["200 OK", "Content-Length: 0"]),
            (request("TRACE URL HTTP/1.1", "A: b"), &["HTTP/1.1 501"]),
            (
                format!("CONNECT {address} HTTP/1.1\r\n\r\nGET /early HTTP/1.1\r\n\r\n"),
                &["GET /early"],
            ),
        ];
        for tier in tiers() {
            for (request, expected) in &table {
                let mut command =
                    probing(&scene.sandbox, tier, &format!("network half-close {request}"));
                assert_has(&command.allow_host(&address).succeeds(), expected);
            }
        }
    });
}

#[test]
fn an_upstream_proxy_with_unescaped_credentials_is_used() {
    let prepare = |command: &mut process::Command| {
        without_upstream(command);
        let url = format!(r"http://CORP\user:p^w@{}", Echo::start().address());
        command.env("HTTP_PROXY", "").env("http_proxy", url);
    };
    alone(prepare, || {
        let (scene, server) = (Scene::new(), Echo::start());
        for tier in tiers() {
            let mut command = probing(&scene.sandbox, tier, &http_get(&server.address()));
            assert_has(
                &command.allow_host(server.address()).succeeds(),
                &["Basic Q09SUFx1c2VyOnBedw=="],
            );
        }
        assert_eq!(server.connections(), 0);
    });
}
