//! Work of several reads and writes that takes one place in the write queue.
//!
//! So it keeps its place on its keys from its first read to its last write, and under overload it
//! is refused before it has begun, and not after most of it was paid for.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::in_flight::Served;
use super::rpc_batch::RpcBatch;
use super::writes::PendingWrite;
use crate::error::{Error, Result};
use crate::wire::key::RawKey;

pub(crate) struct Procedure {
    pub(super) keys: Vec<RawKey>,
    /// The bytes that it holds.
    pub(super) size: usize,
    work: Mutex<Option<BoxFuture<'static, Result<()>>>>,
}

impl Procedure {
    /// `work` must queue its reads and writes as steps, and end by its call's deadline.
    pub fn new(keys: Vec<RawKey>, size: usize, work: BoxFuture<'static, Result<()>>) -> Box<Self> {
        Box::new(Self { keys, size, work: Mutex::new(Some(work)) })
    }
}

/// Runs the one procedure that `batch` holds.
pub(super) async fn serve_procedure(batch: RpcBatch<PendingWrite>) -> Served {
    let Some(write) = batch.items.first() else { return Served::Unanswered };
    let Some(work) = write.procedure.as_ref().and_then(|it| it.work.lock().take()) else {
        return Served::Unanswered;
    };
    // A user's hook runs before the write that it is for, and this task serves other calls too.
    let result = AssertUnwindSafe(work).catch_unwind().await;
    let result =
        result.unwrap_or_else(|_| Err(Error::invalid_value("a hook of the model panicked")));
    let served = if result.is_ok() { Served::Answered } else { Served::Unanswered };
    write.reply.send(result.map(|()| Default::default()));
    served
}
