//! Transactions, and writes that are committed together.

use futures::future::join_all;
use typed_datastore::memory::Concurrency;
use typed_datastore::{Error, Transaction};

use super::*;
use crate::support::*;

async fn ada_and_bob(db: Datastore) -> Datastore {
    db.put_all([(key(1), user("ada")), (key(2), user("bob"))]).await.unwrap();
    db
}

async fn swap(tx: &Transaction) -> Result<()> {
    let second = tx.get(&key::<User>(2)).await?.unwrap();
    let mut email = second.email.clone();
    tx.update(&key::<User>(1), |user| std::mem::swap(&mut user.email, &mut email)).await?;
    tx.update(&key::<User>(2), |user| user.email = email).await.map(drop)
}

#[tokio::test]
async fn values_can_pass_between_entities_in_one_commit() {
    let db = ada_and_bob(db().await).await;
    db.transaction(swap).await.unwrap();
    assert_eq!([owner(&db, "ada").await, owner(&db, "bob").await], [Some(2), Some(1)]);

    let writes = db.writes();
    writes.insert(&key(3), user("ada")).unwrap();
    writes.transform(&key(2), [User::fields().email().set("bob")]).unwrap();
    writes.delete(&key::<User>(1)).unwrap();
    db.commit(writes).await.unwrap();
    assert_eq!([owner(&db, "ada").await, owner(&db, "bob").await], [Some(3), Some(2)]);
    assert_eq!(marker_count(&db).await, 2);
}

#[tokio::test]
async fn a_commit_with_a_taken_value_stores_nothing_and_names_the_entity() {
    let db = ada_and_bob(db().await).await;
    for email in ["ada", "bob", "new"] {
        let add = |writes: &typed_datastore::Writes| {
            writes.insert(&key(3), user("new"))?;
            writes.put(&key(2), &user("bob"))?;
            writes.insert(&key(4), user(email))
        };
        let writes = db.writes();
        add(&writes).unwrap();
        let after_read =
            async |tx: &Transaction| tx.get(&key::<User>(1)).await.and_then(|_| add(tx));
        for result in [db.commit(writes).await.map(drop), db.transaction(after_read).await] {
            assert_eq!(result.as_ref().unwrap_err().key().unwrap().id(), Some(4));
            assert_taken(result, "email");
        }
    }
    assert_eq!((owner(&db, "new").await, marker_count(&db).await), (None, 2));
}

#[tokio::test]
async fn a_failed_commit_of_several_writes_names_the_one_that_failed() {
    let db = db().await;
    let nobody = |visits| User { email: None, visits };
    let mut stored = db.insert_all((1..=3).map(|id| (key(id), nobody(0)))).await.unwrap();
    db.put(&key(2), &nobody(1)).await.unwrap();
    stored.iter_mut().for_each(|user| user.visits = 5);
    // With no unique value the commit has no markers, and with one it has.
    for extra in [nobody(0), user("ada")] {
        for (kind, culprit) in [(ErrorKind::Conflict, 2), (ErrorKind::AlreadyExists, 3)] {
            let add = |writes: &typed_datastore::Writes| {
                writes.insert(&key(10), extra.clone())?;
                match kind {
                    ErrorKind::Conflict => stored.iter().try_for_each(|user| writes.save(user)),
                    _ => (3..=4).try_for_each(|id| writes.insert(&key(id), nobody(0))),
                }
            };
            let writes = db.writes();
            add(&writes).unwrap();
            let after_read =
                async |tx: &Transaction| tx.get(&key::<User>(9)).await.and_then(|_| add(tx));
            for result in [db.commit(writes).await.map(drop), db.transaction(after_read).await] {
                let error = result.unwrap_err();
                let named = error.key().and_then(Key::id);
                assert_eq!((error.kind(), named, error.property()), (kind, Some(culprit), None));
            }
        }
    }
}

