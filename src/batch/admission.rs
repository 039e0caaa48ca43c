//! Takes a batch past the ramps and the watch, on its way to be served.

use futures::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::queue::{Batch, Work, is_bulk};
use crate::traffic::{Limit, Operation};

/// Serves a batch that has `passed` so many of the ramps. Items that must wait at another do so in
/// a task of their own: they keep their place in their keys' lanes, and hold up no other kind.
pub(super) async fn serve_after<W: Work>(passed: usize, mut batch: Batch<W>) {
    let service = batch.service();
    for (position, limit) in service.traffic.limits.iter().enumerate().skip(passed) {
        let count = limit.count(operations(&batch.items));
        if count > 0 && !limit.ramp.try_acquire(count) {
            let held = batch.extract(|item| limit.count(item.operations()) > 0);
            service.tasks.spawn(hold(position, count, held));
        }
    }
    let count = batch.items.iter().map(|item| item.operations().len()).sum();
    if count == batch.items.len() {
        service.traffic.observe(count, |at| batch.items.get(at)?.operations().next());
    } else {
        let (mut rest, mut next) = (operations(&batch.items), 0);
        service.traffic.observe(count, |at| rest.nth(at - std::mem::replace(&mut next, at + 1)));
    }
    if count > 0 {
        W::serve(batch).await;
    }
}

fn operations<W: Work>(items: &[W]) -> impl Iterator<Item = Operation<'_>> {
    items.iter().flat_map(W::operations)
}

fn hold<W: Work>(position: usize, count: usize, mut batch: Batch<W>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let is_bulk = batch.items.iter().any(is_bulk);
        if let Some(limit) = batch.service().traffic.limits.get(position) {
            batch.deadline = wait(limit, count, is_bulk, batch.deadline).await;
        }
        serve_after(position + 1, batch).await;
    })
}

/// Waits for the ramp, and returns the deadline that holds after that.
async fn wait(limit: &Limit, count: usize, is_bulk: bool, deadline: Instant) -> Instant {
    let left = deadline - Instant::now();
    if is_bulk {
        // A call of any length has its time anew as long as it makes progress.
        let _turn = limit.bulk_turn.lock().await;
        limit.ramp.acquire(count).await;
        return Instant::now() + left;
    }
    // A write sent at the last moment would end in doubt, so it fails unsent well before.
    match timeout_at(deadline - left / 2, limit.ramp.acquire(count)).await {
        Ok(()) => deadline,
        Err(_) => Instant::now(),
    }
}
