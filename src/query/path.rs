//! Where in an entity a field is, and what the model and the index find there.

use std::borrow::Cow;

use super::KEY;
use crate::error::{Error, Result};
use crate::model::codec::dotted::{self, DottedLayout};
use crate::model::codec::read::ReadContext;
use crate::model::codec::write::WriteContext;
use crate::model::companion::Companion;
use crate::model::entity::{FieldInfo, Index};
use crate::model::form::Base;
use crate::model::{Value, ValueError};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Data, Flags, Raw};

/// A field of a model, a field inside one, or the key.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct FieldPath {
    /// As the service knows it, such as `address.city`.
    pub(crate) name: Cow<'static, str>,
    /// The fields that lead to it, and then itself. There are none for the entity itself, its key,
    /// or a property that has no model.
    pub(crate) steps: Vec<&'static FieldInfo>,
    /// Whether it stands for the elements of its last step, and not for that whole list.
    pub(crate) is_element: bool,
    /// How many of the steps lead to the one element that an enclosing `any` is looking at.
    pub(crate) bound_steps: usize,
    pub(crate) writers: Writers,
    /// Whether an earlier model may have stored null where this one has a default.
    pub(crate) was_optional: bool,
}

/// Who writes a field, and so what it may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    /// This library, so it holds what its type says.
    Library,
    /// Other languages too. They leave properties out, store null for what is unset, and store
    /// whole floats as integers.
    Any,
    /// The same, but the user vouches that a float field holds no integers.
    AnyWithDoubles,
}

impl FieldPath {
    pub(crate) const fn root(writers: Writers) -> Self {
        let name = Cow::Borrowed("");
        Self {
            name,
            steps: Vec::new(),
            is_element: false,
            bound_steps: 0,
            writers,
            was_optional: false,
        }
    }

    pub(crate) const fn key() -> Self {
        let name = Cow::Borrowed(KEY);
        Self {
            name,
            steps: Vec::new(),
            is_element: false,
            bound_steps: 0,
            writers: Writers::Library,
            was_optional: false,
        }
    }

    /// A top-level field of a model of the library's own.
    pub(crate) fn of(info: &'static FieldInfo) -> Self {
        Self::root(Writers::Library).child(info)
    }

    pub(crate) fn unmodelled(name: String) -> Self {
        // The service's properties and the library's companions hold one value.
        let writers = if Companion::named(name.as_bytes()).is_some() || name.starts_with("__") {
            Writers::Library
        } else {
            Writers::Any
        };
        Self { name: name.into(), ..Self::root(writers) }
    }

    pub(crate) fn child(&self, info: &'static FieldInfo) -> Self {
        let name = match &*self.name {
            "" => Cow::Borrowed(info.name),
            parent => Cow::Owned(format!("{parent}.{}", info.name)),
        };
        let steps = self.steps.iter().copied().chain([info]).collect();
        Self {
            name,
            steps,
            is_element: false,
            bound_steps: self.bound_steps,
            writers: self.writers,
            was_optional: false,
        }
    }

    /// The path of its first `count` steps.
    pub(crate) fn ancestor(&self, count: usize) -> Self {
        let root = Self { bound_steps: self.bound_steps.min(count), ..Self::root(self.writers) };
        self.steps.iter().take(count).fold(root, |path, step| path.child(step))
    }

    pub(crate) fn elements(&self) -> Self {
        Self { is_element: true, ..self.clone() }
    }

