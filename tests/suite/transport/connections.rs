//! The pool, and connections that end or go silent.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use super::*;
use crate::support::proxy::{Odds, Proxy};

/// A server that holds each call until the gate is closed.
async fn gated(max_streams: u32) -> (Mock, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let hold = move |_| held.clone().acquire_owned().map(|_| None);
    (server(Options { max_streams, tls: false }, hold).await, gate)
}

#[tokio::test]
async fn a_wrong_address_fails_at_connect() {
    let mut mock = engine_server(false).await;
    mock.stop().await;
    let error = builder(mock.url()).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&mock.url()), "{error}");

    let web = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", web.local_addr().unwrap());
    let (connected, ()) = tokio::join!(builder(url).connect(), async {
        let (mut socket, _) = web.accept().await.unwrap();
        socket.read_exact(&mut [0; 24]).await.unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
    });
    assert!(connected.unwrap_err().to_string().contains("did not start gRPC"));
}

#[tokio::test]
async fn connect_dials_again_while_nothing_answers() {
    let mut mock = engine_server(false).await;
    mock.stop().await;
    let silent = TcpListener::bind(mock.address()).await.unwrap();
    let connecting = builder(mock.url()).connect();
    let (connected, _held) = tokio::join!(connecting, async {
        // Seven dials of ten seconds each get no answer.
        let mut held = Vec::new();
        for _ in 0..6 {
            held.push(silent.accept().await.unwrap());
            skip(11 * SECOND).await;
        }
        held.push(silent.accept().await.unwrap());
        drop(silent);
        mock.restart().await;
        skip(11 * SECOND).await;
        held
    });
    count(&connected.unwrap()).await.unwrap();
}

/// Moves the clock on, and leaves it running so that no timer fires while a socket is busy.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn connect_gives_up_on_silence_after_its_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let error = builder(url.clone()).connect_timeout(BRIEF).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&format!("{url}: no answer in 200ms")), "{error}");
}

#[test]
fn a_lazy_client_needs_neither_a_server_nor_a_runtime_until_its_first_call() {
    let runtime = Runtime::new().unwrap();
    let mut mock = runtime.block_on(engine_server(false));
    runtime.block_on(mock.stop());
    let db = builder(mock.url()).connect_lazy().unwrap();
    assert_eq!(kind_of(builder("nowhere".into()).connect_lazy()), ErrorKind::Config);
    runtime.block_on(async {
        let (written, ()) = tokio::join!(put(&db, 0, 1), sleep(BRIEF).then(|()| mock.restart()));
        written.unwrap();
    });
    assert_eq!(mock.connections(), 1);
}

