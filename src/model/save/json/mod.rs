//! Keeps the members of a `Json<T>` that `T` does not declare, by the rules for structs.

mod document;
mod line_up;

pub(super) use self::document::Document;
use self::document::Members;
pub(super) use self::line_up::line_up;
use super::tree::{Content, Contents, Item, StructParts, Tree};
use crate::model::ValueError;
use crate::model::codec::json::RewriteJson;

/// What a stored object holds beyond its type's encoding of it.
#[derive(Default)]
pub(super) struct StoredObject {
    undeclared: Members,
    /// The members that are stored in another form than the type writes, such as `1` for `1.0`:
    /// each name, the type's form and the stored one.
    other_forms: Vec<(String, Document, Document)>,
}

/// Adds the objects of `written`, which is what the type makes of `stored`.
pub(super) fn add_to_tree<P>(
    tree: &mut Tree<P>,
    contents: &mut Contents<'_>,
    written: &Document,
    stored: Option<Document>,
    payload: &dyn Fn(&Document, Option<StoredObject>) -> P,
) -> Item {
    let members = match written {
        Document::Text(text) => return contents.leaf(Content::Bytes(text.clone().into())),
        Document::Array(elements) => {
            let mut stored = match stored {
                Some(Document::Array(stored)) => stored.into_iter(),
                _ => Vec::new().into_iter(),
            };
            let add = |element| add_to_tree(tree, contents, element, stored.next(), payload);
            let elements = Vec::from_iter(elements.iter().map(add));
            return tree.add_list(contents, &elements, payload(written, None));
        }
        Document::Object(members) => members,
    };
    let mut object = StoredObject::default();
    if let Some(Document::Object(stored)) = stored {
        object.undeclared = stored;
    }
    let mut parts = StructParts::default();
    for (name, member) in members {
        let mut stored = object.undeclared.remove(name);
        if let Some(stored) = stored.take_if(|stored| !member.holds_object() && stored != member) {
            object.other_forms.push((name.clone(), member.clone(), stored));
        }
        let name = contents.id(Content::Bytes(name.clone().into()));
        parts.members.push((name, add_to_tree(tree, contents, member, stored, payload)));
    }
    for (name, member) in &object.undeclared {
        let name = contents.id(Content::Bytes(name.clone().into()));
        parts.undeclared.push((name, contents.id(Content::Bytes(member.to_bytes()))));
    }
    // JSON does not say what type an object has, so those with the same members count as one.
    let names = Content::List(parts.members.iter().map(|(name, _)| *name).collect());
    parts.type_tag = Some(contents.id(names) as u64);
    tree.add_struct(contents, parts, payload(written, Some(object)))
}

type FindStored<'s> = dyn Fn(&Document) -> Option<&'s StoredObject> + 's;

/// The text of `new` with what its objects were stored with, if that is anything.
pub(super) fn merge<'s>(
    new: &Document,
    rewrite: RewriteJson,
    stored: &FindStored<'s>,
) -> Result<Option<Vec<u8>>, ValueError> {
    let merged = with_stored(new, stored);
    if merged == *new {
        return Ok(None);
    }
    if read_back(&merged, rewrite) != read_back(new, rewrite) {
        return Err(ValueError::custom(
            "after this edit its type would read or refuse a stored member that it did not declare \
             before: give the type a `#[serde(flatten)]` map for such members",
        ));
    }
    Ok(Some(merged.to_bytes()))
}

fn with_stored<'s>(new: &Document, stored: &FindStored<'s>) -> Document {
    let members = match new {
        Document::Text(_) => return new.clone(),
        Document::Array(elements) => {
            return Document::Array(elements.iter().map(|it| with_stored(it, stored)).collect());
        }
        Document::Object(members) => members,
    };
    let object = stored(new);
    let mut merged = object.map(|object| object.undeclared.clone()).unwrap_or_default();
    merged.extend(members.iter().map(|(name, member)| (name.clone(), with_stored(member, stored))));
    for (name, written, stored) in object.iter().flat_map(|object| &object.other_forms) {
        if members.get(name) == Some(written) {
            merged.insert(name.clone(), stored.clone());
        }
    }
    Document::Object(merged)
}

/// What the type makes of `document`, or `None` if it cannot read it.
fn read_back(document: &Document, rewrite: RewriteJson) -> Option<Document> {
    let written = rewrite(&document.to_bytes()).ok()?;
    Document::parse(&written.text).ok().map(Document::unordered)
}
