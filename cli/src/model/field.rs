//! The fields of a model, and the structs that they hold.

use typed_datastore::{Indexing, Record, Value};

use super::element::Element;
use super::names::{Names, is_identifier};
use super::{DERIVES, Source, attribute, braced};
use crate::show;
use crate::survey::{Members, Shape, is_new_name};

/// Whether a field that every entity had is required.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    AsSeen,
    /// The library may divide dotted names into structs in another way than the survey did.
    Doubtful,
}

/// A property's lines in the source.
pub struct Declared<'a> {
    pub property: &'a str,
    comments: Vec<String>,
    /// Its attribute, and its name and type. A property that no field can have is only a comment.
    field: Option<(String, String)>,
}

impl Declared<'_> {
    pub fn lines(&self, visibility: &str) -> Vec<String> {
        let comments = self.comments.iter().map(|comment| format!("// {comment}"));
        let field = self
            .field
            .iter()
            .flat_map(|(options, field)| [options.clone(), format!("{visibility}{field},")]);
        comments.chain(field).collect()
    }
}

/// A property's name and shape, and how many entities could have had it.
type Seen<'a> = (&'a str, &'a Shape, u64);

impl Source {
    pub fn struct_body(
        &mut self,
        owner: &str,
        members: &Members,
        presence: Presence,
    ) -> Vec<String> {
        self.struct_body_among(owner, members, presence, &mut Names::default())
    }

    fn struct_body_among(
        &mut self,
        owner: &str,
        members: &Members,
        presence: Presence,
        idents: &mut Names,
    ) -> Vec<String> {
        let seen = members.shapes.iter().map(|(name, shape)| (&**name, shape, members.entities));
        let fields = self.fields(owner, seen.collect(), presence, idents);
        fields.iter().flat_map(|field| field.lines("pub ")).collect()
    }

