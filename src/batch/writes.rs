//! A queued write, and which writes share a commit.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use smallvec::SmallVec;

use super::backpressure::Charge;
use super::commit::commit;
use super::editor::Editor;
use super::edits::serve_edits;
use super::in_flight::Served;
use super::key_order::KeyHashes;
use super::procedure::{Procedure, serve_procedure};
use super::queue::BatchItem;
use super::replies::{Reply, ReplySender, collect_small};
use super::rpc_batch::RpcBatch;
use super::runs::RunSizer;
use super::upkeep::ReadsFirst;
use crate::error::{Error, Result};
use crate::model::description::Model;
use crate::model::stored::Revision;
use crate::rpc::call::Length;
use crate::rpc::commit::{WRITES_PER_COMMIT, unknown_outcome};
use crate::rpc::locks::{LockRisk, key_hash};
use crate::rpc::mutation::Mutation;
use crate::traffic::{Action, Operation};
use crate::transport::Rpc;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// Writes that may meet a lock each get a commit of their own, up to this many for one batch.
const MAX_SEPARATE_COMMITS: usize = 64;

pub(crate) type Mutations = SmallVec<[Mutation; 1]>;
/// What each mutation of a write left.
pub(crate) type WriteResult = Result<SmallVec<[Written; 1]>>;

/// What a mutation left.
#[derive(Default)]
pub(crate) struct Written {
    /// It has no version if a later write in its run replaced the value.
    pub revision: Revision,
    /// The properties that were sent, if the caller asked to have them back.
    pub properties: Vec<u8>,
}

/// What a caller needs back from a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Returning {
    Revision,
    /// The properties too, for a `Stored` to merge later edits into.
    Entity,
    /// The same, from an insert under a fresh ID. If its reply is lost, it can be looked for.
    Created,
}

/// Mutations that are applied together or not at all, or else an edit or a procedure.
pub(crate) struct PendingWrite {
    /// Those two have none.
    pub(super) mutations: Mutations,
    pub(super) editor: Option<Arc<Editor>>,
    pub(super) procedure: Option<Box<Procedure>>,
    pub(super) reply: Reply<WriteResult>,
    pub(super) returning: Returning,
    pub(super) class: WriteClass,
    pub(super) earlier: EarlierAttempt,
    key_hashes: KeyHashes,
    /// Of its mutations, as they were queued.
    size: usize,
    charge: Charge,
}

/// What earlier attempts at a write may have done.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EarlierAttempt {
    NotApplied,
    /// It was in a non-transactional commit that was refused, and such a one can apply in part.
    MaybeApplied,
    /// It got no clear answer, so it may have been applied, or may yet be.
    MaybeStillApplies,
}

/// Writes share a commit only with others of their class. A run has the greatest of its writes'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WriteClass {
    /// A `put` or a `delete`, which nothing stored can refuse.
    Unconditional,
    Conditional,
    ExactlyOnce,
    Edit,
    Procedure,
}

impl PendingWrite {
    #[inline]
    pub fn new(mutations: Mutations, returning: Returning, reply: Reply<WriteResult>) -> Self {
        let call = reply.call();
        let key_hashes = match call.length {
            // Its edits have the key already.
            Length::Step => KeyHashes::new(),
            _ => Self::hashes_of(&call.options.partition, mutations.iter().map(|it| &it.key)),
        };
        let class = match &mutations[..] {
            _ if call.options.exactly_once => WriteClass::ExactlyOnce,
            [only] if only.is_unconditional() => WriteClass::Unconditional,
            _ => WriteClass::Conditional,
        };
        Self {
            size: mutations.iter().map(Mutation::size).sum(),
            mutations,
            editor: None,
            procedure: None,
            reply,
            returning,
            class,
            earlier: EarlierAttempt::NotApplied,
            key_hashes,
            charge: Charge::default(),
        }
    }

    pub fn edit(editor: Arc<Editor>, reply: Reply<WriteResult>) -> Self {
        Self {
            key_hashes: Self::hashes_of(&reply.call().options.partition, [&editor.key]),
            editor: Some(editor),
            class: WriteClass::Edit,
            ..Self::new(Mutations::new(), Returning::Revision, reply)
        }
    }

    pub fn procedure(procedure: Box<Procedure>, reply: Reply<WriteResult>) -> Self {
        Self {
            key_hashes: Self::hashes_of(&reply.call().options.partition, &procedure.keys),
            size: procedure.size,
            procedure: Some(procedure),
            class: WriteClass::Procedure,
            ..Self::new(Mutations::new(), Returning::Revision, reply)
        }
    }

