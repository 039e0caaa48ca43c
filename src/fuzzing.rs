//! What the targets in `fuzz/` cannot reach through the public API: bytes that no server would send.

use std::sync::Arc;

use crate::model::stored::Revision;
use crate::wire::partition::Partition;
use crate::{Clock, Entity, Key, Result, Stored, Writable};

/// Reads an `Entity` message.
pub fn read<T: Entity>(key: Key<T>, entity: &[u8]) -> Result<Stored<T>> {
    Stored::decode(key, entity, Revision::default(), &Arc::new(Partition::new("fuzz", "", "")))
}

/// The properties that a save would send, as an `Entity` message.
pub fn write<T: Entity>(stored: &Stored<T>) -> Result<Vec<u8>> {
    let clock = Clock::stopped_at(std::time::UNIX_EPOCH);
    Ok(stored.draft().encode(&stored.key.raw, &stored.origin.partition, &clock)?.properties)
}
