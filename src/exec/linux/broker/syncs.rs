//! Tells each in-memory filesystem that is mounted through FUSE when the command calls `sync` or
//! `syncfs`. The broker has to do this, because the kernel passes neither call to a FUSE server.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};

use super::Server;
use super::caller::Caller;
use super::listener::{CallReply, Notification};
use crate::exec::plan::Plan;
use crate::memory::Volumes;

pub(super) const CALLS: [libc::c_long; 2] = [libc::SYS_sync, libc::SYS_syncfs];

pub(super) struct ServedMount {
    dir: OwnedFd,
    volumes: Volumes,
}

impl ServedMount {
    pub(super) fn all(plan: &Plan<'_>) -> io::Result<Vec<Self>> {
        let served = plan.mount_plan.mounts.iter().filter_map(|planned| {
            let volumes = planned.mount.attachment::<Volumes>()?.clone();
            let flags = OFlags::RDONLY | OFlags::CLOEXEC;
            let dir = rustix::fs::openat(planned.dir, c".", flags, Mode::empty());
            Some(dir.map(|dir| Self { dir, volumes }).map_err(io::Error::from))
        });
        served.collect()
    }
}

impl Server {
    pub(super) fn handle_sync(&self, notification: &Notification, caller: Caller<'_>) -> CallReply {
        let device = (notification.call == libc::SYS_syncfs)
            .then(|| caller.device_of(notification.arguments[0] as i32));
        for ServedMount { dir, volumes } in &self.config.served {
            let is_meant = device
                .is_none_or(|it| it.is_ok() && it == rustix::fs::fstat(dir).map(|own| own.st_dev));
            // `syncfs` makes the kernel send the FUSE server the pages that the command has changed
            // through `mmap`, so that those writes are recorded before the sync is.
            if is_meant && rustix::fs::syncfs(dir).is_ok() {
                volumes.record_sync();
            }
        }
        CallReply::Continue
    }
}
