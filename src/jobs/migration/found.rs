//! An entity's two sides, as they were read and as the writes so far would leave them.

use std::sync::Arc;

use super::route::Route;
use super::{Mapping, Migration};
use crate::client::Datastore;
use crate::client::internal::Staged;
use crate::error::Result;
use crate::model::{Entity, Key, Record, Stored};

/// What a write depends on. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reads {
    Nothing,
    /// The side that holds the entity's value.
    Value,
    BothSides,
}

/// The entities that exist. One that has yet to be committed has no version.
#[derive(Clone, Default)]
pub(super) struct Found(Vec<Arc<Stored<Record>>>);

impl Found {
    pub fn get<T: Entity>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        let found = self.0.iter().find(|it| it.key().raw.local() == key.raw.local());
        found.map(|it| it.read_as()).transpose()
    }

    pub fn apply(&mut self, staged: &Staged, db: &Datastore) -> Result<()> {
        self.0.retain(|it| !staged.touches(it.key()));
        self.0.extend(staged.entities(db)?.into_iter().map(Arc::new));
        Ok(())
    }
}

impl<M: Mapping> Migration<M> {
    /// Reads what the writes on `route` depend on, without locks.
    pub(super) async fn find(
        &self,
        route: Route,
        key: &Key<M::New>,
        reads: Reads,
    ) -> Result<Found> {
        let db = &self.committer.db;
        let mut found = Vec::new();
        if reads != Reads::Nothing && route != Route::New {
            found.extend(db.get(&self.pair_of_new(key)?.old.untyped()).await?);
        }
        let needs_new_side = match reads {
            Reads::Nothing => false,
            Reads::Value => matches!(route, Route::Move | Route::New) && found.is_empty(),
            Reads::BothSides => route != Route::Old,
        };
        if needs_new_side {
            found.extend(db.get(&key.untyped()).await?);
        }
        Ok(Found(found.into_iter().map(Arc::new).collect()))
    }
}
