//! Lets the writes that have queued up on one key go as one.
//!
//! Puts and deletes form a run, of which only the last is sent. So do transforms, whose changes are
//! sent in order. Edits do too, with any puts and deletes among them; see `edits`. A transform
//! among other writes becomes an edit. A write that names a version, or needs its key to be free,
//! always goes alone.

use std::borrow::Cow;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::editor::EditKind;
use super::queue::{BatchItem, BatchQueue};
use super::writes::PendingWrite;
use crate::query::transform::MAX_TRANSFORMS;
use crate::rpc::mutation::{Condition, Mutation, Patch};
use crate::wire::partition::unless_default;

/// Edits run one after another, between a read and a write that another client could come between.
const MAX_EDITS: usize = 1000;

/// How far back in its key's line a transform looks for writes that it cannot share a run with.
const LOOK_BACK: usize = 32;

#[derive(Clone, Copy)]
enum Shareable<'a> {
    Replacement,
    Transform(&'a Patch),
    Edit,
}

fn shareable(write: &PendingWrite) -> Option<Shareable<'_>> {
    if let Some(editor) = &write.editor {
        let shares = matches!(editor.kind, EditKind::Shared | EditKind::Transform(_));
        return shares.then_some(Shareable::Edit);
    }
    match &write.mutations[..] {
        [only] if only.is_unconditional() => Some(Shareable::Replacement),
        [Mutation { condition: Condition::Present, patch: Some(patch), .. }] => {
            Some(Shareable::Transform(patch))
        }
        _ => None,
    }
}

impl BatchQueue<PendingWrite> {
    /// Whether any write waits behind another on this key.
    pub fn has_line_on(&self, hash: u64) -> bool {
        self.inspect(|waiting| waiting.key_order.last_held(hash, 1).next().is_some())
    }

    /// The edit that `transform` should go as, if writes that it cannot share a run with are
    /// queuing up on this key. Coming between them, it would cut their runs short.
    pub fn edit_for(&self, hash: u64, transform: &Patch) -> Option<EditKind> {
        let own = EditKind::Transform(FixedState::default().hash_one(&transform.mask));
        let is_unlike = |write: &PendingWrite| match shareable(write) {
            Some(Shareable::Transform(other)) => other.mask != transform.mask,
            Some(_) => write.editor.as_ref().is_none_or(|editor| editor.kind != own),
            None => false,
        };
        self.inspect(|it| it.key_order.last_held(hash, LOOK_BACK).any(is_unlike)).then_some(own)
    }
}

/// Follows a run as it grows.
pub(super) struct RunSizer<'a> {
    first: &'a PendingWrite,
    kind: Option<Shareable<'a>>,
    bytes: usize,
    /// Its transforms, or its edits.
    count: usize,
}

impl<'a> RunSizer<'a> {
    pub fn new(first: &'a PendingWrite) -> Self {
        let kind = shareable(first);
        let count = if let Some(Shareable::Transform(it)) = kind { it.transforms.len() } else { 1 };
        Self { first, kind, bytes: first.size(), count }
    }

    /// Adds `next` if it can join, and returns the most bytes that the run can then send.
    pub fn with(&mut self, next: &PendingWrite) -> Option<usize> {
        // Different keys can have one hash.
        if next.only_key()?.path() != self.first.only_key()?.path()
            || unless_default(&next.partition().namespace)
                != unless_default(&self.first.partition().namespace)
        {
            return None;
        }
        // A catalog's indexes are kept for the run as a whole, which takes one model's view of it.
        if let (Some(first), Some(next)) = (self.first.model(), next.model())
            && !std::ptr::eq(first, next)
        {
            return None;
        }
        match (self.kind?, shareable(next)?) {
            (Shareable::Replacement, Shareable::Replacement) => {
                self.bytes = self.bytes.max(next.size());
            }
            // No transform touches a masked property, so the last write's can stand for the others'.
            (Shareable::Transform(first), Shareable::Transform(next_patch))
                if first.mask == next_patch.mask
                    && self.count + next_patch.transforms.len() <= MAX_TRANSFORMS =>
            {
                self.count += next_patch.transforms.len();
                self.bytes += next.size();
            }
            (Shareable::Edit, Shareable::Edit | Shareable::Replacement)
                if self.count < MAX_EDITS =>
            {
                self.count += 1;
            }
            _ => return None,
        }
        Some(self.bytes)
    }
}

/// The mutations that do the work of a run without edits.
pub(super) fn mutations_of(run: &[PendingWrite]) -> Cow<'_, [Mutation]> {
    let Some(last) = run.last() else { return Cow::Borrowed(&[]) };
    if last.mutations.iter().all(|it| it.patch.is_none()) {
        return Cow::Borrowed(&last.mutations);
    }
    let patches = run.iter().flat_map(|write| &write.mutations).filter_map(|it| it.patch.as_ref());
    let transforms: Vec<_> = patches.flat_map(|patch| patch.transforms.iter().cloned()).collect();
    let mut mutations = last.mutations.to_vec();
    if let Some(Mutation { patch: Some(patch), .. }) = mutations.first_mut() {
        patch.transforms = transforms;
    }
    Cow::Owned(mutations)
}
