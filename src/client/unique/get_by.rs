//! Finds an entity by a unique value.

use futures::future::BoxFuture;

use crate::catalog::entry::Entry;
use crate::catalog::view::ModelView;
use crate::client::Datastore;
use crate::client::catalogs::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::write::WriteContext;
use crate::model::description::Model;
use crate::model::entity::Index;
use crate::model::unique::{Unique, owner_of};
use crate::model::{Key, Stored, ValueError};
use crate::query::UniqueFields;
use crate::query::unique::FieldValues;
use crate::rpc::call::Call;
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::raw::Raw;

/// A value, and the index to look it up in.
pub(in crate::client) struct WantedValue {
    unique: Unique,
    kind: &'static str,
    marker: RawKey,
}

impl WantedValue {
    pub fn is_held_by(&self, key: &RawKey, partition: &Partition, entity: &[u8]) -> bool {
        self.unique.held_by(key, partition, entity).as_ref() == Some(&self.marker)
    }
}

impl Datastore {
    /// The entity that has this value in a `unique` field, if there is one. For a field with a scope,
    /// give a tuple of all the fields and one of their values.
    ///
    /// It takes two lookups and no query. It fails with [`IndexNotReady`](ErrorKind::IndexNotReady)
    /// if the attribute was added to a kind with data, until a [`reindex`](Self::reindex) has ended.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// #[derive(Entity)]
    /// struct User {
    ///     #[datastore(unique(ignore_case))]
    ///     email: String,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.create(User { email: "Ada@example.com".into() }).await?;
    /// assert!(db.get_by(User::fields().email(), "ada@example.com").await?.is_some());
    /// # Ok(()) }
    /// ```
    pub fn get_by<F: UniqueFields<V>, V>(
        &self,
        fields: F,
        values: V,
    ) -> BoxFuture<'_, Result<Option<Stored<F::Entity>>>> {
        let values = fields.with_values(values);
        let model = Model::of::<F::Entity>();
        Box::pin(async move {
            let call = self.call("get_by", model.kind);
            let stored = async {
                let Some(wanted) = self.wanted_value(model, values, &call).await? else {
                    return Ok(None);
                };
                match self.find_owner(&wanted, &call).await? {
                    Some((key, found)) => self.decode(&Key::from_raw(key), Some(found)),
                    None => Ok(None),
                }
            };
            call.end(stored.await)
        })
    }

    /// `None` if one of the values is `None`, which no entity owns.
    pub(in crate::client) async fn wanted_value(
        &self,
        model: &'static Model,
        mut values: FieldValues,
        call: &Call,
    ) -> Result<Option<WantedValue>> {
        self.check_open()?;
        self.check_no_escape()?;
        let own = entry_on(model, &values)?;
        let position = |name: &str| own.inputs().position(|input| input.name == name);
        values.sort_by_key(|(name, _)| position(name));

        let partition = self.partition();
        let invalid = |error: ValueError| error.into_keyless_error(ErrorKind::InvalidValue);
        let mut encoded = Vec::new();
        for (name, value) in values {
            let value = WriteContext::plain(partition).value(&value?, Index::No);
            encoded.push(value.map_err(|error| invalid(error.in_property(name.as_bytes())))?);
        }
        let unique = self.ready_unique(model, &own, call).await?;
        let values = encoded.iter().map(|value| Raw::parse(value).map(|value| value.data));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let marker = unique.marker_for(model.kind, partition, &values).map_err(invalid)?;
        Ok(marker.map(|marker| WantedValue { unique, kind: model.kind, marker }))
    }

    async fn ready_unique(
        &self,
        model: &'static Model,
        own: &Entry,
        call: &Call,
    ) -> Result<Unique> {
        let catalogs = self.catalogs()?;
        for purpose in [Purpose::Use, Purpose::Refresh] {
            let view =
                catalogs.view_unless_empty(model, self.namespace_name(), purpose, call.deadline);
            let ready = match view.await? {
                Some(view) => view.ready_unique(own, self.options.read_time),
                // Its first write will list the model's indexes as ready.
                None => ModelView::new(model, None).unique(own),
            };
            if let Some(unique) = ready {
                return Ok(unique);
            }
        }
        Err(own.unique_not_ready(model.kind))
    }

    /// The entity that the value's marker names, which may have another by now.
    pub(in crate::client) async fn named_owner(
        &self,
        wanted: &WantedValue,
        call: &Call,
    ) -> Result<Option<RawKey>> {
        let marker = self.look_up_one(call, &wanted.marker).await?;
        Ok(marker.and_then(|marker| owner_of(&marker.entity, wanted.kind, self.partition())))
    }

    /// The stored entity that holds the value, expired or not.
    async fn find_owner(
        &self,
        wanted: &WantedValue,
        call: &Call,
    ) -> Result<Option<(RawKey, EntityResult)>> {
        let partition = self.partition();
        let mut disproved = None;
        while let Some(marker) = self.look_up_one(call, &wanted.marker).await? {
            // The value can pass to another entity between the two reads, and then the marker changes.
            let version = Some(marker.revision().version);
            let owner = owner_of(&marker.entity, wanted.kind, partition);
            let Some(owner) = owner.filter(|_| version != disproved) else { break };
            match self.look_up_one(call, &owner).await? {
                Some(found) if wanted.is_held_by(&owner, partition, &found.entity) => {
                    return Ok(Some((owner, found)));
                }
                _ => disproved = version,
            }
        }
        Ok(None)
    }
}

/// The model's unique index on exactly these fields.
fn entry_on(model: &Model, values: &FieldValues) -> Result<Entry> {
    let names: Vec<_> = values.iter().map(|(name, _)| &**name).collect();
    let is_on_them = |entry: &Entry| {
        entry.inputs().count() == names.len() && entry.inputs().all(|it| names.contains(&&*it.name))
    };
    model.unique_entries().find(is_on_them).ok_or_else(|| {
        Error::misuse(format!(
            "{:?} has no unique index on {names:?}: mark a field `unique`, and give `get_by` that \
             field with all those of its scope",
            model.kind
        ))
    })
}
