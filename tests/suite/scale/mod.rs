//! Counters, replicas, ramps, cohorts, rollovers and the hot-spot watch.

mod cohort;
mod counter;
mod online_ramp;
mod ramp;
mod replica;
mod rollover;
mod sharded;
mod watch;
