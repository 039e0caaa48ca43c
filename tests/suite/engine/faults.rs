use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::*;

fn three() -> Vec<pb::Mutation> {
    (1..=3).map(|id| put(id, &[])).collect()
}

#[tokio::test(start_paused = true)]
async fn each_fault_applies_what_it_says() {
    use Code::{Aborted, DeadlineExceeded, Internal, Unavailable};
    // How many of three mutations are stored by a plain commit, and by an atomic one.
    let cases = [
        (Fault::ConnectionRefused, Some(Unavailable), [0, 0]),
        (Fault::FailBefore(Internal), Some(Internal), [0, 0]),
        (Fault::FailAfter(Internal), Some(Internal), [3, 3]),
        (Fault::FailAfter(Aborted), Some(Aborted), [3, 0]),
        (Fault::ApplyPrefix { mutations: 2, code: Internal }, Some(Internal), [2, 0]),
        (Fault::CutConnection, Some(Unavailable), [3, 3]),
        (Fault::LoseRequest, Some(DeadlineExceeded), [0, 0]),
        (Fault::LoseReply, Some(DeadlineExceeded), [3, 3]),
        (Fault::Delay(SECOND), None, [3, 3]),
        (Fault::Delay(TIMEOUT * 2), Some(DeadlineExceeded), [0, 0]),
        (Fault::Defer, None, [3, 3]),
        (Fault::Abort, Some(Aborted), [0, 0]),
    ];
    for (fault, outcome, stored) in cases {
        for (atomic, stored) in [false, true].into_iter().zip(stored) {
            let db = Db::default();
            db.inject(Rpc::Commit, fault);
            let reply =
                if atomic { db.atomically(three()).await } else { db.commit(three()).await };
            assert_eq!((code(reply), db.stored().await.len()), (outcome, stored), "{fault:?}");
            assert_eq!(code(db.commit(three()).await), None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_commit_lands_on_a_newer_one() {
    let db = Db::default();
    db.inject(Rpc::Commit, Fault::ApplyLate(SECOND));
    assert_eq!(code(db.commit(vec![put(1, &[("n", int(1))])]).await), Some(Code::DeadlineExceeded));
    db.commit(vec![put(1, &[("n", int(2))])]).await.unwrap();
    assert_eq!(db.get(1, "n").await, Some(int(2)));
    sleep(SECOND * 2).await;
    assert_eq!(db.get(1, "n").await, Some(int(1)));
}

#[tokio::test(start_paused = true)]
async fn an_abort_ends_a_transaction_and_a_lost_reply_leaves_one_open() {
    let db = Db::default();
    let id = db.begin().await;
    db.record_calls().inject(Rpc::Lookup, Fault::Abort).inject(Rpc::Lookup, Fault::LoseReply);
    assert_eq!(code(db.lookup([1], Some(Read::Transaction(id))).await), Some(Code::Aborted));
    assert_eq!(db.open_transactions(), 0);
    db.lookup([1], Some(Read::NewTransaction(Default::default()))).await.unwrap_err();
    assert_eq!(db.open_transactions(), 1);
    db.lookup([1], None).await.unwrap();
    let log =
        Vec::from_iter(db.take_calls().iter().map(|call| (call.fault(), call.reply().is_some())));
    assert_eq!(log, [(Some(Fault::Abort), false), (Some(Fault::LoseReply), false), (None, true)]);
    assert_eq!((db.count(Rpc::Lookup), db.total_count()), (3, 4));
}

#[tokio::test]
async fn lookups_defer_and_shuffle() {
    let db = Db::numbered(10).await;
    db.inject(Rpc::Lookup, Fault::Defer);
    assert_eq!(db.lookup([1], None).await.unwrap().deferred, [key(1)]);
    db.limit_lookups(4).shuffle_lookups(true);
    let reply = db.lookup(1..=10, None).await.unwrap();
    assert_eq!((reply.found.len(), reply.missing.len(), reply.deferred.len()), (4, 0, 6));
    assert_ne!(Vec::from_iter(reply.found.iter().map(id_of)), [1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn random_faults_follow_from_the_seed() {
    let outcomes = async |seed| {
        let db = Db(Engine::with_seed(seed));
        db.inject_randomly(0.2);
        let mut outcomes = Vec::new();
        for _ in 0..300 {
            outcomes.push(code(db.commit(three()).await));
        }
        db.clear_faults();
        assert_eq!(db.stored().await, [1, 2, 3]);
        outcomes
    };
    let first = outcomes(1).await;
    assert!((25..80).contains(&first.iter().flatten().count()));
    assert_eq!(first, outcomes(1).await);
    assert_ne!(first, outcomes(2).await);
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_latency_and_for_the_end_of_a_stall() {
    let db = Db::default();
    db.set_latency(Duration::from_millis(5));
    let start = Instant::now();
    db.stored().await;
    assert_eq!(start.elapsed(), Duration::from_millis(5));

    db.stall();
    assert_eq!(code(db.commit(vec![put(1, &[])]).await), Some(Code::DeadlineExceeded));
    let resume = async {
        sleep(SECOND).await;
        db.resume();
    };
    let (reply, ()) = tokio::join!(db.commit(vec![put(2, &[])]), resume);
    assert_eq!((code(reply), db.stored().await), (None, vec![2]));
}
