//! Which requests must wait for whose locks, and who gives way in a deadlock.
//!
//! A transaction holds shared locks on what it has read, until it ends. A commit needs exclusive
//! locks on what it writes. It is applied in one step, so those show only while it waits: then
//! later commits, and later reads in transactions, wait behind it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::transaction::{Concurrency, MAX_AGE, TransactionId, expired};
use super::{Billing, EngineService, ServeMode};
use crate::memory::query::ReadRange;
use crate::memory::status::{Code, Result, Status};
use crate::memory::store::{Database, EntityAddress, EntityRecord};
use crate::transport::Rpc;

/// What a transaction has read.
#[derive(Default)]
pub(super) struct Reads {
    pub entities: BTreeSet<EntityAddress>,
    pub ranges: Vec<ReadRange>,
}

/// What a commit would do to one entity.
pub(super) struct Change {
    pub address: EntityAddress,
    /// The entity before and after, where there is one.
    pub records: Vec<Arc<EntityRecord>>,
}

impl Reads {
    fn cover(&self, Change { address, records }: &Change) -> bool {
        self.entities.contains(address)
            || records.iter().any(|record| {
                let entity = LazyCell::new(|| record.decode());
                self.ranges.iter().any(|range| range.holds(address, &entity))
            })
    }
}

/// Why a request got no reply.
pub(super) enum Unserved {
    Refused(Status),
    Blocked(LockWait),
}

impl From<Status> for Unserved {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

pub(super) struct LockWait {
    /// A commit outside a transaction counts as a transaction of its own.
    waiter: TransactionId,
    database: Database,
    /// The transactions that must end first.
    blockers: BTreeSet<TransactionId>,
    /// Empty for a read.
    changes: Vec<Change>,
}

/// A request, and where its reply goes.
pub(super) struct Request {
    pub rpc: Rpc,
    pub bytes: Bytes,
    pub mode: ServeMode,
    pub billing: Billing,
    pub arrived: Instant,
    pub reply: oneshot::Sender<Result<Vec<u8>>>,
}

/// The requests that wait for locks, by the order of their arrival.
pub(super) type Waiting = BTreeMap<u64, (Request, LockWait)>;

impl EngineService {
    /// Lets the transaction `id` read `reads`, unless an earlier commit is waiting to change them.
    pub(super) fn lock_shared(
        &self,
        id: TransactionId,
        database: &Database,
        reads: &Reads,
    ) -> Result<(), Unserved> {
        let blockers = self.commits_ahead(id, database, |change| reads.cover(change)).collect();
        wait_for(blockers, id, database, Vec::new())
    }

    /// Lets a commit make `changes`, unless others have read them or are ahead of it.
    pub(super) fn lock_exclusive(
        &self,
        id: TransactionId,
        database: &Database,
        changes: impl Iterator<Item = Change>,
    ) -> Result<(), Unserved> {
        let holders = self.transactions.iter().filter(|(other, transaction)| {
            **other != id
                && transaction.concurrency == Concurrency::Pessimistic
                && transaction.database == *database
        });
        let mut holders = holders.peekable();
        if holders.peek().is_none() && self.waiting.is_empty() {
            return Ok(());
        }
        let changes: Vec<_> = changes.collect();
        let addresses: BTreeSet<_> = changes.iter().map(|change| &change.address).collect();
        let blockers = holders
            .filter(|(_, holder)| changes.iter().any(|change| holder.reads.cover(change)))
            .map(|(other, _)| *other)
            .chain(self.commits_ahead(id, database, |it| addresses.contains(&it.address)))
            .collect();
        wait_for(blockers, id, database, changes)
    }

