//! Unique fields.

mod calls;
mod changes;
mod commits;
mod derived;
mod jobs;
mod simulation;

use std::time::SystemTime;

use typed_datastore::{Datastore, Entity, ErrorKind, Key, Kind, Query, Record, Result, Root};

#[derive(Entity, Debug, Clone, PartialEq)]
struct User {
    #[datastore(unique(ignore_case), unindexed)]
    email: Option<String>,
    #[datastore(unindexed)]
    visits: i64,
}

/// It has two unique values, one of them over two fields.
#[derive(Entity, Debug, Clone, PartialEq)]
struct Booking {
    #[datastore(unique)]
    code: Option<String>,
    room: Key<User>,
    #[datastore(unique(scope = room))]
    seat: Option<i64>,
    #[datastore(expires)]
    until: Option<SystemTime>,
}

fn user(email: &str) -> User {
    User { email: Some(email.into()), visits: 0 }
}

fn booking(code: &str) -> Booking {
    Booking { code: Some(code.into()), room: key(1), seat: None, until: None }
}

fn key<T: Root>(id: i64) -> Key<T> {
    Key::from_id(id).unwrap()
}

/// The ID of the user with this address.
async fn owner(db: &Datastore, email: &str) -> Option<i64> {
    db.get_by(User::fields().email(), email).await.unwrap().map(|user| user.key().id().unwrap())
}

async fn rename(db: &Datastore, id: i64, email: &str) -> Result<()> {
    db.update(&key::<User>(id), |user| user.email = Some(email.into())).await.map(drop)
}

fn markers(db: &Datastore) -> Query<Record> {
    db.records(&Kind::new("TypedDatastoreUnique").unwrap())
}

async fn marker_count(db: &Datastore) -> usize {
    crate::support::collect(markers(db).keys().stream()).await.len()
}

#[track_caller]
fn assert_taken<T>(result: Result<T>, property: &str) {
    let error = result.err().expect("the value is taken");
    assert_eq!(
        (error.kind(), error.property()),
        (ErrorKind::AlreadyExists, Some(property)),
        "{error}"
    );
}
