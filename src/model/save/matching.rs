//! Tells which struct of an edited entity is which struct of the one that was read.
//!
//! An unchanged struct is itself, wherever it moved. A changed one is known by its field, or by its
//! key in a map. A changed element of a list is known by nothing, since no rule on values can tell
//! an edit from a replacement. So where undeclared properties depend on the answer, there is none.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::tree::{ContentId, Node, NodeKind};

/// The node that was read, for one of the edited entity.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub before: usize,
    /// Whether it came from another field, key or list.
    pub moved: bool,
}

/// The node that was read, and whose undeclared properties could be lost or given to another.
pub(super) struct Unclear(pub usize);

/// The match of each node of `after`. The roots of both trees are their last nodes.
pub(super) fn match_nodes(before: &[Node], after: &[Node]) -> Result<Vec<Option<Match>>, Unclear> {
    let mut matcher = Matcher {
        before,
        after,
        pairs: vec![None; after.len()],
        taken: vec![false; before.len()],
        same_place: Vec::new(),
    };
    let old_root = before.len() - 1;
    let new_root = after.len() - 1;
    matcher.match_stayed(old_root, new_root)?;
    matcher.match_moved()?;
    matcher.require_clear_moves()?;
    matcher.match_changed(old_root, new_root, Basis::Place)?;
    matcher.require_clear_removals()?;
    Ok((0..after.len()).map(|new| matcher.match_of(new)).collect())
}

/// Why two nodes were paired.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Basis {
    Unchanged,
    Place,
    /// They are changed elements of one list, or lie within such, and nothing in the old one is
    /// undeclared. The pair only lets unedited values keep their stored form.
    Guess,
}

struct Matcher<'t> {
    before: &'t [Node],
    after: &'t [Node],
    /// For each node of `after`, the one of `before` that it is.
    pairs: Vec<Option<(usize, Basis)>>,
    /// For each node of `before`, whether it is in a pair.
    taken: Vec<bool>,
    /// The old and the new node of each place whose content changed.
    same_place: Vec<(usize, usize)>,
}

/// The old and the new nodes that have one content.
#[derive(Default)]
struct Equals {
    old: Vec<usize>,
    new: Vec<usize>,
}

