//! `Store`, a transaction's further calls and namespaces, and `delete_tree`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use typed_datastore::memory::{Concurrency, Fault};
use typed_datastore::{
    Code, Datastore, Entity, Error, ErrorKind, Key, KeyId, Record, Result, Rpc, Store, Transaction,
    key,
};

use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq, Default)]
#[datastore(parent = Self)]
struct Folder {
    #[datastore(index)]
    size: i64,
    link: Option<Key<Folder>>,
}

#[derive(Entity, Debug)]
#[datastore(parent = Folder)]
struct Pass {
    #[datastore(expires)]
    until: SystemTime,
}

fn folder(size: i64) -> Folder {
    Folder { size, link: None }
}

fn id(number: i64) -> KeyId {
    KeyId::from_id(number).unwrap()
}

async fn size_of(db: &Datastore, key: &Key<Folder>) -> Option<i64> {
    db.get(key).await.unwrap().map(|folder| folder.size)
}

/// Makes every call, and returns the sizes that it then reads.
async fn exercise(store: &impl Store) -> Result<Vec<Option<i64>>> {
    assert_eq!(store.query::<Folder>().count().await?, 0);
    let (a, b) = (key!(Folder, "a"), key!(Folder, "b"));
    let created = store.create(folder(1)).await?;
    assert_eq!(store.insert(&a, folder(2)).await?.size, 2);
    assert_eq!(kind_of(store.insert(&a, folder(9)).await), ErrorKind::AlreadyExists);
    store.put(&b, &folder(3)).await?;
    assert_eq!(store.update(&a, |folder| folder.size *= 10).await?.size, 20);
    store.delete(&b).await?;
    assert_eq!(kind_of(store.update(&b, |_| {}).await), ErrorKind::NotFound);
    assert!(store.get(&b).await?.is_none());
    let found = store.get_all([created.key(), &a, &b]).await?;
    Ok(found.iter().map(|it| it.as_ref().map(|folder| folder.size)).collect())
}

#[tokio::test]
async fn one_function_gives_the_same_on_a_handle_and_in_a_transaction_when_spawned() {
    let db = db().await;
    let (one, other) = (db.namespace("one").unwrap(), db.namespace("other").unwrap());
    let direct = tokio::spawn(async move { exercise(&one).await });
    let atomic =
        tokio::spawn(async move { other.transaction(async |tx| exercise(tx).await).await });
    for (name, task) in [("one", direct), ("other", atomic)] {
        assert_eq!(task.await.unwrap().unwrap(), [Some(1), Some(20), None]);
        let stored = db.namespace(name).unwrap().query::<Folder>();
        assert_eq!(stored.sum(Folder::fields().size()).await.unwrap(), 21);
    }
}

#[tokio::test]
async fn a_transaction_inserts_what_it_does_not_find() {
    let db = db().await;
    let (a, b, gone) = (key!(Folder, "a"), key!(Folder, "b"), key!(Folder, "gone"));
    let body = async |tx: &Transaction| {
        let kept = tx.get_or_insert(&a, || Folder { size: 1, link: Some(b.clone()) }).await?;
        let raised = tx.update_or_insert(&b, || folder(10), |folder| folder.size += 1).await?;
        let refused = tx.try_update(&a, |folder| {
            folder.size = 99;
            Err(Error::new(ErrorKind::InvalidValue, "no"))
        });
        assert_eq!(kind_of(refused.await), ErrorKind::InvalidValue);
        let rows = [kept.clone().into_inner(), Folder { size: 0, link: Some(gone.clone()) }];
        let linked = tx.get_referenced(&rows, |row| &row.link).await?;
        assert_eq!((linked.len(), linked[&b].size), (1, raised.size));
        Ok::<_, Error>((kept, raised))
    };
    for size in [11, 12] {
        let (kept, raised) = db.transaction(body).await.unwrap();
        assert_eq!((kept.size, raised.size), (1, size));
        assert_eq!(db.get_all([&a, &b]).await.unwrap(), [Some(kept), Some(raised)]);
    }
}

#[tokio::test(start_paused = true)]
async fn racing_transactions_that_insert_lose_no_edit() {
    for concurrency in [Concurrency::Optimistic, Concurrency::Pessimistic] {
        let (engine, db) = embedded();
        engine.set_concurrency(concurrency).set_latency(Duration::from_millis(5));
        let key = key!(Folder, "a");
        let add = async |tx: &Transaction| {
            tx.update_or_insert(&key, Folder::default, |folder| folder.size += 1).await
        };
        futures::future::try_join_all((0..5).map(|_| db.transaction(add))).await.unwrap();
        assert_eq!(size_of(&db, &key).await, Some(5));
    }
}

#[tokio::test]
async fn a_transaction_inserts_over_an_expired_entity() {
    let (_, db) = embedded();
    let key: Key<Pass> = key!(Folder, "a").child(id(1));
    let day = Duration::from_secs(24 * 60 * 60);
    let now = db.clock().now();
    db.put(&key, &Pass { until: now - day }).await.unwrap();
    let renew = async |tx: &Transaction| tx.get_or_insert(&key, || Pass { until: now + day }).await;
    let renewed = db.transaction(renew).await.unwrap();
    assert_eq!(db.get(&key).await.unwrap().unwrap().version(), renewed.version());
}

