//! What the hosted service's answers mean. Each text is one that Google's service or emulators give.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tonic::Code;
use typed_datastore::memory::Fault;
use typed_datastore::{Indexing, KeyId, Kind, Record, Value, WriteStatus};

use super::*;

const NO_DATABASE: &str = "The database orders does not exist for project demo Please visit \
    https://console.cloud.google.com/datastore/setup?project=demo to add a Cloud Datastore or \
    Cloud Firestore database.";
const NO_KEY: &str = "The customer-managed encryption key required by the requested resource is \
    not accessible. Error reason:  generic::permission_denied";
const NATIVE_MODE: &str = "The Cloud Datastore API is not available for Firestore in Native mode \
    database projects/demo/databases/orders.";

/// A client of a server that holds accounts 0 and 1, and refuses calls when told to.
struct Refuser {
    db: Datastore,
    mock: Mock,
    refusals: Arc<Mutex<Option<Refusals>>>,
}

struct Refusals {
    rpc: Rpc,
    reply: Reply,
    left: usize,
}

impl Refuser {
    async fn start() -> Self {
        let refusals = Arc::new(Mutex::new(None::<Refusals>));
        let planned = refusals.clone();
        let refuse = move |call: Call| {
            let mut planned = planned.lock();
            let due = planned.as_mut().filter(|it| it.rpc.name() == call.method && it.left > 0);
            std::future::ready(due.map(|it| {
                it.left -= 1;
                it.reply.clone()
            }))
        };
        let mock = server(Options::default(), refuse).await;
        let db = connect(&mock).await;
        db.put_all(accounts(2)).await.unwrap();
        Self { db, mock, refusals }
    }

    fn refuse(&self, rpc: Rpc, times: usize, code: Code, text: &str) {
        let reply = Reply::Status(code, text.into());
        *self.refusals.lock() = Some(Refusals { rpc, reply, left: times });
    }
}

fn accounts(count: i64) -> impl Iterator<Item = (Key<Account>, Account)> {
    (0..count).map(|n| (key(n), account(n)))
}

#[tokio::test]
async fn the_limit_on_ramping_up_is_retried_and_a_used_up_quota_is_not() {
    for text in [
        "This database has exceeded their daily quota or the ramp up limit for writes, please \
         retry with exponential backoff.",
        "Some resource has been exhausted, perhaps a per-user quota.",
    ] {
        let server = Refuser::start().await;
        server.refuse(Rpc::Commit, 2, Code::ResourceExhausted, text);
        server.db.put_all(accounts(10)).await.unwrap();
        assert_eq!(count(&server.db).await.unwrap(), 10);
    }
    let server = Refuser::start().await;
    server.refuse(Rpc::Commit, 1, Code::ResourceExhausted, "Quota exceeded.");
    assert_eq!(kind_of(put(&server.db, 0, 1).await), ErrorKind::Exhausted);
}

#[tokio::test]
async fn a_database_that_cannot_be_used_is_reported_at_once_and_no_entity_is_blamed() {
    for (code, text, cause) in [
        (Code::NotFound, NO_DATABASE, "database does not exist"),
        (Code::NotFound, "The project demo does not exist.", "database does not exist"),
        (Code::NotFound, "", "database does not exist"),
        (Code::FailedPrecondition, NO_KEY, "cannot use the database's encryption key"),
        (Code::FailedPrecondition, NATIVE_MODE, "not in Datastore mode"),
    ] {
        let server = Refuser::start().await;
        let db = &server.db;
        let version = db.exactly_once().put(&key(0), &account(0)).await.unwrap();
        server.refuse(Rpc::Commit, usize::MAX, code, text);

        let before = server.mock.calls();
        let many = db.put_all(accounts(500)).await.unwrap_err();
        assert_eq!(server.mock.calls(), before + 1);
        let not_stored =
            many.outcomes().iter().filter(|it| matches!(it.status, WriteStatus::NotStored(_)));
        assert_eq!(not_stored.count(), 500);

        let mut errors = vec![
            many,
            db.put_if(&key(0), &account(1), version).await.unwrap_err(),
            db.exactly_once().put_if(&key(0), &account(1), version).await.unwrap_err(),
            db.update(&key(0), |it| it.balance += 1).await.unwrap_err(),
            db.transform(&key(0), [Account::fields().balance().increment(1)]).await.unwrap_err(),
            deposit(db, 0, 1).await.unwrap_err(),
        ];
        server.refuse(Rpc::Lookup, 1, code, text);
        errors.push(db.get_all([key(0), key(1)]).await.unwrap_err());
        server.refuse(Rpc::RunQuery, 1, code, text);
        errors.push(db.query::<Account>().first().await.unwrap_err());
        for error in errors {
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(cause),
                "{error:?}"
            );
        }
    }
}

