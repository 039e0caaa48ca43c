//! Real NDB, with its cache on, races this library on the Firestore emulator.
//!
//! Each side adds to its own field of the same entities. When one of our writes has returned, its
//! value goes to Redis as that entity's floor, which NDB looks up before each of its reads.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use futures::future::join_all;
use redis::Commands;
use serde::Deserialize;
use typed_datastore::{Builder, ErrorKind, RetryPolicy};

use super::*;
use crate::interop::command;
use crate::support::proxy::{Odds, Proxy};

/// Set for the process that is to be killed, to its project and the URL of Redis.
const VICTIM: &str = "NDB_CACHE_VICTIM";

const CALM: i64 = 1;
const CUT: i64 = 2;
const CUT_WITH_RECEIPTS: i64 = 3;
const KILLED: i64 = 4;
const ALL: [i64; 4] = [CALM, CUT, CUT_WITH_RECEIPTS, KILLED];
const WRITES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Setting {
    On,
    Off,
}

impl Setting {
    fn apply(self, builder: Builder, url: &str) -> Builder {
        if self == Self::On { builder.ndb_cache(url) } else { builder }
    }
}

/// What NDB saw.
#[derive(Debug, Deserialize)]
struct Seen {
    reads: u32,
    hits: u32,
    stale_reads: u32,
    writes: u32,
    /// The entities on which NDB stored an old value over ours.
    #[serde(default)]
    overwritten: u32,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

fn floor(id: i64) -> String {
    format!("floor:{id}")
}

async fn add_one(db: &Datastore, redis_url: &str, id: i64) {
    match db.update(&tally(id), |it| it.ours += 1).await {
        Ok(stored) => redis::Client::open(redis_url).unwrap().set(floor(id), stored.ours).unwrap(),
        Err(error) => assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}"),
    }
}

/// Every other write waits until NDB has cached the entity, if it can. The rest race its filling.
async fn keep_adding(db: &Datastore, redis: &Redis, id: i64) {
    let cached = &cache_key(db, &tally(id));
    let is_cached = || redis.get(cached).is_some_and(|value| value.starts_with('\n'));
    for _ in 0..WRITES / 2 {
        until(|| is_cached() || redis.is_locked(cached)).await;
        add_one(db, &redis.url(), id).await;
        add_one(db, &redis.url(), id).await;
    }
}

/// Kills writers until one dies in the middle of a commit, which only its lock can show.
async fn kill_a_writer(db: &Datastore, redis: &Redis, setting: Setting) {
    let cached = &cache_key(db, &tally(KILLED));
    let written = || redis.ask::<Option<i64>>("GET", floor(KILLED)).unwrap_or(0);
    let is_midway = || setting == Setting::Off || redis.is_locked(cached);
    loop {
        let before = written();
        let victim = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", std::thread::current().name().unwrap()])
            .env(VICTIM, format!("{} {}", db.project(), redis.url()))
            .stdout(Stdio::null())
            .spawn();
        let victim = Process(victim.unwrap());
        until(|| written() >= before + 5 && is_midway()).await;
        drop(victim);
        if is_midway() {
            return;
        }
    }
}

async fn race(setting: Setting) -> Seen {
    if let Ok(victim) = std::env::var(VICTIM) {
        let (project, url) = victim.split_once(' ').unwrap();
        let builder = Datastore::builder(project).emulator(emulator_host().unwrap());
        let db = setting.apply(builder, url).connect().await.unwrap();
        loop {
            add_one(&db, url, KILLED).await;
        }
    }

    let (fixture, redis) = (Fixture::new().await, Redis::start());
    let mut ndb = command("with_ndb_cache.py", &fixture);
    let db = fixture.client(|builder| setting.apply(builder, &redis.url())).await;
    db.put_all(ALL.map(|id| (tally(id), Tally::default()))).await.unwrap();
    ndb.arg(redis.url()).args(ALL.map(|id| id.to_string()));
    let mut ndb = Process(ndb.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut answers = BufReader::new(ndb.0.stdout.take().unwrap()).lines();
    let mut next_step = || {
        writeln!(ndb.0.stdin.as_ref().unwrap()).unwrap();
        answers.next().expect("NDB is running").unwrap()
    };
    assert_eq!(next_step(), "racing");

    let to_datastore = Proxy::start(emulator_host().unwrap(), 1).await;
    let to_redis = Proxy::start(redis.address(), 2).await;
    let builder = Datastore::builder(db.project())
        .emulator(to_datastore.address().to_string())
        .retry(RetryPolicy { max_backoff: ms(50), ..RetryPolicy::default() });
    let builder = setting.apply(builder, &format!("redis://{}", to_redis.address()));
    let cut = builder.connect().await.unwrap();
    to_datastore.set_odds(Odds { cut: 0.04, ..Odds::default() });
    to_redis.set_odds(Odds { cut: 0.05, ..Odds::default() });

    let writers = [(db.clone(), CALM), (cut.exactly_once(), CUT_WITH_RECEIPTS), (cut, CUT)];
    let writes = join_all(writers.iter().map(|(db, id)| keep_adding(db, &redis, *id)));
    tokio::join!(writes, kill_a_writer(&db, &redis, setting));
    assert!(to_datastore.faults() > 0 && (setting == Setting::Off || to_redis.faults() > 0));

    // At rest, NDB's plain `get` and `put` must not undo a write either.
    assert_eq!(next_step(), "cached");
    let ours = db.update_all(ALL.map(tally), |it| it.ours += 1000).await.unwrap();
    let mut seen: Seen = serde_json::from_str(&next_step()).unwrap();
    let mut theirs = 0;
    for ours in ours {
        let stored = db.get(ours.key()).await.unwrap().unwrap();
        seen.overwritten += u32::from(stored.ours != ours.ours);
        theirs += stored.theirs;
    }
    println!("{seen:?}, {} + {} cuts", to_datastore.faults(), to_redis.faults());
    assert!(seen.hits > 0 && seen.reads > seen.hits && seen.writes > 0, "{seen:?}");
    assert_eq!(theirs, i64::from(seen.writes));
    seen
}

#[tokio::test]
#[ignore = "needs Google's clients and redis-server: use tests/interop/run"]
async fn ndb_never_reads_a_value_older_than_a_write_that_returned() {
    let seen = race(Setting::On).await;
    assert_eq!((seen.stale_reads, seen.overwritten), (0, 0), "{seen:?}");
}

#[tokio::test]
#[ignore = "needs Google's clients and redis-server: use tests/interop/run"]
async fn without_the_setting_ndb_reads_old_values_and_stores_them() {
    let seen = race(Setting::Off).await;
    assert!(seen.stale_reads > 0 && seen.overwritten > 0, "{seen:?}");
}
