//! One version of one entity.

use prost::Message;

use crate::memory::wire::{self, Properties};
use crate::pb;

pub(in crate::memory) struct EntityRecord {
    /// The time of the commit that wrote it, in microseconds.
    pub version: i64,
    pub created: i64,
    /// The encoded entity, key first. Equal entities have equal bytes.
    pub bytes: Box<[u8]>,
    key_len: usize,
}

impl EntityRecord {
    pub fn new(key: &pb::Key, properties: &Properties, created: i64, version: i64) -> Self {
        let mut bytes = Vec::with_capacity(256);
        wire::put_key(key, &mut bytes);
        let key_len = bytes.len();
        wire::put_properties(properties, &mut bytes);
        Self { version, created, bytes: bytes.as_slice().into(), key_len }
    }

    /// The encoded entity without its properties.
    pub fn key_only(&self) -> &[u8] {
        self.bytes.get(..self.key_len).unwrap_or_default()
    }

    /// The encoded entity with these properties in place of its own.
    pub fn with_properties(&self, properties: &Properties) -> Vec<u8> {
        let mut bytes = self.key_only().to_vec();
        wire::put_properties(properties, &mut bytes);
        bytes
    }

    pub fn decode(&self) -> pb::Entity {
        // These bytes were decoded once before, deeper inside a request, so this cannot fail.
        pb::Entity::decode(&*self.bytes).unwrap_or_default()
    }

    /// What a full result says besides the entity.
    pub fn metadata(&self) -> pb::EntityResult {
        pb::EntityResult {
            version: self.version,
            create_time: Some(wire::timestamp(self.created)),
            update_time: Some(wire::timestamp(self.version)),
            ..pb::EntityResult::default()
        }
    }
}
