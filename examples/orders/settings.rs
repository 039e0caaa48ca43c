//! A tenant's settings. Every order reads them, so they are replicated.

use axum::Json;
use serde::{Deserialize, Serialize};
use typed_datastore::scale::Replicated;
use typed_datastore::{Datastore, Entity, Error};

use crate::accounts::Caller;
use crate::problem::Problem;

#[derive(Entity, Serialize, Deserialize, Clone, Default)]
pub struct Settings {
    pub shipping_cents: u32,
}

pub fn of(db: &Datastore) -> Result<Replicated<Settings>, Error> {
    db.replicated("settings", 8)
}

pub async fn show(Caller { db, .. }: Caller) -> Result<Json<Settings>, Problem> {
    Ok(Json(of(&db)?.get().await?.unwrap_or_default()))
}

pub async fn replace(
    Caller { db, .. }: Caller,
    Json(settings): Json<Settings>,
) -> Result<(), Problem> {
    Ok(of(&db)?.put(&settings).await?)
}
