use typed_datastore::Entity;

#[derive(Entity)]
struct Scopes {
    #[datastore(unique(scope = nobody))]
    lost: i64,
    #[datastore(unique(scope = own))]
    own: i64,
}

#[derive(Entity)]
#[datastore(shared)]
struct Shared {
    #[datastore(unique, index)]
    email: String,
}

#[derive(Entity)]
struct Types {
    #[datastore(unique)]
    tags: Vec<String>,
    #[datastore(unique(ignore_case))]
    number: i64,
}

fn main() {}