#[tokio::test]
async fn not_found_in_new_words_is_the_entitys_only_where_one_was_needed() {
    let server = Refuser::start().await;
    let version = server.db.put(&key(0), &account(0)).await.unwrap();
    server.refuse(Rpc::Commit, usize::MAX, Code::NotFound, "Nothing there.");
    assert_eq!(kind_of(server.db.put_all(accounts(9)).await), ErrorKind::Config);
    assert_eq!(kind_of(server.db.put_if(&key(0), &account(1), version).await), ErrorKind::Conflict);
}

#[tokio::test]
async fn a_keys_name_is_not_taken_for_the_services_words() {
    let server = Refuser::start().await;
    let version = server.db.put(&key(0), &account(0)).await.unwrap();
    for (code, text, kind) in [
        (Code::NotFound, "no entity to update: [Account, the database]", ErrorKind::Conflict),
        (
            Code::InvalidArgument,
            "The value of \"invalid base version\" is long",
            ErrorKind::Rejected,
        ),
    ] {
        server.refuse(Rpc::Commit, 1, code, text);
        assert_eq!(kind_of(server.db.put_if(&key(0), &account(1), version).await), kind);
    }
}

#[tokio::test]
async fn a_wrong_base_version_is_a_conflict_under_any_code() {
    let server = Refuser::start().await;
    let db = &server.db;
    let version = db.put(&key(0), &account(0)).await.unwrap();
    for code in [Code::InvalidArgument, Code::FailedPrecondition, Code::Aborted, Code::Unknown] {
        for text in [
            "Invalid base version, it is greater than the stored version: 7",
            "the stored version (8) does not match the required base version (7)",
        ] {
            server.refuse(Rpc::Commit, 1, code, text);
            let error = db.put_if(&key(0), &account(1), version).await.unwrap_err();
            assert_eq!((error.kind(), error.key()), (ErrorKind::Conflict, Some(&key(0).untyped())));
            assert_eq!(error.status().unwrap().code as i32, code as i32);

            server.refuse(Rpc::Commit, 1, code, text);
            db.update(&key(1), |it| it.balance += 1).await.unwrap();
        }
    }
    assert_eq!(balance(db, 1).await, Some(9));
}

#[tokio::test]
async fn a_dead_transaction_runs_again_in_any_words() {
    let server = Refuser::start().await;
    for text in [
        "The referenced transaction has expired or is no longer valid.",
        "transaction closed",
        "Transaction is invalid or closed.",
        "Transaction is invalid or expired.",
    ] {
        for rpc in [Rpc::RunQuery, Rpc::Commit] {
            server.refuse(rpc, 1, Code::InvalidArgument, text);
            let runs = AtomicUsize::new(0);
            let transaction = server.db.transaction(async |tx| {
                runs.fetch_add(1, SeqCst);
                tx.get(&key(1)).await?;
                tx.query::<Account>().first().await?;
                tx.update(&key(0), |it| it.balance += 1).await
            });
            transaction.await.unwrap();
            assert_eq!(runs.into_inner(), 2, "{text}");
        }
    }
    assert_eq!(balance(&server.db, 0).await, Some(8));
}

