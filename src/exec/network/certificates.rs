//! Lets a command use the CA certificates, such as a company's own, that environment variables like
//! `SSL_CERT_FILE` point to.

#![allow(clippy::disallowed_methods, reason = "the user's variables name host paths")]

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::exec::plan::{AccessMode, CommandRequest, Grant, GrantOrigin};

/// The environment variables that name a file of certificates in PEM format.
const FILE_VARIABLES: &[&str] = &[
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PGSSLROOTCERT",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];

/// The environment variables that list directories of certificates named by `openssl rehash`.
const DIRECTORY_VARIABLES: &[&str] = &["GIT_SSL_CAPATH", "SSL_CERT_DIR"];

/// Certificate directories that every command can already read, and that need no grant.
const SYSTEM_DIRECTORIES: &[&str] = &["/etc/ssl/certs", "/etc/pki/tls/certs", "/usr/lib/ssl/certs"];

const MAX_FILE_SIZE: u64 = 16 << 20;

/// Passes the certificate variables to the command, and grants read access to the certificates that
/// they name. Never grants a file that also holds a private key, or a whole directory.
pub(in crate::exec) fn add_to(request: &mut CommandRequest) {
    for name in FILE_VARIABLES.iter().chain(DIRECTORY_VARIABLES) {
        let Some(value) = std::env::var_os(name) else { continue };
        if request.environment.extra.insert(name.into(), value.clone()).as_ref() == Some(&value) {
            continue;
        }
        let named = match DIRECTORY_VARIABLES.contains(name) {
            true => std::env::split_paths(&value).collect(),
            false => vec![PathBuf::from(value)],
        };
        let is_needed = |path: &PathBuf| {
            path.is_absolute() && !SYSTEM_DIRECTORIES.iter().any(|top| path.starts_with(top))
        };
        for path in named.into_iter().filter(is_needed).flat_map(files_at) {
            if !request.grants.iter().any(|grant| grant.path == path)
                && holds_only_certificates(&path)
            {
                request.grants.push(Grant {
                    path,
                    access: AccessMode::Read,
                    origin: GrantOrigin::Optional,
                });
            }
        }
    }
}

/// Returns the entries of `path` with hashed names such as `5ed36f99.0`, or `path` itself if it is
/// not a directory.
fn files_at(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(&path) else { return vec![path] };
    let is_hashed = |path: &PathBuf| {
        let parts = path.file_name().and_then(|name| name.to_str()?.split_once('.'));
        parts.is_some_and(|(hash, index)| {
            hash.len() == 8 && u32::from_str_radix(hash, 16).is_ok() && index.parse::<u32>().is_ok()
        })
    };
    entries.flatten().map(|entry| entry.path()).filter(is_hashed).collect()
}

fn holds_only_certificates(path: &Path) -> bool {
    let mut bytes = Vec::new();
    let read = |file: std::fs::File| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes);
    let is_whole = path.is_file()
        && std::fs::File::open(path).and_then(read).is_ok_and(|len| (len as u64) < MAX_FILE_SIZE);
    let text = String::from_utf8_lossy(&bytes);
    is_whole && text.contains("CERTIFICATE-----") && !text.contains("PRIVATE KEY-----")
}
