//! Serves a run of edits with one read and one version-checked write.
//!
//! Each edit sees what those before it made. Until the write is confirmed that is only a guess, so
//! no caller is answered before then, not even one whose edit refused. If another writer came
//! between, all of them run again.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::editor::{EditKind, Editor};
use super::in_flight::Served;
use super::lookups::PendingLookup;
use super::markers::ValueWatch;
use super::queue::{BatchItem, Placement};
use super::replies::Replies;
use super::rpc_batch::RpcBatch;
use super::waiting::timed_out;
use super::writes::{Mutations, PendingWrite, Returning, WriteResult, Written};
use crate::error::{Error, ErrorKind, Result};
use crate::model::Version;
use crate::model::stored::Revision;
use crate::rpc::call::{Call, HandleOptions, Length};
use crate::rpc::commit::WRITES_WORTH_A_RECEIPT;
use crate::rpc::leases::Leases;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::rpc::retry::{is_lost_race, kept_losing};
use crate::traffic::cost::Meters;

type Run = RpcBatch<PendingWrite>;

/// Each caller holds its own copy of the entity until the commit, so a round takes this many bytes of them.
const MAX_ROUND_BYTES: usize = 16 << 20;

/// Answers every write of the run, of which one at least is an edit.
///
/// Each run has this future on the heap, and glibc is slow with blocks over 1 KB. So it holds the run
/// and the entity only once.
pub(super) async fn serve_edits(run: &mut Run) -> Served {
    let Some(editor) = run.items.iter().find_map(|write| write.editor.clone()) else {
        return Served::Unanswered;
    };
    let service = run.service();
    let mut retries = service.retrier.start(run.deadline);
    let mut served = Served::Unanswered;
    let mut skips_read = editor.kind == EditKind::Insert;
    let mut most_sharing = usize::MAX;
    let mut time_up = None;
    while !run.items.is_empty() {
        let mut round = Round {
            run,
            sharing: &run.items[..most_sharing.min(run.items.len())],
            editor: &editor,
            start: Instant::now(),
            time_up: time_up.as_ref(),
        };
        let has_read = !std::mem::take(&mut skips_read);
        let mut draft = Draft::default();
        let read = if has_read { round.read(&mut draft).await } else { Ok(()) };
        let failure = match read {
            Ok(()) => {
                served = Served::Answered;
                let size = draft.entity.as_ref().map_or(0, |found| found.entity.len());
                draft.turns = round.sharing.len().min(MAX_ROUND_BYTES / size.max(1));
                round.sharing = &round.sharing[..draft.turns];
                round.edit_and_write(&mut draft).await.err()
            }
            Err(error) => {
                round.sharing.iter().for_each(|write| write.fail(error.clone()));
                None
            }
        };
        match failure {
            Some(WriteFailure::LostRace(error)) if has_read => {
                let error = time_up.insert(kept_losing(error));
                retries.deadline = run.deadline;
                if !run
                    .waiting_for(Box::pin(retries.pause()), |write| write.fail(error.clone()))
                    .await
                {
                    run.items.iter().for_each(|write| write.fail(error.clone()));
                }
            }
            Some(WriteFailure::OneAtFault) => most_sharing = round.sharing.len().div_ceil(2),
            Some(WriteFailure::LostRace(_)) => {}
            None => most_sharing = most_sharing.saturating_mul(2),
        }
        run.drop_answered();
    }
    served
}

/// Why a round's write was not stored, with its callers still unanswered.
enum WriteFailure {
    LostRace(Error),
    /// The service refused the value, and it is not known whose edit made it so.
    OneAtFault,
}

/// One read, the edits on it, and their write.
struct Round<'a> {
    run: &'a Run,
    /// The writes that take part, which are the first of the run.
    sharing: &'a [PendingWrite],
    editor: &'a Editor,
    start: Instant,
    /// The error for a caller whose time runs out, if races have been lost.
    time_up: Option<&'a Error>,
}

/// What the writes of a round have made of the entity.
#[derive(Default)]
struct Draft {
    entity: Option<EntityResult>,
    /// The positions of the writes that changed it.
    changers: SmallVec<[usize; 2]>,
    /// How many of the writes had their turn. Any others are left for the next round.
    turns: usize,
}

