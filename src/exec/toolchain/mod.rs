//! Grants for compilers, interpreters and git, wherever the user has installed them.

#![allow(clippy::disallowed_methods, reason = "a toolchain is a grant of host paths")]

mod cargo_config;
mod git_config;
mod gradle;
mod host;
mod layouts;
mod virtual_env;
mod worktree;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use self::git_config::GitIdentity;
pub(super) use self::git_config::GitSettings;
use self::host::{first_directory, host_path, is_on_system_path, is_outside, read_settings};
use self::layouts::{Export, LAYOUTS, Layout, Location};
use self::worktree::Worktree;
use super::Guarantee;
use super::environment::{PrivateFile, RedactedFile};
use super::guarantee::{Requirement, named};
use super::plan::{AccessMode, CommandRequest, Grant, GrantOrigin};
use crate::Sandbox;

named! {
    /// A set of development tools, for [`Command::toolchain`](super::Command::toolchain).
    pub enum Toolchain {
        /// rustup's toolchains or the Rust on `PATH`, cargo's programs and downloaded crates, and
        /// cargo's settings without their secrets.
        Rust => "rust",
        /// the interpreters of pyenv and uv or the one on `PATH`, what `pip install --user`,
        /// `uv tool` and pipx have installed, and all that `venv` grants.
        Python => "python",
        /// the versions of nvm, fnm and Volta or the Node.js on `PATH`, and the programs that npm,
        /// pnpm, Yarn and Bun have installed globally.
        Node => "node",
        /// the git on `PATH`, and the user's name and email even outside a repository. In a linked
        /// worktree, also its repository, where the command can commit but cannot change hooks or
        /// settings; that requires [`Guarantee::LiveRules`].
        Git => "git",
        /// the JDK of `JAVA_HOME` or `PATH`, Maven and Gradle, and what they have downloaded.
        Java => "java",
        /// the Go of `GOROOT` or `PATH`, and its downloaded modules and installed programs.
        Go => "go",
        /// the Python environment that `VIRTUAL_ENV` or `CONDA_PREFIX` names, and the interpreter
        /// that it was made from.
        VirtualEnv => "venv",
    }
}

impl Toolchain {
    /// Returns the toolchain that would let a command of `sandbox` read the host's `path`, if there
    /// is one.
    #[cfg(feature = "cli")]
    pub(crate) fn providing(path: impl AsRef<Path>, sandbox: &Sandbox) -> Option<Self> {
        let real = path.as_ref().canonicalize().ok()?;
        Self::ALL.iter().copied().find(|toolchain| {
            let readable = toolchain.find(sandbox).readable;
            readable.iter().flat_map(|path| path.canonicalize()).any(|top| real.starts_with(top))
        })
    }

    fn find(self, sandbox: &Sandbox) -> Installation {
        let mut found = Installation::default();
        for layout in LAYOUTS.iter().filter(|layout| layout.toolchain == self) {
            found.add(layout, sandbox);
        }
        found.variables.extend(passed_variables(self));
        found.programs = found.search_path(sandbox);
        match self {
            Self::Rust => cargo_config::add_to(&mut found, sandbox),
            Self::Python | Self::VirtualEnv => virtual_env::add_to(&mut found, sandbox),
            Self::Java => {
                gradle::add_to(&mut found);
                if first_directory(&["~/.m2/repository"]).is_some() {
                    found.java_options.push(layouts::IGNORE_MAVEN_ORIGINS.into());
                }
            }
            Self::Node | Self::Git | Self::Go => {}
        }
        found
    }

    /// Adds this toolchain to a command's request, and to the command's copy of the sandbox.
    pub(super) fn add_to(self, request: &mut CommandRequest, sandbox: &mut Sandbox) {
        let found = self.find(sandbox);
        if self == Self::Git {
            let mut programs = found.programs.iter().map(|directory| directory.join("git"));
            let program = programs.find(|path| path.is_file()).unwrap_or("git".into());
            request.environment.git = GitSettings::load(&program, sandbox, GitIdentity::Shown);
            let worktree = Worktree::of(sandbox);
            if let Some(joined) = worktree.and_then(|worktree| worktree.mount_in(sandbox).ok()) {
                *sandbox = joined;
                // Require `live-rules`. A scan at launch protects only existing files, so the
                // command could create the repository's `config.worktree` and make the user's git
                // run a program.
                if !request.requirements.is(Guarantee::LiveRules, Requirement::Waived) {
                    request.requirements.set(Guarantee::LiveRules, Requirement::Required);
                }
            }
        }
        let environment = &mut request.environment;
        environment.extra.extend(found.variables);
        environment.extra_path.retain(|directory| !found.activated.contains(directory));
        let activated = found.activated.into_iter().filter(|directory| fits_on_path(directory));
        environment.extra_path.splice(..0, activated);
        environment.extra_path.extend(found.programs);
        environment.java_options.extend(found.java_options);
        environment.private_files.extend(found.private_files);
        environment.private_variables.extend(found.private_variables);
        environment.redacted_files.extend(found.redacted);
        let grant = |path| Grant { path, access: AccessMode::Read, origin: GrantOrigin::Optional };
        request.grants.extend(found.readable.into_iter().map(grant));
    }
}

/// Returns `request` with the default git settings added, unless it needs none or already has some.
pub(super) fn with_git_settings<'a>(
    request: &'a CommandRequest,
    sandbox: &Sandbox,
) -> Cow<'a, CommandRequest> {
    let load = || {
        let is_repository = host::root_of(sandbox)?.join(".git").symlink_metadata().is_ok();
        let identity = if is_repository { GitIdentity::Shown } else { GitIdentity::Withheld };
        let settings = GitSettings::by_default(sandbox, identity)?;
        let mut request = request.clone();
        request.environment.git = Some(settings);
        if is_repository {
            request.environment.extra.extend(passed_variables(Toolchain::Git));
        }
        Some(request)
    };
    let loaded = request.environment.lacks_git_settings().then(load).flatten();
    loaded.map_or(Cow::Borrowed(request), Cow::Owned)
}

