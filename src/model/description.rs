//! A model as a value, for the code that serves every model at once.

use super::Entity;
use super::companion::Companion;
use super::entity::FieldInfo;

/// What a model declares, without its type.
#[derive(Debug)]
pub(crate) struct Model {
    /// Empty for a `Record`.
    pub kind: &'static str,
    pub fields: &'static [FieldInfo],
    pub companions: &'static [Companion<'static>],
    pub shared: bool,
}

impl Model {
    #[inline]
    pub fn of<T: Entity>() -> &'static Self {
        const {
            &Self {
                kind: T::KIND,
                fields: T::FIELDS,
                companions: T::SCHEMA.companions,
                shared: T::SCHEMA.shared,
            }
        }
    }

    /// Whether the library alone writes its kind, so that the kind can have a catalog.
    pub fn owns_kind(&self) -> bool {
        !self.shared && !self.kind.is_empty()
    }
}
