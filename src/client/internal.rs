//! What counters, replicas and jobs need of the client, beyond its public calls.

use std::any::Any;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

pub(crate) use super::outcomes::{all_or_outcomes, worst_failure};
use super::submit::Targets;
pub(crate) use super::transaction::{Staged, Turn};
use super::{Datastore, Writes};
use crate::error::Result;
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Writable};
use crate::query::token::TokenSeal;
use crate::rpc::call::{Call, Length};
pub(crate) use crate::rpc::mutation::Condition;
use crate::rpc::mutation::Mutation;
use crate::rpc::retry::{Retries, after};
use crate::rpc::service::Backend;
use crate::traffic::cost::Meters;
use crate::wire::key::RawKey;

/// What a bulk write does to one entity.
pub(crate) enum BulkOperation<'a, V: Writable> {
    Put(&'a Key<V::Entity>, &'a V),
    Insert(&'a Key<V::Entity>, &'a V::Entity),
    Delete(&'a Key<V::Entity>),
}

/// State that lasts as long as a client, one of each type.
#[derive(Default)]
pub(super) struct Locals(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Datastore {
    /// The `S` that all handles of this client share.
    pub(crate) fn local<S: Any + Default + Send + Sync>(&self) -> Arc<S> {
        let mut locals = self.shared.locals.0.lock();
        locals.iter().find_map(|local| local.clone().downcast().ok()).unwrap_or_else(|| {
            let new = Arc::<S>::default();
            locals.push(new.clone());
            new
        })
    }

    /// What protects the page tokens that callers get.
    pub(crate) fn token_seal(&self) -> &TokenSeal {
        &self.shared.token_seal
    }

    /// Whether this is the hosted service, and not an emulator or the embedded engine.
    pub(crate) fn is_hosted(&self) -> bool {
        self.shared.service.backend == Backend::Hosted
    }

    pub(crate) fn is_emulator(&self) -> bool {
        self.shared.service.backend == Backend::Emulator
    }

    /// The past time that this handle reads at, if it does.
    pub(crate) fn read_time(&self) -> Option<std::time::SystemTime> {
        self.options.read_time?.to_system()
    }

    /// A handle on the default namespace, also where the client requires another.
    pub(crate) fn root(&self) -> Self {
        self.with(|options| {
            options.partition = Arc::new(self.shared.service.root.clone());
            options.needs_namespace = false;
        })
    }

    /// How many of this client's RPCs have shown that the service may be overloaded.
    pub(crate) fn push_backs(&self) -> u64 {
        self.shared.service.traffic.push_backs()
    }

    /// Checks that this handle may write here and now, and returns the deadline for that.
    pub(crate) fn begin_write(&self) -> Result<Instant> {
        self.check_direct_write()?;
        Ok(after(self.options.timeout))
    }

    /// Runs `work` to its end, which `close` waits for.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.shared.service.tasks.spawn(work);
    }

    /// The client's backoff, for a loop that must end by `deadline`.
    pub(crate) fn retries(&self, deadline: Instant) -> Retries<'_> {
        self.shared.service.retrier.start(deadline)
    }

    /// A handle for spawned work that `others` share. Their meters count it too, and `close` lets
    /// it finish.
    pub(crate) fn on_behalf_of<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Self {
        self.with(|options| {
            options.outlives_close = true;
            options.meters.add_all(&Meters::union(others.map(|other| &other.options.meters)));
        })
    }

    /// Runs `work`, which reads and then writes, once the service has room for all of it. An error
    /// means that it did not begin by `deadline`. It is given a handle whose calls end by then.
    pub(crate) async fn when_admitted(
        &self,
        deadline: Instant,
        work: impl FnOnce(Self) -> BoxFuture<'static, ()>,
    ) -> Result<()> {
        let span = tracing::Span::none();
        let call = Call {
            options: self.options.clone(),
            deadline,
            length: Length::Short,
            span,
            timer: Default::default(),
        };
        self.run_procedure(&call, Vec::new(), 0, |steps| work(steps).map(Ok).boxed()).await
    }

    /// A handle for a step of a call that began at `start`, which has the time that is left.
    pub(crate) fn with_time_left(&self, start: Instant) -> Self {
        self.with_timeout(self.options.timeout.saturating_sub(start.elapsed()))
    }

    /// Runs `work` in the span of a call.
    pub(crate) async fn traced<T>(
        &self,
        operation: &'static str,
        kind: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let call = self.call(operation, kind);
        call.end(work.instrument(call.span.clone()).await)
    }

    /// About how many bytes it takes to make a write. One that cannot be stored may be of any size,
    /// and counts as the largest that can.
    pub(crate) fn size_of_write<V: Writable>(&self, write: BulkOperation<'_, V>) -> usize {
        self.prepare_operation(write).map_or(1 << 20, |mutation| mutation.size())
    }

    fn prepare_operation<V: Writable>(&self, write: BulkOperation<'_, V>) -> Result<Mutation> {
        match write {
            BulkOperation::Put(key, value) => {
                self.prepare_write(&key.raw, &value.draft(), Condition::None)
            }
            BulkOperation::Insert(key, value) => {
                self.prepare_write(&key.raw, &Draft::bare(value), Condition::Absent)
            }
            BulkOperation::Delete(key) => {
                self.prepare_delete::<V::Entity>(&key.raw, Condition::None)
            }
        }
    }

    /// Makes each write. Unlike in `put_all`, one that is invalid fails alone, and the caller must
    /// bound how many bytes it has under way.
    pub(crate) async fn write_all<I, V: Writable>(
        &self,
        items: &[I],
        key_of: fn(&I) -> &RawKey,
        operation_of: fn(&I) -> BulkOperation<'_, V>,
    ) -> Vec<Result<()>> {
        let call = self.bulk_call("bulk_write", V::Entity::KIND, items.len());
        let prepare = |item: &I| self.prepare_operation(operation_of(item));
        let written = self.write_for_job(&call, Targets { items, key_of }, prepare).await;
        let mut results: Vec<_> = match call.end(written) {
            Ok(results) => results.into_iter().map(|result| result.map(drop)).collect(),
            Err(error) => vec![Err(error); items.len()],
        };
        let mut second_tries = Vec::new();
        for (item, result) in items.iter().zip(&mut results) {
            if let BulkOperation::Insert(key, value) = operation_of(item)
                && let Err(taken) = result
                && self.may_have_met_expired::<V::Entity>(taken)
            {
                let second_try = self.insert_over_expired(&call, key, value, taken.clone());
                second_tries.push(async { *result = second_try.await.map(drop) });
            }
        }
        join_all(second_tries).await;
        let named =
            |(item, result): (&I, Result<()>)| result.map_err(|it| it.with_key(key_of(item)));
        items.iter().zip(results).map(named).collect()
    }
}

impl Writes {
    /// In a transaction, a handle whose reads are part of it.
    pub(crate) fn db(&self) -> &Datastore {
        &self.db
    }
    /// Refuses `what`, which was made from `db`, unless these writes go to the same namespace.
    pub(crate) fn require_partition_of(&self, db: &Datastore, what: &str) -> Result<()> {
        self.db.partition().require_same(db.partition(), what)
    }
}
