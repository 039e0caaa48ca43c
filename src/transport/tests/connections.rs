//! The pool, and connections that end or go silent.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;

use super::proxy::{Odds, Proxy};
use super::*;

const BRIEF: Duration = Duration::from_millis(200);

/// An echo server that holds each call until the gate is closed.
async fn gated(max_streams: u32) -> (Mock, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let mock = Mock::start_with(Options { max_streams, tls: false }, move |call| {
        let held = held.clone();
        async move {
            let _ = held.acquire().await;
            echo(call).await
        }
    });
    (mock.await, gate)
}

#[tokio::test]
async fn a_wrong_address_fails_at_connect() {
    let mut mock = Mock::start(echo).await;
    mock.stop().await;
    let error = Grpc::connect(settings(&mock.url())).await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&mock.url()), "{error}");

    let web = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", web.local_addr().unwrap());
    let (connected, ()) = tokio::join!(Grpc::connect(settings(&url)), async {
        let (mut socket, _) = web.accept().await.unwrap();
        socket.read_exact(&mut [0; 24]).await.unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
    });
    assert!(connected.err().unwrap().to_string().contains("did not start gRPC"));
}

#[tokio::test]
async fn the_pool_grows_with_the_load_up_to_its_limits() {
    for (max_streams, callers, at_once, connections) in
        [(100, 50, 50, 1), (100, 60, 60, 2), (10, 100, 40, 4), (1000, 450, 400, 4)]
    {
        let (mock, gate) = gated(max_streams).await;
        let grpc = connect(&mock).await;
        let calls = join_all((0..callers).map(|i: u32| call(&grpc, i.to_string())));
        let (replies, ()) = tokio::join!(calls, async {
            until(|| mock.calls() >= at_once && mock.connections() >= connections).await;
            sleep(BRIEF / 4).await;
            assert_eq!((mock.calls(), mock.connections()), (at_once, connections));
            gate.close();
        });
        for (i, reply) in replies.into_iter().enumerate() {
            assert_eq!(reply.unwrap(), i.to_string());
        }
    }
}

#[tokio::test]
async fn calls_outlive_a_graceful_goaway() {
    let (mock, gate) = gated(100).await;
    let grpc = connect(&mock).await;
    let (before, after, ()) = tokio::join!(
        call(&grpc, "before"),
        async {
            until(|| mock.calls() == 1).await;
            mock.go_away();
            sleep(BRIEF).await;
            call(&grpc, "after").await
        },
        async {
            until(|| mock.calls() == 2).await;
            gate.close();
        }
    );
    assert_eq!((before.unwrap(), after.unwrap()), ("before".into(), "after".into()));
    assert_eq!(mock.connections(), 2);
}

#[tokio::test]
async fn an_abrupt_goaway_divides_the_calls_that_arrived_from_the_rest() {
    let (mock, _gate) = gated(100).await;
    let grpc = connect(&mock).await;
    let (arrived, crossed) = tokio::join!(call(&grpc, "arrived"), async {
        until(|| mock.calls() == 1).await;
        mock.go_away_abruptly();
        call(&grpc, "crosses the GOAWAY").await
    });
    assert_eq!(fate(arrived).0, Delivery::Unanswered);
    assert_eq!(fate(crossed).0, Delivery::NeverSent);
    assert_eq!(mock.calls(), 1);
}

#[tokio::test]
async fn a_restart_costs_only_the_calls_in_flight() {
    let (mut mock, gate) = gated(100).await;
    let grpc = connect(&mock).await;
    let (in_flight, ()) = tokio::join!(call(&grpc, "in flight"), async {
        until(|| mock.calls() == 1).await;
        mock.stop().await;
    });
    assert_eq!(fate(in_flight), (Delivery::Unanswered, Code::Unavailable));
    assert_eq!(fate(call(&grpc, "down").await), (Delivery::NeverSent, Code::Unavailable));

    gate.close();
    mock.restart().await;
    assert!(join_all((0..20).map(|_| call(&grpc, "up"))).await.iter().all(Result::is_ok));
    assert_eq!(mock.connections(), 2, "the callers share one dial");
}

#[tokio::test]
async fn an_idle_connection_is_proven_or_replaced_before_use() {
    let mock = Mock::start(echo).await;
    let grpc = Grpc::connect(GrpcSettings { keepalive: BRIEF, ..settings(&mock.url()) });
    let grpc = grpc.await.unwrap();
    for _ in 0..3 {
        sleep(BRIEF).await;
        call(&grpc, "proven").await.unwrap();
    }
    assert_eq!(mock.connections(), 1);
    mock.go_silent();
    sleep(BRIEF).await;
    call(&grpc, "replaced").await.unwrap();
    assert_eq!((mock.connections(), mock.calls()), (2, 4));
}

