//! Writes that read first, and try again if someone else wrote in between.

use std::sync::Arc;

use tokio::time::timeout_at;

use super::Datastore;
use crate::batch::lane_of;
use crate::error::{Error, ErrorKind, Result};
use crate::model::save::draft::Draft;
use crate::model::stored::{Origin, Revision};
use crate::model::{Entity, Key, Stored, Version, Writable};
use crate::rpc::call::Call;
use crate::rpc::failure::timeout;
use crate::rpc::mutation::{Condition, Mutation};
use crate::wire::key::RawKey;

impl Datastore {
    /// Reads the entity, edits it and saves it: the usual way to change one.
    ///
    /// If someone else writes in between, `edit` runs again on the new value, so it should have no
    /// other effects. If it changes nothing, nothing is written. A missing entity is
    /// [`NotFound`](ErrorKind::NotFound), and is never brought back.
    pub async fn update<T: Entity>(
        &self,
        key: &Key<T>,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        self.edit("update", key, || None, infallible(edit)).await?
    }

    /// Like [`update`](Self::update), for an edit that can refuse. Then nothing is written.
    pub async fn try_update<T: Entity, E: From<Error>>(
        &self,
        key: &Key<T>,
        mut edit: impl FnMut(&mut T) -> Result<(), E>,
    ) -> Result<Stored<T>, E> {
        self.edit("update", key, || None, |value, _| edit(value)).await?
    }

    /// Like [`update`](Self::update), but it fails with [`Conflict`](ErrorKind::Conflict) unless the
    /// entity is at `version`, as HTTP's `If-Match` asks.
    pub async fn update_if<T: Entity>(
        &self,
        key: &Key<T>,
        version: Version,
        mut edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        let checked = |value: &mut T, found| {
            (found == version)
                .then(|| edit(value))
                .ok_or_else(|| Condition::At(version).unmet().with_key(&key.raw))
        };
        self.edit("update_if", key, || None, checked).await?
    }

    /// Like [`update`](Self::update), but a missing entity starts as `initial()`, and is edited too.
    pub async fn update_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        self.edit("update_or_insert", key, || Some(initial()), infallible(edit)).await?
    }

    /// The entity, which is stored as `initial()` if there is none. Of racing callers, one wins
    /// and all get its value.
    pub async fn get_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
    ) -> Result<Stored<T>> {
        // Most calls find it, and those need not wait for each other.
        self.require_writable()?;
        if self.shared.dropped_writes.is_idle()
            && let Some(found) = self.get(key).await?
        {
            return Ok(found);
        }
        self.edit("get_or_insert", key, || Some(initial()), infallible(|_| {})).await?
    }

    /// Writes what the model declares and the stored entity lacks: properties, defaults in place
    /// of nulls, indexes, companions, and the current names of aliases. It leaves `updated` alone.
    ///
    /// It returns whether there was anything to write, and fails as [`save`](Self::save) does.
    pub async fn repair<T: Entity>(&self, stored: &mut Stored<T>) -> Result<bool> {
        let call = self.call("repair", T::KIND);
        let encoded =
            stored.draft().repairing().encode(&stored.key.raw, self.partition(), self.clock());
        match call.end(encoded)? {
            encoded if encoded.changed => {
                call.end(self.write_back(&call, stored, encoded.properties).await).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// The outer error is the library's, and the inner one the edit's own.
    async fn edit<T: Entity, E>(
        &self,
        operation: &'static str,
        key: &Key<T>,
        mut initial: impl FnMut() -> Option<T>,
        mut edit: impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Stored<T>, E>> {
        let call = self.call(operation, T::KIND);
        let edited = async {
            let call = self.take_lane(&call, &key.raw).await?;
            let mut retries = self.shared.service.retrier.start(call.deadline);
            loop {
                match self.edit_once(&call, key, &mut initial, &mut edit).await {
                    Err(error) if is_lost_race(&error) && retries.pause().await => {}
                    Err(error) if is_lost_race(&error) => return Err(kept_losing()),
                    edited => return edited,
                }
            }
        };
        call.end(edited.await.map_err(|error| error.with_key(&key.raw)))
    }

    async fn edit_once<T: Entity, E>(
        &self,
        call: &Call,
        key: &Key<T>,
        initial: &mut impl FnMut() -> Option<T>,
        edit: &mut impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Stored<T>, E>> {
        let found = self.look_up_one(call, &key.raw).await?;
        // What is found but not seen has expired, and is replaced under its version.
        let condition =
            found.as_ref().map_or(Condition::Absent, |it| Condition::At(it.revision().version));
        let Some(mut stored) = self.decode(key, found)? else {
            let mut value = initial().ok_or_else(|| Condition::Present.unmet())?;
            if let Err(refusal) = edit(&mut value, Version::default()) {
                return Ok(Err(refusal));
            }
            let (origin, revision) =
                self.write_kept(call, key, Draft::new_entity(&value), condition).await?;
            return Ok(Ok(Stored::written(key.local(), value, origin, revision)));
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
        let mutation =
            Mutation::write(&stored.key.raw, Condition::At(stored.version()), properties);
        let origin = self.origin_of(&mutation);
        let revision = self.write(call, &stored.key.raw, || Ok(mutation)).await?;
        stored.rewritten(origin, revision);
        Ok(())
    }

    /// Waits for this client's earlier writes to the entity. Its later ones wait for the returned call.
    pub(super) async fn take_lane(&self, call: &Call, key: &RawKey) -> Result<Call> {
        let room = self.wait_to_write(call).await?;
        let (hold, turn) = self.shared.writes.hold(lane_of(self.partition(), key));
        drop(room);
        if let Some(turn) = turn
            && timeout_at(call.deadline, turn).await.is_err()
        {
            return Err(timeout("behind earlier writes to the entity"));
        }
        Ok(Call { hold: Some(Arc::new(hold)), ..call.clone() })
    }

    /// Whether an insert may have been turned away by an entity that counts as absent.
    pub(super) fn may_be_expired<T: Entity, W>(&self, inserted: &Result<W>) -> bool {
        T::SCHEMA.expires.is_some()
            && !self.scope.include_expired
            && inserted.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Finishes an insert whose key is taken, if that is by an expired entity.
    pub(super) async fn replace_expired<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        value: &T,
    ) -> Result<(Origin, Revision)> {
        let mut retries = self.shared.service.retrier.start(call.deadline);
        loop {
            let condition = match self.look_up_one(call, &key.raw).await? {
                Some(found) if self.hides::<T>(&found.entity) => {
                    Condition::At(found.revision().version)
                }
                Some(_) => return Err(Condition::Absent.unmet().with_key(&key.raw)),
                None => Condition::Absent,
            };
            match self.write_kept(call, key, Draft::new_entity(value), condition).await {
                Err(error) if is_lost_race(&error) && retries.pause().await => {}
                Err(error) if is_lost_race(&error) => return Err(kept_losing().with_key(&key.raw)),
                written => return written,
            }
        }
    }
}

fn infallible<T>(mut edit: impl FnMut(&mut T)) -> impl FnMut(&mut T, Version) -> Result<()> {
    move |value, _| {
        edit(value);
        Ok(())
    }
}

pub(crate) fn is_lost_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists)
}

fn kept_losing() -> Error {
    Error::new(
        ErrorKind::Contention,
        "other writers kept changing the entity until the call ran out of time",
    )
}
