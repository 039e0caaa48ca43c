//! Commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;

use super::EngineService;
use super::locks::{Change, Unserved};
use super::mutation::{CheckedMutation, MutationKind, PendingEntity};
use super::transaction::{TransactionId, expired};
use super::transform::CheckedTransform;
use crate::memory::observe::Usage;
use crate::memory::query::ReadRange;
use crate::memory::status::{Code, Result, Status, require};
use crate::memory::store::{Database, EntityAddress};
use crate::memory::{check, wire};
use crate::pb::commit_request::{Mode, TransactionSelector};
use crate::pb::{self, transaction_options};

const MAX_TRANSFORMS: usize = 500;

/// A mutation with its entity's address, and its key if the service chose the ID.
type AddressedMutation = (CheckedMutation, EntityAddress, Option<pb::Key>);

impl EngineService {
    pub(super) fn commit_prefix(
        &mut self,
        mut request: pb::CommitRequest,
        count: usize,
    ) -> Result<Vec<u8>, Unserved> {
        let applied = if request.mode() == Mode::NonTransactional { count } else { 0 };
        if applied == 0 {
            return Err(Status::new(Code::Cancelled, "not served").into());
        }
        request.mutations.truncate(applied);
        self.commit(request)
    }

    /// Ends the transaction that the commit names, whether it is applied or refused.
    pub(super) fn commit(&mut self, request: pb::CommitRequest) -> Result<Vec<u8>, Unserved> {
        let mode = request.mode();
        let database = check::database(request.project_id, request.database_id)?;
        let id = self.transaction_to_commit(request.transaction_selector, mode, &database)?;
        let reply = self.apply(request.mutations, mode, id, &database);
        if !matches!(reply, Err(Unserved::Blocked(_))) {
            self.end_transaction(id, &expired());
        }
        reply
    }

    fn apply(
        &mut self,
        mutations: Vec<pb::Mutation>,
        mode: Mode,
        id: TransactionId,
        database: &Database,
    ) -> Result<Vec<u8>, Unserved> {
        let atomic = mode != Mode::NonTransactional;
        let mutations = self.check_and_address(mutations, database)?;
        check_repeats(&mutations, mode)?;
        // A transaction that writes nothing counts as having run at its snapshot, so it cannot
        // conflict.
        if !mutations.is_empty() {
            self.validate(id, database)?;
        }

        self.now += 1;
        let time = self.now;
        let store = self.stores.entry(database.clone()).or_default();
        let mut pending_entities = BTreeMap::new();
        for (_, address, _) in &mutations {
            let record = store.get(address, time).cloned();
            pending_entities
                .insert(address.clone(), PendingEntity { record, ..Default::default() });
        }
        let mut usage = Usage::default();
        let results = mutations.into_iter().map(|(mutation, address, key)| {
            let pending = pending_entities.entry(address).or_default();
            let cost = cost(&mutation);
            let result = mutation.apply(pending, time, self.indexes.deployed.as_ref())?;
            if !result.conflict_detected {
                usage += cost;
            }
            Ok(pb::MutationResult { key, ..result })
        });
        let results: Result<Vec<_>> = results.collect();

        let change = |(address, pending): (&EntityAddress, &PendingEntity)| {
            let old = self.stores.get(database).and_then(|store| store.get(address, time));
            let records = old.into_iter().chain(&pending.record).cloned().collect();
            Change { address: address.clone(), records }
        };
        self.lock_exclusive(id, database, pending_entities.iter().map(change))?;

        if results.is_ok() || !atomic {
            self.cost += usage;
            let store = self.stores.entry(database.clone()).or_default();
            for (address, pending) in pending_entities {
                let stored = store.get(&address, time).map(Arc::as_ptr);
                if stored != pending.record.as_ref().map(Arc::as_ptr) {
                    let table = store.table_mut(address.namespace, address.kind);
                    table.repeated.extend(pending.repeated);
                    table.write(address.path, pending.record, time);
                }
            }
        }
        let commit_time = atomic.then(|| wire::timestamp(time));
        Ok(pb::CommitResponse { mutation_results: results?, index_updates: 0, commit_time }
            .encode_to_vec())
    }

    /// A commit that names no transaction counts as one of its own.
    fn transaction_to_commit(
        &mut self,
        selector: Option<TransactionSelector>,
        mode: Mode,
        database: &Database,
    ) -> Result<TransactionId> {
        require!(
            (mode != Mode::NonTransactional) == selector.is_some(),
            "A commit must have a transaction if it is transactional, and only then."
        );
        match selector {
            None => {}
            Some(TransactionSelector::Transaction(id)) => return self.resume(&id, database),
            Some(TransactionSelector::SingleUseTransaction(options)) => {
                let read_only =
                    matches!(options.mode, Some(transaction_options::Mode::ReadOnly(_)));
                require!(!read_only, "A single-use transaction cannot be read-only.");
            }
        }
        Ok(TransactionId::first_attempt(self.arrival))
    }

    fn check_and_address(
        &mut self,
        mutations: Vec<pb::Mutation>,
        database: &Database,
    ) -> Result<Vec<AddressedMutation>> {
        let placed = mutations.into_iter().map(|mutation| {
            let mut mutation = CheckedMutation::parse(mutation, database)?;
            mutation.check_whole(self.indexes.deployed.as_ref())?;
            let allocated = (!check::is_complete(&mutation.key)).then(|| {
                self.complete(&mut mutation.key, database);
                mutation.key.clone()
            });
            let address = EntityAddress::of(&mutation.key);
            Ok((mutation, address, allocated))
        });
        placed.collect()
    }

    fn validate(&mut self, id: TransactionId, database: &Database) -> Result<()> {
        let Some(transaction) = self.transactions.get(&id) else { return Ok(()) };
        require!(!transaction.read_only, "Cannot modify entities in a read-only transaction.");
        let reads = &transaction.reads;
        let entities = reads.entities.iter().cloned().map(ReadRange::of_entity);
        if let Some(snapshot) = transaction.snapshot
            && let Some(store) = self.stores.get_mut(database)
            && entities.chain(reads.ranges.iter().cloned()).any(|it| it.changed(store, snapshot))
        {
            let message = "too much contention on these datastore entities. please try again.";
            return Err(Status::new(Code::Aborted, message));
        }
        Ok(())
    }
}

/// Checks what a commit does to each entity as a whole.
fn check_repeats(mutations: &[AddressedMutation], mode: Mode) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (mutation, address, _) in mutations {
        let (last, transforms) = seen.entry(address).or_insert((None, 0));
        match (last.replace(mutation.kind), mutation.kind) {
            (None, _) => {}
            _ if mode == Mode::NonTransactional => {
                return Err(Status::invalid(
                    "A non-transactional commit may not contain multiple mutations affecting the same entity.",
                ));
            }
            (Some(MutationKind::Delete), kind) => {
                require!(
                    kind != MutationKind::Update,
                    "Cannot update an entity after deleting it."
                );
            }
            (Some(_), kind) => {
                require!(kind != MutationKind::Insert, "Cannot insert an entity after writing it.")
            }
        }
        *transforms += mutation.transforms.iter().map(CheckedTransform::weight).sum::<usize>();
        require!(
            *transforms <= MAX_TRANSFORMS,
            "An entity has more than {MAX_TRANSFORMS} transforms."
        );
    }
    Ok(())
}

fn cost(mutation: &CheckedMutation) -> Usage {
    let delete = mutation.kind == MutationKind::Delete;
    Usage {
        reads: u64::from(!mutation.transforms.is_empty()),
        writes: u64::from(!delete),
        deletes: u64::from(delete),
        ..Usage::default()
    }
}
