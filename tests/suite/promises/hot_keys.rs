//! The writes that queue up on one key share their RPCs, and each caller still learns the truth.

use std::cell::Cell;

use typed_datastore::Version;

use super::*;

async fn increment(db: &Datastore, number: i64) -> Result<()> {
    db.transform(&key(number), [Account::fields().balance().increment(1)]).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_thousand_writes_a_second_to_one_key_all_succeed() {
    for way in ["update", "increment", "put", "updates and puts"] {
        let (engine, db) = distant().await;
        let db = db.with_timeout(2 * SECOND);
        let write = async |n| match way {
            "update" => add(&db, 0, 1).await,
            "increment" => increment(&db, 0).await,
            "updates and puts" if n % 2 == 0 => add(&db, 0, 1).await,
            _ => put(&db, 0, n + 1).await,
        };
        let ended = at_rate(1000, 3000, write).await;
        assert!(ended.iter().all(|(it, took)| it.is_ok() && *took <= 8 * ROUND_TRIP), "{way}");
        assert_eq!(balance(&db, 0).await, Some(3000), "{way}");
        assert!(engine.total_count() <= 200, "{way}: {}", engine.total_count());
    }
}

#[tokio::test(start_paused = true)]
async fn transforms_share_with_the_other_writes_on_their_key_only_while_there_are_any() {
    for other in ["update", "put", "set"] {
        let (engine, db) = distant().await;
        let db = db.with_timeout(2 * SECOND);
        let write = async |n| match other {
            _ if n % 3 > 0 || n >= 1500 => increment(&db, 0).await,
            "update" => add(&db, 0, 1).await,
            "put" => put(&db, 0, n + 1).await,
            _ => db.transform(&key(0), [Account::fields().balance().set(n + 1)]).await.map(drop),
        };
        let reads = sleep(2 * SECOND).map(|()| engine.count(Rpc::Lookup));
        let (ended, reads) = tokio::join!(at_rate(1000, 2500, write), reads);
        assert!(ended.iter().all(|(it, took)| it.is_ok() && *took <= SECOND / 2), "{other}");
        assert_eq!(engine.count(Rpc::Lookup), reads, "{other}: alone, they need no read");
        assert_eq!(balance(&db, 0).await, Some(2500), "{other}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_that_meet_on_one_key_with_the_queue_full_lose_nothing() {
    let (_, db) = opened().await;
    let caller = |number: i64| {
        let db = db.clone();
        tokio::spawn(async move {
            let large = page(900_000);
            for round in 0..12 {
                match (number + round) % 4 {
                    0 => increment(&db, 0).await?,
                    1 if round < 4 => _ = db.put(&page_key(number % 2), &large).await?,
                    1 => _ = db.get(&key(0)).await?,
                    _ => add(&db, 0, 1).await?,
                }
            }
            Ok::<_, Error>(())
        })
    };
    for ended in join_all((0..100).map(caller)).await {
        ended.unwrap().unwrap();
    }
    assert_eq!(balance(&db, 0).await, Some(900));
    db.close().await;
}

#[tokio::test(start_paused = true)]
async fn two_clients_that_update_one_key_fast_lose_nothing() {
    let (engine, db) = distant().await;
    let clients = [db, engine.datastore()];
    let ended = at_rate(1000, 2000, async |n| add(&clients[n as usize % 2], 0, 1).await).await;
    assert!(ended.iter().all(|(added, _)| added.is_ok()));
    assert_eq!(balance(&clients[0], 0).await, Some(2000));
}

#[tokio::test(start_paused = true)]
async fn writes_that_cannot_share_and_cannot_finish_in_time_fail_unsent() {
    let (_, db) = distant().await;
    put(&db, 1, 0).await.unwrap();
    let hurried = db.with_timeout(2 * SECOND);
    let raise_both = async |_| {
        let writes = hurried.writes();
        for number in [0, 1] {
            writes.transform(&key(number), [Account::fields().balance().increment(1)])?;
        }
        hurried.commit(writes).await
    };
    let ended = at_rate(200, 2000, raise_both).await;
    let stored = ended.iter().filter(|(raised, _)| raised.is_ok()).count();
    for (raised, took) in ended {
        assert!(
            took <= 2 * SECOND && raised.err().is_none_or(|it| it.kind() == ErrorKind::Timeout)
        );
    }
    assert!(stored >= 500, "{stored} in 10 s, at a round trip each");
    assert_eq!(balance(&db, 0).await, Some(stored as i64));
}

#[tokio::test(start_paused = true)]
async fn large_puts_on_a_hot_or_stuck_key_do_not_delay_other_keys() {
    for is_stuck in [false, true] {
        let ((engine, db), hot, page) = (distant().await, page_key(0), page(20_000));
        if is_stuck {
            engine.inject(Rpc::Commit, Fault::Delay(15 * SECOND));
        }
        let others = async {
            sleep(SECOND).await;
            at_rate(2, 36, async |n| put(&db, n, n).await).await
        };
        let (hot, others) =
            tokio::join!(at_rate(100, 2000, async |_| db.put(&hot, &page).await), others);
        assert!(hot.iter().all(|(put, _)| put.is_ok()));
        assert!(others.iter().all(|(put, took)| put.is_ok() && *took == ROUND_TRIP), "{others:?}");
    }
}

/// Adds a tag by a commit that must read first.
async fn commit_tag(db: &Datastore, key: &Key<Tagged>) -> Result<()> {
    let writes = db.writes();
    writes.transform(key, [Tagged::fields().tags().add_missing([1])])?;
    db.commit(writes).await.map(drop)
}

#[derive(Entity, Debug, Default, PartialEq)]
struct Tagged {
    #[datastore(unindexed)]
    likes: i64,
    tags: Vec<i64>,
}

#[tokio::test(start_paused = true)]
async fn calls_that_read_first_keep_their_place_on_their_key() {
    let (engine, db) = distant().await;
    let (tagged, blank) = (Key::from_id(1).unwrap(), Tagged::default());
    db.put(&tagged, &blank).await.unwrap();
    tokio::try_join!(biased; commit_tag(&db, &tagged), db.put(&tagged, &blank)).unwrap();
    assert_eq!(*db.get(&tagged).await.unwrap().unwrap(), blank);

    // A new client must read the kind's catalog before it knows that this needs no read.
    let new = engine.datastore();
    let writes = new.writes();
    writes.transform(&key(0), [Account::fields().balance().increment(1)]).unwrap();
    tokio::try_join!(biased; new.commit(writes), put(&new, 0, 10)).unwrap();
    assert_eq!(balance(&db, 0).await, Some(10));

    let absent = key(1);
    tokio::try_join!(biased; db.get_or_insert(&absent, || account(1)), db.delete(&absent)).unwrap();
    assert_eq!(balance(&db, 1).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_reads_gets_through_the_clients_own_writes_to_its_key() {
    let (_, db) = distant().await;
    let tagged = Key::from_id(1).unwrap();
    db.put(&tagged, &Tagged::default()).await.unwrap();
    let like = async |_| db.transform(&tagged, [Tagged::fields().likes().increment(1)]).await;
    let tag = sleep(SECOND).then(|()| time_of(commit_tag(&db, &tagged)));
    let (_, took) = tokio::join!(at_rate(60, 180, like), tag);
    assert!(took <= 5 * ROUND_TRIP, "{took:?}");
    assert_eq!(*db.get(&tagged).await.unwrap().unwrap(), Tagged { likes: 180, tags: vec![1] });
}

#[test]
fn the_shared_edits_of_a_large_entity_hold_few_copies_of_it() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().start_paused(true).build().unwrap();
    let edits = async {
        let (_, db) = embedded();
        let key = page_key(0);
        db.put(&key, &page(300_000)).await.unwrap();
        let edit = async |_| db.update(&key, |it| it.text.push('x')).await.map(drop).unwrap();
        join_all((0..600).map(edit)).await;
    };
    let peak = allocation_counter::measure(|| runtime.block_on(edits)).bytes_max;
    assert!(peak <= 128 << 20, "{} MiB", peak >> 20);
}

#[tokio::test(start_paused = true)]
async fn writes_keep_their_order_while_they_wait_for_room() {
    let (_, db) = distant().await;
    let pages: Vec<_> = (0..60).map(|n| page(900_000 + n)).collect();
    let keys = [0, 1, 2].map(page_key);
    let write = async |(n, page): (usize, &Page)| match n % 4 {
        0 => db.put_all(keys.iter().map(|key| (key, page))).await,
        _ => db.put(&keys[n % 3], page).await.map(drop),
    };
    let written = join_all(pages.iter().enumerate().map(write)).await;
    assert!(written.iter().all(Result::is_ok));
    let left = db.get_all(&keys).await.unwrap();
    assert!(left.iter().flatten().map(|it| it.text.len()).eq([900_057, 900_058, 900_059]));
}

#[tokio::test]
async fn only_the_last_value_of_a_shared_write_has_a_version() {
    let (db, key) = (db().await, key(0));
    put(&db, 0, 0).await.unwrap();
    let updates = join_all([1, 10, 100, 0].map(|by| db.update(&key, move |it| it.balance += by)));
    let mut values: Vec<_> = updates.await.into_iter().map(Result::unwrap).collect();
    assert!(values.iter().map(|it| it.balance).eq([1, 11, 111, 111]));
    let current = db.get(&key).await.unwrap().unwrap().version();
    let none = Version::default();
    assert!(values.iter().map(|it| it.version()).eq([none, none, current, current]));

    let stale = &mut values[1];
    let refused = [
        db.put_if(&key, &account(5), stale.version()).await.map(drop),
        db.delete_if(&key, stale.version()).await,
        db.update_if(&key, stale.version(), |_| {}).await.map(drop),
        db.transaction(async |tx| tx.save(stale)).await,
        db.save(stale).await,
    ];
    assert_eq!(refused.map(kind_of), [ErrorKind::Conflict; 5]);
    db.save(&mut values[2]).await.unwrap();

    let values = [1, 2].map(account);
    let versions = join_all(values.iter().map(|it| db.put(&key, it))).await;
    let current = db.get(&key).await.unwrap().unwrap().version();
    assert!(versions.into_iter().map(Result::unwrap).eq([none, current]));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_waits_for_the_commit_and_a_conflict_runs_every_edit_again() {
    let (engine, db) = distant().await;
    let (key, runs) = (key(0), Cell::new(0));
    let take_the_last = || {
        db.try_update(&key, |account| {
            runs.set(runs.get() + 1);
            account.balance -= 1;
            if account.balance < 0 {
                Err(Error::new(ErrorKind::Misuse, "sold out"))
            } else {
                Ok(())
            }
        })
    };
    put(&db, 0, 1).await.unwrap();
    let restock = async {
        sleep(ROUND_TRIP / 2).await;
        put(&engine.datastore(), 0, 2).await
    };
    let (taken, restocked) = tokio::join!(join_all([(); 3].map(|()| take_the_last())), restock);
    restocked.unwrap();
    let left = taken.into_iter().map(|it| it.ok().map(|it| it.balance));
    assert!(left.eq([Some(1), Some(0), None]), "the refused edit leaves no trace either");
    assert_eq!((runs.get(), balance(&db, 0).await), (6, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_rested_on_a_failed_write_is_not_believed() {
    let (engine, db) = distant().await;
    engine
        .inject(Rpc::Commit, Fault::FailBefore(Code::Unavailable))
        .inject(Rpc::Commit, Fault::FailBefore(Code::PermissionDenied));
    let key = key(0);
    let claim = |by| {
        db.try_update(&key, move |account| {
            if account.balance != 0 {
                return Err(Error::new(ErrorKind::Misuse, "taken"));
            }
            account.balance = by;
            Ok(())
        })
    };
    let (first, second) = tokio::join!(biased; claim(1), claim(2));
    assert_eq!((kind_of(first), second.unwrap().balance), (ErrorKind::OutcomeUnknown, 2));
}

#[tokio::test(start_paused = true)]
async fn calls_that_name_a_version_are_never_folded() {
    let ((engine, db), key) = (distant().await, key(0));
    let version = db.get(&key).await.unwrap().unwrap().version();
    let raise = || db.update_if(&key, version, |it| it.balance += 1);
    let value = account(7);
    let (first, second, third) =
        tokio::join!(biased; raise(), raise(), db.put_if(&key, &value, version));
    assert_ne!(first.unwrap().version(), Version::default());
    assert_eq!([kind_of(second), kind_of(third)], [ErrorKind::Conflict; 2]);
    assert_eq!((commits(&engine).len(), balance(&db, 0).await), (2, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_panics_or_is_invalid_harms_no_other() {
    let ((_, db), key) = (distant().await, page_key(0));
    db.put(&key, &page(0)).await.unwrap();
    let append = |count| {
        let update = db.update(&key, move |page| {
            assert!(count > 0, "on purpose");
            page.text += &"x".repeat(count);
        });
        std::panic::AssertUnwindSafe(update).catch_unwind()
    };
    let ended = join_all([1, 0, 2_000_000, 2].map(append)).await;
    let ended = ended.into_iter().map(|it| it.ok().map(|it| it.err().map(|error| error.kind())));
    assert!(ended.eq([Some(None), None, Some(Some(ErrorKind::InvalidValue)), Some(None)]));
    assert_eq!(db.get(&key).await.unwrap().unwrap().text, "xxx");
}

#[tokio::test(start_paused = true)]
async fn a_value_that_only_the_service_refuses_fails_alone_in_its_run() {
    #[derive(Entity, Debug)]
    struct Grid {
        #[datastore(index)]
        rows: Vec<i64>,
        #[datastore(index)]
        columns: Vec<i64>,
    }
    let (engine, db) = distant().await;
    let yaml = "indexes:\n- kind: Grid\n  properties:\n  - name: rows\n  - name: columns\n";
    engine.require_indexes(yaml.parse().unwrap());
    let key = Key::<Grid>::from_id(1).unwrap();
    let grid = |size| Grid { rows: (0..size).collect(), columns: (0..size).collect() };
    let kinds = |ended: Vec<Result<()>>| Vec::from_iter(ended.into_iter().map(|it| it.is_ok()));

    let put = async |size| db.put(&key, &grid(size)).await.map(drop);
    assert_eq!(kinds(join_all([1, 2, 200].map(put)).await), [true, true, false]);
    let grow = async |size| db.update(&key, |it| *it = grid(size)).await.map(drop);
    assert_eq!(kinds(join_all([3, 4, 200].map(grow)).await), [true, true, false]);
    assert_eq!(db.get(&key).await.unwrap().unwrap().rows.len(), 4);
}

#[tokio::test]
async fn shared_transforms_apply_in_order_and_within_the_services_limit() {
    let (db, f) = (db().await, Account::fields());
    put(&db, 0, 0).await.unwrap();
    let (key, steps) =
        (key(0), [f.balance().increment(9), f.balance().lower_to(5), f.balance().increment(1)]);
    assert!(join_all(steps.map(|step| db.transform(&key, [step]))).await.iter().all(Result::is_ok));
    assert!(join_all((0..1200).map(|_| increment(&db, 0))).await.iter().all(Result::is_ok));
    assert_eq!(balance(&db, 0).await, Some(1206));

    let (db, meter) = db.metered();
    let missing = join_all((0..100).map(|_| increment(&db, 1))).await;
    assert!(missing.into_iter().all(|it| kind_of(it) == ErrorKind::NotFound));
    assert!(meter.cost().rpcs < 10);
}

#[tokio::test(start_paused = true)]
async fn a_shared_write_counts_once_on_each_meter_and_is_exactly_once_if_any_caller_asks() {
    let (engine, db) = distant().await;
    put(&db.exactly_once(), 1, 0).await.unwrap();
    let ((plain, meter), (exact, other_meter)) = (db.metered(), db.exactly_once().metered());
    for is_update in [true, false] {
        engine.inject(Rpc::Commit, Fault::CutConnection);
        let write = async |db| if is_update { add(db, 0, 1).await } else { increment(db, 0).await };
        assert!(join_all([&plain, &exact, &plain].map(write)).await.iter().all(Result::is_ok));
        let cost = meter.take();
        assert_eq!((cost.writes, cost), (2, other_meter.take()));
    }
    assert_eq!(balance(&db, 0).await, Some(6));
}
