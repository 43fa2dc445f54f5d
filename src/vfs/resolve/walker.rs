//! Resolves a path one name at a time, from handles, reading each link itself.
//!
//! It follows <https://man7.org/linux/man-pages/man7/path_resolution.7.html>, except that it stops
//! where the kernel would leave the root.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use smallvec::SmallVec;

use super::trail::Trail;
use super::{Ending, Last, Mount, Place, Site, View};
use crate::error::OsError;
use crate::error::{Cause, ErrorKind};
use crate::vfs::backend::DirRef;
use crate::vfs::path;
use crate::vfs::policy::Standing;
use crate::{Access, FileType};

/// The most links followed in one path, as in Linux.
const MAX_LINKS: u32 = 40;

type Name = SmallVec<[u8; 64]>;

/// What to do at a directory that does not exist.
pub(crate) enum Missing<'a> {
    Fail,
    /// Go on as if it were there and empty, after showing it to the closure.
    Imagine(&'a mut dyn FnMut(&Site<'_>) -> Result<(), Cause>),
    /// Have the closure make it, unless it is a link that names it.
    Make(&'a mut dyn FnMut(&Place<'_>) -> Result<(), Cause>),
}

/// Text that is still to be resolved.
struct Pending<'a> {
    text: Cow<'a, [u8]>,
    /// Where its next name starts.
    at: usize,
    from_link: bool,
}

/// One name of a path.
struct Step {
    name: Name,
    from_link: bool,
    is_last: bool,
}

/// What was at a name that was to be passed through.
enum Found {
    Dir(DirRef, Arc<Mount>, Standing),
    Link(PathBuf),
    /// It changed between two looks.
    Changed,
}

pub(super) struct Walker<'a> {
    view: &'a View,
    trail: Trail<()>,
    /// The caller's path, and above it the targets of the links being followed.
    pending: SmallVec<[Pending<'a>; 2]>,
    /// How many of the trail's last levels are imagined.
    imagined: usize,
    links: u32,
    /// The last name, or a link that led to it, was followed by a slash.
    slash: bool,
}

fn trail_at(top: &Arc<Mount>) -> Trail<()> {
    Trail::new(&Site::in_mount(top, b"."), top.dir.clone(), top.rights.standing.clone(), ())
}

impl<'a> Walker<'a> {
    /// `path` is relative to `top`, and not empty.
    pub(super) fn new(view: &'a View, top: &Arc<Mount>, path: &'a [u8]) -> Self {
        let mut pending = SmallVec::new();
        pending.push(Pending { text: path.into(), at: 0, from_link: false });
        Self { view, trail: trail_at(top), pending, imagined: 0, links: 0, slash: false }
    }

