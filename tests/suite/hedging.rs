//! Reads that are sent again because they are slow.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};
use typed_datastore::credentials::anonymous;
use typed_datastore::memory::{Engine, Fault};
use typed_datastore::{Builder, Code, Datastore, Entity, Error, ErrorKind, Key, Rpc};

use crate::support::mock::{Call, Mock, Options, Reply};
use crate::support::*;

const ROUND_TRIP: Duration = ms(5);
const SLOW: Fault = Fault::Delay(SECOND);
/// How many reads of one size the client times before it hedges any.
const WARM_UP: usize = 64;

#[derive(Entity, Debug)]
struct Note {
    #[datastore(index)]
    rank: i64,
}

fn key(number: usize) -> Key<Note> {
    Key::from_id(number as i64 + 1).unwrap()
}

/// A client that hedges, of a database with twenty notes.
async fn hedging() -> (Engine, Datastore) {
    let engine = engine_with_seed(0);
    let db = Datastore::builder("demo").hedge_reads(true).in_memory(&engine).unwrap();
    db.put_all((0..20).map(|at| (key(at), Note { rank: at as i64 }))).await.unwrap();
    engine.set_latency(ROUND_TRIP);
    (engine, db)
}

async fn repeat<T>(times: usize, read: impl AsyncFn() -> Result<T, Error>) {
    for _ in 0..times {
        read().await.unwrap();
    }
}

/// The same, ready to hedge a get, and with credit for any read of these tests.
async fn warm() -> (Engine, Datastore) {
    let (engine, db) = hedging().await;
    repeat(WARM_UP, async || db.get(&key(0)).await).await;
    repeat(2, async || db.get_all((0..1000).map(key)).await).await;
    (engine, db)
}

