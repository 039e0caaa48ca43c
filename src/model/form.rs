//! What the compiler needs to know about a field's type.

use super::Property;
use super::entity::{FieldInfo, Index};
use super::names::Check;
use super::variants::Variants;

/// How a type is stored, which decides what a field of that type may be used for.
///
/// A [`Property`](super::Property) of your own takes the form of the type that it is stored as,
/// as in `const FORM: Form = String::FORM`.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    pub(crate) base: Base,
    pub(crate) list: bool,
    pub(crate) nullable: bool,
    /// Set for an enum that is stored by name.
    pub(crate) variants: Option<&'static Variants>,
    /// Set for a struct or an enum with data. It is a function, since a type can hold itself.
    pub(crate) fields: Option<fn() -> &'static [FieldInfo]>,
    /// Set for a map: one field that stands for each of its values.
    pub(crate) values: Option<fn() -> &'static [FieldInfo]>,
    /// Set for a key: whether its model's keys are secret. A model can hold its own keys.
    secret_key: Option<fn() -> bool>,
    /// For an enum with data: the property that names its variant.
    pub(crate) tag: Option<&'static str>,
    /// Whether the stored bytes sort unlike the values.
    pub(crate) is_opaque: bool,
    /// For an integer that counts small units: how many of its digits lie after the point.
    pub(crate) scale: Option<u32>,
    /// Whether indexing it indexes timestamps that no attribute of their own asked for.
    holds_time: bool,
    /// Whether it holds a struct that is not marked `shared`.
    holds_unshared: bool,
    /// Whether it holds a struct, whose undeclared properties must be followed through an edit.
    holds_struct: bool,
    /// Why the type cannot be stored, if it cannot.
    storable: Check,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Base {
    Integer,
    Float,
    Text,
    Bytes,
    Time,
    Embedded,
    Other,
}

impl Form {
    pub(crate) const fn of(base: Base) -> Self {
        Self {
            base,
            list: false,
            nullable: false,
            variants: None,
            fields: None,
            values: None,
            secret_key: None,
            tag: None,
            is_opaque: false,
            scale: None,
            holds_time: matches!(base, Base::Time),
            holds_unshared: false,
            holds_struct: false,
            storable: Ok(()),
        }
    }

    #[doc(hidden)]
    pub const STRUCT: Self = Self { holds_unshared: true, ..Self::SHARED_STRUCT };

    #[doc(hidden)]
    pub const SHARED_STRUCT: Self = Self { holds_struct: true, ..Self::of(Base::Embedded) };

    /// Bytes that encode some other value.
    pub(crate) const OPAQUE: Self = Self { is_opaque: true, ..Self::of(Base::Other) };

    #[doc(hidden)]
    pub const fn with_fields(self, fields: fn() -> &'static [FieldInfo]) -> Self {
        Self { fields: Some(fields), ..self }
    }

    #[doc(hidden)]
    pub const fn with_tag(self, tag: &'static str) -> Self {
        Self { tag: Some(tag), ..self }
    }

    #[doc(hidden)]
    pub const fn of_names(variants: &'static Variants) -> Self {
        Self { variants: Some(variants), ..Self::of(Base::Text) }
    }

    pub(crate) const fn scaled(scale: u32) -> Self {
        let reason = "a scale is at most 18, as the value is stored as an `i64`";
        let form = Self { scale: Some(scale), ..Self::of(Base::Integer) };
        if scale > 18 { form.unstorable(reason) } else { form }
    }

    pub(crate) const fn optional(self) -> Self {
        let reason = "`Option<Option<_>>` cannot be stored, as both would be null: use an enum";
        let form = Self { nullable: true, ..self };
        if self.nullable { form.unstorable(reason) } else { form }
    }

    pub(crate) const fn in_list(self) -> Self {
        let reason = "the service cannot store a list in a list: put the inner one in a struct";
        let form = Self { list: true, nullable: false, ..self };
        if self.list { form.unstorable(reason) } else { form }
    }

    pub(crate) const fn in_set(self) -> Self {
        let reason =
            "a set of structs would lose their undeclared properties on a save: use a `Vec`";
        let form = self.in_list();
        if self.holds_struct { form.unstorable(reason) } else { form }
    }

    pub(crate) const fn map_of<T: Property>() -> Self {
        Self {
            base: Base::Embedded,
            list: false,
            nullable: false,
            variants: None,
            fields: None,
            values: Some(each_value::<T>),
            tag: None,
            ..T::FORM
        }
    }

