use typed_datastore::{Datastore, Entity};

#[derive(Entity)]
struct Task {
    #[datastore(index)]
    priority: u8,
    notes: String,
}

#[derive(Entity)]
struct User {
    #[datastore(index)]
    age: u8,
}

fn queries(db: Datastore) {
    let f = Task::fields();
    let _ = f.notes().eq("unindexed");
    let _ = f.notes().asc();
    let _ = f.priority().eq("high");
    let _ = db.query::<Task>().filter(User::fields().age().eq(30));
    let _ = db.query::<Task>().order(User::fields().age().asc());
    let _ = db.query::<Task>().offset(100usize);
}

fn main() {}
