//! Works out what a commit must do to the markers of unique values.
//!
//! Whenever a living entity holds a value, that value's marker names it. The reverse need not be so:
//! a marker whose owner is gone, or has another value by now, is taken over. These rules keep that:
//!
//! - A write that may give an entity a value also writes the marker, as an insert or at the version
//!   that was read. Only a write that is certain to find the value there already leaves it alone.
//! - An owner is read after its marker. If it gains the value later, the marker's version changes.
//! - An owner that has expired is deleted, at its version, by the commit that takes over from it.
//!
//! So nothing here takes a lock, and a plan that is out of date only fails its commit.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::call::{HandleOptions, RpcContext};
use super::leases::Leases;
use super::mutation::{Condition, Mutation};
use super::reply::EntityResult;
use super::request::LookupMask;
use super::service::Service;
use super::session::View;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::unique::{Unique, marker_properties, owner_of};
use crate::wire::key::{RawKey, Tie};
use crate::wire::partition::Partition;
use crate::wire::time::Micros;

/// What is assumed of a value that an entity gains.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NewValues {
    /// It is free. If that is all that a write depends on, it reads nothing.
    Free,
    /// Nothing is, so its marker is read.
    MaybeTaken,
}

/// Mutations that are applied together or not at all, and the options of their handle.
pub(crate) type AtomicWrite<'a> = (&'a HandleOptions, &'a [Mutation]);

impl Service {
    /// For each write, the mutations that must go in its commit, or why it cannot be stored. That is
    /// `Contention` if an entity is no longer as its transaction read it.
    ///
    /// All the writes share their lookups, of which there are at most two in a row.
    pub async fn plan_markers(
        &self,
        writes: Vec<AtomicWrite<'_>>,
        leases: &Leases<'_>,
        new_values: NewValues,
        view: &View,
        context: &RpcContext,
    ) -> Vec<Result<Vec<Mutation>>> {
        // Each namespace has its own values, and so its own plan.
        let mut plans = Vec::new();
        let mut counts = Vec::new();
        for (options, mutations) in writes {
            let parts = mutations.chunk_by(|a, b| a.key.absolute_home() == b.key.absolute_home());
            counts.push(parts.clone().count());
            plans.extend(parts.map(|part| Plan::new((options, part), leases, new_values)));
        }
        self.read_for(&mut plans, Plan::entities_and_markers, Plan::note_entities, view, context)
            .await;
        self.read_for(&mut plans, Plan::owners_and_old_markers, Plan::note_owners, view, context)
            .await;
        let now = leases.now();
        let mut planned = plans.into_iter().map(|plan| plan?.placed_mutations(now));
        let join = |count| {
            let parts = Vec::from_iter(planned.by_ref().take(count));
            Ok(parts.into_iter().collect::<Result<Vec<_>>>()?.concat())
        };
        counts.into_iter().map(join).collect()
    }

    async fn read_for<'a>(
        &self,
        plans: &mut [Result<Plan<'a>>],
        wanted: fn(&Plan<'a>) -> HashSet<RawKey>,
        note: fn(&mut Plan<'a>, Found) -> Result<()>,
        view: &View,
        context: &RpcContext,
    ) {
        let mut questions = Vec::new();
        for slot in plans {
            if let Some(plan) = slot.as_ref().ok().filter(|plan| plan.reads) {
                questions.push((
                    plan.partition,
                    &plan.options.meters,
                    Vec::from_iter(wanted(plan)),
                    slot,
                ));
            }
        }
        let mut keys = Vec::new();
        for (partition, meters, own, _) in &questions {
            keys.extend(own.iter().map(|key| (*partition, key, *meters)));
        }
        let found = self.lookup_all(keys, LookupMask::Whole, view, context).await;
        let mut found = found.map(Vec::into_iter);
        for (.., keys, slot) in questions {
            let Ok(plan) = slot else { continue };
            let noted = match &mut found {
                Ok(found) => note(plan, keys.into_iter().zip(found).collect()),
                Err(error) => Err(error.clone()),
            };
            if let Err(error) = noted {
                *slot = Err(error);
            }
        }
    }
}

/// What is stored under each key that was read.
type Found = HashMap<RawKey, Option<EntityResult>>;

/// What one mutation may do to one unique value. Values are given by their markers' keys.
struct Change<'a> {
    mutation: &'a Mutation,
    unique: &'a Unique,
    old: Option<RawKey>,
    new: Option<RawKey>,
    /// Whether the commit fails unless the entity has the old value.
    is_old_checked: bool,
}

impl Change<'_> {
    fn claimed(&self) -> Option<&RawKey> {
        self.new.as_ref().filter(|_| !self.is_old_checked || self.old != self.new)
    }

