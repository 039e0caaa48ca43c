//! Takes a batch past the ramps and the watch, on its way to be served.

use std::pin::pin;

use futures::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::in_flight::Served;
use super::queue::BatchItem;
use super::rpc_batch::RpcBatch;
use crate::rpc::call::Length;
use crate::rpc::deadline::{halfway, ramp_timeout};
use crate::traffic::{Operation, Traffic};
use crate::transport::Rpc;

/// Serves a batch that has passed the ramps before `first_ramp`.
///
/// Items that must wait at a ramp do so in a task of their own, so that they hold up no other kind.
/// Later writes to their keys still wait for them.
pub(super) async fn admit_and_serve<I: BatchItem>(
    mut batch: RpcBatch<I>,
    first_ramp: usize,
) -> Served {
    let service = batch.service();
    if length_of(&batch) == Length::Step {
        // Its edits have waited for their read, and later operations wait for their write.
        if I::RPC == Rpc::Commit {
            service.traffic.admit_at_once(operations(&batch));
        }
        return I::serve(batch).await;
    }
    for (position, ramp) in service.traffic.ramps.iter().enumerate().skip(first_ramp) {
        let count = ramp.count(operations(&batch));
        if count > 0 && !ramp.ramp.try_acquire(count) {
            let waiting = batch.extract(|item| ramp.count(item.operations()) > 0);
            service.tasks.spawn(wait_and_serve(waiting, position, count));
        }
    }
    if batch.items.is_empty() {
        return Served::Unanswered;
    }
    observe(&service.traffic, &batch);
    I::serve(batch).await
}

/// Waits for `count` operations at the ramp at `position`, and goes on from there.
fn wait_and_serve<I: BatchItem>(
    mut batch: RpcBatch<I>,
    position: usize,
    count: usize,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let service = batch.service();
        let ramp = &service.traffic.ramps[position];
        let came = Instant::now();
        let mut admitted = pin!(ramp.acquire(count, length_of(&batch) == Length::Long));
        loop {
            let now = Instant::now();
            let mut next = None;
            for item in &batch.items {
                let call = item.reply().call();
                let gives_up = match call.length {
                    Length::Long => batch.deadline_of(item),
                    _ => halfway(came, call.deadline),
                };
                if gives_up <= now + call.slack() {
                    item.fail(ramp_timeout());
                } else {
                    next = Some(next.map_or(gives_up, |next: Instant| next.min(gives_up)));
                }
            }
            batch.drop_answered();
            let Some(next) = next else { return };
            if timeout_at(next, &mut admitted).await.is_ok() {
                break;
            }
        }
        ramp.ramp.refund(count - ramp.count(operations(&batch)));
        batch.renew_deadlines(None);
        admit_and_serve(batch, position + 1).await;
    })
}

fn length_of<I: BatchItem>(batch: &RpcBatch<I>) -> Length {
    batch.items.first().map_or(Length::Short, |item| item.reply().call().length)
}

/// A run counts once.
fn operations<I: BatchItem>(batch: &RpcBatch<I>) -> impl Iterator<Item = Operation<'_>> + Clone {
    batch.runs().filter_map(<[I]>::last).flat_map(I::operations)
}

/// The watch samples a few operations, by rising position.
fn observe<I: BatchItem>(traffic: &Traffic, batch: &RpcBatch<I>) {
    let count = batch.runs().filter_map(<[I]>::last).map(|item| item.operations().len()).sum();
    if count == batch.items.len() {
        return traffic.observe(count, |at| batch.items.get(at)?.operations().next());
    }
    let mut rest = operations(batch).enumerate();
    traffic.observe(count, |at| rest.find(|(position, _)| *position == at).map(|(_, it)| it));
}
