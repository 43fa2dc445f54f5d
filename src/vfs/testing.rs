//! What the `testing` feature needs of the core. Trees and logs are plain values: no backend handle
//! gets out through here.

use std::sync::Arc;

pub(crate) use super::backend::intercept::Injected;
use super::backend::intercept::{InterceptedDir, Interceptor};
pub(crate) use super::backend::memory::{
    Body, Change, Contents, Event, Ino, Inode, Link, Log, Name, PAGE, Recorder, Recording, Synced,
    Tree,
};
use super::backend::memory::{Forks, MemoryDir};
pub(crate) use super::lock::set_wait_hook;
pub(crate) use super::policy::Usage;
use super::{Vfs, backend::DirRef};
use crate::error::Cause;

impl Vfs {
    /// [`Self::intercept`] that leaves alone what counts as synced.
    pub(crate) fn with_interceptor(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        self.with_mounts(|mount| mount.dir = InterceptedDir::wrap(mount.dir.clone(), &interceptor))
    }

    /// How much of each of its quotas has been used.
    pub(crate) fn add_usage_to(&self, usage: &mut Usage) {
        self.mounts.iter().for_each(|mount| usage.add(mount.restrictions.quotas()));
    }

    /// Handles like these, that draw on copies of their quotas. They still share what they shared.
    pub(crate) fn with_own_quotas<const N: usize>(handles: [&Self; N]) -> [Self; N] {
        let mut usage = Usage::default();
        handles.iter().for_each(|vfs| vfs.add_usage_to(&mut usage));
        if usage.is_empty() {
            return handles.map(Self::clone);
        }
        let copy = usage.copier();
        handles.map(|vfs| {
            vfs.with_mounts(|mount| {
                let quotas = copy(mount.restrictions.quotas());
                mount.restrictions.set_quotas(quotas);
            })
        })
    }

    /// A fork of a fork, whose changes are recorded.
    pub(crate) fn recorded(&self) -> Result<(Self, Recorder), Cause> {
        let mut forks = Forks::default();
        Ok((self.with_volumes(|dir| forks.of(dir))?, Recorder::start(&forks)))
    }

    /// A fork of a fork, whose volumes hold `trees`, in the order of [`Recording::trees`].
    pub(crate) fn with_trees(&self, trees: Vec<Tree>) -> Result<Self, Cause> {
        let (mut forks, mut trees) = (Forks::default(), trees.into_iter());
        self.with_volumes(|dir| forks.holding(dir, &mut trees))
    }

    /// Mounts on disk stay, which in a fork are read-only.
    fn with_volumes(
        &self,
        mut copy: impl FnMut(&MemoryDir) -> std::io::Result<DirRef>,
    ) -> Result<Self, Cause> {
        let [mut fork] = Self::with_own_quotas([self]);
        fork.mounts.try_update(|mount| {
            if let Some(dir) = MemoryDir::of(&*mount.dir) {
                mount.dir = copy(dir)?;
            }
            Ok::<_, Cause>(())
        })?;
        Ok(fork)
    }
}
