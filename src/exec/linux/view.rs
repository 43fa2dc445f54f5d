//! Lays out the root of the `namespaces` tier as a list of steps, which the keeper then takes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::c_string;
use super::landlock::Rights;
use super::leftovers::{self, Leftovers};
use super::mounts::{Action, Attributes, Expected, Filesystem, Source, Step};
use crate::error::Cause;
use crate::exec::command::invalid;
use crate::exec::places::{Cut, Place, Places, Shape, join};
use crate::exec::plan::{Access, Origin};

/// Scratch mounts are made here first, and then buried under the real `/proc`.
const BACKSTAGE: &str = "/proc";

/// Something to put into the new root.
enum Item<'a> {
    Place(usize),
    /// An empty folder of our own, even inside a place.
    Scaffold,
    Scratch,
    Terminals,
    Link(&'a Path),
    Text(String),
}

/// What the new root holds at a path, and beneath it until another region starts.
#[derive(Clone)]
enum Region {
    /// A folder of our own, in which mount points can be made.
    Ours { mode: u32 },
    /// The folder `within` a place.
    Host { place: usize, within: PathBuf },
    /// Nothing can be put beneath it.
    Closed,
}

const SCAFFOLD: Region = Region::Ours { mode: 0o755 };

pub(super) struct View {
    pub(super) steps: Vec<Step>,
    /// The command's private folder.
    pub(super) temp: PathBuf,
}

pub(super) fn lay_out(
    places: &Places<'_>,
    own_network: bool,
    leftovers: &mut Leftovers,
) -> Result<View, Cause> {
    let mut layout = Layout {
        places,
        leftovers,
        steps: Vec::with_capacity(128),
        regions: BTreeMap::new(),
        scaffolds: Vec::new(),
        scratch: Vec::new(),
        pins: BTreeMap::new(),
        props: 0,
    };
    for (at, item) in items(places, own_network) {
        debug_assert_eq!(at.as_os_str(), at.components().collect::<PathBuf>());
        if !at.starts_with(BACKSTAGE) {
            layout.add(at, item)?;
        } else if matches!(item, Item::Place(index) if places.list[index].origin == Origin::Sandbox)
        {
            return Err(invalid(format!("a command has its own /proc, which covers {at:?}")));
        }
    }
    layout.finish()
}

/// Parents first. Of several at one path, the first wins.
fn items<'a>(places: &'a Places<'_>, own_network: bool) -> Vec<(&'a Path, Item<'a>)> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let own = [
        ("/", Item::Scaffold),
        ("/dev", Item::Scaffold),
        ("/dev/fd", Item::Link("/proc/self/fd".as_ref())),
        ("/dev/ptmx", Item::Link("pts/ptmx".as_ref())),
        ("/dev/pts", Item::Terminals),
        ("/dev/shm", Item::Scratch),
        ("/dev/stderr", Item::Link("fd/2".as_ref())),
        ("/dev/stdin", Item::Link("fd/0".as_ref())),
        ("/dev/stdout", Item::Link("fd/1".as_ref())),
        ("/etc/group", Item::Text(format!("sandbox:x:{group}:\n"))),
        ("/etc/passwd", Item::Text(format!("sandbox:x:{user}:{group}::/tmp:/bin/sh\n"))),
        ("/tmp", Item::Scratch),
    ];
    let hosts = || ("/etc/hosts", Item::Text("127.0.0.1 localhost\n::1 localhost\n".into()));
    let own = own.into_iter().chain(own_network.then(hosts));
    let mut items: Vec<_> = (places.list.iter().enumerate())
        .map(|(index, place)| (place.at.as_path(), Item::Place(index)))
        .chain(own.map(|(at, item)| (Path::new(at), item)))
        .chain(places.links.iter().map(|link| (link.at.as_path(), Item::Link(&link.target))))
        .collect();
    // A link that leads through a place's own path gives way to it, so links come last.
    items.sort_by_key(|(at, item)| (matches!(item, Item::Link(_)), at.as_os_str()));
    items
}

struct Layout<'a> {
    places: &'a Places<'a>,
    leftovers: &'a mut Leftovers,
    steps: Vec<Step>,
    /// By the bytes of paths, which are all in one spelling and compare far faster so.
    regions: BTreeMap<OsString, Region>,
    /// Our own mounts that become read-only at the end.
    scaffolds: Vec<PathBuf>,
    scratch: Vec<PathBuf>,
    /// For each place, the entries that must keep their names.
    pins: BTreeMap<usize, BTreeMap<PathBuf, (Shape, Expected)>>,
    /// How many mounts have been put backstage.
    props: usize,
}

