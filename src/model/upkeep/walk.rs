//! Follows a property's path through embedded entities, lists and dotted names.

use std::collections::HashMap;

use super::{Missing, Nulls, Step, values};
use crate::model::ValueError;
use crate::pb;
use crate::pb::value::ValueType;
use crate::wire::protobuf::Malformed;
use prost::Message;

pub(super) type Properties = HashMap<String, pb::Value>;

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

    fn variant(&self, step: &Step) -> Option<&String> {
        let tag = self.properties.get(&self.name_of(step.tag.as_ref()?))?;
        match &values::elements(tag).last()?.value_type {
            Some(ValueType::StringValue(name)) => Some(name),
            _ => None,
        }
    }

    fn is_of_owner(&self, step: &Step) -> bool {
        step.tag.is_none() || self.variant(step).is_some_and(|name| step.variants.contains(name))
    }

    /// Makes the step's property what the index's readers expect, and says whether they read it at all.
    fn prepare(&mut self, step: &Step, reach: Reach) -> Result<bool, ValueError> {
        if reach == Reach::Look {
            return Ok(true);
        }
        let name = self.name_of(&step.name);
        if !self.is_of_owner(step) {
            // A model that lacks the property leaves it behind when it changes the variant.
            let is_stray = self.variant(step).is_some_and(|it| step.other_variants.contains(it));
            if let Some(value) = self.properties.get_mut(&name).filter(|_| is_stray) {
                values::exclude(value);
            }
            return Ok(false);
        }
        self.fill(step)?;
        let is_null = |it: &&pb::Value| matches!(it.value_type, Some(ValueType::NullValue(_)));
        if let Some(null) = self.properties.get(&name).filter(is_null)
            && step.nulls != Nulls::Allowed
        {
            let reason = "it is null, and is indexed by a model for which it cannot be; run \
                          `reindex` with this model first";
            values::require_unchanged(null, self.stored.and_then(|it| it.get(&name)), reason)?;
        }
        Ok(true)
    }

    /// Gives the struct the step's property, if it lacks that.
    fn fill(&mut self, step: &Step) -> Result<(), ValueError> {
        let name = self.name_of(&step.name);
        let has_it = |properties: &Properties| properties.keys().any(|it| is_within(it, &name));
        if has_it(self.properties) {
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
            Missing::Refuse | Missing::Computed if self.stored.is_none_or(has_it) => {
                Err(ValueError::custom(
                    "it is missing, and the model that indexes it has no default that every entity could \
                 have: write with a model that has the field",
                ))
            }
            Missing::Refuse | Missing::Computed | Missing::Leave | Missing::Each => Ok(()),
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
        let prepared = place.prepare(last, reach);
        let visited = prepared.and_then(|is_declared| match place.properties.get_mut(&name) {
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
    if step.missing == Missing::Each {
        let keys = place.properties.keys().filter_map(|name| name.strip_prefix(&place.prefix));
        for key in Vec::from_iter(keys.map(str::to_owned)) {
            let member = Step { name: key, missing: Missing::Leave, ..step.clone() };
            let map = Place { properties: place.properties, prefix: place.prefix.clone(), ..place };
            structs(map, &[&[member], rest].concat(), reach, visit)?;
        }
        return Ok(());
    }
    let name = place.name_of(&step.name);
    let in_property = |error: ValueError| error.in_property(name.as_bytes());
    if !place.prepare(step, reach).map_err(in_property)? {
        return Ok(());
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
