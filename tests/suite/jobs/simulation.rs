//! Jobs that are killed at random, among faults and other writers, against a model of the data.

use crate::support::engine_with_seed;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use typed_datastore::memory::Engine;
use typed_datastore::scale::Ramp;
use typed_datastore::{Clock, Datastore, Entity, ErrorKind, Key};

use super::{NarrowSession, Session, session};
use crate::support::{collect, minutes, ms};

const SEEDS: u64 = 4;
/// How far each writer's clock is off, in minutes.
const SKEWS: [i64; 4] = [0, -3, 10, -5000];

fn shifted(time: SystemTime, seconds: i64) -> SystemTime {
    let by = Duration::from_secs(seconds.unsigned_abs());
    if seconds < 0 { time - by } else { time + by }
}

/// A client that always learns its outcomes, so that the model is exact.
fn client(engine: &Engine, skew: i64) -> Datastore {
    let clock = Clock::running_from(shifted(engine.clock().now(), skew * 60));
    let db = Datastore::builder("in-memory").clock(clock).in_memory(engine).unwrap();
    db.exactly_once().including_expired().with_timeout(minutes(600))
}

/// Repeats a read that failed for a fault.
async fn read<T: Entity>(db: &Datastore, key: &Key<T>) -> Option<typed_datastore::Stored<T>> {
    loop {
        if let Ok(found) = db.get(key).await {
            return found;
        }
    }
}

#[derive(Entity)]
#[datastore(kind = "Post")]
struct OldPost {
    title: String,
    likes: i64,
    note: String,
    #[datastore(updated)]
    updated: SystemTime,
}

/// Code that runs beside the job, and repairs nothing itself.
#[derive(Entity)]
#[datastore(kind = "Post")]
struct Likes {
    likes: i64,
    note: String,
    #[datastore(updated)]
    updated: SystemTime,
}

#[derive(Entity)]
struct Post {
    #[datastore(index, alias = "title")]
    heading: String,
    #[datastore(index)]
    likes: i64,
    #[datastore(index, default)]
    hidden: bool,
    #[datastore(updated, index(sharded = 4))]
    updated: SystemTime,
}

type Posts = BTreeMap<Key<Likes>, (i64, String, SystemTime)>;

async fn edit_posts(db: Datastore, mut mine: Posts, mut rng: Rng, done: &Cell<bool>) -> Posts {
    while !done.get() && mine.len() > 50 {
        let key = mine.keys().nth(rng.usize(..mine.len())).unwrap().clone();
        if rng.u8(..8) == 0 {
            db.delete(&key).await.unwrap();
            mine.remove(&key);
            continue;
        }
        let mut post = read(&db, &key).await.unwrap();
        sleep(ms(if rng.u8(..10) == 0 { rng.u64(..20_000) } else { rng.u64(..200) })).await;
        (post.likes, post.note) = (post.likes + 1, rng.u32(..).to_string());
        match db.save(&mut post).await {
            Ok(()) => drop(mine.insert(key, (post.likes, post.note.clone(), post.updated))),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Conflict, "{error}"),
        }
    }
    mine
}

#[tokio::test(start_paused = true)]
async fn a_reindex_loses_no_edit_and_brings_nothing_back() {
    for seed in 0..SEEDS {
        let (engine, mut rng) = (engine_with_seed(seed), Rng::with_seed(seed));
        let (db, done) = (engine.datastore(), Cell::new(false));
        let old = (0..400).map(|at| OldPost {
            title: "hello".into(),
            likes: at,
            note: String::new(),
            updated: SystemTime::UNIX_EPOCH,
        });
        let old = db.create_all(old).await.unwrap();
        engine.set_latency(ms(20)).inject_randomly(0.1);

        let writers = old.chunks(100).zip(SKEWS).map(|(posts, skew)| {
            let mine = posts
                .iter()
                .map(|it| (it.key().cast().unwrap(), (it.likes, String::new(), it.updated)));
            edit_posts(client(&engine, skew), mine.collect(), rng.fork(), &done)
        });
        let writers = join_all(writers);
        let job = async {
            for kills in 0.. {
                let job = client(&engine, 7).reindex::<Post>("index-posts").batch_size(20);
                let job = job.ramp(Ramp::new().up_to(10).unwrap());
                if let Ok(Ok(summary)) = timeout(ms(rng.u64(..15_000)), job).await {
                    assert!(kills > 2 && summary.failed == 0, "{kills} kills, {summary:?}");
                    break;
                }
            }
            done.set(true);
        };
        let (model, ()) = tokio::join!(writers, job);
        let model = Posts::from_iter(model.into_iter().flatten());
        engine.clear_faults();
        sleep(minutes(30)).await;

        let stored = collect(db.query::<Likes>().stream()).await;
        let stored =
            stored.iter().map(|it| (it.key().clone(), (it.likes, it.note.clone(), it.updated)));
        assert_eq!(Posts::from_iter(stored), model, "seed {seed}");
        assert!(model.len() < 400 && model.values().any(|(_, note, _)| !note.is_empty()));
        let (report, f) = (db.audit::<Post>().await.unwrap(), Post::fields());
        assert!(report.is_clean(), "seed {seed}: {report}");
        let indexed = f.heading().eq("hello").and(f.hidden().eq(false));
        for filter in [indexed, f.likes().ge(0), f.updated().ge(SystemTime::UNIX_EPOCH)] {
            let found = collect(db.query::<Post>().filter(filter).keys().stream()).await;
            assert_eq!(found.len(), model.len(), "seed {seed}");
        }
    }
}