#[tokio::test]
async fn an_index_that_is_building_is_not_missing() {
    let server = Refuser::start().await;
    let text = "The index for this query is not ready to serve. See the Datastore Indexes page in \
        the Admin Console.";
    server.refuse(Rpc::RunQuery, 1, Code::FailedPrecondition, text);
    let query = server.db.query::<Account>().order(Account::fields().key().desc());
    let error = query.first().await.unwrap_err();
    assert_eq!((error.kind(), error.missing_index()), (ErrorKind::IndexNotReady, None));
}

#[tokio::test]
async fn a_cursor_that_cannot_be_parsed_is_a_bad_token() {
    let server = Refuser::start().await;
    let query = server.db.query::<Account>();
    let token = query.page(1, None).await.unwrap().next;
    server.refuse(Rpc::RunQuery, 2, Code::InvalidArgument, "Error parsing protocol message");
    assert_eq!(kind_of(query.page(1, token.as_ref()).await), ErrorKind::InvalidPageToken);
    assert_eq!(kind_of(query.page(1, None).await), ErrorKind::InvalidQuery);
}

#[tokio::test(start_paused = true)]
async fn an_aggregation_has_all_of_the_calls_time() {
    let (engine, db) = embedded();
    put(&db, 0, 0).await.unwrap();
    engine.inject_times(Rpc::RunAggregationQuery, Fault::Delay(55 * SECOND), 10);
    assert_eq!(count(&db).await.unwrap(), 1);
    assert_eq!(
        db.read_only_transaction(async |tx| tx.query::<Account>().count().await).await.unwrap(),
        1
    );
    assert_eq!(engine.count(Rpc::RunAggregationQuery), 2);
}

#[derive(Entity)]
#[datastore(kind = "__Stat_Kind__")]
struct KindStatistics {
    count: i64,
}

#[tokio::test]
async fn statistics_can_be_read_and_not_written() {
    let kind = Kind::new("__Stat_Kind__").unwrap();
    let row = pb::EntityResult {
        entity: Some(pb::Entity {
            key: Some(pb::Key {
                partition_id: Some(pb::PartitionId {
                    project_id: "demo".into(),
                    ..Default::default()
                }),
                path: vec![pb::key::PathElement {
                    kind: kind.to_string(),
                    id_type: Some(pb::key::path_element::IdType::Name("Account".into())),
                }],
            }),
            properties: named([("count", int(7)), ("timestamp", timestamp(1, 0))]),
        }),
        cursor: vec![1],
        ..Default::default()
    };
    let batch = pb::QueryResultBatch {
        entity_results: vec![row.clone()],
        more_results: pb::query_result_batch::MoreResultsType::NoMoreResults.into(),
        ..Default::default()
    };
    let answer = move |call: Call| {
        let reply = match &*call.method {
            "Lookup" => Some(
                pb::LookupResponse { found: vec![row.clone()], ..Default::default() }
                    .encode_to_vec(),
            ),
            "RunQuery" => Some(
                pb::RunQueryResponse { batch: Some(batch.clone()), ..Default::default() }
                    .encode_to_vec(),
            ),
            _ => None,
        };
        std::future::ready(reply.map(|bytes| Reply::Message(bytes.into())))
    };
    let mock = server(Options::default(), answer).await;
    let db = connect(&mock).await;

    let record = db.records(&kind).first().await.unwrap().unwrap();
    assert_eq!(record.get("count"), Some(&Value::from(7)));
    assert_eq!(record.key(), &kind.key(KeyId::from_name("Account").unwrap()));
    let typed: Key<KindStatistics> = record.key().to_string().parse().unwrap();
    assert_eq!(db.get(&typed).await.unwrap().unwrap().count, 7);

    let mut forged = Record::new();
    forged.set_with("count", 8, Indexing::Indexed).unwrap();
    assert_eq!(kind_of(db.put(record.key(), &forged).await), ErrorKind::Rejected);
    for name in ["__Stat_", "__Stat_Kind", "__kind__"] {
        assert_eq!(kind_of(Kind::legacy(name)), ErrorKind::InvalidName);
    }
}
