//! Tells what a crash lost, in a few lines.

use std::fmt::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::disk::GARBAGE;
use super::history::History;
use super::model::{DiskChange, VolumeInode};
use super::outcome::Survivors;
use crate::memory::log::{Event, Link, LoggedChange};
use crate::testing::faults::quoted;
use crate::tree::Ino;

/// How many changes, and how many ranges of one, are listed.
const MAX_LISTED: usize = 8;

pub(super) fn write(f: &mut fmt::Formatter<'_>, outcome: &Survivors) -> fmt::Result {
    let (history, point) = (&outcome.timeline().history, outcome.point());
    match point.events.checked_sub(1) {
        Some(last) => write!(f, "power cut after {}", describe(history, last))?,
        None => f.write_str("power cut before the first change")?,
    }
    writeln!(f, "; marks made: {}", point.marks)?;

    let mut losses = losses(outcome);
    let listed: Vec<_> = losses.by_ref().take(MAX_LISTED).collect();
    listed.iter().try_for_each(|lost| writeln!(f, "  {lost}"))?;
    match losses.len() {
        0 if listed.is_empty() => writeln!(f, "  nothing was lost")?,
        0 => {}
        more => writeln!(f, "  lost: {more} more")?,
    }
    if outcome.has_garbage {
        writeln!(f, "  where a file grew without its data, it holds garbage ({GARBAGE:#x})")?;
    } else if outcome.unwritten_appends().next().is_some() {
        writeln!(f, "  where a file grew without its data, it holds zeros")?;
    }
    write!(f, "  replay({:?}) gives this state", outcome.id())
}

/// The kind of call that made a [`LostChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LostKind {
    /// Creating an entry, or a hard link.
    Create,
    /// Removing an entry.
    Remove,
    /// Renaming an entry.
    Rename,
    /// Writing to a file.
    Write,
    /// Truncating or extending a file.
    SetLen,
    /// Setting a mode, an owner, times or an extended attribute.
    SetAttributes,
}

/// A change of which some or all did not reach the disk. It displays as one line.
#[derive(Clone, Debug)]
pub struct LostChange {
    kind: LostKind,
    path: Option<PathBuf>,
    ranges: Vec<Range<u64>>,
    line: String,
}

impl LostChange {
    /// What the change did.
    pub fn kind(&self) -> LostKind {
        self.kind
    }

    /// The entry's path in its mount at the time, or the new path of a rename. `None` for a file that
    /// had no name yet.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The bytes of a write that were lost. It is empty if only the file's new length was.
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }
}

impl fmt::Display for LostChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line)
    }
}

/// The changes that a failed sync dropped, and then those that the power cut lost.
pub(super) fn losses(outcome: &Survivors) -> impl ExactSizeIterator<Item = LostChange> {
    let (history, point) = (&outcome.timeline().history, outcome.point());
    let is_dropped =
        |&id: &usize| history.effects[id].is_dropped && history.is_settled(id, point.events);
    let dropped: Vec<_> = (0..history.effects.len()).filter(is_dropped).collect();
    let lost = (0..outcome.len()).filter(|&position| !outcome.is_kept(position));
    let lost: Vec<_> = lost.map(|position| outcome.id_at(position)).collect();
    let mut changes = Vec::new();
    for (how, effects) in [("dropped by a failed sync", dropped), ("lost", lost)] {
        let by_event =
            effects.chunk_by(|&a, &b| history.effects[a].event == history.effects[b].event);
        changes.extend(by_event.map(|parts| (how, parts.to_vec())));
    }
    changes.into_iter().map(move |(how, parts)| lost_change(history, how, &parts))
}

/// `parts` are the lost effects of one change.
fn lost_change(history: &History, how: &str, parts: &[usize]) -> LostChange {
    let (event, node) = (history.effects[parts[0]].event, history.effects[parts[0]].node);
    let paths = Paths { history, event };
    let (kind, path) = match history.change(event) {
        Some(LoggedChange::Link(to)) => (LostKind::Create, Some(paths.of_link(node, to))),
        Some(LoggedChange::Unlink(from)) => (LostKind::Remove, Some(paths.of_link(node, from))),
        Some(LoggedChange::Rename { to, .. }) => (LostKind::Rename, Some(paths.of_link(node, to))),
        Some(LoggedChange::Write { .. }) => (LostKind::Write, paths.of(node)),
        Some(LoggedChange::SetLen(_)) => (LostKind::SetLen, paths.of(node)),
        _ => (LostKind::SetAttributes, paths.of(node)),
    };
    let (ranges, partly) = describe_parts(history, parts);
    let which = if parts.len() == history.effects_of(event).len() { "" } else { &partly };
    let path = path.map(|path| crate::vfs::path::to_os(&path).into_owned());
    LostChange { kind, path, ranges, line: format!("{how}: {which}{}", describe(history, event)) }
}

