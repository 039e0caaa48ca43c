//! Draws where traffic lands, for the naive and the protected form of each hot spot.
//!
//! Run it with `cargo run --example hotspots`. It reads the keys and index entries off the requests
//! that reach the embedded engine, and fails if a protected form is not spread out.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;
use pb::key::path_element::IdType;
use pb::mutation::Operation;
use pb::value::ValueType;
use prost::Message;
use typed_datastore::memory::{Call, Engine};
use typed_datastore::scale::{Cohort, Rollover};
use typed_datastore::{Datastore, Entity, Key, Result, Rpc};

const RANGES: usize = 16;
const EARLIER: u32 = 3200;
const LATEST: u32 = 800;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Entity, Clone)]
struct Item {}

#[derive(Entity)]
struct NewItem {}

#[derive(Entity)]
struct PlainEvent {
    #[datastore(index(unsharded))]
    at: SystemTime,
}

#[derive(Entity)]
struct ShardedEvent {
    #[datastore(index(sharded = 64))]
    at: SystemTime,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!(
        "Each bar is one of {RANGES} ranges that hold equal shares of what was stored before."
    );
    println!("Its height is its share of the latest {LATEST} operations; 6.25% is fair.");

    println!("\nSequential keys");
    let customer = |n| format!("Customer{n}");
    naive("1, 2, 3", async |db, n| put(db, Key::from_id(i64::from(n) + 1)?).await).await?;
    protected("create", async |db, _| db.create(Item {}).await.map(drop)).await?;
    naive("Customer1, Customer2", async |db, n| put(db, Key::from_name(customer(n))?).await)
        .await?;
    protected("Key::hashed", async |db, n| put(db, Key::hashed(&customer(n))?).await).await?;
    naive("UUID v7", async |db, _| put(db, Key::from_name(uuid::Uuid::now_v7())?).await).await?;
    protected("Key::random", async |db, _| put(db, Key::random()).await).await?;

    println!("\nA rising indexed value (index entries)");
    let at = |n: u32| UNIX_EPOCH + n * Duration::from_millis(1);
    naive("index(unsharded)", async |db, n| db.create(PlainEvent { at: at(n) }).await.map(drop))
        .await?;
    protected("index(sharded = 64)", async |db, n| {
        db.create(ShardedEvent { at: at(n) }).await.map(drop)
    })
    .await?;

    // One value is hot, and many others of its kind lie around it.
    let name = |n: u32| if n < EARLIER / 4 { n.to_string() } else { "hot".to_owned() };
    println!("\nWrites to one value");
    naive("one entity", async |db, n| put(db, Key::digest(&name(n))).await).await?;
    protected("counter, 64 shards", async |db, n| match n {
        _ if name(n) != "hot" => db.counter(&name(n))?.add(1).await,
        EARLIER.. => db.counter("hot")?.with_shards(64)?.add(1).await,
        _ => Ok(()),
    })
    .await?;

    println!("\nReads of one value");
    naive("one entity", async |db, n| match n {
        EARLIER.. => db.get(&Key::<Item>::digest("hot")).await.map(drop),
        _ => put(db, Key::digest(&name(n))).await,
    })
    .await?;
    protected("replicated, 64 copies", async |db, n| match n {
        0 => db.replicated("hot", 64)?.put(&Item {}).await,
        _ if name(n) != "hot" => db.replicated(&name(n), 1)?.put(&Item {}).await,
        EARLIER.. => db.replicated::<Item>("hot", 64)?.get().await.map(drop),
        _ => Ok(()),
    })
    .await?;

    println!("\nDeleting the oldest entities");
    let expire = async |db: &Datastore, n: u32, key: fn(&str) -> Result<Key<Item>>| {
        let key = key(&format!("{:05}", n % EARLIER))?;
        if n < EARLIER { put(db, key).await } else { db.delete(&key).await }
    };
    naive("numbered keys", async |db, n| expire(db, n, |name| Key::from_name(name)).await).await?;
    protected("Key::hashed", async |db, n| expire(db, n, Key::hashed).await).await?;

    println!("\nThe first step of a move to a new kind");
    let migrate = async |db: &Datastore, user: u32, percent: u8| match user >= EARLIER
        && Cohort::new("move", percent)?.contains(user)
    {
        true => db.put(&Key::random(), &NewItem {}).await.map(drop),
        false => put(db, Key::random()).await,
    };
    naive("every user", async |db, n| migrate(db, n, 100).await).await?;
    protected("a cohort of 2%", async |db, n| migrate(db, n, 2).await).await?;

