//! Finds the stored bytes behind each struct of an edited entity.

use bytes::Bytes;
use foldhash::HashMap;

use super::json::{self, Document, StoredObject};
use super::matching::{Match, Unclear, ancestors, match_nodes};
use super::stored_fields::{StoredProperties, embedded_entity};
use super::tree::{Content, Contents, Item, NodeKind, StructParts, Tree};
use crate::model::ValueError;
use crate::model::codec::json::JsonTypes;
use crate::model::codec::read::{MAX_DEPTH, plain_bytes};
use crate::wire::raw::{self, Data, Raw, Slot, note};

/// The three encodings of an entity; see the [merge](super::merge).
#[derive(Clone, Copy)]
pub(super) struct Encodings<'a> {
    pub stored: &'a Bytes,
    pub base: &'a [u8],
    pub new: &'a [u8],
    pub json_types: &'a JsonTypes,
}

/// Where a struct, a list of structs or a `Json` value was read from.
pub(super) struct Origin<'a> {
    /// `None` for a default.
    pub stored: Option<Raw<'a>>,
    pub base: Raw<'a>,
    /// Whether an entity around it was excluded from indexes.
    pub was_hidden: bool,
    pub moved: bool,
}

/// What is kept with a node of the entity that was read.
enum Source<'a> {
    Value(StoredValue<'a>),
    /// A `Json` value whose stored members cannot be lined up with its type's, and why.
    UnclearJson(StoredValue<'a>, String),
    JsonObject(StoredObject),
    Other,
}

#[derive(Clone)]
struct StoredValue<'a> {
    stored: Option<Bytes>,
    base: Raw<'a>,
    was_hidden: bool,
}

/// It knows the values of the new encoding by their addresses.
#[derive(Default)]
pub(super) struct Origins<'a> {
    sources: Vec<Source<'a>>,
    matches: HashMap<usize, Match>,
    documents: HashMap<usize, Box<Document>>,
}

impl<'a> Origins<'a> {
    /// It fails where a wrong guess would lose undeclared properties, or give them to another.
    pub fn find(encodings: Encodings<'a>) -> Result<Self, ValueError> {
        let new = changed_structs(encodings.new, encodings.base)?;
        if new.is_empty() {
            return Ok(Self::default());
        }
        let mut builder = TreeBuilder {
            contents: Contents::default(),
            json_types: encodings.json_types,
            before: Tree::new(),
            after: Tree::new(),
            documents: HashMap::default(),
        };
        builder.old_root(encodings.stored, changed_structs(encodings.base, encodings.new)?)?;
        builder.new_root(new)?;
        let matches = match_nodes(&builder.before.nodes, &builder.after.nodes)
            .map_err(|unclear| builder.refusal(unclear))?;
        let addresses = builder.after.payloads.into_iter();
        let matches = addresses.zip(matches).filter_map(|(address, it)| Some((address, it?)));
        Ok(Self {
            sources: builder.before.payloads,
            matches: matches.collect(),
            documents: builder.documents,
        })
    }

