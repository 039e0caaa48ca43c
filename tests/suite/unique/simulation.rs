//! Racing clients under random faults. Afterwards the database's past states are read, to see that
//! no value ever had two owners, and that none was refused or stays blocked without one.
//!
//! `SIMULATION_SEEDS` is the number of seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use prost::Message;
use typed_datastore::memory::{Concurrency, Engine};
use typed_datastore::{Rpc, Stored};

use super::*;
use crate::support::*;

const CLIENTS: usize = 3;
const WORKERS_PER_CLIENT: usize = 2;
const CALLS_PER_WORKER: usize = 30;
const KEYS: i64 = 6;
const VALUES: i64 = 5;
const MICROSECOND: Duration = Duration::from_micros(1);

fn code(number: i64) -> String {
    format!("code {number}")
}

/// A call that was told that its code was taken.
struct Refusal {
    code: String,
    start: SystemTime,
    end: SystemTime,
}

#[derive(Debug, Default)]
struct Score {
    stored: usize,
    taken: usize,
    unknown: usize,
    states: usize,
}

/// One random call. Those that write a code of their own choosing write that of `value`.
async fn call(db: &Datastore, rng: &mut Rng, value: Booking) -> Result<()> {
    let at = key::<Booking>(rng.i64(1..=KEYS));
    let other = key::<Booking>(at.id().unwrap() % KEYS + 1);
    let f = Booking::fields();
    match rng.u8(..13) {
        0 => {
            let until = Some(db.clock().now() + SECOND);
            db.create(Booking { until, ..value }).await.map(drop)
        }
        1 => db.insert(&at, value).await.map(drop),
        2 => db.put(&at, &value).await.map(drop),
        3 => db.update_or_insert(&at, || value.clone(), |it| *it = value.clone()).await.map(drop),
        4 => db.transform(&at, [f.code().set(value.code)]).await.map(drop),
        5 => {
            let Some(mut stored) = db.get(&at).await? else { return Ok(()) };
            stored.code = value.code;
            db.save(&mut stored).await
        }
        6 => db.delete(&at).await,
        // With no model, it leaves its markers behind.
        7 => db.delete(&at.untyped()).await,
        8 => db.including_expired().update(&at, |it| it.until = value.until).await.map(drop),
        9 => {
            let writes = db.writes();
            writes.delete(&other)?;
            writes.put(&at, &value)?;
            db.commit(writes).await.map(drop)
        }
        10 => {
            let find_or_put = async |tx: &typed_datastore::Transaction| match tx
                .get_by(f.code(), &value.code)
                .await?
            {
                Some(found) => tx.delete(found.key()),
                None => tx.put(&at, &value),
            };
            db.transaction(find_or_put).await
        }
        _ => {
            let swap = async |tx: &typed_datastore::Transaction| {
                let [Some(one), Some(two)] = &mut tx.get_all([&at, &other]).await?[..] else {
                    return Ok(());
                };
                std::mem::swap(&mut one.code, &mut two.code);
                std::mem::swap(&mut one.seat, &mut two.seat);
                tx.save(one).and_then(|()| tx.save(two))
            };
            let swapped: Result<()> = db.transaction(swap).await;
            assert!(swapped.as_ref().err().is_none_or(|it| it.property().is_none()), "{swapped:?}");
            swapped
        }
    }
}

async fn work(db: Datastore, mut rng: Rng) -> (Score, Vec<Refusal>) {
    let mut score = Score::default();
    let mut refusals = Vec::new();
    for _ in 0..CALLS_PER_WORKER {
        let start = db.clock().now();
        let code = code(rng.i64(0..VALUES));
        let seat = rng.bool().then(|| rng.i64(0..VALUES));
        let until = rng.bool().then(|| start + ms(rng.u64(..1000)));
        match call(&db, &mut rng, Booking { seat, until, ..booking(&code) }).await {
            Ok(()) => score.stored += 1,
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => score.unknown += 1,
            Err(error) if error.property() == Some("code") => {
                score.taken += 1;
                refusals.push(Refusal { code, start, end: db.clock().now() + MILLISECOND });
            }
            Err(error) => {
                use ErrorKind::{AlreadyExists, Conflict, NotFound};
                let is_expected = matches!(error.kind(), AlreadyExists | Conflict | NotFound);
                assert!(is_expected || error.is_transient(), "{error:?}");
                assert!(
                    error.key().is_none_or(|key| key.kind() == "Booking") || error.is_transient()
                );
            }
        }
    }
    (score, refusals)
}