#[tokio::test]
async fn get_by_sees_its_transactions_writes() {
    let db = ada_and_bob(db().await).await;
    let run = db.transaction(async |tx| {
        let owner = async |email: &str| {
            let found = tx.get_by(User::fields().email(), email).await;
            found.map(|found| found.and_then(|user| user.key().id()))
        };
        assert_eq!(owner("ADA").await?, Some(1));
        tx.put(&key(1), &user("eve"))?;
        tx.delete(&key::<User>(2))?;
        assert_eq!(
            [owner("ada").await?, owner("bob").await?, owner("eve").await?],
            [None, None, Some(1)]
        );
        tx.transform(&key(1), [User::fields().email().set("bob")])?;
        assert_eq!(kind_of(owner("bob").await), ErrorKind::Misuse);
        let escaped = db.get_by(User::fields().email(), "ada").await;
        assert_eq!(kind_of(escaped), ErrorKind::Misuse);
        Ok::<_, Error>(())
    });
    run.await.unwrap();
    assert_eq!((owner(&db, "bob").await, marker_count(&db).await), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn racing_transactions_that_look_before_they_create_agree_on_one_entity() {
    for concurrency in [Concurrency::Pessimistic, Concurrency::Optimistic] {
        let (engine, _) = embedded();
        engine.set_concurrency(concurrency).set_latency(ms(10));
        let sign_up =
            async |tx: &Transaction| match tx.get_by(User::fields().email(), "ada").await? {
                Some(found) => Ok(found.key().clone()),
                None => tx.create(user("ada")).await,
            };
        let racers = (0..6).map(async |_| engine.datastore().transaction(sign_up).await.unwrap());
        let keys = join_all(racers).await;
        assert!(keys.iter().all(|key| *key == keys[0]), "{keys:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_read_an_old_value_runs_again_and_does_not_find_it_taken() {
    let (engine, db) = embedded();
    engine.set_concurrency(Concurrency::Optimistic);
    let db = ada_and_bob(db).await;
    let slow_swap = db.transaction(async |tx| {
        swap(tx).await?;
        tokio::time::sleep(SECOND).await;
        Ok::<_, Error>(())
    });
    let meddle = async {
        tokio::time::sleep(ms(500)).await;
        rename(&db, 1, "eve").await.unwrap();
        db.put(&key(3), &user("ada")).await.unwrap();
    };
    tokio::join!(slow_swap, meddle).0.unwrap();
    assert_eq!([owner(&db, "bob").await, owner(&db, "eve").await], [Some(1), Some(2)]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_rests_on_a_changed_read_runs_the_closure_again() {
    let f = User::fields();
    for case in ["get_by", "query", "key", "swap"] {
        let (engine, db) = embedded();
        engine.set_concurrency(Concurrency::Optimistic);
        let db = ada_and_bob(db).await;
        let slow = db.transaction(async move |tx| {
            let is_free = match case {
                "get_by" => tx.get_by(f.email(), "eve").await?.is_none(),
                "query" => tx.query::<User>().count().await? == 2,
                "key" => tx.get(&key::<User>(3)).await?.is_none(),
                _ => {
                    let mut bob = tx.get(&key::<User>(2)).await?.unwrap();
                    let email = bob.email.take();
                    tx.put(&key(1), &User { email, visits: 0 })?;
                    tx.put(&key(2), &user("ada"))?;
                    false
                }
            };
            if is_free {
                tx.insert(&key(if case == "key" { 3 } else { 4 }), user("eve"))?;
            }
            tokio::time::sleep(SECOND).await;
            Ok::<_, Error>(is_free)
        });
        let meddle = async {
            tokio::time::sleep(ms(500)).await;
            db.put(&key(2), &user("eve")).await.unwrap();
            db.put(&key(3), &user("bob")).await.unwrap();
        };
        assert!(!tokio::join!(slow, meddle).0.expect(case), "{case}");
    }
}
