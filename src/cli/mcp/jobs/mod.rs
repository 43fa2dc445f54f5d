//! Running commands, and the table of those in the background.

mod job;
mod output;
mod terminal;

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(super) use self::job::{Input, Job, JobReport};

const MAX_RUNNING: usize = 8;
/// Past this many jobs, the oldest that has ended is forgotten.
const MAX_KEPT: usize = 32;

/// The background commands by id. Dropping the table kills them.
#[derive(Default)]
pub(super) struct Jobs(Mutex<BTreeMap<u64, Arc<Job>>>);

impl Jobs {
    /// Calls `start` if there is room for another job, and gives the job an id.
    pub(super) fn add(
        &self,
        start: impl FnOnce() -> Result<Job, Box<dyn Error>>,
    ) -> Result<(u64, Arc<Job>), Box<dyn Error>> {
        let mut jobs = self.lock();
        let running = running_ids(&jobs);
        if running.len() >= MAX_RUNNING {
            let why = format!("{MAX_RUNNING} commands are running already, with ids {running:?}");
            return Err(format!("{why}. End one with stop_command.").into());
        }
        let job = Arc::new(start()?);
        // The newest job is never the one forgotten, so no id is used twice.
        let id = jobs.last_key_value().map_or(1, |(last, _)| last + 1);
        let oldest_ended = jobs.keys().copied().find(|id| !running.contains(id));
        if let Some(oldest) = oldest_ended.filter(|_| jobs.len() >= MAX_KEPT) {
            jobs.remove(&oldest);
        }
        jobs.insert(id, job.clone());
        Ok((id, job))
    }

    pub(super) fn get(&self, id: u64) -> Result<Arc<Job>, String> {
        let jobs = self.lock();
        jobs.get(&id).cloned().ok_or_else(|| {
            format!("there is no command with id {id}. Those running are {:?}.", running_ids(&jobs))
        })
    }

    pub(super) fn running(&self) -> Vec<u64> {
        running_ids(&self.lock())
    }

    /// Kills every job, and waits until all are gone.
    pub(super) fn clear(&self) {
        self.lock().clear();
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Job>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn running_ids(jobs: &BTreeMap<u64, Arc<Job>>) -> Vec<u64> {
    jobs.iter().filter(|(_, job)| job.is_running()).map(|(id, _)| *id).collect()
}
