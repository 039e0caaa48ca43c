//! Under overload and loss the client sends less, and the calls that can succeed do.

use typed_datastore::scale::Ramp;
use typed_datastore::{Kind, WriteStatus};

use super::*;

async fn receipts(engine: &Engine) -> u64 {
    let kind = Kind::new("TypedDatastoreReceipt").unwrap();
    engine.datastore().records(&kind).count().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn calls_with_different_timeouts_share_rpcs() {
    let (engine, db) = distant().await;
    let handles = [1, 2, 3, 4, 5].map(|seconds| db.with_timeout(seconds * SECOND));
    let call = async |n: i64| match &handles[n as usize % 5] {
        db if n % 2 == 0 => put(db, n, n).await,
        db => db.get(&key(n)).await.map(drop),
    };
    let ended = at_rate(10_000, 20_000, call).await;
    assert!(ended.iter().all(|(it, took)| it.is_ok() && *took <= 2 * ROUND_TRIP));
    assert!(engine.total_count() <= 4000, "{}", engine.total_count());
}

#[tokio::test(start_paused = true)]
async fn counters_keep_their_goodput_past_capacity() {
    let mut stored = Vec::new();
    for rate in [20, 30, 200] {
        let (engine, db) = distant().await;
        engine.set_capacity(100, 30 * SECOND);
        let db = db.with_timeout(2 * SECOND);
        let add = async |n: i64| db.counter(&format!("visits-{}", n % 400))?.add(1).await;
        let ended = at_rate(rate, 15 * rate, add).await;
        stored.push(ended.iter().filter(|(it, _)| it.is_ok()).count());
    }
    assert!(stored.iter().all(|count| count * 10 >= stored[0] * 9), "{stored:?}");
}

#[tokio::test(start_paused = true)]
async fn a_huge_call_does_not_fill_the_service_and_fail_hurried_ones() {
    for is_write in [true, false] {
        let (engine, db) = distant().await;
        engine.set_capacity(1000, 30 * SECOND);
        let hurried = db.with_timeout(3 * SECOND);
        let huge = async {
            if is_write {
                return db.put_all(accounts(10_000)).await;
            }
            db.get_all((0..10_000).map(key)).await.map(drop)
        };
        let small = async |n: i64| match n % 2 {
            0 => put(&hurried, 20_000 + n, n).await,
            _ => hurried.get(&key(0)).await.map(drop),
        };
        let (huge, small) = tokio::join!(biased; huge, at_rate(2, 16, small));
        huge.unwrap();
        assert!(small.iter().all(|(it, _)| it.is_ok()), "{small:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_of_a_slow_batch_ends_by_its_own_deadline() {
    let (engine, db) = distant().await;
    engine
        .inject(Rpc::Commit, Fault::Delay(3 * SECOND))
        .inject(Rpc::Lookup, Fault::Delay(3 * SECOND));
    let hurried = db.with_timeout(SECOND);
    let (read, edited) = (key(5), key(0));
    let ended = join_all([
        timed(put(&hurried, 1, 1)).boxed_local(),
        timed(put(&db, 2, 1)).boxed_local(),
        timed(hurried.get(&read).map(|it| it.map(drop))).boxed_local(),
        timed(db.get(&read).map(|it| it.map(drop))).boxed_local(),
    ]);
    let ends = |ended: Vec<(Result<()>, Duration)>| {
        Vec::from_iter(ended.into_iter().map(|(it, took)| (it.err().map(|it| it.kind()), took)))
    };
    let (unknown, late) = (Some(ErrorKind::OutcomeUnknown), Some(ErrorKind::Timeout));
    let served = (None, 3 * SECOND + ROUND_TRIP);
    assert_eq!(ends(ended.await), [(unknown, SECOND), served, (late, SECOND), served]);
    assert_eq!(rpcs(&engine).len(), 2);

    for (slow, kind, left) in [(Rpc::Lookup, late, 10), (Rpc::Commit, unknown, 21)] {
        engine.inject(slow, Fault::Delay(3 * SECOND));
        let ended = join_all([timed(add(&hurried, 0, 1)), timed(add(&db, 0, 10))]).await;
        assert_eq!(ends(ended), [(kind, SECOND), (None, 3 * SECOND + 2 * ROUND_TRIP)]);
        assert_eq!(db.get(&edited).await.unwrap().unwrap().balance, left);
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_commit_is_aborted_retries_keep_to_the_budget_and_ramps_back_off() {
    let engine = engine_with_seed(0);
    let ramp = Ramp::new().starting_at(100_000).unwrap();
    let db = Datastore::builder("p").ramp::<Account>(ramp.clone()).in_memory(&engine).unwrap();
    engine.set_latency(ROUND_TRIP).inject_times(Rpc::Commit, Fault::Abort, usize::MAX);

    let (written, took) = timed(db.put_all(accounts(10_000))).await;
    assert_eq!(kind_of(written), ErrorKind::Contention);
    assert!(engine.total_count() < 1000 && took <= MINUTE + SECOND, "{}", engine.total_count());
    assert!(ramp.rate() <= 100_000.0 / 16.0);

    let job_ramp = Ramp::new();
    let job = db.bulk_write(accounts(10_000)).ramp(job_ramp.clone());
    job.await.unwrap_err();
    assert!(job_ramp.rate() < 500.0);

    let before = engine.count(Rpc::Commit);
    assert!(join_all((0..200).map(|n| blind_deposit(&db, n))).await.iter().all(Result::is_err));
    let commits = engine.count(Rpc::Commit) - before;
    assert!(commits < 3500, "{commits}");
}

async fn blind_deposit(db: &Datastore, number: i64) -> Result<()> {
    let key = page_key(number);
    db.transaction(async |tx| tx.get(&key).await.and(tx.put(&key, &page(0)))).await
}

#[tokio::test(start_paused = true)]
async fn inserts_of_what_exists_take_few_rpcs_and_leave_no_receipts() {
    let (engine, db) = distant().await;
    db.put_all(accounts(10_000).filter(|(key, _)| key.id() != Some(777))).await.unwrap();
    db.close().await;
    for is_exact in [false, true] {
        let db = if is_exact { engine.datastore().exactly_once() } else { engine.datastore() };
        let before = engine.total_count();
        let error = db.insert_all(accounts(10_000)).await.unwrap_err();
        db.close().await;
        assert!(engine.total_count() - before < 80, "{}", engine.total_count() - before);
        for outcome in error.outcomes() {
            match &outcome.status {
                WriteStatus::NotStored(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists),
                status => {
                    assert!(matches!(status, WriteStatus::Stored) && outcome.key.id() == Some(777))
                }
            }
        }
        assert_eq!(error.kind() == ErrorKind::PartlyStored, !is_exact);
        assert_eq!(receipts(&engine).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_create_that_finds_itself_is_stored_and_one_that_does_not_is_never_sent_again() {
    for fault in faults::UNCLEAR {
        let (engine, db) = distant().await;
        engine.inject(Rpc::Commit, fault);
        match (fault, db.create(account(1)).await) {
            (Fault::CutConnection | Fault::LoseReply | Fault::FailAfter(_), created) => {
                let created = created.unwrap();
                assert_eq!(db.get(created.key()).await.unwrap(), Some(created));
            }
            (_, created) => assert_eq!(kind_of(created), ErrorKind::OutcomeUnknown),
        }
        assert_eq!(commits(&engine).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn large_commits_ride_out_unclear_attempts_unasked() {
    for fault in faults::UNCLEAR {
        let (engine, db) = distant().await;
        db.put_all(accounts(1500)).await.unwrap();
        let raise = |writes: &typed_datastore::Writes, count| {
            (0..count).try_for_each(|n| {
                writes.transform(&key(n), [Account::fields().balance().increment(1)])
            })
        };
        let commit = async |count| {
            let writes = db.writes();
            raise(&writes, count).unwrap();
            db.commit(writes).await
        };
        let strike = || engine.inject(Rpc::Commit, fault);

        strike();
        db.put_all(accounts(1500)).await.unwrap();
        strike();
        db.put_all((0..4).map(|n| (page_key(n), page(1_000_000)))).await.unwrap();
        strike();
        db.update_all((0..501).map(key), |it| it.balance += 1).await.unwrap();
        strike();
        commit(16).await.unwrap();
        strike();
        db.transaction(async |tx| tx.get(&key(20)).await.and(raise(tx, 16))).await.unwrap();
        sleep(5 * SECOND).await;
        assert_eq!(faults::total(&db).await, 501 + 16 + 16, "{fault:?}");

        strike();
        assert_eq!(kind_of(commit(15).await), ErrorKind::OutcomeUnknown);
    }
}

#[tokio::test(start_paused = true)]
async fn lost_requests_delay_no_other() {
    let (engine, db) = distant().await;
    engine.inject_randomly_from(0.05, [Fault::LoseRequest]);
    let ended = at_rate(2000, 16_000, async |n| put(&db, n, n).await).await;
    let stored: Vec<_> = ended.iter().filter(|(put, _)| put.is_ok()).collect();
    assert!(stored.len() >= 14_400 && stored.iter().all(|(_, took)| *took <= 2 * ROUND_TRIP));
}

#[tokio::test(start_paused = true)]
async fn one_lost_batch_on_a_quiet_client_delays_no_later_call() {
    let (engine, db) = distant().await;
    engine.inject(Rpc::Commit, Fault::LoseRequest);
    let db = db.with_timeout(2 * SECOND);
    let later = sleep(SECOND / 2).then(|()| time_of(put(&db, 200, 0)));
    let (lost, took) = tokio::join!(db.put_all(accounts(100)), later);
    assert_eq!((kind_of(lost), took), (ErrorKind::OutcomeUnknown, ROUND_TRIP));
}

#[tokio::test(start_paused = true)]
async fn writes_go_on_soon_after_an_outage_that_swallowed_all_that_was_in_flight() {
    let (engine, db) = distant().await;
    engine.inject_times(Rpc::Commit, Fault::LoseRequest, 64);
    let ended = at_rate(200, 1000, async |n| put(&db, n, n).await).await;
    assert!(ended[500..].iter().all(|(put, took)| put.is_ok() && *took <= 2 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn large_calls_behind_a_ramp_hold_up_no_other_kind() {
    let engine = engine_with_seed(0);
    let db = Datastore::builder("p").ramp::<Page>(Ramp::new()).in_memory(&engine).unwrap();
    engine.set_latency(ROUND_TRIP);
    let page = page(2000);
    let keys = |call: i64| (0..3000).map(move |n| page_key(3000 * call + n));
    let writes = join_all((0..6).map(|call| db.put_all(keys(call).map(|key| (key, &page)))));
    let reads = join_all((0..4).map(|call| db.get_all(keys(call))));
    let others = async {
        sleep(SECOND).await;
        at_rate(1, 20, async |n| put(&db, n, n).await.and(db.get(&key(n)).await)).await
    };
    let (written, read, others) = tokio::join!(writes, reads, others);
    assert!(written.iter().all(Result::is_ok) && read.iter().all(Result::is_ok));
    assert!(others.iter().all(|(it, took)| it.is_ok() && *took == 2 * ROUND_TRIP), "{others:?}");
}

#[tokio::test(start_paused = true)]
async fn updates_behind_a_ramp_hold_up_no_other_kind() {
    let engine = engine_with_seed(0);
    let ramp = Ramp::new().starting_at(20).unwrap();
    let db = Datastore::builder("p").ramp::<Page>(ramp).in_memory(&engine).unwrap();
    engine.set_latency(ROUND_TRIP);
    let update = async |n| db.update_or_insert(&page_key(n), || page(1), |_| {}).await;
    let (updated, others) =
        tokio::join!(at_rate(100, 200, update), at_rate(1, 10, async |n| put(&db, n, n).await));
    assert!(updated.iter().all(|(it, _)| it.is_ok()));
    assert!(others.iter().all(|(it, took)| it.is_ok() && *took <= 2 * ROUND_TRIP), "{others:?}");
}
