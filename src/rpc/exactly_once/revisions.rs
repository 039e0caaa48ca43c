//! Recovers the versions that a commit left, when its reply was lost.

use prost::Message;

use crate::model::stored::Revision;
use crate::pb;
use crate::pb::mutation::Operation;
use crate::rpc::call::RpcContext;
use crate::rpc::lookup::KEYS_PER_LOOKUP;
use crate::rpc::request::{Commit, LookupMask};
use crate::rpc::service::Service;
use crate::rpc::session::View;
use crate::wire::key::RawKey;

impl Service {
    /// What each mutation of `commit` left, but for the last, which is its receipt.
    ///
    /// `landed` is the revision of all that it changed, but a write that changes nothing keeps the
    /// old version. If the lookup fails, such a version is too new, and a check on it a conflict.
    pub(super) async fn revisions_left(
        &self,
        commit: &Commit,
        landed: Revision,
        context: &RpcContext,
    ) -> Vec<Revision> {
        let mut revisions = vec![landed; commit.count - 1];
        let request = pb::CommitRequest::decode(&*commit.request.bytes).unwrap_or_default();
        let mutations = request.mutations.into_iter().take(revisions.len()).enumerate();
        let written: Vec<_> =
            mutations.filter_map(|(at, it)| Some((at, self.written_key(it)?))).collect();
        for written in written.chunks(KEYS_PER_LOOKUP) {
            let keys = written.iter().map(|(_, key)| key);
            let keys = keys.map(|key| (key.absolute_home().unwrap_or(&self.root), key)).collect();
            let found =
                self.lookup_direct(keys, LookupMask::KeysOnly, &View::Latest, context).await;
            let entities = found.map(|found| found.entities).unwrap_or_default();
            for (&(at, _), entity) in written.iter().zip(entities) {
                let current = entity.map(|entity| entity.revision());
                revisions[at] = current.filter(|it| it.version <= landed.version).unwrap_or(landed);
            }
        }
        revisions
    }

    fn written_key(&self, mutation: pb::Mutation) -> Option<RawKey> {
        let key = match mutation.operation? {
            Operation::Insert(it) | Operation::Update(it) | Operation::Upsert(it) => it.key?,
            Operation::Delete(_) => return None,
        };
        RawKey::decode(&key.encode_to_vec(), &self.root, false).ok()
    }
}
