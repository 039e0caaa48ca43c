//! Locks, and a capacity.

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::*;

/// Begins a transaction that has read these entities.
async fn reading<const N: usize>(db: &Db, ids: [i64; N]) -> Vec<u8> {
    again(db, ids, &[]).await
}

async fn again<const N: usize>(db: &Db, ids: [i64; N], previous: &[u8]) -> Vec<u8> {
    use pb::transaction_options::{Mode, ReadWrite};
    let mode = Some(Mode::ReadWrite(ReadWrite { previous_transaction: previous.to_vec() }));
    let begin = Read::NewTransaction(pb::TransactionOptions { mode });
    db.lookup(ids, Some(begin)).await.unwrap().transaction
}

async fn waits<T>(request: impl Future<Output = T>) -> bool {
    timeout(SECOND, request).await.is_err()
}

fn set(id: i64, n: i64) -> Vec<pb::Mutation> {
    vec![put(id, &[("n", int(n))])]
}

#[tokio::test(start_paused = true)]
async fn a_write_waits_exactly_when_a_transaction_has_read_what_it_touches() {
    let row = |id, n, odd| put(id, &[("n", int(n)), ("odd", int(odd))]);
    let changes = [
        (row(2, 99, 0), true),
        (row(50, 99, 0), true),
        (row(4, 99, 0), false),
        (row(2, 2, 0), true),
        (delete(3), true),
        (row(60, 2, 1), true),
        (row(60, 2, 0), false),
        (row(60, 4, 1), false),
        (row(7, 0, 1), true),
        (delete(5), false),
    ];
    for (change, is_locked) in changes {
        let db = Db::numbered(9).await;
        let id = reading(&db, [2, 50]).await;
        let odd = query(vec![filter("odd", Op::Equal, int(1))], &["n"]);
        let two = pb::Query { limit: Some(2), ..odd };
        assert_eq!(db.ids_at(two.clone(), inside(&id)).await, [1, 3]);

        assert_eq!(waits(db.commit(vec![change.clone()])).await, is_locked, "{change:?}");
        assert_eq!(db.ids_at(two, inside(&id)).await, [1, 3]);
        db.finish(&id, vec![put(70, &[])]).await.unwrap();
        assert_eq!(db.open_transactions(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_waited_land_in_order_after_the_holder_even_if_their_callers_left() {
    let db = Db::numbered(2).await;
    let id = reading(&db, [1]).await;
    assert!(waits(db.commit([set(1, 10), set(2, 10)].concat())).await);
    assert!(waits(db.atomically(set(2, 20))).await, "the first commit holds the other key");
    assert_eq!(db.get(1, "n").await, Some(int(1)), "a plain read takes no lock");

    db.finish(&id, set(1, 5)).await.unwrap();
    assert_eq!((db.get(1, "n").await, db.get(2, "n").await), (Some(int(10)), Some(int(20))));
}

#[tokio::test(start_paused = true)]
async fn a_read_in_a_transaction_waits_behind_a_write_and_then_sees_it() {
    let db = Db::numbered(1).await;
    let holder = reading(&db, [1]).await;
    assert!(waits(db.commit(set(1, 10))).await);
    assert!(waits(reading(&db, [1])).await);

    let reader = db.begin().await;
    let (read, ()) = tokio::join!(db.lookup([1], inside(&reader)), async {
        sleep(SECOND).await;
        db.finish(&holder, vec![]).await.unwrap();
    });
    assert_eq!(read.unwrap().found[0].entity.as_ref().unwrap().properties["n"], int(10));
    assert_eq!(db.open_transactions(), 1, "the read that was given up began none");
}

#[tokio::test(start_paused = true)]
async fn the_younger_loses_a_deadlock_and_keeps_its_age_when_it_runs_again() {
    for is_older_first in [true, false] {
        let db = Db::numbered(1).await;
        let race = async |older: &[u8], younger: &[u8]| {
            let commit = async |id, is_first| {
                sleep(if is_first { MILLISECOND } else { SECOND }).await;
                code(db.finish(id, set(1, 0)).await)
            };
            tokio::join!(commit(older, is_older_first), commit(younger, !is_older_first))
        };
        let (first, second) = (reading(&db, [1]).await, reading(&db, [1]).await);
        assert_eq!(race(&first, &second).await, (None, Some(Code::Aborted)));

        let third = reading(&db, [1]).await;
        let second = again(&db, [1], &second).await;
        assert_eq!(race(&second, &third).await, (None, Some(Code::Aborted)));
        assert_eq!(db.open_transactions(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_longer_circle_loses_only_its_youngest() {
    let db = Db::default();
    let ids = [reading(&db, [1]).await, reading(&db, [2]).await, reading(&db, [3]).await];
    let commits = ids.iter().zip([2, 3, 1]).map(|(id, next)| db.finish(id, set(next, 0)));
    let codes: Vec<_> = join_all(commits).await.into_iter().map(code).collect();
    assert_eq!(codes, [None, None, Some(Code::Aborted)]);
}

#[tokio::test(start_paused = true)]
async fn a_read_only_transaction_blocks_nobody_and_an_abandoned_one_for_a_minute() {
    let (db, start) = (Db::numbered(1).await, Instant::now());
    let mode = Some(pb::transaction_options::Mode::ReadOnly(Default::default()));
    db.lookup([1], Some(Read::NewTransaction(pb::TransactionOptions { mode }))).await.unwrap();
    assert!(!waits(db.commit(set(1, 2))).await);

    reading(&db, [1]).await;
    db.raw(Rpc::Commit, &commit_request(None, set(1, 3)).encode_to_vec()).await.unwrap();
    assert_eq!((start.elapsed(), db.get(1, "n").await), (MINUTE, Some(int(3))));
}

#[tokio::test(start_paused = true)]
async fn past_its_capacity_the_engine_queues_and_then_refuses() {
    let (db, start) = (Db::default(), Instant::now());
    db.set_capacity(100, SECOND);
    let commit = async |first: i64| {
        let code = code(db.commit((first..first + 40).map(|id| put(id, &[])).collect()).await);
        (code, start.elapsed())
    };
    let ended = join_all([100, 200, 300, 400].map(commit)).await;
    let refused = (Some(Code::ResourceExhausted), Duration::ZERO);
    assert_eq!(ended, [(None, ms(400)), (None, ms(800)), (None, ms(1200)), refused]);
    assert_eq!(db.stored().await.len(), 120);
}
