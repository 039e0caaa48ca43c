//! Every way to make a call fails alike, and the error keeps what the service said.

use futures::StreamExt;

use super::*;
use crate::support::mock::{Mock, Reply};

#[tokio::test(start_paused = true)]
async fn a_commit_is_exactly_once_if_either_handle_is_and_both_meters_count_it() {
    for settles_writes in [true, false] {
        let (engine, db) = embedded();
        db.exactly_once().put(&key(0), &account(0)).await.unwrap();
        let (writer, writer_meter) = db.metered();
        let (committer, committer_meter) = db.metered();
        let (writer, committer) = match settles_writes {
            true => (writer.exactly_once(), committer),
            false => (writer, committer.exactly_once()),
        };

        let writes = writer.writes();
        writes.insert(&key(1), account(1)).unwrap();
        engine.inject(Rpc::Commit, Fault::CutConnection);
        committer.commit(writes).await.unwrap();

        assert_eq!(balance(&db, 1).await, Some(1));
        assert!(writer_meter.cost().writes >= 1);
        assert_eq!(writer_meter.cost(), committer_meter.cost());
    }
}

#[tokio::test]
async fn an_update_of_nothing_bills_no_write_in_a_transaction_either() {
    let (db, meter) = db().await.metered();
    put(&db, 0, 0).await.unwrap();
    meter.take();
    add(&db, 0, 0).await.unwrap();
    deposit(&db, 0, 0).await.unwrap();
    assert_eq!(meter.cost().writes, 0);
}

