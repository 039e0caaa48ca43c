use std::net::IpAddr;
use typed_datastore::{Datastore, Entity, Key, Property};

#[derive(Property)]
struct Member {
    #[datastore(index)]
    name: String,
}

#[derive(Property)]
struct Label(String);

#[derive(Property)]
struct Cents(i64);

#[derive(Entity)]
struct Team {
    #[datastore(index)]
    members: Vec<Member>,
    #[datastore(index)]
    label: Label,
    #[datastore(index)]
    budget: Cents,
}

fn handles() {
    let f = Team::fields();
    let _ = f.members().contains("eve");
    let _ = f.label().sum();
    let _ = f.budget().starts_with("1");
    let _ = <IpAddr as Property>::FORM;
}

fn generic<T: Entity>(db: &Datastore, key: &Key<T>, value: &T) {
    let _ = db.put(key, value);
}

fn main() {}
