//! A sharded index gives the rows of a plain one, while its count of shards changes.

use std::fmt::Debug;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use typed_datastore::markers::{Indexed, Queryable, Sharded};
use typed_datastore::{Datastore, Entity, Field, Key, Property, Query, Stored};
use uuid::Uuid;

use crate::paging::pages;
use crate::support::*;

const ROWS: i64 = 24;
const NUMBERS: [i64; 7] = [i64::MIN, -256, -1, 0, 15, 16, i64::MAX];
const TEXTS: [&str; 12] =
    ["", "\0", "a", "a\0", "a ", "a!", "a\"", "a\"a", "a#", "a~", "ab", "a\u{10ffff}"];

fn number(rng: &mut Rng) -> Option<i64> {
    NUMBERS.get(rng.usize(..=NUMBERS.len())).copied()
}

fn time(rng: &mut Rng) -> SystemTime {
    let distance = Duration::from_nanos([0, 1, 999, 1000, 1 << 60][rng.usize(..5)]);
    if rng.bool() { UNIX_EPOCH + distance } else { UNIX_EPOCH - distance }
}

fn text(rng: &mut Rng) -> String {
    TEXTS[rng.usize(..TEXTS.len())].to_owned()
}

fn uuid(rng: &mut Rng) -> Uuid {
    Uuid::from_u128([0, 9, 10, 1 << 127, u128::MAX][rng.usize(..5)])
}

/// One kind at several counts. Each value is there twice, sharded and plain.
macro_rules! models {
    ($($model:ident $shards:literal),*) => {$(
        #[derive(Entity, Debug, Clone)]
        #[datastore(kind = "Twin")]
        struct $model {
            #[datastore(index(sharded = $shards))]
            number: Option<i64>,
            #[datastore(index(sharded = $shards))]
            time: SystemTime,
            #[datastore(index(sharded = $shards))]
            text: String,
            #[datastore(index(sharded = $shards))]
            uuid: Uuid,
            #[datastore(index)]
            plain_number: Option<i64>,
            #[datastore(index(unsharded))]
            plain_time: SystemTime,
            #[datastore(index)]
            plain_text: String,
            #[datastore(index)]
            plain_uuid: Uuid,
        }

        impl $model {
            /// Writes these rows. A row's values follow from its ID and `edition`.
            async fn write(db: &Datastore, ids: &[i64], edition: u64) {
                let writes = db.writes();
                for &id in ids {
                    let rng = &mut Rng::with_seed(100 * edition + id as u64);
                    let (number, time, text, uuid) = (number(rng), time(rng), text(rng), uuid(rng));
                    let row = Self {
                        plain_number: number,
                        plain_time: time,
                        plain_text: text.clone(),
                        plain_uuid: uuid,
                        number,
                        time,
                        text,
                        uuid,
                    };
                    writes.put(&Key::from_id(id).unwrap(), &row).unwrap();
                }
                db.commit(writes).await.unwrap();
            }
        }
    )*};
}

models!(Single 1, Twin 3, Wide 7);

/// Has code with one count or another write about half of the rows.
async fn rewrite(db: &Datastore, rng: &mut Rng, edition: u64) {
    let ids: Vec<_> = (1..=ROWS).filter(|_| rng.bool()).collect();
    match rng.u8(..3) {
        0 => Single::write(db, &ids, edition).await,
        1 => Twin::write(db, &ids, edition).await,
        _ => Wide::write(db, &ids, edition).await,
    }
}

fn query<V: Property, I: Queryable>(
    db: &Datastore,
    field: &Field<Twin, V, I>,
    draw: fn(&mut Rng) -> V,
    mut rng: Rng,
) -> Query<Twin> {
    let mut query = db.query().order(if rng.bool() { field.asc() } else { field.desc() });
    for _ in 0..rng.choice([0, 1, 1, 2]).unwrap() {
        let value = draw(&mut rng);
        query = query.filter(match rng.u8(..5) {
            0 => field.eq(value),
            1 => field.lt(value),
            2 => field.le(value),
            3 => field.gt(value),
            _ => field.ge(value),
        });
    }
    query
}

/// The rows as groups of ties, each a sorted list of IDs.
fn ties<V: PartialEq>(rows: &[Stored<Twin>], value: fn(&Twin) -> &V) -> Vec<Vec<Option<i64>>> {
    let ids = |group: &[Stored<Twin>]| {
        let mut ids: Vec<_> = group.iter().map(|row| row.key().id()).collect();
        ids.sort();
        ids
    };
    rows.chunk_by(|a, b| value(a) == value(b)).map(ids).collect()
}

async fn compare<V: Property + PartialEq + Debug>(
    (sharded, plain): (Field<Twin, V, Sharded>, Field<Twin, V, Indexed>),
    draw: fn(&mut Rng) -> V,
    value: fn(&Twin) -> &V,
) {
    let (db, rng) = (db().await, &mut Rng::with_seed(7));
    Twin::write(&db, &Vec::from_iter(1..=ROWS), 0).await;
    for size in 1..=ROWS as usize + 1 {
        // New values, and then the same for all rows, so that a further write only moves shards.
        let edition = size as u64;
        Wide::write(&db, &Vec::from_iter(1..=ROWS), edition).await;
        rewrite(&db, rng, edition).await;
        let shape = rng.fork();
        let expected = collect(query(&db, &plain, draw, shape.clone()).stream()).await;
        let query = query(&db, &sharded, draw, shape);

        let (mut found, mut token) = (Vec::new(), None);
        loop {
            let (page, ()) =
                tokio::join!(query.page(size, token.as_ref()), rewrite(&db, rng, edition));
            let page = page.unwrap();
            assert_eq!(page.items.len(), size.min(expected.len() - found.len()));
            found.extend(page.items);
            token = page.next;
            assert_eq!(token.is_some(), found.len() < expected.len());
            if token.is_none() {
                break;
            }
        }
        assert_eq!(ties(&found, value), ties(&expected, value), "pages of {size}");
        let keys = collect(query.clone().keys().stream()).await;
        assert!(keys.iter().eq(found.iter().map(|row| row.key())), "ties keep their order");
        let (count, ()) = tokio::join!(query.count(), rewrite(&db, rng, edition));
        assert_eq!(count.unwrap(), expected.len() as u64);
    }
}

#[tokio::test]
async fn integers() {
    let f = Twin::fields();
    compare((f.number(), f.plain_number()), number, |row| &row.number).await;
}

#[tokio::test]
async fn times() {
    let f = Twin::fields();
    compare((f.time(), f.plain_time()), time, |row| &row.time).await;
}

#[tokio::test]
async fn strings() {
    let f = Twin::fields();
    compare((f.text(), f.plain_text()), text, |row| &row.text).await;
}

#[tokio::test]
async fn uuids() {
    let f = Twin::fields();
    compare((f.uuid(), f.plain_uuid()), uuid, |row| &row.uuid).await;
}

#[tokio::test]
async fn prefixes() {
    let (db, f) = (db().await, Twin::fields());
    Twin::write(&db, &Vec::from_iter(1..=60), 0).await;
    let all = collect(db.query::<Twin>().order(f.plain_text().asc()).stream()).await;
    for prefix in TEXTS {
        let found = pages(&db.query::<Twin>().filter(f.text().starts_with(prefix)), 25).await;
        let expected = all.iter().map(|row| &row.text).filter(|text| text.starts_with(prefix));
        assert!(found.iter().flatten().map(|row| &row.text).eq(expected), "{prefix:?}");
    }
}