#[tokio::test]
async fn every_failed_read_names_its_key() {
    let (engine, db) = embedded();
    engine.inject_times(Rpc::Lookup, Fault::FailBefore(Code::PermissionDenied), 100);
    let wanted = key(7);
    let errors = [
        db.get(&wanted).await.err(),
        db.get_all([&wanted]).await.err(),
        db.at(engine.clock().now()).get(&wanted).await.err(),
        db.transaction(async |tx| tx.get(&wanted).await).await.err(),
        db.read_only_transaction(async |tx| tx.get_all([&wanted]).await).await.err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert_eq!(error.key(), Some(&wanted.untyped()), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_resumes_after_any_failure_that_may_pass() {
    for code in [Code::ResourceExhausted, Code::Aborted, Code::Unavailable, Code::Internal] {
        let (engine, db) = embedded();
        db.create_all((0..5).map(account)).await.unwrap();
        engine.inject_times(Rpc::RunQuery, Fault::FailBefore(code), 10_000);

        let mut stream = db.query::<Account>().stream();
        stream.try_next().await.unwrap_err();
        engine.clear_faults();
        assert_eq!(collect(stream).await.len(), 5, "{code:?}");
    }
}

#[tokio::test]
async fn a_stream_that_cannot_go_on_never_looks_ended() {
    let (engine, db) = embedded();
    engine.inject(Rpc::RunQuery, Fault::FailBefore(Code::PermissionDenied));
    let refused = db.query::<Account>().stream();
    let invalid = db.query::<Account>().ancestor(&key(0)).ancestor(&key(1)).stream();

    for (stream, kind) in
        [(refused, ErrorKind::PermissionDenied), (invalid, ErrorKind::InvalidQuery)]
    {
        let kinds: Vec<_> = stream.take(3).map(kind_of).collect().await;
        assert_eq!(kinds, [kind; 3]);
    }
    assert_eq!(engine.count(Rpc::RunQuery), 1);
}

#[tokio::test]
async fn a_users_names_do_not_decide_the_kind_of_error() {
    let text = "cannot use the properties cursor, index and \"transaction has expired\" so";
    let refusing = async |code| {
        let mock = Mock::start(move |_| async move { Reply::Status(code, text.into()) }).await;
        let db = Datastore::builder("mock").endpoint(mock.url()).connect().await.unwrap();
        // One over all kinds reads no catalog first.
        let query = db.query::<typed_datastore::Record>();
        [
            kind_of(query.page(5, None).await),
            kind_of(query.count().await),
            kind_of(db.get(&key(0)).await),
        ]
    };
    use ErrorKind::{InvalidQuery, MissingIndex, Rejected};
    assert_eq!(
        refusing(tonic::Code::InvalidArgument).await,
        [InvalidQuery, InvalidQuery, Rejected]
    );
    assert_eq!(
        refusing(tonic::Code::FailedPrecondition).await,
        [MissingIndex, MissingIndex, Rejected]
    );
    assert_eq!(refusing(tonic::Code::Unimplemented).await, [Rejected; 3]);
}

#[tokio::test(start_paused = true)]
async fn an_error_from_the_service_keeps_its_code_and_text() {
    let (engine, db) = opened().await;
    let code_of =
        |error: Error| error.status().filter(|it| !it.message.is_empty()).map(|it| it.code);
    let mut stale = db.get(&key(0)).await.unwrap().unwrap();
    add(&db, 0, 1).await.unwrap();

    assert_eq!(code_of(db.save(&mut stale).await.unwrap_err()), Some(Code::FailedPrecondition));
    let taken = db.insert_all([(key(0), account(0)), (key(1), account(0))]).await.unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::PartlyStored);
    assert_eq!(code_of(taken), Some(Code::AlreadyExists));

    engine.inject(Rpc::Commit, Fault::FailAfter(Code::Internal));
    assert_eq!(code_of(put(&db, 0, 0).await.unwrap_err()), Some(Code::Internal));
    engine.inject_times(Rpc::Commit, Fault::Abort, 10_000);
    assert_eq!(code_of(deposit(&db, 0, 1).await.unwrap_err()), Some(Code::Aborted));

    engine.clear_faults().require_indexes(typed_datastore::Indexes::new());
    let by_key = db.query::<Account>().order(Account::fields().key().desc());
    assert_eq!(code_of(by_key.first().await.unwrap_err()), Some(Code::FailedPrecondition));

    engine.inject(Rpc::Commit, Fault::CutConnection);
    assert_eq!(put(&db, 0, 0).await.unwrap_err().status(), None);
}

#[tokio::test]
async fn the_status_of_a_secret_kind_has_its_code_alone() {
    #[derive(Entity, Debug)]
    #[datastore(secret_key)]
    struct Login {}

    let (_, db) = embedded();
    let key = Key::<Login>::from_name("hunter2").unwrap();
    db.insert(&key, Login {}).await.unwrap();
    let error = db.insert(&key, Login {}).await.unwrap_err();
    let status = error.status().unwrap();
    assert_eq!((status.code, status.message.as_str()), (Code::AlreadyExists, ""));
}

#[tokio::test(start_paused = true)]
async fn only_what_stored_nothing_and_may_pass_is_transient() {
    let (engine, db) = opened().await;
    for (fault, is_transient) in [
        (Fault::ConnectionRefused, true),
        (Fault::Abort, true),
        (Fault::FailBefore(Code::ResourceExhausted), true),
        (Fault::FailBefore(Code::PermissionDenied), false),
        (Fault::CutConnection, false),
    ] {
        engine.clear_faults().inject_times(Rpc::Commit, fault, 10_000);
        assert_eq!(put(&db, 0, 1).await.unwrap_err().is_transient(), is_transient, "{fault:?}");
    }
}

#[tokio::test]
async fn an_error_about_a_value_names_its_property() {
    #[derive(Entity, Debug)]
    #[datastore(kind = "Account")]
    struct Narrow {
        balance: u8,
        counts: Vec<u64>,
    }
    let (_, db) = embedded();
    put(&db, 0, 300).await.unwrap();
    let undecodable = db.get(&key(0).cast::<Narrow>().unwrap()).await.unwrap_err();
    assert_eq!(undecodable.property(), Some("balance"));
    let unstorable = db.create(Narrow { balance: 0, counts: vec![1, u64::MAX] }).await.unwrap_err();
    assert_eq!(unstorable.property(), Some("counts[1]"));
    assert_eq!(add(&db, 9, 1).await.unwrap_err().property(), None);
}

/// The text of an error and of its causes, as anyhow prints them.
fn report(error: &Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[tokio::test(start_paused = true)]
async fn a_cause_is_reported_once() {
    #[derive(Entity, Debug)]
    #[datastore(validate = refuse)]
    struct Refused {}

    fn refuse(_: &Refused) -> Result<(), &'static str> {
        Err("never valid")
    }

    let (engine, db) = opened().await;
    let invalid = db.create(Refused {}).await.unwrap_err();
    let taken = db.insert_all([(key(0), account(0))]).await.unwrap_err();
    engine.inject(Rpc::Commit, Fault::FailAfter(Code::Unavailable));
    let unknown = db.put_all([(key(1), account(0))]).await.unwrap_err();

    for (error, cause) in [
        (&invalid, "never valid"),
        (&taken, "exists already"),
        (&unknown, "may or may not"),
        (&unknown, "the service is unavailable"),
    ] {
        assert_eq!(report(error).matches(cause).count(), 1, "{}", report(error));
    }
}

/// Polls `future` on this thread, with no tokio runtime, until it is ready.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = Box::pin(future);
    (0..100).find_map(|_| future.as_mut().now_or_never()).expect("the call ends")
}

#[test]
fn every_call_outside_a_runtime_is_an_error() {
    let (engine, db) = embedded();
    let past = db.at(engine.clock().now());
    let query = db.query::<Account>();
    let slow = typed_datastore::scale::Ramp::new().up_to(1).unwrap().split(1, 2).unwrap();
    let kinds = [
        kind_of(block_on(db.get(&key(0)))),
        kind_of(block_on(db.get_all([key(0)]))),
        kind_of(block_on(past.get(&key(0)))),
        kind_of(block_on(put(&db, 0, 0))),
        kind_of(block_on(add(&db, 0, 1))),
        kind_of(block_on(deposit(&db, 0, 1))),
        kind_of(block_on(db.create(account(0)))),
        kind_of(block_on(db.create_all([account(0)]))),
        kind_of(block_on(db.service_time())),
        kind_of(block_on(query.first())),
        kind_of(block_on(query.count())),
        kind_of(block_on(query.stream().try_next())),
        kind_of(block_on(db.bulk_write((0..3).map(|at| (key(at), account(0)))).into_future())),
        kind_of(block_on(db.bulk_insert([(key(0), account(0))]).ramp(slow).into_future())),
        kind_of(block_on(query.delete("all").into_future())),
        kind_of(block_on(db.audit::<Account>().into_future())),
        kind_of(block_on(db.delete_namespace("acme").into_future())),
    ];
    assert_eq!(kinds, [ErrorKind::Closed; 17]);
    block_on(db.close());
}
