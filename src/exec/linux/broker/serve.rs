//! The broker's thread pool.
//!
//! One thread at a time waits for a notification. Passing that role between threads costs a wake-up
//! for each call, so a command gets extra threads only while its calls overlap.

use std::ffi::c_int;
use std::io;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::Scope;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;

use super::debuggers::is_debugging;
use super::listener::{CallReply, Notification};
use super::waiting::Blocked;
use super::{Answer, Server};

/// The most `open` calls of one command that may be blocked at once, as on a FIFO. Each uses a
/// thread and a helper process.
const MAX_BLOCKED: usize = 4096;

/// The most threads for one command. This limit applies to threads that are added for a debugger's
/// calls, which can block while the keeper detaches from the target.
const MAX_THREADS: usize = 32;

/// The most threads that a command gets for handling overlapping calls in parallel.
static MAX_BUSY_THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |count| count.get().min(8)));

/// An extra thread ends after this many consecutive calls, none of which overlapped with another.
const CALLS_UNTIL_CALM: usize = 128;

struct Pool<'a> {
    server: &'a Server,
    stop: &'a UnixStream,
    /// Held by the thread that waits for the next notification.
    receiver: Mutex<Recent>,
    threads: AtomicUsize,
    /// How many threads are handling a call.
    busy: AtomicUsize,
    blocked: Mutex<BlockedOpens>,
    /// An eventfd that wakes the receiving thread, so that it checks `blocked` again.
    wake: OwnedFd,
}

#[derive(Default)]
struct Recent {
    last_caller: u32,
    calls_without_overlap: usize,
}

struct BlockedOpens {
    opens: Vec<(Notification, Blocked)>,
    next_retry: Instant,
}

enum Work {
    Call(Notification),
    /// A process has completed `execve`, and is stopped until its program has been checked.
    NewProgram(c_int),
    /// No call has arrived, but it may be time to check whether a blocked `open` has ended.
    Retry,
    /// The thread that receives this value must exit.
    Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadRole {
    First,
    Extra,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Server {
    /// Answers calls until `stop` is readable, or the command has no process left.
    pub(super) fn serve(&self, stop: &UnixStream) -> io::Result<()> {
        let pool = Pool {
            server: self,
            stop,
            receiver: Mutex::default(),
            threads: AtomicUsize::new(1),
            busy: AtomicUsize::new(0),
            blocked: Mutex::new(BlockedOpens { opens: Vec::new(), next_retry: Instant::now() }),
            wake: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        std::thread::scope(|scope| pool.work(scope, ThreadRole::First))
    }
}

impl Pool<'_> {
    fn work<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        role: ThreadRole,
    ) -> io::Result<()> {
        let server = self.server;
        loop {
            let work = self.next(scope, role)?;
            // Catch panics, and refuse the call or the program if one occurs. The checks run code
            // from the library's user: custom rules and audit sinks.
            match work {
                Work::Call(notification) => {
                    server.tracer.end_wait(&notification);
                    let outcome = catch_unwind(AssertUnwindSafe(|| server.handle(&notification)));
                    self.finish(
                        notification,
                        outcome.unwrap_or(CallReply::Fail(Errno::ACCESS).into()),
                    );
                }
                Work::NewProgram(process) => {
                    let check = AssertUnwindSafe(|| server.check_new_program(process));
                    server.answer_new_program(process, catch_unwind(check).unwrap_or(false));
                }
                Work::Retry => {}
                Work::Stop => return Ok(()),
            }
            self.busy.fetch_sub(1, SeqCst);
            self.retry_blocked(|blocked| blocked.next_retry <= Instant::now());
        }
    }

    /// Waits for the next piece of work. If no other thread is then free, starts another thread in
    /// two cases: a second call is already pending, or this call comes from a debugger and may
    /// block.
    fn next<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        role: ThreadRole,
    ) -> io::Result<Work> {
        let mut recent = lock(&self.receiver);
        if role == ThreadRole::Extra && recent.calls_without_overlap > CALLS_UNTIL_CALM {
            // Decrement while holding the lock, so that the next thread to receive a call does not
            // count this thread as available.
            self.threads.fetch_sub(1, SeqCst);
            return Ok(Work::Stop);
        }
        let work = self.receive()?;
        let busy = self.busy.fetch_add(1, SeqCst);
        let Work::Call(notification) = &work else { return Ok(work) };
        let threads = self.threads.load(SeqCst);
        let is_last_free = busy + 1 >= threads;
        let has_other_caller = recent.last_caller != notification.thread;
        let wants_thread = is_last_free
            && if is_debugging(notification) {
                threads < MAX_THREADS
            } else {
                has_other_caller && self.has_pending_call() && threads < *MAX_BUSY_THREADS
            };
        let calm = if wants_thread || busy > 0 { 0 } else { recent.calls_without_overlap + 1 };
        *recent = Recent { last_caller: notification.thread, calls_without_overlap: calm };
        if wants_thread {
            self.add_thread(scope);
        }
        Ok(work)
    }

