use typed_datastore::{Entity, key};

#[derive(Entity)]
struct Task {}

fn main() {
    key!(Task, "a/b");
    key!(Task, "");
    key!(Task, "__name__");
    key!(Task, 0);
    key!(Task, -7);
}