#[tokio::test]
async fn a_silent_cut_ends_the_call_before_its_deadline() {
    let mock = Mock::start(echo).await;
    let proxy = Proxy::start(mock.address(), 0).await;
    let keepalive = Duration::from_secs(1);
    let grpc = Grpc::connect(GrpcSettings { keepalive, ..settings(&proxy.url()) }).await.unwrap();
    proxy.black_hole();
    assert_eq!(fate(call(&grpc, "lost").await), (Delivery::Unanswered, Code::Unavailable));
    call(&grpc, "next").await.unwrap();
}

#[tokio::test]
async fn a_slow_call_outlives_the_allowance_of_pings() {
    let (mock, gate) = gated(100).await;
    let grpc = Grpc::connect(GrpcSettings { keepalive: BRIEF, ..settings(&mock.url()) });
    let grpc = grpc.await.unwrap();
    let (slow, ()) = tokio::join!(call(&grpc, "slow"), async {
        sleep(BRIEF * 8).await;
        gate.close();
    });
    assert_eq!(slow.unwrap(), "slow");
}

#[tokio::test]
async fn a_timeout_keeps_the_next_call_off_a_dead_connection() {
    let mock = Mock::start(echo).await;
    let grpc = connect(&mock).await;
    mock.go_silent();
    let lost = grpc.call(Rpc::Commit, Bytes::new(), Instant::now() + BRIEF).await;
    assert_eq!(fate(lost), (Delivery::Unanswered, Code::DeadlineExceeded));
    assert_eq!(call(&grpc, "next").await.unwrap(), "next");
}

#[tokio::test]
async fn under_random_cuts_nothing_called_never_sent_arrives() {
    let arrived = Arc::new(Mutex::new(HashSet::new()));
    let log = arrived.clone();
    let mock = Mock::start(move |call: Call| {
        assert!(log.lock().insert(call.message.clone()), "sent twice");
        echo(call)
    })
    .await;
    let proxy = Proxy::start(mock.address(), 7).await;
    let grpc = &Grpc::connect(settings(&proxy.url())).await.unwrap();
    proxy.set_odds(Odds { cut: 0.1, black_hole: 0.0 });
    let callers = (0..8).map(async |caller| {
        let mut outcomes = Vec::new();
        for i in 0..100 {
            let message = Bytes::from(format!("{caller}/{i}"));
            outcomes.push((message.clone(), call(grpc, message).await));
        }
        outcomes
    });
    let mut seen = [0; 3];
    for (message, outcome) in join_all(callers).await.into_iter().flatten() {
        match outcome {
            Ok(reply) => {
                assert_eq!(reply, message);
                seen[0] += 1;
            }
            Err(failure) if failure.delivery == Delivery::NeverSent => {
                assert!(!arrived.lock().contains(&message));
                seen[1] += 1;
            }
            Err(failure) => {
                assert_eq!(failure.delivery, Delivery::Unanswered);
                seen[2] += 1;
            }
        }
    }
    assert!(seen.iter().all(|&count| count > 0), "{seen:?}");
}

#[test]
fn dropping_the_transport_ends_its_tasks() {
    let server = Runtime::new().unwrap();
    let mock = server.block_on(Mock::start(echo));
    Runtime::new().unwrap().block_on(async {
        let grpc = connect(&mock).await;
        join_all((0..200).map(|_| call(&grpc, "load"))).await;
        let tasks = || Handle::current().metrics().num_alive_tasks();
        assert!(tasks() > 0);
        drop(grpc);
        until(|| tasks() == 0).await;
    });
}

#[test]
fn it_reconnects_when_its_first_runtime_has_ended_or_stands_still() {
    let server = Runtime::new().unwrap();
    let mock = server.block_on(Mock::start(echo));
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let grpc = runtime().block_on(connect(&mock));
    let standing = runtime();
    assert_eq!(standing.block_on(call(&grpc, "second")).unwrap(), "second");
    runtime().block_on(async {
        let stuck = grpc.call(Rpc::Lookup, Bytes::new(), Instant::now() + BRIEF).await;
        assert_eq!(fate(stuck), (Delivery::Unanswered, Code::DeadlineExceeded));
        assert_eq!(call(&grpc, "third").await.unwrap(), "third");
    });
}
