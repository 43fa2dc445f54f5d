//! `--profile FILE`: flags and a policy, kept in TOML.

use std::io;
use std::path::{Path, PathBuf};

use crate::settings_file::{self, Mistake, ReadError, Setting};
use crate::tools::one_line;
use crate::{Policy, Sandbox};
use clap::builder::{PathBufValueParser, TypedValueParser};

use crate::cli::command_flags::CommandFlags;
use crate::cli::shell::expand_home;
use crate::cli::values::{self, parsed, text};

/// Every earlier version must go on being read.
const VERSION: u64 = 1;

/// What `beneath profile` prints.
pub(crate) const FOR_AGENTS: &str = include_str!("../../profiles/agent.toml");

/// A profile file: a policy, and the grants and limits of commands.
#[derive(Clone, Default)]
pub struct Profile {
    pub(crate) path: PathBuf,
    pub(crate) commands: CommandFlags,
    /// For `run` alone: a server's commands run side by side, and only one could have the port.
    pub(crate) publish: Vec<u16>,
    pub(crate) mcp: McpKeys,
    policy: Policy,
    /// Under `[policy]`, but not a key of a policy file, which can only take access away.
    pub(crate) writes_through_hard_links: bool,
}

/// There is no key for `--allow-commands`, so that a client's settings show whether it gives a shell.
#[derive(Clone, Default)]
pub(crate) struct McpKeys {
    pub(crate) max_bytes: Option<usize>,
    pub(crate) max_results: Option<usize>,
    pub(crate) max_media_bytes: Option<u64>,
    pub(crate) shell: Option<String>,
}

impl std::fmt::Debug for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Profile").field(&self.path).finish()
    }
}

impl Profile {
    /// Returns `sandbox` under the profile's policy.
    ///
    /// # Errors
    /// Those of [`Sandbox::restrict`] and [`Sandbox::write_through_hard_links`].
    pub fn apply_to_sandbox(&self, sandbox: &Sandbox) -> crate::Result<Sandbox> {
        match self.writes_through_hard_links {
            true => self.restrict(&sandbox.write_through_hard_links()?),
            false => self.restrict(sandbox),
        }
    }

    /// Gives `command` the profile's grants and limits.
    ///
    /// # Errors
    /// [`InvalidInput`](io::ErrorKind::InvalidInput) if the profile both requires and waives a
    /// guarantee.
    pub fn apply_to_command(&self, command: &mut crate::exec::Command) -> io::Result<()> {
        let command = self.publish.iter().copied().fold(command, crate::exec::Command::publish);
        self.commands.apply(command).map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))
    }

    /// Returns `tools` without the guards that the profile lifts.
    pub fn apply_to_tools(&self, tools: crate::tools::Tools) -> crate::tools::Tools {
        self.commands.guards.apply_to_tools(tools)
    }

    pub(crate) fn parser() -> impl TypedValueParser<Value = Self> {
        PathBufValueParser::new().try_map(|path| {
            Self::load(expand_home(&path)).map_err(|error| one_line(&error.to_string()).to_string())
        })
    }

    /// Restricts `sandbox` by the policy, which protects the profile's own file too.
    pub(crate) fn restrict(&self, sandbox: &Sandbox) -> crate::Result<Sandbox> {
        sandbox.restrict(self.policy.clone())
    }

    /// Reads the profile at `path`.
    ///
    /// # Errors
    /// [`InvalidInput`](io::ErrorKind::InvalidInput) if `path` is not a regular file, and
    /// [`InvalidData`](io::ErrorKind::InvalidData) for a mistake, whose line the message names.
    /// Otherwise, the error of reading the file.
    pub fn load(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        // Opening a FIFO would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let mut profile = Self { path: std::path::absolute(path)?, ..Self::default() };
        settings_file::parse(&settings_file::read(path)?, VERSION, |section| {
            let (take, settings): (fn(&mut Self, Setting<'_>) -> _, _) =
                match (section.key, section.table()) {
                    ("commands", Some(settings)) => (Self::take_for_commands, settings),
                    ("mcp", Some(settings)) => (Self::take_for_mcp, settings),
                    ("policy", Some(settings)) => (Self::take_for_policy, settings),
                    (name, _) => {
                        let places = "all but the version goes under [commands], [mcp] or [policy]";
                        return Err(section.misplaced(&format!("unexpected {name:?}; {places}")));
                    }
                };
            settings.into_iter().try_for_each(|setting| take(&mut profile, setting))
        })
        .map_err(ReadError::from)?;
        Ok(Self { policy: profile.policy.protect_file(&profile.path)?, ..profile })
    }

    fn take_for_commands(&mut self, setting: Setting<'_>) -> Result<(), Mistake> {
        if setting.key == "publish" {
            self.publish = setting.list(|item| parsed(item, values::port))?;
            return Ok(());
        }
        self.commands.take(setting, self.path.parent().unwrap_or(&self.path))
    }

    fn take_for_mcp(&mut self, setting: Setting<'_>) -> Result<(), Mistake> {
        let keys = &mut self.mcp;
        match setting.key {
            "max_bytes" => keys.max_bytes = Some(parsed(setting, values::result_size)?),
            "max_results" => keys.max_results = Some(parsed(setting, values::count)?),
            "max_media_bytes" => keys.max_media_bytes = Some(parsed(setting, values::bytes)?),
            "shell" => keys.shell = Some(text(setting)?),
            _ => return Err(setting.unknown("max_bytes, max_results, max_media_bytes and shell")),
        }
        Ok(())
    }

    fn take_for_policy(&mut self, setting: Setting<'_>) -> Result<(), Mistake> {
        match setting.key {
            "write_through_hard_links" => self.writes_through_hard_links = setting.flag()?,
            "version" => return Err(setting.misplaced("the version belongs at the top alone")),
            _ => setting.add_to(&mut self.policy)?,
        }
        Ok(())
    }
}
