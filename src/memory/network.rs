//! The simulated network between a client and the service: latency, queues, stalls, faults and deadlines.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::capacity::Capacity;
use super::engine::Engine;
use super::fault::{Fault, Faults};
use super::observe::Call;
use super::service::{Billing, ServeMode};
use super::status::{Code, Status};
use crate::query::index::Indexes;
use crate::transport::{Delivery, Rpc, RpcFailure, Transport};

type AttemptResult = Result<Bytes, (Delivery, Status)>;

pub(super) struct Network {
    pub faults: Faults,
    pub latency: Duration,
    pub counts: BTreeMap<Rpc, u64>,
    pub capacity: Option<Capacity>,
    pub log: Option<Vec<Call>>,
}

impl Network {
    pub fn new(rng: Rng) -> Self {
        Self {
            faults: Faults::new(rng),
            latency: Duration::ZERO,
            counts: BTreeMap::new(),
            capacity: None,
            log: None,
        }
    }

    fn start(&mut self, rpc: Rpc, request: Bytes) -> Call {
        *self.counts.entry(rpc).or_default() += 1;
        let call = Call { rpc, request, fault: self.faults.next(rpc), outcome: Arc::default() };
        if let Some(log) = &mut self.log {
            log.push(call.clone());
        }
        call
    }
}

#[async_trait]
impl Transport for Engine {
    async fn call(&self, rpc: Rpc, request: Bytes, deadline: Instant) -> Result<Bytes, RpcFailure> {
        let outcome = self.attempt(rpc, request, deadline).await;
        outcome.map_err(|(delivery, status)| status.into_failure(delivery))
    }

    fn expect_indexes(&self, indexes: &dyn Fn() -> Indexes) {
        let needed = indexes().into_iter().collect();
        // Only the page that needs a missing index is refused, as on the hosted service.
        let _ = self.0.service.lock().indexes.check_query(needed);
    }
}

impl Engine {
    pub(super) async fn attempt(
        &self,
        rpc: Rpc,
        request: Bytes,
        deadline: Instant,
    ) -> AttemptResult {
        let timed_out = || Status::new(Code::DeadlineExceeded, "the deadline passed");
        if deadline <= Instant::now() {
            tokio::task::yield_now().await;
            return Err((Delivery::NeverSent, timed_out()));
        }
        let call = self.0.network.lock().start(rpc, request);
        let outcome = timeout_at(deadline, self.round_trip(&call, deadline)).await;
        let outcome = outcome.unwrap_or_else(|_| Err((Delivery::Unanswered, timed_out())));
        call.outcome.get_or_init(|| outcome.clone().map_err(|(_, status)| status));
        outcome
    }

    async fn round_trip(&self, call: &Call, deadline: Instant) -> AttemptResult {
        let latency = self.0.network.lock().latency;
        // Timers tick in milliseconds, so two halves could add up to more than the whole.
        let back = Duration::from_millis((latency / 2).as_millis().try_into().unwrap_or(0));
        network_delay(latency.saturating_sub(back)).await;
        let outcome = self.arrive(call, deadline).await;
        network_delay(back).await;
        outcome
    }

    async fn arrive(&self, call: &Call, deadline: Instant) -> AttemptResult {
        let injected = |delivery, code| Err((delivery, Status::new(code, "an injected fault")));
        let Some(fault) = call.fault else { return self.serve(call, ServeMode::Full).await };
        let (mode, code) = match fault {
            Fault::ConnectionRefused => return injected(Delivery::NeverSent, Code::Unavailable),
            Fault::LoseRequest => return pending().await,
            Fault::Defer => return self.serve(call, ServeMode::Deferring).await,
            Fault::Delay(delay) => {
                sleep(delay).await;
                return self.serve(call, ServeMode::Full).await;
            }
            Fault::CutConnection => {
                let _lost_reply = self.serve(call, ServeMode::Full).await;
                return injected(Delivery::Unanswered, Code::Unavailable);
            }
            Fault::LoseReply => {
                let _lost_reply = self.serve(call, ServeMode::Full).await;
                return pending().await;
            }
            Fault::ApplyLate(delay) => {
                self.serve_late(call.clone(), deadline, delay);
                return pending().await;
            }
            Fault::FailAfter(code) if code.is_unclear() => (ServeMode::Full, code),
            Fault::FailAfter(code) => (ServeMode::Prefix(usize::MAX), code),
            Fault::ApplyPrefix { mutations, code } => (ServeMode::Prefix(mutations), code),
            Fault::FailBefore(code) => (ServeMode::Prefix(0), code),
            Fault::Abort => (ServeMode::Prefix(0), Code::Aborted),
        };
        let _replaced = self.serve(call, mode).await;
        if code == Code::Aborted {
            self.0.service.lock().abort(call.rpc, &call.request);
        }
        injected(Delivery::Answered, code)
    }

    async fn serve(&self, call: &Call, mode: ServeMode) -> AttemptResult {
        if *self.0.stalled.borrow() {
            // The sender lives as long as `self`, so this ends only by a resume.
            let _resumed = self.0.stalled.subscribe().wait_for(|stalled| !stalled).await.is_ok();
        }
        let answered = |status| (Delivery::Answered, status);
        let done =
            self.0.network.lock().capacity.as_mut().map(|it| it.accept(call.rpc, &call.request));
        if let Some(done) = done {
            sleep_until(done.map_err(answered)?).await;
        }
        let reply = self.handle(call.rpc, call.request.clone(), mode, Billing::Billed).await;
        reply.map(Bytes::from).map_err(answered)
    }

    /// Hands a request to the service, and waits while it waits for locks.
    pub(super) async fn handle(
        &self,
        rpc: Rpc,
        request: Bytes,
        mode: ServeMode,
        billing: Billing,
    ) -> Result<Vec<u8>, Status> {
        let mut reply = self.0.service.lock().handle(rpc, request, mode, billing);
        if let Ok(reply) = reply.try_recv() {
            return reply;
        }
        loop {
            // No request may come to show the service that the lock's holder has expired.
            let next_expiry = self.0.service.lock().catch_up();
            if let Ok(reply) = timeout_at(next_expiry, &mut reply).await {
                return reply.unwrap_or_else(|_| Err(Status::new(Code::Cancelled, "not served")));
            }
        }
    }

    fn serve_late(&self, call: Call, deadline: Instant, delay: Duration) {
        let engine = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            sleep_until(deadline).await;
            network_delay(delay).await;
            if let Some(engine) = engine.upgrade() {
                let _lost_reply = Engine(engine).serve(&call, ServeMode::Full).await;
            }
        });
    }
}

/// Lets other tasks run, as even the fastest network does.
async fn network_delay(time: Duration) {
    if time.is_zero() { tokio::task::yield_now().await } else { sleep(time).await }
}
