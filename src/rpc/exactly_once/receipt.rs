//! Settles whether a commit with no clear answer was applied.
//!
//! The commit also writes a fresh token to a small entity of this client's, under a version check.
//! To settle it, another token is written under the same check. Only one of the two can ever land,
//! and the entity shows which. `docs/guarantees.md` has the format.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use uuid::Uuid;

use crate::error::Result;
use crate::model::Version;
use crate::model::stored::Revision;
use crate::pb;
use crate::query::KEY;
use crate::query::plan::messages;
use crate::rpc::commit::Mode;
use crate::rpc::failure::Verdict;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::{self, EntityResult, LookupReply, QueryReply};
use crate::rpc::retry::{Retries, after};
use crate::rpc::service::{Errand, Service};
use crate::status::Code;
use crate::traffic::Cost;
use crate::transport::{Delivery, Rpc, RpcFailure};
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::protobuf::{Malformed, Put};
use crate::wire::raw::{self, Data, Flags, Slot};
use crate::wire::time::Micros;

const KIND: &str = "TypedDatastoreReceipt";
const TOKEN: &[u8] = b"token";
/// More idle receipts than this are left for the sweep.
const MAX_IDLE: usize = 256;
/// Each new receipt has this many others looked at, so they are swept faster than they are made.
const SWEPT: i32 = 4;
const ABANDONED_AFTER_MICROS: i64 = 24 * 60 * 60 * 1_000_000;

/// The receipts that no commit is using, longest idle first.
#[derive(Default)]
pub(in crate::rpc) struct Receipts(Mutex<std::collections::VecDeque<Receipt>>);

struct Receipt {
    key: RawKey,
    version: Version,
}

impl Receipts {
    fn give_back(&self, key: RawKey, version: Version) {
        let mut idle = self.0.lock();
        if idle.len() < MAX_IDLE {
            idle.push_back(Receipt { key, version });
        }
    }
}

fn random_key() -> RawKey {
    RawKey::new(None, Element { kind: KIND, id: Id::Name(&Uuid::new_v4().to_string()) })
}

fn stamp(key: &RawKey, condition: Condition, token: Uuid) -> Mutation {
    let mut properties = Vec::new();
    Slot::Property(TOKEN).put(
        &mut properties,
        Data::Blob(token.as_bytes()),
        Flags::indexed(false),
        &[],
    );
    Mutation::write(key, condition, properties)
}

fn holds(receipt: &EntityResult, token: Uuid) -> bool {
    matches!(raw::find(&receipt.entity, TOKEN), Ok(Some(it)) if it.data == Data::Blob(token.as_bytes()))
}

/// The failure of something that was to come before a commit, or that showed it never will land.
fn not_applied(failure: RpcFailure) -> RpcFailure {
    match failure.verdict() {
        Verdict::Unclear => RpcFailure { delivery: Delivery::KnownNotApplied, ..failure },
        Verdict::Refused => RpcFailure { delivery: Delivery::NeverSent, ..failure },
        _ => failure,
    }
}

