//! Counters, replicas, ramps, cohorts, rollovers and the hot-spot watch.

mod cohort;
mod ramp;
mod replica;