    pub(crate) fn info(&self) -> Option<&'static FieldInfo> {
        self.steps.last().copied()
    }

    pub(crate) fn base(&self) -> Option<Base> {
        self.info().map(|info| info.form.base)
    }

    pub(crate) fn is_key(&self) -> bool {
        self.name == KEY
    }

    /// Whether nothing says what it holds.
    pub(crate) fn is_unmodelled(&self) -> bool {
        self.steps.is_empty() && self.writers != Writers::Library
    }

    /// Whether the step at `position` is a list whose elements the path goes into.
    pub(crate) fn enters_list(&self, position: usize) -> bool {
        self.steps[position].form.list && (self.is_element || position + 1 < self.steps.len())
    }

    /// Whether the index can have several values of it for one entity.
    pub(crate) fn is_repeated(&self) -> bool {
        self.is_unmodelled() || self.steps.iter().any(|step| step.form.list)
    }

    /// The positions of the lists that it goes into without saying which element it means.
    pub(crate) fn unbound_lists(&self) -> impl Iterator<Item = usize> {
        (self.bound_steps..self.steps.len()).filter(|&at| self.enters_list(at))
    }

    /// Whether it exists only in some variants, in an `Option` or in the elements of a list.
    pub(crate) fn is_conditional(&self) -> bool {
        self.steps.iter().enumerate().any(|(at, step)| {
            let is_parent = at + 1 < self.steps.len();
            step.only_in.is_some() || self.enters_list(at) || (is_parent && step.form.nullable)
        })
    }

    /// Whether the index can lack it for an entity that the model reads well.
    pub(crate) fn may_be_absent(&self) -> bool {
        let is_optional = |info: &FieldInfo| info.form.nullable || info.default.is_some();
        self.is_repeated()
            || self.is_conditional()
            || (self.writers != Writers::Library && self.info().is_some_and(is_optional))
    }

    /// Whether it starts at the element that an `any` on `list` is looking at.
    pub(crate) fn is_bound_by(&self, list: &Self) -> bool {
        self.bound_steps == list.steps.len() && self.shares_steps(list, self.bound_steps)
    }

    pub(crate) fn negation_in_list(&self) -> Error {
        self.refusal(
            "is in a list, so a negation could be about one element or about all: use `any` for \
             the first, and `none` with the opposite filter for the second",
        )
    }

    /// Whether the index can hold a null for it.
    pub(crate) fn may_be_null(&self) -> bool {
        let allows_null = |it: &FieldInfo| it.form.nullable || it.form.list || it.default.is_some();
        self.writers != Writers::Library || self.info().is_some_and(allows_null)
    }

    /// Whether the index can hold a null that reads as the field's default.
    pub(crate) fn may_be_null_for_default(&self) -> bool {
        self.writers != Writers::Library || self.was_optional
    }

    pub(crate) fn mixes_numbers(&self) -> bool {
        self.writers == Writers::Any && self.base() == Some(Base::Float)
    }

    /// What a stored null reads as, if that is not null.
    pub(crate) fn default_for_null(&self) -> Result<Option<Value>> {
        let info = self.info().filter(|info| !info.form.nullable && !info.form.list);
        let default = info.and_then(|info| info.default).map(|default| default()).transpose();
        default.map_err(|error| {
            self.refusal(format_args!("has a default that cannot be stored: {error}"))
        })
    }

    /// Whether its first `count` steps are those of `other`.
    pub(crate) fn shares_steps(&self, other: &Self, count: usize) -> bool {
        match (self.steps.get(..count), other.steps.get(..count)) {
            (Some(own), Some(others)) => own.iter().zip(others).all(|(a, b)| a.name == b.name),
            _ => false,
        }
    }

    /// The error for a query that cannot use this field as it does. `reason` follows its name.
    pub(crate) fn refusal(&self, reason: impl std::fmt::Display) -> Error {
        Error::invalid_query(format!("{:?} {reason}", self.name)).with_property(&*self.name)
    }

    /// Whether any value that the model reads here passes `test`. `start` is the entity, or the
    /// element that the path's bound steps lead to.
    pub(crate) fn any_value(
        &self,
        start: Raw<'_>,
        test: &mut dyn FnMut(Raw<'_>) -> Result<bool, ValueError>,
    ) -> Result<bool, ValueError> {
        match start.data {
            // Such as a `Record`'s property that is indexed through its companion.
            Data::Entity(entity)
                if self.steps.is_empty()
                    && !self.name.is_empty()
                    && !self.is_key()
                    && !self.is_unmodelled() =>
            {
                any(Vec::from_iter(raw::find(entity, self.name.as_bytes())?), test)
            }
            Data::Entity(entity) if self.steps.is_empty() && !self.name.is_empty() => {
                any(self.indexed_values(entity)?, test)
            }
            _ => self.any_value_from(self.bound_steps, start, test),
        }
    }

    /// Whether the list that it goes into exists, as an empty one too. It does not in another variant,
    /// or inside a `None`.
    pub(crate) fn has_list(&self, start: Raw<'_>) -> Result<bool, ValueError> {
        let Some(at) = self.unbound_lists().next() else { return Ok(true) };
        self.ancestor(at).any_value_from(self.bound_steps, start, &mut |parent| {
            Ok(matches!(parent.data, Data::Entity(entity) if is_of_owner(entity, self.steps[at])))
        })
    }

    fn any_value_from(
        &self,
        position: usize,
        parent: Raw<'_>,
        test: &mut dyn FnMut(Raw<'_>) -> Result<bool, ValueError>,
    ) -> Result<bool, ValueError> {
        let Some(step) = self.steps.get(position) else { return test(parent) };
        let Data::Entity(entity) = parent.data else { return Ok(false) };
        read_field(entity, step, &mut |value| {
            if !self.enters_list(position) {
                return self.any_value_from(position + 1, value, test);
            }
            any(value.as_list()?, &mut |element| self.any_value_from(position + 1, element, test))
        })
    }

    /// What the index holds of `entity` under this name.
    pub(crate) fn indexed_values<'a>(&self, entity: &'a [u8]) -> Result<Vec<Raw<'a>>, Malformed> {
        if self.is_key() {
            return Ok(vec![bare(Data::Key(raw::key_of(entity)?.ok_or(Malformed)?))]);
        }
        let mut values = Vec::new();
        collect_indexed(entity, &self.name, &mut values)?;
        Ok(values)
    }
}

