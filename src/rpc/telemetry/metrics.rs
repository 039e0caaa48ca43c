//! Reports to the recorder of the `metrics` crate.
//!
//! To find a series by its labels costs more than a tenth of a batched call. So the handles that
//! healthy traffic needs are kept, and only failures, retries and hedges look theirs up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use metrics::{Counter, Gauge, Histogram, Label, SharedString, Unit, counter, gauge, histogram};
use metrics::{describe_counter, describe_gauge, describe_histogram};
use tokio::time::Instant;

use super::{SYSTEM, Subject};
use crate::error::{Error, ErrorKind};
use crate::status::Code;
use crate::traffic::{Cost, Pattern};
use crate::transport::Rpc;

const CALL_DURATION: &str = "db.client.operation.duration";
const RPC_DURATION: &str = "datastore.client.rpc.duration";
const BATCH_SIZE: &str = "datastore.client.batch.size";
const ATTEMPTS: &str = "datastore.client.transaction.attempts";
const RETRIES: &str = "datastore.client.retries";
const HEDGES: &str = "datastore.client.hedges";
const HEDGES_WON: &str = "datastore.client.hedges.won";
const UNKNOWN_OUTCOMES: &str = "datastore.client.unknown_outcomes";
const BILLED: &str = "datastore.client.billed_operations";
const HOT_SPOTS: &str = "datastore.client.hot_spots";
const QUEUE_DEPTH: &str = "datastore.client.queue.depth";

/// The bits of a hash that choose the first slot for a call's series.
const SLOT_BITS: u32 = 10;
/// How many slots it may try, before it goes without.
const PROBES: usize = 16;
const RPCS: usize = Rpc::ReserveIds as usize + 1;

fn describe() {
    describe_histogram!(CALL_DURATION, Unit::Seconds, "How long calls took, retries included");
    describe_histogram!(RPC_DURATION, Unit::Seconds, "How long each attempt at an RPC took");
    describe_histogram!(BATCH_SIZE, "Keys in each lookup, and mutations in each commit");
    describe_histogram!(ATTEMPTS, "How often each transaction ran its closure");
    describe_counter!(RETRIES, "RPCs that repeated a failed one");
    describe_counter!(HEDGES, "RPCs that repeated a slow read");
    describe_counter!(HEDGES_WON, "Hedges that were answered before the slow read");
    describe_counter!(UNKNOWN_OUTCOMES, "Calls whose writes may or may not have been stored");
    describe_counter!(BILLED, "Operations, by the service's billing rules");
    describe_counter!(HOT_SPOTS, "Hot spots that the client's traffic has shown");
    describe_gauge!(QUEUE_DEPTH, "Reads and writes that wait to be sent");
}

/// One client's series. By default it has none, and reports nothing.
#[derive(Default)]
pub(crate) struct Metrics(Option<Box<Handles>>);

struct Handles {
    database: Database,
    calls: Box<[OnceLock<Arc<CallSeries>>]>,
    answered_rpcs: [OnceLock<Histogram>; RPCS],
    batches: [OnceLock<Histogram>; RPCS],
    attempts: OnceLock<Histogram>,
    unknown_outcomes: Counter,
    /// Reads, writes, deletes and small operations.
    billed: [Counter; 4],
}

/// The label that every series has.
#[derive(Clone)]
struct Database(Label);

impl Database {
    fn and<const N: usize>(&self, others: [(&'static str, &'static str); N]) -> Vec<Label> {
        let others = others.map(|(name, value)| Label::from_static_parts(name, value));
        [self.0.clone()].into_iter().chain(others).collect()
    }
}

impl Metrics {
    pub fn new(database: &str) -> Self {
        describe();
        let name = SharedString::from_shared(Arc::from(database));
        let database = Database(Label::new("db.namespace", name));
        let billed = |operation| counter!(BILLED, database.and([("type", operation)]));
        Self(Some(Box::new(Handles {
            calls: std::iter::repeat_with(OnceLock::new).take((1 << SLOT_BITS) + PROBES).collect(),
            answered_rpcs: Default::default(),
            batches: Default::default(),
            attempts: OnceLock::new(),
            unknown_outcomes: counter!(UNKNOWN_OUTCOMES, database.and([])),
            billed: ["read", "write", "delete", "small"].map(billed),
            database,
        })))
    }

    #[inline]
    pub fn time_call(&self, subject: Subject<'_>, started: Instant) -> CallTimer {
        let series = self.0.as_ref().map(|it| it.series(subject.operation, subject.model_kind));
        CallTimer(series.map(|series| Timing { series, started, is_stopped: false.into() }))
    }

    /// `code` is `None` for success.
    pub fn rpc_ended(&self, rpc: Rpc, code: Option<Code>, sent: Instant) {
        let Some(it) = &self.0 else { return };
        let register = || {
            let status = code.map_or("OK", Code::grpc_name);
            histogram!(RPC_DURATION, it.database.and([("rpc", rpc.name()), ("status", status)]))
        };
        match code {
            None => it.answered_rpcs[rpc as usize].get_or_init(register).record(sent.elapsed()),
            Some(_) => register().record(sent.elapsed()),
        }
    }

    pub fn batch(&self, rpc: Rpc, entities: u32) {
        if let Some(it) = &self.0 {
            let register = || histogram!(BATCH_SIZE, it.database.and([("rpc", rpc.name())]));
            it.batches[rpc as usize].get_or_init(register).record(entities);
        }
    }

    pub fn retry(&self, rpc: Rpc) {
        self.count(RETRIES, rpc);
    }

