//! The models in the dump of release 0.1.0, and the program that filled it.
//!
//! `0.1.0.pb` is a `CommitRequest` with an upsert for each entity that [`fill`] left on that release's
//! embedded engine, in the project `test`, with the clock stopped at [`start`].

use std::time::{Duration, SystemTime};

use typed_datastore::jobs::{ConversionError, Mapping, Phase};
use typed_datastore::{Compressed, Datastore, Entity, Error, Key, Property, Result, key};

pub fn start() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

#[derive(Property, Debug, Clone, PartialEq)]
pub enum Status {
    Open,
    Closed { reason: String },
}

#[derive(Entity, Debug, Clone, PartialEq)]
pub struct Visit {
    #[datastore(index(sharded = 4, scope = region))]
    pub at: SystemTime,
    #[datastore(index)]
    pub region: String,
    #[datastore(index, alias = "labels")]
    pub tags: Vec<String>,
    #[datastore(index)]
    pub status: Status,
    pub notes: Compressed<String>,
    pub previous: Option<Key<Visit>>,
}

pub fn visit_key(number: u64) -> Key<Visit> {
    Key::from_name(format!("visit-{number}")).unwrap()
}

pub fn visit(number: u64) -> Visit {
    Visit {
        at: start() + Duration::from_secs(number),
        region: ["eu", "us"][number as usize % 2].into(),
        tags: vec!["all".into(), format!("tag-{number}")],
        status: if number < 3 { Status::Open } else { Status::Closed { reason: "left".into() } },
        notes: Compressed("note ".repeat(100)),
        previous: number.checked_sub(1).map(visit_key),
    }
}

#[derive(Entity)]
pub struct Session {
    #[datastore(expires)]
    pub until: SystemTime,
}

#[derive(Entity, Debug, Clone, PartialEq)]
pub struct Settings {
    pub banner: String,
}

#[derive(Entity)]
pub struct OldOrder {
    pub items: String,
}

#[derive(Entity)]
pub struct Order {
    pub items: i64,
}

pub struct Renumber;

impl Mapping for Renumber {
    type Old = OldOrder;
    type New = Order;

    fn new_key(&self, old: &Key<OldOrder>) -> Option<Key<Order>> {
        Key::from_name(old.name()?).ok()
    }

    fn old_key(&self, new: &Key<Order>) -> Option<Key<OldOrder>> {
        Key::from_name(new.name()?).ok()
    }

    fn to_new(&self, old: &OldOrder) -> Result<Order, ConversionError> {
        Ok(Order { items: old.items.parse()? })
    }

    fn to_old(&self, new: &Order, _: Option<&OldOrder>) -> Result<OldOrder, ConversionError> {
        Ok(OldOrder { items: new.items.to_string() })
    }
}

#[expect(dead_code, reason = "it runs only on that release")]
pub async fn fill(db: &Datastore) -> Result<()> {
    db.put_all((0..6).map(|number| (visit_key(number), visit(number)))).await?;
    db.exactly_once()
        .put(&key!(Session, "short"), &Session { until: start() + Duration::from_secs(60) })
        .await?;
    db.put(&key!(Session, "long"), &Session { until: start() + Duration::from_secs(7200) }).await?;
    db.sweep::<Session>().await?;
    db.counter("views")?.add(41).await?;
    db.replicated::<Settings>("site", 3)?.put(&Settings { banner: "Welcome".into() }).await?;

    // This scan is left unfinished, after its first batch.
    let by_time = db.query::<Visit>().order(Visit::fields().at().asc());
    let stop = async |batch: typed_datastore::jobs::Batch<typed_datastore::Stored<Visit>>| {
        if batch.rows[0].at == start() {
            Ok(())
        } else {
            Err(Error::new(typed_datastore::ErrorKind::Closed, "stopped"))
        }
    };
    assert!(by_time.scan("export", stop).batch_size(2).await.is_err());

    db.put(&key!(OldOrder, "before"), &OldOrder { items: "1".into() }).await?;
    let orders = db.migration("renumber", Renumber).await?;
    orders.enter(Phase::DualWrites).await?;
    orders.grow_to(100, 1).await?;
    orders.insert(&key!(Order, "during"), Order { items: 2 }).await.map(drop)
}