    /// In order of their stored names.
    pub fn fields<'a>(
        &mut self,
        owner: &str,
        mut seen: Vec<Seen<'a>>,
        presence: Presence,
        idents: &mut Names,
    ) -> Vec<Declared<'a>> {
        seen.sort_by_cached_key(|(name, ..)| !is_identifier(name));
        let mut fields =
            Vec::from_iter(seen.into_iter().map(|it| self.field(owner, it, presence, idents)));
        fields.sort_by_key(|field| field.property);
        fields
    }

    fn field<'a>(
        &mut self,
        owner: &str,
        (property, shape, holders): Seen<'a>,
        presence: Presence,
        idents: &mut Names,
    ) -> Declared<'a> {
        let Some(naming) = naming_option(property) else {
            let comment = format!("No field can be named {property:?}. Every save keeps it.");
            return Declared { property, comments: vec![comment], field: None };
        };
        let ident = idents.field(property);
        let element = Element::of(shape);
        let missing = holders.saturating_sub(shape.present);
        let is_list = shape.lists > 0 && (element != Element::Value || shape.singles() == 0);
        let is_indexed = is_indexed(shape, &element);

        let inner = self.element_type(&format!("{owner} {ident}"), shape, &element, presence);
        let is_optional = match element {
            Element::Value => false,
            _ if is_list => shape.has_null_element,
            _ => missing > 0 || shape.nulls > 0 || presence == Presence::Doubtful,
        };
        let inner = if is_optional { format!("Option<{inner}>") } else { inner };
        let full = if is_list { format!("Vec<{inner}>") } else { inner };
        self.used.extend(full.split(['<', '>']).map(String::from));

        let mut options = vec![if is_indexed { "index" } else { "unindexed" }.to_owned()];
        let is_embedded = matches!(element, Element::Struct | Element::Record);
        let filled = shape.singles() + shape.lists.min(shape.members.entities);
        if is_embedded && shape.dotted > 0 && 2 * shape.dotted >= filled {
            options.push("dotted".into());
        }
        if ident != property {
            options.push(format!("{naming} = {property:?}"));
        }

        let mut comments = type_comments(shape, &element);
        let excluded = shape.values.excluded + shape.null_values.excluded;
        if missing > 0 {
            comments.push(format!("Missing in {}.", show::share(missing, holders)));
        }
        if is_indexed && (excluded > 0 || (missing > 0 && !is_list)) {
            comments.push(
                "Its index lacks some entities, which queries miss until a `reindex`.".into(),
            );
        } else if !is_indexed && shape.values.indexed > 0 {
            comments.push(
                "Some values fit no index. The others are indexed until they are edited.".into(),
            );
        }
        Declared {
            property,
            comments,
            field: Some((attribute(options), format!("{ident}: {full}"))),
        }
    }

    /// `place` names a new struct.
    fn element_type(
        &mut self,
        place: &str,
        shape: &Shape,
        element: &Element<'_>,
        presence: Presence,
    ) -> String {
        match element {
            Element::Plain(name) | Element::Compressed(name) => (*name).to_owned(),
            Element::Key(kind) => {
                format!(
                    "Key<{}>",
                    kind.and_then(|it| self.type_of(it)).as_deref().unwrap_or("Record")
                )
            }
            Element::Record => "Record".to_owned(),
            Element::Value => "Value".to_owned(),
            Element::Struct => self.embedded_struct(place, shape, presence),
        }
    }

    fn embedded_struct(&mut self, place: &str, shape: &Shape, presence: Presence) -> String {
        let name = self.type_names.camel(place);
        let is_doubtful = shape.lists > 0 && shape.has_dotted_list_member;
        let presence = if is_doubtful { Presence::Doubtful } else { presence };
        let mut idents = Names::default();
        let mut body = self.struct_body_among(&name, &shape.members, presence, &mut idents);
        // In a list, only this lets what the struct does not declare follow it through every edit.
        if shape.lists > 0 {
            body.push(attribute(vec!["rest".into()]));
            body.push(format!("pub {}: Undeclared,", idents.field("rest")));
            self.used.insert("Undeclared".into());
        }
        self.used.insert("Property".into());
        let text = format!(
            "#[derive(Property, {DERIVES})]\n#[datastore(shared)]\npub struct {name} {}\n",
            braced(&body)
        );
        self.structs.insert(name.clone(), text);
        name
    }
}

/// The attribute that gives a field this stored name, if any can.
fn naming_option(property: &str) -> Option<&'static str> {
    let is_companion = ["~shard~", "~scope~", "~expiry~"].iter().any(|it| property.starts_with(it));
    let is_legacy = || Record::new().set_legacy(property, Value::Null, Indexing::Unindexed).is_ok();
    match is_new_name(property) {
        true => Some("rename"),
        false => (!is_companion && is_legacy()).then_some("legacy_name"),
    }
}

/// If other code indexes any value, its queries may need ours too. With nothing to go by, it does
/// what other languages do by default.
fn is_indexed(shape: &Shape, element: &Element<'_>) -> bool {
    let tally = if shape.values.all() > 0 { shape.values } else { shape.null_values };
    let fits = !shape.is_too_long_to_index && !matches!(element, Element::Compressed(_));
    fits && (tally.indexed > 0 || tally.excluded == 0)
}

fn type_comments(shape: &Shape, element: &Element<'_>) -> Vec<String> {
    let mut comments = Vec::new();
    match element {
        Element::Value if shape.types.is_empty() => comments.push("No value was seen.".into()),
        Element::Value => comments.push(format!("Mixed: {}.", shape.type_shares())),
        Element::Key(None) => comments.push("Keys of several kinds.".into()),
        _ => {}
    }
    if shape.lists > 0 && shape.singles() > 0 {
        comments.push(format!("A list in {}.", show::share(shape.lists, shape.present)));
    }
    if shape.hides_dotted {
        comments.push("Dotted names beside it are not declared. Every save keeps them.".into());
    }
    comments
}
