//! Entities shared with Google's own clients, in both directions. `tests/interop/run` installs the
//! clients and runs these tests, which are part of the suite's binary.
//!
//! A client's `write` step stores "theirs". We edit it through a model that declares little, and
//! store "ours" through one that declares all. Its `check` step then reads and queries both, and
//! edits "ours".

mod ndb;
mod ndb_cache;

use std::fmt::Debug;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{Entity, GeoPoint, Key, Property, Root, key};

use crate::existing_data::*;

/// The command for a script, with the project as its first argument.
fn command(script: &str, fixture: &Fixture) -> Command {
    assert!(emulator_host().is_some(), "these tests need an emulator: use tests/interop/run");
    let program = if script.ends_with(".js") { "node/node" } else { "python/bin/python" };
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let mut command = Command::new(format!("{root}/target/peers/{program}"));
    command
        .args([&format!("{root}/tests/interop/{script}"), fixture.db.project()])
        .env("NODE_PATH", format!("{root}/target/peers/node/node_modules"))
        .envs([("NO_GCE_CHECK", "true"), ("METADATA_SERVER_DETECTION", "none")]);
    command
}

/// Runs one step of a script, and returns what it printed.
fn run(script: &str, fixture: &Fixture, arguments: &[&str]) -> String {
    let output =
        command(script, fixture).args(arguments).output().expect("the clients are installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Has the client write, and returns the key from its key string, which ours must equal.
async fn theirs<T: Entity + PartialEq + Debug>(
    script: &str,
    fixture: &Fixture,
    location_prefix: Option<&str>,
    sample: &T,
) -> Key<T> {
    let link = run(script, fixture, &["write"]);
    let key = fixture.db.parse_key(&link).unwrap();
    assert_eq!(fixture.db.app_engine_key(&key, location_prefix).unwrap(), link);
    assert_eq!(&*fixture.db.get(&key).await.unwrap().unwrap(), sample);
    key
}

/// Asserts that an edit of the score changes nothing else, flags and meanings included.
async fn edit_score<T: Entity>(fixture: &Fixture, key: Key<T>, edit: impl FnMut(&mut T)) {
    let mut expected = fixture.get_raw(&key).await;
    expected.insert("score".into(), int(2));
    fixture.db.update(&key, edit).await.unwrap();
    assert_same(&fixture.get_raw(&key).await, &expected);
}

/// Stores `sample`, has the client check everything and edit it, and returns the result.
async fn ours<T: Root>(script: &str, fixture: &Fixture, sample: T) -> T {
    let (db, key) = (&fixture.db, Key::from_name("ours").unwrap());
    db.insert(&key, sample).await.unwrap();
    run(script, fixture, &["check", &db.app_engine_key(&key, None).unwrap()]);
    db.get(&key).await.unwrap().unwrap().into_inner()
}

#[derive(Entity)]
struct Owner {}

#[derive(Entity, Debug, PartialEq)]
#[datastore(shared)]
struct Thing {
    #[datastore(index)]
    score: i64,
    #[datastore(index)]
    name: String,
    #[datastore(unindexed)]
    body: String,
    #[datastore(index)]
    ratio: f64,
    #[datastore(index)]
    done: bool,
    #[datastore(index)]
    nothing: Option<i64>,
    #[datastore(unindexed)]
    data: Vec<u8>,
    #[datastore(index)]
    at: SystemTime,
    #[datastore(index)]
    place: GeoPoint,
    #[datastore(index)]
    owner: Key<Owner>,
    #[datastore(index)]
    tags: Vec<String>,
    #[datastore(index)]
    empty: Vec<i64>,
    #[datastore(index)]
    home: Place,
    #[datastore(index)]
    visits: Vec<Place>,
}

#[derive(Property, Debug, PartialEq)]
#[datastore(shared)]
struct Place {
    #[datastore(index)]
    city: String,
    #[datastore(unindexed)]
    note: String,
}

#[derive(Property)]
#[datastore(shared)]
struct City {
    #[datastore(index)]
    city: String,
}

#[derive(Entity)]
#[datastore(shared, kind = "Thing")]
struct PartOfThing {
    #[datastore(index)]
    score: i64,
    #[datastore(index)]
    ratio: f64,
    #[datastore(index)]
    visits: Vec<City>,
}

fn at() -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(1_577_934_245_678)
}

fn thing(score: i64) -> Thing {
    let place = |city: &str| Place { city: city.into(), note: "n".into() };
    Thing {
        score,
        name: "naïve".into(),
        body: long(),
        ratio: 2.0,
        done: true,
        nothing: None,
        data: vec![0, 255],
        at: at(),
        place: GeoPoint { latitude: 1.5, longitude: -2.5 },
        owner: key!(Owner, 7),
        tags: vec!["a".into(), "b".into()],
        empty: Vec::new(),
        home: place("Oslo"),
        visits: vec![place("Rome"), place("Bern")],
    }
}

async fn share_things(script: &str) {
    let fixture = Fixture::new().await;
    let key = theirs(script, &fixture, Some("s~"), &thing(1)).await;
    edit_score::<PartOfThing>(&fixture, key.cast().unwrap(), |it| it.score = 2).await;
    assert_eq!(ours(script, &fixture, thing(1)).await, thing(3));

    let f = Thing::fields();
    let filters = [f.ratio().eq(2.0), f.ratio().gt(1.5), f.at().eq(at()), f.tags().contains("b")];
    for filter in filters.into_iter().chain([f.home().fields().city().eq("Oslo")]) {
        assert_eq!(fixture.db.query::<Thing>().filter(filter).count().await.unwrap(), 2);
    }
}

#[tokio::test]
#[ignore = "needs Google's clients: use tests/interop/run"]
async fn python() {
    share_things("with_datastore.py").await;
}

#[tokio::test]
#[ignore = "needs Google's clients: use tests/interop/run"]
async fn node() {
    share_things("with_node.js").await;
}
