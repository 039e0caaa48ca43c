use std::time::SystemTime;

use prost::Message;
use tokio::time::{sleep, timeout};
use typed_datastore::jobs::Share;
use typed_datastore::memory::Engine;
use typed_datastore::scale::Ramp;
use typed_datastore::{Clock, Datastore, Entity, ErrorKind, Rpc};

use super::{Item, NarrowSession, Session, all_of, session, stored_sessions};
use crate::support::{Fixture, ValueType, embedded, kind_of, minutes, ms, pb, unindexed, value};

async fn fill(db: &Datastore, numbers: std::ops::Range<usize>, until: SystemTime) {
    db.put_all(numbers.map(|at| (session(at), Session { until }))).await.unwrap();
}

fn on_clock(engine: &Engine, time: SystemTime) -> Datastore {
    Datastore::builder("in-memory").clock(Clock::running_from(time)).in_memory(engine).unwrap()
}

#[tokio::test]
async fn the_service_says_what_has_expired_and_the_data_how_many_shards_there_are() {
    let fixture = Fixture::new().await;
    let now = fixture.db.service_time().await.unwrap();
    let [slow, fast] = [now - minutes(60), now + minutes(600)].map(Clock::stopped_at);
    let db = fixture.client(|it| it.clock(slow)).await;
    fill(&db, 0..150, now - minutes(1)).await;
    fill(&db, 150..200, now + minutes(30)).await;

    let hasty = fixture.client(|it| it.clock(fast)).await;
    let job = hasty.sweep::<NarrowSession>().batch_size(4);
    let progress = tokio::spawn(all_of(job.progress()));
    let summary = tokio::spawn(job.into_future()).await.unwrap().unwrap();
    assert_eq!((summary.rows, summary.changed, summary.ranges), (150, 150, 16));
    assert_eq!(progress.await.unwrap().last().unwrap().total, Some(150));
    assert_eq!(stored_sessions(&db).await, 50);
    assert_eq!(hasty.sweep::<Session>().await.unwrap().rows, 0);
    assert_eq!(kind_of(db.sweep::<Item>().await), ErrorKind::Misuse);
}

#[tokio::test(start_paused = true)]
async fn a_life_extended_after_the_sweeper_read_it_is_spared() {
    let (_, db) = embedded();
    fill(&db, 0..40, db.clock().now()).await;
    let extend = async {
        sleep(ms(100)).await;
        let all = db.including_expired();
        let kept = all.query::<Session>().page(10, None).await?.items;
        all.update_all(kept.iter().map(|it| it.key()), |it| it.until += minutes(5)).await
    };
    let job = db.sweep::<Session>().ramp(Ramp::new().up_to(1).unwrap());
    let (summary, _) = tokio::try_join!(job.into_future(), extend).unwrap();
    assert_eq!((summary.changed, summary.spared), (30, 10));
    assert_eq!(stored_sessions(&db).await, 10);
    sleep(minutes(5)).await;
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 10);
}

#[tokio::test]
async fn a_life_extended_behind_the_index_is_spared_and_one_that_does_not_decode_is_not() {
    #[derive(Entity)]
    #[datastore(kind = "Session")]
    struct Stricter {
        #[datastore(expires)]
        until: SystemTime,
        user: String,
    }

    let fixture = Fixture::new().await;
    let (db, key) = (&fixture.db, session(0));
    fill(db, 0..2, db.clock().now()).await;
    let index = fixture.get_raw(&key).await.remove("~expiry~until").unwrap();
    let later = unindexed(value(ValueType::TimestampValue((db.clock().now() + minutes(9)).into())));
    fixture.put_raw(&key, [("until", later), ("~expiry~until", index)]).await;

    let summary = db.sweep::<Stricter>().await.unwrap();
    assert_eq!((summary.changed, summary.spared), (1, 1));
    assert!(db.get(&key).await.unwrap().is_some());
}

