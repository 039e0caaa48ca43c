//! What a test can see of the engine's work.

use std::ops::{AddAssign, Sub};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::fault::Fault;
use super::status::Status;
use crate::transport::Rpc;

/// What the service would have billed, and the work behind it. Subtract two to get the use between them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Entity reads.
    pub reads: u64,
    /// Entity writes.
    pub writes: u64,
    /// Entity deletes.
    pub deletes: u64,
    /// Small operations: rows of keys-only queries and projections, and allocated IDs.
    pub small_operations: u64,
    /// Index entries that queries and aggregations passed over.
    pub index_entries_scanned: u64,
}

impl Usage {
    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            reads: with(self.reads, other.reads),
            writes: with(self.writes, other.writes),
            deletes: with(self.deletes, other.deletes),
            small_operations: with(self.small_operations, other.small_operations),
            index_entries_scanned: with(self.index_entries_scanned, other.index_entries_scanned),
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

/// One attempt at an RPC, as [`Engine::record_calls`](super::Engine::record_calls) logs it.
#[derive(Debug, Clone)]
pub struct Call {
    pub(super) rpc: Rpc,
    pub(super) request: Bytes,
    pub(super) fault: Option<Fault>,
    pub(super) outcome: Arc<OnceLock<Result<Bytes, Status>>>,
}

impl Call {
    /// The method called.
    pub fn rpc(&self) -> Rpc {
        self.rpc
    }

    /// The request, as a `google.datastore.v1` protobuf message.
    pub fn request(&self) -> &[u8] {
        &self.request
    }

    /// The reply, if one has reached the caller.
    pub fn reply(&self) -> Option<&[u8]> {
        self.outcome.get()?.as_deref().ok()
    }

    /// The failure, if one has reached the caller.
    pub fn failure(&self) -> Option<&Status> {
        self.outcome.get()?.as_ref().err()
    }

    /// The fault that was injected into it.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }
}
