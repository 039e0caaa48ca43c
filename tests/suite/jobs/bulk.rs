use crate::support::engine_with_seed;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::StreamExt;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use typed_datastore::jobs::{BulkWrite, Change, Job, Share};
use typed_datastore::memory::{Code, Engine, Fault};
use typed_datastore::scale::Ramp;
use typed_datastore::{Datastore, Entity, ErrorKind, Key, Rpc};

use super::{Item, all_of, item};
use crate::support::mock::{Mock, Reply};
use crate::support::{ValueType, collect, db, embedded, kind_of, minutes, ms, pb};

/// The numbers of the items that each recorded commit puts.
fn commits(engine: &Engine) -> Vec<Vec<i64>> {
    let number = |mutation: pb::Mutation| match mutation.operation? {
        pb::mutation::Operation::Upsert(mut it) => match it.properties.remove("number")?.value_type
        {
            Some(ValueType::IntegerValue(number)) => Some(number),
            _ => None,
        },
        _ => None,
    };
    let calls = engine.take_calls().into_iter().filter(|call| call.rpc() == Rpc::Commit);
    let requests = calls.map(|call| pb::CommitRequest::decode(call.request()).unwrap());
    let numbers = requests.map(|it| Vec::from_iter(it.mutations.into_iter().filter_map(number)));
    numbers.filter(|numbers| !numbers.is_empty()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn puts_and_deletes_are_stored_with_progress() {
    let db = db().await;
    let handle = db.clone();
    let spawned = tokio::spawn(async move {
        let numbers = Vec::from_iter(0..600);
        let job = handle.bulk_write(numbers.iter().map(|number| item(*number)));
        let progress = all_of(job.progress());
        let (summary, progress) = tokio::join!(job.into_future(), progress);
        assert_eq!(summary.unwrap().changed, 600);
        assert!(progress.iter().all(|it| it.total == Some(600)));
        assert_eq!(progress.last().unwrap().done, 600);
        handle.bulk_write((5..600).map(|number| Change::<Item>::Delete(item(number).0))).await
    });
    spawned.await.unwrap().unwrap();
    let left = collect(db.query::<Item>().keys().stream()).await;
    assert_eq!(left, Vec::from_iter((0..5).map(|number| item(number).0)));
}

#[tokio::test(start_paused = true)]
async fn sorted_input_is_shuffled_within_the_window_and_read_no_further_ahead() {
    let (engine, db) = embedded();
    engine.set_latency(ms(10)).record_calls();
    let lead = AtomicU64::new(0);
    let input = (0..4000).map(item).inspect(|(_, item)| {
        lead.fetch_max((item.number as u64).saturating_sub(engine.usage().writes), SeqCst);
    });
    db.bulk_write(input).window(1000).parallel(1).await.unwrap();
    assert!(lead.into_inner() <= 1000);

    let order = commits(&engine).concat();
    assert_eq!(order.len(), 4000);
    assert!(order.iter().enumerate().all(|(at, number)| at as i64 / 1000 == number / 1000));
    let rises = order.windows(2).filter(|pair| pair[0] < pair[1]).count();
    assert!((1800..2200).contains(&rises), "{rises}");
}

#[tokio::test(start_paused = true)]
async fn each_key_keeps_its_order_under_faults() {
    for seed in 0..3 {
        let (engine, mut rng) = (engine_with_seed(seed), fastrand::Rng::with_seed(seed));
        let db = engine.datastore().with_timeout(minutes(60));
        engine.set_latency(ms(10)).inject_randomly(0.2);
        let mut model = BTreeMap::new();
        let changes = (0..1500).map(|number| {
            let key = item(rng.i64(0..300)).0;
            model.remove(&key);
            if rng.u8(0..4) == 0 {
                return Change::Delete(key);
            }
            model.insert(key.clone(), number);
            Change::Put(key, item(number).1)
        });
        assert_eq!(db.bulk_write(changes).window(200).await.unwrap().changed, 1500);
        engine.clear_faults();
        // Long enough for any late attempt to land.
        sleep(minutes(10)).await;
        let stored = collect(db.query::<Item>().stream()).await;
        let stored = BTreeMap::from_iter(stored.iter().map(|it| (it.key().clone(), it.number)));
        assert_eq!(stored, model, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn lost_replies_are_ridden_out() {
    let (engine, db) = embedded();
    db.bulk_write([item(0)]).await.unwrap();
    engine.inject(Rpc::Commit, Fault::LoseReply).record_calls();
    assert_eq!(db.bulk_write((0..10).map(item)).await.unwrap().changed, 10);
    assert_eq!(commits(&engine).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn batches_grow_while_the_service_is_fast_and_shrink_when_it_is_slow() {
    let sizes = async |latency, items| {
        let (engine, db) = embedded();
        engine.set_latency(latency).record_calls();
        db.bulk_write((0..items).map(item)).parallel(1).await.unwrap();
        Vec::from_iter(commits(&engine).iter().map(Vec::len))
    };
    assert_eq!(sizes(ms(10), 1050).await, [50, 500, 500]);
    let slow = sizes(ms(6000), 200).await;
    assert!(slow.is_sorted_by(|a, b| a >= b) && slow.contains(&5), "{slow:?}");
}

#[tokio::test(start_paused = true)]
async fn the_ramp_is_off_on_the_engine_until_it_is_asked_for() {
    let (_, db) = embedded();
    let seconds = async |job: Job<BulkWrite<'static, Item>>| {
        let start = Instant::now();
        job.await.unwrap();
        start.elapsed().as_secs_f64()
    };
    let job = || db.bulk_write((0..1050).map(item));
    assert_eq!(seconds(job()).await, 0.0);
    assert!((1.99..2.1).contains(&seconds(job().ramp(Ramp::new())).await));
    let quarter = job().ramp(Ramp::new()).share(Share::new(0, 4).unwrap());
    assert!((8.2..8.5).contains(&seconds(quarter).await));
}

#[tokio::test]
async fn the_ramp_is_on_for_a_hosted_service() {
    let engine = Engine::new();
    let mock = Mock::start(move |call| {
        let engine = engine.clone();
        let rpc = [Rpc::Commit, Rpc::Lookup]
            .into_iter()
            .find(|rpc| call.method.ends_with(&format!("{rpc:?}")));
        let rpc = rpc.unwrap_or(Rpc::RunQuery);
        async move { Reply::Message(engine.raw(rpc, &call.message).await.unwrap().into()) }
    });
    let mock = mock.await;
    let db = Datastore::builder("hosted").endpoint(mock.url()).connect().await.unwrap();
    let start = Instant::now();
    db.bulk_write((0..300).map(item)).await.unwrap();
    assert!(start.elapsed() >= ms(490));
}

#[tokio::test(start_paused = true)]
async fn the_ramp_slows_when_the_service_pushes_back_though_no_write_fails() {
    let ((engine, db), ramp) = (embedded(), Ramp::new());
    engine.inject(Rpc::Commit, Fault::FailBefore(Code::ResourceExhausted));
    db.bulk_write((0..1000).map(item)).ramp(ramp.clone()).await.unwrap();
    assert_eq!(ramp.rate(), 250.0);
}

#[derive(Entity, Debug)]
struct Note {
    #[datastore(index)]
    text: String,
}

/// Every hundredth is too long to index.
fn notes(count: usize) -> impl Iterator<Item = (Key<Note>, Note)> {
    (1..=count).map(|at| {
        let text = "x".repeat(if at % 100 == 0 { 2000 } else { 1 });
        (Key::from_name(at.to_string()).unwrap(), Note { text })
    })
}

#[tokio::test]
async fn each_failure_is_handed_back_and_the_rest_is_stored() {
    let db = db().await;
    let failures: Vec<_> = db.bulk_write(notes(300)).failures().unwrap().collect().await;
    let mut names = Vec::from_iter(failures.iter().map(|it| it.change.key().name().unwrap()));
    names.sort_unstable();
    assert_eq!(names, ["100", "200", "300"]);
    assert!(failures.iter().all(|it| it.error.kind() == ErrorKind::InvalidValue));
    assert_eq!(collect(db.query::<Note>().keys().stream()).await.len(), 297);
}

#[tokio::test(start_paused = true)]
async fn an_awaited_job_stops_at_a_failure_and_says_how_much_is_stored() {
    let (engine, db) = embedded();
    let error = db.bulk_write(notes(usize::MAX)).window(100).parallel(2).await.unwrap_err();
    let stored = db.query::<Note>().count().await.unwrap();
    assert_eq!((error.kind(), error.key().unwrap().name()), (ErrorKind::PartlyStored, Some("100")));
    assert!(error.to_string().contains(&format!("with {stored} stored")), "{error}");

    assert_eq!(kind_of(db.read_only().bulk_write(notes(1)).await), ErrorKind::ReadOnly);
    assert_eq!(kind_of(db.bulk_write(notes(1)).window(0).await), ErrorKind::Config);
    engine.stall();
    assert_eq!(kind_of(db.bulk_write(notes(1)).await), ErrorKind::OutcomeUnknown);
}

#[tokio::test(start_paused = true)]
async fn a_slow_stream_does_not_wait_for_a_full_window() {
    let (_, db) = embedded();
    let trickle = futures::stream::iter([item(1)]).chain(futures::stream::pending());
    assert!(timeout(ms(1100), db.bulk_write_stream(trickle)).await.is_err());
    assert!(db.get(&item(1).0).await.unwrap().is_some());
}

/// Tokio interrupts a busy task at any await, which here is that for a place in the client's queue.
#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_order_when_the_queue_is_full_and_the_task_is_busy() {
    #[derive(Entity)]
    struct Blob {
        number: usize,
        bytes: Vec<u8>,
    }

    let (engine, db) = embedded();
    let large = (0..4).map(|_| {
        db.put_all((0..5).map(|number| (Key::random(), Blob { number, bytes: vec![0; 900_000] })))
    });
    let mut large = futures::future::try_join_all(large);
    engine.stall();
    assert!(timeout(ms(1), &mut large).await.is_err());

    let key = Key::random();
    let input = (0..=7).map(|number| (key.clone(), Blob { number, bytes: Vec::new() }));
    let input = futures::stream::iter(input).chain(futures::stream::poll_fn(|cx| {
        while std::pin::pin!(tokio::task::consume_budget()).poll(cx).is_ready() {}
        std::task::Poll::Ready(None)
    }));
    let resume = async {
        sleep(ms(10)).await;
        engine.resume();
        large.await
    };
    tokio::try_join!(db.bulk_write_stream(input).window(1).into_future(), resume).unwrap();
    assert_eq!(db.get(&key).await.unwrap().unwrap().number, 7);
}

#[derive(Entity)]
struct Large {
    text: String,
}

#[tokio::test(start_paused = true)]
async fn seeing_to_a_failure_holds_up_neither_the_client_nor_a_shared_ramp() {
    let ((engine, db), ramp) = (embedded(), Ramp::new());
    engine.set_latency(ms(10));
    let large = |n: usize| {
        (Key::digest(&n.to_string()), Large { text: "x".repeat(if n == 0 { 2 << 20 } else { 10 }) })
    };
    let job = db.bulk_write((0..1000).map(large)).window(1).ramp(ramp.clone());
    let mut failures = job.failures().unwrap();
    let failure = failures.next().await.unwrap();

    timeout(minutes(1), ramp.acquire(1)).await.unwrap();
    db.put(failure.change.key(), &Large { text: "dead letter".into() }).await.unwrap();
    assert!(failures.next().await.is_none());
    assert_eq!(db.query::<Large>().count().await.unwrap(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_reported_while_the_input_is_idle() {
    let (_, db) = embedded();
    let bad = (Key::digest("bad"), Large { text: "x".repeat(2 << 20) });
    let input = futures::stream::iter([bad]).chain(futures::stream::pending());
    let ended = timeout(minutes(1), db.bulk_write_stream(input)).await.unwrap();
    assert_eq!(kind_of(ended), ErrorKind::InvalidValue);
}

#[tokio::test]
async fn a_bulk_insert_loads_a_shared_kind_and_overwrites_nothing() {
    #[derive(Entity, Debug)]
    #[datastore(shared)]
    struct Price {
        #[datastore(unindexed)]
        cents: i64,
    }

    let db = db().await;
    let price = |at: i64, cents| (Key::from_name(format!("price-{at}")).unwrap(), Price { cents });
    assert_eq!(db.bulk_insert((0..3).map(|at| price(at, 1))).await.unwrap().changed, 3);
    let failures = db.bulk_insert((0..100).map(|at| price(at, 2))).failures().unwrap();
    let failures: Vec<_> = failures.collect().await;
    assert_eq!(failures.len(), 3);
    for failure in failures {
        assert_eq!(failure.error.kind(), ErrorKind::AlreadyExists);
        assert!(matches!(failure.change, Change::Insert { value: Price { cents: 2 }, .. }));
    }
    let stored = collect(db.query::<Price>().stream()).await;
    assert_eq!(stored.iter().map(|it| it.cents).sum::<i64>(), 3 + 97 * 2);
}

#[tokio::test]
async fn a_bulk_insert_takes_the_place_of_what_has_expired() {
    let (_, db) = embedded();
    let (key, now) = (super::session(0), db.clock().now());
    db.put(&key, &super::Session { until: now - minutes(1) }).await.unwrap();
    let insert = || db.bulk_insert([(key.clone(), super::Session { until: now + minutes(1) })]);
    assert_eq!(insert().await.unwrap().changed, 1);
    assert_eq!(kind_of(insert().await), ErrorKind::AlreadyExists);
}
