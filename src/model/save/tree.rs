//! The structs of one version of an entity, and the lists that hold them, as a tree.
//!
//! Embedded entities and JSON objects both become nodes, so one set of rules matches both.

use foldhash::HashMap;

use crate::wire::raw::Data;

/// Stands for a [`Content`]. That of a struct or a list is greater than those of its parts.
pub(super) type ContentId = usize;

/// A name or a value, without its flags.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Content<'a> {
    Scalar(Data<'a>),
    Bytes(Vec<u8>),
    List(Vec<ContentId>),
    /// Names and values, sorted.
    Struct(Vec<(ContentId, ContentId)>),
}

/// Gives equal contents one ID, so that comparing two structs takes one step.
#[derive(Default)]
pub(super) struct Contents<'a>(HashMap<Content<'a>, ContentId>);

impl<'a> Contents<'a> {
    pub fn id(&mut self, content: Content<'a>) -> ContentId {
        let next = self.0.len();
        *self.0.entry(content).or_insert(next)
    }

    /// The property name that has this ID. It is a slow search, for errors.
    pub fn name(&self, id: ContentId) -> Option<&'a [u8]> {
        match self.0.iter().find(|(_, found)| **found == id)? {
            (Content::Scalar(Data::Text(name)), _) => Some(name),
            _ => None,
        }
    }

    pub fn leaf(&mut self, content: Content<'a>) -> Item {
        Item { content: self.id(content), node: None }
    }
}

/// Any value. It has a node if it is a struct, or a list that holds one.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub content: ContentId,
    pub node: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NodeKind {
    /// A struct or a map.
    Struct,
    List,
}

pub(super) struct Node {
    pub kind: NodeKind,
    /// Equal for values of one type.
    pub type_tag: u64,
    pub content: ContentId,
    /// The parent, and this node's place in it: the ID of a name, or a position.
    pub parent: Option<(usize, usize)>,
    /// Each child's place and node, sorted.
    pub children: Vec<(usize, usize)>,
    /// The names and contents of a struct's other members, sorted.
    pub leaves: Vec<(ContentId, ContentId)>,
    pub has_own_undeclared: bool,
    /// All that is undeclared in it at any depth, if anything is.
    pub undeclared: Option<ContentId>,
}

impl Node {
    pub fn child(&self, place: usize) -> Option<usize> {
        let at = self.children.binary_search_by_key(&place, |(place, _)| *place).ok()?;
        Some(self.children[at].1)
    }
}

/// What a struct is made of.
#[derive(Default)]
pub(super) struct StructParts {
    /// `None` for a map.
    pub type_tag: Option<u64>,
    pub members: Vec<(ContentId, Item)>,
    pub undeclared: Vec<(ContentId, ContentId)>,
}

/// Children are added before their parent, so the root is the last node.
pub(super) struct Tree<P> {
    pub nodes: Vec<Node>,
    /// What the owner of the tree keeps with each node.
    pub payloads: Vec<P>,
}

impl<P> Tree<P> {
    pub fn new() -> Self {
        Self { nodes: Vec::new(), payloads: Vec::new() }
    }

    pub fn add_struct(
        &mut self,
        contents: &mut Contents<'_>,
        parts: StructParts,
        payload: P,
    ) -> Item {
        let StructParts { type_tag, mut members, undeclared } = parts;
        members.sort_unstable_by_key(|(name, _)| *name);
        let named = |(name, item): &(ContentId, Item)| (*name, item.content);
        let content = contents.id(Content::Struct(members.iter().map(named).collect()));
        let children =
            Vec::from_iter(members.iter().filter_map(|(name, item)| Some((*name, item.node?))));
        let node = Node {
            kind: NodeKind::Struct,
            type_tag: type_tag.unwrap_or_else(|| self.container_tag(&children)),
            content,
            parent: None,
            leaves: members.iter().filter(|(_, item)| item.node.is_none()).map(named).collect(),
            has_own_undeclared: !undeclared.is_empty(),
            undeclared: self.all_undeclared(contents, undeclared, &children),
            children,
        };
        self.add(node, payload)
    }

    pub fn add_list(&mut self, contents: &mut Contents<'_>, elements: &[Item], payload: P) -> Item {
        let content = Content::List(elements.iter().map(|item| item.content).collect());
        let children = Vec::from_iter(
            elements.iter().enumerate().filter_map(|(at, item)| Some((at, item.node?))),
        );
        if children.is_empty() {
            return contents.leaf(content);
        }
        let node = Node {
            kind: NodeKind::List,
            type_tag: self.container_tag(&children),
            content: contents.id(content),
            parent: None,
            leaves: Vec::new(),
            has_own_undeclared: false,
            undeclared: self.all_undeclared(contents, Vec::new(), &children),
            children,
        };
        self.add(node, payload)
    }

    fn add(&mut self, node: Node, payload: P) -> Item {
        let at = self.nodes.len();
        for &(place, child) in &node.children {
            self.nodes[child].parent = Some((at, place));
        }
        let item = Item { content: node.content, node: Some(at) };
        self.nodes.push(node);
        self.payloads.push(payload);
        item
    }

    /// A tag that follows from the type of what a list or a map holds, and differs from it.
    fn container_tag(&self, children: &[(usize, usize)]) -> u64 {
        let held = children.first().map_or(0, |(_, child)| self.nodes[*child].type_tag);
        held.wrapping_add(1).rotate_left(32)
    }

    fn all_undeclared(
        &self,
        contents: &mut Contents<'_>,
        mut own: Vec<(ContentId, ContentId)>,
        children: &[(usize, usize)],
    ) -> Option<ContentId> {
        let below = |&(place, child): &(usize, usize)| Some((place, self.nodes[child].undeclared?));
        own.extend(children.iter().filter_map(below));
        own.sort_unstable();
        (!own.is_empty()).then(|| contents.id(Content::Struct(own)))
    }
}
