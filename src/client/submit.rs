//! The path of every write into the queue.

use std::sync::Arc;

use tokio::time::timeout_at;

use super::Datastore;

use crate::batch::writes::{Mutations, PendingWrite, Returning, WriteResult, Written};
use crate::batch::{QueueTurn, Replies, Results, key_hash};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::call::Call;
use crate::rpc::mutation::Mutation;
use crate::wire::key::RawKey;

/// What an item that cannot be encoded does to a write of many.
#[derive(Clone, Copy)]
pub(super) enum OnInvalid {
    /// The call fails, and nothing is sent.
    FailCall,
    /// It fails alone.
    FailItem,
}

impl Datastore {
    /// Writes one mutation, and names its key in any error.
    #[inline]
    pub(super) async fn write_one(
        &self,
        call: &Call,
        key: &RawKey,
        returning: Returning,
        prepare: impl FnOnce() -> Result<Mutation>,
    ) -> Result<Written> {
        let prepare = || Ok([Mutations::from_buf([prepare()?])]);
        let results = self.submit(call, returning, prepare).await;
        results
            .and_then(|mut results| only_written(results.pop().flatten()))
            .map_err(|error| error.with_key(key))
    }

    /// Writes a mutation for each item, and returns the result of each. An outer error means that
    /// nothing was sent.
    pub(super) async fn write_many<I>(
        &self,
        call: &Call,
        items: &[I],
        returning: Returning,
        on_invalid: OnInvalid,
        prepare: impl Fn(&I) -> Result<Mutation>,
    ) -> Result<Vec<Result<Written>>> {
        let mut invalid = Vec::new();
        let prepare_all = || {
            let mut writes = Vec::with_capacity(items.len());
            for (position, item) in items.iter().enumerate() {
                match (prepare(item), on_invalid) {
                    (Ok(mutation), _) => writes.push(Mutations::from_buf([mutation])),
                    (Err(error), OnInvalid::FailItem) => invalid.push((position, error)),
                    (Err(error), OnInvalid::FailCall) => return Err(error),
                }
            }
            Ok(writes)
        };
        let mut sent =
            self.submit(call, returning, prepare_all).await?.into_iter().map(only_written);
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
        let mut results = self.submit(call, Returning::Revision, || Ok([mutations.into()])).await?;
        Ok(all_written(results.pop().flatten())?.into_vec())
    }

    /// Queues writes and waits for them all. An error means that none was queued.
    ///
    /// They are prepared only once there is room, so that a call that waits holds no bytes.
    async fn submit<W>(
        &self,
        call: &Call,
        returning: Returning,
        prepare: impl FnOnce() -> Result<W>,
    ) -> Result<Results<WriteResult>>
    where
        W: AsRef<[Mutations]> + IntoIterator<Item = Mutations, IntoIter: ExactSizeIterator>,
    {
        let turn = match call.key_lock {
            Some(_) => None,
            None => self.wait_to_write(call).await?,
        };
        let mut queued = {
            let writes = prepare()?;
            let bytes = writes.as_ref().iter().flatten().map(Mutation::size).sum();
            let pending = |mutations, reply| PendingWrite::new(mutations, returning, reply);
            let replies = self.shared.writes.push(call, bytes, writes.into_iter(), pending);
            QueuedWrites { db: self, replies: Some(replies) }
        };
        drop(turn);
        Ok(queued.results().await)
    }

    /// Waits for this client's earlier writes to the entity. Its later ones wait for the returned call.
    pub(super) async fn lock_key(&self, call: &Call, key: &RawKey) -> Result<Call> {
        let room = self.wait_to_write(call).await.map_err(|error| error.with_key(key))?;
        let (lock, turn) = self.shared.writes.lock_key(key_hash(self.partition(), key));
        drop(room);
        if let Some(turn) = turn
            && timeout_at(call.deadline, turn).await.is_err()
        {
            return Err(Error::timeout("behind earlier writes to the entity").with_key(key));
        }
        Ok(Call { key_lock: Some(Arc::new(lock)), ..call.clone() })
    }

    /// Waits for room in the queue. Keep the turn until the write has its place in line.
    #[inline]
    async fn wait_to_write(&self, call: &Call) -> Result<Option<QueueTurn<'_>>> {
        self.check_direct_write()?;
        self.shared.writes.wait_for_room(call).await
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
fn only_written(result: Option<WriteResult>) -> Result<Written> {
    Ok(all_written(result)?.pop().unwrap_or_default())
}

/// Writes that are in the queue. If their caller goes away, they are remembered until they end.
struct QueuedWrites<'a> {
    db: &'a Datastore,
    /// `None` once they have ended.
    replies: Option<Replies<WriteResult>>,
}

impl QueuedWrites<'_> {
    #[inline]
    async fn results(&mut self) -> Results<WriteResult> {
        let Some(replies) = &mut self.replies else { return Results::new() };
        let results = replies.await;
        self.replies = None;
        results
    }
}

impl Drop for QueuedWrites<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            self.db.shared.dropped_writes.spawn(replies);
        }
    }
}
