//! System V IPC for a command that shares the host's IPC namespace.
//!
//! The broker creates each queue, semaphore set and shared memory segment as `IPC_PRIVATE`, and
//! maps the command's keys to their ids in its own table. So no key can name one of the host's
//! objects. The broker lets the kernel execute a call on an id only if the id is in that table. The
//! check has no race, because the id and the `cmd` argument are passed in registers, which the
//! caller cannot change while it waits.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long};
use std::sync::{Mutex, PoisonError};

use libc::{IPC_CREAT, IPC_EXCL, IPC_PRIVATE, IPC_RMID, IPC_SET, IPC_STAT};
use rustix::io::Errno;

use super::listener::{CallReply, Notification};
use crate::exec::linux::child::sys::{RawErrno, syscall};

/// Every System V call but `shmdt`, which names no object.
pub(in crate::exec::linux) const SYSTEM_V_CALLS: &[c_long] = &[
    libc::SYS_msgctl,
    libc::SYS_msgget,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_shmget,
];

/// The most IPC objects that one command may create. The limit keeps a command from using up the
/// few thousand ids of each kind that all of the host's processes share.
const MAX_OBJECTS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum IpcKind {
    Queue,
    Semaphores,
    Memory,
}

struct IpcObject {
    key: libc::key_t,
    /// The size in bytes of a shared memory segment, or the number of semaphores in a set.
    size: u64,
    /// Whether the command has called `IPC_RMID` on this segment. Linux keeps such a segment usable
    /// while it is attached. The broker delays the real `IPC_RMID` until the segment is detached,
    /// so that the kernel cannot give the id to a host process while the id is still in the table.
    is_doomed: bool,
}

/// The objects that the command has created, by kind and id. Dropping the table removes them.
#[derive(Default)]
pub(super) struct IpcObjects(Mutex<Table>);

#[derive(Default)]
struct Table(BTreeMap<(IpcKind, c_int), IpcObject>);

impl IpcObjects {
    /// Answers a System V call. Returns `None` if the call is not one of [`SYSTEM_V_CALLS`].
    pub(super) fn handle(&self, notification: &Notification) -> Option<CallReply> {
        use IpcKind::{Memory, Queue, Semaphores};
        if !SYSTEM_V_CALLS.contains(&notification.call) {
            return None;
        }
        let [first, second, third, ..] = notification.arguments.map(|argument| argument as c_int);
        let mut table = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        table.remove_detached();
        let result = match notification.call {
            libc::SYS_msgget => table.get(Queue, first, 0, second),
            libc::SYS_semget => table.get(Semaphores, first, u64::from(second as u32), third),
            libc::SYS_shmget => table.get(Memory, first, notification.arguments[1], third),
            libc::SYS_msgctl => table.control(Queue, first, second),
            libc::SYS_semctl => table.control(Semaphores, first, third),
            libc::SYS_shmctl => table.control(Memory, first, second),
            libc::SYS_msgrcv | libc::SYS_msgsnd => {
                table.check(Queue, first).map(|()| CallReply::ContinueAndWait)
            }
            libc::SYS_shmat => table.check(Memory, first).map(|()| CallReply::Continue),
            _ => table.check(Semaphores, first).map(|()| CallReply::ContinueAndWait),
        };
        Some(result.unwrap_or_else(CallReply::Fail))
    }
}

impl Table {
    /// Handles `msgget`, `semget` or `shmget`.
    fn get(
        &mut self,
        kind: IpcKind,
        key: c_int,
        size: u64,
        flags: c_int,
    ) -> Result<CallReply, Errno> {
        let mut all = self.0.iter().filter(|_| key != IPC_PRIVATE);
        let id = match all.find(|((other, _), object)| *other == kind && object.key == key) {
            Some(_) if flags & IPC_CREAT != 0 && flags & IPC_EXCL != 0 => return Err(Errno::EXIST),
            Some((_, object)) if size > object.size => return Err(Errno::INVAL),
            Some((&(_, id), _)) => id,
            None if key != IPC_PRIVATE && flags & IPC_CREAT == 0 => return Err(Errno::NOENT),
            None if self.0.len() == MAX_OBJECTS => return Err(Errno::NOSPC),
            None => {
                let id = kind.create(size, flags)?;
                self.0.insert((kind, id), IpcObject { key, size, is_doomed: false });
                id
            }
        };
        Ok(CallReply::Value(id.into()))
    }

