//! Transfers over gRPC, through a proxy that cuts connections.

use super::*;
use crate::support::proxy::{Odds, Proxy};
use crate::transport::engine_server;

const TELLERS: i64 = 4;
const TRANSFERS: i64 = 15;

/// Each teller has its own two accounts, since contention takes seconds on the emulator. Amounts are
/// powers of four, so a balance shows how often each transfer was applied.
#[tokio::test]
async fn every_balance_matches_the_outcomes_reported() {
    let server = engine_server(false).await;
    let host = emulator_host().unwrap_or_else(|| server.address().to_string());
    let (proxy, project) = (Proxy::start(&host, 1).await, format!("bank-{}", fastrand::u64(..)));
    let connect =
        async |host: String| Datastore::builder(&project).emulator(host).connect().await.unwrap();
    let auditor = connect(host).await;
    auditor.put_all((0..2 * TELLERS).map(|n| (key(n), account(0)))).await.unwrap();
    let clients = join_all((0..TELLERS).map(|_| connect(proxy.address().to_string()))).await;

    proxy.set_odds(Odds { cut: 0.04, black_hole: 0.0 });
    let teller = async |(db, teller): (&Datastore, i64)| {
        let db = if teller % 2 == 0 { db.exactly_once() } else { db.clone() };
        let mut outcomes = Vec::new();
        for amount in (0..TRANSFERS).map(|n| 1 << (2 * n)) {
            let transfer = db.transaction(async |tx| {
                tx.update(&key(2 * teller), |from| from.balance -= amount).await?;
                tx.update(&key(2 * teller + 1), |to| to.balance += amount).await
            });
            outcomes.push(transfer.await.err().map(|error| error.kind()));
        }
        outcomes
    };
    let reported = join_all(clients.iter().zip(0..).map(teller)).await;

    for (outcomes, teller) in reported.iter().zip(0..) {
        let pair = auditor.get_all([2 * teller, 2 * teller + 1].map(key)).await.unwrap();
        let [from, to] = [0, 1].map(|at| pair[at].as_ref().unwrap().balance);
        assert_eq!(from, -to);
        for (n, outcome) in outcomes.iter().enumerate() {
            let allowed = match outcome {
                None => 1..=1,
                Some(ErrorKind::OutcomeUnknown) if teller % 2 == 1 => 0..=1,
                Some(kind) => panic!("teller {teller} gave up with {kind:?}"),
            };
            assert!(allowed.contains(&((to >> (2 * n)) & 3)), "teller {teller}, transfer {n}");
        }
    }
    assert!(proxy.faults() > 0);
}
