//! The service's replies. Those with a row for each entity are read in place, as that is where
//! the time goes, and leave the entities as bytes for the codec.

use bytes::Bytes;
use prost::Message;
use prost_types::Timestamp;

use crate::error::Result;
use crate::model::Version;
use crate::model::stored::Revision;
use crate::pb;
use crate::wire::protobuf::{Fields, Malformed, Payload};
use crate::wire::time::Micros;

/// From this size on, copying an entity costs more than sharing the reply that it fills.
const LARGE: usize = 128 << 10;

pub(crate) trait Reply: Sized {
    fn parse(reply: &Bytes) -> Result<Self, Malformed>;
}

impl<M: Message + Default> Reply for M {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        M::decode(&**reply).map_err(|_| Malformed)
    }
}

pub(crate) fn decode<R: Reply>(reply: Bytes) -> Result<R> {
    Ok(R::parse(&reply)?)
}

#[derive(Clone, Default)]
pub(crate) struct EntityResult {
    pub entity: Bytes,
    pub cursor: Bytes,
    revision: Revision,
    fills_reply: bool,
}

impl EntityResult {
    #[inline]
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// The same result for a second reader, whose copy must be one of its own.
    pub fn twin(&self) -> Self {
        Self { fills_reply: false, ..self.clone() }
    }

    /// The entity, in bytes that keep little else alive.
    #[inline]
    pub fn entity_to_keep(&self) -> Bytes {
        if self.fills_reply { self.entity.clone() } else { Bytes::copy_from_slice(&self.entity) }
    }

    #[inline]
    fn within(reply: &Bytes, message: &[u8]) -> Result<Self, Malformed> {
        let (mut entity, mut cursor, mut revision) = (&[][..], &[][..], Revision::default());
        for field in Fields(message) {
            match field? {
                (1, Payload::Bytes(bytes)) => entity = bytes,
                (3, Payload::Bytes(bytes)) => cursor = bytes,
                (4, Payload::Varint(version)) => revision.version = Version(version as i64),
                (5, Payload::Bytes(time)) => revision.updated = Some(Micros::decode(time)?),
                (6, Payload::Bytes(time)) => revision.created = Some(Micros::decode(time)?),
                _ => {}
            }
        }
        let fills_reply = entity.len() >= LARGE.max(reply.len() / 2);
        Ok(Self {
            entity: reply.slice_ref(entity),
            cursor: reply.slice_ref(cursor),
            revision,
            fills_reply,
        })
    }
}

#[derive(Default)]
pub(crate) struct LookupReply {
    pub found: Vec<EntityResult>,
    pub missing: Vec<EntityResult>,
}

impl Reply for LookupReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        let mut parsed = Self::default();
        for field in Fields(reply) {
            match field? {
                (1, Payload::Bytes(row)) => parsed.found.push(EntityResult::within(reply, row)?),
                (2, Payload::Bytes(row)) => parsed.missing.push(EntityResult::within(reply, row)?),
                _ => {}
            }
        }
        Ok(parsed)
    }
}

#[derive(Default)]
pub(crate) struct QueryReply {
    pub batch: Option<QueryBatch>,
    pub metrics: Option<pb::ExplainMetrics>,
}

impl Reply for QueryReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        let mut parsed = Self::default();
        for field in Fields(reply) {
            match field? {
                (1, Payload::Bytes(it)) => parsed.batch = Some(Reply::parse(&reply.slice_ref(it))?),
                (9, Payload::Bytes(it)) => {
                    parsed.metrics = Some(Reply::parse(&reply.slice_ref(it))?)
                }
                _ => {}
            }
        }
        Ok(parsed)
    }
}

#[derive(Default)]
pub(crate) struct QueryBatch {
    pub rows: Vec<EntityResult>,
    pub end_cursor: Bytes,
    /// A `MoreResultsType`.
    pub more: i32,
    pub read_time: Option<Timestamp>,
}

impl Reply for QueryBatch {
    fn parse(batch: &Bytes) -> Result<Self, Malformed> {
        let mut parsed = Self::default();
        for field in Fields(batch) {
            match field? {
                (2, Payload::Bytes(row)) => parsed.rows.push(EntityResult::within(batch, row)?),
                (4, Payload::Bytes(cursor)) => parsed.end_cursor = batch.slice_ref(cursor),
                (5, Payload::Varint(more)) => parsed.more = more as i32,
                (8, Payload::Bytes(time)) => parsed.read_time = Some(Micros::decode(time)?.to_pb()),
                _ => {}
            }
        }
        Ok(parsed)
    }
}

#[derive(Default)]
pub(crate) struct CommitReply {
    /// What each mutation left.
    pub revisions: Vec<Revision>,
    pub any_conflict: bool,
}

impl Reply for CommitReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        let mut parsed = Self::default();
        for result in Fields(reply).repeated(3) {
            let mut revision = Revision::default();
            for field in Fields(result?) {
                match field? {
                    (4, Payload::Varint(version)) => revision.version = Version(version as i64),
                    (5, Payload::Varint(conflict)) => parsed.any_conflict |= conflict != 0,
                    (6, Payload::Bytes(time)) => revision.updated = Some(Micros::decode(time)?),
                    (7, Payload::Bytes(time)) => revision.created = Some(Micros::decode(time)?),
                    _ => {}
                }
            }
            parsed.revisions.push(revision);
        }
        Ok(parsed)
    }
}
