use typed_datastore::Entity;

#[derive(Entity)]
struct Event {
    user: String,
    #[datastore(index(sharded = 16))]
    sequence: i64,
    #[datastore(index(scope = user))]
    position: i64,
}

fn main() {
    let f = Event::fields();
    let _ = f.position().desc();
    let _ = f.position().within(7).desc();
    let _ = f.sequence().sum();
}