    /// The lines that a write to `keys` must join.
    #[inline]
    pub fn hashes_of<'k>(
        partition: &Partition,
        keys: impl IntoIterator<Item = &'k RawKey>,
    ) -> KeyHashes {
        let mut hashes = collect_small(keys.into_iter().map(|key| key_hash(partition, key)));
        if hashes.len() > 1 {
            hashes.sort_unstable();
            hashes.dedup();
        }
        hashes
    }

    #[inline]
    pub(super) fn partition(&self) -> &Partition {
        &self.reply.call().options.partition
    }

    pub(super) fn model(&self) -> Option<&'static Model> {
        self.editor
            .as_ref()
            .map(|editor| editor.model)
            .or(self.mutations.first().and_then(|it| it.model))
    }

    /// Its key, if it has just one.
    pub(super) fn only_key(&self) -> Option<&RawKey> {
        match (&self.mutations[..], &self.editor) {
            ([only], _) => Some(&only.key),
            (_, editor) => editor.as_ref().map(|editor| &editor.key),
        }
    }

    #[inline]
    pub(super) fn succeed<'a>(
        &'a mut self,
        revisions: impl Iterator<Item = Revision>,
        sender: &mut ReplySender<'a, WriteResult>,
    ) {
        let returning = self.returning;
        let written = self.mutations.iter_mut().zip(revisions).map(|(mutation, revision)| {
            let properties = match returning {
                Returning::Revision => Vec::new(),
                _ => mutation.properties.take().unwrap_or_default(),
            };
            Written { revision, properties }
        });
        sender.send(&self.reply, Ok(collect_small(written)));
    }

    pub(super) fn fail_in_doubt(&self, cause: Error) {
        self.reply.send(Err(unknown_outcome(&self.mutations, cause)));
    }
}

impl BatchItem for PendingWrite {
    type Output = WriteResult;

    const RPC: Rpc = Rpc::Commit;
    const MAX_COUNT: usize = WRITES_PER_COMMIT;

    #[inline]
    fn reply(&self) -> &Reply<WriteResult> {
        &self.reply
    }

    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> + Clone {
        let read = match (&self.editor, &self.procedure) {
            (Some(editor), _) => std::slice::from_ref(&editor.key),
            (_, Some(procedure)) => &procedure.keys[..],
            _ => &[],
        };
        let partition = self.partition();
        (0..read.len() + self.mutations.len()).map(move |at| match read.get(at) {
            Some(key) => Operation { partition, key, action: Action::Read },
            None => self.mutations[at].operation(partition),
        })
    }

    #[inline]
    fn is_abandoned(&self) -> bool {
        self.editor.as_ref().is_some_and(|editor| editor.is_gone())
    }

    fn fail(&self, error: Error) {
        match self.earlier {
            EarlierAttempt::NotApplied => self.reply.send(Err(error)),
            _ => self.fail_in_doubt(error),
        }
    }

    async fn serve(mut batch: RpcBatch<Self>) -> Served {
        let service = batch.service();
        let retries = service.retrier.start(batch.deadline);
        let Some(groups) = groups_of(&batch) else { return commit(&service, batch, retries).await };
        let lengths: Vec<_> = batch.runs().map(<[Self]>::len).collect();
        let classes =
            groups.iter().zip(lengths).flat_map(|(it, n)| std::iter::repeat_n(it.class, n));
        batch.items.iter_mut().zip(classes).for_each(|(write, class)| write.class = class);
        let (service, retries) = (&service, &retries);
        let each = batch.sort_into(groups).into_iter().map(|mut batch| async move {
            match batch.items.first().map(|write| write.class) {
                Some(WriteClass::Edit) => serve_edits(&mut batch).await,
                Some(WriteClass::Procedure) => Box::pin(serve_procedure(batch)).await,
                _ => Box::pin(commit(service, batch, retries.clone())).await,
            }
        });
        let later = |served: Served, other| std::future::ready(served.max(other));
        FuturesUnordered::from_iter(each).fold(Served::default(), later).await
    }

    #[inline]
    fn key_hashes(&self) -> &[u64] {
        &self.key_hashes
    }

    fn run_sizer(&self) -> impl FnMut(&Self) -> Option<usize> {
        let mut sizer = RunSizer::new(self);
        move |next| sizer.with(next)
    }

    #[inline]
    fn charge(&self) -> Charge {
        self.charge
    }

    #[inline]
    fn set_charge(&mut self, charge: Charge) {
        self.charge = charge;
    }
}

/// The runs of one group go together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    class: WriteClass,
    risk: LockRisk,
    reads_first: ReadsFirst,
    /// Tells apart the runs that must not wait for each other.
    number: usize,
}

/// The group of each run, or `None` if all can share one commit.
fn groups_of(batch: &RpcBatch<PendingWrite>) -> Option<Vec<Group>> {
    let locks = batch.queue.service.locks.known();
    let first_class = batch.items.first()?.class;
    let reads_first = |writes| ReadsFirst::of(&batch.queue.service, writes);
    let any_reads_first = batch.items.len() > 1 && reads_first(&batch.items) != ReadsFirst::Nothing;
    if locks.is_none()
        && !any_reads_first
        && first_class < WriteClass::Edit
        && batch.items.iter().all(|write| write.class == first_class)
    {
        return None;
    }
    let mut at_risk = 0;
    let group_of = |(position, run): (usize, &[PendingWrite])| {
        let class = run.iter().map(|write| write.class).max().unwrap_or(first_class);
        let risks =
            run[0].operations().filter_map(|it| Some(locks.as_ref()?.risk(it.partition, it.key)));
        let risk = risks.max().unwrap_or(LockRisk::None);
        let number = match (class, risk) {
            (WriteClass::Edit | WriteClass::Procedure, _) => position,
            (_, LockRisk::Entity) => {
                at_risk += 1;
                at_risk % MAX_SEPARATE_COMMITS
            }
            _ => 0,
        };
        Group {
            class,
            risk,
            reads_first: if any_reads_first {
                ReadsFirst::of(&batch.queue.service, run)
            } else {
                ReadsFirst::Nothing
            },
            number,
        }
    };
    Some(batch.runs().enumerate().map(group_of).collect())
}
