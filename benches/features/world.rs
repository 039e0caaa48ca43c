//! The data that the rows run on.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::jobs::{ConversionError, Mapping};
use typed_datastore::{
    Compressed, Datastore, Entity, FixedDecimal, Json, Key, KeyId, Meter, Projection, Property,
    Result,
};

pub const USERS: i64 = 10;

#[derive(Entity, Clone)]
pub struct Event {
    #[datastore(index)]
    pub user: i64,
    #[datastore(index)]
    pub score: i64,
    #[datastore(index(sharded = 16, scope = user))]
    pub at: SystemTime,
    #[datastore(unindexed)]
    pub likes: i64,
    pub text: String,
}

#[derive(Projection)]
#[datastore(of = Event)]
pub struct Score {
    pub score: i64,
}

#[derive(Entity)]
pub struct Document {
    pub body: Compressed<String>,
    pub extra: Json<Vec<u32>>,
}

#[derive(Entity)]
#[datastore(parent = Self)]
pub struct Node {}

#[derive(Entity)]
#[datastore(before_write = Self::fold)]
pub struct Device {
    name: Name,
    folded: String,
    #[datastore(with = ip_as_number)]
    ip: Ipv4Addr,
    uptime: Duration,
    price: FixedDecimal<2>,
}

#[derive(Property)]
struct Name(String);

impl Device {
    pub fn new() -> Self {
        Self {
            name: Name("Router".into()),
            folded: String::new(),
            ip: Ipv4Addr::LOCALHOST,
            uptime: Duration::from_secs(60),
            price: rust_decimal::Decimal::new(1250, 2).into(),
        }
    }

    fn fold(&mut self) {
        self.folded = self.name.0.to_lowercase();
    }
}

mod ip_as_number {
    use std::net::Ipv4Addr;

    use typed_datastore::{Form, Property, ValueError, ValueReader, ValueWriter};

    pub const FORM: Form = u32::FORM;

    pub fn write(ip: &Ipv4Addr, out: ValueWriter<'_>) -> Result<(), ValueError> {
        ip.to_bits().write(out)
    }

    pub fn read(value: ValueReader<'_>) -> Result<Ipv4Addr, ValueError> {
        u32::read(value).map(Ipv4Addr::from_bits)
    }
}

#[derive(Entity)]
pub struct Login {
    #[datastore(expires)]
    pub until: SystemTime,
}

#[derive(Entity)]
pub struct Member {
    #[datastore(unique(ignore_case))]
    pub email: String,
}

pub fn email(number: i64) -> String {
    format!("member-{number}@example.com")
}

#[derive(Entity, Clone)]
pub struct Old {
    pub n: i64,
}

#[derive(Entity)]
pub struct New {
    pub n: i64,
}

pub struct Renaming;

impl Mapping for Renaming {
    type Old = Old;
    type New = New;

    fn new_key(&self, old: &Key<Old>) -> Option<Key<New>> {
        Some(Key::new(old.key_id()))
    }

    fn old_key(&self, new: &Key<New>) -> Option<Key<Old>> {
        Some(Key::new(new.key_id()))
    }

    fn to_new(&self, old: &Old) -> Result<New, ConversionError> {
        Ok(New { n: old.n })
    }

    fn to_old(&self, new: &New, _: Option<&Old>) -> Result<Old, ConversionError> {
        Ok(Old { n: new.n })
    }
}

pub struct World {
    pub db: Datastore,
    pub meter: Meter,
    pub size: usize,
    rng: RefCell<fastrand::Rng>,
}

impl World {
    pub async fn new(size: usize) -> Self {
        let (db, meter) = Datastore::in_memory().metered();
        let world = Self { db, meter, size, rng: fastrand::Rng::with_seed(1).into() };
        let events = (0..size).map(|n| (key(n), world.event())).collect::<Vec<_>>();
        world.db.bulk_write(events).await.unwrap();
        let members = (0..size / 10).map(|n| (key(n), Member { email: email(n as i64) }));
        world.db.bulk_write(members).await.unwrap();
        world
    }

    /// A number below the world's size.
    pub fn number(&self) -> i64 {
        self.rng.borrow_mut().i64(0..self.size as i64)
    }

    /// The key of a stored event.
    pub fn key(&self) -> Key<Event> {
        key(self.number() as usize)
    }

    /// Stores a root with nine children.
    pub async fn tree(&self) -> Result<Key<Node>> {
        let root = key::<Node>(0);
        let children = (0..9).map(|_| root.child(KeyId::random()));
        self.db.put_all(children.chain([root.clone()]).map(|key| (key, Node {}))).await?;
        Ok(root)
    }

    pub fn event(&self) -> Event {
        let at = UNIX_EPOCH + Duration::from_secs(self.number() as u64);
        Event {
            user: self.number() % USERS,
            score: self.number(),
            at,
            likes: 0,
            text: "x".repeat(100),
        }
    }
}

/// Scattered, as the service's IDs are.
pub fn key<T: typed_datastore::Root>(n: usize) -> Key<T> {
    Key::from_id(((n as u64 + 1).reverse_bits() >> 12) as i64).unwrap()
}