impl Round<'_> {
    fn give_up(&self, write: &PendingWrite) {
        write.fail(self.time_up.cloned().unwrap_or_else(timed_out));
    }

    /// The call for a read or a write on behalf of all. A new unique value is the last changer's, so
    /// its handle says whether an expired entity still holds that.
    fn step(&self, changers: &[usize]) -> Call {
        let last_changer = &self.sharing[changers.last().copied().unwrap_or(0)];
        let first = self.sharing[0].reply.call();
        let options = || self.sharing.iter().map(|write| &write.reply.call().options);
        let shared = || HandleOptions {
            meters: Meters::union(options().map(|it| &it.meters)),
            include_expired: last_changer.reply.call().options.include_expired,
            exactly_once: changers.len() >= WRITES_WORTH_A_RECEIPT
                || options().any(|it| it.exactly_once),
            ..HandleOptions::clone(&first.options)
        };
        Call {
            options: if self.sharing.len() == 1 {
                first.options.clone()
            } else {
                Arc::new(shared())
            },
            deadline: self.run.deadline,
            length: Length::Step,
            span: first.span.clone(),
            timer: Default::default(),
        }
    }

    async fn read(&self, draft: &mut Draft) -> Result<()> {
        if self.editor.model.kind.is_empty() {
            self.run.waiting_for(Box::pin(self.hold_catalog()), |write| self.give_up(write)).await;
        }
        let pending = |key, reply| PendingLookup { key, reply };
        let key = std::iter::once(self.editor.key.clone());
        let replies = self.editor.lookups.push(&self.step(&[]), Placement::default(), key, pending);
        let mut results = self.run.waiting_for(replies, |write| self.give_up(write)).await;
        draft.entity = results.pop().flatten().unwrap_or_else(|| Err(Error::runtime_ended()))?;
        Ok(())
    }

    /// An edit of a `Record` goes by the catalog at once. If that cannot be read, the write says so.
    async fn hold_catalog(&self) {
        let mutation =
            Mutation::delete(&self.editor.key, Condition::None).by(self.editor.model, None);
        let writes = vec![(self.sharing[0].partition(), &mutation)];
        Leases::acquire(self.run.queue.service.lease_source(), writes, self.run.deadline).await;
    }

    /// Answers those whose outcome it settles. Any others take part in the next round.
    async fn edit_and_write(&self, draft: &mut Draft) -> Result<(), WriteFailure> {
        let stored = draft.entity.as_ref().map(EntityResult::revision);
        let properties = draft.entity.as_ref().map(|found| found.entity.clone());
        let give_up = |write: &PendingWrite| self.give_up(write);
        self.run.waiting_for(pin!(self.edit(draft, properties.as_deref())), give_up).await;
        let Draft { entity, changers, turns } = draft;
        let read = stored.map(|stored| stored.version).zip(properties);
        // One that has been told "not stored" meanwhile must not be.
        if changers.iter().any(|&at| self.sharing[at].reply.is_sent()) {
            return Ok(());
        }
        let written = match self.queue_write(entity.take(), read, changers) {
            Some(replies) => self.written(replies, changers).await,
            None => Ok(stored.unwrap_or_default()),
        };
        match written {
            Ok(revision) => self.succeed(revision, changers.last().copied().unwrap_or(0), *turns),
            Err(error) if is_lost_race(&error) => return Err(WriteFailure::LostRace(error)),
            Err(error)
                if (matches!(error.kind(), ErrorKind::Rejected | ErrorKind::InvalidValue)
                    || error.is_taken_value())
                    && changers.len() > 1 =>
            {
                return Err(WriteFailure::OneAtFault);
            }
            Err(error) => changers.iter().for_each(|&at| self.sharing[at].fail(error.clone())),
        }
        Ok(())
    }

    async fn edit(&self, draft: &mut Draft, stored: Option<&[u8]>) {
        let mut values = ValueWatch::new(self.run, &self.editor.key, self.editor.model, stored);
        // The write will take about as long as the read did, unless that was a fluke.
        let read = Instant::now();
        let needed = (read - self.start).min(self.run.latency);
        for (position, write) in self.sharing.iter().enumerate() {
            let now = if position == 0 { read } else { Instant::now() };
            if self.run.deadline_of(write) <= now + needed {
                self.give_up(write);
            }
            if write.reply.is_sent() {
                continue;
            }
            let properties = match &write.editor {
                None => write.mutations[0].properties.as_deref().map(Bytes::copy_from_slice),
                Some(editor) => match editor.ask(draft.entity.as_ref(), self.run.deadline).await {
                    Some(Some(properties)) => Some(properties),
                    Some(None) => continue,
                    None => {
                        Box::pin(self.pass_over(position, editor)).await;
                        continue;
                    }
                },
            };
            draft.entity = properties.map(EntityResult::unsaved);
            draft.changers.push(position);
            // Only its commit can tell whether a new unique value is free, so no edit may replace it.
            if let Some(edited) = draft.entity.as_ref().filter(|_| position + 1 < draft.turns)
                && Box::pin(values.gains_value(write.partition(), &edited.entity)).await
            {
                draft.turns = position + 1;
                break;
            }
        }
    }

    /// Takes an edit out of the run, as its caller is gone or is not polled.
    async fn pass_over(&self, position: usize, editor: &Editor) {
        self.give_up(&self.sharing[position]);
        if !editor.has_lost_place() {
            return;
        }
        // Where one caller is not polled, others of its stream will not be either.
        let later = self.sharing[position..].iter().filter(|write| !write.reply.is_sent());
        let later: Vec<_> = later.filter_map(|it| Some((it, it.editor.as_deref()?))).collect();
        let editors: Vec<_> = later.iter().map(|(_, editor)| *editor).collect();
        Editor::roll_call(&editors, self.run.deadline).await;
        for (write, _) in later.iter().filter(|(_, editor)| editor.has_lost_place()) {
            self.give_up(write);
        }
    }

    /// Queues the write of what `changers` have made, unless that leaves nothing to change.
    fn queue_write(
        &self,
        draft: Option<EntityResult>,
        read: Option<(Version, Bytes)>,
        changers: &[usize],
    ) -> Option<Replies<WriteResult>> {
        let Editor { key, model, .. } = self.editor;
        let (version, stored) = read.unzip();
        let condition = version.map_or(Condition::Absent, Condition::At);
        let mutation = match draft {
            _ if changers.is_empty() => return None,
            Some(draft) => {
                Mutation::write(key, condition, draft.entity.into()).by(model, stored).in_place()
            }
            None => version.map(|_| Mutation::delete(key, condition).deleted_by(model))?,
        };
        let pending = |mutation, reply| {
            PendingWrite::new(Mutations::from_buf([mutation]), Returning::Revision, reply)
        };
        let mutations = std::iter::once(mutation);
        Some(self.run.queue.push(&self.step(changers), Placement::default(), mutations, pending))
    }

    async fn written(&self, replies: Replies<WriteResult>, changers: &[usize]) -> Result<Revision> {
        let give_up = |write: &PendingWrite| {
            if changers.iter().any(|&at| std::ptr::eq(write, &self.sharing[at])) {
                write.fail_in_doubt(Error::timeout("while its commit was on its way"));
            } else {
                self.give_up(write);
            }
        };
        let result = self.run.waiting_for(replies, give_up).await.pop().flatten();
        let written =
            result.unwrap_or_else(|| Err(Error::outcome_unknown(Error::runtime_ended())))?;
        Ok(written.first().map(|written| written.revision).unwrap_or_default())
    }

    /// Only those who saw the value that is now stored get its version.
    fn succeed(&self, revision: Revision, last_changer: usize, turns: usize) {
        let replaced = Revision { created: revision.created, ..Revision::default() };
        for (position, write) in self.sharing[..turns].iter().enumerate() {
            let revision = if position >= last_changer { revision } else { replaced };
            let written = Written { revision, properties: Vec::new() };
            write.reply.send(Ok(SmallVec::from_buf([written])));
        }
    }
}