impl Matcher<'_> {
    /// Pairs what is unchanged and still in its field, under its key, or in its list.
    fn match_stayed(&mut self, old: usize, new: usize) -> Result<(), Unclear> {
        let before = &self.before[old];
        let after = &self.after[new];
        if before.content == after.content {
            self.pair_unchanged(old, new);
            return Ok(());
        }
        if before.kind != after.kind {
            return Ok(());
        }
        self.same_place.push((old, new));
        match after.kind {
            NodeKind::List => self.match_elements(before, after),
            NodeKind::Struct => after.children.iter().try_for_each(|&(name, new)| {
                before.child(name).map_or(Ok(()), |old| self.match_stayed(old, new))
            }),
        }
    }

    fn match_elements(&mut self, before: &Node, after: &Node) -> Result<(), Unclear> {
        let mut groups = BTreeMap::<ContentId, Equals>::new();
        for &(_, old) in &before.children {
            groups.entry(self.before[old].content).or_default().old.push(old);
        }
        for &(_, new) in &after.children {
            groups.entry(self.after[new].content).or_default().new.push(new);
        }
        for Equals { old, new } in groups.values() {
            // One of several equal elements has left, and nothing says which.
            if (1..old.len()).contains(&new.len()) {
                self.require_alike(old)?;
            }
        }
        if before.children.len() == after.children.len() {
            // An edit may have made one element equal to another, which then stayed where it was.
            for (&(_, old), &(_, new)) in before.children.iter().zip(&after.children) {
                let content = self.before[old].content;
                let group = &groups[&content];
                if content == self.after[new].content && group.old.len() != group.new.len() {
                    self.pair_unchanged(old, new);
                }
            }
        }
        for group in groups.into_values() {
            let Equals { old, new } = self.unpaired(group);
            old.into_iter().zip(new).for_each(|(old, new)| self.pair_unchanged(old, new));
        }
        Ok(())
    }

    /// Pairs what is unchanged and in another place.
    fn match_moved(&mut self) -> Result<(), Unclear> {
        let mut groups = BTreeMap::<(ContentId, u64), Equals>::new();
        for (old, node) in self.before.iter().enumerate().filter(|(_, it)| it.parent.is_some()) {
            groups.entry((node.content, node.type_tag)).or_default().old.push(old);
        }
        for (new, node) in self.after.iter().enumerate().filter(|(_, it)| it.parent.is_some()) {
            groups.entry((node.content, node.type_tag)).or_default().new.push(new);
        }
        // Outer nodes come first, and take what is inside them along.
        for group in groups.into_values().rev() {
            let Equals { old, new } = self.unpaired(group);
            let (Some(&first), false) = (old.first(), new.is_empty()) else { continue };
            self.require_alike(&old)?;
            if new.len() > old.len() && self.before[first].undeclared.is_some() {
                return Err(Unclear(first));
            }
            old.into_iter().zip(new).for_each(|(old, new)| self.pair_unchanged(old, new));
        }
        Ok(())
    }

    /// Refuses moves that edits in place would explain as well. Adding one to each of `{a: 1, b: 2}`
    /// looks like a move from `b` to `a`, which drops the old `a` and leaves a new struct in `b`.
    fn require_clear_moves(&self) -> Result<(), Unclear> {
        let is_struct = |(_, new): &&(usize, usize)| self.after[*new].kind == NodeKind::Struct;
        let places = self.same_place.iter().filter(is_struct).copied();
        let successors = HashMap::from_iter(places.clone());
        for (dropped, _) in places.filter(|(old, _)| !self.taken[*old]) {
            let mut shifted = vec![dropped];
            while let Some(&new) = shifted.last().and_then(|old| successors.get(old)) {
                let Some((old, _)) = self.pairs[new] else {
                    self.require_alike(&shifted)?;
                    break;
                };
                shifted.push(old);
            }
        }
        Ok(())
    }

    /// Pairs what has changed with what was in its place.
    fn match_changed(&mut self, old: usize, new: usize, basis: Basis) -> Result<(), Unclear> {
        let before = &self.before[old];
        let after = &self.after[new];
        if self.pairs[new].is_some() || before.kind != after.kind {
            return Ok(());
        }
        self.pairs[new] = Some((old, basis));
        self.taken[old] = true;
        if after.kind == NodeKind::Struct {
            return after.children.iter().try_for_each(|&(name, new)| {
                before.child(name).map_or(Ok(()), |old| self.match_changed(old, new, basis))
            });
        }
        let nodes = |list: &Node| list.children.iter().map(|(_, node)| *node).collect();
        let Equals { old: mut gone, new: changed } =
            self.unpaired(Equals { old: nodes(before), new: nodes(after) });
        if !changed.is_empty()
            && let Some(&element) = gone.iter().find(|&&old| self.loses_undeclared(old))
        {
            return Err(Unclear(element));
        }
        gone.retain(|&old| self.before[old].undeclared.is_none());
        gone.into_iter()
            .zip(changed)
            .try_for_each(|(old, new)| self.match_changed(old, new, Basis::Guess))
    }

    /// Refuses the removal of a struct that may as well have been edited, and moved into or out of
    /// a list.
    fn require_clear_removals(&self) -> Result<(), Unclear> {
        let may_be_another = |&new: &usize| match self.pairs[new] {
            Some((_, Basis::Unchanged)) => false,
            Some((old, Basis::Place)) => differ_in_own_values(&self.before[old], &self.after[new]),
            Some((_, Basis::Guess)) | None => true,
        };
        let changed = Vec::from_iter((0..self.after.len()).filter(may_be_another));
        let type_of = |&new: &usize| self.after[new].type_tag;
        let anywhere = HashSet::from_iter(changed.iter().map(type_of));
        let in_lists = HashSet::from_iter(
            changed.iter().filter(|&&new| is_in_list(self.after, new)).map(type_of),
        );
        let is_unclear = |&old: &usize| {
            let node = &self.before[old];
            let types = || if is_in_list(self.before, old) { &anywhere } else { &in_lists };
            node.has_own_undeclared && !self.taken[old] && types().contains(&node.type_tag)
        };
        (0..self.before.len()).find(is_unclear).map_or(Ok(()), |old| Err(Unclear(old)))
    }

    fn pair_unchanged(&mut self, old: usize, new: usize) {
        self.pairs[new] = Some((old, Basis::Unchanged));
        self.taken[old] = true;
        for (&(_, old), &(_, new)) in
            self.before[old].children.iter().zip(&self.after[new].children)
        {
            self.pair_unchanged(old, new);
        }
    }

    fn unpaired(&self, mut nodes: Equals) -> Equals {
        nodes.old.retain(|&old| !self.taken[old]);
        nodes.new.retain(|&new| self.pairs[new].is_none());
        nodes
    }

    /// Refuses old nodes that differ in what is undeclared.
    fn require_alike(&self, old: &[usize]) -> Result<(), Unclear> {
        let differ =
            |pair: &&[usize]| self.before[pair[0]].undeclared != self.before[pair[1]].undeclared;
        old.windows(2).find(differ).map_or(Ok(()), |pair| Err(Unclear(pair[0])))
    }

    fn loses_undeclared(&self, old: usize) -> bool {
        let node = &self.before[old];
        !self.taken[old]
            && (node.has_own_undeclared
                || node.children.iter().any(|&(_, child)| self.loses_undeclared(child)))
    }

    fn match_of(&self, new: usize) -> Option<Match> {
        let (old, _) = self.pairs[new]?;
        let stayed = |((old_parent, old_place), (new_parent, new_place)): (
            (usize, usize),
            (usize, usize),
        )| {
            self.pairs[new_parent].is_some_and(|(it, _)| it == old_parent)
                && (old_place == new_place || self.after[new_parent].kind == NodeKind::List)
        };
        let moved = !self.before[old].parent.zip(self.after[new].parent).is_none_or(stayed);
        Some(Match { before: old, moved })
    }
}

/// The nodes above `node`, from its parent up.
pub(super) fn ancestors(nodes: &[Node], node: usize) -> impl Iterator<Item = usize> {
    let parent = |node: &usize| nodes[*node].parent.map(|(parent, _)| parent);
    std::iter::successors(parent(&node), parent)
}

fn is_in_list(nodes: &[Node], node: usize) -> bool {
    ancestors(nodes, node).any(|above| nodes[above].kind == NodeKind::List)
}

/// Whether two structs differ in anything but the structs that they hold.
fn differ_in_own_values(one: &Node, other: &Node) -> bool {
    let own = |node: &Node, other: &Node| {
        Vec::from_iter(node.leaves.iter().copied().filter(|(name, _)| other.child(*name).is_none()))
    };
    own(one, other) != own(other, one)
}
