use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::ErrorKind;
use typed_datastore::scale::Rollover;

use crate::support::{DAY, MINUTE, kind_of};

fn daily() -> (Rollover, SystemTime) {
    (Rollover::new(DAY, 100 * MINUTE).unwrap(), UNIX_EPOCH + 20_000 * DAY)
}

#[test]
fn writes_move_over_evenly_and_readers_are_told_where_they_are() {
    let (rollover, midnight) = daily();
    for minutes in [0, 10, 50, 90, 100, 1000] {
        let time = midnight + minutes * MINUTE;
        let prefixes: Vec<_> = (0..2000).map(|id| rollover.prefix_for(id, time)).collect();
        let moved = prefixes.iter().filter(|prefix| *prefix == "0000020000").count();
        assert!(moved.abs_diff(20 * minutes.min(100) as usize) < 80, "{moved} at {minutes}");
        let told = rollover.prefixes_at(time);
        assert!(prefixes.iter().all(|prefix| told.contains(prefix)));
        assert_eq!(told.len(), if minutes < 100 { 2 } else { 1 });
    }
}

#[test]
fn a_span_of_time_has_the_prefixes_of_all_its_writes() {
    let (rollover, midnight) = daily();
    let during = |times| Vec::from_iter(rollover.prefixes_during(times));
    assert_eq!(during(midnight..midnight + DAY), ["0000019999", "0000020000"]);
    assert_eq!(during(midnight + 100 * MINUTE..midnight + 2 * DAY), ["0000020000", "0000020001"]);
    assert!(during(midnight..midnight).is_empty());
    assert_eq!(during(UNIX_EPOCH - DAY..UNIX_EPOCH), ["0000000000"]);
}

#[test]
fn golden_turns() {
    let (rollover, midnight) = daily();
    for (id, bucket) in [("7", 662684), ("event-7", 588775)] {
        let turn = midnight + Duration::from_micros(6000 * bucket);
        assert_eq!(rollover.prefix_for(id, turn - Duration::from_micros(1)), "0000019999");
        assert_eq!(rollover.prefix_for(id, turn), "0000020000");
    }
}

#[test]
fn a_handover_must_fit_in_its_period() {
    for handover in [Duration::ZERO, 2 * DAY] {
        assert_eq!(kind_of(Rollover::new(DAY, handover)), ErrorKind::Config);
    }
}
