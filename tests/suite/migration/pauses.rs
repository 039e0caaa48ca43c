//! A process that freezes at each point of a call in turn, while others go on.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use typed_datastore::memory::Engine;

use super::*;
use crate::support::engine_with_seed;

/// Runs `meanwhile` once `call` has waited so many times, unless it ends first.
pub(super) async fn frozen<T>(
    call: impl Future<Output = T>,
    mut polls: u32,
    meanwhile: impl Future<Output = ()>,
) -> T {
    let mut call = pin!(call);
    let early = poll_fn(|context| match call.as_mut().poll(context) {
        Poll::Pending if polls == 0 => Poll::Ready(None),
        poll => {
            polls = polls.saturating_sub(1);
            poll.map(Some)
        }
    });
    if let Some(result) = early.await {
        return result;
    }
    meanwhile.await;
    call.await
}

/// Two processes' handles on three customers.
async fn two_processes(engine: &Engine) -> (Migration<NewKind>, Migration<NewKind>) {
    let db = engine.datastore();
    engine.set_latency(Duration::from_millis(1));
    (start(&db, 3).await, open(&engine.datastore()).await)
}

#[tokio::test(start_paused = true)]
async fn a_call_survives_a_whole_migration() {
    for polls in 0..5 {
        let (server, operator) = two_processes(&engine_with_seed(0)).await;
        let migrate = async {
            begin_moves(&operator).await;
            fill(&operator).await;
            operator.enter(Phase::NewOnly).await.unwrap();
        };
        let (second, value) = (key(2), client(2, 20));
        let calls = async { tokio::join!(total(&server, 1), server.put(&second, &value)) };
        let (read, written) = frozen(calls, polls, migrate).await;
        written.unwrap();
        assert_eq!((read, total(&operator, 2).await), (Some(1), Some(20)), "after {polls} polls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_update_neither_stalls_nor_undoes_the_next_ones() {
    for polls in 0..5 {
        let (server, operator) = two_processes(&engine_with_seed(0)).await;
        enter(&operator, Phase::DualWrites).await;
        let first = key(1);
        let add = |points| server.update(&first, move |it| it.total += points);
        let others = async {
            let started = tokio::time::Instant::now();
            tokio::try_join!(add(100), add(1000)).unwrap();
            assert!(started.elapsed() < Duration::from_secs(3), "after {polls} polls");
        };
        let mut was_frozen = false;
        let meanwhile = async {
            others.await;
            was_frozen = true;
        };
        frozen(add(10), polls, meanwhile).await.unwrap();
        let wanted = if was_frozen { 1111 } else { 11 };
        assert_eq!(total(&operator, 1).await, Some(wanted), "after {polls} polls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_backfill_neither_holds_up_nor_undoes_a_write_or_a_delete() {
    for moves in [false, true] {
        let engine = engine_with_seed(0);
        let (db, (server, operator)) = (engine.datastore(), two_processes(&engine).await);
        if moves {
            begin_moves(&operator).await;
        } else {
            enter(&operator, Phase::DualWrites).await;
        }
        for polls in 0.. {
            db.put_all([1, 2, 3].map(|id| (old_key(id), customer(id)))).await.unwrap();
            db.delete_all([1, 2, 3].map(key)).await.unwrap();
            let mut has_written = false;
            let write = async {
                let started = tokio::time::Instant::now();
                server.update(&key(1), |it| it.total = 10).await.unwrap();
                server.delete(&key(2)).await.unwrap();
                assert!(started.elapsed() < Duration::from_secs(3), "after {polls} polls");
                has_written = true;
            };
            frozen(operator.backfill().into_future(), polls, write).await.unwrap();
            if !has_written {
                assert!(polls > 5);
                break;
            }
            let totals = (total(&server, 1).await, total(&server, 2).await);
            assert_eq!(totals, (Some(10), None), "after {polls} polls");
            let new_side = db.get_all([1, 2, 3].map(key)).await.unwrap();
            let totals = Vec::from_iter(new_side.iter().map(|it| it.as_ref().map(|it| it.total)));
            assert_eq!(totals, [Some(10), None, Some(3)], "after {polls} polls");
            assert_eq!(exists(&db, &old_key(3)).await, !moves, "after {polls} polls");
        }
    }
}
