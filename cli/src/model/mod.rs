//! `model`: Rust source for the kinds that were surveyed.
//!
//! Stored text enters the source in two ways only: as an identifier from [`Names`], and through
//! `{:?}`, which escapes it.

mod element;
mod field;
mod names;

use std::collections::{BTreeMap, BTreeSet};

use typed_datastore::Kind;

use self::field::{Declared, Presence};
use self::names::Names;
use crate::survey::{CLASS, Class, Survey};

const DERIVES: &str = "Debug, Clone, PartialEq";
const IMPORTS: [&str; 9] = [
    "Compressed",
    "Entity",
    "GeoPoint",
    "Json",
    "Key",
    "Property",
    "Record",
    "Undeclared",
    "Value",
];

#[derive(Default)]
struct Source {
    type_names: Names,
    /// The type of each kind that is modelled or referred to.
    kinds: BTreeMap<String, String>,
    /// Every word of every field's type.
    used: BTreeSet<String>,
    /// The structs inside the model that is being written.
    structs: BTreeMap<String, String>,
}

/// `surveys` are in order of their kinds, so that the same data gives the same text.
pub fn source(surveys: &[Survey]) -> String {
    let mut source = Source::default();
    for survey in surveys {
        source.type_of(survey.kind.as_str());
    }
    let mut items = Vec::new();
    for survey in surveys {
        items.push(source.model(survey));
        items.extend(std::mem::take(&mut source.structs).into_values());
    }
    for (kind, name) in &source.kinds {
        if !surveys.iter().any(|survey| survey.kind.as_str() == kind) {
            let options = attribute([vec!["shared".into()], kind_option(kind, name)].concat());
            items.push(format!(
                "/// Only its keys are used here.\n#[derive(Entity, {DERIVES})]\n{options}\n\
                 pub struct {name} {{}}\n"
            ));
        }
    }
    [vec![source.preamble()], items].concat().join("\n")
}

impl Source {
    fn preamble(&self) -> String {
        let mut text = "// Written by `typed-datastore model`. It is yours to edit.\n\
            // `db.audit::<T>()` checks a model against every stored entity.\n"
            .to_owned();
        if self.used.contains("Json") {
            text += "// `Json` needs the crate `serde_json`, and the feature `serde` of `typed-datastore`.\n";
        }
        if self.used.contains("SystemTime") {
            text += "\nuse std::time::SystemTime;\n";
        }
        let imports = IMPORTS.into_iter().filter(|it| *it == "Entity" || self.used.contains(*it));
        match Vec::from_iter(imports)[..] {
            [only] => text + &format!("\nuse typed_datastore::{only};\n"),
            ref all => text + &format!("\nuse typed_datastore::{{{}}};\n", all.join(", ")),
        }
    }

    /// `None` for one of the service's own kinds, which no model can have.
    fn type_of(&mut self, kind: &str) -> Option<String> {
        Kind::legacy(kind).ok()?;
        let name = self.kinds.entry(kind.to_owned()).or_insert_with(|| self.type_names.camel(kind));
        Some(name.clone())
    }

    fn model(&mut self, survey: &Survey) -> String {
        let kind = survey.kind.as_str();
        let name = self.type_of(kind).unwrap_or_default();
        let mut text = format!("/// Modelled on {}.\n", survey.extent());
        let mut options = [vec!["shared".into()], kind_option(kind, &name)].concat();
        let parents = survey.parents.keys().flatten().filter_map(|parent| self.type_of(parent));
        let parents = Vec::from_iter(parents.map(|it| if it == name { "Self".into() } else { it }));
        options.extend(parents.iter().map(|parent| format!("parent = {parent}")));
        let is_root = parents.is_empty() || parents.iter().any(|parent| parent == "Self");
        if survey.parents.contains_key(&None) && !is_root {
            text += "/// Some have no parent. To address one of those, `cast` a `Key<Record>`.\n";
        }
        if survey.members.is_partial {
            text += "/// They have more properties than these, which every save keeps.\n";
        }
        let (keyword, body) = if survey.classes.is_empty() {
            ("struct", self.struct_body(&name, &survey.members, Presence::AsSeen))
        } else {
            options.push("polymodel".into());
            // The top class has the name of its kind.
            text += "#[allow(clippy::enum_variant_names)]\n";
            ("enum", self.variants(&name, survey))
        };
        let options = attribute(options);
        text + &format!(
            "#[derive(Entity, {DERIVES})]\n{options}\npub {keyword} {name} {}\n",
            braced(&body)
        )
    }

    /// A property means the same in all variants, so each is declared once for all that have it.
    fn variants(&mut self, owner: &str, survey: &Survey) -> Vec<String> {
        let kind = survey.kind.as_str();
        let holders = |name: &str| {
            survey.classes.values().filter(|it| it.names.contains(name)).map(|it| it.entities).sum()
        };
        let shapes = survey.members.shapes.iter().filter(|(name, _)| *name != CLASS);
        let shapes = shapes.map(|(name, shape)| (name.as_str(), shape, holders(name)));
        let fields = self.fields(owner, shapes.collect(), Presence::AsSeen, &mut Names::default());
        // A class that the sample lacks reads as the nearest one above it, so the top one is needed.
        let mut classes = survey.classes.clone();
        let is_common = |name: &&String| survey.classes.values().all(|it| it.names.contains(*name));
        let names = survey.members.shapes.keys().filter(is_common).cloned().collect();
        classes.entry(Some(kind.to_owned())).or_insert(Class { names, ..Class::default() });

        let mut idents = Names::default();
        let mut lines = Vec::new();
        let (named, unnamed): (Vec<_>, Vec<_>) = classes.iter().partition(|it| it.0.is_some());
        for (stored, class) in named.into_iter().chain(unnamed) {
            let ident = idents.camel(stored.as_deref().unwrap_or("Unclassified"));
            let mut options = match stored {
                None => vec!["fallback".to_owned()],
                Some(stored) if *stored != ident => vec![format!("rename = {stored:?}")],
                Some(_) => Vec::new(),
            };
            options.extend(class.extends.iter().map(|above| format!("extends = {above:?}")));
            if !options.is_empty() {
                lines.push(attribute(options));
            }
            let own = fields.iter().filter(|field| class.names.contains(field.property));
            let body = Vec::from_iter(own.flat_map(|field: &Declared<'_>| field.lines("")));
            lines.extend(format!("{ident} {},", braced(&body)).lines().map(String::from));
        }
        lines
    }
}

fn kind_option(kind: &str, type_name: &str) -> Vec<String> {
    match Kind::new(kind) {
        Ok(_) if kind == type_name => Vec::new(),
        Ok(_) => vec![format!("kind = {kind:?}")],
        Err(_) => vec![format!("legacy_kind = {kind:?}")],
    }
}

fn attribute(options: Vec<String>) -> String {
    format!("#[datastore({})]", options.join(", "))
}

fn braced(lines: &[String]) -> String {
    let body: String = lines.iter().map(|line| format!("    {line}\n")).collect();
    if body.is_empty() { "{}".to_owned() } else { format!("{{\n{body}}}") }
}
