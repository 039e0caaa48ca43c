use typed_datastore::{Entity, key};

#[derive(Entity)]
struct Order {}

#[derive(Entity)]
#[datastore(parent = Order)]
struct Line {}

fn main() {
    let name = "inbox";
    key!(Order, name);
    key!(Line, "first");
    key!(Order, "a", parent = key!(Order, "b"));
}
