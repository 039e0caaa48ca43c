//! Stands in for `metrics.rs` where that feature is off, and does nothing.

use tokio::time::Instant;

use super::Subject;
use crate::error::Error;
use crate::status::Code;
use crate::traffic::{Cost, Pattern};
use crate::transport::Rpc;

#[derive(Default)]
pub(crate) struct Metrics {}

impl Metrics {
    pub fn new(_: &str) -> Self {
        Self {}
    }

    pub fn time_call(&self, subject: Subject<'_>, _: Instant) -> CallTimer {
        let _ = subject.model_kind;
        CallTimer {}
    }

    pub fn rpc_ended(&self, _: Rpc, _: Option<Code>, _: Instant) {}

    pub fn batch(&self, _: Rpc, _: u32) {}

    pub fn retry(&self, _: Rpc) {}

    pub fn hedge(&self, _: Rpc) {}

    pub fn hedge_won(&self, _: Rpc) {}

    pub fn transaction_ended(&self, _: u32) {}

    pub fn billed(&self, _: Cost) {}

    pub fn queue_depth(&self, _: Rpc) -> QueueDepth {
        QueueDepth {}
    }

    pub fn hot_spot_counter(&self) -> impl Fn(Pattern) + Send + Sync + use<> {
        |_| {}
    }
}

#[derive(Clone, Default)]
pub(crate) struct CallTimer {}

impl CallTimer {
    pub fn stop(&self, _: Option<&Error>) {}
}

pub(crate) struct QueueDepth {}

impl QueueDepth {
    pub fn set(&mut self, _: usize) {}
}
