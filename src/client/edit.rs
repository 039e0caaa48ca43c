//! Writes that read first, and try again if someone else wrote in between.

use super::Datastore;
use crate::batch::writes::Returning;
use crate::error::{Error, Result};
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Stored, Version, Writable};
use crate::rpc::call::Call;
use crate::rpc::mutation::{Condition, Mutation};

impl Datastore {
    /// Reads the entity, edits it and saves it: the usual way to change one.
    ///
    /// If someone else writes in between, `edit` runs again on the new value, so it should have no
    /// other effects. If it changes nothing, nothing is written. A missing entity is
    /// [`NotFound`](crate::ErrorKind::NotFound), and is never brought back.
    pub async fn update<T: Entity>(
        &self,
        key: &Key<T>,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        self.edit(self.call("update", T::KIND), key, || None, infallible(edit)).await?
    }

    /// Like [`update`](Self::update), for an edit that can refuse. Then nothing is written.
    pub async fn try_update<T: Entity, E: From<Error>>(
        &self,
        key: &Key<T>,
        mut edit: impl FnMut(&mut T) -> Result<(), E>,
    ) -> Result<Stored<T>, E> {
        self.edit(self.call("update", T::KIND), key, || None, |value, _| edit(value)).await?
    }

    /// Like [`update`](Self::update), but it fails with [`Conflict`](crate::ErrorKind::Conflict) unless the
    /// entity is at `version`, as HTTP's `If-Match` asks.
    pub async fn update_if<T: Entity>(
        &self,
        key: &Key<T>,
        version: Version,
        mut edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        let checked = |value: &mut T, found| {
            if found != version {
                return Err(Condition::At(version).unmet().with_key(&key.raw));
            }
            edit(value);
            Ok(())
        };
        self.edit(self.call("update_if", T::KIND), key, || None, checked).await?
    }

    /// Like [`update`](Self::update), but a missing entity starts as `initial()`, and is edited too.
    pub async fn update_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        let call = self.call("update_or_insert", T::KIND);
        self.edit(call, key, || Some(initial()), infallible(edit)).await?
    }

    /// The entity, which is stored as `initial()` if there is none. Of racing callers, one wins
    /// and all get its value.
    pub async fn get_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
    ) -> Result<Stored<T>> {
        // Most calls find it, and those need not wait for each other.
        self.check_direct_write()?;
        if self.shared.dropped_writes.is_idle()
            && let Some(found) = self.get(key).await?
        {
            return Ok(found);
        }
        let call = self.call("get_or_insert", T::KIND);
        self.edit(call, key, || Some(initial()), infallible(|_| {})).await?
    }

    /// Writes what the model declares and the stored entity lacks: properties, defaults in place
    /// of nulls, indexes, companions, and the current names of aliases. It leaves `updated` alone.
    ///
    /// It returns whether there was anything to write, and fails as [`save`](Self::save) does.
    pub async fn repair<T: Entity>(&self, stored: &mut Stored<T>) -> Result<bool> {
        let call = self.call("repair", T::KIND);
        let encoded =
            stored.draft().repairing().encode(&stored.key.raw, self.partition(), self.clock());
        let encoded = call.end(encoded)?;
        if encoded.changed {
            call.end(self.write_back(&call, stored, encoded.properties).await)?;
        }
        Ok(encoded.changed)
    }

    /// Reads, edits and writes until no other writer comes between. The outer error is the
    /// library's, and the inner one the edit's own.
    pub(super) async fn edit<T: Entity, E>(
        &self,
        call: Call,
        key: &Key<T>,
        mut initial: impl FnMut() -> Option<T>,
        mut edit: impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Stored<T>, E>> {
        let edited = async {
            let call = self.lock_key(&call, &key.raw).await?;
            let mut retries = self.retries(call.deadline);
            loop {
                match self.edit_once(&call, key, &mut initial, &mut edit).await {
                    Ok(edited) => return Ok(edited),
                    Err(error) => retries.after_lost_race(error).await?,
                }
            }
        };
        call.end(edited.await.map_err(|error: Error| error.with_key(&key.raw)))
    }

    async fn edit_once<T: Entity, E>(
        &self,
        call: &Call,
        key: &Key<T>,
        initial: &mut impl FnMut() -> Option<T>,
        edit: &mut impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Stored<T>, E>> {
        let found = self.look_up_one(call, &key.raw).await?;
        let insert_condition = self.insert_condition::<T>(found.as_ref());
        let Some(mut stored) = self.decode_to_edit(key, found)? else {
            let mut value = initial().ok_or_else(|| Condition::Present.unmet())?;
            if let Err(refusal) = edit(&mut value, Version::default()) {
                return Ok(Err(refusal));
            }
            let draft = Draft::bare(&value);
            let prepare = || self.prepare_write(&key.raw, &draft, insert_condition);
            let written = self.write_one(call, &key.raw, Returning::Entity, prepare).await?;
            return Ok(Ok(self.newly_stored(key, value, written)));
        };
        if let Err(refusal) = edit(&mut stored.value, stored.revision.version) {
            return Ok(Err(refusal));
        }
        if let Some(encoded) =
            stored.draft().encode_if_edited(&key.raw, self.partition(), self.clock())?
        {
            self.write_back(call, &mut stored, encoded.properties).await?;
        }
        Ok(Ok(stored))
    }

    async fn write_back<T: Entity>(
        &self,
        call: &Call,
        stored: &mut Stored<T>,
        properties: Vec<u8>,
    ) -> Result<()> {
        let key = &stored.key.raw;
        let mutation = Mutation::write(key, Condition::At(stored.version()), properties);
        let written = self.write_one(call, key, Returning::Entity, || Ok(mutation)).await?;
        self.note_saved(stored, written);
        Ok(())
    }
}

pub(super) fn infallible<T>(
    mut edit: impl FnMut(&mut T),
) -> impl FnMut(&mut T, Version) -> Result<()> {
    move |value, _| {
        edit(value);
        Ok(())
    }
}