#[tokio::test(start_paused = true)]
async fn callbacks_run_in_order_and_only_for_the_attempt_that_committed() {
    let (engine, db) = embedded();
    let log = Arc::new(Mutex::new(Vec::new()));
    let run = async |outcome: Result<()>| {
        let body = async |tx: &Transaction| {
            tx.update_or_insert(&key!(Folder, "a"), Folder::default, |it| it.size += 1).await?;
            let [first, last] = [log.clone(), log.clone()];
            tx.after_commit(move || first.lock().unwrap().push("first"));
            tx.after_commit(|| std::panic::resume_unwind(Box::new(())));
            tx.namespace("acme")?.after_commit(move || last.lock().unwrap().push("last"));
            outcome.clone()
        };
        let outcome = db.transaction(body).await.map_err(|error| error.kind());
        (outcome, std::mem::take(&mut *log.lock().unwrap()))
    };
    engine.inject(Rpc::Commit, Fault::Abort);
    assert_eq!(run(Ok(())).await, (Ok(()), vec!["first", "last"]));
    let refusal = Error::new(ErrorKind::InvalidValue, "no");
    assert_eq!(run(Err(refusal)).await, (Err(ErrorKind::InvalidValue), vec![]));
    engine.inject(Rpc::Commit, Fault::CutConnection);
    assert_eq!(run(Ok(())).await, (Err(ErrorKind::OutcomeUnknown), vec![]));
}

#[tokio::test]
async fn a_transaction_writes_several_namespaces_together_or_not_at_all() {
    let db = db().await;
    let acme = db.namespace("acme").unwrap();
    let (a, b) = (key!(Folder, "a"), key!(Folder, "b"));
    let sign_up = async |listed: &Key<Folder>| {
        db.transaction(async |tx| {
            tx.insert(listed, folder(1))?;
            tx.namespace("acme")?.insert(&a, folder(2))
        })
        .await
    };
    sign_up(&a).await.unwrap();
    assert_eq!(kind_of(sign_up(&b).await), ErrorKind::AlreadyExists);
    assert_eq!(size_of(&db, &b).await, None);
    assert_eq!([size_of(&db, &a).await, size_of(&acme, &a).await], [Some(1), Some(2)]);

    let moved = db.transaction(async |tx| {
        let here = tx.update(&a, |folder| folder.size += 10).await?;
        let tenant = tx.namespace("acme")?;
        // What it has written to a kind in one namespace hides nothing in another.
        assert_eq!(tenant.query::<Folder>().count().await?, 1);
        let there = tenant.update(&a, |folder| folder.size += 20).await?;
        assert_eq!(kind_of(tenant.query::<Folder>().count().await), ErrorKind::Misuse);
        assert_eq!(tenant.default_namespace()?.get(&a).await?.unwrap().size, 11);
        assert_eq!(tx.namespace("acme")?.get(&a).await?.unwrap().size, 22);
        Ok::<_, Error>((here, there))
    });
    let (here, there) = moved.await.unwrap();
    assert_eq!([db.get(&a).await.unwrap(), acme.get(&a).await.unwrap()], [Some(here), Some(there)]);
}

#[tokio::test]
async fn a_key_keeps_its_guard_among_a_transactions_namespaces() {
    let db = db().await;
    let here = db.insert(&key!(Folder, "a"), folder(1)).await.unwrap();
    let escaped = db.transaction(async |tx| {
        let tenant = tx.namespace("acme")?;
        let linking = Folder { size: 0, link: Some(here.key().clone()) };
        assert_eq!(kind_of(tenant.get(here.key()).await), ErrorKind::WrongPartition);
        assert_eq!(kind_of(tenant.save(&here)), ErrorKind::WrongPartition);
        assert_eq!(kind_of(tenant.create(linking).await), ErrorKind::WrongPartition);
        assert_eq!(kind_of(tx.namespace("")), ErrorKind::InvalidName);
        Ok::<_, Error>(tenant)
    });
    let escaped = escaped.await.unwrap();
    assert_eq!(kind_of(escaped.put(&key!(Folder, "b"), &folder(2))), ErrorKind::Misuse);
    assert_eq!(kind_of(escaped.get(&key!(Folder, "b")).await), ErrorKind::Misuse);
    assert_eq!(kind_of(escaped.namespace("other")), ErrorKind::Misuse);
}

