//! What each failure is reported as, and what is retried.

use typed_datastore::WriteStatus;

use super::*;

pub const UNCLEAR: [Fault; 6] = [
    Fault::CutConnection,
    Fault::LoseReply,
    Fault::LoseRequest,
    Fault::ApplyLate(SECOND),
    Fault::FailAfter(Code::Internal),
    Fault::FailBefore(Code::Unavailable),
];

/// The ways to take account 0 from 0 to 1, and then two that add an account of 1.
pub const WRITES: usize = 7;
const CREATE: usize = 6;

pub async fn write(db: &Datastore, way: usize) -> Result<()> {
    match way {
        0 => add(db, 0, 1).await,
        1 => put(db, 0, 1).await,
        2 => deposit(db, 0, 1).await,
        3 => db.transform(&key(0), [Account::fields().balance().increment(1)]).await.map(drop),
        4 => db.transaction(async |tx| tx.put(&key(0), &account(1))).await,
        5 => db.insert(&key(1), account(1)).await.map(drop),
        _ => db.create(account(1)).await.map(drop),
    }
}

pub async fn total(db: &Datastore) -> i64 {
    collect(db.query::<Account>().stream()).await.iter().map(|it| it.balance).sum()
}

#[tokio::test(start_paused = true)]
async fn an_unclear_write_with_no_version_check_is_sent_once_and_names_its_key() {
    for (fault, way) in UNCLEAR.into_iter().flat_map(|it| (1..WRITES).map(move |way| (it, way))) {
        let (engine, db) = opened().await;
        engine.inject(Rpc::Commit, fault);
        if way == CREATE {
            // It would look for itself.
            engine.inject(Rpc::Lookup, Fault::FailBefore(Code::PermissionDenied));
        }
        let error = write(&db, way).await.unwrap_err();
        assert_eq!((error.kind(), commits(&engine).len()), (ErrorKind::OutcomeUnknown, 1));
        let found = db.get(&error.key().unwrap().cast::<Account>().unwrap()).await.unwrap();
        if fault == Fault::CutConnection {
            assert_eq!(found.unwrap().balance, 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_version_checked_write_is_resent_and_never_lands_twice() {
    for fault in UNCLEAR {
        let (engine, db) = opened().await;
        engine.inject(Rpc::Commit, fault);
        let had_landed =
            matches!(fault, Fault::CutConnection | Fault::LoseReply | Fault::FailAfter(_));
        let kind = add(&db, 0, 1).await.err().map(|error| error.kind());
        assert_eq!(kind, had_landed.then_some(ErrorKind::OutcomeUnknown), "{fault:?}");
        sleep(5 * SECOND).await;
        assert_eq!(balance(&db, 0).await, Some(1));
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_never_sent_or_was_clearly_refused_is_retried() {
    let refusals = [Code::Aborted, Code::ResourceExhausted, Code::Unauthenticated];
    for fault in refusals.map(Fault::FailBefore).into_iter().chain([Fault::ConnectionRefused]) {
        for way in 0..WRITES {
            let (engine, db) = opened().await;
            engine.inject(Rpc::Commit, fault);
            write(&db, way).await.unwrap();
            assert_eq!(total(&db).await, 1, "{fault:?} {way}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_refusal_is_a_definite_error_within_the_calls_time() {
    for (fault, kind) in [
        (Fault::ConnectionRefused, ErrorKind::Unavailable),
        (Fault::FailBefore(Code::PermissionDenied), ErrorKind::PermissionDenied),
        (Fault::FailBefore(Code::Unauthenticated), ErrorKind::Unauthenticated),
        (Fault::FailBefore(Code::ResourceExhausted), ErrorKind::Exhausted),
        (Fault::FailBefore(Code::InvalidArgument), ErrorKind::Rejected),
    ] {
        for (way, exactly_once) in (0..WRITES).flat_map(|way| [(way, false), (way, true)]) {
            let ((engine, db), start) = (opened().await, Instant::now());
            let db = if exactly_once { db.exactly_once() } else { db };
            engine.inject_times(Rpc::Commit, fault, 1_000);
            assert_eq!(kind_of(write(&db.with_timeout(SECOND), way).await), kind, "{way}");
            assert!(start.elapsed() <= SECOND && total(&db).await == 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loose_commit_that_was_refused_may_have_applied_in_part() {
    let entities = || (1..4).map(|n| (key(n), account(n)));
    let (engine, db) = opened().await;
    engine.inject(Rpc::Commit, Fault::ApplyPrefix { mutations: 1, code: Code::Aborted });
    db.put_all(entities()).await.unwrap();
    assert_eq!(total(&db).await, 6);

    let (engine, db) = opened().await;
    engine.inject(Rpc::Commit, Fault::ApplyPrefix { mutations: 1, code: Code::ResourceExhausted });
    engine.inject(Rpc::Commit, Fault::FailBefore(Code::PermissionDenied));
    let error = db.put_all(entities()).await.unwrap_err();
    assert_eq!((error.kind(), error.outcomes().len()), (ErrorKind::OutcomeUnknown, 3));
    assert!(error.outcomes().iter().all(|it| matches!(it.status, WriteStatus::Unknown(_))));
    assert_eq!((commits(&engine).len(), total(&db).await), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_loose_commit_whose_caller_was_refused_stored_nothing() {
    for (code, kind) in [
        (Code::PermissionDenied, ErrorKind::PermissionDenied),
        (Code::Unauthenticated, ErrorKind::Unauthenticated),
    ] {
        let (engine, db) = opened().await;
        engine.inject_times(Rpc::Commit, Fault::FailBefore(code), 1_000);
        let error = db.put_all((1..4).map(|n| (key(n), account(n)))).await.unwrap_err();
        assert_eq!((error.kind(), error.outcomes().len()), (kind, 3));
        assert!(error.outcomes().iter().all(|it| matches!(it.status, WriteStatus::NotStored(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_of_many_tells_the_three_outcomes_apart() {
    let (engine, db) = opened().await;
    for fault in [Fault::Defer, Fault::Defer, Fault::Defer, Fault::CutConnection] {
        engine.inject(Rpc::Commit, fault);
    }
    let error = db.insert_all((0..3).map(|n| (key(n), account(n)))).await.unwrap_err();
    let statuses: Vec<_> = error.outcomes().iter().map(|it| &it.status).collect();
    use WriteStatus::*;
    assert!(matches!(statuses[..], [NotStored(_), Stored, Unknown(_)]), "{statuses:?}");
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test(start_paused = true)]
async fn passing_faults_are_invisible_to_reads() {
    for fault in UNCLEAR.into_iter().chain([Fault::ConnectionRefused, Fault::Defer, Fault::Abort]) {
        let (engine, db) = opened().await;
        let times = if fault == Fault::FailAfter(Code::Internal) { 1 } else { 2 };
        for rpc in [Rpc::Lookup, Rpc::RunQuery, Rpc::RunAggregationQuery, Rpc::AllocateIds] {
            engine.inject_times(rpc, fault, times);
        }
        assert_eq!(balance(&db, 0).await, Some(0));
        assert_eq!(collect(db.query::<Account>().stream()).await.len(), 1);
        // Silence cannot be told from a slow aggregation, whose one attempt has all of the time.
        let is_silent =
            matches!(fault, Fault::LoseRequest | Fault::LoseReply | Fault::ApplyLate(_));
        let counted = db.query::<Account>().count().await.map_err(|error| error.kind());
        assert_eq!(counted, if is_silent { Err(ErrorKind::Timeout) } else { Ok(1) });
        db.create(account(1)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_internal_error_is_retried_once() {
    let (engine, db) = opened().await;
    engine.inject_times(Rpc::Lookup, Fault::FailBefore(Code::Internal), 9);
    assert_eq!(kind_of(db.get(&key(0)).await), ErrorKind::Internal);
    assert_eq!(rpcs(&engine).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_budget_bounds_the_retries_of_an_outage() {
    const CALLS: i64 = 100;
    let policy = RetryPolicy {
        timeout: 10 * SECOND,
        retries_per_second: 1.0,
        retries_per_success: 0.0,
        ..RetryPolicy::default()
    };
    for (way, rpc, code) in [
        ("get", Rpc::Lookup, Code::Unavailable),
        ("transaction", Rpc::Commit, Code::ResourceExhausted),
        ("exactly once", Rpc::Commit, Code::Unavailable),
    ] {
        let engine = Engine::new();
        let db = &Datastore::builder("test").retry(policy.clone()).in_memory(&engine).unwrap();
        engine.inject_times(rpc, Fault::FailBefore(code), usize::MAX);
        let call = async |n| {
            sleep(20 * MILLISECOND * n as u32).await;
            match way {
                "get" => db.get(&key(n)).await.map(drop),
                "exactly once" => put(&db.exactly_once(), n, 1).await,
                _ => db.transaction(async |tx| tx.get(&key(n)).await.and(tx.delete(&key(n)))).await,
            }
        };
        assert!(join_all((0..CALLS).map(call)).await.iter().all(Result::is_err));
        let retries = engine.count(rpc) as i64 - CALLS;
        assert!((100..=112).contains(&retries), "{way}: {retries}");
    }
}

#[test]
fn a_policy_that_cannot_work_is_refused() {
    let policy = RetryPolicy { retries_per_second: f64::NAN, ..RetryPolicy::default() };
    let built = Datastore::builder("test").retry(policy).in_memory(&Engine::new());
    assert_eq!(kind_of(built), ErrorKind::Config);
}