impl Layout<'_> {
    fn add(&mut self, at: &Path, item: Item<'_>) -> Result<(), Cause> {
        let region = self.region_of(at);
        let taken = self.regions.contains_key(at.as_os_str());
        let free = !taken && matches!(region, Some((_, Region::Ours { .. })));
        match item {
            Item::Place(index) => {
                let closed = matches!(region, Some((_, Region::Closed)));
                if free || !(closed || self.places.list[index].origin == Origin::System) {
                    self.add_place(index)?;
                }
            }
            Item::Scaffold if taken => {}
            Item::Scaffold if free => self.make_way(at, Shape::Folder)?,
            Item::Scaffold => self.add_scaffold(at)?,
            _ if !free => {}
            Item::Scratch => {
                self.make_way(at, Shape::Folder)?;
                self.step(at, Action::Mount(Filesystem::Scratch))?;
                self.step(at, Action::Allow(Rights::SCRATCH))?;
                // Folders that only lead to a place are not writable, so that a write beside the
                // root fails as it does through the file API.
                self.regions.insert(at.into(), Region::Ours { mode: 0o555 });
                self.scratch.push(at.to_owned());
            }
            Item::Terminals => {
                self.make_way(at, Shape::Folder)?;
                self.step(at, Action::Mount(Filesystem::Terminals))?;
                self.step(at, Action::Allow(Rights::DEVICE))?;
                self.regions.insert(at.into(), Region::Closed);
            }
            Item::Link(target) => self.add_leaf(at, Action::Link(c_string(target)?))?,
            Item::Text(text) => self.add_leaf(at, Action::File { mode: 0o444, text })?,
        }
        Ok(())
    }

    fn step(&mut self, at: &Path, action: Action) -> Result<(), Cause> {
        self.steps.push(Step::new(relative(at)?, action));
        Ok(())
    }

    fn region_of<'p>(&self, at: &'p Path) -> Option<(&'p Path, Region)> {
        at.ancestors().find_map(|top| Some((top, self.regions.get(top.as_os_str())?.clone())))
    }

    fn add_scaffold(&mut self, at: &Path) -> Result<(), Cause> {
        self.step(at, Action::Mount(Filesystem::Scaffold))?;
        self.regions.insert(at.into(), SCAFFOLD);
        self.scaffolds.push(at.to_owned());
        Ok(())
    }

    fn add_leaf(&mut self, at: &Path, action: Action) -> Result<(), Cause> {
        self.make_way(at.parent().unwrap_or(at), Shape::Folder)?;
        self.regions.insert(at.into(), Region::Closed);
        self.step(at, action)
    }

    fn add_place(&mut self, index: usize) -> Result<(), Cause> {
        let place = &self.places.list[index];
        self.make_way(&place.at, place.shape)?;
        let attributes = Attributes {
            // A device can be written on a read-only mount, but its mode cannot be changed.
            writable: place.access == Access::Write && place.origin != Origin::System,
            devices: place.origin != Origin::Sandbox && place.host.starts_with("/dev"),
        };
        self.step(&place.at, Action::Attach(self.source(index)?, attributes))?;
        if place.origin != Origin::System {
            self.regions.retain(|covered, _| !Path::new(covered).starts_with(&place.at));
        }
        let region = Region::Host { place: index, within: PathBuf::new() };
        self.regions.insert(place.at.clone().into(), region);
        for carve in &place.carves {
            let at = join(&place.at, &carve.path);
            if matches!(self.region_of(&at), Some((_, Region::Closed))) {
                continue;
            }
            if at.as_os_str().len() >= libc::PATH_MAX as usize {
                return Err(invalid("a rule matches an entry that lies too deep to cover".into()));
            }
            let expected = match carve.expected_inode {
                Some(seen) if seen.is_new => Expected::Perhaps,
                Some(seen) => Expected::Exactly(seen.id.dev, seen.id.ino),
                None => Expected::Something,
            };
            self.pin_ancestors(index, &carve.path, expected.min(Expected::Something));
            match carve.cut {
                Cut::Hide => {
                    self.mask(&at, carve.shape, expected)?;
                    self.regions.insert(at.into(), Region::Closed);
                }
                Cut::Freeze => self.step(&at, Action::Cover { mask: None, expected })?,
                Cut::Pin => self.pin(index, &carve.path, carve.shape, expected),
            }
        }
        Ok(())
    }

    fn source(&self, index: usize) -> Result<Source, Cause> {
        let place = &self.places.list[index];
        Ok(match &place.handle {
            Some(_) if index == 0 && place.origin == Origin::Sandbox => Source::WorkingDirectory,
            Some(handle) => {
                let stat = rustix::fs::fstat(handle).map_err(io::Error::from)?;
                Source::Host(c_string(&place.host)?, Some((stat.st_dev, stat.st_ino)))
            }
            None => Source::Host(c_string(&place.host)?, None),
        })
    }

    fn copy(&mut self, from: &Path, to: &Path, attributes: Attributes) -> Result<(), Cause> {
        self.step(to, Action::Attach(Source::View(relative(from)?), attributes))
    }

    /// Covers `at` with something empty that nobody without capabilities can open.
    fn mask(&mut self, at: &Path, shape: Shape, expected: Expected) -> Result<(), Cause> {
        let name = if shape == Shape::Folder { "folder" } else { "file" };
        let mask = Some(relative(&self.backstage()?.join(name))?);
        self.step(at, Action::Cover { mask, expected })
    }

    fn backstage(&mut self) -> Result<&'static Path, Cause> {
        let backstage = Path::new(BACKSTAGE);
        if self.props == 0 {
            self.props = 1;
            self.make_way(backstage, Shape::Folder)?;
            self.step(backstage, Action::Mount(Filesystem::Scaffold))?;
            self.step(&backstage.join("folder"), Action::Folder { mode: 0 })?;
            self.step(&backstage.join("file"), Action::File { mode: 0, text: String::new() })?;
        }
        Ok(backstage)
    }

    /// Mounts `source` where the command cannot see it.
    fn add_prop(&mut self, source: Source) -> Result<PathBuf, Cause> {
        let at = self.backstage()?.join(self.props.to_string());
        self.props += 1;
        self.step(&at, Action::Folder { mode: 0o700 })?;
        self.step(&at, Action::Attach(source, Attributes::UNCHANGED))?;
        Ok(at)
    }

    fn pin(&mut self, place: usize, path: &Path, shape: Shape, expected: Expected) {
        if self.places.list[place].access == Access::Write {
            let pins = self.pins.entry(place).or_default();
            let (_, strictest) = pins.entry(path.to_owned()).or_insert((shape, expected));
            *strictest = expected.max(*strictest);
        }
    }

    /// Otherwise `mv .git old` would take `.git/hooks` out from under its rule.
    fn pin_ancestors(&mut self, place: usize, path: &Path, expected: Expected) {
        for ancestor in path.ancestors().skip(1).filter(|path| !path.as_os_str().is_empty()) {
            self.pin(place, ancestor, Shape::Folder, expected);
        }
    }

    /// Sees to it that there is something of this shape at `at` to mount on.
    fn make_way(&mut self, at: &Path, shape: Shape) -> Result<(), Cause> {
        let Some((top, region)) = self.region_of(at) else { return Ok(()) };
        let rest = at.strip_prefix(top).unwrap_or(at);
        match region {
            _ if top == at => Ok(()),
            Region::Ours { mode } => {
                let mut path = top.to_owned();
                for name in rest {
                    path.push(name);
                    if path == at && shape == Shape::File {
                        return self.step(at, Action::File { mode: 0, text: String::new() });
                    }
                    self.step(&path, Action::Folder { mode })?;
                    self.regions.insert(path.clone().into(), region.clone());
                }
                Ok(())
            }
            Region::Host { place, within } => {
                self.make_way_in_place(place, top, &within, rest)
                    .map_err(|cause| invalid(format!("cannot mount at {at:?}: {cause}")))?;
                match self.region_of(at) {
                    Some((_, Region::Ours { .. })) => self.make_way(at, shape),
                    _ => Ok(()),
                }
            }
            Region::Closed => Ok(()),
        }
    }

    /// `top` is where the folder `within` the place appears, and `rest` leads on from there.
    fn make_way_in_place(
        &mut self,
        index: usize,
        top: &Path,
        within: &Path,
        rest: &Path,
    ) -> Result<(), Cause> {
        let place = &self.places.list[index];
        let mut folder = within.iter().try_fold(open_top(place)?, open_folder)?;
        let (mut at, mut within) = (top.to_owned(), within.to_owned());
        let mut names = rest.iter().peekable();
        while let Some(name) = names.next() {
            let is_last = names.peek().is_none();
            let is_missing = match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => leftovers::is_mount_point(&stat),
                Err(Errno::NOENT) => true,
                Err(errno) => return Err(io::Error::from(errno).into()),
            };
            if is_missing || is_last {
                self.pin_ancestors(index, &within.join(name), Expected::Something);
            }
            if is_missing {
                let frozen = place.carves.iter().any(|carve| within.starts_with(&carve.path));
                if place.access == Access::Read || frozen {
                    return self.mirror(index, &at, &within, &folder, name);
                }
                self.leftovers.add_mount_point(folder, name)?;
                return if is_last { Ok(()) } else { self.add_scaffold(&at.join(name)) };
            }
            if !is_last {
                folder = open_folder(folder, name)?;
                at.push(name);
                within.push(name);
            }
        }
        Ok(())
    }

    /// Swaps a folder that must not be changed for one of our own with the same entries, all but
    /// `left_out`.
    fn mirror(
        &mut self,
        place: usize,
        at: &Path,
        within: &Path,
        folder: &OwnedFd,
        left_out: &OsStr,
    ) -> Result<(), Cause> {
        if at.parent().is_none() {
            return Err(invalid("all of / is granted, and has no such folder".into()));
        }
        let original = self.add_prop(Source::View(relative(at)?))?;
        self.add_scaffold(at)?;
        for (name, file_type) in entries(folder)? {
            let name = OsStr::from_bytes(name.as_bytes());
            let path = at.join(name);
            if name == left_out {
                continue;
            }
            let covered = self.regions.contains_key(path.as_os_str());
            let action = match file_type {
                FileType::Symlink if !covered => {
                    let target =
                        rustix::fs::readlinkat(folder, name, []).map_err(io::Error::from)?;
                    self.add_leaf(&path, Action::Link(target))?;
                    continue;
                }
                FileType::Directory => Action::Folder { mode: 0 },
                _ => Action::File { mode: 0, text: String::new() },
            };
            self.step(&path, action)?;
            self.copy(&original.join(name), &path, Attributes::UNCHANGED)?;
            self.regions
                .entry(path.into())
                .or_insert(Region::Host { place, within: within.join(name) });
        }
        Ok(())
    }

    fn finish(mut self) -> Result<View, Cause> {
        // The kernel will not rename what is a mount point anywhere in the namespace. Pinning
        // through a hidden copy leaves the visible tree one mount, so renames within it still work.
        for (place, pins) in std::mem::take(&mut self.pins) {
            let copy = self.add_prop(self.source(place)?)?;
            for (path, (shape, expected)) in pins.iter().rev() {
                self.mask(&copy.join(path), *shape, *expected)?;
            }
        }
        self.make_way(BACKSTAGE.as_ref(), Shape::Folder)?;
        self.step(BACKSTAGE.as_ref(), Action::Mount(Filesystem::Processes))?;
        for at in BTreeSet::from_iter(std::mem::take(&mut self.scaffolds)) {
            self.step(&at, Action::Seal)?;
        }
        // Whatever is in this root was granted.
        self.step("/".as_ref(), Action::Allow(Rights::READ))?;
        // `/dev/shm` stands in where the host's own `/tmp` is granted.
        Ok(View { steps: self.steps, temp: self.scratch.pop().unwrap_or_else(|| "/tmp".into()) })
    }
}

fn relative(at: &Path) -> Result<CString, Cause> {
    match at.as_os_str().as_bytes() {
        b"/" => Ok(c".".into()),
        absolute => c_string(OsStr::from_bytes(absolute.get(1..).unwrap_or_default())),
    }
}

fn open_top(place: &Place<'_>) -> io::Result<OwnedFd> {
    match &place.handle {
        Some(handle) => handle.as_fd().try_clone_to_owned(),
        None => Ok(rustix::fs::open(&place.host, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?),
    }
}

fn open_folder(parent: OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
}

fn entries(folder: &OwnedFd) -> io::Result<Vec<(CString, FileType)>> {
    let listed = rustix::fs::openat(folder, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut entries = Vec::new();
    for entry in rustix::fs::Dir::new(listed)? {
        let name = entry?.file_name().to_owned();
        if !matches!(name.to_bytes(), b"." | b"..") {
            let stat = rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            entries.push((name, FileType::from_raw_mode(stat.st_mode)));
        }
    }
    Ok(entries)
}
