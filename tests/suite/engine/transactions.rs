use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::advance;

use super::*;

#[tokio::test]
async fn an_optimistic_commit_is_aborted_exactly_when_what_it_read_has_changed() {
    let row = |id, n, odd| put(id, &[("n", int(n)), ("odd", int(odd))]);
    let changes = [
        (row(2, 99, 0), true),
        (row(50, 99, 0), true),
        (row(4, 99, 0), false),
        (row(2, 2, 0), false),
        (delete(3), true),
        (row(60, 2, 1), true),
        (row(60, 2, 0), false),
        (row(60, 4, 1), false),
        (delete(5), false),
    ];
    for (change, aborts) in changes {
        let db = Db::numbered(9).await;
        db.set_concurrency(Concurrency::Optimistic);
        let begin = Read::NewTransaction(Default::default());
        let id = db.lookup([2, 50], Some(begin)).await.unwrap().transaction;
        let two =
            pb::Query { limit: Some(2), ..query(vec![filter("odd", Op::Equal, int(1))], &["n"]) };
        db.commit(vec![change.clone()]).await.unwrap();
        assert_eq!(db.ids_at(two, inside(&id)).await, [1, 3]);
        let outcome = code(db.finish(&id, vec![put(70, &[])]).await);
        assert_eq!(outcome, aborts.then_some(Code::Aborted), "{change:?}");
        assert_eq!(code(db.finish(&id, vec![]).await), Some(Code::InvalidArgument));
        assert_eq!(db.open_transactions(), 0);
    }
}

#[tokio::test]
async fn a_query_on_an_empty_kind_guards_against_its_first_entity() {
    let db = Db::default();
    db.set_concurrency(Concurrency::Optimistic);
    let id = db.begin().await;
    assert_eq!(db.ids_at(query(vec![], &["n"]), inside(&id)).await, [0; 0]);
    db.commit(vec![put(1, &[("n", int(1))])]).await.unwrap();
    assert_eq!(code(db.finish(&id, vec![put(2, &[])]).await), Some(Code::Aborted));
}

#[tokio::test]
async fn a_read_only_transaction_cannot_write() {
    let db = Db::default();
    let mode = Some(pb::transaction_options::Mode::ReadOnly(Default::default()));
    let begin = Read::NewTransaction(pb::TransactionOptions { mode });
    let id = db.lookup([1], Some(begin)).await.unwrap().transaction;
    assert_eq!(code(db.finish(&id, vec![put(1, &[])]).await), Some(Code::InvalidArgument));
}

#[tokio::test(start_paused = true)]
async fn transactions_expire_when_idle_or_old() {
    let db = Db::default();
    let (idle, busy) = (db.begin().await, db.begin().await);
    for _ in 0..5 {
        advance(Duration::from_secs(50)).await;
        db.lookup([1], inside(&busy)).await.unwrap();
    }
    assert_eq!(code(db.lookup([1], inside(&idle)).await), Some(Code::InvalidArgument));
    assert_eq!(db.open_transactions(), 1);
    advance(Duration::from_secs(21)).await;
    assert_eq!(code(db.finish(&busy, vec![]).await), Some(Code::InvalidArgument));
}

#[tokio::test(start_paused = true)]
async fn every_read_time_of_the_last_hour_is_a_snapshot() {
    let db = Db::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = BTreeMap::new();
    let mut snapshots = Vec::new();
    for round in 0..40 {
        let mut mutations = Vec::new();
        for id in (1..=200).filter(|_| rng.bool()).collect::<Vec<_>>() {
            let n = rng.i64(0..20);
            mutations.push(if n < 4 { delete(id) } else { put(id, &[("n", int(n))]) });
            model.insert(id, n);
        }
        model.retain(|_, n| *n >= 4);
        db.commit(mutations).await.unwrap();
        // One index is kept up as the data changes; the other is built from its history.
        let time = db.batch(query(vec![], &["n"]), None).await.unwrap().read_time;
        snapshots.push((round, time.map(Read::ReadTime), model.clone()));
        advance(Duration::from_secs(119)).await;
    }
    for (round, read, model) in snapshots {
        let lookup = db.lookup(1..=200, read.clone()).await;
        if round < 10 {
            assert_eq!(code(lookup), Some(Code::InvalidArgument));
            continue;
        }
        let mut ids = Vec::from_iter(model.keys().copied());
        assert_eq!(Vec::from_iter(lookup.unwrap().found.iter().map(id_of)), ids);
        for (order, sign) in [("n", 1), ("-n", -1)] {
            ids.sort_by_key(|id| (sign * model[id], *id));
            assert_eq!(db.ids_at(query(vec![], &[order]), read.clone()).await, ids);
        }
    }
}
