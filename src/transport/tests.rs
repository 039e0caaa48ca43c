//! The gRPC transport against servers on loopback.

#[path = "../../tests/support/mock.rs"]
mod mock;
#[path = "../../tests/support/proxy.rs"]
mod proxy;

mod connections;
mod credentials;
mod replies;

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::Code;

use self::mock::{Call, Mock, Options, Reply};
use super::{Delivery, Endpoint, Failure, Grpc, GrpcSettings, Rpc, Transport};
use crate::{ErrorKind, pb};

/// Longer than any test should take.
const AMPLE: Duration = Duration::from_secs(30);

fn settings(url: &str) -> GrpcSettings {
    GrpcSettings {
        project: "demo".into(),
        database: String::new(),
        endpoint: Endpoint::parse(url).unwrap(),
        credentials: None,
        root_certificates: Vec::new(),
        max_connections: 4,
        keepalive: AMPLE,
    }
}

async fn connect(mock: &Mock) -> Grpc {
    Grpc::connect(settings(&mock.url())).await.unwrap()
}

async fn echo(call: Call) -> Reply {
    Reply::Message(call.message)
}

async fn call(grpc: &Grpc, message: impl Into<Bytes>) -> Result<Bytes, Failure> {
    grpc.call(Rpc::Commit, message.into(), Instant::now() + AMPLE).await
}

fn fate(outcome: Result<Bytes, Failure>) -> (Delivery, Code) {
    let failure = outcome.unwrap_err();
    (failure.delivery, failure.code)
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + AMPLE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        sleep(Duration::from_millis(2)).await;
    }
}

#[test]
fn addresses_are_read_or_refused() {
    assert_eq!(Endpoint::parse("https://datastore.googleapis.com/").unwrap(), Endpoint::hosted());
    for (value, url) in [
        ("localhost:8081", "http://localhost:8081"),
        ("http://127.0.0.1:8081", "http://127.0.0.1:8081"),
        ("::1:8432", "http://[::1]:8432"),
        ("[::1]:8432", "http://[::1]:8432"),
    ] {
        let endpoint = Endpoint::emulator(value).unwrap();
        assert!(endpoint.is_plain_text());
        assert_eq!(endpoint.to_string(), url);
    }
    for value in ["", "localhost", ":80", "::1", "a:0", "a:65536", "https://a:1", "a:1/b"] {
        assert_eq!(Endpoint::emulator(value).unwrap_err().kind(), ErrorKind::Config, "{value}");
    }
    for url in ["a:1", "http://a", "ftp://a:1", "https://a:x", "https://a/b", "https://u:secret@a"]
    {
        let error = Endpoint::parse(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{url}");
        assert!(!error.to_string().contains("secret"));
    }
}

#[tokio::test]
#[ignore = "needs an emulator: run it under scripts/with-emulator"]
async fn an_emulator_stores_reads_and_refuses() {
    let host = std::env::var("DATASTORE_EMULATOR_HOST").unwrap();
    let url = Endpoint::emulator(&host).unwrap().to_string();
    let grpc = Grpc::connect(settings(&url)).await.unwrap();
    let key = |id| pb::Key {
        partition_id: None,
        path: vec![pb::key::PathElement {
            kind: "Large".into(),
            id_type: Some(pb::key::path_element::IdType::Id(id)),
        }],
    };
    let insert = |id| {
        let value = pb::Value {
            exclude_from_indexes: true,
            value_type: Some(pb::value::ValueType::StringValue("x".repeat(900_000))),
            meaning: 0,
        };
        let entity = pb::Entity { key: Some(key(id)), properties: [("v".into(), value)].into() };
        let operation = Some(pb::mutation::Operation::Insert(entity));
        let commit = pb::CommitRequest {
            project_id: "demo".into(),
            mode: pb::commit_request::Mode::NonTransactional.into(),
            mutations: vec![pb::Mutation { operation, ..Default::default() }],
            ..Default::default()
        };
        call(&grpc, commit.encode_to_vec())
    };
    for id in 1..=8 {
        insert(id).await.unwrap();
    }
    assert_eq!(fate(insert(1).await), (Delivery::Answered, Code::AlreadyExists));

    let keys = (1..=8).map(key).collect();
    let lookup = pb::LookupRequest { project_id: "demo".into(), keys, ..Default::default() };
    let reply = grpc.call(Rpc::Lookup, lookup.encode_to_vec().into(), Instant::now() + AMPLE);
    assert_eq!(pb::LookupResponse::decode(reply.await.unwrap()).unwrap().found.len(), 8);
}
