use typed_datastore::ErrorKind;
use typed_datastore::scale::Cohort;

use crate::support::kind_of;

fn members(salt: &str, percent: f64) -> Vec<u32> {
    let cohort = Cohort::new(salt, percent).unwrap();
    (0..5000).filter(|user| cohort.contains(user)).collect()
}

#[test]
fn a_cohort_holds_its_share_and_only_grows() {
    let mut before = Vec::new();
    for percent in [0.0, 0.5, 10.0, 50.0, 100.0] {
        let now = members("a", percent);
        assert!(before.iter().all(|user| now.binary_search(user).is_ok()));
        let deviation = (50.0 * percent * (1.0 - percent / 100.0)).sqrt();
        assert!((now.len() as f64 - 50.0 * percent).abs() <= 4.0 * deviation, "{percent}");
        before = now;
    }
}

#[test]
fn salts_are_independent() {
    let other = Cohort::new("b", 50).unwrap();
    let both = members("a", 50.0).into_iter().filter(|user| other.contains(user)).count();
    assert!((1130..1370).contains(&both), "{both}");
}

#[test]
fn golden_buckets() {
    for (id, bucket) in [("7", 226056), ("ada", 511071), ("", 620189)] {
        let below = |buckets: u32| Cohort::new("orders", f64::from(buckets) / 1e4).unwrap();
        assert!(!below(bucket).contains(id) && below(bucket + 1).contains(id), "{id}");
    }
}

#[test]
fn a_percentage_out_of_range_is_refused() {
    for percent in [-0.1, 100.1, f64::NAN] {
        assert_eq!(kind_of(Cohort::new("a", percent)), ErrorKind::Config);
    }
}