    pub fn of(&self, new: Raw<'_>) -> Result<Option<Origin<'_>>, ValueError> {
        let Some(&Match { before, moved }) = self.matches.get(&address_of(new)) else {
            return Ok(None);
        };
        let (Source::Value(value) | Source::UnclearJson(value, _)) = &self.sources[before] else {
            return Ok(None);
        };
        let stored = value.stored.as_deref().map(Raw::parse).transpose()?;
        Ok(Some(Origin { stored, base: value.base, was_hidden: value.was_hidden, moved }))
    }

    /// The text of an edited `Json` value with its undeclared members, if that differs from `new`.
    pub fn json(&self, new: Raw<'_>, types: &JsonTypes) -> Result<Option<Vec<u8>>, ValueError> {
        let source = |address| self.matches.get(&address).map(|it| &self.sources[it.before]);
        if let Some(Source::UnclearJson(_, reason)) = source(address_of(new)) {
            return Err(ValueError::custom(reason.as_str()));
        }
        let (Some(document), Some(rewrite)) = (self.documents.get(&address_of(new)), types.of(new))
        else {
            return Ok(None);
        };
        json::merge(document, rewrite, &|object| match source(object.address()) {
            Some(Source::JsonObject(stored)) => Some(stored),
            _ => None,
        })
    }
}

fn address_of(value: Raw<'_>) -> usize {
    value.bytes.as_ptr().addr()
}

type Properties<'a> = Vec<(&'a [u8], Raw<'a>)>;

/// The properties of `entity` that hold a struct, and are not the same in `other`.
fn changed_structs<'a>(entity: &'a [u8], other: &[u8]) -> Result<Properties<'a>, ValueError> {
    let mut properties = Vec::new();
    let mut in_step = raw::properties(other);
    for property in raw::properties(entity) {
        if in_step.next() == Some(property) {
            continue;
        }
        let (name, value) = property?;
        let value = Raw::parse(value)?;
        if holds_struct(value) {
            properties.push((name, value));
        }
    }
    if properties.is_empty() {
        return Ok(properties);
    }
    let other: HashMap<_, _> = raw::properties(other).collect::<Result<_, _>>()?;
    properties.retain(|(name, value)| other.get(name) != Some(&value.bytes));
    Ok(properties)
}

fn holds_struct(value: Raw<'_>) -> bool {
    match value.data {
        _ if value.notes & note::UNDECLARED != 0 => false,
        Data::Entity(_) => true,
        Data::Array(array) => raw::elements(array).flatten().any(holds_struct),
        _ => value.notes & note::JSON != 0,
    }
}

struct TreeBuilder<'a> {
    contents: Contents<'a>,
    json_types: &'a JsonTypes,
    before: Tree<Source<'a>>,
    /// With the address of each node's value.
    after: Tree<usize>,
    documents: HashMap<usize, Box<Document>>,
}

impl<'a> TreeBuilder<'a> {
    fn old_root(&mut self, stored: &Bytes, base: Properties<'a>) -> Result<(), ValueError> {
        let members = self.old_members(stored, &mut StoredProperties::of(stored)?, base, false)?;
        let parts = StructParts { members: members.members, ..StructParts::default() };
        self.before.add_struct(&mut self.contents, parts, Source::Other);
        Ok(())
    }

    fn new_root(&mut self, new: Properties<'a>) -> Result<(), ValueError> {
        let parts = self.new_members(new)?;
        self.after.add_struct(&mut self.contents, parts, 0);
        Ok(())
    }

    fn old_value(&mut self, value: StoredValue<'a>) -> Result<Item, ValueError> {
        match value.base.data {
            _ if !holds_struct(value.base) => Ok(self.leaf(value.base)),
            Data::Entity(base) => self.old_struct(value, base),
            Data::Array(_) => self.old_list(value),
            _ => self.old_json(value),
        }
    }

    fn old_struct(&mut self, value: StoredValue<'a>, base: &'a [u8]) -> Result<Item, ValueError> {
        let buffer = value.stored.clone().unwrap_or_default();
        let stored = Raw::parse(&buffer)?;
        let entity = embedded_entity(stored)?.map_or(Bytes::new(), |it| part_of(&buffer, &it));
        let mut properties = StoredProperties::of(&entity)?;
        let is_hidden = value.was_hidden || stored.flags.excluded;
        let mut parts = self.old_members(&entity, &mut properties, parsed(base)?, is_hidden)?;
        for (name, value) in properties.rest() {
            parts.undeclared.push(self.undeclared(name, value)?);
        }
        if let (Some(key), None) = (raw::key_of(&entity)?, raw::key_of(base)?) {
            let key = self.contents.id(Content::Bytes(key.to_vec()));
            parts.undeclared.push((self.key_name(), key));
        }
        let parts = self.with_type_and_key(parts, value.base, base)?;
        Ok(self.before.add_struct(&mut self.contents, parts, Source::Value(value)))
    }

