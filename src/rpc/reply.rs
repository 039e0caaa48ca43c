//! The service's replies. Those with a row for each entity are read in place, as that is where
//! the time goes, and leave the entities as bytes for the codec.

use bytes::Bytes;
use prost::Message;

use crate::error::Result;
use crate::model::Version;
use crate::model::stored::Revision;
use crate::pb;
use crate::transport::Rpc;
use crate::wire::protobuf::{Fields, Malformed, Payload};
use crate::wire::time::Micros;

/// From this size on, copying an entity costs more than sharing the reply that it fills.
const LARGE: usize = 128 << 10;

/// The numbers of the fields that are read in place, by message.
mod field {
    pub mod entity_result {
        pub const ENTITY: u32 = 1;
        pub const CURSOR: u32 = 3;
        pub const VERSION: u32 = 4;
        pub const UPDATE_TIME: u32 = 5;
        pub const CREATE_TIME: u32 = 6;
    }

    pub mod lookup {
        pub const FOUND: u32 = 1;
        pub const MISSING: u32 = 2;
        pub const READ_TIME: u32 = 7;
    }

    pub mod query {
        pub const BATCH: u32 = 1;
        pub const METRICS: u32 = 9;
    }

    pub mod batch {
        pub const ROW: u32 = 2;
        pub const END_CURSOR: u32 = 4;
        pub const MORE: u32 = 5;
        pub const READ_TIME: u32 = 8;
    }

    pub mod commit {
        pub const RESULT: u32 = 3;
        pub const VERSION: u32 = 4;
        pub const CONFLICT: u32 = 5;
        pub const UPDATE_TIME: u32 = 6;
        pub const CREATE_TIME: u32 = 7;
    }

    /// Where a reply has the ID of the transaction that its request began.
    pub mod transaction {
        pub const OF_BEGIN: u32 = 1;
        pub const OF_READ: u32 = 5;
    }
}

pub(crate) trait ParseReply: Sized {
    fn parse(reply: &Bytes) -> Result<Self, Malformed>;
}

impl<M: Message + Default> ParseReply for M {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        M::decode(&**reply).map_err(|_| Malformed)
    }
}

pub(crate) fn decode<R: ParseReply>(reply: Bytes) -> Result<R> {
    Ok(R::parse(&reply)?)
}

/// At the first `row` of a reply, makes room for as many as it would hold if all were alike.
#[inline]
fn reserve_for<T>(rows: &mut Vec<T>, row: &[u8], reply: &[u8]) {
    if rows.is_empty() {
        rows.reserve_exact((reply.len() / (row.len() + 2)).min(1000));
    }
}

/// Decodes a time only if it is not the last one again. Those of one commit are mostly the same, and
/// so are the two of an entity that was never changed.
#[derive(Default)]
struct Times<'a>(Option<(&'a [u8], Micros)>);

impl<'a> Times<'a> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn decode(&mut self, message: &'a [u8]) -> Result<Micros, Malformed> {
        match self.0 {
            Some((last, time)) if last == message => Ok(time),
            _ => Micros::decode(message).inspect(|time| self.0 = Some((message, *time))),
        }
    }
}

/// The ID of the transaction that an `rpc` began.
pub(super) fn transaction_id(rpc: Rpc, reply: &[u8]) -> Result<&[u8], Malformed> {
    use field::transaction::{OF_BEGIN, OF_READ};
    let number = if rpc == Rpc::BeginTransaction { OF_BEGIN } else { OF_READ };
    Fields(reply).repeated(number).last().ok_or(Malformed)?
}

#[derive(Clone, Default)]
pub(crate) struct EntityResult {
    pub entity: Bytes,
    pub cursor: Bytes,
    /// The service's time at a lookup, if it said.
    pub read_time: Option<Micros>,
    revision: Revision,
    fills_reply: bool,
}

impl EntityResult {
    #[inline]
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// An entity with these properties that is not stored yet, and so has no version.
    pub fn unsaved(properties: Bytes) -> Self {
        Self { entity: properties, fills_reply: true, ..Self::default() }
    }