#[tokio::test]
async fn the_pool_grows_with_the_load_up_to_its_limits() {
    for (max_streams, callers, at_once, connections) in
        [(100, 50, 50, 1), (100, 60, 60, 2), (10, 100, 40, 4), (1000, 450, 400, 4)]
    {
        let (mock, gate) = gated(max_streams).await;
        let db = connect(&mock).await;
        let (counts, ()) = tokio::join!(join_all((0..callers).map(|_| count(&db))), async {
            until(|| mock.calls() >= at_once && mock.connections() >= connections).await;
            sleep(BRIEF / 4).await;
            assert_eq!((mock.calls(), mock.connections()), (at_once, connections));
            gate.close();
        });
        assert!(counts.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn writes_outlive_a_graceful_goaway() {
    let (mock, gate) = gated(100).await;
    let db = connect(&mock).await;
    let after = async {
        until(|| mock.calls() == 1).await;
        mock.go_away();
        sleep(BRIEF).await;
        put(&db, 1, 1).await
    };
    let open = until(|| mock.calls() == 2).map(|()| gate.close());
    let (before, after, ()) = tokio::join!(put(&db, 0, 1), after, open);
    before.and(after).unwrap();
    assert_eq!((mock.connections(), mock.calls()), (2, 2));
}

#[tokio::test]
async fn an_abrupt_goaway_costs_only_the_write_that_had_arrived() {
    let (mock, gate) = gated(100).await;
    let db = connect(&mock).await;
    let crossing = async {
        until(|| mock.calls() == 1).await;
        mock.go_away_abruptly();
        put(&db, 1, 1).await
    };
    let (arrived, crossed) = tokio::join!(put(&db, 0, 1).inspect(|_| gate.close()), crossing);
    assert_eq!((kind_of(arrived), crossed.ok()), (ErrorKind::OutcomeUnknown, Some(())));
    assert_eq!(mock.calls(), 2);
}

#[tokio::test]
async fn a_restart_costs_only_the_writes_in_flight() {
    let (mut mock, gate) = gated(100).await;
    let db = connect(&mock).await;
    let (in_flight, read, unsent) = tokio::join!(put(&db, 0, 1), count(&db), async {
        until(|| mock.calls() == 2).await;
        mock.stop().await;
        gate.close();
        sleep(BRIEF).await;
        tokio::join!(put(&db, 1, 1), sleep(BRIEF).then(|()| mock.restart())).0
    });
    assert_eq!(kind_of(in_flight), ErrorKind::OutcomeUnknown);
    read.and(unsent).unwrap();
    assert_eq!(mock.connections(), 2);
}

#[tokio::test]
async fn an_idle_connection_is_proven_or_replaced_before_a_write() {
    let mock = engine_server(false).await;
    let db = builder(mock.url()).keepalive(BRIEF).connect().await.unwrap();
    for n in 0..3 {
        sleep(BRIEF).await;
        put(&db, 0, n).await.unwrap();
    }
    assert_eq!(mock.connections(), 1);
    mock.go_silent();
    sleep(BRIEF).await;
    put(&db, 0, 3).await.unwrap();
    assert_eq!((mock.connections(), mock.calls()), (2, 4));
}

#[tokio::test]
async fn a_silent_cut_ends_a_write_early_and_is_invisible_to_a_read() {
    let mock = engine_server(false).await;
    let proxy = Proxy::start(mock.address(), 0).await;
    let db = builder(proxy.url()).keepalive(SECOND).connect().await.unwrap();
    proxy.black_hole();
    let both = async { tokio::join!(put(&db, 0, 1), balance(&db, 0)) };
    let (written, read) = timeout(AMPLE, both).await.unwrap();
    assert_eq!((kind_of(written), read), (ErrorKind::OutcomeUnknown, None));
}

#[tokio::test]
async fn a_slow_write_outlives_the_allowance_of_pings() {
    let (mock, gate) = gated(100).await;
    let db = builder(mock.url()).keepalive(BRIEF).connect().await.unwrap();
    tokio::join!(put(&db, 0, 1), sleep(BRIEF * 8).map(|()| gate.close())).0.unwrap();
}

#[tokio::test]
async fn a_timeout_keeps_the_next_write_off_a_dead_connection() {
    let mock = engine_server(false).await;
    let db = connect(&mock).await;
    mock.go_silent();
    assert_eq!(kind_of(put(&db.with_timeout(SECOND), 0, 1).await), ErrorKind::OutcomeUnknown);
    put(&db, 1, 1).await.unwrap();
}

#[tokio::test]
async fn dials_back_off_in_an_outage() {
    let mock = engine_server(false).await;
    let proxy = Proxy::start(mock.address(), 0).await;
    let db = &builder(proxy.url()).connect().await.unwrap();
    proxy.set_odds(Odds { cut: 1.0, black_hole: 0.0 });
    proxy.cut();
    let start = Instant::now();
    let caller = async |n: u32| {
        sleep(5 * MILLISECOND * n).await;
        count(db).await
    };
    let outage = async {
        sleep(SECOND).await;
        proxy.set_odds(Odds::default());
        (proxy.faults(), start.elapsed())
    };
    let (counts, (dials, lasted)) = tokio::join!(join_all((0..200).map(caller)), outage);
    assert!(counts.iter().all(Result::is_ok));
    assert!(dials as u64 <= 8 + 2 * lasted.as_secs(), "{dials} dials in {lasted:?}");
}

#[tokio::test]
async fn the_limit_on_connections_holds_in_a_stall() {
    let (mock, gate) = gated(100).await;
    let db = &builder(mock.url()).max_connections(2).connect().await.unwrap();
    let hurried = &db.with_timeout(BRIEF / 10);
    // Each patient call keeps its connection open, and each timeout casts doubt on one.
    let caller = async |n: u32| {
        sleep(10 * MILLISECOND * n).await;
        tokio::join!(count(db), count(hurried)).0
    };
    let stall = async {
        until(|| mock.calls() >= 60).await;
        let open = mock.open_connections();
        gate.close();
        open
    };
    let (counts, open) = tokio::join!(join_all((0..60).map(caller)), stall);
    assert!(counts.iter().all(Result::is_ok));
    assert!(open <= 2, "{open}");
    count(db).await.unwrap();
}

#[tokio::test]
async fn queries_that_are_not_polled_keep_no_connection_busy() {
    let (mock, gate) = gated(4).await;
    let db = builder(mock.url()).max_connections(1).connect().await.unwrap();
    let mut unpolled = Box::pin(join_all((0..10).map(|_| count(&db))));
    tokio::select! {
        _ = &mut unpolled => panic!("the gate is shut"),
        () = until(|| mock.calls() == 4) => gate.close(),
    }
    timeout(AMPLE, put(&db, 0, 1)).await.unwrap().unwrap();
}

#[tokio::test]
async fn under_random_cuts_no_write_arrives_twice() {
    let (mock, calls) = recording(false).await;
    let proxy = Proxy::start(mock.address(), 7).await;
    let db = &builder(proxy.url()).connect().await.unwrap();
    proxy.set_odds(Odds { cut: 0.1, black_hole: 0.0 });
    let caller = async |caller: i64| {
        let mut unknown = 0;
        for n in 0..50 {
            if let Err(error) = put(db, caller, n).await {
                assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
                unknown += 1;
            }
        }
        unknown
    };
    let unknown: usize = join_all((0..8).map(caller)).await.into_iter().sum();
    let mutations = |call: &Call| pb::CommitRequest::decode(&*call.message).unwrap().mutations;
    let arrived: Vec<_> =
        calls.lock().iter().flat_map(mutations).map(|it| it.encode_to_vec()).collect();
    assert_eq!(std::collections::HashSet::<_>::from_iter(&arrived).len(), arrived.len());
    assert!(unknown > 0 && arrived.len() >= 400 - unknown);
}

#[test]
fn dropping_the_last_handle_ends_the_connections_tasks() {
    let server = Runtime::new().unwrap();
    let mock = server.block_on(engine_server(false));
    Runtime::new().unwrap().block_on(async {
        let db = connect(&mock).await;
        join_all((0..200).map(|_| count(&db))).await;
        assert!(alive_tasks() > 0);
        drop(db);
        until(|| alive_tasks() == 0).await;
    });
}

#[test]
fn a_static_handle_reconnects_when_its_runtime_has_ended_or_stands_still() {
    static DB: std::sync::OnceLock<Datastore> = std::sync::OnceLock::new();
    let server = Runtime::new().unwrap();
    let mock = server.block_on(engine_server(false));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let policy = RetryPolicy { attempt_timeout: SECOND, ..RetryPolicy::default() };
    let db =
        DB.get_or_init(|| runtime().block_on(builder(mock.url()).retry(policy).connect()).unwrap());
    let standing = runtime();
    standing.block_on(put(db, 0, 1)).unwrap();
    assert_eq!(runtime().block_on(balance(db, 0)), Some(1));
}