type Sessions = BTreeMap<Key<Session>, SystemTime>;

/// Writes, extends and deletes the sessions from `first` on, and checks that none ends early.
async fn use_sessions(engine: &Engine, first: usize, skew: i64, mut rng: Rng) -> Sessions {
    let (db, mut mine) = (client(engine, skew), Sessions::new());
    let assert_expired = |until: Option<SystemTime>| {
        assert!(until.is_none_or(|until| until <= engine.clock().now()), "a live session is gone");
    };
    for _ in 0..100 {
        let key = session(first + rng.usize(..20));
        let life = if rng.u8(..6) == 0 { 90 * 86_400 } else { rng.i64(-60..120) };
        let until = shifted(SystemTime::UNIX_EPOCH, seconds(db.clock().now()) + life);
        let found = read(&db, &key).await;
        if found.is_none() {
            assert_expired(mine.remove(&key));
        }
        // These are encoded, and so indexed, before the pause.
        let writes = db.writes();
        let written = match (found, rng.u8(..8)) {
            (_, 0) => writes.delete(&key).map(|()| None),
            (_, 1) => {
                writes.put(&key.cast().unwrap(), &NarrowSession { until }).map(|()| Some(until))
            }
            (None, _) => writes.put(&key, &Session { until }).map(|()| Some(until)),
            (Some(mut found), _) => {
                found.until = until;
                writes.save(&found).map(|()| Some(until))
            }
        };
        sleep(ms(if rng.u8(..10) == 0 { rng.u64(..600_000) } else { rng.u64(..5000) })).await;
        match (db.commit(writes).await, written.unwrap()) {
            (Ok(_), Some(until)) => drop(mine.insert(key, until)),
            (Ok(_), None) => drop(mine.remove(&key)),
            (Err(error), _) => {
                assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
                assert_expired(mine.remove(&key));
            }
        }
    }
    mine
}

fn seconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() as i64
}

#[tokio::test(start_paused = true)]
async fn sweepers_delete_all_that_expired_and_nothing_else() {
    let mut stragglers = 0;
    for seed in 0..SEEDS {
        let (engine, mut rng) = (engine_with_seed(seed), Rng::with_seed(seed));
        let (db, done) = (engine.datastore().including_expired(), Cell::new(false));
        engine.set_latency(ms(20)).inject_randomly(0.05);
        let sweeper = async |skew, mut rng: Rng| {
            while !done.get() {
                let job = client(&engine, skew).sweep::<Session>().batch_size(2);
                let job = job.ramp(Ramp::new().up_to(1).unwrap());
                let _killed_or_not = timeout(ms(rng.u64(..60_000)), job).await;
                sleep(ms(rng.u64(..300_000))).await;
            }
        };
        let sweepers = join_all([sweeper(600, rng.fork()), sweeper(-600, rng.fork())]);
        let writers = async {
            let writer = |(at, skew)| use_sessions(&engine, at * 100, skew, rng.fork());
            let model = join_all(SKEWS.into_iter().enumerate().map(writer)).await;
            done.set(true);
            Sessions::from_iter(model.into_iter().flatten())
        };
        let (mut model, _) = tokio::join!(writers, sweepers);
        engine.clear_faults();

        let stored = async || {
            let all = collect(db.query::<Session>().stream()).await;
            Sessions::from_iter(all.iter().map(|it| (it.key().clone(), it.until)))
        };
        model.retain(|_, until| *until > engine.clock().now() + minutes(1000));
        sleep(minutes(15)).await;
        db.sweep::<Session>().await.unwrap();
        stragglers += stored().await.len() - model.len();
        for _ in 0..8 {
            sleep(minutes(25)).await;
            db.sweep::<Session>().await.unwrap();
        }
        assert!(!model.is_empty());
        assert_eq!(stored().await, model, "seed {seed}");
    }
    assert!(stragglers > 0, "no entry fell behind, so that went untested");
}
