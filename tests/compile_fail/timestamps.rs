use std::time::SystemTime;
use typed_datastore::Entity;

type Moment = SystemTime;

#[derive(Entity)]
struct Event {
    #[datastore(index)]
    at: SystemTime,
    #[datastore(index)]
    aliased: Option<Moment>,
    #[datastore(index(sharded = 16))]
    rating: f64,
    #[datastore(expires)]
    until: i64,
}

fn main() {}
