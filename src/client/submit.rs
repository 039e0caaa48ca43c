//! The path of every write into the queue.

use futures::TryFutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::Datastore;
use crate::batch::procedure::Procedure;

use crate::batch::writes::{Mutations, PendingWrite, Returning, WriteResult, Written};
use crate::batch::{KeyHashes, MAX_BYTES, Placement, Replies, Reservation, Results, Room};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::call::{Call, HandleOptions, Length};
use crate::rpc::commit::WRITES_PER_COMMIT;
use crate::rpc::mutation::Mutation;
use crate::wire::key::RawKey;

/// The entities that a call writes.
pub(super) struct Targets<'a, I> {
    pub items: &'a [I],
    pub key_of: fn(&I) -> &RawKey,
}

impl<'a> Targets<'a, RawKey> {
    pub fn keys(keys: &'a [RawKey]) -> Self {
        Self { items: keys, key_of: |key| key }
    }
}

impl<'a, I> Targets<'a, I> {
    fn iter(&self) -> impl Iterator<Item = &'a RawKey> + use<'a, I> {
        self.items.iter().map(self.key_of)
    }
}

/// What became of each of a call's separate writes.
pub(super) struct WriteResults(Results<WriteResult>);

impl WriteResults {
    pub fn are_all_stored(&self) -> bool {
        self.0.iter().all(|result| matches!(result, Some(Ok(_))))
    }

    pub fn into_each(self) -> Vec<Result<Written>> {
        self.0.into_iter().map(only_written).collect()
    }
}

/// How a call's mutations are queued.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queueing {
    /// As one write, which is applied whole or not at all.
    Atomic,
    /// As a write each.
    Separate,
    /// The same, for a job that bounds its own bytes. They never wait for room, and so never lose
    /// their order.
    Unbounded,
}

impl Datastore {
    /// Writes one mutation, and names its key in any error.
    pub(super) async fn write_one(
        &self,
        call: &Call,
        key: &RawKey,
        returning: Returning,
        prepare: &(dyn Fn() -> Result<Mutation> + Sync),
    ) -> Result<Written> {
        let prepare = || Ok([Mutations::from_buf([prepare()?])]);
        let targets = Targets::keys(std::slice::from_ref(key));
        let results = self.submit(call, targets, Queueing::Atomic, returning, prepare).await;
        results
            .and_then(|mut results| only_written(results.pop().flatten()))
            .map_err(|error| error.with_key(key))
    }

    /// Writes a mutation for each item, and returns the result of each. An outer error means that
    /// nothing was sent.
    pub(super) async fn write_many<I>(
        &self,
        call: &Call,
        targets: Targets<'_, I>,
        returning: Returning,
        prepare: impl Fn(&I) -> Result<Mutation>,
    ) -> Result<WriteResults> {
        let items = targets.items;
        let prepare_all = || {
            let mut writes = Vec::with_capacity(items.len());
            for item in items {
                writes.push(Mutations::from_buf([prepare(item)?]));
            }
            Ok(writes)
        };
        let results =
            self.submit(call, targets, Queueing::Separate, returning, prepare_all).await?;
        Ok(WriteResults(results))
    }

    /// [`write_many`](Self::write_many) for a job. An item that cannot be encoded fails alone.
    pub(super) async fn write_for_job<I>(
        &self,
        call: &Call,
        targets: Targets<'_, I>,
        prepare: impl Fn(&I) -> Result<Mutation>,
    ) -> Result<Vec<Result<Written>>> {
        let items = targets.items;
        let mut invalid = Vec::new();
        let prepare_all = || {
            let mut writes = Vec::with_capacity(items.len());
            for (position, item) in items.iter().enumerate() {
                match prepare(item) {
                    Ok(mutation) => writes.push(Mutations::from_buf([mutation])),
                    Err(error) => invalid.push((position, error)),
                }
            }
            Ok(writes)
        };
        let sent =
            self.submit(call, targets, Queueing::Unbounded, Returning::Revision, prepare_all);
        let mut sent = sent.await?.into_iter().map(only_written);
        let mut results = Vec::with_capacity(items.len());
        for (position, error) in invalid {
            results.extend(sent.by_ref().take(position - results.len()));
            results.push(Err(error));
        }
        results.extend(sent);
        Ok(results)
    }

    /// Applies all of `mutations` or none, in line with single writes to the same keys.
    pub(super) async fn commit_atomic(
        &self,
        call: &Call,
        mutations: Vec<Mutation>,
    ) -> Result<Vec<Written>> {
        if mutations.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<_> = mutations.iter().map(|mutation| mutation.key.clone()).collect();
        let prepare = || Ok([mutations.into()]);
        let results =
            self.submit(call, Targets::keys(&keys), Queueing::Atomic, Returning::Revision, prepare);
        Ok(all_written(results.await?.pop().flatten())?.into_vec())
    }