    /// Starts an extra thread. If it cannot start, the existing threads do the work.
    fn add_thread<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let run = move || {
            if self.server.shared_umask.is_some() || super::start::unshare_umask() {
                let _ = self.work(scope, ThreadRole::Extra);
            } else {
                self.threads.fetch_sub(1, SeqCst);
            }
        };
        self.threads.fetch_add(1, SeqCst);
        if std::thread::Builder::new()
            .name("command-broker".into())
            .spawn_scoped(scope, run)
            .is_err()
        {
            self.threads.fetch_sub(1, SeqCst);
        }
    }

    fn has_pending_call(&self) -> bool {
        let mut polled = [PollFd::new(&self.server.listener, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    fn receive(&self) -> io::Result<Work> {
        let server = self.server;
        let timeout = Some(lock(&self.blocked)).filter(|blocked| !blocked.opens.is_empty());
        let timeout = timeout.map(|it| it.next_retry.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let programs = server.tracer.new_programs.as_ref().unwrap_or(&self.wake);
        let fds = [server.listener.as_fd(), self.stop.as_fd(), self.wake.as_fd(), programs.as_fd()];
        let mut polled = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let count = if server.tracer.new_programs.is_some() { 4 } else { 3 };
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled[..count], timeout.as_ref()))?;
        let [calls, stopped, woken, has_program] = polled.map(|fd| fd.revents());
        if !stopped.is_empty() || (calls | has_program).contains(PollFlags::HUP) {
            return Ok(Work::Stop);
        }
        if !woken.is_empty() {
            let _ = rustix::io::read(&self.wake, &mut [0; 8]);
        }
        let mut process = [0; size_of::<c_int>()];
        if !has_program.is_empty() && rustix::io::read(programs, &mut process) == Ok(process.len())
        {
            return Ok(Work::NewProgram(c_int::from_ne_bytes(process)));
        }
        let call = if calls.contains(PollFlags::IN) { server.listener.receive()? } else { None };
        Ok(call.map_or(Work::Retry, Work::Call))
    }

    fn finish(&self, notification: Notification, outcome: Answer) {
        if let Answer::Reply(reply) = outcome {
            return self.reply(&notification, reply);
        }
        let mut blocked = lock(&self.blocked);
        blocked.next_retry = Instant::now();
        self.settle(notification, outcome, &mut blocked);
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }

    fn reply(&self, notification: &Notification, reply: CallReply) {
        if matches!(reply, CallReply::ContinueAndWait) {
            self.server.tracer.begin_wait(notification);
        }
        self.server.listener.reply(notification.id, reply);
    }

    fn settle(&self, notification: Notification, outcome: Answer, blocked: &mut BlockedOpens) {
        match outcome {
            Answer::Reply(reply) => self.reply(&notification, reply),
            Answer::Blocked(open) if blocked.opens.len() < MAX_BLOCKED => {
                blocked.opens.push((notification, open));
            }
            _ => self.reply(&notification, CallReply::Fail(Errno::NFILE)),
        }
    }

    fn retry_blocked(&self, is_due: impl FnOnce(&BlockedOpens) -> bool) {
        let mut blocked = lock(&self.blocked);
        if blocked.opens.is_empty() || !is_due(&blocked) {
            return;
        }
        for (notification, open) in std::mem::take(&mut blocked.opens) {
            let outcome = self.server.resume(&notification, open);
            let outcome = outcome.unwrap_or_else(|errno| CallReply::Fail(errno).into());
            self.settle(notification, outcome, &mut blocked);
        }
        let newest = blocked.opens.iter().map(|(_, open)| open.since.elapsed()).min();
        let pause = newest.unwrap_or_default() / 4;
        blocked.next_retry =
            Instant::now() + pause.clamp(Duration::from_millis(1), Duration::from_millis(50));
    }
}