    /// Handles `msgctl`, `semctl` or `shmctl`.
    fn control(&mut self, kind: IpcKind, id: c_int, command: c_int) -> Result<CallReply, Errno> {
        self.check(kind, id)?;
        match (kind, command) {
            (IpcKind::Memory, IPC_RMID) => {
                self.0
                    .entry((kind, id))
                    .and_modify(|it| (it.key, it.is_doomed) = (IPC_PRIVATE, true));
                self.remove_detached();
                Ok(CallReply::Done)
            }
            // After `IPC_RMID` the kernel may reuse the id for a host process's object, so remove
            // the id from the table first.
            (_, IPC_RMID) => {
                self.0.remove(&(kind, id));
                kind.remove(id).map(|()| CallReply::Done)
            }
            (_, IPC_SET | IPC_STAT)
            | (IpcKind::Semaphores, libc::GETPID..=libc::SETALL)
            | (IpcKind::Memory, libc::SHM_LOCK | libc::SHM_UNLOCK) => Ok(CallReply::Continue),
            // Refuse `IPC_INFO`, `SHM_STAT` and similar commands, which describe the host's
            // objects.
            _ => Err(Errno::PERM),
        }
    }

    fn remove_detached(&mut self) {
        let is_attached = |id: c_int| {
            // SAFETY: all zeros is a valid `shmid_ds`, and `IPC_STAT` writes only `status`.
            unsafe {
                let mut status: libc::shmid_ds = std::mem::zeroed();
                syscall!(SYS_shmctl, id, IPC_STAT, &raw mut status).is_ok() && status.shm_nattch > 0
            }
        };
        let detached =
            self.0.extract_if(.., |&(_, id), object| object.is_doomed && !is_attached(id));
        detached.for_each(|((kind, id), _)| _ = kind.remove(id));
    }

    /// Checks that the command created `id`. Otherwise returns `EINVAL`, as Linux does for an id
    /// that does not exist.
    fn check(&self, kind: IpcKind, id: c_int) -> Result<(), Errno> {
        self.0.contains_key(&(kind, id)).then_some(()).ok_or(Errno::INVAL)
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for (kind, id) in self.0.keys() {
            let _ = kind.remove(*id);
        }
    }
}

impl IpcKind {
    fn create(self, size: u64, flags: c_int) -> Result<c_int, Errno> {
        // SAFETY: these calls take no pointer.
        let id = unsafe {
            match self {
                Self::Queue => syscall!(SYS_msgget, IPC_PRIVATE, flags),
                Self::Semaphores => syscall!(SYS_semget, IPC_PRIVATE, size, flags),
                Self::Memory => syscall!(SYS_shmget, IPC_PRIVATE, size, flags),
            }
        };
        id.map(|id| id as c_int).map_err(|RawErrno(errno)| Errno::from_raw_os_error(errno))
    }

    fn remove(self, id: c_int) -> Result<(), Errno> {
        // SAFETY: `IPC_RMID` ignores the pointer argument.
        let result = unsafe {
            match self {
                Self::Queue => syscall!(SYS_msgctl, id, IPC_RMID, 0),
                Self::Semaphores => syscall!(SYS_semctl, id, 0, IPC_RMID, 0),
                Self::Memory => syscall!(SYS_shmctl, id, IPC_RMID, 0),
            }
        };
        result.map(drop).map_err(|RawErrno(errno)| Errno::from_raw_os_error(errno))
    }
}
