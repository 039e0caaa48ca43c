//! Closing a handle, dropping it, and taking it to another runtime.

use super::*;

#[tokio::test(start_paused = true)]
async fn close_finishes_what_was_begun_and_refuses_the_rest() {
    let (engine, db) = opened().await;
    put(&db, 1, 0).await.unwrap();
    engine.set_latency(SECOND);
    assert!(put(&db, 2, 1).now_or_never().is_none() && put(&db, 2, 2).now_or_never().is_none());
    let abandoned = db.transaction(async |tx| tx.get(&key(3)).await);
    assert!(timeout(3 * SECOND / 2, abandoned).await.is_err());

    let close = async {
        db.close().await;
        engine.set_latency(Duration::ZERO);
        let other = engine.datastore();
        (engine.open_transactions(), join_all((0..3).map(|n| balance(&other, n))).await)
    };
    let (first, second, third, left) =
        tokio::join!(biased; add(&db, 0, 1), add(&db, 0, 1), deposit(&db, 1, 1), close);
    first.and(second).and(third).unwrap();
    assert_eq!(left, (0, vec![Some(2), Some(1), Some(2)]));
    let clone = db.namespace("a").unwrap();
    let refused = [put(&db, 0, 9).await, add(&db, 0, 9).await, deposit(&clone, 0, 9).await];
    assert_eq!(refused.map(kind_of), [ErrorKind::Closed; 3]);
    assert_eq!(kind_of(db.get(&key(0)).await), ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_leaves_no_task_and_loses_no_queued_write() {
    let (engine, db) = opened().await;
    db.exactly_once().create(account(1)).await.unwrap();
    assert!((1..9).all(|to| put(&db, 0, to).now_or_never().is_none()));
    drop(db);
    sleep(SECOND).await;
    assert_eq!((alive_tasks(), balance(&engine.datastore(), 0).await), (0, Some(8)));
}

#[test]
fn a_handle_outlives_a_runtime_that_ended_in_the_middle_of_its_calls() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    for yields in 0..6 {
        let (engine, db) = runtime().block_on(opened());
        engine.stall();
        runtime().block_on(async {
            for way in 0..faults::WRITES {
                let db = db.clone();
                tokio::task::spawn(async move { faults::write(&db, way).await });
            }
            for _ in 0..yields {
                tokio::task::yield_now().await;
            }
        });
        engine.resume();
        runtime().block_on(async {
            for way in 0..faults::WRITES {
                timeout(30 * SECOND, faults::write(&db, way)).await.unwrap().unwrap();
            }
            timeout(30 * SECOND, db.close()).await.unwrap();
        });
    }
}
