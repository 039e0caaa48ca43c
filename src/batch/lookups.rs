//! Looks up a batch of keys.

use futures::future::join_all;
use tokio::time::Instant;

use super::queue::{BatchItem, RpcBatch};
use super::replies::Reply;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::call::RpcContext;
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

impl WantedKey for PendingLookup {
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
    fn answer(&mut self, found: Option<EntityResult>) {
        self.reply.send(Ok(found));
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
        self.key.len_in(self.partition())
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> {
        let read = Operation { partition: self.partition(), key: &self.key, action: Action::Read };
        std::iter::once(read)
    }

    fn fail_unsent(&mut self, error: Error) {
        self.reply.send(Err(error));
    }

    async fn serve(mut batch: RpcBatch<Self>) {
        let service = batch.service();
        let deadline = batch.deadline;
        let Err(error) = look_up(&service, &mut batch.items, deadline).await else { return };
        let same_call = |a: &Self, b: &Self| a.reply.same_call(&b.reply);
        let is_shared = batch.items.chunk_by(same_call).nth(1).is_some();
        if !(is_shared && error.kind() == ErrorKind::Rejected) {
            return fail_all(&mut batch.items, &error);
        }
        // Only the call whose key was at fault should fail.
        let each_alone = batch.items.chunk_by_mut(same_call).map(|lookups| async {
            if let Err(error) = look_up(&service, lookups, deadline).await {
                fail_all(lookups, &error);
            }
        });
        join_all(each_alone).await;
    }
}

async fn look_up(
    service: &Service,
    lookups: &mut [PendingLookup],
    deadline: Instant,
) -> Result<()> {
    let context_of = |lookups: &[PendingLookup]| {
        let unanswered = lookups.iter().filter(|lookup| !lookup.is_answered());
        RpcContext::of(unanswered.map(|lookup| lookup.reply.call()), deadline)
    };
    service.lookup(lookups, LookupMask::Whole, &View::Latest, context_of).await.map(drop)
}

fn fail_all(lookups: &mut [PendingLookup], error: &Error) {
    for lookup in lookups {
        lookup.reply.send(Err(error.clone()));
    }
}
