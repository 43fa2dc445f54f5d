//! A value for each of many paths, kept as a tree of names so that a rename takes constant time.

use std::collections::BTreeMap;

use crate::tree::Name;
use crate::vfs::path;

struct PathNode<T> {
    value: T,
    parent: usize,
    name: Name,
    children: BTreeMap<Name, usize>,
}

/// Nodes are named by their indexes, which never change. The root is 0.
pub(super) struct PathTree<T>(Vec<PathNode<T>>);

impl<T: Default> Default for PathTree<T> {
    fn default() -> Self {
        let (value, name, children) = Default::default();
        Self(vec![PathNode { value, parent: 0, name, children }])
    }
}

impl<T: Default> PathTree<T> {
    /// Returns the number of nodes, including those that `clear` has detached.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn child(&self, dir: usize, name: &[u8]) -> Option<usize> {
        self.0[dir].children.get(name).copied()
    }

    pub(super) fn children(&self, dir: usize) -> impl Iterator<Item = (&[u8], usize)> {
        self.0[dir].children.iter().map(|(name, node)| (&**name, *node))
    }

    /// The node at `path` from `dir`, which is added if it is missing.
    pub(super) fn add(&mut self, dir: usize, path: &[u8]) -> usize {
        path::names(path).fold(dir, |parent, name| {
            self.child(parent, name).unwrap_or_else(|| {
                let (node, (value, children)) = (self.0.len(), Default::default());
                self.0.push(PathNode { value, parent, name: name.into(), children });
                self.0[parent].children.insert(name.into(), node);
                node
            })
        })
    }

    /// Exchanges the positions of the nodes `a` and `b`. Each keeps its value and its children.
    pub(super) fn swap(&mut self, a: usize, b: usize) {
        let [at_a, at_b] = [a, b].map(|node| (self.0[node].parent, self.0[node].name.clone()));
        for (node, (parent, name)) in [(a, at_b), (b, at_a)] {
            self.0[parent].children.insert(name.clone(), node);
            (self.0[node].parent, self.0[node].name) = (parent, name);
        }
    }

    /// Detaches the children of `node`, resets its value and returns the old value.
    pub(super) fn clear(&mut self, node: usize) -> T {
        self.0[node].children.clear();
        std::mem::take(&mut self.0[node].value)
    }

    /// Yields `node` and then its ancestors, except the root, each with its name. Stops after
    /// `path::MAX_LEN` nodes, since no valid path has more components.
    pub(super) fn ancestors(&self, node: usize) -> impl Iterator<Item = (usize, &[u8])> {
        let nodes = std::iter::successors(Some(node), |&node| Some(self.0[node].parent));
        let nodes = nodes.take_while(|&node| node != 0).take(path::MAX_LEN);
        nodes.map(|node| (node, &*self.0[node].name))
    }
}

impl<T> std::ops::Index<usize> for PathTree<T> {
    type Output = T;

    fn index(&self, node: usize) -> &T {
        &self.0[node].value
    }
}

impl<T> std::ops::IndexMut<usize> for PathTree<T> {
    fn index_mut(&mut self, node: usize) -> &mut T {
        &mut self.0[node].value
    }
}
