//! Allocates a batch of IDs.

use std::sync::Arc;

use tokio::time::Instant;

use super::in_flight::Served;
use super::queue::BatchItem;
use super::replies::Reply;
use super::rpc_batch::RpcBatch;
use crate::error::{Error, Result};
use crate::pb;
use crate::rpc::call::RpcContext;
use crate::rpc::reply;
use crate::rpc::request::{IncompleteKey, Request};
use crate::rpc::service::Service;
use crate::traffic::{Cost, Operation};
use crate::transport::Rpc;
use crate::wire::protobuf::Malformed;

pub(crate) const IDS_PER_RPC: usize = 500;

/// One ID that a call wants.
pub(crate) struct PendingId {
    pub key: Arc<IncompleteKey>,
    pub reply: Reply<Result<i64>>,
}

impl BatchItem for PendingId {
    type Output = Result<i64>;

    const RPC: Rpc = Rpc::AllocateIds;
    const MAX_COUNT: usize = IDS_PER_RPC;

    fn reply(&self) -> &Reply<Result<i64>> {
        &self.reply
    }

    fn size(&self) -> usize {
        self.key.size()
    }

    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> + Clone {
        std::iter::empty()
    }

    fn fail(&self, error: Error) {
        self.reply.send(Err(error));
    }

    async fn serve(batch: RpcBatch<Self>) -> Served {
        let service = &batch.queue.service;
        let send = |ids| allocate(service, ids, batch.deadline);
        batch.serve_together("while IDs were allocated", send).await
    }
}

/// A repeat only wastes IDs, so it is retried like a read.
async fn allocate(service: &Service, wanted: &[PendingId], deadline: Instant) -> Result<()> {
    let context = RpcContext::of(wanted.iter().map(|it| it.reply.call()), deadline).in_task();
    let request = Request::allocate_ids(&service.root, wanted.iter().map(|it| &*it.key));
    let reply: pb::AllocateIdsResponse = reply::decode(service.repeat(request, &context).await?)?;
    let id_of = |key: pb::Key| match key.path.last()?.id_type {
        Some(pb::key::path_element::IdType::Id(id)) => Some(id),
        _ => None,
    };
    let ids: Vec<_> = reply.keys.into_iter().filter_map(id_of).collect();
    if ids.len() != wanted.len() {
        return Err(Malformed.into());
    }
    for (PendingId { reply, .. }, id) in wanted.iter().zip(ids) {
        service.charge(&reply.call().options.meters, Cost { small_operations: 1, ..Cost::NOTHING });
        reply.send(Ok(id));
    }
    Ok(())
}
