//! The Python environment that the user has activated: a virtual environment, or one of conda's.

use std::path::{Path, PathBuf};

use super::Installation;
use super::host::{entries, expand, is_on_system_path, is_outside, read_settings};
use super::layouts::OF_PREFIX;
use crate::Sandbox;

/// The readable parts of a virtual environment. The whole directory is not granted, since its
/// `pip.conf` may hold a package index's password.
const OF_VIRTUAL_ENV: &[&str] = &["include", "lib", "lib64", "pyvenv.cfg", "share"];

pub(super) fn add_to(found: &mut Installation, sandbox: &Sandbox) {
    if let Some(top) = expand("$VIRTUAL_ENV").filter(|top| top.join("pyvenv.cfg").is_file()) {
        if is_outside(&top, sandbox) {
            found.readable.extend(OF_VIRTUAL_ENV.iter().map(|part| top.join(part)));
            found.readable.extend(entries(&top.join("bin")).filter(|file| !is_activator(file)));
        }
        found.readable.extend(base_interpreter(&top, sandbox).into_iter().flatten());
        activate(found, "VIRTUAL_ENV", top);
    }
    if let Some(top) = expand("$CONDA_PREFIX").filter(|top| top.join("conda-meta").is_dir()) {
        if is_outside(&top, sandbox) {
            found.readable.extend(parts_of(&top).chain([top.join("share")]));
        }
        activate(found, "CONDA_PREFIX", top);
    }
}

fn activate(found: &mut Installation, variable: &str, top: PathBuf) {
    found.activated.push(top.join("bin"));
    found.variables.push((variable.into(), top.into()));
}

/// Whether `file` is an activation script. These are not granted, because people export secrets
/// from `activate` and from virtualenvwrapper's `postactivate`.
fn is_activator(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains("activate"))
}

fn parts_of(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    OF_PREFIX.iter().chain(&["bin"]).map(|part| prefix.join(part))
}

/// Returns the paths to grant for the Python installation from which the virtual environment at
/// `top` was created. System paths are left out, since every command can read them.
///
/// The installation is found through the symlink `top/bin/python` or the file `top/pyvenv.cfg`. An
/// earlier command could have pointed either at any host directory, so nothing is granted unless
/// that directory has the layout of a Python installation.
fn base_interpreter(top: &Path, sandbox: &Sandbox) -> Option<Vec<PathBuf>> {
    let interpreter = linked_interpreter(&top.join("bin")).or_else(|| copied_interpreter(top))?;
    let real = interpreter.canonicalize().ok().filter(|_| is_outside(&interpreter, sandbox))?;
    let bin = real.parent().filter(|bin| bin.ends_with("bin"))?;
    let prefix = bin.parent().filter(|prefix| {
        ["lib", "lib64"]
            .iter()
            .any(|lib| entries(&prefix.join(lib)).any(|library| library.join("os.py").is_file()))
    })?;
    // Grant `interpreter` too, unless it is in a system directory. `interpreter` may be a symlink
    // outside `prefix`, and the launcher shows the command each symlink on a granted path. Without
    // the grant, the environment's `bin/python` would be a dangling link.
    let own = (!interpreter.parent().is_some_and(is_on_system_path)).then_some(interpreter);
    Some(parts_of(prefix).filter(|_| !is_on_system_path(bin)).chain(own).collect())
}

/// Follows the chain of symlinks that starts at `bin/python`, and returns the first link target
/// that is an absolute path.
fn linked_interpreter(bin: &Path) -> Option<PathBuf> {
    let next = |link: &PathBuf| bin.join(link).read_link().ok();
    std::iter::successors(Some("python".into()), next).take(8).find(|target| target.is_absolute())
}

/// The original of an interpreter that `venv --copies` has copied.
fn copied_interpreter(top: &Path) -> Option<PathBuf> {
    let settings = String::from_utf8(read_settings(&top.join("pyvenv.cfg")).ok()?).ok()?;
    let mut settings = settings.lines().filter_map(|line| line.split_once('='));
    let (_, home) = settings.find(|(key, _)| key.trim() == "home")?;
    Some(Path::new(home.trim()).join("python3")).filter(|path| path.is_absolute())
}