    fn old_members<'s>(
        &mut self,
        entity: &Bytes,
        stored: &mut StoredProperties<'s>,
        base: Properties<'a>,
        was_hidden: bool,
    ) -> Result<StructParts, ValueError>
    where
        'a: 's,
    {
        let mut parts = StructParts::default();
        for (name, base) in base {
            let field = stored.take_field(name, base)?;
            if !field.is_dotted() {
                // A plain value has overruled these, so the model shows nothing of them.
                for (name, value) in &field.members {
                    parts.undeclared.push(self.undeclared(name, value)?);
                }
            }
            let stored = field.value()?.map(|stored| part_of(entity, stored.bytes));
            let item = self.old_value(StoredValue { stored, base, was_hidden })?;
            parts.members.push((self.name(name), item));
        }
        Ok(parts)
    }

    fn old_list(&mut self, list: StoredValue<'a>) -> Result<Item, ValueError> {
        let buffer = list.stored.clone().unwrap_or_default();
        let base = list.base.as_list()?;
        let mut stored =
            list.stored.as_ref().map_or(Ok(Vec::new()), |_| Raw::parse(&buffer)?.as_list())?;
        if stored.len() != base.len() {
            stored.clear();
        }
        let mut elements = Vec::with_capacity(base.len());
        for (at, base) in base.into_iter().enumerate() {
            let stored = stored.get(at).map(|stored| part_of(&buffer, stored.bytes));
            elements.push(self.old_value(StoredValue {
                stored,
                base,
                was_hidden: list.was_hidden,
            })?);
        }
        Ok(self.before.add_list(&mut self.contents, &elements, Source::Value(list)))
    }

    fn old_json(&mut self, value: StoredValue<'a>) -> Result<Item, ValueError> {
        let base = Document::parse(&plain_bytes(value.base)?)?;
        let stored = value.stored.as_deref().map(Raw::parse).transpose()?;
        let lined_up =
            match (stored.filter(|it| it.data != Data::Null), self.json_types.of(value.base)) {
                (Some(stored), Some(rewrite)) => plain_bytes(stored)
                    .and_then(|text| json::line_up(&text, &base, rewrite))
                    .map(Some),
                _ => Ok(None),
            };
        let mut parts = StructParts { type_tag: value.base.type_tag(), ..StructParts::default() };
        let (stored, source) = match lined_up {
            Ok(stored) => (stored, Source::Value(value)),
            // It can still be moved or removed as a whole.
            Err(reason) => {
                parts
                    .undeclared
                    .push(self.undeclared(b"", value.stored.as_deref().unwrap_or_default())?);
                (None, Source::UnclearJson(value, reason.to_string()))
            }
        };
        let source_of =
            |_: &Document, object: Option<_>| object.map_or(Source::Other, Source::JsonObject);
        let document =
            json::add_to_tree(&mut self.before, &mut self.contents, &base, stored, &source_of);
        parts.members.push((self.document_name(), document));
        Ok(self.before.add_struct(&mut self.contents, parts, source))
    }

    fn new_value(&mut self, new: Raw<'a>) -> Result<Item, ValueError> {
        let parts = match new.data {
            _ if !holds_struct(new) => return Ok(self.leaf(new)),
            Data::Array(array) => {
                let elements = raw::elements(array).map(|element| self.new_value(element?));
                let elements = elements.collect::<Result<Vec<_>, _>>()?;
                return Ok(self.after.add_list(&mut self.contents, &elements, address_of(new)));
            }
            Data::Entity(entity) => {
                let parts = self.new_members(parsed(entity)?)?;
                self.with_type_and_key(parts, new, entity)?
            }
            _ => {
                let document = Box::new(Document::parse(&plain_bytes(new)?)?);
                let address = |part: &Document, _| part.address();
                let item = json::add_to_tree(
                    &mut self.after,
                    &mut self.contents,
                    &document,
                    None,
                    &address,
                );
                self.documents.insert(address_of(new), document);
                let members = vec![(self.document_name(), item)];
                StructParts { type_tag: new.type_tag(), members, undeclared: Vec::new() }
            }
        };
        Ok(self.after.add_struct(&mut self.contents, parts, address_of(new)))
    }

    fn new_members(&mut self, new: Properties<'a>) -> Result<StructParts, ValueError> {
        let members =
            new.into_iter().map(|(name, new)| Ok((self.name(name), self.new_value(new)?)));
        Ok(StructParts {
            members: members.collect::<Result<_, ValueError>>()?,
            ..StructParts::default()
        })
    }

    fn with_type_and_key(
        &mut self,
        mut parts: StructParts,
        value: Raw<'_>,
        entity: &'a [u8],
    ) -> Result<StructParts, ValueError> {
        if let Some(key) = raw::key_of(entity)? {
            parts
                .members
                .push((self.key_name(), self.contents.leaf(Content::Scalar(Data::Key(key)))));
        }
        Ok(StructParts { type_tag: value.type_tag(), ..parts })
    }

    /// A value that holds no struct of the model's.
    fn leaf(&mut self, value: Raw<'a>) -> Item {
        let content = match value.data {
            _ if value.notes & note::UNDECLARED != 0 => Content::Scalar(Data::Blob(value.bytes)),
            Data::Array(array) => Content::List(
                raw::elements(array).flatten().map(|it| self.leaf(it).content).collect(),
            ),
            data => Content::Scalar(data),
        };
        self.contents.leaf(content)
    }

    fn undeclared(&mut self, name: &[u8], value: &[u8]) -> Result<(usize, usize), ValueError> {
        let mut sorted = Vec::new();
        Slot::Element.copy_sorted(&mut sorted, Raw::parse(value)?, MAX_DEPTH)?;
        Ok((
            self.contents.id(Content::Bytes(name.to_vec())),
            self.contents.id(Content::Bytes(sorted)),
        ))
    }

    fn name(&mut self, name: &'a [u8]) -> usize {
        self.contents.id(Content::Scalar(Data::Text(name)))
    }

    /// The place of an embedded entity's key, which is no property's.
    fn key_name(&mut self) -> usize {
        self.contents.id(Content::Scalar(Data::Key(&[])))
    }

    /// The place of the document in a `Json` value, which is no property's.
    fn document_name(&mut self) -> usize {
        self.contents.id(Content::Scalar(Data::Blob(&[])))
    }

    #[cold]
    fn refusal(&self, Unclear(node): Unclear) -> ValueError {
        let nodes = &self.before.nodes;
        let path = Vec::from_iter([node].into_iter().chain(ancestors(nodes, node)));
        let is_json = |&node: &usize| match &self.before.payloads[node] {
            Source::Value(value) => value.base.notes & note::JSON != 0,
            _ => true,
        };
        let remedy = if path[..path.len() - 1].iter().any(is_json) {
            "give their type a `#[serde(flatten)]` map for them"
        } else {
            "give their struct a field `#[datastore(rest)] rest: Undeclared`"
        };
        let mut error = ValueError::custom(format!(
            "it holds properties that the model does not declare, and after this edit it is \
             unclear whose they are: {remedy}, with which every edit is exact"
        ));
        for (depth, (parent, place)) in path.iter().filter_map(|&it| nodes[it].parent).enumerate() {
            error = match (nodes[parent].kind, self.contents.name(place)) {
                (NodeKind::Struct, Some(name)) => error.in_property(name),
                (NodeKind::List, _)
                    if depth > 0 && matches!(self.before.payloads[parent], Source::Value(_)) =>
                {
                    error.in_element(place)
                }
                _ => error,
            };
        }
        error
    }
}

fn parsed(entity: &[u8]) -> Result<Properties<'_>, ValueError> {
    let properties = raw::properties(entity)
        .map(|it| it.and_then(|(name, value)| Ok((name, Raw::parse(value)?))));
    Ok(properties.collect::<Result<_, _>>()?)
}

/// `bytes` to keep. They are copied only if they were gathered or inflated, and so are no part of
/// `buffer`.
fn part_of(buffer: &Bytes, bytes: &[u8]) -> Bytes {
    if buffer.as_ptr_range().contains(&bytes.as_ptr()) {
        buffer.slice_ref(bytes)
    } else {
        Bytes::copy_from_slice(bytes)
    }
}