/// What was stored after each commit, expired or not. The times are those that replies gave, and
/// those that the entities show.
async fn past_states(
    engine: &Engine,
    db: &Datastore,
) -> BTreeMap<SystemTime, Vec<Stored<Booking>>> {
    let calls = engine.take_calls();
    let replies = calls.iter().filter(|call| call.rpc() == Rpc::Commit).filter_map(|it| it.reply());
    let times = replies.filter_map(|reply| pb::CommitResponse::decode(reply).ok()?.commit_time);
    let mut unread: BTreeSet<SystemTime> = times.map(|time| time.try_into().unwrap()).collect();
    unread.insert(db.clock().now());
    let mut states = BTreeMap::new();
    while let Some(time) = unread.pop_last() {
        let state = collect(db.at(time).including_expired().query::<Booking>().stream()).await;
        if let Some(written) = state.iter().filter_map(Stored::update_time).max() {
            unread.extend([written, written - MICROSECOND].into_iter().filter(|it| *it < time));
        }
        states.insert(time, state);
    }
    states
}

async fn simulate(seed: u64, total: &mut Score) {
    let engine = Engine::with_seed(seed);
    let mut rng = Rng::with_seed(seed);
    let db = engine.datastore();
    db.put(&key(1), &booking(&code(0))).await.unwrap();
    engine.set_concurrency([Concurrency::Pessimistic, Concurrency::Optimistic][seed as usize % 2]);
    engine.set_latency(ms(rng.u64(2..40))).shuffle_lookups(true).record_calls();
    engine.inject_randomly([0.02, 0.15][seed as usize / 2 % 2]);

    let mut workers = Vec::new();
    for client in 0..CLIENTS {
        let db = engine.datastore().with_timeout(5 * SECOND);
        let db = if client == 0 { db.exactly_once() } else { db };
        workers.extend((0..WORKERS_PER_CLIENT).map(|_| work(db.clone(), rng.fork())));
    }
    let ended = join_all(workers).await;
    engine.clear_faults().set_latency(Duration::ZERO);
    tokio::time::sleep(minutes(6)).await;

    let states = past_states(&engine, &db).await;
    for state in states.values() {
        let codes = Vec::from_iter(state.iter().filter_map(|it| it.code.as_ref()));
        let seats = Vec::from_iter(state.iter().filter_map(|it| it.seat));
        assert_eq!(BTreeSet::from_iter(&codes).len(), codes.len(), "seed {seed}: {state:?}");
        assert_eq!(BTreeSet::from_iter(&seats).len(), seats.len(), "seed {seed}: {state:?}");
    }
    total.states += states.len();
    for (score, refusals) in ended {
        total.stored += score.stored;
        total.taken += score.taken;
        total.unknown += score.unknown;
        for Refusal { code, start, end } in refusals {
            let during =
                states.range(..start).next_back().into_iter().chain(states.range(start..=end));
            let is_owner = |it: &Stored<Booking>| {
                it.code.as_ref() == Some(&code) && it.until.is_none_or(|until| until >= start)
            };
            let had_owner = during.flat_map(|(_, state)| state).any(is_owner);
            assert!(had_owner, "seed {seed}: {code} was refused with no living owner");
        }
    }

    let living = collect(db.query::<Booking>().stream()).await;
    for number in 0..VALUES {
        let code = code(number);
        let owner = living.iter().find(|it| it.code.as_ref() == Some(&code)).map(Stored::key);
        let found = db.get_by(Booking::fields().code(), &code).await.unwrap();
        assert_eq!(found.as_ref().map(Stored::key), owner, "seed {seed}: {code}");
        assert_eq!(db.create(booking(&code)).await.is_ok(), owner.is_none(), "seed {seed}: {code}");
        let is_free = living.iter().all(|it| it.seat != Some(number));
        let seated = db.create(Booking { code: None, seat: Some(number), ..booking("") }).await;
        assert_eq!(seated.is_ok(), is_free, "seed {seed}: seat {number}");
    }
}

#[test]
fn no_value_ever_has_two_owners_or_is_blocked_by_none() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(16, |text| text.parse().unwrap());
    let mut total = Score::default();
    for seed in 0..seeds {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(simulate(seed, &mut total));
    }
    println!("{total:?}");
    assert!(total.unknown > 0 && total.taken > 0 && total.stored > total.unknown, "{total:?}");
}
