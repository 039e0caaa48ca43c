//! A database in the mode OPTIMISTIC_WITH_ENTITY_GROUPS, where a transaction takes 25 groups.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pb::mutation::Operation::{Delete, Insert, Update, Upsert};

use super::*;

/// A server of such a database, and how many commits it has refused.
async fn limited() -> (Mock, Arc<AtomicUsize>) {
    let refusals = Arc::new(AtomicUsize::new(0));
    let count = refusals.clone();
    let refuse = move |call: Call| {
        let is_refused = call.method == "Commit" && groups_of(&call) > 25;
        count.fetch_add(is_refused.into(), SeqCst);
        let text = "operating on too many entity groups in a single transaction.";
        std::future::ready(
            is_refused.then(|| Reply::Status(tonic::Code::InvalidArgument, text.into())),
        )
    };
    (server(Options::default(), refuse).await, refusals)
}

fn groups_of(commit: &Call) -> usize {
    let request = pb::CommitRequest::decode(&*commit.message).unwrap();
    let root = |mutation: pb::Mutation| match mutation.operation.unwrap() {
        Insert(it) | Update(it) | Upsert(it) => it.key.unwrap().path[0].encode_to_vec(),
        Delete(key) => key.path[0].encode_to_vec(),
    };
    let roots: HashSet<_> = request.mutations.into_iter().map(root).collect();
    if request.transaction_selector.is_some() { roots.len() } else { 0 }
}

#[tokio::test]
async fn shared_commits_and_their_receipts_fit_after_the_first_refusal() {
    let (mock, refusals) = limited().await;
    let db = connect(&mock).await;
    let accounts = |start| (start..start + 200).map(|n| (key(n), account(n)));
    let mut stored = db.insert_all(accounts(0)).await.unwrap();
    let at_first = refusals.load(SeqCst);
    assert!(at_first > 0);

    db.exactly_once().insert_all(accounts(200)).await.unwrap();
    stored.iter_mut().for_each(|it| it.balance += 1);
    db.save_all(&mut stored).await.unwrap();
    let created = join_all((0..100).map(|n| db.create(account(n)))).await;
    assert!(created.iter().all(Result::is_ok));
    db.put_all((0..600).map(|n| (key(n), account(n)))).await.unwrap();
    assert_eq!((count(&db).await.unwrap(), refusals.load(SeqCst)), (700, at_first));
}

#[tokio::test]
async fn a_transaction_has_all_25_groups_and_is_told_why_it_cannot_have_more() {
    for reads in [false, true] {
        let (mock, _) = limited().await;
        let db = connect(&mock).await;
        let write = async |db: &Datastore, groups| {
            let transaction = db.transaction(async |tx| {
                if reads {
                    tx.get(&key(0)).await?;
                }
                (0..groups).try_for_each(|n| tx.put(&key(n), &account(groups)))
            });
            transaction.await
        };
        write(&db, 25).await.unwrap();
        for error in
            [write(&db, 26).await, write(&db.exactly_once(), 25).await].map(Result::unwrap_err)
        {
            assert_eq!(error.kind(), ErrorKind::Rejected);
            assert!(error.to_string().contains("25 entity groups"), "{error}");
        }
        write(&db.exactly_once(), 24).await.unwrap();
        assert_eq!((balance(&db, 0).await, count(&db).await.unwrap()), (Some(24), 25));
    }
}
