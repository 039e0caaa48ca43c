//! Calls share RPCs, and cannot tell.

use super::*;

#[tokio::test(start_paused = true)]
async fn concurrent_calls_share_rpcs_and_a_lone_one_waits_for_no_timer() {
    let ((engine, db), start) = (opened().await, Instant::now());
    assert_eq!(balance(&db, 0).await, Some(0));
    put(&db, 0, 1).await.unwrap();
    assert_eq!((rpcs(&engine), start.elapsed()), (vec![Rpc::Lookup, Rpc::Commit], Duration::ZERO));

    assert!(join_all((0..400).map(|n| put(&db, n, n))).await.iter().all(Result::is_ok));
    let found = join_all((0..400).map(|n| balance(&db, n))).await;
    assert!(found.into_iter().eq((0..400).map(Some)));
    assert!(rpcs(&engine).len() <= 10);
}

#[tokio::test(start_paused = true)]
async fn a_read_never_joins_a_lookup_that_left_before_a_write() {
    let (engine, db) = opened().await;
    engine.set_latency(10 * SECOND / 2);
    let (early, late) = tokio::join!(balance(&db, 0), async {
        sleep(3 * SECOND).await;
        engine.set_latency(Duration::ZERO);
        put(&db, 0, 1).await.unwrap();
        balance(&db, 0).await
    });
    assert_eq!((early, late), (Some(0), Some(1)));
}

#[tokio::test(start_paused = true)]
async fn no_commit_holds_a_key_twice_and_the_last_write_wins() {
    let (engine, db) = opened().await;
    engine.inject(Rpc::Commit, Fault::Delay(SECOND));
    let written = join_all([(0, 1), (1, 2), (0, 3), (0, 4)].map(|(n, to)| put(&db, n, to))).await;
    assert!(written.iter().all(Result::is_ok));
    assert!(commits(&engine).iter().map(|commit| commit.mutations.len()).eq([2]));
    assert_eq!((balance(&db, 0).await, balance(&db, 1).await), (Some(4), Some(2)));
}

