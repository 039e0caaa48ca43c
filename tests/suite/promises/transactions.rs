//! Transactions: what they see, what they send, and that they end.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use std::time::SystemTime;

use pb::commit_request::TransactionSelector;
use typed_datastore::{Clock, Stored, Transaction, Writes};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_read_and_a_write_take_two_round_trips_and_writes_alone_one() {
    let (engine, db) = opened().await;
    deposit(&db, 0, 1).await.unwrap();
    assert_eq!(rpcs(&engine), [Rpc::Lookup, Rpc::Commit]);
    db.transaction(async |tx| tx.put(&key(1), &account(1))).await.unwrap();
    assert_eq!(rpcs(&engine), [Rpc::Commit]);
    db.transaction(async |_| Ok::<_, Error>(())).await.unwrap();
    assert_eq!(rpcs(&engine), []);

    let (a, b) = (key(0), key(1));
    db.transaction(async |tx| tokio::try_join!(tx.get(&a), tx.get(&b))).await.unwrap();
    assert_eq!(engine.open_transactions(), 0, "two first reads begin one transaction");
}

#[tokio::test(start_paused = true)]
async fn every_way_out_rolls_back() {
    for way in ["error", "panic", "timeout", "drop", "drop in the first read"] {
        let (engine, db) = opened().await;
        engine.set_latency(10 * MILLISECOND);
        let hurried = db.with_timeout(5 * SECOND);
        let transaction = hurried.transaction(async |tx| {
            tx.update(&key(0), |account| account.balance = 1).await?;
            match way {
                "error" => Err::<(), _>(Error::new(ErrorKind::InvalidValue, "mine")),
                "panic" => panic!("on purpose"),
                _ => std::future::pending().await,
            }
        });
        let patience = match way {
            "drop" => SECOND,
            "drop in the first read" => 7 * MILLISECOND,
            _ => 10 * SECOND,
        };
        match (way, timeout(patience, AssertUnwindSafe(transaction).catch_unwind()).await) {
            ("error", Ok(Ok(Err(error)))) => assert_eq!(error.to_string(), "mine"),
            ("timeout", Ok(Ok(result))) => assert_eq!(kind_of(result), ErrorKind::Timeout),
            ("panic", Ok(Err(_))) | ("drop" | "drop in the first read", Err(_)) => {}
            other => panic!("{other:?}"),
        }
        sleep(SECOND).await;
        assert_eq!(rpcs(&engine), [Rpc::Lookup, Rpc::Rollback], "{way}");
        assert_eq!(engine.open_transactions(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_rollback_never_hides_the_first_error() {
    for fault in [Fault::FailBefore(Code::PermissionDenied), Fault::LoseRequest] {
        let (engine, db) = opened().await;
        engine.inject(Rpc::Rollback, fault);
        assert_eq!(kind_of(deposit(&db, 7, 1).await), ErrorKind::NotFound);
        assert_eq!(rpcs(&engine), [Rpc::Lookup, Rpc::Rollback]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_reruns_the_closure_in_a_new_transaction_after_a_pause() {
    let ((engine, db), start) = (opened().await, Instant::now());
    engine.inject(Rpc::Commit, Fault::Abort);
    deposit(&db, 0, 1).await.unwrap();
    let calls = engine.take_calls();
    let id = |at: usize| match pb::CommitRequest::decode(calls[at].request()).unwrap() {
        pb::CommitRequest {
            transaction_selector: Some(TransactionSelector::Transaction(id)),
            ..
        } => id,
        other => panic!("{other:?}"),
    };
    let (first, second, rerun) = (id(1), id(calls.len() - 1), &calls[calls.len() - 2]);
    assert_ne!(first, second);
    assert!(rerun.request().windows(first.len()).any(|it| it == first), "it keeps its priority");
    assert!(start.elapsed() > Duration::ZERO);
    assert_eq!(balance(&db, 0).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn contention_that_the_closure_swallowed_still_reruns_it() {
    let (engine, db) = opened().await;
    engine.inject(Rpc::Lookup, Fault::Abort);
    let transaction = db.transaction(async |tx| {
        let seen = tx.get(&key(0)).await.is_ok();
        tx.put(&key(i64::from(seen) + 1), &account(1))
    });
    transaction.await.unwrap();
    assert_eq!((balance(&db, 1).await, balance(&db, 2).await), (None, Some(1)));

    engine.inject_times(Rpc::Commit, Fault::Abort, 1_000);
    assert_eq!(kind_of(deposit(&db, 0, 1).await), ErrorKind::Contention);
}

#[tokio::test(start_paused = true)]
async fn a_commit_with_no_clear_answer_is_neither_resent_nor_rerun() {
    let ((engine, db), runs) = (opened().await, AtomicUsize::new(0));
    engine.inject(Rpc::Commit, Fault::FailAfter(Code::DeadlineExceeded));
    let transaction = db.transaction(async |tx| {
        runs.fetch_add(1, SeqCst);
        tx.update(&key(0), |account| account.balance += 1).await
    });
    let error = transaction.await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::OutcomeUnknown, Some(&key(0).untyped())));
    assert_eq!((runs.into_inner(), commits(&engine).len(), balance(&db, 0).await), (1, 1, Some(1)));
}

#[tokio::test]
async fn a_lookup_sees_the_transactions_writes_and_a_query_refuses_to_miss_them() {
    let db = db().await;
    db.put_all((0..3).map(|n| (key(n), account(n)))).await.unwrap();
    let transaction = db.transaction(async |tx| {
        let keys = collect(tx.query::<Account>().keys().stream()).await;
        tx.delete_all(&keys)?;
        let new = tx.create(account(5)).await?;
        tx.update(&new, |account| account.balance += 1).await?;
        assert_eq!(tx.get(&key(0)).await?, None);
        assert_eq!(kind_of(tx.query::<Account>().first().await), ErrorKind::Misuse);
        tx.update(&new, |account| account.balance += 1).await
    });
    let new = transaction.await.unwrap();
    let left = collect(db.query::<Account>().stream()).await;
    assert!(left.iter().map(|it| (it.key(), it.balance)).eq([(new.key(), 7)]));
}

#[tokio::test]
async fn a_write_through_the_handle_is_refused_unless_asked_for() {
    let db = db().await;
    let transaction = db.transaction(async |_| {
        let refused = [put(&db, 0, 1).await, add(&db, 0, 1).await, deposit(&db, 0, 1).await];
        assert_eq!(refused.map(kind_of), [ErrorKind::Misuse; 3]);
        assert_eq!(kind_of(db.create(account(1)).await), ErrorKind::Misuse);
        assert_eq!(balance(&db.outside_transaction(), 0).await, None);
        put(&db.outside_transaction(), 1, 1).await
    });
    let (inside, beside) = tokio::join!(transaction, put(&db, 2, 2));
    inside.and(beside).unwrap();
    assert_eq!(db.query::<Account>().count().await.unwrap(), 2);
}

#[tokio::test]
async fn a_read_through_the_handle_is_refused_unless_asked_for() {
    let db = db().await;
    put(&db, 0, 1).await.unwrap();
    let (counter, replica) = (db.counter("a").unwrap(), db.replicated::<Account>("a", 2).unwrap());
    let read_past = async |tx: &Transaction| {
        let query = db.query::<Account>();
        let refused = [
            db.get(&key(0)).await.map(drop),
            db.get(&key(0).untyped()).await.map(drop),
            db.get_all([key(0)]).await.map(drop),
            db.get_referenced(&[key(0)], |key| [key]).await.map(drop),
            db.at(db.clock().now()).get(&key(0)).await.map(drop),
            query.first().await.map(drop),
            query.page(1, None).await.map(drop),
            query.stream().try_next().await.map(drop),
            query.count().await.map(drop),
            db.kinds().first().await.map(drop),
            db.audit::<Account>().await.map(drop),
            db.read_only_transaction(async |_| Ok(())).await,
            counter.total().await.map(drop),
            replica.get().await.map(drop),
        ];
        assert_eq!(refused.map(kind_of), [ErrorKind::Misuse; 14]);
        assert!(db.outside_transaction().query::<Account>().stream().try_next().await?.is_some());
        tx.get(&key(0)).await
    };
    db.transaction(read_past).await.unwrap();
    db.read_only_transaction(read_past).await.unwrap();

    let mut stream = db.query::<Account>().stream();
    let polled_inside = db.read_only_transaction(async |_| stream.try_next().await).await;
    assert_eq!(kind_of(polled_inside), ErrorKind::Misuse);
}

#[tokio::test]
async fn of_two_clones_only_one_can_be_saved() {
    let db = db().await;
    let read = db.insert(&key(0), account(100)).await.unwrap();
    let transfer_to_itself = |writes: &Writes, mut from: Stored<Account>| {
        let mut to = from.clone();
        (from.balance, to.balance) = (from.balance - 30, to.balance + 30);
        writes.save(&from).unwrap();
        assert_eq!(kind_of(writes.save(&to)), ErrorKind::Conflict);

        // A clone that is made after a save builds on it, and then the original is stale.
        let later = from.clone();
        writes.save(&later).unwrap();
        writes.save(&from)
    };
    let refused = [
        transfer_to_itself(&db.writes(), read.clone()),
        db.transaction(async |tx| transfer_to_itself(tx, tx.get(&key(0)).await?.unwrap())).await,
        db.transaction(async |tx| {
            transfer_to_itself(tx, tx.update(&key(0), |it| it.balance += 1).await?)
        })
        .await,
    ];
    assert_eq!(refused.map(kind_of), [ErrorKind::Conflict; 3]);
    assert_eq!(balance(&db, 0).await, Some(100));

    let (mut from, mut to) = (read.clone(), read);
    (from.balance, to.balance) = (70, 130);
    assert_eq!(kind_of(db.save_all([&mut from, &mut to]).await), ErrorKind::PartlyStored);
    assert_eq!(balance(&db, 0).await, Some(70));
}

#[tokio::test]
async fn what_an_update_returns_gets_its_version_at_the_commit() {
    #[derive(Entity, Debug, Clone, PartialEq)]
    struct Note {
        text: String,
        #[datastore(updated)]
        updated: Option<SystemTime>,
    }
    let fixture = Fixture::new().await;
    let clock = Clock::stopped_at(SystemTime::UNIX_EPOCH + SECOND);
    let client = fixture.client(|it| it.clock(clock.clone())).await;
    for db in [client.clone(), client.exactly_once()] {
        let key = db.create(Note { text: "a".into(), updated: None }).await.unwrap().key().clone();
        clock.advance(SECOND);
        let transaction = db.transaction(async |tx| {
            let overwritten = tx.update(&key, |it| it.text.push('b')).await?;
            let last = tx.update(&key, |it| it.text.push('c')).await?;
            assert_eq!(last.updated, Some(clock.now()));
            assert_eq!(kind_of(tx.delete_if(&key, last.version())), ErrorKind::Conflict);
            Ok::<_, Error>((last.version(), overwritten, last, tx.get(&key).await?))
        });
        let (too_early, mut overwritten, mut last, read_back) = transaction.await.unwrap();
        let stored = db.get(&key).await.unwrap().unwrap();
        assert_eq!([&last, &read_back.unwrap()], [&stored; 2]);
        assert_eq!(
            (last.create_time(), last.update_time()),
            (stored.create_time(), stored.update_time())
        );
        assert_eq!(kind_of(db.delete_if(&key, too_early).await), ErrorKind::Conflict);
        assert_eq!(kind_of(db.save(&mut overwritten).await), ErrorKind::Conflict);
        last.text.push('d');
        db.save(&mut last).await.unwrap();
        assert_eq!(db.get(&key).await.unwrap(), Some(last));
    }
}

#[tokio::test]
async fn a_value_from_a_transaction_that_rolled_back_passes_no_check() {
    let db = db().await;
    put(&db, 0, 1).await.unwrap();
    let leaked = std::sync::Mutex::new(Vec::new());
    let rolled_back = db.transaction(async |tx| {
        let updated = tx.update(&key(0), |it| it.balance = 2).await?;
        let read_back = tx.get(&key(0)).await?.unwrap();
        leaked.lock().unwrap().extend([updated, read_back]);
        tx.update(&key(1), |_| {}).await
    });
    assert_eq!(kind_of(rolled_back.await), ErrorKind::NotFound);
    for mut value in leaked.into_inner().unwrap() {
        assert_eq!(kind_of(db.save(&mut value).await), ErrorKind::Conflict);
        let after_a_put =
            db.transaction(async |tx| tx.put(&key(0), &account(3)).and(tx.save(&value)));
        assert_eq!(kind_of(after_a_put.await), ErrorKind::Conflict);
    }
    assert_eq!(balance(&db, 0).await, Some(1));
}

#[tokio::test]
async fn one_copy_can_be_saved_twice_but_a_stale_one_cannot_undo_a_write() {
    let db = db().await;
    let outdated = db.insert(&key(0), account(-1)).await.unwrap();
    db.put_all((0..4).map(|n| (key(n), account(10)))).await.unwrap();
    let transaction = db.transaction(async |tx| {
        let mut copies = tx.get_all([0, 1, 1, 2, 3].map(key)).await?.into_iter().flatten();
        let [mut twice, mut from, mut to, deleted, replaced] =
            [(); 5].map(|()| copies.next().unwrap());
        assert_eq!(kind_of(tx.save(&outdated)), ErrorKind::Conflict);
        for _ in 0..2 {
            twice.balance += 1;
            tx.save(&twice)?;
        }
        (from.balance, to.balance) = (7, 13);
        tx.save(&from)?;
        tx.delete(&key(2))?;
        tx.put(&key(3), &account(3))?;
        let read_back = tx.get(&key(3)).await?.unwrap();
        tx.update(&key(3), |account| account.balance += 1).await?;
        let refused = [&to, &deleted, &replaced, &read_back].map(|it| kind_of(tx.save(it)));
        assert_eq!(refused, [ErrorKind::Conflict; 4]);
        Ok::<_, Error>(read_back)
    });
    let mut read_back = transaction.await.unwrap();
    assert_eq!(kind_of(db.save(&mut read_back).await), ErrorKind::Conflict);
    let left = join_all((0..4).map(|n| balance(&db, n))).await;
    assert_eq!(left, [Some(12), Some(7), None, Some(4)]);
}

#[tokio::test]
async fn two_reads_of_a_large_entity_are_two_copies() {
    let fixture = Fixture::new().await;
    let notes = unindexed(text(&"x".repeat(200_000)));
    fixture.put_raw(&key(0), [("balance", int(0)), ("notes", notes)]).await;
    let save_both = fixture.db.transaction(async |tx| {
        tx.get_all([0, 0].map(key)).await?.iter().flatten().try_for_each(|copy| tx.save(copy))
    });
    assert_eq!(kind_of(save_both.await), ErrorKind::Conflict);
}

/// Every run of up to three writes, on an entity that exists and on one that does not.
#[tokio::test]
async fn writes_to_one_key_in_a_commit_act_as_if_made_one_by_one() {
    let (_, db) = embedded();
    for case in 0..2 * 5 * 5 * 5 {
        let before = (case % 2 == 1).then_some(100);
        if let Some(before) = before {
            put(&db, case, before).await.unwrap();
        }
        let (writes, key, mut expected) = (db.writes(), key(case), Some(before));
        let mut added = Ok(());
        for step in [case / 2 % 5, case / 10 % 5, case / 50] {
            let raise = Account::fields().balance().increment(1);
            let (result, after) = match step {
                0 => (writes.put(&key, &account(10)), expected.map(|_| Some(10))),
                1 => (writes.delete(&key), expected.map(|_| None)),
                2 => {
                    (writes.insert(&key, account(20)), (expected == Some(None)).then_some(Some(20)))
                }
                3 => (writes.transform(&key, [raise]), expected.flatten().map(|it| Some(it + 1))),
                _ => continue,
            };
            (added, expected) = (added.and(result), after);
        }
        let is_stored = added.is_ok() && db.commit(writes).await.is_ok();
        let left = balance(&db, case).await;
        assert_eq!((is_stored, left), (expected.is_some(), expected.unwrap_or(before)), "{case}");
    }
}

#[tokio::test]
async fn a_commit_of_checked_writes_is_all_or_nothing() {
    let db = db().await;
    let version = db.put(&key(0), &account(0)).await.unwrap();
    let both = async |new| {
        let writes = db.writes();
        writes.put_if(&key(0), &account(new), version)?;
        writes.put(&key(new), &account(new))?;
        db.commit(writes).await
    };
    let committed = both(1).await.unwrap();
    assert_eq!(committed.version(&key(0)), db.get(&key(0)).await.unwrap().map(|it| it.version()));
    let error = both(2).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Conflict, Some(&key(0).untyped())));
    assert_eq!(join_all((0..3).map(|n| balance(&db, n))).await, [Some(1), Some(1), None]);
}

#[tokio::test]
async fn snapshots_do_not_move_and_refuse_writes() {
    let db = db().await;
    let first = db.insert(&key(0), account(1)).await.unwrap();
    let snapshot = db.read_only_transaction(async |tx| {
        tx.get(&key(1)).await?;
        assert_eq!(kind_of(put(&db, 0, 2).await), ErrorKind::Misuse);
        put(&db.outside_transaction(), 0, 2).await?;
        assert_eq!(kind_of(tx.delete(&key(0))), ErrorKind::ReadOnly);
        tx.get(&key(0)).await
    });
    assert_eq!(snapshot.await.unwrap().unwrap().balance, 1);

    let past = db.at(first.update_time().unwrap());
    assert_eq!(balance(&past, 0).await, Some(1));
    assert_eq!(past.query::<Account>().first().await.unwrap().unwrap().balance, 1);
    let read = past.read_only_transaction(async |tx| tx.get(&key(0)).await).await;
    assert_eq!(read.unwrap().unwrap().balance, 1);
    for db in [past, db.read_only(), db.read_only().namespace("a").unwrap().exactly_once()] {
        let refused = [
            put(&db, 0, 3).await,
            add(&db, 0, 3).await,
            deposit(&db, 0, 3).await,
            db.delete_all([key(0)]).await,
            db.create(account(3)).await.map(drop),
            db.get_or_insert(&key(0), || account(3)).await.map(drop),
            db.writes().delete(&key(0)),
        ];
        assert_eq!(refused.map(kind_of), [ErrorKind::ReadOnly; 7]);
    }
    assert_eq!(balance(&db, 0).await, Some(2));
}

#[tokio::test]
async fn a_copy_that_takes_a_dropped_ones_memory_is_still_another_copy() {
    let db = db().await;
    db.put(&key(0), &account(10)).await.unwrap();
    let (writes, mut saves) = (db.writes(), Vec::new());
    for _ in 0..10 {
        let mut copy = db.get(&key(0)).await.unwrap().unwrap();
        copy.balance += 1;
        saves.push(writes.save(&copy).is_ok());
    }
    assert_eq!(saves.iter().filter(|saved| **saved).count(), 1);
}

#[tokio::test]
async fn a_version_is_used_up_by_the_first_write_in_a_commit() {
    let db = db().await;
    let (version, writes) = (db.put(&key(0), &account(10)).await.unwrap(), db.writes());
    writes.put_if(&key(0), &account(7), version).unwrap();
    assert_eq!(kind_of(writes.put_if(&key(0), &account(13), version)), ErrorKind::Conflict);
    assert_eq!(kind_of(writes.delete_if(&key(0), version)), ErrorKind::Conflict);
    db.commit(writes).await.unwrap();
    assert_eq!(balance(&db, 0).await, Some(7));
}