    /// Calls `act` on the end of the path. See [`View::resolve`].
    pub(super) fn resolve<T>(
        mut self,
        last: Last,
        act: &mut dyn FnMut(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        while let Some(step) = self.next_step() {
            if !step.is_last {
                self.enter(&step, &mut Missing::Fail)?;
                continue;
            }
            let (name, ending) = match &*step.name {
                b"." => (&b"."[..], Ending::Dot),
                b".." => self.leave().map(|()| (&b"."[..], Ending::DotDot))?,
                name => (name, if self.slash { Ending::Slash } else { Ending::Name }),
            };
            loop {
                self.trail.reopen()?;
                match finish(&self.trail.place(self.view, name, ending)?, last, act)? {
                    Outcome::Done(value) => return Ok(value),
                    Outcome::Link(target) => break self.follow(name, target)?,
                    Outcome::Changed => self.count_link()?,
                }
            }
        }
        Err(OsError::NoEntry.into())
    }

    /// Follows the whole path, and gives the location where it ends. Every name but the last must
    /// be a directory or be dealt with as `missing` says; under [`Missing::Make`], the last too.
    pub(super) fn traverse(mut self, mut missing: Missing<'_>) -> Result<Site<'static>, Cause> {
        let making = matches!(missing, Missing::Make(_));
        while let Some(step) = self.next_step() {
            match self.enter(&step, &mut missing) {
                Err(cause) if !making && self.may_be_file(&step) => {
                    let site = self.trail.site(&step.name);
                    match missing {
                        Missing::Imagine(show) if cause.is(OsError::NoEntry) => show(&site)?,
                        _ if cause.is(OsError::NotDir) => {}
                        _ => return Err(cause),
                    }
                    return Ok(site.to_owned());
                }
                // What `mkdir` says of a name that is taken, even by a link that leads nowhere.
                Err(cause) if making && self.blocks_making(&step, &cause) => {
                    return Err(OsError::Exists.into());
                }
                entered => entered?,
            }
        }
        Ok(self.trail.site(b".").to_owned())
    }

    fn may_be_file(&self, step: &Step) -> bool {
        step.is_last && !self.slash
    }

    fn blocks_making(&self, step: &Step, cause: &Cause) -> bool {
        let at_end = self.pending.iter().all(|pending| pending.from_link);
        match step.from_link {
            true => cause.is(OsError::NoEntry) || (at_end && !cause.is_refusal()),
            false => at_end && cause.is(OsError::NotDir),
        }
    }

    fn next_step(&mut self) -> Option<Step> {
        let pending = self.pending.last_mut()?;
        let text = &pending.text[pending.at..];
        let (name, rest) = path::split_first(text);
        let (name, slash) = (Name::from_slice(name), name.len() < text.len());
        let from_link = pending.from_link;
        pending.at = pending.text.len() - rest.len();
        if pending.at == pending.text.len() {
            self.pending.pop();
        }
        let is_last = self.pending.is_empty();
        self.slash |= is_last && slash;
        Some(Step { name, from_link, is_last })
    }

    /// Goes into the directory that `step` names, or takes up the link that it names.
    fn enter(&mut self, step: &Step, missing: &mut Missing<'_>) -> Result<(), Cause> {
        let name = match &*step.name {
            b"." if step.is_last && self.imagined == 0 => return self.expect_searchable(),
            b"." => return Ok(()),
            b".." => return self.leave(),
            name => name,
        };
        loop {
            let found =
                if self.imagined > 0 { Err(OsError::NoEntry.into()) } else { self.look(name) };
            match (found, &mut *missing) {
                (Ok(Found::Dir(dir, mount, standing)), _) => {
                    self.trail.push(name, Some(dir), mount, standing, ());
                    return Ok(());
                }
                (Ok(Found::Link(target)), _) => return self.follow(name, target),
                (Ok(Found::Changed), _) => self.count_link()?,
                (Err(cause), Missing::Imagine(show))
                    if cause.is(OsError::NoEntry) && !self.may_be_file(step) =>
                {
                    let site = self.trail.site(name);
                    let standing = site.judge_passage(FileType::Dir)?;
                    show(&site)?;
                    self.trail.push(name, None, Arc::clone(&site.mount), standing, ());
                    self.imagined += 1;
                    return Ok(());
                }
                (Err(cause), Missing::Make(make))
                    if cause.is(OsError::NoEntry) && !step.from_link =>
                {
                    match make(&self.trail.place(self.view, name, Ending::Name)?) {
                        Err(cause) if !cause.is(OsError::Exists) => return Err(cause),
                        // Another thread may have made it, or may remove it again.
                        _ => return self.enter(step, &mut Missing::Fail),
                    }
                }
                (Err(cause), _) => return Err(cause),
            }
        }
    }

    fn look(&mut self, name: &[u8]) -> Result<Found, Cause> {
        self.trail.reopen()?;
        let place = self.trail.place(self.view, name, Ending::Name)?;
        let opened = match place.ending {
            Ending::Mount => Ok(DirRef::clone(&place.dir)),
            _ => place.dir.open_dir(name),
        };
        let error = match opened {
            Ok(dir) => {
                let standing = place.judge_passage(FileType::Dir)?;
                return Ok(Found::Dir(dir, Arc::clone(&place.mount), standing));
            }
            Err(error) => error,
        };
        if OsError::NoEntry.is(&error) {
            // Unless it is denied whatever its type, it may yet be made.
            place.judge_passage(FileType::Dir).or_else(|_| place.judge_passage(FileType::File))?;
            return Err(error.into());
        }
        place.judge_passage(FileType::File)?;
        if !OsError::Loop.is(&error) && !OsError::NotDir.is(&error) {
            return Err(error.into());
        }
        match place.dir.read_link(name) {
            Ok(target) => Ok(Found::Link(target)),
            Err(_) => match place.dir.metadata(name)?.file_type {
                FileType::Dir | FileType::Symlink => Ok(Found::Changed),
                _ => Err(OsError::NotDir.into()),
            },
        }
    }

    /// The kernel looks `.` and `..` up like any name, which takes the right to search.
    fn expect_searchable(&mut self) -> Result<(), Cause> {
        self.trail.reopen()?;
        self.trail.place(self.view, b".", Ending::Dot)?.expect_searchable()
    }

    fn leave(&mut self) -> Result<(), Cause> {
        if self.imagined > 0 {
            self.imagined -= 1;
        } else if self.trail.depth() > 0 {
            self.expect_searchable()?;
        }
        if self.trail.pop().is_none() && !self.view.rooted {
            return Err(Cause::ESCAPE);
        }
        Ok(())
    }

    /// Takes up the target of the link `name` in the current directory.
    fn follow(&mut self, name: &[u8], target: PathBuf) -> Result<(), Cause> {
        let link = self.trail.site(name);
        link.judge_passage(FileType::Symlink)?;
        if link.rights().no_symlinks {
            return Err(Cause::new(ErrorKind::SymlinkRefused, "the path holds a symlink"));
        }
        self.count_link()?;
        let text = path::parse(&target)?;
        let mut rest = &*text;
        if path::is_absolute(rest) {
            let top;
            (top, rest) = self.view.start_absolute(rest)?;
            self.trail = trail_at(top);
        }
        self.pending.push(Pending { text: rest.to_vec().into(), at: 0, from_link: true });
        Ok(())
    }

    /// A name that keeps changing uses up the same allowance, so no race can hold a walk for ever.
    fn count_link(&mut self) -> Result<(), Cause> {
        self.links += 1;
        if self.links > MAX_LINKS { Err(OsError::Loop.into()) } else { Ok(()) }
    }
}

enum Outcome<T> {
    Done(T),
    Link(PathBuf),
    Changed,
}

/// Acts on the last name, unless it is a link that must be followed.
fn finish<T>(
    place: &Place<'_>,
    last: Last,
    act: &mut dyn FnMut(&Place<'_>) -> Result<T, Cause>,
) -> Result<Outcome<T>, Cause> {
    // The kernel would say this first, and an operation may refuse such an ending without asking it.
    if matches!(place.ending, Ending::Dot | Ending::Slash) {
        place.expect_searchable()?;
    }
    if !last.follows(place.ending) {
        return act(place).map(Outcome::Done);
    }
    // A closure is to be asked about real locations only, so it must not meet the link first.
    if place.ending == Ending::Slash || place.rights().has_closures() {
        if let Ok(target) = place.dir.read_link(&place.name) {
            return Ok(Outcome::Link(target));
        }
        if place.ending == Ending::Slash && !place.examine(Access::Inspect)?.is_dir() {
            return Err(OsError::NotDir.into());
        }
    }
    match act(place) {
        // A refusal was of this name; if it is a link, what counts is where that leads.
        Err(cause) if cause.is(OsError::Loop) || cause.is_refusal() => {
            match place.dir.read_link(&place.name) {
                Ok(target) => Ok(Outcome::Link(target)),
                Err(_) if cause.is(OsError::Loop) => Ok(Outcome::Changed),
                Err(_) => Err(cause),
            }
        }
        result => result.map(Outcome::Done),
    }
}
