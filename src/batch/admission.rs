//! Takes a batch past the ramps and the watch, on its way to be served.

use futures::future::BoxFuture;

use super::queue::{BatchItem, RpcBatch};
use crate::traffic::{Operation, Traffic};

/// Serves a batch that has passed the ramps before `first_ramp`.
///
/// Items that must wait at a ramp do so in a task of their own, so that they hold up no other kind.
/// Later writes to their keys still wait for them.
pub(super) async fn admit_and_serve<I: BatchItem>(mut batch: RpcBatch<I>, first_ramp: usize) {
    let service = batch.service();
    for (position, ramp) in service.traffic.ramps.iter().enumerate().skip(first_ramp) {
        let count = ramp.count(operations(&batch.items));
        if count > 0 && !ramp.ramp.try_acquire(count) {
            let waiting = batch.extract(|item| ramp.count(item.operations()) > 0);
            service.tasks.spawn(wait_and_serve(waiting, position, count));
        }
    }
    if !batch.items.is_empty() {
        observe(&service.traffic, &batch.items);
        I::serve(batch).await;
    }
}

/// Waits for `count` operations at the ramp at `position`, and goes on from there.
fn wait_and_serve<I: BatchItem>(
    mut batch: RpcBatch<I>,
    position: usize,
    count: usize,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let service = batch.service();
        // The calls of one batch are alike in length and deadline, so one stands for all.
        let Some(call) = batch.items.first().map(|item| item.reply().call().clone()) else {
            return;
        };
        let ramp = &service.traffic.ramps[position];
        match service.wait_at_ramp(ramp, count, &call, I::RPC).await {
            Ok(()) => {
                batch.deadline = batch.deadline.max(service.renewed_deadline(&call, I::RPC));
                admit_and_serve(batch, position + 1).await;
            }
            Err(error) => batch.items.iter_mut().for_each(|item| item.fail_unsent(error.clone())),
        }
    })
}

fn operations<I: BatchItem>(items: &[I]) -> impl Iterator<Item = Operation<'_>> {
    items.iter().flat_map(I::operations)
}

/// The watch samples a few operations, by rising position.
fn observe<I: BatchItem>(traffic: &Traffic, items: &[I]) {
    let count = items.iter().map(|item| item.operations().len()).sum();
    if count == items.len() {
        return traffic.observe(count, |at| items.get(at)?.operations().next());
    }
    let mut rest = operations(items).enumerate();
    traffic.observe(count, |at| rest.find(|(position, _)| *position == at).map(|(_, it)| it));
}
