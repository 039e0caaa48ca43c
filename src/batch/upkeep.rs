//! Makes the writes of a batch keep the indexes that their kinds' catalogs list.

use super::rpc_batch::RpcBatch;
use super::waiting::timed_out;
use super::writes::PendingWrite;
use crate::batch::queue::BatchItem;
use crate::rpc::leases::{Leases, Placed};
use crate::rpc::service::Service;

#[inline]
fn held_leases<'a>(service: &'a Service, writes: &[PendingWrite]) -> Option<Leases<'a>> {
    Leases::held(service.lease_source(), writes.iter().flat_map(|write| &write.mutations))
}

/// What some writes may have to read before they are sent. Others should not wait for that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ReadsFirst {
    Nothing,
    Markers,
    Catalog,
}

impl ReadsFirst {
    #[inline]
    pub fn of(service: &Service, writes: &[PendingWrite]) -> Self {
        match held_leases(service, writes) {
            Some(leases) if leases.have_uniques() => Self::Markers,
            Some(_) => Self::Nothing,
            None => Self::Catalog,
        }
    }
}

pub(super) fn placed(writes: &[PendingWrite]) -> Vec<Placed<'_>> {
    let each = writes
        .iter()
        .flat_map(|write| write.mutations.iter().map(|it| it.placed(write.partition())));
    each.collect()
}

/// For just before an attempt. A write that cannot keep the indexes fails, and leaves the batch.
#[inline]
pub(super) async fn keep_indexes<'a>(
    service: &'a Service,
    batch: &mut RpcBatch<PendingWrite>,
) -> Leases<'a> {
    let leases = match held_leases(service, &batch.items) {
        Some(leases) if leases.ask_nothing() => return leases,
        Some(leases) => leases,
        None => {
            let acquire =
                Leases::acquire(service.lease_source(), placed(&batch.items), batch.deadline);
            batch.waiting_for(Box::pin(acquire), |write| write.fail(timed_out())).await
        }
    };
    for write in &mut batch.items {
        let partition = &write.reply.call().options.partition;
        if let Err(error) =
            write.mutations.iter_mut().try_for_each(|it| leases.apply(partition, it))
        {
            write.fail(error);
        }
    }
    batch.drop_answered();
    leases
}
