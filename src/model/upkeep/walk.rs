//! Follows a property's path through embedded entities, lists and dotted names.

use std::collections::HashMap;

use prost::Message;
use typed_datastore_derive::Property;

use super::values;
use crate::model::ValueError;
use crate::pb;
use crate::pb::value::ValueType;
use crate::wire::protobuf::Malformed;

pub(super) type Properties = HashMap<String, pb::Value>;

/// One name in a property's path. Catalogs store it.
#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) struct Step {
    pub name: String,
    pub missing: Missing,
    /// A `Value` message, for [`Missing::Constant`].
    pub constant: Vec<u8>,
    /// If only some variants of an enum have the property: the tag, and their names.
    pub tag: Option<String>,
    pub variants: Vec<String>,
}

/// What a writer does that has no value for a property.
#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) enum Missing {
    /// Nothing, since it then has no index entries.
    Leave,
    Constant,
    /// It cannot write, since no value is known.
    Refuse,
}

/// What a walk does on its way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Look,
    /// It stores the constants of what is missing.
    Fill,
    /// That, and it lifts the exclusion of the entities around the value.
    Index,
}

/// The members of one struct.
pub(super) struct Place<'a> {
    pub properties: &'a mut Properties,
    pub stored: Option<&'a Properties>,
    /// What their names start with, where the struct is stored under dotted names.
    pub prefix: String,
}

impl<'a> Place<'a> {
    pub fn top(properties: &'a mut Properties, stored: Option<&'a Properties>) -> Self {
        Self { properties, stored, prefix: String::new() }
    }

    pub fn name_of(&self, member: &str) -> String {
        format!("{}{member}", self.prefix)
    }

    fn is_of_owner(&self, step: &Step) -> bool {
        let Some(tag) = &step.tag else { return true };
        let class =
            self.properties.get(&self.name_of(tag)).and_then(|it| values::elements(it).last());
        matches!(class.and_then(|it| it.value_type.as_ref()), Some(ValueType::StringValue(name)) if step.variants.contains(name))
    }

    /// Gives the struct the step's property, if it lacks that.
    fn fill(&mut self, step: &Step) -> Result<(), ValueError> {
        let name = self.name_of(&step.name);
        let has_it = |properties: &Properties| properties.keys().any(|it| is_within(it, &name));
        if has_it(self.properties) || !self.is_of_owner(step) {
            return Ok(());
        }
        match step.missing {
            Missing::Constant => {
                let constant = pb::Value::decode(&*step.constant).map_err(|_| Malformed)?;
                let value = match self.dotted_length() {
                    Some(length) => values::array(vec![constant; length]),
                    None => constant,
                };
                self.properties.insert(name, value);
                Ok(())
            }
            Missing::Refuse if self.stored.is_none_or(has_it) => Err(ValueError::custom(
                "it is missing, and the model that indexes it has no constant default for it",
            )),
            Missing::Refuse | Missing::Leave => Ok(()),
        }
    }

    /// How many structs there are, if they are stored as parallel arrays.
    fn dotted_length(&self) -> Option<usize> {
        let members = self
            .properties
            .iter()
            .filter(|(name, _)| !self.prefix.is_empty() && name.starts_with(&self.prefix));
        members
            .filter(|(_, value)| values::is_array(value))
            .map(|(_, it)| values::elements(it).len())
            .max()
    }
}

/// Whether `property` is `name`, or a dotted member of it.
pub(super) fn is_within(property: &str, name: &str) -> bool {
    property.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

type VisitStruct<'a> = &'a dyn Fn(Place<'_>) -> Result<(), ValueError>;
/// It is also given the stored value in that place.
type VisitValue<'a> = &'a dyn Fn(&mut pb::Value, Option<&pb::Value>) -> Result<(), ValueError>;

/// Visits every value at `path`. A list counts as one.
pub(super) fn values(
    place: Place<'_>,
    path: &[Step],
    reach: Reach,
    visit: VisitValue<'_>,
) -> Result<(), ValueError> {
    let Some((last, parents)) = path.split_last() else { return Ok(()) };
    structs(place, parents, reach, &|mut place| {
        let name = place.name_of(&last.name);
        let filled = if reach == Reach::Look { Ok(()) } else { place.fill(last) };
        let is_declared = reach == Reach::Look || place.is_of_owner(last);
        let visited = filled.and_then(|()| match place.properties.get_mut(&name) {
            Some(value) if is_declared => visit(value, place.stored.and_then(|it| it.get(&name))),
            _ => Ok(()),
        });
        visited.map_err(|error| error.in_property(name.as_bytes()))
    })
}

/// Visits every struct at `path`.
pub(super) fn structs(
    mut place: Place<'_>,
    path: &[Step],
    reach: Reach,
    visit: VisitStruct<'_>,
) -> Result<(), ValueError> {
    let Some((step, rest)) = path.split_first() else { return visit(place) };
    let name = place.name_of(&step.name);
    let in_property = |error: ValueError| error.in_property(name.as_bytes());
    if reach != Reach::Look {
        place.fill(step).map_err(in_property)?;
    }
    let prefix = format!("{name}.");
    if place.properties.keys().any(|it| it.starts_with(&prefix)) {
        structs(
            Place { properties: place.properties, stored: place.stored, prefix },
            rest,
            reach,
            visit,
        )?;
    }
    let stored =
        place.stored.and_then(|stored| stored.get(&name)).map_or(&[][..], values::elements);
    let elements = place.properties.get_mut(&name).map_or(&mut [][..], values::elements_mut);
    for (position, element) in elements.iter_mut().enumerate() {
        let stored = stored.get(position);
        match &mut element.value_type {
            Some(ValueType::EntityValue(entity)) => {
                if reach == Reach::Index && std::mem::take(&mut element.exclude_from_indexes) {
                    entity.properties.values_mut().for_each(values::exclude);
                }
                let inner = Place::top(&mut entity.properties, stored.and_then(values::members));
                structs(inner, rest, reach, visit).map_err(in_property)?;
            }
            // The model that indexes it may read this as an enum, which the index would not find.
            Some(ValueType::StringValue(_)) if reach == Reach::Index => {
                values::require_unchanged(element, stored, "it is indexed as an embedded entity")
                    .map_err(in_property)?;
            }
            _ => {}
        }
    }
    Ok(())
}