    pub fn hedge(&self, rpc: Rpc) {
        self.count(HEDGES, rpc);
    }

    pub fn hedge_won(&self, rpc: Rpc) {
        self.count(HEDGES_WON, rpc);
    }

    fn count(&self, name: &'static str, rpc: Rpc) {
        if let Some(it) = &self.0 {
            counter!(name, it.database.and([("rpc", rpc.name())])).increment(1);
        }
    }

    pub fn transaction_ended(&self, attempts: u32) {
        if let Some(it) = &self.0 {
            it.attempts.get_or_init(|| histogram!(ATTEMPTS, it.database.and([]))).record(attempts);
        }
    }

    pub fn billed(&self, cost: Cost) {
        let Some(it) = &self.0 else { return };
        let counts = [cost.reads, cost.writes, cost.deletes, cost.small_operations];
        for (counter, count) in it.billed.iter().zip(counts).filter(|(_, count)| *count > 0) {
            counter.increment(count);
        }
    }

    /// For the queue whose items `rpc` serves.
    pub fn queue_depth(&self, rpc: Rpc) -> QueueDepth {
        let register = |it: &Handles| gauge!(QUEUE_DEPTH, it.database.and([("rpc", rpc.name())]));
        QueueDepth { gauge: self.0.as_deref().map_or(Gauge::noop(), register), reported: 0 }
    }

    /// It has no label for the kind, which may be a `Record`'s.
    pub fn hot_spot_counter(&self) -> impl Fn(Pattern) + Send + Sync + use<> {
        let database = self.0.as_ref().map(|it| it.database.clone());
        move |pattern| {
            if let Some(Database(database)) = &database {
                let pattern = Label::new("pattern", format!("{pattern:?}"));
                counter!(HOT_SPOTS, vec![database.clone(), pattern]).increment(1);
            }
        }
    }
}

impl Handles {
    /// Finds it by the addresses of the two names, with no lock. A name that the program holds
    /// twice only takes two slots.
    #[inline]
    fn series(&self, operation: &'static str, kind: &'static str) -> Arc<CallSeries> {
        let addresses = (operation.as_ptr().addr() as u64) << 20 ^ kind.as_ptr().addr() as u64;
        let first = (addresses.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize;
        for slot in self.calls[first..].iter().take(PROBES) {
            let series = slot.get_or_init(|| self.register(operation, kind));
            if std::ptr::eq(series.operation, operation) && std::ptr::eq(series.kind, kind) {
                return series.clone();
            }
        }
        self.register(operation, kind)
    }

    #[cold]
    fn register(&self, operation: &'static str, kind: &'static str) -> Arc<CallSeries> {
        let mut labels =
            self.database.and([("db.system.name", SYSTEM), ("db.operation.name", operation)]);
        labels.extend((!kind.is_empty()).then(|| Label::new("db.collection.name", kind)));
        let succeeded = histogram!(CALL_DURATION, labels.clone());
        let unknown_outcomes = self.unknown_outcomes.clone();
        Arc::new(CallSeries { operation, kind, labels, succeeded, unknown_outcomes })
    }
}

/// Those of one operation on one model.
struct CallSeries {
    operation: &'static str,
    kind: &'static str,
    labels: Vec<Label>,
    succeeded: Histogram,
    unknown_outcomes: Counter,
}

/// Records a call once: when it is first stopped, or else as cancelled when it is dropped.
#[derive(Default)]
pub(crate) struct CallTimer(Option<Timing>);

struct Timing {
    series: Arc<CallSeries>,
    started: Instant,
    is_stopped: AtomicBool,
}

/// The copies of a call are for its parts, and record nothing.
impl Clone for CallTimer {
    #[inline]
    fn clone(&self) -> Self {
        Self(None)
    }
}

impl CallTimer {
    #[inline]
    pub fn stop(&self, error: Option<&Error>) {
        let Some(timing) = &self.0 else { return };
        if timing.is_stopped.swap(true, Relaxed) {
            return;
        }
        match error {
            None => timing.series.succeeded.record(timing.started.elapsed()),
            Some(error) => timing.record_error(error),
        }
    }
}

impl Timing {
    #[cold]
    fn record_error(&self, error: &Error) {
        if error.kind() == ErrorKind::OutcomeUnknown {
            self.series.unknown_outcomes.increment(1);
        }
        self.record_failure(format!("{:?}", error.kind()), error.status().map(|it| it.code));
    }

    #[cold]
    fn record_failure(&self, error_type: String, code: Option<Code>) {
        let mut labels = self.series.labels.clone();
        labels.push(Label::new("error.type", error_type));
        labels.extend(code.map(|code| Label::new("db.response.status_code", code.grpc_name())));
        histogram!(CALL_DURATION, labels).record(self.started.elapsed());
    }
}

impl Drop for Timing {
    #[inline]
    fn drop(&mut self) {
        if !*self.is_stopped.get_mut() {
            self.record_failure("Cancelled".into(), None);
        }
    }
}

/// One queue's part of a gauge, which the clients of one database share.
pub(crate) struct QueueDepth {
    gauge: Gauge,
    reported: usize,
}

impl QueueDepth {
    #[inline]
    pub fn set(&mut self, depth: usize) {
        if depth != self.reported {
            self.gauge.increment(depth as f64 - self.reported as f64);
            self.reported = depth;
        }
    }
}

impl Drop for QueueDepth {
    fn drop(&mut self) {
        self.set(0);
    }
}
