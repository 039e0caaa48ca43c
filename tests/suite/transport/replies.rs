//! What is sent, and what each kind of reply means.

use std::collections::BTreeSet;

use bytes::Bytes;
use h2::Reason;

use super::*;
use crate::support::mock::framed;

/// The outcome of a `put` whose first attempt gets `reply`.
async fn put_answered(reply: Reply) -> Result<()> {
    let first = Mutex::new(Some(reply));
    let mock = server(Options::default(), move |_| std::future::ready(first.lock().take())).await;
    put(&connect(&mock).await, 0, 1).await
}

/// The fields that all eight requests have.
#[derive(Message)]
struct Destination {
    #[prost(string, tag = "8")]
    project: String,
    #[prost(string, tag = "9")]
    database: String,
}

#[tokio::test]
async fn every_rpc_names_its_database_in_header_and_body_and_has_a_deadline() {
    for (database, header) in
        [("", "project_id=a.com%3Ab"), ("my-db", "project_id=a.com%3Ab&database_id=my-db")]
    {
        let (mock, calls) = recording(false).await;
        let builder = Datastore::builder("a.com:b").database(database);
        let db = builder.emulator(mock.address().to_string()).connect().await.unwrap();
        db.reserve_ids([db.create(account(1)).await.unwrap().key()]).await.unwrap();
        db.query::<Account>().first().await.and(count(&db).await).unwrap();
        assert_eq!(kind_of(deposit(&db, 0, 1).await), ErrorKind::NotFound);
        db.close().await;
        let calls = calls.lock();
        for call in calls.iter() {
            let to = Destination::decode(&*call.message).unwrap();
            assert_eq!((&*to.project, &*to.database), ("a.com:b", database));
            assert_eq!(call.header("x-goog-request-params"), header);
            let millis = call.header("grpc-timeout").strip_suffix('m').unwrap();
            assert!((1..=60_000).contains(&millis.parse().unwrap()));
        }
        assert_eq!(BTreeSet::from_iter(calls.iter().map(|call| &call.method)).len(), RPCS.len());
    }
}

#[derive(Entity, PartialEq)]
struct File {
    text: String,
}

#[tokio::test]
async fn replies_of_any_size_come_back_whole() {
    let (mock, calls) = recording(false).await;
    let db = connect(&mock).await;
    for (files, size) in [(1, 0), (1, 16_300), (9, 1_000_000), (21, 1_000_000)] {
        let file = File { text: "0123456".repeat(size / 7) };
        let keys = Vec::from_iter((1..=files).map(|id| Key::<File>::from_id(id).unwrap()));
        db.put_all(keys.iter().map(|key| (key, &file))).await.unwrap();
        calls.lock().clear();
        let found = db.get_all(&keys).await.unwrap();
        assert!(found.into_iter().all(|found| *found.unwrap() == file));
        assert_eq!(calls.lock().len(), 1);
    }
}

#[tokio::test]
async fn a_reply_in_pieces_is_joined_and_never_overwrites_one_still_held() {
    let engine = Engine::new();
    let in_pieces = |reply| {
        let Reply::Message(message) = reply else { return reply };
        let bytes = framed(&message);
        let pieces = bytes.chunks(2).map(Bytes::copy_from_slice).chain([Bytes::new()]);
        Reply::Raw(pieces.collect(), vec![("grpc-status", "0")])
    };
    let mock = Mock::start(move |call| serve(engine.clone(), call).map(in_pieces)).await;
    let db = connect(&mock).await;
    db.put_all((0..3).map(|n| (key(n), account(n)))).await.unwrap();
    let mut held = db.query::<Account>().stream();
    for n in 0..3 {
        assert_eq!(held.try_next().await.unwrap().unwrap().balance, n);
        assert_eq!(balance(&db, 2 - n).await, Some(2 - n));
    }
}

#[tokio::test]
async fn a_status_is_an_answer() {
    let refusal = Reply::Status(tonic::Code::PermissionDenied, "100% büsy".into());
    let error = put_answered(refusal).await.unwrap_err();
    assert!(error.kind() == ErrorKind::PermissionDenied && error.to_string().contains("100% büsy"));

    let trailers = vec![("grpc-status", "7"), ("grpc-status-details-bin", "not base64!")];
    let late = put_answered(Reply::Raw(vec![framed(b"ignored")], trailers)).await;
    assert_eq!(kind_of(late), ErrorKind::PermissionDenied);
}

#[tokio::test]
async fn only_a_refused_stream_is_sent_again() {
    put_answered(Reply::Reset(Reason::REFUSED_STREAM)).await.unwrap();
    let resets = [Reason::NO_ERROR, Reason::CANCEL, Reason::INTERNAL_ERROR].map(Reply::Reset);
    for reply in resets.into_iter().chain([403, 500, 502, 503].map(Reply::Http)) {
        assert_eq!(kind_of(put_answered(reply).await), ErrorKind::OutcomeUnknown);
    }
}

#[tokio::test]
async fn an_unreadable_reply_settles_nothing() {
    let confirm = |conflict_detected| {
        let mutation_results = vec![pb::MutationResult { conflict_detected, ..Default::default() }];
        framed(&pb::CommitResponse { mutation_results, ..Default::default() }.encode_to_vec())
    };
    let (good, ok) = (confirm(false), |frames| Reply::Raw(frames, vec![("grpc-status", "0")]));
    put_answered(ok(vec![good.clone()])).await.unwrap();
    for reply in [
        Reply::Http(200),
        Reply::Status(tonic::Code::Ok, String::new()),
        ok(vec![]),
        ok(vec![framed(b"")]),
        ok(vec![confirm(true)]),
        ok(vec![good.slice(..3)]),
        ok(vec![good.slice(..6)]),
        ok(vec![good.clone(), good.clone()]),
        ok(vec![good.repeat(2).into()]),
        ok(vec![[&[1], &good[1..]].concat().into()]),
        ok(vec![Bytes::from_static(&[0, 255, 255, 255, 255])]),
        Reply::Raw(vec![good.clone()], vec![]),
        Reply::Raw(vec![good.clone()], vec![("grpc-status", "fine")]),
    ] {
        assert_eq!(
            kind_of(put_answered(reply.clone()).await),
            ErrorKind::OutcomeUnknown,
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn a_deadline_tells_whether_the_request_left() {
    let mock = Mock::start(|_| std::future::pending()).await;
    let db = connect(&mock).await;
    assert_eq!(kind_of(put(&db.with_timeout(Duration::ZERO), 0, 1).await), ErrorKind::Timeout);
    assert_eq!(kind_of(put(&db.with_timeout(SECOND), 0, 1).await), ErrorKind::OutcomeUnknown);
    until(|| mock.calls() == 1).await;
}
