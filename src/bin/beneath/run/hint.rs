//! Guesses at the flag that a command lacked. Nothing here runs unless it has failed.

use std::io::Read;
use std::path::{Path, PathBuf};

use beneath::Sandbox;
use beneath::exec::{ExitStatus, Toolchain};
use beneath::tools::one_line;

use super::Args;

/// The names, of folders or of the program, by which an installation is known.
const TOOLCHAINS: &[(Toolchain, &[&str])] = &[
    (Toolchain::Rust, &[".cargo", ".rustup", "cargo", "rustc", "rustup"]),
    (Toolchain::Python, &[".pyenv", "uv", "pipx"]),
    (Toolchain::Node, &[".nvm", "fnm", ".volta", "node"]),
    (Toolchain::Java, &["java", "javac", "mvn"]),
    (Toolchain::Go, &["go"]),
];

/// Whether every command can read this link-free path.
fn is_systems_own(path: &Path) -> bool {
    const FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib64", "libexec", "share"];
    let mut rests = ["/", "/usr", "/usr/local"].into_iter().flat_map(|top| path.strip_prefix(top));
    path.starts_with("/nix/store")
        || rests.any(|rest| FOLDERS.iter().any(|folder| rest.starts_with(folder)))
}

/// A line on how the command ended, if its exit code leaves that unclear.
pub(super) fn after(status: &ExitStatus, args: &Args, sandbox: &Sandbox) -> Option<String> {
    if status.timed_out() {
        return Some("the command timed out and was killed".into());
    }
    #[cfg(unix)]
    match status.signal() {
        Some(libc::SIGXCPU) => {
            return Some("the command reached its limit on processor time".into());
        }
        Some(libc::SIGXFSZ) => return Some("the command reached its limit on file size".into()),
        _ => {}
    }
    // What shells, `env` and the dynamic loader exit with when they cannot start a program.
    matches!(status.code(), Some(126 | 127)).then(|| {
        let general = "if a program or library was not found, grant it with --read or --toolchain";
        format!("hint: {}", missing_grant(args, sandbox).as_deref().unwrap_or(general))
    })
}

/// The flag that would put the program, or the interpreter of a script, within reach.
pub(super) fn missing_grant(args: &Args, sandbox: &Sandbox) -> Option<String> {
    let start = sandbox.root().join(args.current_dir.as_deref().unwrap_or(Path::new("")));
    let program = locate(args.program().as_ref(), &start)?;
    grant_for(&program, args, sandbox).or_else(|| {
        let interpreter = locate(&interpreter_of(&program, sandbox)?, &start)?;
        let grant = grant_for(&interpreter, args, sandbox)?;
        Some(format!("its interpreter is {interpreter:?}; {grant}"))
    })
}

/// Where the user's own shell would find `program`.
fn locate(program: &Path, start: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return Some(start.join(program));
    }
    let folders = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(program));
    candidates.find(|path| path.is_absolute() && is_executable(path))
}

/// Only for an executable: a script or a link in the root must not get to recommend a grant on any
/// folder that it likes.
fn grant_for(program: &Path, args: &Args, sandbox: &Sandbox) -> Option<String> {
    let real = program.canonicalize().ok().filter(|real| is_executable(real))?;
    let grants = &args.flags.grants;
    let mut granted = grants.read.iter().chain(&grants.write).flat_map(|path| path.canonicalize());
    if real.starts_with(sandbox.root())
        || is_systems_own(&real)
        || granted.any(|folder| real.starts_with(folder))
    {
        return None;
    }
    let holds_it = |names: &[&str]| real.iter().any(|name| names.iter().any(|one| name == *one));
    match TOOLCHAINS.iter().find(|(_, names)| holds_it(names)) {
        Some((toolchain, _)) if grants.toolchain.contains(toolchain) => None,
        Some((toolchain, _)) => Some(format!("try --toolchain {toolchain}")),
        None => Some(format!(
            "try --read {}, and run it as {}",
            word(installation(&real))?,
            word(&real)?
        )),
    }
}

/// `path` as one word that is safe to paste into a shell, unless it cannot be shown as it is.
pub(super) fn word(path: &Path) -> Option<String> {
    let text = path.to_str().filter(|text| one_line(text) == *text)?;
    Some(format!("'{}'", text.replace('\'', r"'\''")))
}

/// `PREFIX` for `PREFIX/bin/program` if that has libraries of its own, and otherwise just the file.
fn installation(program: &Path) -> &Path {
    let bin = program.parent().filter(|folder| folder.ends_with("bin"));
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or_default();
    let is_personal = |prefix: &Path| home.starts_with(prefix) || prefix == home.join(".local");
    let prefix = bin.and_then(Path::parent);
    prefix.filter(|prefix| prefix.join("lib").is_dir() && !is_personal(prefix)).unwrap_or(program)
}

fn interpreter_of(script: &Path, sandbox: &Sandbox) -> Option<PathBuf> {
    // The kernel reads no more than this either.
    const LONGEST: u64 = 256;
    let script = script.canonicalize().ok()?;
    // Through a handle, so that the policy holds and a FIFO does not block.
    let file = match script.starts_with(sandbox.root()) {
        true => sandbox.open(&script),
        false => Sandbox::new(script.parent()?).ok()?.open(&script),
    };
    let mut start = Vec::new();
    file.ok()?.take(LONGEST).read_to_end(&mut start).ok()?;
    let start = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let mut words = start.lines().next()?.split_whitespace();
    words.find(|word| !word.ends_with("/env") && !word.starts_with('-')).map(PathBuf::from)
}

fn is_executable(path: &Path) -> bool {
    #[cfg(unix)]
    if rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_err() {
        return false;
    }
    path.is_file()
}

#[cfg(all(test, unix))]
mod tests {
    #[test]
    fn what_is_installed_in_a_folder_of_its_own_in_usr_needs_a_grant() {
        let paths = ["/usr/bin/sh", "/usr/local/lib/x/y", "/usr/local/go/bin/go", "/usr/src/app/x"];
        let own = paths.map(|path| super::is_systems_own(path.as_ref()));
        assert_eq!(own, [true, true, false, false]);
    }
}
