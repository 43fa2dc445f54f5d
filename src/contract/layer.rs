//! Confining a `tokio` command to its declared capabilities.

use std::path::Path;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::Capabilities;
use super::capabilities::HostPaths;
use crate::ErrorKind;
use crate::exec::sbpl::SeatbeltProfile;
use crate::exec::{Allowance, confine_std};

/// What confines a command from [`wrap_command`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxLayer {
    /// Nothing. This crate never chooses it.
    None,
    /// Only the working directory and the environment are set. **Files and network are open.**
    Lightweight,
    /// `sandbox-exec` with the profile of [`build_macos_sbpl`]. Type-checked, never run.
    MacosSandboxExec,
    /// Landlock and a seccomp filter, with no capabilities and no inherited descriptors.
    LinuxLandlock,
}

/// The layer that [`wrap_command`] applies.
///
/// It is `Lightweight` if the network is on and no path is declared. Otherwise it is the strongest
/// that this host has, which on a host with neither Landlock nor `sandbox-exec` is `Lightweight`
/// too; that is logged.
pub fn resolve_layer(caps: &Capabilities) -> SandboxLayer {
    if caps.net && caps.write_paths.is_empty() && caps.read_paths.is_empty() {
        return SandboxLayer::Lightweight;
    }
    if cfg!(target_os = "macos") {
        return SandboxLayer::MacosSandboxExec;
    }
    let nothing = Allowance { read: Some(&[]), write: &[], network: false };
    match confine_std(&mut Command::new(""), nothing) {
        // Only this kind: a transient error such as EMFILE must not select a weaker layer.
        Err(cause) if cause.kind() == ErrorKind::NotEnforceable => {
            tracing::warn!(target: "beneath", "declared capabilities will not hold: {cause}");
            SandboxLayer::Lightweight
        }
        _ => SandboxLayer::LinuxLandlock,
    }
}

/// A command that starts in `cwd` with the variables of `caps`, and the layer that confines it. If
/// the layer cannot be applied, spawning fails.
///
/// Check the layer: see [`resolve_layer`]. Nothing here kills the command's descendants;
/// [`Sandbox::command`](crate::Sandbox::command) does, and refuses where it cannot confine.
///
/// ```
/// use beneath::contract::{Capabilities, SandboxLayer, wrap_command};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # if cfg!(not(target_os = "linux")) { return Ok(()); }
/// # let scratch = beneath::Sandbox::temp()?;
/// # let cwd = scratch.root();
/// let offline = Capabilities { net: false, ..Capabilities::default() };
/// let (mut command, layer) = wrap_command("touch", &["made".into()], cwd, &offline);
/// assert_eq!(layer, SandboxLayer::LinuxLandlock);
/// assert!(command.status().await?.success());
/// # Ok(())
/// # }
/// ```
pub fn wrap_command(
    program: &str,
    args: &[String],
    cwd: &Path,
    caps: &Capabilities,
) -> (tokio::process::Command, SandboxLayer) {
    let layer = resolve_layer(caps);
    let mut command = Command::new(program);
    match layer {
        SandboxLayer::None | SandboxLayer::Lightweight => {}
        SandboxLayer::MacosSandboxExec => {
            command = Command::new("/usr/bin/sandbox-exec");
            command.args(["-p", &build_macos_sbpl(caps, cwd), "--", program]);
        }
        SandboxLayer::LinuxLandlock => {
            let HostPaths { read, write, .. } = HostPaths::of(caps, cwd);
            let allowance = Allowance { read: read.as_deref(), write: &write, network: caps.net };
            if let Err(cause) = confine_std(&mut command, allowance) {
                tracing::error!(target: "beneath", "cannot confine {program:?}: {cause}");
                // There is no error to return. A NUL in the program fails every spawn, and no
                // later setting takes it back.
                command = Command::new("\0");
            }
        }
    }
    command.args(args).current_dir(cwd).env_clear().envs(caps.env.variables());
    (command.into(), layer)
}

/// The `sandbox-exec` profile for `caps`, on any platform. It denies by default, and whatever a
/// path holds, it stays one string. A path that exists is named by its real location, which is what
/// the kernel matches.
pub fn build_macos_sbpl(caps: &Capabilities, cwd: &Path) -> String {
    let HostPaths { read, write, nested } = HostPaths::of(caps, cwd);
    let write = [write, nested].concat();
    SeatbeltProfile::new(Allowance { read: read.as_deref(), write: &write, network: caps.net })
        .into_text()
}
