//! What `derive(Entity)` implements.

use std::error::Error as StdError;

use super::codec::dotted;
use super::codec::read::EntityReader;
use super::codec::write::EntityWriter;
use super::companion::Companion;
use super::unique::UniqueField;
use super::variants::OnlyIn;
use super::{Form, Property, Value, ValueError};
use crate::wire::raw::{Data, Raw};

/// A model: a type that is stored as the entities of one kind.
///
/// Implement it with [`derive(Entity)`](macro@crate::Entity).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Datastore model",
    note = "add `#[derive(Entity)]` to it"
)]
pub trait Entity: Codec + Send + Sync + 'static {
    /// The kind. It is empty for [`Record`](super::Record), whose keys choose theirs.
    const KIND: &'static str;

    /// The handles that [`fields`](Self::fields) returns.
    type Fields;

    /// A handle for each field, to filter and sort by.
    fn fields() -> Self::Fields;

    #[doc(hidden)]
    const SCHEMA: Schema<Self>;
}

/// A model whose entities have no parent.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no key of its own without a parent",
    note = "use `parent_key.child(id)`, `key!({Self}, \"name\", parent = parent_key)` or \
            `create_child`; for a `Record`, use a `Kind`"
)]
pub trait Root: Entity {}

/// A model declared with `#[datastore(parent = P)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a child of `{P}`",
    note = "add `#[datastore(parent = {P})]` to `{Self}`"
)]
pub trait ChildOf<P>: Entity {}

/// A type that is stored as a set of properties, at the top or embedded.
#[doc(hidden)]
pub trait Codec: Sized {
    const FIELDS: &'static [FieldInfo];

    fn write_fields(&self, out: &mut EntityWriter<'_>) -> Result<(), ValueError>;

    fn read_fields(entity: EntityReader<'_>) -> Result<Self, ValueError>;
}

type Validate<T> = fn(&T) -> Result<(), Box<dyn StdError + Send + Sync>>;

/// What a model's attributes say.
#[doc(hidden)]
pub struct Schema<T> {
    pub shared: bool,
    pub secret: bool,
    pub is_root: bool,
    /// For each parent, its `is_path_of`.
    pub parents: &'static [fn(&[&str]) -> bool],
    pub companions: &'static [Companion<'static>],
    pub uniques: &'static [UniqueField],
    /// The field that says when the entity expires.
    pub expires: Option<&'static FieldInfo>,
    /// For an enum that has such a field: whether an entity is of a variant with it.
    pub variant_expires: Option<fn(EntityReader<'_>) -> bool>,
    pub validate: Option<Validate<T>>,
    pub after_read: Option<fn(&mut T)>,
    pub before_write: Option<fn(&mut T)>,
    /// A copy for `before_write`, if one that was encoded and read back would lack `skip` fields.
    pub clone: fn(&T) -> Option<T>,
    /// Copies the `created` and `updated` times that were written into the value.
    pub restamp: Option<fn(&mut T, EntityReader<'_>)>,
    /// Swaps the `skip` fields of two values of one variant.
    pub swap_skipped: Option<fn(&mut T, &mut T)>,
}

impl<T> Schema<T> {
    /// The schema of a model with no attributes.
    pub(crate) const PLAIN: Self = Self {
        shared: false,
        secret: false,
        is_root: true,
        parents: &[],
        companions: &[],
        uniques: &[],
        expires: None,
        variant_expires: None,
        validate: None,
        after_read: None,
        before_write: None,
        clone: |_| None,
        restamp: None,
        swap_skipped: None,
    };
}

/// What a field's attributes say.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct FieldInfo {
    pub name: &'static str,
    /// Earlier names, newest first.
    pub aliases: &'static [&'static str],
    pub form: Form,
    pub index: Index,
    pub stamp: Option<Stamp>,
    pub dotted: bool,
    pub default: Option<fn() -> Result<Value, ValueError>>,
    /// Set for a field that not every variant of its enum has.
    pub only_in: Option<OnlyIn>,
}

impl FieldInfo {
    /// A property that no attribute describes.
    pub(crate) const fn indexed(name: &'static str, form: Form) -> Self {
        Self {
            name,
            aliases: &[],
            form,
            index: Index::Yes,
            stamp: None,
            dotted: false,
            default: None,
            only_in: None,
        }
    }

    /// The field's default, if that is what `stored` reads as.
    pub(crate) fn default_in_place_of(
        &self,
        stored: Option<Raw<'_>>,
    ) -> Option<Result<Value, ValueError>> {
        let is_unset = stored.is_none_or(|it| it.data == Data::Null && !self.form.nullable);
        self.default.filter(|_| is_unset).map(|default| default())
    }

    /// The same field, for an enum in which only some variants have it.
    pub const fn only_in(self, only_in: OnlyIn) -> Self {
        Self { only_in: Some(only_in), ..self }
    }

    /// Whether the property with this name is the field, by any of its names, or a dotted part of it.
    pub(crate) fn declares(&self, property: &[u8]) -> bool {
        [&self.name].into_iter().chain(self.aliases).map(|name| name.as_bytes()).any(|name| {
            name == property
                || (self.form.is_embedded() && dotted::member(property, name).is_some())
        })
    }

    /// The property that names an enum's variant.
    pub const fn tag(name: &'static str) -> Self {
        Self::indexed(name, String::FORM)
    }

    /// The property that lists the classes of a `polymodel` enum's variant.
    pub const fn class_list(name: &'static str) -> Self {
        Self::indexed(name, Vec::<String>::FORM)
    }
}

#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Index {
    Yes,
    /// Unindexed, unless it is stored with an index already.
    Unspecified,
    No,
}

impl Index {
    /// The indexing of a value that asks for `self`, inside an entity that asks for `outer`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn inside(self, outer: Self) -> Self {
        match (outer, self) {
            (Self::No, _) | (_, Self::No) => Self::No,
            (Self::Yes, Self::Yes) => Self::Yes,
            _ => Self::Unspecified,
        }
    }
}

#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stamp {
    Created,
    Updated,
}
