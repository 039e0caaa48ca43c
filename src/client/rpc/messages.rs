//! The service's replies, with entities left as bytes for the codec.

use bytes::Bytes;
use prost::Message;
use prost_types::Timestamp;

use crate::error::Result;
use crate::model::Version;
use crate::model::stored::Revision;
use crate::model::time::Micros;
use crate::model::wire::Damaged;
use crate::pb;

pub(crate) fn decode<M: Message + Default>(reply: Bytes) -> Result<M> {
    Ok(M::decode(reply).map_err(|_| Damaged)?)
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct EntityResult {
    #[prost(bytes = "bytes", tag = "1")]
    pub entity: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub cursor: Bytes,
    #[prost(int64, tag = "4")]
    version: i64,
    #[prost(message, optional, tag = "5")]
    update_time: Option<Timestamp>,
    #[prost(message, optional, tag = "6")]
    create_time: Option<Timestamp>,
}

impl EntityResult {
    #[inline]
    pub fn revision(&self) -> Revision {
        revision(self.version, self.create_time, self.update_time)
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct LookupReply {
    #[prost(message, repeated, tag = "1")]
    pub found: Vec<EntityResult>,
    #[prost(message, repeated, tag = "2")]
    pub missing: Vec<EntityResult>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct QueryReply {
    #[prost(message, optional, tag = "1")]
    pub batch: Option<QueryBatch>,
    #[prost(message, optional, tag = "9")]
    pub metrics: Option<pb::ExplainMetrics>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct QueryBatch {
    #[prost(message, repeated, tag = "2")]
    pub rows: Vec<EntityResult>,
    #[prost(bytes = "bytes", tag = "4")]
    pub end_cursor: Bytes,
    #[prost(enumeration = "pb::query_result_batch::MoreResultsType", tag = "5")]
    pub more: i32,
    #[prost(message, optional, tag = "8")]
    pub read_time: Option<Timestamp>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct CommitReply {
    #[prost(message, repeated, tag = "3")]
    pub results: Vec<MutationResult>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct MutationResult {
    #[prost(int64, tag = "4")]
    version: i64,
    #[prost(bool, tag = "5")]
    pub conflict_detected: bool,
    #[prost(message, optional, tag = "6")]
    update_time: Option<Timestamp>,
    #[prost(message, optional, tag = "7")]
    create_time: Option<Timestamp>,
}

impl MutationResult {
    #[inline]
    pub fn revision(&self) -> Revision {
        revision(self.version, self.create_time, self.update_time)
    }
}

#[inline]
fn revision(version: i64, created: Option<Timestamp>, updated: Option<Timestamp>) -> Revision {
    Revision {
        version: Version(version),
        created: created.map(Micros::from_pb),
        updated: updated.map(Micros::from_pb),
    }
}