    /// The entity, in bytes that keep little else alive.
    #[inline]
    pub fn entity_to_keep(&self) -> Bytes {
        if self.fills_reply { self.entity.clone() } else { Bytes::copy_from_slice(&self.entity) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn parse_in(reply: &Bytes, message: &[u8]) -> Result<Self, Malformed> {
        use field::entity_result::*;
        let mut entity = &[][..];
        let mut cursor = &[][..];
        let mut revision = Revision::default();
        let mut times = Times::default();
        for field in Fields(message) {
            match field? {
                (ENTITY, Payload::Bytes(bytes)) => entity = bytes,
                (CURSOR, Payload::Bytes(bytes)) => cursor = bytes,
                (VERSION, Payload::Varint(version)) => revision.version = Version(version as i64),
                (UPDATE_TIME, Payload::Bytes(time)) => {
                    revision.updated = times.decode(time)?.into()
                }
                (CREATE_TIME, Payload::Bytes(time)) => {
                    revision.created = times.decode(time)?.into()
                }
                _ => {}
            }
        }
        let fills_reply = entity.len() >= LARGE.max(reply.len() / 2);
        Ok(Self {
            entity: reply.slice_ref(entity),
            cursor: reply.slice_ref(cursor),
            read_time: None,
            revision,
            fills_reply,
        })
    }
}

#[derive(Default)]
pub(crate) struct LookupReply {
    pub found: Vec<EntityResult>,
    pub missing: Vec<EntityResult>,
    pub read_time: Option<Micros>,
}

impl ParseReply for LookupReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        use field::lookup::*;
        let mut parsed = Self::default();
        for field in Fields(reply) {
            match field? {
                (FOUND, Payload::Bytes(row)) => {
                    reserve_for(&mut parsed.found, row, reply);
                    parsed.found.push(EntityResult::parse_in(reply, row)?)
                }
                (MISSING, Payload::Bytes(row)) => {
                    parsed.missing.push(EntityResult::parse_in(reply, row)?)
                }
                (READ_TIME, Payload::Bytes(time)) => parsed.read_time = Some(Micros::decode(time)?),
                _ => {}
            }
        }
        parsed.found.iter_mut().for_each(|found| found.read_time = parsed.read_time);
        Ok(parsed)
    }
}

#[derive(Default)]
pub(crate) struct QueryReply {
    pub batch: Option<QueryBatch>,
    pub metrics: Option<pb::ExplainMetrics>,
}

impl ParseReply for QueryReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        use field::query::*;
        let mut parsed = Self::default();
        for field in Fields(reply) {
            match field? {
                (BATCH, Payload::Bytes(it)) => {
                    parsed.batch = Some(ParseReply::parse(&reply.slice_ref(it))?)
                }
                (METRICS, Payload::Bytes(it)) => {
                    parsed.metrics = Some(ParseReply::parse(&reply.slice_ref(it))?)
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
    pub read_time: Option<Micros>,
}

impl ParseReply for QueryBatch {
    fn parse(batch: &Bytes) -> Result<Self, Malformed> {
        use field::batch::*;
        let mut parsed = Self::default();
        for field in Fields(batch) {
            match field? {
                (ROW, Payload::Bytes(row)) => {
                    reserve_for(&mut parsed.rows, row, batch);
                    parsed.rows.push(EntityResult::parse_in(batch, row)?)
                }
                (END_CURSOR, Payload::Bytes(cursor)) => parsed.end_cursor = batch.slice_ref(cursor),
                (MORE, Payload::Varint(more)) => parsed.more = more as i32,
                (READ_TIME, Payload::Bytes(time)) => parsed.read_time = Some(Micros::decode(time)?),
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

impl ParseReply for CommitReply {
    fn parse(reply: &Bytes) -> Result<Self, Malformed> {
        use field::commit::*;
        let mut parsed = Self::default();
        let mut times = Times::default();
        for result in Fields(reply).repeated(RESULT) {
            let result = result?;
            reserve_for(&mut parsed.revisions, result, reply);
            let mut revision = Revision::default();
            for field in Fields(result) {
                match field? {
                    (VERSION, Payload::Varint(version)) => {
                        revision.version = Version(version as i64)
                    }
                    (CONFLICT, Payload::Varint(conflict)) => parsed.any_conflict |= conflict != 0,
                    (UPDATE_TIME, Payload::Bytes(time)) => {
                        revision.updated = times.decode(time)?.into()
                    }
                    (CREATE_TIME, Payload::Bytes(time)) => {
                        revision.created = times.decode(time)?.into()
                    }
                    _ => {}
                }
            }
            parsed.revisions.push(revision);
        }
        Ok(parsed)
    }
}