fn passed_variables(toolchain: Toolchain) -> impl Iterator<Item = (OsString, OsString)> {
    let names = layouts::passed_variables(toolchain).iter();
    names.filter_map(|name| Some((name.into(), std::env::var_os(name)?)))
}

/// What a command needs to use a toolchain. Any of the paths may be absent.
#[derive(Default)]
struct Installation {
    readable: Vec<PathBuf>,
    /// Directories for the command's `PATH`.
    programs: Vec<PathBuf>,
    /// The `bin` directory of the activated Python virtual environment or conda environment. It
    /// goes at the front of the command's `PATH`, before the directories of any toolchain.
    activated: Vec<PathBuf>,
    variables: Vec<(OsString, OsString)>,
    java_options: Vec<OsString>,
    private_files: Vec<(PathBuf, PrivateFile)>,
    private_variables: Vec<(&'static str, &'static str)>,
    redacted: Vec<RedactedFile>,
}

impl Installation {
    fn add(&mut self, layout: &Layout, sandbox: &Sandbox) {
        let directories = match layout.location {
            Location::FirstOf(candidates) => Vec::from_iter(first_directory(candidates)),
            Location::Prefix { program, marker } => {
                Vec::from_iter(self.prefix_of(program, marker, sandbox))
            }
            Location::PrefixesOnPath { marker } => prefixes_on_path(marker, sandbox),
        };
        for directory in directories {
            let paths = |parts: &'static [&str]| parts.iter().map(|part| directory.join(part));
            self.readable.extend(paths(layout.readable).chain(paths(layout.programs)));
            self.readable.extend(paths(layout.settings).filter(|file| holds_no_secret(file)));
            self.programs.extend(paths(layout.programs));
            match layout.export {
                Some(Export::Variable(name)) => {
                    self.variables.push((name.into(), directory.into()))
                }
                Some(Export::JavaProperty(name)) => {
                    self.java_options.push_mut(format!("-D{name}=").into()).push(directory);
                }
                None => {}
            }
        }
    }

    /// Returns the installation prefix of `program`, as found on the host's `PATH`. Returns `None`
    /// for a program in a system directory, which every command can already read.
    fn prefix_of(&mut self, program: &str, marker: &str, sandbox: &Sandbox) -> Option<PathBuf> {
        let mut candidates = host_path().into_iter().map(|directory| directory.join(program));
        let real = candidates.find(|path| path.is_file() && is_outside(path, sandbox))?;
        let real = real.canonicalize().ok()?;
        let bin = real.parent().filter(|bin| bin.ends_with("bin") && !is_on_system_path(bin))?;
        if bin.starts_with("/nix/store") {
            // Every command can already read the Nix store, so no grant is needed. Just add `bin`
            // to `PATH`, without looking for `marker`, which a Nix wrapper package may lack.
            self.programs.push(bin.to_owned());
            return None;
        }
        bin.parent().filter(|prefix| prefix.join(marker).exists()).map(Path::to_owned)
    }

    /// The directories for the command's `PATH`. A version manager selects a version by putting its
    /// directory on the host's `PATH`, so those directories come first.
    fn search_path(&self, sandbox: &Sandbox) -> Vec<PathBuf> {
        let granted: Vec<_> = self.readable.iter().flat_map(|path| path.canonicalize()).collect();
        let real_if_granted = |directory: PathBuf| {
            let real = directory.canonicalize().ok()?;
            let is_granted = granted.iter().any(|grant| real.starts_with(grant));
            (is_granted && is_outside(&directory, sandbox)).then_some(real)
        };
        let on_path = if granted.is_empty() { Vec::new() } else { host_path() };
        let active = on_path.into_iter().filter_map(real_if_granted);
        let mut directories = Vec::new();
        for directory in active.chain(self.programs.iter().flat_map(|own| own.canonicalize())) {
            let is_new = !is_on_system_path(&directory) && !directories.contains(&directory);
            if is_new && fits_on_path(&directory) {
                directories.push(directory);
            }
        }
        directories
    }
}

fn fits_on_path(directory: &Path) -> bool {
    std::env::join_paths([directory]).is_ok()
}

/// Each `PREFIX` that holds `marker` and whose `PREFIX/bin` is on the host's `PATH`.
fn prefixes_on_path(marker: &str, sandbox: &Sandbox) -> Vec<PathBuf> {
    let prefix = |bin: PathBuf| {
        let is_own = bin.ends_with("bin") && !is_on_system_path(&bin.canonicalize().ok()?);
        let prefix = bin.parent().filter(|prefix| is_own && prefix.join(marker).is_dir())?;
        is_outside(&bin, sandbox).then(|| prefix.to_owned())
    };
    host_path().into_iter().filter_map(prefix).collect()
}

/// Whether one of Maven's XML files shows no sign of a secret.
fn holds_no_secret(settings: &Path) -> bool {
    const SIGNS: [&str; 7] = ["token", "secret", "password", "key", "@", "env.", "<server>"];
    let Ok(Ok(text)) = read_settings(settings).map(String::from_utf8) else { return false };
    // Strip XML comments first, because Maven's stock settings have example passwords in them.
    let text: String = text.split("-->").filter_map(|part| part.split("<!--").next()).collect();
    !text.contains('\0') && !SIGNS.iter().any(|sign| text.to_ascii_lowercase().contains(sign))
}