/// A value that is not part of any message.
pub(crate) fn bare(data: Data<'_>) -> Raw<'_> {
    Raw { data, flags: Flags::default(), notes: 0, bytes: &[] }
}

fn any(
    values: Vec<Raw<'_>>,
    test: &mut dyn FnMut(Raw<'_>) -> Result<bool, ValueError>,
) -> Result<bool, ValueError> {
    for value in values {
        if test(value)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the entity is of a variant that has the field.
fn is_of_owner(entity: &[u8], info: &FieldInfo) -> bool {
    info.only_in.is_none_or(|only_in| {
        let variant = ReadContext::detached().entity(entity).tag(only_in.tag, only_in.variants);
        variant.is_ok_and(|variant| only_in.owners.contains(&variant))
    })
}

/// Gives `visit` the value that the model reads for one field. It is `false` if there is none.
fn read_field(
    entity: &[u8],
    info: &FieldInfo,
    visit: &mut dyn FnMut(Raw<'_>) -> Result<bool, ValueError>,
) -> Result<bool, ValueError> {
    let nowhere = Partition::default();
    let reading = ReadContext::detached();
    let reader = reading.entity(entity);
    if !is_of_owner(entity, info) {
        return Ok(false);
    }
    let plain = reader.locate_one(info)?.map(|(_, bytes)| Raw::parse(bytes)).transpose()?;
    if info.form.is_embedded() {
        let names = info.aliases.iter().rev().chain([&info.name]).map(|name| name.as_bytes());
        let layout = if info.form.list { DottedLayout::List } else { DottedLayout::Single };
        if let Some(gathered) = dotted::gather(entity, names, plain, layout)? {
            return visit(gathered.value()?);
        }
    }
    match (info.default_in_place_of(plain), plain) {
        (Some(default), _) => {
            let default = WriteContext::for_merge(&nowhere).value(&default?, Index::Yes)?;
            visit(Raw::parse(&default)?)
        }
        (None, Some(value)) => visit(value),
        (None, None) if info.form.nullable => visit(bare(Data::Null)),
        (None, None) => Ok(false),
    }
}

/// A dot in `name` is part of a property's name, or leads into an embedded entity.
fn collect_indexed<'a>(
    entity: &'a [u8],
    name: &str,
    values: &mut Vec<Raw<'a>>,
) -> Result<(), Malformed> {
    let indexed = |name: &str| {
        let mut found = match raw::find(entity, name.as_bytes())?.filter(|it| !it.flags.excluded) {
            Some(array @ Raw { data: Data::Array(_), .. }) => array.as_list()?,
            found => Vec::from_iter(found),
        };
        found.retain(|value| !value.flags.excluded);
        Ok(found)
    };
    values.extend(indexed(name)?.into_iter().filter(|it| !matches!(it.data, Data::Entity(_))));
    for (dot, _) in name.match_indices('.') {
        for outer in indexed(&name[..dot])? {
            if let Data::Entity(inner) = outer.data {
                collect_indexed(inner, &name[dot + 1..], values)?;
            }
        }
    }
    Ok(())
}
