//! Settles whether a commit with no clear answer was applied.
//!
//! The commit also writes a fresh token to a receipt, a small entity of this client's, under a
//! version check. To settle it, another token is written under the same check. Only one of the two
//! can ever land, and the receipt shows which. `docs/layouts.md` has the format.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::rpc::commit::WRITES_PER_COMMIT;
use futures::future::join_all;
use parking_lot::Mutex;
use prost::Message;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::error::Result;
use crate::model::Version;
use crate::model::stored::Revision;
use crate::pb;
use crate::query::KEY;
use crate::query::plan::messages;
use crate::rpc::call::{RpcContext, RpcPurpose};
use crate::rpc::failure::{FailedRequest, FailureClass};
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::{self, EntityResult, QueryReply};
use crate::rpc::request::{Commit, CommitMode, CommitRequest, LookupMask, ReadRequest};
use crate::rpc::retry::Retries;
use crate::rpc::service::Service;
use crate::rpc::session::View;
use crate::status::Code;
use crate::traffic::cost::{Cost, Meters};
use crate::transport::RpcFailure;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Data, Flags, Slot};

pub(crate) const KIND: &str = "TypedDatastoreReceipt";
const TOKEN: &[u8] = b"token";

/// Each new receipt has this many others looked at, so they are swept faster than they are made.
const SWEPT: i32 = 4;
const ABANDONED_AFTER_MICROS: i64 = 24 * 60 * 60 * 1_000_000;

#[derive(Default)]
pub(in crate::rpc) struct Receipts {
    /// Those that no commit is using, longest idle first.
    idle: Mutex<VecDeque<Receipt>>,
    /// How many the next sweep is to look at.
    to_sweep: AtomicI32,
    sweeping: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Receipt {
    key: RawKey,
    version: Version,
}

/// What became of a commit.
enum Settled {
    /// It was applied, and left this revision on all that it changed.
    Landed(Revision),
    /// It was not applied, and never will be.
    NotLanded,
    Unknown,
}

impl Receipts {
    fn take(&self) -> Option<Receipt> {
        self.idle.lock().pop_front()
    }