    fn released(&self) -> Option<&RawKey> {
        self.old.as_ref().filter(|_| self.old != self.new)
    }
}

struct Plan<'a> {
    options: &'a HandleOptions,
    partition: &'a Partition,
    mutations: &'a [Mutation],
    changes: Vec<Change<'a>>,
    reads: bool,
    /// The entities that are written, and the markers.
    found: Found,
    /// These were read after their markers, which the others need not have been.
    owners: Found,
}

impl<'a> Plan<'a> {
    fn new(
        (options, mutations): AtomicWrite<'a>,
        leases: &'a Leases<'_>,
        new_values: NewValues,
    ) -> Result<Self> {
        let home = &*options.partition;
        let partition = mutations.first().map_or(home, |first| first.key.partition_for(home));
        let mut changes = Vec::new();
        for mutation in mutations.iter().filter(|mutation| mutation.patch.is_none()) {
            for unique in leases.uniques(mutation) {
                let new = marker_after(mutation, unique, partition)?;
                let stored = mutation.stored.as_deref();
                let stored =
                    stored.filter(|it| mutation.replaces.is_some() && unique.names_agree(it));
                let old = stored.and_then(|it| unique.held_by(&mutation.key, partition, it));
                let is_old_checked = stored.is_some() || mutation.condition == Condition::Absent;
                if !is_old_checked || old != new {
                    changes.push(Change { mutation, unique, old, new, is_old_checked });
                }
            }
        }
        let reads = changes.iter().any(|change| {
            new_values == NewValues::MaybeTaken || !change.is_old_checked || change.old.is_some()
        });
        Ok(Self {
            options,
            partition,
            mutations,
            changes,
            reads,
            found: Found::default(),
            owners: Found::default(),
        })
    }

    fn found(&self, key: &RawKey) -> Option<&EntityResult> {
        self.found.get(&key.local())?.as_ref()
    }

    /// The entity that a marker which was read names.
    fn owner(&self, marker: &RawKey, change: &Change<'_>) -> Option<RawKey> {
        owner_of(&self.found(marker)?.entity, change.mutation.key.last().kind, self.partition)
    }

    fn checked(&self) -> impl Iterator<Item = &'a Mutation> + use<'a> {
        self.mutations.iter().filter(|mutation| mutation.condition != Condition::None)
    }

    fn entities_and_markers(&self) -> HashSet<RawKey> {
        let written = self.checked().chain(self.changes.iter().map(|change| change.mutation));
        let markers = self.changes.iter().flat_map(|it| it.old.iter().chain(&it.new));
        written.map(|mutation| &mutation.key).chain(markers).map(RawKey::local).collect()
    }

    /// The write's own conditions are judged first, as it makes no claim if one of those fails.
    fn note_entities(&mut self, found: Found) -> Result<()> {
        self.found = found;
        let version = |key| self.found(key).map(|found| found.revision().version);
        if let Some(unmet) = self.checked().find(|it| !it.condition.holds_for(version(&it.key))) {
            return Err(unmet.condition.unmet().with_key(&unmet.key));
        }
        let mut written = self.changes.iter().map(|change| change.mutation);
        if let Some(stale) =
            written.find(|it| it.replaces.is_some() && it.replaces != version(&it.key))
        {
            let message = "the entity has changed since the transaction read it";
            return Err(Error::new(ErrorKind::Contention, message).with_key(&stale.key));
        }
        let partition = self.partition;
        for change in &mut self.changes {
            let Mutation { key, condition, replaces, .. } = change.mutation;
            let stored = self.found.get(&key.local()).and_then(Option::as_ref);
            change.old = stored.and_then(|it| change.unique.held_by(key, partition, &it.entity));
            change.is_old_checked |= replaces.is_some() || matches!(condition, Condition::At(_));
        }
        Ok(())
    }

