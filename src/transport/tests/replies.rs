//! What is sent, and what each kind of reply means.

use h2::Reason;

use super::mock::framed;
use super::*;

async fn outcome_of(reply: Reply) -> Result<Bytes, Failure> {
    let mock = Mock::start(move |_| std::future::ready(reply.clone())).await;
    call(&connect(&mock).await, "request").await
}

#[tokio::test]
async fn every_method_names_its_database_and_its_time() {
    let mock = Mock::start(async |call: Call| {
        let millis: u64 = call.header("grpc-timeout").strip_suffix('m').unwrap().parse().unwrap();
        assert!((1..=30_000).contains(&millis));
        Reply::Message(format!("{} {}", call.method, call.header("x-goog-request-params")).into())
    })
    .await;
    assert_eq!(call(&connect(&mock).await, "").await.unwrap(), "Commit project_id=demo");

    let (project, database) = ("a.com:b&c\n".into(), "my-db".into());
    let grpc = Grpc::connect(GrpcSettings { project, database, ..settings(&mock.url()) });
    let grpc = grpc.await.unwrap();
    use Rpc::*;
    let reads = [Lookup, RunQuery, RunAggregationQuery];
    for rpc in
        reads.into_iter().chain([BeginTransaction, Commit, Rollback, AllocateIds, ReserveIds])
    {
        let seen = grpc.call(rpc, Bytes::new(), Instant::now() + AMPLE).await.unwrap();
        assert_eq!(seen, format!("{rpc:?} project_id=a.com%3Ab%26c%0A&database_id=my-db"));
    }
}

#[tokio::test]
async fn messages_of_any_size_come_back_whole() {
    let mock = Mock::start(echo).await;
    let grpc = connect(&mock).await;
    for size in [0, 1, 250, 16_379, 16_380, 1 << 20, 20 << 20] {
        let message: Bytes = b"0123456".repeat(size / 7 + 1)[..size].to_vec().into();
        assert!(call(&grpc, message.clone()).await.unwrap() == message, "{size}");
    }
}

#[tokio::test]
async fn a_reply_in_pieces_is_joined_and_never_overwrites_one_still_held() {
    let mock = Mock::start(async |call: Call| {
        let bytes = framed(&call.message);
        let pieces = bytes.chunks(2).map(Bytes::copy_from_slice).chain([Bytes::new()]);
        Reply::Raw(pieces.collect(), vec![("grpc-status", "0")])
    })
    .await;
    let grpc = connect(&mock).await;
    assert_eq!(call(&grpc, "dropped at once").await.unwrap(), "dropped at once");
    let held = call(&grpc, "held").await.unwrap();
    assert_eq!(call(&grpc, "the next one").await.unwrap(), "the next one");
    assert_eq!(held, "held");
}

#[tokio::test]
async fn a_status_is_an_answer() {
    let failure = outcome_of(Reply::Status(Code::Aborted, "100% büsy\n".into())).await.unwrap_err();
    assert_eq!((failure.delivery, failure.code), (Delivery::Answered, Code::Aborted));
    assert_eq!(failure.message, "100% büsy\n");

    let trailers = vec![("grpc-status", "5"), ("grpc-status-details-bin", "not base64!")];
    let late = outcome_of(Reply::Raw(vec![framed(b"ignored")], trailers)).await;
    assert_eq!(fate(late), (Delivery::Answered, Code::NotFound));
}

#[tokio::test]
async fn only_a_refused_stream_counts_as_never_sent() {
    let refused = outcome_of(Reply::Reset(Reason::REFUSED_STREAM)).await;
    assert_eq!(fate(refused), (Delivery::NeverSent, Code::Unavailable));
    let resets = [Reason::NO_ERROR, Reason::CANCEL, Reason::INTERNAL_ERROR].map(Reply::Reset);
    for reply in resets.into_iter().chain([500, 502, 503].map(Reply::Http)) {
        assert_eq!(fate(outcome_of(reply).await), (Delivery::Unanswered, Code::Unavailable));
    }
}

#[tokio::test]
async fn an_unreadable_reply_settles_nothing() {
    let ok = |frames| Reply::Raw(frames, vec![("grpc-status", "0")]);
    for reply in [
        Reply::Http(200),
        Reply::Status(Code::Ok, String::new()),
        ok(vec![]),
        ok(vec![framed(b"short").slice(..3)]),
        ok(vec![framed(b"short").slice(..7)]),
        ok(vec![framed(b"one"), framed(b"two")]),
        ok(vec![[framed(b"one"), framed(b"two")].concat().into()]),
        ok(vec![Bytes::from_static(&[1, 0, 0, 0, 0])]),
        ok(vec![Bytes::from_static(&[0, 255, 255, 255, 255])]),
        Reply::Raw(vec![framed(b"no status")], vec![]),
        Reply::Raw(vec![framed(b"odd status")], vec![("grpc-status", "fine")]),
    ] {
        let outcome = outcome_of(reply.clone()).await;
        assert_eq!(fate(outcome), (Delivery::Unanswered, Code::Internal), "{reply:?}");
    }
}

#[tokio::test]
async fn a_deadline_tells_whether_the_request_left() {
    let mock = Mock::start(|_| std::future::pending()).await;
    let grpc = connect(&mock).await;
    let past = grpc.call(Rpc::Commit, Bytes::new(), Instant::now()).await;
    assert_eq!(fate(past), (Delivery::NeverSent, Code::DeadlineExceeded));
    let soon = Instant::now() + Duration::from_millis(300);
    let waited = grpc.call(Rpc::Commit, Bytes::new(), soon).await;
    assert_eq!(fate(waited), (Delivery::Unanswered, Code::DeadlineExceeded));
    until(|| mock.calls() == 1).await;
}