impl Service {
    pub(in crate::rpc) async fn commit_with_receipt(
        self: &Arc<Self>,
        mut request: Vec<u8>,
        count: usize,
        errand: &Errand,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, RpcFailure> {
        let idle = self.receipts.0.lock().pop_front();
        let Receipt { key, version } = match idle {
            Some(receipt) => receipt,
            None => self.new_receipt(errand, retries).await.map_err(not_applied)?,
        };
        let token = Uuid::new_v4();
        let receipt = stamp(&key, Condition::At(version), token);
        receipt.put(&self.root, &mut request);
        let request = Bytes::from(request);
        let sent = self.send_commit(
            request.clone(),
            count + 1,
            errand,
            retries.settling_deadline(),
            retries.is_retry(),
        );
        let failure = match sent.await {
            Ok(mut revisions) => {
                errand.meters.charge(receipt.cost());
                self.receipts.give_back(key, revisions.pop().unwrap_or_default().version);
                return Ok(revisions);
            }
            Err(failure) => failure,
        };
        if failure.verdict() == Verdict::Unclear {
            return match self.settle(Receipt { key, version }, token, errand).await {
                Some(Some(landed)) => {
                    errand.meters.charge(receipt.cost());
                    Ok(self.revisions_left(request, count, landed, errand).await)
                }
                Some(None) => Err(not_applied(failure)),
                None => Err(failure),
            };
        }
        // The check that failed may be the receipt's own, if that was swept.
        if failure.is_failed_check()
            && self
                .read_receipt(&key, errand)
                .await
                .map_err(not_applied)?
                .is_none_or(|it| it.revision().version != version)
        {
            return Err(not_applied(RpcFailure::unanswered(
                Code::Unavailable,
                "the receipt was gone",
            )));
        }
        self.receipts.give_back(key, version);
        Err(failure)
    }

    /// What the commit that carried `token` left if it landed, `Some(None)` if it never will, and
    /// `None` if there is no telling.
    async fn settle(
        &self,
        Receipt { key, version }: Receipt,
        token: Uuid,
        errand: &Errand,
    ) -> Option<Option<Revision>> {
        let fence = Uuid::new_v4();
        let mut retries = self.retrier.start(errand.deadline);
        loop {
            let failure = match self
                .commit_one(&stamp(&key, Condition::At(version), fence), errand, &retries)
                .await
            {
                Ok(version) => {
                    self.receipts.give_back(key, version);
                    return Some(None);
                }
                Err(failure) => failure,
            };
            if failure.is_failed_check()
                && let Ok(receipt) = self.read_receipt(&key, errand).await
            {
                let receipt = receipt.filter(|it| holds(it, token) || holds(it, fence))?;
                let Revision { version, updated, .. } = receipt.revision();
                self.receipts.give_back(key, version);
                // Where versions are commit times, what a commit changes shares the receipt's.
                let version = if updated.is_some() { version } else { Version::default() };
                return Some(holds(&receipt, token).then_some(Revision {
                    version,
                    created: None,
                    updated,
                }));
            }
            // No budget applies here: giving up would leave the caller not knowing.
            let hopeless = failure.verdict() == Verdict::Refused && !failure.is_failed_check();
            if hopeless || !retries.pause().await {
                return None;
            }
        }
    }

    /// Inserts one on its own. Were it inserted by the commit that it guards, that commit could
    /// still land after the receipt had been swept.
    async fn new_receipt(
        self: &Arc<Self>,
        errand: &Errand,
        retries: &Retries<'_>,
    ) -> Result<Receipt, RpcFailure> {
        let key = random_key();
        let version =
            self.commit_one(&stamp(&key, Condition::Absent, Uuid::nil()), errand, retries).await?;
        let (service, errand) = (self.clone(), self.background(errand));
        self.tasks.spawn(async move { service.sweep_receipts(&errand).await });
        Ok(Receipt { key, version })
    }

    async fn commit_one(
        &self,
        mutation: &Mutation,
        errand: &Errand,
        retries: &Retries<'_>,
    ) -> Result<Version, RpcFailure> {
        let mut request = self.commit_request(Mode::Atomic, mutation.size());
        mutation.put(&self.root, &mut request);
        let revisions = self
            .send_commit(request.into(), 1, errand, retries.settling_deadline(), retries.is_retry())
            .await?;
        errand.meters.charge(mutation.cost());
        Ok(revisions.first().copied().unwrap_or_default().version)
    }

    async fn read_receipt(
        &self,
        key: &RawKey,
        errand: &Errand,
    ) -> Result<Option<EntityResult>, RpcFailure> {
        let mut request = self.request(0);
        request.put_bytes(3, &key.encode(&self.root));
        let (request, mut retries) = (Bytes::from(request), self.retrier.start(errand.deadline));
        loop {
            let reply = self
                .attempt(
                    Rpc::Lookup,
                    request.clone(),
                    errand,
                    retries.settling_deadline(),
                    retries.is_retry(),
                )
                .await;
            let failure = match reply.map(reply::decode::<LookupReply>) {
                Ok(Ok(mut reply)) if reply.found.len() + reply.missing.len() == 1 => {
                    errand.meters.charge(Cost::of_reads(1));
                    return Ok(reply.found.pop());
                }
                Ok(_) => RpcFailure::unanswered(Code::Unavailable, "the receipt could not be read"),
                Err(failure) => failure,
            };
            if failure.verdict() == Verdict::Refused || !retries.pause().await {
                return Err(failure);
            }
        }
    }

    /// Deletes those of a few receipts, picked at random, that the service last changed a day ago.
    async fn sweep_receipts(&self, errand: &Errand) -> Result<()> {
        let start = pb::Key::decode(&*random_key().encode(&self.root)).map_err(|_| Malformed)?;
        let start = messages::of_type(pb::value::ValueType::KeyValue(start));
        let query = pb::Query {
            kind: vec![pb::KindExpression { name: KIND.into() }],
            filter: Some(messages::condition(
                KEY,
                pb::property_filter::Operator::GreaterThan,
                start,
            )),
            limit: Some(SWEPT),
            ..Default::default()
        };
        let mut request = self.request(0);
        request.put_bytes(3, &query.encode_to_vec());
        let reply =
            self.attempt(Rpc::RunQuery, request.into(), errand, errand.deadline, false).await;
        let reply: QueryReply = reply::decode(reply.map_err(|failure| failure.to_error(false))?)?;
        let batch = reply.batch.unwrap_or_default();
        errand.meters.charge(Cost::of_reads(batch.rows.len().max(1)));
        let now = batch.read_time.map(Micros::from_pb).unwrap_or_default();
        for row in batch.rows {
            let Revision { version, updated, .. } = row.revision();
            if updated.is_some_and(|then| now.0.saturating_sub(then.0) > ABANDONED_AFTER_MICROS) {
                let key =
                    RawKey::decode(raw::key_of(&row.entity)?.ok_or(Malformed)?, &self.root, false)?;
                self.delete_receipt(Receipt { key, version }, errand).await;
            }
        }
        Ok(())
    }

    /// Best effort: what is left is swept later.
    async fn delete_receipt(&self, Receipt { key, version }: Receipt, errand: &Errand) {
        let retries = self.retrier.start(errand.deadline);
        let _ = self
            .commit_one(&Mutation::delete(&key, Condition::At(version)), errand, &retries)
            .await;
    }

    pub async fn delete_receipts(&self, errand: &Errand) {
        let (idle, errand) =
            (std::mem::take(&mut *self.receipts.0.lock()), self.background(errand));
        futures::future::join_all(
            idle.into_iter().map(|receipt| self.delete_receipt(receipt, &errand)),
        )
        .await;
    }

    /// For tidying up after `errand`, which may itself be out of time.
    pub fn background(&self, errand: &Errand) -> Errand {
        Errand { deadline: after(self.retrier.policy.attempt_timeout), ..errand.clone() }
    }
}
