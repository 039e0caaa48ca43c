//! A process that freezes at each point of a call in turn, while others go on.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use super::*;
use crate::support::{MINUTE, embedded};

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
async fn two_processes() -> (Migration<NewKind>, Migration<NewKind>) {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(1));
    // A frozen backfill may keep its locks until its transaction expires.
    (start(&db.with_timeout(10 * MINUTE), 3).await, open(&engine.datastore()).await)
}

#[tokio::test(start_paused = true)]
async fn a_call_survives_a_whole_migration() {
    for polls in 0..5 {
        let (server, operator) = two_processes().await;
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
        let (server, operator) = two_processes().await;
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
async fn a_backfill_neither_overwrites_a_write_nor_brings_back_what_was_deleted() {
    for moves in [false, true] {
        for polls in 0.. {
            let (server, operator) = two_processes().await;
            if moves {
                begin_moves(&operator).await;
                server.update(&key(3), |_| {}).await.unwrap();
            } else {
                enter(&operator, Phase::DualWrites).await;
            }
            let mut has_written = false;
            let write = async {
                server.update(&key(1), |it| it.total = 10).await.unwrap();
                server.delete(&key(2)).await.unwrap();
                has_written = true;
            };
            frozen(operator.backfill().into_future(), polls, write).await.unwrap();
            if !has_written {
                assert!(polls > 5);
                break;
            }
            let totals = (total(&server, 1).await, total(&server, 2).await);
            assert_eq!(totals, (Some(10), None), "after {polls} polls");
            assert!(operator.verify().await.unwrap().is_clean(), "after {polls} polls");
        }
    }
}
