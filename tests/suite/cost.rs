//! A meter agrees with the engine's bill.

use futures::future::join_all;
use typed_datastore::memory::{Fault, Usage};
use typed_datastore::{Cost, Datastore, Error, Rpc};

use crate::queries::{Task, store_tasks, task, task_key};
use crate::sharded::{Event, event};
use crate::support::*;

fn billed(cost: Cost) -> [u64; 4] {
    [cost.reads, cost.writes, cost.deletes, cost.small_operations]
}

fn used(usage: Usage) -> [u64; 4] {
    [usage.reads, usage.writes, usage.deletes, usage.small_operations]
}

async fn mixed_work(db: &Datastore, n: i64) -> Result<(), Error> {
    let (f, key, tasks) = (Task::fields(), task_key(n), db.query::<Task>());
    db.get(&key).await?;
    db.get_all([task_key(100 + n), task_key(-1 - n)]).await?;
    db.update(&key, |task| task.score += 1.0).await?;
    db.transform(&key, [f.score().increment(1.0)]).await?;
    let created = db.create(task(n)).await?;
    db.delete(created.key()).await?;
    db.create_all((0..5).map(event)).await?;
    db.transaction(async |tx| tx.update(&key, |task| task.name.push('!')).await).await?;
    tasks.page(7, None).await?;
    tasks.clone().filter(f.n().lt(0)).first().await?;
    tasks.clone().filter(f.n().ge(0)).filter(f.score().ge(0.0)).page(3, None).await?;
    tasks.clone().filter(f.n().is_in(0..70)).page(5, None).await?;
    collect(tasks.clone().distinct(f.bonus()).stream()).await;
    collect(tasks.clone().keys().limit(310).stream()).await;
    tasks.count_up_to(10).await?;
    tasks.count().await?;
    tasks.sum(f.n()).await?;
    tasks.explain().await?;
    let events = db.query::<Event>().order(Event::fields().at().desc());
    events.page(3, None).await?;
    events.count().await.map(drop)
}

#[tokio::test]
async fn meters_add_up_to_the_bill_when_their_calls_share_rpcs() {
    let (engine, db) = embedded();
    store_tasks(&db, 1100).await;
    let (before, rpcs_before) = (engine.usage(), engine.total_count());
    let (db, whole) = db.metered();
    let users: Vec<_> = (0..6).map(|_| db.metered()).collect();
    let work = users.iter().zip(0..).map(|((db, _), n)| mixed_work(db, n));
    join_all(work).await.into_iter().for_each(Result::unwrap);

    let (mut sum, bill) = (Cost::default(), used(engine.usage() - before));
    users.iter().for_each(|(_, meter)| sum += meter.cost());
    assert_eq!(billed(whole.cost()), bill);
    assert_eq!(whole.cost().rpcs, engine.total_count() - rpcs_before);
    assert_eq!(billed(sum), bill);
    assert!(sum.rpcs > whole.cost().rpcs, "some were shared");
}

#[tokio::test]
async fn each_meter_pays_for_its_own_part_of_a_shared_rpc() {
    let (engine, db) = embedded();
    let ((one, small), (other, large)) = (db.metered(), db.metered());
    let (key, keys) = (task_key(0), (1..4).map(task_key));
    let (_, _, _) = tokio::join!(db.get(&key), one.get(&key), other.get_all(keys));
    assert!(engine.count(Rpc::Lookup) < 3);
    assert_eq!((small.cost().reads, small.cost().rpcs), (1, 1));
    assert_eq!((large.take().reads, large.cost()), (3, Cost::default()));
}

#[tokio::test(start_paused = true)]
async fn retries_and_deferred_keys_are_rpcs_but_not_reads() {
    let (engine, db) = embedded();
    let (db, meter) = db.metered();
    engine.limit_lookups(2).inject_times(Rpc::Lookup, Fault::ConnectionRefused, 2);
    db.get_all((0..4).map(task_key)).await.unwrap();
    let cost = meter.cost();
    assert_eq!((cost.rpcs, cost.retries, cost.reads), (4, 2, 4));
}
