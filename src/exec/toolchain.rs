//! Grants for compilers and interpreters that are installed under the home folder.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::guarantee::named;

named! {
    /// A toolchain under the home folder, for [`Command::toolchain`](super::Command::toolchain).
    pub enum Toolchain {
        /// rustup's toolchains, and cargo's programs and downloaded crates. Cargo's `config.toml`
        /// too, unless it seems to hold a secret.
        Rust => "rust",
        /// the interpreters of pyenv and uv, and the packages of `pip install --user`.
        Python => "python",
        /// the versions of nvm, fnm and Volta.
        Node => "node",
    }
}

/// What using a toolchain takes. Any of the paths may be absent.
#[derive(Debug, Default)]
pub(super) struct Installation {
    pub(super) readable: Vec<PathBuf>,
    pub(super) programs: Vec<PathBuf>,
    pub(super) variables: Vec<(OsString, OsString)>,
}

impl Toolchain {
    pub(super) fn locate(self) -> Installation {
        let mut found = Installation::default();
        let Some(home) = std::env::home_dir() else { return found };
        match self {
            Self::Rust => {
                let rustup = found.home("RUSTUP_HOME", home.join(".rustup"));
                let cargo = found.home("CARGO_HOME", home.join(".cargo"));
                found.programs.push(cargo.join("bin"));
                found.readable.push(rustup);
                found.readable.extend(["bin", "registry", "git"].map(|name| cargo.join(name)));
                let configs = ["config.toml", "config"].map(|name| cargo.join(name));
                found.readable.extend(configs.into_iter().filter(|file| holds_no_secret(file)));
                found.pass("RUSTUP_TOOLCHAIN");
            }
            Self::Python => {
                let pyenv = found.home("PYENV_ROOT", home.join(".pyenv"));
                let user = found.home("PYTHONUSERBASE", home.join(".local"));
                found.programs.extend([pyenv.join("shims"), pyenv.join("bin"), user.join("bin")]);
                found.readable.extend([pyenv, user.join("bin"), user.join("lib")]);
                found.readable.push(home.join(".local/share/uv/python"));
                found.pass("PYENV_VERSION");
            }
            Self::Node => {
                let nvm = found.home("NVM_DIR", home.join(".nvm"));
                let fnm = found.home("FNM_DIR", home.join(".local/share/fnm"));
                let volta = found.home("VOLTA_HOME", home.join(".volta"));
                found.readable.extend([nvm.join("versions"), fnm.join("node-versions")]);
                found.readable.extend([volta.join("bin"), volta.join("tools")]);
            }
        }
        found.prefer_active_versions();
        found
    }
}

#[allow(clippy::disallowed_methods, reason = "a toolchain is a grant of host paths")]
impl Installation {
    /// The folder that `variable` names, else `default`. The command has another `HOME`, so it is
    /// told.
    fn home(&mut self, variable: &str, default: PathBuf) -> PathBuf {
        let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        let folder = set.unwrap_or(default);
        if folder.is_dir() {
            self.variables.push((variable.into(), folder.clone().into()));
        }
        folder
    }

    fn pass(&mut self, variable: &str) {
        self.variables.extend(std::env::var_os(variable).map(|value| (variable.into(), value)));
    }

    /// Version managers choose by putting a folder of theirs on the host's `PATH`.
    fn prefer_active_versions(&mut self) {
        let granted: Vec<_> = self.readable.iter().flat_map(|path| path.canonicalize()).collect();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let candidates = std::env::split_paths(&path).chain(std::mem::take(&mut self.programs));
        for folder in candidates.flat_map(|folder| folder.canonicalize()) {
            if granted.iter().any(|grant| folder.starts_with(grant))
                && !self.programs.contains(&folder)
            {
                self.programs.push(folder);
            }
        }
    }
}

#[allow(clippy::disallowed_methods, reason = "a toolchain is a grant of host paths")]
fn holds_no_secret(config: &Path) -> bool {
    const LONGEST: u64 = 1 << 20;
    let mut text = String::new();
    config.is_file()
        && std::fs::File::open(config)
            .and_then(|file| file.take(LONGEST).read_to_string(&mut text))
            .is_ok_and(|length| (length as u64) < LONGEST)
        && !["token", "secret", "password", "key", "@", "[env", "env."]
            .iter()
            .any(|sign| text.to_ascii_lowercase().contains(sign))
}
