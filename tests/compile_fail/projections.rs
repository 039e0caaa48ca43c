use typed_datastore::{Entity, Projection};

#[derive(Entity)]
struct Task {
    #[datastore(index)]
    done: bool,
    #[datastore(index)]
    tags: Vec<String>,
    notes: String,
}

#[derive(Projection)]
#[datastore(of = Task)]
struct Summary {
    done: i64,
    tags: Vec<String>,
    notes: String,
}

fn main() {}
