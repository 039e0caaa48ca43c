use typed_datastore::Entity;

struct Socket;

#[derive(Entity)]
struct Task {
    socket: Socket,
}

fn main() {}