#[tokio::test]
async fn puts_and_updates_of_one_key_apply_in_the_order_issued() {
    let db = db().await;
    let written = tokio::join!(biased; put(&db, 0, 1), add(&db, 0, 10), add(&db, 0, 100));
    assert!(matches!(written, (Ok(()), Ok(()), Ok(()))), "{written:?}");
    assert_eq!(balance(&db, 0).await, Some(111));
    tokio::try_join!(biased; add(&db, 0, 10), put(&db, 0, 5)).unwrap();
    assert_eq!(balance(&db, 0).await, Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_write_keeps_its_place_before_every_kind_of_later_one() {
    for (first, later) in (0..4).flat_map(|first| (0..3).map(move |later| (first, later))) {
        let (engine, db) = opened().await;
        engine.inject(Rpc::Commit, Fault::Delay(5 * SECOND));
        let dropped = match first {
            0 => put(&db, 0, 1).boxed_local(),
            1 => add(&db, 0, 1).boxed_local(),
            2 => deposit(&db, 0, 1).boxed_local(),
            _ => db.transaction(async |tx| tx.put(&key(0), &account(1))).boxed_local(),
        };
        assert!(timeout(SECOND, dropped).await.is_err());
        let written = match later {
            0 => put(&db, 0, 11).await,
            1 => add(&db, 0, 10).await,
            _ => deposit(&db, 0, 10).await,
        };
        assert_eq!((written.ok(), balance(&db, 0).await), (Some(()), Some(11)), "{first} {later}");
        sleep(10 * SECOND).await;
        assert_eq!(balance(&db, 0).await, Some(11), "{first} {later}");
    }
}

#[tokio::test]
async fn a_neighbours_conflict_fails_only_the_neighbour() {
    let db = db().await;
    let mut stale = db.insert(&key(0), account(0)).await.unwrap();
    put(&db, 0, 1).await.unwrap();
    put(&db, 1, 1).await.unwrap();
    let (taken, fresh) = (key(1), Vec::from_iter((2..22).map(key)));
    let (saved, taken, created, fresh) = tokio::join!(
        db.save(&mut stale),
        db.insert(&taken, account(9)),
        db.create(account(7)),
        join_all(fresh.iter().map(|key| db.insert(key, account(2)))),
    );
    assert_eq!((kind_of(saved), kind_of(taken)), (ErrorKind::Conflict, ErrorKind::AlreadyExists));
    assert!(fresh.iter().all(Result::is_ok));
    let sevens = db.query::<Account>().filter(Account::fields().balance().eq(7));
    assert_eq!(collect(sevens.stream()).await, [created.unwrap()]);
}

#[tokio::test]
async fn a_neighbours_bad_value_fails_only_the_neighbour() {
    #[derive(Entity, Debug)]
    #[datastore(kind = "Account")]
    struct Named {
        #[datastore(index)]
        balance: String,
    }
    let (db, named) = (db().await, key(1).cast::<Named>().unwrap());
    let long = Named { balance: "x".repeat(2_000) };
    let (bad, good) = tokio::join!(db.put(&named, &long), put(&db, 1, 1));
    assert_eq!((kind_of(bad), good.ok()), (ErrorKind::InvalidValue, Some(())));
    let (bad, good) = tokio::join!(db.get(&named), balance(&db, 1));
    assert_eq!((kind_of(bad), good), (ErrorKind::Decode, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn only_puts_and_deletes_travel_loose_and_version_checks_ask_to_fail() {
    let (engine, db) = opened().await;
    let (mut read, new, gone) = (db.get(&key(0)).await.unwrap().unwrap(), key(1), key(2));
    let (save, insert) = (db.save(&mut read), db.insert(&new, account(1)));
    tokio::try_join!(save, insert, db.delete(&gone), put(&db, 3, 3)).unwrap();
    let mut commits = commits(&engine);
    commits.sort_by_key(|commit| commit.mode() == pb::commit_request::Mode::Transactional);
    let [loose, atomic] = &commits[..] else { panic!("{commits:?}") };
    use pb::mutation::{ConflictResolutionStrategy::Fail, Operation::*};
    assert_eq!(loose.mode(), pb::commit_request::Mode::NonTransactional);
    assert!(loose.mutations.iter().all(|it| matches!(it.operation, Some(Upsert(_) | Delete(_)))));
    assert_eq!(atomic.mutations.len(), 2);
    assert!(atomic.mutations.iter().any(|it| it.conflict_resolution_strategy() == Fail));
}

#[tokio::test(start_paused = true)]
async fn stuck_and_dropped_neighbours_do_not_use_up_a_calls_time() {
    let (engine, db) = opened().await;
    put(&db, 1, 1).await.unwrap();
    engine.inject_times(Rpc::Commit, Fault::LoseRequest, 6);
    assert!(timeout(SECOND, deposit(&db, 1, 1)).await.is_err());
    for n in 2..7 {
        assert!(timeout(SECOND, put(&db, n, n)).await.is_err());
    }
    let hurried = db.with_timeout(SECOND / 10);
    put(&hurried, 0, 1).await.unwrap();
    add(&hurried, 0, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_its_turn_ends_at_its_own_deadline_and_is_never_sent() {
    for stuck in [1, 70] {
        let (engine, db) = opened().await;
        engine.stall();
        for n in 0..stuck {
            assert!(timeout(20 * MILLISECOND, put(&db, n, 1)).await.is_err());
        }
        let (hurried, number) = (db.with_timeout(SECOND), if stuck == 1 { 0 } else { 99 });
        let start = Instant::now();
        let (first, second) = tokio::join!(put(&hurried, number, 2), add(&hurried, 0, 2));
        assert_eq!([kind_of(first), kind_of(second)], [ErrorKind::Timeout; 2]);
        assert!(start.elapsed() < 2 * SECOND);
        engine.resume();
        sleep(SECOND).await;
        assert_eq!((balance(&db, 0).await, balance(&db, 99).await), (Some(1), None));
        put(&db, number, 3).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn deferred_keys_are_asked_for_again_and_answers_are_put_in_order() {
    let (engine, db) = opened().await;
    db.put_all((0..10).filter(|n| *n != 5).map(|n| (key(n), account(n)))).await.unwrap();
    engine.limit_lookups(4).shuffle_lookups(true);
    let found = db.get_all((0..10).map(key)).await.unwrap();
    let found = found.iter().map(|it| it.as_ref().map(|it| it.balance));
    assert!(found.eq((0..10).map(|n| (n != 5).then_some(n))));
    let lookups = requests::<pb::LookupRequest>(&engine, Rpc::Lookup);
    assert!(lookups.iter().map(|lookup| lookup.keys.len()).eq([10, 6, 2]));
}

#[tokio::test(start_paused = true)]
async fn no_lookup_holds_over_a_thousand_keys() {
    let (engine, db) = opened().await;
    let found = db.get_all((0..2_300).rev().map(key)).await.unwrap();
    assert_eq!(found.iter().position(Option::is_some), Some(2_299));
    let lookups = requests::<pb::LookupRequest>(&engine, Rpc::Lookup);
    assert!(lookups.len() == 3 && lookups.iter().all(|lookup| lookup.keys.len() <= 1_000));
}