    /// The commits that came earlier and wait to make a change that `clashes`. One that `id` has a
    /// lock on does not count, since that commit waits for `id`.
    fn commits_ahead(
        &self,
        id: TransactionId,
        database: &Database,
        clashes: impl Fn(&Change) -> bool,
    ) -> impl Iterator<Item = TransactionId> {
        let held = self.transactions.get(&id).map(|transaction| &transaction.reads);
        let blocks = move |it: &Change| clashes(it) && !held.is_some_and(|held| held.cover(it));
        let earlier = self.waiting.range(..self.arrival).map(|(_, (_, wait))| wait);
        earlier
            .filter(move |wait| {
                wait.waiter != id && wait.database == *database && wait.changes.iter().any(&blocks)
            })
            .map(|wait| wait.waiter)
    }

    /// Puts a request in line. If that closes a circle, the youngest transaction in it is aborted.
    pub(super) fn wait(&mut self, request: Request, wait: LockWait) {
        let waiter = wait.waiter;
        self.waiting.insert(self.arrival, (request, wait));
        while let Some(youngest) = self.deadlock(waiter).into_iter().max() {
            let message = "Aborted due to cross-transaction contention.";
            self.end_transaction(youngest, &Status::new(Code::Aborted, message));
        }
    }

    /// The transactions of a circle of waits through `start`, if there is one.
    fn deadlock(&self, start: TransactionId) -> Vec<TransactionId> {
        let mut blockers = BTreeMap::<_, Vec<_>>::new();
        for (_, wait) in self.waiting.values() {
            blockers.entry(wait.waiter).or_default().push(&wait.blockers);
        }
        let mut reached_from = BTreeMap::new();
        let mut open = vec![start];
        while let Some(waiter) = open.pop() {
            for &blocker in blockers.remove(&waiter).into_iter().flatten().flatten() {
                if blocker == start {
                    let before = |id: &TransactionId| reached_from.get(id).copied();
                    return std::iter::successors(Some(waiter), before).collect();
                }
                reached_from.entry(blocker).or_insert_with(|| {
                    open.push(blocker);
                    waiter
                });
            }
        }
        Vec::new()
    }

    /// Frees a transaction's locks, and refuses with `status` its requests that are waiting.
    pub(super) fn end_transaction(&mut self, id: TransactionId, status: &Status) {
        self.transactions.remove(&id);
        for (_, (request, _)) in self.waiting.extract_if(.., |_, (_, wait)| wait.waiter == id) {
            let _ = request.reply.send(Err(status.clone()));
        }
        for (_, wait) in self.waiting.values_mut() {
            wait.blockers.remove(&id);
        }
    }

    /// Serves the waiting requests that nothing blocks any more, in the order of their arrival.
    ///
    /// A commit is applied even if its caller has given up, as on Google's emulator.
    pub(super) fn serve_unblocked(&mut self) {
        loop {
            let unblocked = self.waiting.extract_if(.., |_, (_, it)| it.blockers.is_empty()).next();
            let Some((arrival, (request, wait))) = unblocked else { return };
            if let Some(transaction) = self.transactions.get_mut(&wait.waiter) {
                transaction.last_used = Instant::now();
            }
            if request.rpc == Rpc::Commit || !request.reply.is_closed() {
                self.serve(arrival, request);
            } else if wait.waiter.began_with(arrival) {
                self.end_transaction(wait.waiter, &expired());
            }
        }
    }

    /// When each transaction expires, and each commit that waits outside one.
    pub(super) fn expiries(&self) -> BTreeMap<TransactionId, Instant> {
        let mut expiries: BTreeMap<_, _> =
            self.transactions.iter().map(|(id, it)| (*id, it.expiry())).collect();
        // A transaction that waits is not idle.
        for (request, wait) in self.waiting.values() {
            let began = self.transactions.get(&wait.waiter).map_or(request.arrived, |it| it.began);
            expiries.insert(wait.waiter, began + MAX_AGE);
        }
        expiries
    }
}

fn wait_for(
    blockers: BTreeSet<TransactionId>,
    waiter: TransactionId,
    database: &Database,
    changes: Vec<Change>,
) -> Result<(), Unserved> {
    if blockers.is_empty() {
        return Ok(());
    }
    Err(Unserved::Blocked(LockWait { waiter, database: database.clone(), blockers, changes }))
}
