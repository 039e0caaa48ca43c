//! How many calls succeed in time when more are made than the service can take.
//!
//! `GOODPUT_CAPACITY` is its operations a second, and `GOODPUT_SECONDS` the length of a run.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep_until};
use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, ErrorKind, Key, Result};

use crate::{on_paused_time, setting};

const ROUND_TRIP: Duration = Duration::from_millis(20);

#[derive(Entity)]
struct Cell {
    #[datastore(unindexed)]
    value: u32,
}

#[derive(Debug, Clone, Copy)]
enum Calls {
    GetsAndPuts,
    Updates,
}

/// What the service does with a request that it has no time for.
#[derive(Debug, Clone, Copy)]
enum Excess {
    /// It queues it for longer than any caller waits, and then does the work anyway.
    Queued,
    /// It refuses it, once its queue is a tenth of a second long.
    Refused,
}

/// Shares of the capacity, and of the calls.
#[derive(Debug)]
struct Measured {
    goodput: f64,
    unknown: f64,
}

impl Calls {
    fn operations(self) -> f64 {
        match self {
            Self::GetsAndPuts => 1.0,
            Self::Updates => 2.0,
        }
    }

    async fn make(self, db: &Datastore, rng: &mut Rng) -> Result<()> {
        // On a hot key calls would share operations, and so seem to exceed the capacity.
        let fresh = Key::from_id(rng.i64(1..))?;
        match self {
            Self::GetsAndPuts if rng.bool() => db.get::<Cell>(&fresh).await.map(drop),
            Self::GetsAndPuts => db.put(&fresh, &Cell { value: 0 }).await.map(drop),
            Self::Updates => db
                .update_or_insert(&fresh, || Cell { value: 0 }, |it| it.value += 1)
                .await
                .map(drop),
        }
    }
}

/// Makes calls at random times, with timeouts from 1 to 5 s, at `load` times the capacity.
async fn measure(calls: Calls, excess: Excess, load: f64) -> Measured {
    let capacity = setting("GOODPUT_CAPACITY", 200) as u32;
    let length = Duration::from_secs(setting("GOODPUT_SECONDS", 20));
    let longest_wait = match excess {
        Excess::Queued => Duration::from_secs(60),
        Excess::Refused => Duration::from_millis(100),
    };
    let (engine, mut rng) = (Engine::new(), Rng::with_seed(1));
    let db = engine.set_latency(ROUND_TRIP).set_capacity(capacity, longest_wait).datastore();

    let per_second = load * f64::from(capacity) / calls.operations();
    let (mut arrival, end) = (Instant::now(), Instant::now() + length);
    let mut callers = Vec::new();
    while arrival < end {
        sleep_until(arrival).await;
        let timeout = Duration::from_secs(rng.u64(1..=5));
        let (db, mut own_rng) = (db.with_timeout(timeout), rng.fork());
        callers.push(tokio::spawn(async move {
            let start = Instant::now();
            let result = calls.make(&db, &mut own_rng).await;
            assert!(start.elapsed() <= timeout, "{result:?} took {:?}", start.elapsed());
            (result.map_err(|error| error.kind()), Instant::now())
        }));
        arrival += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / per_second);
    }

    let (made, mut succeeded, mut unknown) = (callers.len() as f64, 0.0, 0.0);
    for caller in callers {
        match caller.await.unwrap() {
            (Ok(()), ended) if ended <= end => succeeded += 1.0,
            (Ok(()) | Err(ErrorKind::Timeout | ErrorKind::Exhausted), _) => {}
            (Err(ErrorKind::OutcomeUnknown), _) => unknown += 1.0,
            (Err(kind), _) => panic!("overload does not explain {kind:?}"),
        }
    }
    let possible = f64::from(capacity) * length.as_secs_f64() / calls.operations();
    Measured { goodput: succeeded / possible, unknown: unknown / made }
}

fn each_case(loads: &[f64], check: impl Fn(&Measured) -> bool) {
    let mut failed = 0;
    for calls in [Calls::GetsAndPuts, Calls::Updates] {
        for excess in [Excess::Queued, Excess::Refused] {
            for &load in loads {
                let measured = on_paused_time(measure(calls, excess, load));
                println!("{calls:?}, {excess:?}, {load} times the capacity: {measured:.3?}");
                failed += usize::from(!check(&measured));
            }
        }
    }
    assert_eq!(failed, 0);
}

#[test]
fn goodput_stays_at_the_capacity() {
    each_case(&[1.0, 2.0, 10.0], |it| it.goodput > 0.9 && it.unknown < 0.03);
}

#[test]
#[ignore = "it prints the curve for the manual"]
fn goodput_curve() {
    each_case(&[0.5, 0.9, 1.0, 1.1, 2.0, 5.0, 10.0], |_| true);
}
