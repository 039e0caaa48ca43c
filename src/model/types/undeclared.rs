//! The properties that a struct has no field for.

use std::fmt;

use crate::wire::raw;

/// The type of a `#[datastore(rest)]` field: the stored properties that its struct does not declare.
///
/// They are read with the struct and written with it, exactly as they were stored. So they follow
/// it through any edit, move or copy, and a struct that you make has none. Without such a field, a
/// save cannot tell an edited element of a list from a new one, and refuses where that matters.
///
/// ```
/// use typed_datastore::{Property, Undeclared};
///
/// #[derive(Property)]
/// struct Phone {
///     number: String,
///     #[datastore(rest)]
///     rest: Undeclared,
/// }
///
/// let new = Phone { number: "555 0100".into(), rest: Undeclared::default() };
/// assert!(new.rest.is_empty());
/// ```
///
/// It does not implement serde's traits, so that other code's data is not sent on unasked. In a
/// struct that derives them, mark the field `#[serde(skip)]`.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Undeclared {
    /// An `Entity` message, with its properties sorted at every depth.
    pub(crate) entity: Vec<u8>,
}

impl Undeclared {
    /// Whether the struct was stored with nothing that it does not declare.
    pub fn is_empty(&self) -> bool {
        self.entity.is_empty()
    }

    /// The names of the properties, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        raw::properties(&self.entity).flatten().filter_map(|(name, _)| str::from_utf8(name).ok())
    }
}

/// Shows only names, since the values are other code's.
impl fmt::Debug for Undeclared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Undeclared")?;
        f.debug_list().entries(self.names()).finish()
    }
}