#[tokio::test(start_paused = true)]
async fn writes_to_another_namespace_keep_their_place_and_their_receipt() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let acme = db.namespace("acme").unwrap();
    let key = key!(Folder, "a");
    let values = [folder(1), folder(2), folder(3), folder(4)];
    let through_transaction = async |value: &Folder| {
        db.transaction(async |tx| tx.namespace("acme")?.put(&key, value)).await
    };
    acme.put(&key, &values[0]).await.unwrap();
    tokio::try_join!(
        biased;
        acme.put(&key, &values[0]),
        through_transaction(&values[1]),
        acme.put(&key, &values[2]),
        through_transaction(&values[3]),
    )
    .unwrap();
    assert_eq!([size_of(&db, &key).await, size_of(&acme, &key).await], [None, Some(4)]);

    let counter = acme.counter("edits").unwrap();
    let edit = async |tx: &Transaction| {
        let tenant = tx.namespace("acme")?;
        counter.add_in(&tenant, 1).await?;
        tenant.transform(&key, [Folder::fields().size().increment(1)])?;
        tx.update_or_insert(&key, Folder::default, |folder| folder.size += 1).await
    };
    engine.inject(Rpc::Commit, Fault::CutConnection);
    db.exactly_once().transaction(edit).await.unwrap();
    assert_eq!([size_of(&db, &key).await, size_of(&acme, &key).await], [Some(1), Some(5)]);
    assert_eq!(counter.total().await.unwrap(), 1);
}

/// A root with `width` children, the first of which has an expired child of another kind.
async fn plant(db: &Datastore, root: &Key<Folder>, width: i64) {
    let children = (1..=width).map(|number| root.child::<Folder>(id(number)));
    db.put_all(children.chain([root.clone()]).map(|key| (key, folder(0)))).await.unwrap();
    let pass = root.child::<Folder>(id(1)).child(id(1));
    db.put(&pass, &Pass { until: SystemTime::UNIX_EPOCH }).await.unwrap();
}

async fn tree_size(db: &Datastore, root: &Key<Folder>) -> usize {
    db.query::<Record>().ancestor(root).keys().fetch(10_000).await.unwrap().len()
}

#[tokio::test]
async fn a_tree_is_deleted_whole_and_alone() {
    let db = db().await;
    let acme = db.namespace("acme").unwrap();
    let (a, ab) = (key!(Folder, "a"), key!(Folder, "ab"));
    for (db, root) in [(&db, &a), (&db, &ab), (&acme, &a)] {
        plant(db, root, 3).await;
    }
    assert_eq!(kind_of(db.read_only().delete_tree(&a).await), ErrorKind::ReadOnly);
    assert_eq!(db.delete_tree(&a).await.unwrap(), 4);
    assert_eq!(db.delete_tree(&a).await.unwrap(), 0);
    assert_eq!(tree_size(&db, &a).await, 0);
    assert_eq!([tree_size(&db, &ab).await, tree_size(&acme, &a).await], [5, 5]);

    let both = async |tx: &Transaction| {
        assert_eq!(kind_of(db.delete_tree(&ab).await), ErrorKind::Misuse);
        tx.create_child(&ab, folder(0)).await?;
        Ok::<_, Error>([tx.delete_tree(&ab).await?, tx.namespace("acme")?.delete_tree(&a).await?])
    };
    assert_eq!(db.transaction(both).await.unwrap(), [5, 4]);
    assert_eq!([tree_size(&db, &ab).await, tree_size(&acme, &a).await], [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_large_tree_keeps_its_root_until_the_rest_is_gone() {
    let (engine, db) = embedded();
    let root = key!(Folder, "a");
    plant(&db, &root, 1000).await;
    let refused = db.transaction(async |tx| Ok::<_, Error>(kind_of(tx.delete_tree(&root).await)));
    assert_eq!(refused.await.unwrap(), ErrorKind::InvalidValue);
    assert_eq!(tree_size(&db, &root).await, 1002);

    engine.limit_query_batches(500);
    engine.inject(Rpc::RunQuery, Fault::Delay(Duration::ZERO));
    engine.inject(Rpc::RunQuery, Fault::Delay(Duration::ZERO));
    engine.inject(Rpc::RunQuery, Fault::FailBefore(Code::PermissionDenied));
    assert_eq!(kind_of(db.delete_tree(&root).await), ErrorKind::PartlyStored);
    assert_eq!((tree_size(&db, &root).await, size_of(&db, &root).await), (502, Some(0)));

    // This child comes in behind the first pass.
    engine.set_latency(Duration::from_millis(10));
    let late = async {
        tokio::time::sleep(Duration::from_millis(15)).await;
        db.put(&root.child(id(1)), &folder(0)).await
    };
    assert_eq!(tokio::try_join!(db.delete_tree(&root), late).unwrap().0, 502);
    assert_eq!(tree_size(&db, &root).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_child_that_races_with_a_transactions_delete_is_not_left_behind() {
    for concurrency in [Concurrency::Optimistic, Concurrency::Pessimistic] {
        let (engine, db) = embedded();
        let root = key!(Folder, "a");
        plant(&db, &root, 1).await;
        engine.set_concurrency(concurrency);
        let delete = db.transaction(async |tx| {
            let deleted = tx.delete_tree(&root).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
            deleted
        });
        let add = db.transaction(async |tx| {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if tx.get(&root).await?.is_some() {
                tx.create_child(&root, folder(0)).await?;
            }
            Ok(())
        });
        tokio::try_join!(delete, add).unwrap();
        assert_eq!(tree_size(&db, &root).await, 0);
    }
}
