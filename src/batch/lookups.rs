//! Looks up a batch of keys.

use tokio::time::Instant;

use super::in_flight::Served;
use super::queue::BatchItem;
use super::replies::{Reply, ReplySender};
use super::rpc_batch::RpcBatch;
use crate::error::{Error, Result};
use crate::rpc::call::{Length, RpcContext};
use crate::rpc::lookup::WantedKey;
use crate::rpc::reply::EntityResult;
use crate::rpc::request::LookupMask;
use crate::rpc::service::Service;
use crate::rpc::session::View;
use crate::traffic::cost::Meters;
use crate::traffic::{Action, Operation};
use crate::transport::Rpc;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

pub(crate) type LookupResult = Result<Option<EntityResult>>;

/// One key that a call wants.
pub(crate) struct PendingLookup {
    pub key: RawKey,
    pub reply: Reply<LookupResult>,
}

impl WantedKey for &PendingLookup {
    #[inline]
    fn partition(&self) -> &Partition {
        &self.reply.call().options.partition
    }

    #[inline]
    fn key(&self) -> &RawKey {
        &self.key
    }

    fn meters(&self) -> &Meters {
        &self.reply.call().options.meters
    }

    #[inline]
    fn is_answered(&self) -> bool {
        self.reply.is_sent()
    }

    #[inline]
    fn answer(keys: &mut [Self], found: impl Iterator<Item = (usize, Option<EntityResult>)>) {
        let mut sender = ReplySender::default();
        found.for_each(|(at, found)| sender.send(&keys[at].reply, Ok(found)));
    }
}

impl BatchItem for PendingLookup {
    type Output = LookupResult;

    const RPC: Rpc = Rpc::Lookup;
    const MAX_COUNT: usize = 1000;

    fn reply(&self) -> &Reply<LookupResult> {
        &self.reply
    }

    fn size(&self) -> usize {
        self.key.len_in(&self.reply.call().options.partition)
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> + Clone {
        let partition = &self.reply.call().options.partition;
        let read = Operation { partition, key: &self.key, action: Action::Read };
        std::iter::once(read)
    }

    fn fail(&self, error: Error) {
        self.reply.send(Err(error));
    }

    async fn serve(batch: RpcBatch<Self>) -> Served {
        let service = &batch.queue.service;
        let send = |lookups| look_up(service, lookups, batch.deadline);
        batch.serve_together("while it was being read", send).await
    }
}

async fn look_up(service: &Service, lookups: &[PendingLookup], deadline: Instant) -> Result<()> {
    let context_of = |_: &[&PendingLookup]| {
        let unanswered = lookups.iter().filter(|lookup| !lookup.reply.is_sent());
        let calls = unanswered.map(|lookup| lookup.reply.call());
        // A reply that deferred some keys is an answer too, and gives a long call its time anew.
        let renewed =
            calls.clone().next().filter(|_| calls.clone().all(|it| it.length == Length::Long));
        let renewed = renewed.map_or(deadline, |call| service.renewed_deadline(call, Rpc::Lookup));
        RpcContext::of(calls, deadline.max(renewed)).in_task()
    };
    let mut wanted = Vec::from_iter(lookups);
    service.lookup(&mut wanted, LookupMask::Whole, &View::Latest, context_of).await.map(drop)
}