/// On tokio's paused clock.
async fn time<T>(read: impl Future<Output = Result<T, Error>>) -> Duration {
    let start = Instant::now();
    read.await.unwrap();
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn the_slowest_gets_in_a_thousand_are_twenty_times_faster() {
    let (engine, db) = warm().await;
    engine.inject_randomly_from(0.01, [SLOW]);
    // They come in bursts, so the lookups that they share are of many sizes.
    let mut random = fastrand::Rng::with_seed(1);
    let mut gets = Vec::new();
    for number in 0..10_000 {
        if random.bool() {
            sleep(ms(random.u64(1..4))).await;
        }
        let db = db.clone();
        gets.push(tokio::spawn(async move { time(db.get(&key(number))).await }));
    }
    let mut times = try_join_all(gets).await.unwrap();
    times.sort();
    assert_eq!(times[5000], ROUND_TRIP);
    assert!(2 * ROUND_TRIP < times[9990] && times[9990] <= SECOND / 20, "{:?}", &times[9980..]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_not_slow_is_sent_once() {
    let (engine, db) = warm().await;
    let (db, meter) = db.metered();
    engine.inject_times(Rpc::Lookup, Fault::Delay(ms(3)), 100);
    repeat(200, async || db.get(&key(0)).await).await;
    assert_eq!((meter.cost().rpcs, meter.cost().hedges, meter.cost().reads), (200, 0, 200));
}

#[tokio::test(start_paused = true)]
async fn each_meter_is_charged_what_a_shared_hedge_cost_it() {
    let (engine, db) = warm().await;
    let ((one, of_one), (two, of_two)) = (db.metered(), db.metered());
    let before = engine.usage();
    engine.inject(Rpc::Lookup, Fault::LoseReply);
    let lone = key(0);
    let both = async { tokio::try_join!(one.get(&lone), two.get_all([key(1), key(2)])) };
    assert!(time(both).await < ms(20));

    assert_eq!((engine.usage() - before).reads, 6);
    for (cost, reads) in [(of_one.cost(), 2), (of_two.cost(), 4)] {
        assert_eq!((cost.rpcs, cost.hedges, cost.retries, cost.reads), (2, 1, 0, reads));
    }
}

#[tokio::test(start_paused = true)]
async fn a_get_sees_a_write_that_returned_while_an_earlier_one_was_hedged() {
    let (engine, db) = warm().await;
    let rank = async || db.get(&key(0)).await.unwrap().unwrap().rank;
    for (pause, new) in (0..16).zip(100..) {
        engine.inject(Rpc::Lookup, Fault::LoseReply);
        let write_and_read = async {
            sleep(ms(pause)).await;
            db.put(&key(0), &Note { rank: new }).await.unwrap();
            rank().await
        };
        assert_eq!(tokio::join!(rank(), write_and_read).1, new);
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_answer_is_taken_and_a_failed_hedge_changes_nothing() {
    let (engine, db) = warm().await;
    let (db, meter) = db.metered();
    let failure = Fault::FailBefore(Code::PermissionDenied);
    for (of_hedge, reads) in [(SLOW, 2), (failure, 1)] {
        engine.inject(Rpc::Lookup, Fault::Delay(ms(50))).inject(Rpc::Lookup, of_hedge);
        assert_eq!(time(db.get(&key(0))).await, ms(50) + ROUND_TRIP);
        let cost = meter.take();
        assert_eq!((cost.hedges, cost.retries, cost.reads), (1, 0, reads));
    }
}

#[tokio::test(start_paused = true)]
async fn queries_with_a_limit_are_hedged_and_streams_are_not() {
    let (engine, db) = warm().await;
    let (db, meter) = db.metered();
    let query = db.query::<Note>().order(Note::fields().rank().asc());
    let stream = async |query: &typed_datastore::Query<Note>| Ok(collect(query.stream()).await);
    repeat(WARM_UP, async || query.fetch(5).await).await;
    repeat(WARM_UP, async || query.fetch(1000).await).await;
    repeat(40, async || db.get_all((0..1000).map(key)).await).await;

    meter.take();
    engine.inject(Rpc::RunQuery, Fault::LoseReply);
    let before = engine.usage();
    let page = query.page(5, None).await.unwrap();
    assert_eq!(Vec::from_iter(page.items.iter().map(|it| it.rank)), [0, 1, 2, 3, 4]);
    assert_eq!((meter.cost().hedges, meter.cost().reads), (1, (engine.usage() - before).reads));
    assert_eq!(query.page(5, page.next.as_ref()).await.unwrap().items[0].rank, 5);

    engine.inject(Rpc::RunQuery, SLOW);
    assert!(time(stream(&query.clone().limit(5))).await < ms(20));
    repeat(1, async || db.get_all((0..1000).map(key)).await).await;
    engine.inject(Rpc::RunQuery, SLOW);
    assert!(time(stream(&query)).await > SECOND);
    engine.inject(Rpc::RunQuery, SLOW);
    assert!(time(query.fetch(1000)).await < ms(20));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_hedged_in_a_transaction_or_unless_asked_for() {
    let (engine, db) = warm().await;
    let key = key(0);
    engine.inject(Rpc::Lookup, SLOW);
    assert!(time(db.transaction(async |tx| tx.get(&key).await)).await > SECOND);
    engine.inject(Rpc::Lookup, SLOW);
    assert!(time(db.read_only_transaction(async |tx| tx.get(&key).await)).await > SECOND);

    let plain = engine.datastore();
    repeat(2 * WARM_UP, async || plain.get(&key).await).await;
    engine.inject(Rpc::Lookup, SLOW);
    assert!(time(plain.get(&key)).await > SECOND);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_hedged_for_a_while_after_push_back() {
    let (engine, db) = warm().await;
    engine.inject(Rpc::Commit, Fault::FailBefore(Code::ResourceExhausted));
    db.put(&key(0), &Note { rank: 0 }).await.unwrap();
    engine.inject(Rpc::Lookup, SLOW);
    assert!(time(db.get(&key(0))).await > SECOND);

    sleep(10 * SECOND).await;
    engine.inject(Rpc::Lookup, SLOW);
    assert!(time(db.get(&key(0))).await < ms(20));
}

/// Only the rare, large reads are slow, so a budget of RPCs would let them all be hedged.
#[tokio::test(start_paused = true)]
async fn extra_reads_stay_under_three_percent() {
    let (engine, db) = hedging().await;
    let (db, meter) = db.metered();
    let get_many = async |count| db.get_all((0..count).map(key)).await;
    repeat(WARM_UP, async || get_many(16).await).await;
    for _ in 0..20 {
        repeat(40, async || get_many(16).await).await;
        engine.inject(Rpc::Lookup, Fault::Delay(ms(100)));
        get_many(63).await.unwrap();
    }
    // And then everything is.
    engine.inject_times(Rpc::Lookup, Fault::Delay(ms(100)), usize::MAX);
    try_join_all((0..50).map(|_| get_many(16))).await.unwrap();
    repeat(50, async || get_many(16).await).await;

    let wanted = 16 * (WARM_UP as u64 + 20 * 40 + 50) + 20 * 63;
    let extra = meter.cost().reads - wanted;
    assert!(2 * wanted < 100 * extra && 100 * extra < 3 * wanted, "{extra} of {wanted}");
}

/// Has the open connection fall silent, and reads. It returns the outcome and the hedges.
async fn read_past_silence(
    tls: bool,
    timeout: Duration,
    choose: fn(Builder) -> Builder,
) -> (Result<(), ErrorKind>, u64) {
    let engine = Engine::new();
    let serve = move |call: Call| {
        let engine = engine.clone();
        async move { Reply::Message(engine.raw(Rpc::Lookup, &call.message).await.unwrap().into()) }
    };
    let mock = Mock::start_with(Options { tls, ..Options::default() }, serve).await;
    let mut builder = Datastore::builder("demo").endpoint(mock.url()).max_connections(1);
    if let Some(certificate) = mock.certificate() {
        builder =
            builder.root_certificate(certificate).credentials(anonymous::Builder::new().build());
    }
    let (db, meter) = choose(builder).connect().await.unwrap().metered();
    repeat(WARM_UP, async || db.get(&key(0)).await).await;
    assert_eq!(mock.connections(), 1);

    mock.go_silent();
    let read = db.with_timeout(timeout).get(&key(0)).await;
    assert_eq!((meter.cost().retries, mock.connections() as u64), (0, 1 + meter.cost().hedges));
    (read.map(drop).map_err(|error| error.kind()), meter.cost().hedges)
}

#[tokio::test]
async fn a_hedge_takes_another_connection_and_is_the_default_only_with_tls() {
    let (hedged, unhedged) = ((Ok(()), 1), (Err(ErrorKind::Timeout), 0));
    assert_eq!(read_past_silence(true, MINUTE, |it| it).await, hedged);
    assert_eq!(read_past_silence(false, MINUTE, |it| it.hedge_reads(true)).await, hedged);
    assert_eq!(read_past_silence(true, ms(200), |it| it.hedge_reads(false)).await, unhedged);
    assert_eq!(read_past_silence(false, ms(200), |it| it).await, unhedged);
}
