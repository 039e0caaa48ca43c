//! How much the service can do in a second, and what becomes of the rest.

use std::time::Duration;

use prost::Message;
use tokio::time::Instant;

use super::status::{Code, Result, Status};
use crate::pb;
use crate::transport::Rpc;

/// A service that works through its requests one after another.
pub(super) struct Capacity {
    per_second: u32,
    longest_wait: Duration,
    /// When it will have done all that it has accepted.
    busy_until: Option<Instant>,
}

impl Capacity {
    pub fn new(per_second: u32, longest_wait: Duration) -> Self {
        Self { per_second: per_second.max(1), longest_wait, busy_until: None }
    }

    /// Queues a request, and returns when its work is done. That work is spent even if the caller
    /// gives up first.
    pub fn accept(&mut self, rpc: Rpc, request: &[u8]) -> Result<Instant> {
        let now = Instant::now();
        let start = self.busy_until.map_or(now, |busy| busy.max(now));
        if start - now > self.longest_wait {
            return Err(Status::new(Code::ResourceExhausted, "the service is over its capacity"));
        }
        let work = Duration::from_secs(operations(rpc, request) as u64) / self.per_second;
        Ok(*self.busy_until.insert(start + work))
    }
}

fn operations(rpc: Rpc, request: &[u8]) -> usize {
    let count = match rpc {
        Rpc::Lookup => pb::LookupRequest::decode(request).map(|it| it.keys.len()),
        Rpc::Commit => pb::CommitRequest::decode(request).map(|it| it.mutations.len()),
        _ => Ok(1),
    };
    count.unwrap_or(1).max(1)
}