    fn give_back(&self, receipt: Receipt) {
        self.idle.lock().push_back(receipt);
    }
}

impl Receipt {
    /// Writes `token`, if the receipt is unchanged.
    fn stamp(&self, token: Uuid) -> Mutation {
        write_token(&self.key, Condition::At(self.version), token)
    }
}

fn random_key() -> RawKey {
    RawKey::new(None, Element { kind: KIND, id: Id::Name(&Uuid::new_v4().to_string()) })
}

fn write_token(key: &RawKey, condition: Condition, token: Uuid) -> Mutation {
    let mut properties = Vec::new();
    let token = Data::Blob(token.as_bytes());
    Slot::Property(TOKEN).put(&mut properties, token, Flags::indexed(false), &[]);
    Mutation::write(key, condition, properties)
}

fn holds(receipt: &EntityResult, token: Uuid) -> bool {
    let stored = raw::find(&receipt.entity, TOKEN);
    matches!(stored, Ok(Some(value)) if value.data == Data::Blob(token.as_bytes()))
}

impl Service {
    /// A slow attempt is not given up. It races the settling, which starts in time to end `by` then.
    pub(in crate::rpc) async fn commit_with_receipt(
        self: &Arc<Self>,
        mut request: CommitRequest,
        by: Instant,
        payers: &Meters,
        shared: &RpcContext,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, FailedRequest> {
        let context = &RpcContext { meters: payers.clone(), ..shared.clone() };
        let receipt = match self.receipts.take() {
            Some(receipt) => receipt,
            None => self.new_receipt(context, retries).await.map_err(FailedRequest::not_applied)?,
        };
        let token = Uuid::new_v4();
        request.push(&receipt.stamp(token), &self.root, &context.meters);
        let commit = request.finish();
        let mut attempt = pin!(self.send_commit(&commit, shared, shared.deadline, retries));
        let settling = pin!(self.settle(receipt.clone(), token, context));
        let (failure, settled) = match timeout_at(retries.time_to_settle(by), &mut attempt).await {
            Ok(Ok(revisions)) => return Ok(self.confirmed(receipt, revisions)),
            Ok(Err(failure)) if failure.class() == FailureClass::Unclear => {
                (failure, settling.await)
            }
            Ok(Err(failure)) => return Err(self.refused(receipt, failure, &commit, context).await),
            Err(_) => {
                let slow = RpcFailure::unanswered(Code::DeadlineExceeded, "no reply came in time");
                // From here on a refusal may be the settling's doing, so only a success counts.
                let settled = tokio::select! {
                    biased;
                    Ok(revisions) = &mut attempt => return Ok(self.confirmed(receipt, revisions)),
                    settled = settling => settled,
                };
                self.traffic.push_back();
                (FailedRequest::new(slow, commit.request.kind), settled)
            }
        };
        match settled {
            Settled::Landed(revision) => {
                self.charge_bill(&commit.bill);
                Ok(self.revisions_left(&commit, revision, context).await)
            }
            Settled::NotLanded => Err(failure.not_applied()),
            Settled::Unknown => Err(failure),
        }
    }

    /// Takes the receipt's own revision off those of a commit that was applied.
    fn confirmed(&self, receipt: Receipt, mut revisions: Vec<Revision>) -> Vec<Revision> {
        let version = revisions.pop().unwrap_or_default().version;
        self.receipts.give_back(Receipt { version, ..receipt });
        revisions
    }

    /// The failure to report for a commit that was clearly not applied.
    async fn refused(
        &self,
        receipt: Receipt,
        failure: FailedRequest,
        commit: &Commit,
        context: &RpcContext,
    ) -> FailedRequest {
        // The check that failed may be the receipt's own, if that was swept.
        if failure.is_failed_check()
            && let Err(doubt) = self.check_unchanged(&receipt, context).await
        {
            return FailedRequest::new(doubt, commit.request.kind).not_applied();
        }
        self.receipts.give_back(receipt);
        failure
    }

    /// Finds out what became of the commit that carried `token`.
    async fn settle(&self, receipt: Receipt, token: Uuid, context: &RpcContext) -> Settled {
        let fence = Uuid::new_v4();
        let mut retries = self.retrier.start(context.deadline);
        loop {
            let stamp = receipt.stamp(fence);
            let deadline = retries.settling_deadline();
            let failure = match self.commit_one(&stamp, context, deadline, &retries).await {
                Ok(version) => {
                    self.receipts.give_back(Receipt { version, ..receipt });
                    return Settled::NotLanded;
                }
                Err(failure) => failure,
            };
            if failure.is_failed_check()
                && let Ok(stored) = self.read_receipt(&receipt, context).await
            {
                let Some(stored) = stored.filter(|it| holds(it, token) || holds(it, fence)) else {
                    return Settled::Unknown;
                };
                let Revision { version, updated, .. } = stored.revision();
                self.receipts.give_back(Receipt { version, ..receipt });
                if holds(&stored, fence) {
                    return Settled::NotLanded;
                }
                // Where versions are commit times, what a commit changes shares the receipt's.
                let version = if updated.get().is_some() { version } else { Version::default() };
                return Settled::Landed(Revision { version, created: Default::default(), updated });
            }
            // No budget applies here: giving up would leave the caller not knowing.
            let is_hopeless =
                failure.class() == FailureClass::Refused && !failure.is_failed_check();
            if is_hopeless || !retries.pause().await {
                return Settled::Unknown;
            }
        }
    }

    /// Inserts a receipt on its own. Were it inserted by the commit that it guards, that commit
    /// could still land after the receipt had been swept.
    async fn new_receipt(
        self: &Arc<Self>,
        context: &RpcContext,
        retries: &Retries<'_>,
    ) -> Result<Receipt, FailedRequest> {
        let key = random_key();
        let insert = write_token(&key, Condition::Absent, Uuid::nil());
        let version =
            self.commit_one(&insert, context, retries.attempt_deadline(), retries).await?;
        self.sweep_soon(context);
        Ok(Receipt { key, version })
    }

    /// Receipts that are made together share a sweep.
    fn sweep_soon(self: &Arc<Self>, context: &RpcContext) {
        self.receipts.to_sweep.fetch_add(SWEPT, SeqCst);
        let service = self.clone();
        let context = self.background(context);
        self.tasks.spawn(async move {
            let _sweeping = service.receipts.sweeping.lock().await;
            match service.receipts.to_sweep.swap(0, SeqCst) {
                0 => Ok(()),
                count => service.sweep_receipts(count, &context).await,
            }
        });
    }

    async fn commit_one(
        &self,
        mutation: &Mutation,
        context: &RpcContext,
        deadline: Instant,
        retries: &Retries<'_>,
    ) -> Result<Version, FailedRequest> {
        let mut request = CommitRequest::new(&self.root, CommitMode::Atomic, mutation.size());
        request.push(mutation, &self.root, &context.meters);
        let revisions = self.send_commit(&request.finish(), context, deadline, retries).await?;
        Ok(revisions.first().copied().unwrap_or_default().version)
    }

    async fn read_receipt(
        &self,
        receipt: &Receipt,
        context: &RpcContext,
    ) -> Result<Option<EntityResult>> {
        let context = RpcContext { purpose: RpcPurpose::Settling, ..context.clone() };
        let keys = vec![(&self.root, &receipt.key)];
        let mut found =
            self.lookup_direct(keys, LookupMask::Whole, &View::Latest, &context).await?;
        Ok(found.entities.pop().flatten())
    }

    async fn check_unchanged(
        &self,
        receipt: &Receipt,
        context: &RpcContext,
    ) -> Result<(), RpcFailure> {
        match self.read_receipt(receipt, context).await {
            Ok(Some(stored)) if stored.revision().version == receipt.version => Ok(()),
            Ok(_) => Err(RpcFailure::unanswered(Code::Unavailable, "the receipt was gone")),
            Err(error) => Err(match error.status() {
                Some(status) => RpcFailure::answered(status.code, &status.message),
                None => RpcFailure::unanswered(Code::Unavailable, "the receipt could not be read"),
            }),
        }
    }

    /// Deletes those of `count` receipts, picked at random, that the service last changed a day ago.
    async fn sweep_receipts(&self, count: i32, context: &RpcContext) -> Result<()> {
        let start = pb::Key::decode(&*random_key().encode(&self.root)).map_err(|_| Malformed)?;
        let start = messages::of_type(pb::value::ValueType::KeyValue(start));
        let after_start =
            messages::condition(KEY, pb::property_filter::Operator::GreaterThan, start);
        let query = pb::Query {
            kind: vec![pb::KindExpression { name: KIND.into() }],
            filter: Some(after_start),
            limit: Some(count),
            ..Default::default()
        };
        let request = ReadRequest::query(&self.root, &query, None).latest();
        let retries = self.retrier.start(context.deadline);
        let reply = self.attempt(&request, context, context.deadline, &retries).await?;
        let batch = reply::decode::<QueryReply>(reply)?.batch.unwrap_or_default();
        self.charge(&context.meters, Cost::of_reads(batch.rows.len().max(1)));
        let now = batch.read_time.unwrap_or_default();
        for row in batch.rows {
            let Revision { version, updated, .. } = row.revision();
            if updated
                .get()
                .is_some_and(|then| now.0.saturating_sub(then.0) > ABANDONED_AFTER_MICROS)
            {
                let key = raw::key_of(&row.entity)?.ok_or(Malformed)?;
                let key = RawKey::decode(key, &self.root, false)?;
                self.delete_receipts(&[Mutation::delete(&key, Condition::At(version))], context)
                    .await;
            }
        }
        Ok(())
    }

    /// A failure is ignored, since what is left is swept later.
    async fn delete_receipts(&self, deletes: &[Mutation], context: &RpcContext) {
        let mut request = CommitRequest::new(&self.root, CommitMode::NonTransactional, 0);
        for delete in deletes {
            request.push(delete, &self.root, &context.meters);
        }
        let retries = self.retrier.start(context.deadline);
        let _ = self.send_commit(&request.finish(), context, context.deadline, &retries).await;
    }

    pub async fn delete_idle_receipts(&self, context: &RpcContext) {
        let idle = std::mem::take(&mut *self.receipts.idle.lock());
        let deletes: Vec<_> =
            idle.iter().map(|it| Mutation::delete(&it.key, Condition::None)).collect();
        let context = self.background(context);
        let commits =
            deletes.chunks(WRITES_PER_COMMIT).map(|it| self.delete_receipts(it, &context));
        join_all(commits).await;
    }
}
