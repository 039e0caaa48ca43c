//! Keeps one value under all the names that a renamed property has.

use super::Step;
use super::values;
use super::walk::{self, Place, Properties, Reach, is_within};
use crate::model::ValueError;

/// The names of one property.
#[derive(Debug, Clone)]
pub(crate) struct Mirror {
    pub parents: Vec<Step>,
    /// Oldest first.
    pub names: Vec<String>,
    /// Those of them that no write may leave.
    pub retired: Vec<String>,
    /// The one that the writer's model has for it.
    pub written: Option<String>,
    /// One that the model uses for another field.
    pub reused: Option<String>,
}

/// What is stored under a name, by what follows that name: nothing, or a dot and a member.
fn under(properties: &Properties, name: &str) -> Properties {
    let own = properties.iter().filter(|(property, _)| is_within(property, name));
    own.map(|(property, value)| (property[name.len()..].to_owned(), value.clone())).collect()
}

impl Mirror {
    /// The top-level names that it reads or writes.
    pub(super) fn roots(&self) -> impl Iterator<Item = &str> {
        let names = self.names.iter().filter(|_| self.parents.is_empty());
        self.parents.first().map(|step| &step.name).into_iter().chain(names).map(|name| &**name)
    }

    /// Copies the value that this write means to all the names.
    pub(super) fn spread(&self, place: Place<'_>) -> Result<(), ValueError> {
        if let Some(name) = &self.reused {
            let reason =
                "this is another name of a renamed field: give the new field a name of its own";
            return Err(ValueError::custom(reason).in_property(name.as_bytes()));
        }
        if let Some(name) = self.written.as_ref().filter(|name| self.retired.contains(name)) {
            let reason =
                "this name was retired by `drop_index`, so only a model with the new one can write";
            return Err(ValueError::custom(reason).in_property(name.as_bytes()));
        }
        walk::structs(place, &self.parents, Reach::Look, &|mut place| {
            if let Some(source) = self.source(&place) {
                self.copy(&mut place, source);
            }
            Ok(())
        })
    }

    /// Copies from the newest name once more, and removes the retired ones.
    pub(super) fn finish(&self, place: Place<'_>) -> Result<(), ValueError> {
        walk::structs(place, &self.parents, Reach::Look, &|mut place| {
            if let Some(newest) = self.names.last() {
                self.copy(&mut place, newest);
            }
            for name in &self.retired {
                let name = place.name_of(name);
                place.properties.retain(|property, _| !is_within(property, &name));
            }
            Ok(())
        })
    }

    fn source(&self, place: &Place<'_>) -> Option<&String> {
        let now = |name: &str| under(place.properties, &place.name_of(name));
        let before = |name: &str| place.stored.map(|stored| under(stored, &place.name_of(name)));
        let is_edited = |name: &&String| {
            let was_stripped = self.retired.contains(name) && now(name).is_empty();
            !was_stripped
                && before(name).is_some_and(|before| {
                    !values::same_properties(&before, &now(name), values::is_same)
                })
        };
        let oldest = || {
            self.names
                .iter()
                .find(|name| !now(name).is_empty() && Some(*name) != self.written.as_ref())
        };
        match &self.written {
            // The model found nothing under its name, and its blank must not replace the value.
            Some(name)
                if before(name).is_some_and(|it| it.is_empty())
                    && now(name).values().all(values::is_blank) =>
            {
                oldest().or(Some(name))
            }
            Some(name) => Some(name),
            None => self.names.iter().find(is_edited).or_else(oldest),
        }
    }

    /// A name that has the value already keeps its own index flags.
    fn copy(&self, place: &mut Place<'_>, source: &str) {
        let value = under(place.properties, &place.name_of(source));
        for name in &self.names {
            let name = place.name_of(name);
            if !values::same_properties(&under(place.properties, &name), &value, values::is_same) {
                place.properties.retain(|property, _| !is_within(property, &name));
                let copies =
                    value.iter().map(|(rest, value)| (format!("{name}{rest}"), value.clone()));
                place.properties.extend(copies);
            }
        }
    }
}
