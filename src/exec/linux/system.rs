//! The host's system files and devices that every command may use, and the files generated to
//! replace some of them.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::fs::FileType;

use crate::ambient::HostLink;
use crate::exec::Tier;
use crate::exec::allowed::{AllowedPath, AllowedPaths, NodeType, follow};
use crate::exec::network::names;
use crate::exec::plan::{AccessMode, CommandRequest, GrantOrigin, User};

/// The parts of `/usr` that every command may read. The rest is not granted because it can hold
/// private data: containers keep projects in `/usr/src`, and settings in `/usr/local/etc`.
const OF_USR: &[&str] = &[
    "/usr/bin",
    "/usr/include",
    "/usr/lib",
    "/usr/lib32",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/libx32",
    "/usr/sbin",
    "/usr/share",
    "/usr/local/bin",
    "/usr/local/include",
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/local/libexec",
    "/usr/local/sbin",
    "/usr/local/share",
];

/// The other system paths that every command may read. `/etc` is granted entry by entry, because a
/// command that runs as root could otherwise read every secret in it.
const READABLE: &[&str] = &[
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/etc/alternatives",
    "/etc/bash.bashrc",
    "/etc/ca-certificates",
    "/etc/chromium",
    "/etc/chromium.d",
    "/etc/crypto-policies",
    // pip fails if `/etc/debian_version` exists and cannot be read.
    "/etc/debian_version",
    "/etc/fonts",
    "/etc/gitconfig",
    "/etc/inputrc",
    "/etc/java",
    "/etc/ld.so.cache",
    "/etc/locale.alias",
    "/etc/localtime",
    // Maven's `settings.xml` is left out, because it may hold passwords.
    "/etc/m2.conf",
    "/etc/maven/logging",
    "/etc/maven/m2.conf",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/pki/ca-trust",
    "/etc/pki/java",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/openssl.cnf",
    "/etc/pki/tls/openssl.d",
    "/etc/protocols",
    "/etc/services",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    // On NixOS, the symlinks in `/etc/ssl/certs` lead through these directories into `/nix/store`.
    "/etc/static/pki/tls/certs",
    "/etc/static/ssl/certs",
    "/var/cache/fontconfig",
];

const FOR_NETWORK: &[&str] =
    &["/etc/gai.conf", "/etc/host.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf"];

/// The only files of `/proc` that a command can read, unless it has its own `/proc` mount.
const OF_PROC: &[&str] = &["/proc/cpuinfo", "/proc/loadavg", "/proc/meminfo", "/proc/stat"];

const DEVICES: &[&str] =
    &["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];

/// The directories `/etc/python3.*` and `/etc/java-*`, which Python and Java need in order to
/// start. Their names contain a version, so they are found by listing `/etc`.
static VERSIONED: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    #[allow(clippy::disallowed_methods, reason = "the system's directories are host paths")]
    let entries = std::fs::read_dir("/etc").into_iter().flatten().flatten();
    let wanted = |name: &[u8]| name.starts_with(b"python3.") || name.starts_with(b"java-");
    entries.filter(|entry| wanted(entry.file_name().as_encoded_bytes())).map(|e| e.path()).collect()
});

/// Pairs of a path and the text that a command reads there in place of the host's file.
pub(super) type GeneratedFiles = Vec<(PathBuf, String)>;

/// Generates the files that replace the host's: `/etc/passwd` and `/etc/group` with only the
/// command's user and root, the files for name resolution if the network is not granted, and the
/// toolchains' settings with their secrets removed.
pub(super) fn generated_files(request: &CommandRequest, tier: Tier, home: &Path) -> GeneratedFiles {
    let User { uid, gid } = request.user.unwrap_or_else(User::of_host);
    let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
    // Include root, because programs that build archives look that user up by name and by id.
    let mut files = vec![
        ("/etc/group".into(), format!("sandbox:x:{gid}:\nroot:x:0:\n")),
        (
            "/etc/passwd".into(),
            format!("sandbox:x:{uid}:{gid}::{home}:/bin/sh\nroot:x:0:0::/root:/bin/sh\n"),
        ),
    ];
    if !request.network {
        let system = rustix::system::uname();
        let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_graphic());
        let name = system.nodename().to_str().ok().filter(is_plain).unwrap_or_default();
        let allowed = names::hosts_lines(&request.network_grants);
        files.push((
            "/etc/hosts".into(),
            format!("{allowed}127.0.0.1 localhost {name}\n::1 localhost\n"),
        ));
        files.extend(
            names::resolv_conf(&request.network_grants).map(|it| ("/etc/resolv.conf".into(), it)),
        );
    }
    // With namespaces, the file is placed at its symlink-free path. Otherwise the broker serves it,
    // and matches the path as the command spells it in the system call.
    files.extend(request.environment.redacted_files.iter().map(|file| {
        let at = if tier == Tier::Namespaces { &file.real } else { &file.spelled };
        (at.clone(), file.text.clone())
    }));
    files
}

fn readable(network: bool) -> impl Iterator<Item = &'static Path> {
    let networked = if network { FOR_NETWORK } else { &[] };
    let fixed = [OF_USR, READABLE, networked, OF_PROC].into_iter().flatten().map(Path::new);
    fixed.chain(VERSIONED.iter().map(PathBuf::as_path))
}

/// Returns the system paths that every command can read, including those where it gets a generated
/// file.
pub(in crate::exec) fn system_paths(network: bool) -> Vec<PathBuf> {
    let own = ["/etc/group", "/etc/hosts", "/etc/passwd"].iter().chain(DEVICES).map(Path::new);
    readable(network).chain(own).map(Path::to_owned).collect()
}

/// Adds the system paths and devices that exist on this host to `paths`.
#[allow(clippy::disallowed_methods, reason = "the system's directories are host paths")]
pub(super) fn add_to(paths: &mut AllowedPaths<'_>, network: bool) {
    let devices = DEVICES.iter().map(|path| (Path::new(path), AccessMode::Write));
    // On some systems `/usr` or `/usr/local` is a symlink. Resolve the paths beneath such a
    // symlink, because rules are matched against paths without symlinks.
    let moved = ["/usr", "/usr/local"].into_iter().find(|top| Path::new(top).is_symlink());
    for (path, access) in readable(network).map(|path| (path, AccessMode::Read)).chain(devices) {
        let is_moved = moved.into_iter().chain(["/etc/static"]).any(|top| path.starts_with(top));
        add(paths, path, access, is_moved);
    }
}

#[allow(clippy::disallowed_methods, reason = "the system's directories are host paths")]
fn add(paths: &mut AllowedPaths<'_>, at: &Path, access: AccessMode, is_moved: bool) -> Option<()> {
    let (mut host, mut stat) = (at.to_owned(), rustix::fs::lstat(at).ok()?);
    if is_moved || FileType::from_raw_mode(stat.st_mode).is_symlink() {
        host = follow(at).ok()?.0;
        if OF_USR.iter().any(|shown| host.starts_with(shown)) {
            paths.links.push(HostLink { at: at.to_owned(), target: host });
            return Some(());
        }
        // The symlink's target is not otherwise visible to the command, as when `/etc/resolv.conf`
        // leads into `/run`. So mount the target at the symlink's path.
        stat = rustix::fs::stat(&host).ok()?;
    }
    let (at, node_type, origin) = (at.to_owned(), NodeType::of(&stat), GrantOrigin::System);
    paths
        .add(AllowedPath {
            at,
            host,
            handle: None,
            node_type,
            access,
            origin,
            subpath_rules: Vec::new(),
        })
        .ok()
}
