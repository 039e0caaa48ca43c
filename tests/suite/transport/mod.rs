//! The gRPC transport, against an engine behind a server on loopback.

mod account;
mod answers;
mod connections;
mod credentials;
mod entity_groups;
mod environment;
mod replies;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use typed_datastore::memory::Engine;
use typed_datastore::{Builder, Datastore, Entity, ErrorKind, Key, Result, RetryPolicy, Rpc};

use self::account::{Account, account, balance, deposit, key, put};
use crate::promises::alive_tasks;
use crate::support::mock::{Call, Mock, Options, Reply};
use crate::support::*;

/// Longer than any test should take.
const AMPLE: Duration = Duration::from_secs(30);
const BRIEF: Duration = Duration::from_millis(200);

const RPCS: [Rpc; 8] = {
    use Rpc::*;
    [
        Lookup,
        RunQuery,
        RunAggregationQuery,
        BeginTransaction,
        Commit,
        Rollback,
        AllocateIds,
        ReserveIds,
    ]
};

async fn serve(engine: Engine, call: Call) -> Reply {
    let rpc = RPCS.into_iter().find(|rpc| rpc.name() == call.method).unwrap();
    match engine.raw(rpc, &call.message).await {
        Ok(reply) => Reply::Message(reply.into()),
        Err(status) => Reply::Status(tonic::Code::from_i32(status.code as i32), status.message),
    }
}

/// A server with an engine, which answers those calls that `intercept` does not.
async fn server<F: Future<Output = Option<Reply>> + Send + 'static>(
    options: Options,
    intercept: impl Fn(Call) -> F + Send + Sync + 'static,
) -> Mock {
    let engine = Engine::new();
    let handler = move |call: Call| {
        let (intercepted, engine) = (intercept(call.clone()), engine.clone());
        async move {
            match intercepted.await {
                Some(reply) => reply,
                None => serve(engine, call).await,
            }
        }
    };
    Mock::start_with(options, handler).await
}

pub async fn engine_server(tls: bool) -> Mock {
    recording(tls).await.0
}

async fn recording(tls: bool) -> (Mock, Arc<Mutex<Vec<Call>>>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = calls.clone();
    let record = move |call| {
        log.lock().push(call);
        async { None }
    };
    (server(Options { tls, ..Options::default() }, record).await, calls)
}

fn builder(url: String) -> Builder {
    Datastore::builder("demo").endpoint(url).max_connections(4)
}

async fn connect(mock: &Mock) -> Datastore {
    builder(mock.url()).connect().await.unwrap()
}

/// A read that shares its RPC with no other.
async fn count(db: &Datastore) -> Result<u64> {
    db.query::<Account>().count().await
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + AMPLE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        sleep(2 * MILLISECOND).await;
    }
}

#[tokio::test]
async fn addresses_are_read_or_refused() {
    let mock = engine_server(false).await;
    let port = mock.address().port();
    for host in [format!("localhost:{port}"), mock.url()] {
        Datastore::builder("demo").emulator(host).connect().await.unwrap();
    }
    let ipv6 = tokio::net::TcpListener::bind("[::1]:0").await.and_then(|it| it.local_addr());
    for port in ipv6.map(|closed| closed.port()).into_iter() {
        for host in [format!("::1:{port}"), format!("[::1]:{port}")] {
            let error = Datastore::builder("demo").emulator(host).connect().await.unwrap_err();
            assert!(error.to_string().contains(&format!("http://[::1]:{port}")), "{error}");
        }
    }
    let here = mock.address();
    let hosts = ["", "localhost", ":80", "::1", "localhost:0", "localhost:65536"].map(String::from);
    for host in hosts.into_iter().chain([format!("https://{here}"), format!("{here}/b")]) {
        let connected = Datastore::builder("demo").emulator(&host).connect().await;
        assert_eq!(kind_of(connected), ErrorKind::Config, "{host}");
    }
    for url in ["HERE", "ftp://HERE", "http://HERE/b", "http://HEREx", "http://u:secret@HERE"] {
        let error = builder(url.replace("HERE", &here.to_string())).connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{url}");
        assert!(!error.to_string().contains("secret"));
    }
}