    println!("\nKeys that start with the day, in the 4 minutes after midnight");
    let log = async |db: &Datastore, n: u32, handover: Duration| {
        let time = UNIX_EPOCH + 20_000 * DAY + n * Duration::from_millis(300)
            - EARLIER * Duration::from_millis(300);
        let id = uuid::Uuid::new_v4();
        let prefix = Rollover::new(DAY, handover)?.prefix_for(id, time);
        put(db, Key::from_name(format!("{prefix}-{id}"))?).await
    };
    naive("switching at once", async |db, n| log(db, n, Duration::from_secs(1)).await).await?;
    protected("a handover of 2 hours", async |db, n| log(db, n, DAY / 12).await).await
}

async fn put(db: &Datastore, key: Key<Item>) -> Result<()> {
    db.put(&key, &Item {}).await.map(drop)
}

async fn naive(label: &str, step: impl AsyncFn(&Datastore, u32) -> Result<()>) -> Result<()> {
    draw("naive", label, &run(step).await?);
    Ok(())
}

async fn protected(label: &str, step: impl AsyncFn(&Datastore, u32) -> Result<()>) -> Result<()> {
    let busiest = draw("protected", label, &run(step).await?);
    assert!(busiest <= 2.0 / RANGES as f64, "a range took over twice its fair share");
    Ok(())
}

/// Runs the steps that fill the database, then the latest ones, and returns the share of those
/// that each range took.
async fn run(step: impl AsyncFn(&Datastore, u32) -> Result<()>) -> Result<[f64; RANGES]> {
    let engine = Engine::new();
    let db = engine.datastore();
    engine.record_calls();
    let mut phases = Vec::new();
    for steps in [0..EARLIER, EARLIER..EARLIER + LATEST] {
        for n in steps {
            step(&db, n).await?;
        }
        let calls = engine.take_calls();
        let written: Vec<_> = calls.iter().flat_map(writes).collect();
        phases.push(match written.is_empty() {
            true => calls.iter().flat_map(reads).collect(),
            false => written,
        });
    }
    let (stored, latest) = (Vec::from_iter(BTreeSet::from_iter(&phases[0])), &phases[1]);
    let mut shares = [0.0; RANGES];
    for position in latest {
        let range = stored.partition_point(|it| *it < position) * RANGES / (stored.len() + 1);
        shares[range] += 1.0 / latest.len() as f64;
    }
    Ok(shares)
}

/// Prints one line, and returns the busiest range's share.
fn draw(form: &str, label: &str, shares: &[f64; RANGES]) -> f64 {
    let bars = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let bar = |share: &f64| bars[((share * 32.0).ceil() as usize).min(8)];
    let (chart, busiest) =
        (String::from_iter(shares.iter().map(bar)), shares.iter().copied().fold(0.0, f64::max));
    println!("  {form:<10} {label:<22} |{chart}| busiest {:5.1}%", 100.0 * busiest);
    busiest
}

/// A place in an index, or else in the order of keys, as text that sorts as the service does.
type Position = String;

fn writes(call: &Call) -> Vec<Position> {
    if call.rpc() != Rpc::Commit {
        return Vec::new();
    }
    let request = pb::CommitRequest::decode(call.request()).expect("the client's own request");
    let position = |mutation: pb::Mutation| match mutation.operation? {
        Operation::Delete(key) => of_key(key),
        Operation::Insert(entity) | Operation::Update(entity) | Operation::Upsert(entity) => {
            let indexed = entity.properties.into_values().find(|it| !it.exclude_from_indexes);
            match indexed.and_then(|value| value.value_type) {
                Some(ValueType::StringValue(text)) => Some(text),
                Some(ValueType::TimestampValue(at)) => {
                    Some(format!("{:020}{:09}", at.seconds, at.nanos))
                }
                _ => of_key(entity.key?),
            }
        }
    };
    request.mutations.into_iter().filter_map(position).collect()
}

fn reads(call: &Call) -> Vec<Position> {
    let request = pb::LookupRequest::decode(call.request()).expect("the client's own request");
    request.keys.into_iter().filter_map(of_key).collect()
}

/// A counter's receipts are in a kind of their own, under random keys, and are left out.
fn of_key(mut key: pb::Key) -> Option<Position> {
    let element = key.path.pop().filter(|element| element.kind != "TypedDatastoreReceipt")?;
    Some(match element.id_type? {
        IdType::Id(id) => format!("{} #{id:020}", element.kind),
        IdType::Name(name) => format!("{} ~{name}", element.kind),
    })
}