    fn owners_and_old_markers(&self) -> HashSet<RawKey> {
        let other_owner = |change: &Change<'_>| {
            self.owner(change.claimed()?, change).filter(|it| *it != change.mutation.key.local())
        };
        let released = self.changes.iter().filter_map(Change::released);
        let unread = released.filter(|marker| !self.found.contains_key(marker)).cloned();
        self.changes.iter().filter_map(other_owner).chain(unread).collect()
    }

    fn note_owners(&mut self, mut found: Found) -> Result<()> {
        for marker in self.changes.iter().filter_map(Change::released) {
            self.found.extend(found.remove_entry(marker));
        }
        self.owners = found;
        Ok(())
    }

    /// Those for another namespace than the handle's have absolute keys.
    fn placed_mutations(&self, now: Micros) -> Result<Vec<Mutation>> {
        let mut planned = self.mutations(now)?;
        if self.partition.namespace != self.options.partition.namespace {
            let partition = Arc::new(self.partition.clone());
            planned.iter_mut().for_each(|it| it.key.tie_to(partition.clone(), Tie::Absolute));
        }
        Ok(planned)
    }

    /// Claims come first, so that a value can pass from one entity to another in one commit.
    fn mutations(&self, now: Micros) -> Result<Vec<Mutation>> {
        let mut planned = Vec::new();
        if self.changes.is_empty() {
            return Ok(planned);
        }
        let written: HashMap<_, _> = self.mutations.iter().map(|it| (it.key.local(), it)).collect();
        let mut claimants = HashMap::default();
        let mut displaced = HashSet::default();
        for change in &self.changes {
            let Some(marker) = change.claimed() else { continue };
            let key = &change.mutation.key;
            if let Some(other) = claimants.insert(marker, key) {
                return Err(change.unique.taken(key, other, None));
            }
            if let Some(owner) = self.owner(marker, change).filter(|it| *it != key.local())
                && let Some(delete) =
                    self.displace(&owner, written.get(&owner).copied(), change, now)?
                && displaced.insert(owner)
            {
                planned.push(delete);
            }
            planned.push(claim(marker, self.found(marker), key, self.partition));
        }
        for change in &self.changes {
            if let Some(marker) = change.released().filter(|marker| !claimants.contains_key(marker))
                && let Some(found) = self.found(marker)
                && self.owner(marker, change) == Some(change.mutation.key.local())
            {
                planned.push(Mutation::delete(marker, Condition::At(found.revision().version)));
            }
        }
        Ok(planned)
    }

    /// What it takes for `owner` not to hold the value that `change` claims. `write` is what this
    /// commit does to it.
    fn displace(
        &self,
        owner: &RawKey,
        write: Option<&Mutation>,
        change: &Change<'_>,
        now: Micros,
    ) -> Result<Option<Mutation>> {
        let stored = self.owners.get(owner).and_then(Option::as_ref);
        let after = match write.filter(|write| write.patch.is_none()) {
            Some(write) => write.properties.as_deref(),
            None => stored.map(|stored| &*stored.entity),
        };
        if after.and_then(|it| change.unique.held_by(owner, self.partition, it)) != change.new {
            return Ok(None);
        }
        let model = change.mutation.model.filter(|_| !self.options.include_expired);
        match (stored, model, write) {
            (Some(stored), Some(model), None) if stored.has_expired(model, now) => {
                Ok(Some(Mutation::delete(owner, Condition::At(stored.revision().version))))
            }
            _ => {
                let since =
                    stored.filter(|_| write.is_none()).and_then(|it| it.revision().updated.get());
                Err(change.unique.taken(&change.mutation.key, owner, since))
            }
        }
    }
}

/// The marker that the entity needs once `mutation` is applied.
fn marker_after(
    mutation: &Mutation,
    unique: &Unique,
    partition: &Partition,
) -> Result<Option<RawKey>> {
    let Mutation { key, properties, stored, .. } = mutation;
    let Some(entity) = properties else { return Ok(None) };
    let was_no_better =
        || stored.as_ref().is_some_and(|it| unique.marker_of(key, partition, it).is_err());
    match unique.marker_of(key, partition, entity) {
        Err(_) if was_no_better() => Ok(None),
        marker => marker.map_err(|error| error.into_error(ErrorKind::InvalidValue, key)),
    }
}

impl EntityResult {
    /// The service's clock must agree with `now`, so that a client whose own is fast deletes nothing
    /// that is alive.
    pub fn has_expired(&self, model: &Model, now: Micros) -> bool {
        let now = self.read_time.map_or(now, |read_time| read_time.min(now));
        (model.expiry_of)(&self.entity).is_some_and(|expiry| expiry <= now)
    }
}

/// Makes a marker name `owner`, provided that it is still as it was `found`.
pub(crate) fn claim(
    marker: &RawKey,
    found: Option<&EntityResult>,
    owner: &RawKey,
    partition: &Partition,
) -> Mutation {
    let condition = found.map_or(Condition::Absent, |it| Condition::At(it.revision().version));
    Mutation::write(marker, condition, marker_properties(owner, partition))
}
