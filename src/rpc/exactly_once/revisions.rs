//! Recovers the versions that a commit left, when its reply was lost.

use bytes::Bytes;
use foldhash::HashMap;
use prost::Message;

use crate::error::Result;
use crate::model::stored::Revision;
use crate::pb;
use crate::pb::mutation::Operation;
use crate::query::KEY;
use crate::rpc::reply::{self, LookupReply};
use crate::rpc::service::{Errand, Service};
use crate::rpc::session::View;
use crate::traffic::Cost;
use crate::transport::Rpc;
use crate::wire::protobuf::{Malformed, Put};

const KEYS_PER_LOOKUP: usize = 500;
const PROPERTY_MASK: u32 = 5;

/// A key's namespace and path, which is all that the service is sure to send back as it was.
type Address = (String, Vec<pb::key::PathElement>);

fn address(key: pb::Key) -> Address {
    (key.partition_id.unwrap_or_default().namespace_id, key.path)
}

fn written_key(mutation: pb::Mutation) -> Option<pb::Key> {
    match mutation.operation? {
        Operation::Insert(it) | Operation::Update(it) | Operation::Upsert(it) => it.key,
        Operation::Delete(_) => None,
    }
}

impl Service {
    /// What the first `count` mutations of `request` left, given that it was committed at `landed`.
    ///
    /// That is the revision of all that it changed, but a write that changes nothing keeps the old
    /// version. If the lookup fails, such a version is too new, and a check on it a conflict.
    pub(super) async fn revisions_left(
        &self,
        request: Bytes,
        count: usize,
        landed: Revision,
        errand: &Errand,
    ) -> Vec<Revision> {
        let mutations = pb::CommitRequest::decode(request).unwrap_or_default().mutations;
        let keys: Vec<_> = mutations.into_iter().take(count).map(written_key).collect();
        let mut current = HashMap::default();
        for keys in keys.chunks(KEYS_PER_LOOKUP) {
            let _ = self.look_up_revisions(keys.iter().flatten(), &mut current, errand).await;
        }
        let left = |key: Option<pb::Key>| {
            current.get(&address(key?)).copied().filter(|it| it.version <= landed.version)
        };
        keys.into_iter().map(|key| left(key).unwrap_or(landed)).collect()
    }

    async fn look_up_revisions(
        &self,
        keys: impl Iterator<Item = &pb::Key>,
        revisions: &mut HashMap<Address, Revision>,
        errand: &Errand,
    ) -> Result<()> {
        let mut keys: Vec<_> = keys.map(Message::encode_to_vec).map(Bytes::from).collect();
        let mut stalls = self.retrier.start(errand.deadline);
        while !keys.is_empty() {
            let mut request = self.request(0);
            keys.iter().for_each(|key| request.put_bytes(3, key));
            let mask = pb::PropertyMask { paths: vec![KEY.into()] };
            request.put_bytes(PROPERTY_MASK, &mask.encode_to_vec());
            let reply = self.read(Rpc::Lookup, request, &View::Latest, errand).await?;
            let deferred = reply::decode::<Deferred>(reply.clone())?.keys;
            let reply: LookupReply = reply::decode(reply)?;
            errand.meters.charge(Cost::of_reads(reply.found.len() + reply.missing.len()));
            for found in reply.found {
                let entity: pb::Entity = reply::decode(found.entity.clone())?;
                revisions.insert(address(entity.key.ok_or(Malformed)?), found.revision());
            }
            if deferred.len() >= keys.len() && !stalls.pause().await {
                break;
            }
            keys = deferred;
        }
        Ok(())
    }
}

/// The part of a `LookupResponse` that the batched lookups have no need of.
#[derive(Clone, PartialEq, Message)]
struct Deferred {
    #[prost(bytes = "bytes", repeated, tag = "3")]
    keys: Vec<Bytes>,
}
