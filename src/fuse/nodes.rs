//! The inodes that the kernel knows by number, with the names that lead to each.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use fuser::{Errno, INodeNo};

use crate::metadata::FileId;

/// No path of 4,096 bytes has more names. The limit also ends a cycle, which the names can form if
/// directories are renamed through another handle.
const MAX_DEPTH: usize = 2048;

type Name = (INodeNo, OsString);

struct KnownInode {
    id: FileId,
    /// The last name is the one that was seen most recently.
    names: Vec<Name>,
}

/// The table of known inodes. A file keeps its inode number for as long as it has a link, since
/// programs compare `st_ino`.
pub(super) struct Nodes {
    nodes: HashMap<INodeNo, KnownInode>,
    by_id: HashMap<FileId, INodeNo>,
    by_name: HashMap<Name, INodeNo>,
    last: INodeNo,
}

impl Nodes {
    pub(super) fn new() -> Self {
        let (nodes, by_id, by_name) = Default::default();
        Self { nodes, by_id, by_name, last: INodeNo::ROOT }
    }

    /// Returns the node's path from the root, or `ENOENT` if it has lost its names.
    pub(super) fn path(&self, mut node: INodeNo) -> Result<PathBuf, Errno> {
        let mut names = Vec::new();
        while node != INodeNo::ROOT {
            let known = self.nodes.get(&node).and_then(|node| node.names.last());
            let (parent, name) = known.filter(|_| names.len() < MAX_DEPTH).ok_or(Errno::ENOENT)?;
            names.push(name.as_os_str());
            node = *parent;
        }
        Ok(if names.is_empty() { ".".into() } else { names.into_iter().rev().collect() })
    }

    pub(super) fn id(&self, node: INodeNo) -> Option<FileId> {
        self.nodes.get(&node).map(|node| node.id)
    }

    pub(super) fn parent(&self, node: INodeNo) -> INodeNo {
        self.nodes.get(&node).and_then(|node| node.names.last()).map_or(node, |name| name.0)
    }

    /// Notes that `name` in `parent` leads to the file `id`, and returns the file's number.
    pub(super) fn name(&mut self, parent: INodeNo, name: &OsStr, id: FileId) -> INodeNo {
        self.unname(parent, name);
        let number = *self.by_id.entry(id).or_insert_with(|| {
            self.last.0 += 1;
            self.last
        });
        let name = (parent, name.to_owned());
        self.nodes
            .entry(number)
            .or_insert(KnownInode { id, names: Vec::new() })
            .names
            .push(name.clone());
        self.by_name.insert(name, number);
        number
    }

    /// Notes that `name` in `parent` leads nowhere, and returns the file that it led to.
    pub(super) fn unname(&mut self, parent: INodeNo, name: &OsStr) -> Option<FileId> {
        let name = (parent, name.to_owned());
        let node = self.nodes.get_mut(&self.by_name.remove(&name)?)?;
        node.names.retain(|known| *known != name);
        Some(node.id)
    }

    /// Forgets a file that has lost its last link, since a filesystem on disk may reuse its id.
    pub(super) fn retire(&mut self, id: FileId) {
        let node = self.by_id.remove(&id).and_then(|number| self.nodes.remove(&number));
        node.iter().flat_map(|node| &node.names).for_each(|name| _ = self.by_name.remove(name));
    }
}