/// The lower bounds of the recorded queries that read a shard, less their prefixes.
fn starts(engine: &Engine) -> Vec<String> {
    let start = |request: pb::RunQueryRequest| {
        use pb::filter::FilterType::{CompositeFilter, PropertyFilter};
        let pb::run_query_request::QueryType::Query(query) = request.query_type? else {
            return None;
        };
        let CompositeFilter(mut both) = query.filter?.filter_type? else { return None };
        let PropertyFilter(lower) = both.filters.remove(0).filter_type? else { return None };
        let ValueType::StringValue(bound) = lower.value?.value_type? else { return None };
        Some(bound.get(2..)?.to_owned())
    };
    let calls = engine.take_calls().into_iter().filter(|call| call.rpc() == Rpc::RunQuery);
    calls.filter_map(|call| start(pb::RunQueryRequest::decode(call.request()).unwrap())).collect()
}

#[tokio::test(start_paused = true)]
async fn a_swept_range_rests_and_then_gives_up_stragglers_of_any_age() {
    let (engine, db) = embedded();
    fill(&db, 0..100, db.clock().now() + minutes(100_000)).await;
    fill(&db, 100..150, db.clock().now()).await;
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 50);

    let long_ago = db.clock().now() - minutes(1_000_000);
    fill(&on_clock(&engine, long_ago), 200..210, long_ago).await;
    engine.record_calls();
    let mut last = String::new();
    for _ in 0..5 {
        sleep(minutes(11)).await;
        // With a true clock, a time long past is indexed at the write, ahead of the sweeper.
        fill(&db, 300..303, long_ago).await;
        assert_eq!(db.sweep::<Session>().await.unwrap().changed, 3);
        let starts = starts(&engine);
        assert!(starts.len() == 16 && starts.iter().all(|start| *start > last), "{starts:?}");
        last = starts.into_iter().max().unwrap();
    }
    sleep(minutes(11)).await;
    fill(&db, 300..303, long_ago).await;
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 3 + 10);

    // Where nothing else expires, they go when the last deletions have rested.
    fill(&on_clock(&engine, long_ago), 200..210, long_ago).await;
    sleep(minutes(59)).await;
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 0);
    sleep(minutes(2)).await;
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 10);
    assert_eq!(stored_sessions(&db).await, 100);
}

#[tokio::test(start_paused = true)]
async fn an_idle_tenant_costs_few_reads_and_no_write_and_is_paced() {
    let (engine, db) = embedded();
    for tenant in 0..10 {
        let tenant = db.namespace(&format!("tenant-{tenant}")).unwrap();
        fill(&tenant, 0..60, db.clock().now() + minutes(100_000)).await;
        fill(&tenant, 60..70, db.clock().now()).await;
    }
    assert_eq!(db.sweep::<Session>().all_namespaces().await.unwrap().changed, 100);
    for wait in [1, 30, 45, 600] {
        sleep(minutes(wait)).await;
        let (before, start) = (engine.usage(), tokio::time::Instant::now());
        let job = db.sweep::<Session>().all_namespaces().ramp(Ramp::new().up_to(10).unwrap());
        assert_eq!(job.await.unwrap().rows, 0);
        let used = engine.usage() - before;
        assert!(used.reads <= 10 * 19 && used.writes + used.deletes == 0, "{used:?}");
        assert!(start.elapsed() >= ms(100) * (used.reads as u32 - 15), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_sweep_resumes_past_what_it_deleted() {
    let (engine, db) = embedded();
    let until = db.clock().now();
    db.put_all((0..200).map(|at| (session(at).cast().unwrap(), NarrowSession { until })))
        .await
        .unwrap();
    engine.set_latency(ms(10));
    assert!(timeout(ms(200), db.sweep::<Session>().batch_size(10)).await.is_err());
    engine.record_calls();
    assert!(db.sweep::<Session>().await.unwrap().changed < 200);
    assert!(starts(&engine).iter().all(|start| !start.is_empty()));
    assert_eq!(stored_sessions(&db).await, 0);
}

#[tokio::test(start_paused = true)]
async fn tasks_share_the_shards_of_every_namespace() {
    let (_, db) = embedded();
    let tenants =
        [db.default_namespace(), db.namespace("a"), db.namespace("b")].map(Result::unwrap);
    for tenant in &tenants {
        fill(tenant, 0..100, db.clock().now()).await;
    }
    let mut deleted = 0;
    for index in 0..3 {
        let job = db.sweep::<Session>().all_namespaces().share(Share::new(index, 3).unwrap());
        let summary = job.await.unwrap();
        assert!((60..140).contains(&summary.changed), "{summary:?}");
        deleted += summary.changed;
    }
    assert_eq!(deleted, 300);
}
