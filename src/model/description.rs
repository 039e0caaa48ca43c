//! A model as a value, for the code that serves every model at once.

use super::Entity;
use super::companion::Companion;
use super::entity::FieldInfo;
use super::save::draft::expiry_of;
use super::unique::UniqueField;
use crate::wire::time::Micros;

/// What a model declares, without its type.
#[derive(Debug)]
pub(crate) struct Model {
    /// Empty for a `Record`.
    pub kind: &'static str,
    pub fields: &'static [FieldInfo],
    pub companions: &'static [Companion<'static>],
    pub uniques: &'static [UniqueField],
    /// When a stored entity expires, if it does.
    pub expiry_of: fn(&[u8]) -> Option<Micros>,
    pub shared: bool,
    /// Whether it has a `before_write`, which may compute any of its fields.
    pub computes: bool,
}

impl Model {
    #[inline]
    pub fn of<T: Entity>() -> &'static Self {
        const {
            &Self {
                kind: T::KIND,
                fields: T::FIELDS,
                companions: T::SCHEMA.companions,
                uniques: T::SCHEMA.uniques,
                expiry_of: expiry_of::<T>,
                shared: T::SCHEMA.shared,
                computes: T::SCHEMA.before_write.is_some(),
            }
        }
    }

    /// Whether the library alone writes its kind, so that the kind can have a catalog.
    pub fn owns_kind(&self) -> bool {
        !self.shared && !self.kind.is_empty()
    }
}