/// Returns the byte ranges among `parts`, and a phrase for all of them that ends in "of".
fn describe_parts(history: &History, parts: &[usize]) -> (Vec<Range<u64>>, String) {
    let (mut ranges, mut others) = (Vec::<Range<u64>>::new(), None);
    for &id in parts {
        match (&history.effects[id].action, ranges.last_mut()) {
            (DiskChange::Data(range), Some(last)) if last.end == range.start => {
                last.end = range.end
            }
            (DiskChange::Data(range), _) => ranges.push(range.clone()),
            (DiskChange::Append(range), _) => {
                others.get_or_insert_with(|| format!("the length past {}", range.start));
            }
            _ => others = Some("the new name".into()),
        }
    }
    let shown: Vec<_> = ranges.iter().take(MAX_LISTED).map(|range| format!("{range:?}")).collect();
    let mut bytes = format!("bytes {}", shown.join(", "));
    if ranges.len() > MAX_LISTED {
        let _ = write!(bytes, " and {} more ranges", ranges.len() - MAX_LISTED);
    }
    let all: Vec<_> = (!ranges.is_empty()).then_some(bytes).into_iter().chain(others).collect();
    (ranges, format!("{} of ", all.join(" and ")))
}

/// The event with its number in the run, as in `#3 rename "a" to "b"`.
fn describe(history: &History, event: usize) -> String {
    let is_shown = |&event: &usize| !matches!(history.change(event), Some(LoggedChange::New(_)));
    let number = (0..=event).filter(is_shown).count();
    let Event::Change { volume, ino, change } = &history.recording.events[event] else {
        return format!("#{number} mark");
    };
    let (paths, node) = (Paths { history, event }, VolumeInode { volume: *volume, ino: *ino });
    let at = |link| quoted(&paths.of_link(node, link));
    let file = || paths.of(node).map_or("an unnamed file".into(), |path| quoted(&path));
    let what = match change {
        LoggedChange::New(_) => format!("make {}", file()),
        LoggedChange::Link(to) => format!("create {}", at(to)),
        LoggedChange::Unlink(from) => format!("remove {}", at(from)),
        LoggedChange::Rename { from, to, .. } => format!("rename {} to {}", at(from), at(to)),
        LoggedChange::Write { offset, data } => {
            format!("write {:?} to {}", *offset..offset + data.len() as u64, file())
        }
        LoggedChange::SetLen(len) => format!("set the length of {} to {len}", file()),
        LoggedChange::SetAttributes(_) => format!("set attributes of {}", file()),
        LoggedChange::Sync(crate::memory::log::Synced::Volume) => "sync the filesystem".into(),
        LoggedChange::Sync(_) => format!("sync {}", file()),
        LoggedChange::FailedSync => format!("fail to sync {}", file()),
    };
    format!("#{number} {what}")
}

/// Paths from the root of a volume, as they were at one event. They are worked out only here, since
/// few states are ever printed.
struct Paths<'a> {
    history: &'a History,
    event: usize,
}

impl Paths<'_> {
    fn of_link(&self, node: VolumeInode, link: &Link) -> Vec<u8> {
        let mut names = vec![link.name.to_vec()];
        let mut dir = link.dir;
        while let Some(link) = self.last_link(node.with(dir)) {
            names.push(link.name.into());
            dir = link.dir;
        }
        names.reverse();
        names.join(&b'/')
    }

    fn of(&self, node: VolumeInode) -> Option<Vec<u8>> {
        let path = self.last_link(node).map(|link| self.of_link(node, &link));
        path.or((node.ino == Ino::ROOT).then(|| b".".into()))
    }

    /// The last name that the inode was given.
    fn last_link(&self, node: VolumeInode) -> Option<Link> {
        let recording = &self.history.recording;
        let given = recording.events[..self.event].iter().rev().find_map(|event| match event {
            Event::Change {
                volume,
                ino,
                change: LoggedChange::Link(to) | LoggedChange::Rename { to, .. },
            } => (node == VolumeInode { volume: *volume, ino: *ino }).then(|| to.clone()),
            _ => None,
        });
        let tree = &recording.trees[node.volume];
        given.or_else(|| {
            tree.inos().find_map(|dir| {
                let mut children = tree.find(dir)?.children().ok()?.iter();
                let (name, _) = children.find(|(_, (ino, _))| *ino == node.ino)?;
                Some(Link { dir, name: name.clone() })
            })
        })
    }
}
