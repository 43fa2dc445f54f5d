//! A process that removes a mount whose server has died.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Signal, set_parent_process_death_signal};

/// Waits for `SIGTERM` or for the end of its input, and then removes the mount at `$1`.
///
/// The pipe alone is not enough. A dying process that has mapped one of its own served files waits
/// for the dead server before it closes its descriptors, so the pipe stays open. The script aborts
/// the FUSE connection before it unmounts, which ends that wait.
const SCRIPT: &str = r#"
trap : TERM
echo
read -r line
trap '' TERM
PATH=/usr/bin:/bin:/usr/sbin:/sbin
parent=${1%/*}
while read -r _ _ device _ place _; do
    case $place in */"${parent##*/}"/root) echo 1 > "/sys/fs/fuse/connections/${device#*:}/abort" ;; esac
done < /proc/self/mountinfo
umount -c -f -l "$1" || fusermount3 -u -z "$1"
rmdir "$1" "$parent"
"#;

pub(super) struct Watchdog {
    child: Child,
    creator: u32,
}

impl Watchdog {
    /// Starts a watchdog that fires when the calling thread ends.
    #[expect(unsafe_code, reason = "the parent-death signal can be set only after `fork`")]
    pub(super) fn start(mount_point: &Path) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "beneath-fuse"]).arg(mount_point).env_clear().current_dir("/");
        // In a process group of its own, the watchdog does not get the terminal's Ctrl-C.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut watchdog = Self { child: command.spawn()?, creator: std::process::id() };
        // The script prints one line once its trap is set.
        if let Some(mut output) = watchdog.child.stdout.take() {
            io::Read::read_exact(&mut output, &mut [0])?;
        }
        Ok(watchdog)
    }

    pub(super) fn stop(&mut self) {
        if self.creator == std::process::id() {
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop();
    }
}