    /// Runs `work` in the client's own task, in line with the writes to `keys`. It is given a handle
    /// whose calls wait in no line again. `size` is the bytes that it holds.
    pub(super) async fn run_procedure<T: Send + 'static>(
        &self,
        call: &Call,
        keys: Vec<RawKey>,
        size: usize,
        work: impl FnOnce(Self) -> BoxFuture<'static, Result<T>>,
    ) -> Result<T> {
        self.check_direct_write()?;
        let steps = self.with(|options| {
            options.steps_until = Some(call.deadline);
            options.outlives_close = true;
        });
        let (sender, output) = oneshot::channel();
        let work = work(steps).map_ok(|output| drop(sender.send(output)));
        let work = Box::pin(work.instrument(call.span.clone()));
        let procedure = std::iter::once(Procedure::new(keys.clone(), size, work));
        let targets = Targets::keys(&keys);
        let placement =
            Placement { room: Some((self.room_for(&targets), size)), reservation: None };
        let replies = self.shared.writes.push(call, placement, procedure, PendingWrite::procedure);
        let mut queued = QueuedWrites { db: self, targets, replies: Some(replies) };
        all_written(queued.results().await.pop().flatten())?;
        output.await.map_err(|_| Error::runtime_ended())
    }

    /// Queues writes and waits for them all. An error means that none was queued.
    ///
    /// They are prepared only once there is room, so that a call that waits holds no bytes.
    async fn submit<I, W>(
        &self,
        call: &Call,
        targets: Targets<'_, I>,
        queueing: Queueing,
        returning: Returning,
        prepare: impl FnOnce() -> Result<W>,
    ) -> Result<Results<WriteResult>>
    where
        W: AsRef<[Mutations]> + IntoIterator<Item = Mutations, IntoIter: ExactSizeIterator>,
    {
        self.check_direct_write()?;
        let queue = &self.shared.writes;
        let is_bounded = queueing != Queueing::Unbounded && call.length != Length::Step;
        let room = is_bounded.then(|| self.room_for(&targets));
        let reservation = match room {
            Some(room) if queue.is_crowded() && !targets.items.is_empty() => {
                Some(Box::pin(self.wait_for_room(call, &targets, queueing, room)).await?)
            }
            _ => None,
        };
        let mut queued = {
            let writes = prepare()?;
            let count = writes.as_ref().len();
            let bytes = writes.as_ref().iter().flatten().map(Mutation::size).sum();
            let needs_several_commits =
                count > WRITES_PER_COMMIT || (count > 1 && bytes > MAX_BYTES);
            let settled = needs_several_commits.then(|| with_receipts(call));
            let placement = Placement { room: room.map(|room| (room, bytes)), reservation };
            let pending = |mutations, reply| PendingWrite::new(mutations, returning, reply);
            let call = settled.as_ref().unwrap_or(call);
            let replies = queue.push(call, placement, writes.into_iter(), pending);
            QueuedWrites { db: self, targets, replies: Some(replies) }
        };
        Ok(queued.results().await)
    }

    /// The writes of a kind with a ramp may wait for long, so they have a room of their own.
    #[inline]
    fn room_for<I>(&self, targets: &Targets<'_, I>) -> Room {
        let mut ramps = self.shared.service.traffic.ramps.iter();
        let ramp = ramps.position(|ramp| targets.iter().any(|key| key.last().kind == ramp.kind));
        ramp.map_or(Room::MAIN, Room::of_ramp)
    }

    async fn wait_for_room<I>(
        &self,
        call: &Call,
        targets: &Targets<'_, I>,
        queueing: Queueing,
        room: Room,
    ) -> Result<Reservation> {
        loop {
            let places = self.places_of(targets, queueing);
            if let Some(reservation) = self.shared.writes.wait_for_room(call, places, room).await? {
                return Ok(reservation);
            }
            self.check_open()?;
        }
    }

    fn places_of<I>(&self, targets: &Targets<'_, I>, queueing: Queueing) -> Vec<KeyHashes> {
        let partition = self.partition();
        if queueing == Queueing::Atomic {
            return vec![PendingWrite::hashes_of(partition, targets.iter())];
        }
        targets.iter().map(|key| PendingWrite::hashes_of(partition, [key])).collect()
    }

    /// Refuses a write that does not go through a transaction, where there can be none.
    #[inline]
    pub(super) fn check_direct_write(&self) -> Result<()> {
        self.check_not_read_only()?;
        self.check_no_escape()
    }

    #[inline]
    pub(super) fn check_not_read_only(&self) -> Result<()> {
        self.check_open()?;
        if self.options.read_only {
            return Err(Error::new(ErrorKind::ReadOnly, "this handle or transaction is read-only"));
        }
        Ok(())
    }
}

/// A write has no result if its task died, and then it may have been sent.
#[inline]
fn all_written(result: Option<WriteResult>) -> WriteResult {
    result.unwrap_or_else(|| Err(Error::outcome_unknown(Error::runtime_ended())))
}

#[inline]
pub(super) fn only_written(result: Option<WriteResult>) -> Result<Written> {
    Ok(all_written(result)?.pop().unwrap_or_default())
}

/// One lost reply would fail a call of many commits, and a receipt for each costs it little.
pub(super) fn with_receipts(call: &Call) -> Call {
    let options = HandleOptions { exactly_once: true, ..HandleOptions::clone(&call.options) };
    Call { options: options.into(), ..call.clone() }
}

/// Writes that are in the queue. If their caller goes away, they are remembered until they end.
struct QueuedWrites<'a, I> {
    db: &'a Datastore,
    targets: Targets<'a, I>,
    /// `None` once they have ended.
    replies: Option<Replies<WriteResult>>,
}

impl<I> QueuedWrites<'_, I> {
    #[inline]
    async fn results(&mut self) -> Results<WriteResult> {
        let Some(replies) = &mut self.replies else { return Results::new() };
        let results = replies.await;
        self.replies = None;
        results
    }
}

impl<I> Drop for QueuedWrites<'_, I> {
    #[inline]
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            self.db.shared.service.note_dropped(self.db.partition(), self.targets.iter(), replies);
        }
    }
}
