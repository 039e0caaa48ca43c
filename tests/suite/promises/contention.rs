//! Separate clients that race for one entity.

use super::*;

/// Has each of several clients run `work` a few times, and returns how many runs that is.
async fn race(fixture: &Fixture, work: impl AsyncFn(&Datastore) -> Result<()>) -> i64 {
    // Each lost race costs seconds on the Firestore emulator.
    let (clients, rounds) = if backend() == Backend::Firestore { (2, 1) } else { (4, 5) };
    let client = async |_| {
        let db = fixture.client(|builder| builder).await;
        for _ in 0..rounds {
            work(&db).await.unwrap();
        }
    };
    join_all((0..clients).map(client)).await;
    clients * rounds
}

#[tokio::test]
async fn no_transaction_is_lost() {
    let fixture = Fixture::new().await;
    put(&fixture.db, 0, 0).await.unwrap();
    let runs = race(&fixture, async |db| deposit(db, 0, 1).await).await;
    let more = race(&fixture, async |db| deposit(&db.exactly_once(), 0, 1).await).await;
    assert_eq!(balance(&fixture.db, 0).await, Some(runs + more));
}

#[tokio::test]
async fn no_update_is_lost_and_one_first_writer_wins() {
    let (fixture, key) = (Fixture::new().await, key(0));
    let raise = async |db: &Datastore| {
        db.update_or_insert(&key, || account(100), |it| it.balance += 1).await.map(drop)
    };
    let runs = race(&fixture, raise).await;
    assert_eq!(balance(&fixture.db, 0).await, Some(100 + runs));
}

#[tokio::test]
async fn a_race_to_insert_or_to_save_a_query_result_is_contention_and_no_conflict() {
    let fixture = Fixture::new().await;
    let insert_or_raise = async |db: &Datastore| {
        let transaction = db.transaction(async |tx| match tx.get(&key(0)).await? {
            None => tx.insert(&key(0), account(1)),
            Some(_) => tx.update(&key(0), |it| it.balance += 1).await.map(drop),
        });
        transaction.await
    };
    let raise_the_first = async |db: &Datastore| {
        let transaction = db.transaction(async |tx| {
            let mut first = tx.query::<Account>().first().await?.unwrap();
            first.balance += 1;
            tx.save(&first)
        });
        transaction.await
    };
    let runs = race(&fixture, insert_or_raise).await + race(&fixture, raise_the_first).await;
    assert_eq!(balance(&fixture.db, 0).await, Some(runs));
}
