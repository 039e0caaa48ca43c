use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use typed_datastore::ErrorKind;
use typed_datastore::scale::Ramp;

use crate::support::kind_of;

const STEP: Duration = Duration::from_secs(300);

/// The operations a second that `ramp` lets through in `time`, to a caller that wants all it can get.
async fn drain(ramp: &Ramp, time: Duration, at_once: usize) -> f64 {
    let mut passed = 0;
    let greedy = async {
        loop {
            ramp.acquire(at_once).await;
            passed += at_once;
        }
    };
    let _: Result<(), _> = timeout(time, greedy).await;
    passed as f64 / time.as_secs_f64()
}

#[track_caller]
fn assert_near(found: f64, wanted: f64) {
    assert!((found / wanted - 1.0).abs() < 0.02, "{found} is not near {wanted}");
}

#[tokio::test(start_paused = true)]
async fn ninety_minutes_lead_to_740_000_a_second() {
    let (ramp, start) = (Ramp::new(), Instant::now());
    let mut passed = [0.0; 19];
    while let Some(&so_far) = passed.get((start.elapsed().as_secs() / 300) as usize) {
        let at_once = 100 + so_far as usize / 500;
        ramp.acquire(at_once).await;
        if let Some(step) = passed.get_mut((start.elapsed().as_secs() / 300) as usize) {
            *step += at_once as f64;
        }
    }
    for (step, passed) in passed.iter().enumerate() {
        assert_near(passed / 300.0, 500.0 * 1.5f64.powi(step as i32));
    }
    assert_near(passed[18] / 300.0, 740_000.0);
}

#[tokio::test(start_paused = true)]
async fn it_grows_only_from_what_is_used() {
    let ramp = Ramp::new();
    for _ in 0..3600 {
        ramp.acquire(10).await;
        sleep(Duration::from_secs(1)).await;
    }
    assert_near(drain(&ramp, STEP, 100).await, 500.0);
    sleep(12 * STEP).await;
    assert_near(drain(&ramp, STEP, 100).await, 750.0);
}

#[tokio::test(start_paused = true)]
async fn push_back_halves_the_rate_until_it_has_been_quiet() {
    let ramp = Ramp::new();
    (0..50).for_each(|_| ramp.push_back());
    assert_near(drain(&ramp, Duration::from_secs(10), 10).await, 250.0);
    assert_near(drain(&ramp, Duration::from_secs(10), 10).await, 375.0);
    assert_near(drain(&ramp, STEP, 100).await, 500.0);
    for _ in 0..20 {
        ramp.push_back();
        sleep(Duration::from_secs(1)).await;
    }
    assert_near(ramp.rate(), 750.0 / 32.0);
}

#[tokio::test(start_paused = true)]
async fn a_fleet_and_clones_share_the_rate() {
    let fleet: Vec<_> = (0..4).map(|index| Ramp::new().split(index, 4).unwrap()).collect();
    let callers = [&fleet[..], &fleet[..]].concat();
    for wanted in [500.0, 750.0] {
        let rates = join_all(callers.iter().map(|ramp| drain(ramp, STEP, 50))).await;
        assert_near(rates.iter().sum(), wanted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_and_a_ceiling_can_be_set() {
    let ramp = Ramp::new().starting_at(2000).unwrap().up_to(2500).unwrap();
    for wanted in [2000.0, 2500.0, 2500.0] {
        assert_near(drain(&ramp, STEP, 1000).await, wanted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_uses_nothing_up() {
    let ramp = Ramp::new();
    assert!(timeout(2 * STEP, ramp.acquire(10_000_000)).await.is_err());
    let start = Instant::now();
    ramp.acquire(10).await;
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_near(ramp.rate(), 500.0);
}

#[test]
fn bad_settings_are_refused() {
    let ramp = Ramp::new();
    for refused in [ramp.starting_at(0), ramp.up_to(0), ramp.split(4, 4), ramp.split(0, 0)] {
        assert_eq!(kind_of(refused), ErrorKind::Config);
    }
}
