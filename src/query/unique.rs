//! The fields and values that `get_by` is given.

use super::Field;
use super::markers::Operand;
use crate::error::Result;
use crate::model::{Entity, Property, Value};

/// The path of each field, with its value.
pub(crate) type FieldValues = Vec<(String, Result<Value>)>;

/// What [`get_by`](crate::Datastore::get_by) looks in for the values `V`: the handle of a `unique`
/// field, or a tuple of that and the handles of its scope, in any order.
#[diagnostic::on_unimplemented(
    message = "`get_by` cannot look for `{V}` in `{Self}`",
    note = "give it a field and a value of that field's type, or a tuple of fields and one of values"
)]
pub trait UniqueFields<V> {
    /// The model.
    type Entity: Entity;

    #[doc(hidden)]
    fn with_values(self, values: V) -> FieldValues;
}

impl<E: Entity, P: Property, I, V: Operand<P>> UniqueFields<V> for Field<E, P, I> {
    type Entity = E;

    fn with_values(self, value: V) -> FieldValues {
        vec![(self.path.name.into_owned(), Operand::value(value))]
    }
}

macro_rules! tuples {
    ($([$($field:ident $value:ident $at:tt),*])*) => {$(
        impl<F, V, $($field, $value),*> UniqueFields<(V, $($value),*)> for (F, $($field),*)
        where
            F: UniqueFields<V>,
            $($field: UniqueFields<$value, Entity = F::Entity>,)*
        {
            type Entity = F::Entity;

            fn with_values(self, values: (V, $($value),*)) -> FieldValues {
                let mut all = self.0.with_values(values.0);
                $(all.extend(self.$at.with_values(values.$at));)*
                all
            }
        }
    )*};
}

tuples!([F1 V1 1] [F1 V1 1, F2 V2 2] [F1 V1 1, F2 V2 2, F3 V3 3]);
