use typed_datastore::Entity;

#[derive(Entity)]
#[datastore(kind = "app/Task")]
struct Slash {}

#[derive(Entity)]
#[datastore(kind = "")]
struct Empty {}

#[derive(Entity)]
#[datastore(kind = "__Task__")]
struct Reserved {}

#[derive(Entity)]
struct Properties {
    #[datastore(rename = "address.city")]
    dotted: String,
    #[datastore(rename = "")]
    empty: String,
    #[datastore(rename = "~shard~created")]
    companion: String,
    __reserved__: String,
}

fn main() {}
