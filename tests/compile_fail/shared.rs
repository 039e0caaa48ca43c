use std::time::SystemTime;
use typed_datastore::{Datastore, Entity, Property, key};

#[derive(Entity)]
#[datastore(shared)]
struct Undecided {
    name: String,
    #[datastore(index(sharded = 16))]
    created: SystemTime,
    #[datastore(unindexed, alias = "desc")]
    notes: String,
    #[datastore(unindexed, expires)]
    until: SystemTime,
}

#[derive(Property)]
struct Address {
    city: String,
}

#[derive(Entity)]
#[datastore(shared)]
struct User {
    #[datastore(index)]
    address: Address,
}

async fn replace(db: Datastore, user: User) {
    let _ = db.put(&key!(User, "ada"), &user);
}

fn main() {}
