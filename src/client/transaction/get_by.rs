//! Finds an entity by a unique value, among a transaction's writes and then in the database.

use futures::future::BoxFuture;

use super::Transaction;
use crate::client::unique::WantedValue;
use crate::error::{Error, Result};
use crate::model::description::Model;
use crate::model::{Key, Stored};
use crate::query::UniqueFields;
use crate::query::unique::FieldValues;
use crate::wire::key::RawKey;

impl Transaction {
    /// [`Datastore::get_by`](crate::Datastore::get_by), as this transaction's own writes have left
    /// the entities. It guards its result as [`get`](Self::get) does, also where that is `None`.
    ///
    /// It fails as that of a handle does, and with [`Misuse`](crate::ErrorKind::Misuse) after a
    /// transform of the kind.
    pub fn get_by<F: UniqueFields<V>, V>(
        &self,
        fields: F,
        values: V,
    ) -> BoxFuture<'_, Result<Option<Stored<F::Entity>>>> {
        let values = fields.with_values(values);
        let model = Model::of::<F::Entity>();
        Box::pin(async move {
            let Some((key, wanted)) = self.likely_owner(model, values).await? else {
                return Ok(None);
            };
            let found = self.get(&Key::from_raw(key)).await?;
            Ok(found.filter(|it| {
                wanted.is_held_by(&it.key.raw, self.db.partition(), &it.origin.entity)
            }))
        })
    }

    /// The only entity that can have the value.
    async fn likely_owner(
        &self,
        model: &'static Model,
        values: FieldValues,
    ) -> Result<Option<(RawKey, WantedValue)>> {
        let db = &self.db;
        let call = db.call("get_by", model.kind);
        let owner = async {
            let Some(wanted) = db.wanted_value(model, values, &call).await? else {
                return Ok(None);
            };
            let owner = match self.written_owner(model.kind, &wanted)? {
                Some(key) => Some(key),
                None => db.named_owner(&wanted, &call).await?,
            };
            Ok(owner.map(|key| (key, wanted)))
        };
        call.end(owner.await)
    }

    fn written_owner(&self, kind: &str, wanted: &WantedValue) -> Result<Option<RawKey>> {
        let buffer = self.buffer.lock();
        let mut owner = None;
        for entry in buffer.entries.iter().filter(|entry| entry.mutation.key.last().kind == kind) {
            let key = &entry.mutation.key;
            if !entry.transforms.is_empty() {
                let message =
                    "the result of a transform is not known until the commit: call `get_by` first";
                return Err(Error::misuse(message).with_key(key));
            }
            let entity = entry.mutation.properties.as_deref();
            if entity.is_some_and(|entity| wanted.is_held_by(key, self.db.partition(), entity)) {
                owner = Some(key.clone());
            }
        }
        Ok(owner)
    }
}
