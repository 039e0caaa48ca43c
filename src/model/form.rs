//! What the compiler needs to know about a field's type.

use super::names::Check;

/// How a type is stored, which decides what a field of that type may be used for.
///
/// A [`Property`](super::Property) of your own takes the form of the type that it is stored as,
/// as in `const FORM: Form = String::FORM`.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    pub(crate) base: Base,
    pub(crate) list: bool,
    pub(crate) nullable: bool,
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

    pub(crate) const fn in_map(self) -> Self {
        Self { base: Base::Embedded, list: false, nullable: false, ..self }
    }

    pub(crate) const fn is_embedded(self) -> bool {
        matches!(self.base, Base::Embedded)
    }

    pub(crate) const fn is_shared(self) -> bool {
        !self.holds_unshared
    }

    const fn unstorable(self, reason: &'static str) -> Self {
        Self { storable: Err(reason), ..self }
    }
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

    pub const fn projected(form: Form) -> Check {
        require(
            !form.list && !form.is_embedded(),
            "a projection holds single values: for a list or a struct, read the whole entity",
        )
    }
}
