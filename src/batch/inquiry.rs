//! Looks up the entities of a failed commit, to learn what its reply did not say.

use futures::future::join_all;
use prost::Message;

use super::queue::BatchItem;
use super::replies::ReplySender;
use super::rpc_batch::RpcBatch;
use super::waiting::timed_out;
use super::writes::{PendingWrite, Returning};
use crate::pb;
use crate::rpc::commit::unmet_error;
use crate::rpc::failure::FailedRequest;
use crate::rpc::lookup::{KEYS_PER_LOOKUP, WantedKey};
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::rpc::request::LookupMask;
use crate::rpc::session::View;
use crate::traffic::cost::Meters;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// Fails the writes whose conditions do not hold, and says whether there were any.
///
/// The service names no culprit, and splitting would take an RPC or more for each.
pub(super) async fn fail_unmet(batch: &RpcBatch<PendingWrite>, failure: &FailedRequest) -> bool {
    let is_checked = |_: &PendingWrite, it: &Mutation| it.condition != Condition::None;
    let mut mutations = batch.items.iter().flat_map(|write| &write.mutations);
    if !mutations.any(|mutation| failure.may_be_unmet(mutation.condition)) {
        return false;
    }
    let mut any_failed = false;
    for (at, mutation, found) in look_up(batch, LookupMask::KeysOnly, is_checked).await {
        let write = &batch.items[at];
        if let Some(error) = unmet_error(&write.mutations[mutation], found.as_ref(), failure)
            && !write.reply.is_sent()
        {
            write.fail(error);
            any_failed = true;
        }
    }
    any_failed
}

/// Answers the `create`s that are found under their IDs. Each was sent once, so that attempt has
/// landed and no other is on its way.
///
/// One that is not found is not sent again: its first attempt could still land after a delete.
pub(super) async fn confirm_created(batch: &mut RpcBatch<PendingWrite>) {
    let is_created = |write: &PendingWrite, _: &Mutation| write.returning == Returning::Created;
    for (at, _, found) in look_up(batch, LookupMask::Whole, is_created).await {
        let write = &mut batch.items[at];
        // Someone may have chosen the same ID by hand.
        let sent = write.mutations[0].properties.as_deref().and_then(properties_of);
        if let Some(found) = found
            && sent.is_some()
            && sent == properties_of(&found.entity)
        {
            write.succeed(std::iter::once(found.revision()), &mut ReplySender::default());
        }
    }
}

fn properties_of(entity: &[u8]) -> Option<pb::Entity> {
    Some(pb::Entity { key: None, ..pb::Entity::decode(entity).ok()? })
}

/// What is stored for some of the mutations, by the position of their write and then their own. Those
/// that could not be read are left out.
async fn look_up(
    batch: &RpcBatch<PendingWrite>,
    mask: LookupMask,
    is_wanted: impl Fn(&PendingWrite, &Mutation) -> bool,
) -> Vec<(usize, usize, Option<EntityResult>)> {
    let mut questions = Vec::new();
    for (position, write) in batch.items.iter().enumerate().filter(|(_, it)| !it.reply.is_sent()) {
        let wanted =
            (0..write.mutations.len()).filter(|&at| is_wanted(write, &write.mutations[at]));
        questions.extend(wanted.map(|mutation| Question {
            position,
            write,
            mutation,
            answer: None,
        }));
    }
    let service = &batch.queue.service;
    let mut lookups = Vec::new();
    for questions in questions.chunks_mut(KEYS_PER_LOOKUP) {
        lookups.push(service.lookup(questions, mask, &View::Latest, |_| batch.context()));
    }
    let lookup = join_all(lookups);
    let _ = batch.waiting_for(lookup, |write| write.fail(timed_out())).await;
    questions.into_iter().filter_map(|it| Some((it.position, it.mutation, it.answer?))).collect()
}

struct Question<'a> {
    position: usize,
    write: &'a PendingWrite,
    mutation: usize,
    answer: Option<Option<EntityResult>>,
}

impl WantedKey for Question<'_> {
    fn partition(&self) -> &Partition {
        self.key().partition_for(self.write.partition())
    }

    fn key(&self) -> &RawKey {
        &self.write.mutations[self.mutation].key
    }

    fn meters(&self) -> &Meters {
        &self.write.reply.call().options.meters
    }

    fn is_answered(&self) -> bool {
        self.answer.is_some()
    }

    fn answer(keys: &mut [Self], found: impl Iterator<Item = (usize, Option<EntityResult>)>) {
        found.for_each(|(at, found)| keys[at].answer = Some(found));
    }
}