    /// The fields of a struct, or the one that stands for the values of a map.
    pub(crate) fn members(self) -> &'static [FieldInfo] {
        self.fields.or(self.values).map_or(&[], |members| members())
    }

    pub(crate) const fn is_embedded(self) -> bool {
        matches!(self.base, Base::Embedded)
    }

    pub(crate) const fn of_key(is_secret: fn() -> bool) -> Self {
        Self { secret_key: Some(is_secret), ..Self::of(Base::Other) }
    }

    pub(crate) fn is_secret_key(self) -> bool {
        self.secret_key.is_some_and(|is_secret| is_secret())
    }

    pub(crate) const fn is_map(self) -> bool {
        self.is_embedded() && self.fields.is_none()
    }

    pub(crate) const fn is_shared(self) -> bool {
        !self.holds_unshared
    }

    const fn unstorable(self, reason: &'static str) -> Self {
        Self { storable: Err(reason), ..self }
    }
}

fn each_value<T: Property>() -> &'static [FieldInfo] {
    const { &[FieldInfo { index: Index::Unspecified, ..FieldInfo::indexed("*", T::FORM) }] }
}

/// The rules that the derives apply to a field's form, at compile time.
#[allow(missing_docs)]
pub mod rules {
    use super::{Base, Check, Form};

    const fn require(holds: bool, otherwise: &'static str) -> Check {
        if holds { Ok(()) } else { Err(otherwise) }
    }

    const fn is_ordered_scalar(form: Form) -> bool {
        !form.list && matches!(form.base, Base::Integer | Base::Text | Base::Time)
    }

    pub const fn storable(form: Form) -> Check {
        form.storable
    }

    pub const fn plain_index(form: Form) -> Check {
        require(
            !form.holds_time,
            "an index on a timestamp sends every write to one range: write `index(sharded = 16)`, \
             `index(scope = other_field)` for one range per value of that field, or \
             `index(unsharded)` if the kind takes under about 500 writes a second",
        )
    }

    pub const fn sharded(form: Form) -> Check {
        require(
            is_ordered_scalar(form),
            "only a timestamp, integer, UUID or string, or an `Option` of one, can have a sharded \
             or scoped index: write plain `index`",
        )
    }

    pub const fn scope(form: Form) -> Check {
        require(
            !form.list && !matches!(form.base, Base::Embedded | Base::Float),
            "a scope must be a single value such as a key, string or integer, and not a float",
        )
    }

    pub const fn unique(form: Form) -> Check {
        require(
            !form.list && !form.is_opaque && !matches!(form.base, Base::Embedded | Base::Float),
            "a unique value is made of single values such as strings, integers or keys, and not of \
             floats, lists, structs, `Json` or `Compressed`",
        )
    }

    pub const fn ignore_case(form: Form) -> Check {
        require(matches!(form.base, Base::Text), "`ignore_case` needs a string")
    }

    pub const fn time(form: Form) -> Check {
        require(
            !form.list && matches!(form.base, Base::Time),
            "this attribute needs a timestamp, such as `SystemTime` or `Option<SystemTime>`",
        )
    }

    pub const fn dotted(form: Form) -> Check {
        require(form.is_embedded(), "`dotted` needs an embedded struct, or a `Vec` of them")
    }

    pub const fn shared(form: Form) -> Check {
        require(
            !form.holds_unshared,
            "a struct inside a `shared` model must be `#[datastore(shared)]` too",
        )
    }

    pub const fn comparable(form: Form) -> Check {
        if form.list {
            return Err(
                "a list cannot be compared or sorted as a whole: use `contains`, `any` or `element`",
            );
        }
        require(
            !form.is_embedded(),
            "a struct, a map or an enum with data cannot be compared or sorted as a whole: use a \
             field inside it, `is_null()`, or a variant's filter such as `is_open()`; in a list, \
             put that inside `any`",
        )
    }

    pub const fn ranged(form: Form) -> Check {
        if form.is_opaque {
            return Err(
                "`Json` and `Compressed` are stored as bytes that do not sort as the values do: put what you sort by in a field of its own",
            );
        }
        comparable(form)
    }

    pub const fn sortable(form: Form) -> Check {
        if form.variants.is_some() && !form.list {
            return Err(
                "this enum is stored by name, so the index has it in alphabetical order: add \
                        `#[datastore(integer)]` to it to sort as declared, or sort `by_name()`",
            );
        }
        ranged(form)
    }

    pub const fn named(form: Form) -> Check {
        require(
            form.variants.is_some() && !form.list,
            "`by_name` needs an enum that is stored by name",
        )
    }

    pub const fn list(form: Form) -> Check {
        require(
            form.list,
            "a `Vec<u8>` is stored as one byte string, which has no elements: use `eq`",
        )
    }

    pub const fn projected(form: Form) -> Check {
        require(
            !form.list && !form.is_embedded(),
            "a projection holds single values: for a list or a struct, read the whole entity",
        )
    }
}
