//! Where each toolchain's installers put things.

use super::Toolchain::{self, Go, Java, Node, Python, Rust};

/// A directory that an installer creates, and the parts of it that a command may use.
pub(super) struct Layout {
    pub(super) toolchain: Toolchain,
    pub(super) location: Location,
    /// The paths that the command may read. These, `programs` and `settings` are relative to the
    /// directory, and an empty path means the whole directory.
    pub(super) readable: &'static [&'static str],
    /// The directories that are readable and are added to `PATH`.
    pub(super) programs: &'static [&'static str],
    /// Files that are readable unless they seem to hold a secret.
    pub(super) settings: &'static [&'static str],
    /// How to tell the tool where the directory is. The command has a different `HOME`, so the
    /// tool's default would not find it.
    pub(super) export: Option<Export>,
}

/// The setting that tells a tool where a directory is.
#[derive(Clone, Copy)]
pub(super) enum Export {
    Variable(&'static str),
    JavaProperty(&'static str),
}

pub(super) enum Location {
    /// The first of these directories that exists. Each is absolute, or starts with `~` or
    /// `$VARIABLE`.
    FirstOf(&'static [&'static str]),
    /// The directory `PREFIX`, if `program` on the host's `PATH` resolves to `PREFIX/bin/program`
    /// and `PREFIX/marker` exists.
    Prefix { program: &'static str, marker: &'static str },
    /// Each directory `PREFIX` for which `PREFIX/bin` is on the host's `PATH` and `PREFIX/marker`
    /// exists.
    PrefixesOnPath { marker: &'static str },
}

/// The readable parts of an installation prefix. `etc`, `conda-meta` and the rest of `share` are
/// left out, because a prefix such as `~/.local` keeps secrets there.
pub(super) const OF_PREFIX: &[&str] = &[
    "include",
    "lib",
    "lib64",
    "libexec",
    "share/terminfo",
    "share/zoneinfo",
    "ssl/cacert.pem",
    "ssl/cert.pem",
    "aarch64-conda-linux-gnu",
    "x86_64-conda-linux-gnu",
];
const OF_JDK: &[&str] = &["conf", "include", "jmods", "jre", "lib", "release"];
const OF_GOROOT: &[&str] = &["VERSION", "api", "go.env", "lib", "misc", "pkg", "src"];
const ALL: &[&str] = &[""];

/// The known layouts. On the command's `PATH`, directories that are on the host's `PATH` come
/// first, and the others follow in the order of these rows.
#[rustfmt::skip]
pub(super) const LAYOUTS: &[Layout] = &[
    at(Rust, &["$RUSTUP_HOME", "~/.rustup"]).read(ALL).export("RUSTUP_HOME"),
    at(Rust, &["$CARGO_HOME", "~/.cargo"]).run(&["bin"]).read(&["registry", "git"]).export("CARGO_HOME"),
    prefix(Rust, "rustc", "lib/rustlib").read(OF_PREFIX),
    prefix(Rust, "cargo", "lib/rustlib").read(OF_PREFIX),

    at(Python, &["$PYENV_ROOT", "~/.pyenv"]).run(&["shims", "bin"]).read(ALL).export("PYENV_ROOT"),
    at(Python, &["$PYTHONUSERBASE", "~/.local"]).run(&["bin"]).read(&["lib"]).export("PYTHONUSERBASE"),
    at(Python, &["$UV_PYTHON_INSTALL_DIR", "$XDG_DATA_HOME/uv/python", "~/.local/share/uv/python"])
        .read(ALL).export("UV_PYTHON_INSTALL_DIR"),
    at(Python, &["$UV_TOOL_DIR", "$XDG_DATA_HOME/uv/tools", "~/.local/share/uv/tools"]).read(ALL),
    at(Python, &["$UV_TOOL_BIN_DIR", "$XDG_BIN_HOME", "$XDG_DATA_HOME/../bin"]).run(ALL),
    at(Python, &["$PIPX_HOME", "~/.local/pipx", "$XDG_DATA_HOME/pipx", "~/.local/share/pipx",
        "~/Library/Application Support/pipx"]).read(&["venvs", "shared", "py"]),
    at(Python, &["$PIPX_BIN_DIR"]).run(ALL),
    prefix(Python, "python3", "bin/pydoc3").read(OF_PREFIX),

    at(Node, &["$NVM_DIR", "$XDG_CONFIG_HOME/nvm", "~/.nvm", "~/.config/nvm"]).read(&["versions"])
        .export("NVM_DIR"),
    at(Node, &["$FNM_DIR", "$XDG_DATA_HOME/fnm", "~/.local/share/fnm", "~/.fnm",
        "~/Library/Application Support/fnm"]).read(&["node-versions"]).export("FNM_DIR"),
    // Volta must be able to read its `layout.v3` or `layout.v4` file. Otherwise it tries to migrate
    // its directory, which is read-only, and fails.
    at(Node, &["$VOLTA_HOME", "~/.volta"]).run(&["bin"]).read(&["tools", "layout.v3", "layout.v4"])
        .export("VOLTA_HOME"),
    prefix(Node, "node", "include/node").read(OF_PREFIX),
    prefixes_on_path(Node, "lib/node_modules").read(&["lib/node_modules"]),
    at(Node, &["$NPM_CONFIG_PREFIX", "$npm_config_prefix"]).run(&["bin"]).read(&["lib/node_modules"]),
    at(Node, &["$PNPM_HOME", "$XDG_DATA_HOME/pnpm", "~/.local/share/pnpm", "~/Library/pnpm"])
        .run(&["", "bin"]),
    at(Node, &["~/.yarn"]).run(&["bin"]).read(&["lib"]),
    at(Node, &["$XDG_DATA_HOME/yarn/global", "~/.config/yarn/global"]).read(&["node_modules"]),
    at(Node, &["$BUN_INSTALL", "~/.bun"]).run(&["bin"]).read(&["install/global/node_modules"]),

    at(Java, &["$JAVA_HOME"]).run(&["bin"]).read(OF_JDK).export("JAVA_HOME"),
    prefix(Java, "java", "release").read(OF_JDK),
    prefix(Java, "mvn", "bin/m2.conf").read(&["boot", "conf/logging", "lib"])
        .settings(&["conf/settings.xml", "conf/toolchains.xml"]),
    at(Java, &["/etc/maven"]).settings(&["settings.xml", "toolchains.xml"]),
    at(Java, &["~/.m2/repository"]).read(ALL).java_property("maven.repo.local"),
    at(Java, &["$MAVEN_USER_HOME/wrapper/..", "~/.m2/wrapper/.."]).read(&["wrapper/dists"])
        .export("MAVEN_USER_HOME"),
    prefix(Java, "gradle", "lib/plugins").read(&["lib"]),
    at(Java, &["$GRADLE_RO_DEP_CACHE", "$GRADLE_USER_HOME/caches", "~/.gradle/caches"])
        .read(&["modules-2"]).export("GRADLE_RO_DEP_CACHE"),

    at(Go, &["$GOROOT"]).run(&["bin"]).read(OF_GOROOT).export("GOROOT"),
    prefix(Go, "go", "pkg/tool").read(OF_GOROOT),
    at(Go, &["$GOMODCACHE", "$GOPATH/pkg/mod", "~/go/pkg/mod"]).read(ALL).export("GOMODCACHE"),
    at(Go, &["$GOBIN", "$GOPATH/bin", "~/go/bin"]).run(ALL),

    prefix(Toolchain::Git, "git", "libexec/git-core").read(&["lib", "libexec", "share/git-core"]),
];

/// Maven ignores a cached artifact unless its settings name the mirror that the artifact came from,
/// and the command does not get those settings. This option points Maven at a tracking file that
/// does not exist, so it finds no origin to check.
pub(super) const IGNORE_MAVEN_ORIGINS: &str =
    "-Daether.enhancedLocalRepository.trackingFilename=_unused.repositories";

/// Returns the names of the environment variables that `toolchain` copies unchanged from this
/// process to the command.
pub(super) fn passed_variables(toolchain: Toolchain) -> &'static [&'static str] {
    match toolchain {
        Rust => &["RUSTUP_TOOLCHAIN"],
        Python => &["PYENV_VERSION"],
        Node | Java | Toolchain::VirtualEnv => &[],
        Go => &["GOTOOLCHAIN"],
        Toolchain::Git => {
            &["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"]
        }
    }
}

const fn at(toolchain: Toolchain, candidates: &'static [&'static str]) -> Layout {
    let location = Location::FirstOf(candidates);
    Layout { toolchain, location, readable: &[], programs: &[], settings: &[], export: None }
}

const fn prefix(toolchain: Toolchain, program: &'static str, marker: &'static str) -> Layout {
    Layout { location: Location::Prefix { program, marker }, ..at(toolchain, &[]).run(&["bin"]) }
}

const fn prefixes_on_path(toolchain: Toolchain, marker: &'static str) -> Layout {
    Layout { location: Location::PrefixesOnPath { marker }, ..at(toolchain, &[]).run(&["bin"]) }
}

impl Layout {
    const fn read(self, readable: &'static [&'static str]) -> Self {
        Self { readable, ..self }
    }

    const fn run(self, programs: &'static [&'static str]) -> Self {
        Self { programs, ..self }
    }

    const fn settings(self, settings: &'static [&'static str]) -> Self {
        Self { settings, ..self }
    }

    const fn export(self, variable: &'static str) -> Self {
        Self { export: Some(Export::Variable(variable)), ..self }
    }

    const fn java_property(self, name: &'static str) -> Self {
        Self { export: Some(Export::JavaProperty(name)), ..self }
    }
}
