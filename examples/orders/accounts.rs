//! Tenants, users with unique e-mail addresses, and logins that expire.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use serde::{Deserialize, Serialize};
use typed_datastore::{Datastore, Entity, Error, Key, Store, Stored};

use crate::problem::Problem;

pub const LOGIN_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Entity, Serialize, Deserialize, Clone)]
pub struct User {
    #[datastore(unique(ignore_case))]
    email: String,
    name: String,
}

/// Its key is a digest of the token, so the token itself is stored nowhere. Reads ignore it once it
/// has expired; `db.sweep::<Login>().all_namespaces()`, run now and then, deletes it.
#[derive(Entity)]
#[datastore(secret_key)]
struct Login {
    user: Key<User>,
    #[datastore(expires)]
    until: SystemTime,
}

#[derive(Serialize)]
pub struct Granted {
    token: String,
}

async fn log_in(store: &impl Store, user: Key<User>, now: SystemTime) -> Result<Granted, Error> {
    let token = uuid::Uuid::new_v4().to_string();
    store.put(&Key::digest(&token), &Login { user, until: now + LOGIN_LIFE }).await?;
    Ok(Granted { token })
}

pub async fn sign_up(
    State(db): State<Datastore>,
    Path(tenant): Path<String>,
    Json(user): Json<User>,
) -> Result<(StatusCode, Json<Granted>), Problem> {
    let db = db.namespace(&tenant)?;
    // If the address is taken, neither the user nor the login is stored.
    let granted = db.transaction(async |tx| {
        let key = tx.create(user.clone()).await?;
        log_in(tx, key, db.clock().now()).await
    });
    Ok((StatusCode::CREATED, Json(granted.await?)))
}

/// A user of the caller's tenant, by their address.
pub async fn find(
    Caller { db, .. }: Caller,
    Path((_, email)): Path<(String, String)>,
) -> Result<Json<Stored<User>>, Problem> {
    let user = db.get_by(User::fields().email(), email).await?;
    user.map(Json).ok_or(Problem::new(StatusCode::NOT_FOUND, "no such user"))
}

pub async fn renew(Caller { db, user }: Caller) -> Result<(StatusCode, Json<Granted>), Problem> {
    Ok((StatusCode::CREATED, Json(log_in(&db, user, db.clock().now()).await?)))
}

/// A user who is logged in, and a handle on their tenant.
pub struct Caller {
    pub db: Datastore,
    pub user: Key<User>,
}

impl FromRequestParts<Datastore> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, db: &Datastore) -> Result<Self, Problem> {
        let stranger = || Problem::new(StatusCode::UNAUTHORIZED, "log in first");
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, db).await;
        let db = db.namespace(&path.map_err(|_| stranger())?["tenant"])?;
        let header = parts.headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        let token = header.and_then(|it| it.strip_prefix("Bearer ")).ok_or_else(stranger)?;
        let login = db.get(&Key::<Login>::digest(token)).await?.ok_or_else(stranger)?;
        Ok(Self { db, user: login.into_inner().user })
    }
}
