//! Commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;

use super::Service;
use super::mutation::{Draft, Mutation, Verb};
use super::transaction::Transaction;
use super::transform::Transform;
use crate::memory::observe::Usage;
use crate::memory::status::{Code, Result, Status, require};
use crate::memory::store::{Address, Database};
use crate::memory::{check, wire};
use crate::pb::commit_request::{Mode, TransactionSelector};
use crate::pb::{self, transaction_options};

const MAX_TRANSFORMS: usize = 500;

/// A mutation with its place, and its key if the service chose the ID.
type Placed = (Mutation, Address, Option<pb::Key>);

impl Service {
    pub(super) fn commit_prefix(
        &mut self,
        mut request: pb::CommitRequest,
        count: usize,
    ) -> Result<Vec<u8>> {
        let applied = if request.mode() == Mode::NonTransactional { count } else { 0 };
        if applied == 0 {
            return Err(Status::new(Code::Cancelled, "not served"));
        }
        request.mutations.truncate(applied);
        self.commit(request)
    }

    pub(super) fn commit(&mut self, request: pb::CommitRequest) -> Result<Vec<u8>> {
        let atomic = request.mode() != Mode::NonTransactional;
        let database = check::database(request.project_id, request.database_id)?;
        let transaction =
            self.transaction_to_commit(request.transaction_selector, atomic, &database)?;
        let mutations = self.place(request.mutations, &database)?;
        check_repeats(&mutations, atomic)?;
        // With nothing to write, a transaction takes its place in the order at its snapshot.
        if let Some(transaction) = transaction.filter(|_| !mutations.is_empty()) {
            self.validate(&transaction, &database)?;
        }

        self.now += 1;
        let time = self.now;
        let store = self.stores.entry(database).or_default();
        let mut drafts = BTreeMap::new();
        let mut usage = Usage::default();
        let results = mutations.into_iter().map(|(mutation, address, key)| {
            let draft = drafts.entry(address).or_insert_with_key(|address| Draft {
                record: store.get(address, time).cloned(),
                ..Draft::default()
            });
            let cost = cost(&mutation);
            let result = mutation.apply(draft, time, self.catalog.deployed.as_ref())?;
            if !result.conflict_detected {
                usage += cost;
            }
            Ok(pb::MutationResult { key, ..result })
        });
        let results: Result<Vec<_>> = results.collect();

        if results.is_ok() || !atomic {
            self.usage += usage;
            for (address, draft) in drafts {
                let stored = store.get(&address, time).map(Arc::as_ptr);
                if stored != draft.record.as_ref().map(Arc::as_ptr) {
                    let table = store.table_mut(address.namespace, address.kind);
                    table.repeated.extend(draft.repeated);
                    table.write(address.path, draft.record, time);
                }
            }
        }
        let commit_time = atomic.then(|| wire::timestamp(time));
        Ok(pb::CommitResponse { mutation_results: results?, index_updates: 0, commit_time }
            .encode_to_vec())
    }

    /// Ends the transaction that a commit names, whatever becomes of the commit.
    fn transaction_to_commit(
        &mut self,
        selector: Option<TransactionSelector>,
        atomic: bool,
        database: &Database,
    ) -> Result<Option<Transaction>> {
        require!(
            atomic == selector.is_some(),
            "A commit must have a transaction if it is transactional, and only then."
        );
        match selector {
            None => Ok(None),
            Some(TransactionSelector::Transaction(id)) => {
                self.transactions.take(&id, database).map(Some)
            }
            Some(TransactionSelector::SingleUseTransaction(options)) => {
                let read_only =
                    matches!(options.mode, Some(transaction_options::Mode::ReadOnly(_)));
                require!(!read_only, "A single-use transaction cannot be read-only.");
                Ok(None)
            }
        }
    }

    fn place(&mut self, mutations: Vec<pb::Mutation>, database: &Database) -> Result<Vec<Placed>> {
        let placed = mutations.into_iter().map(|mutation| {
            let mut mutation = Mutation::parse(mutation, database)?;
            mutation.check_whole(self.catalog.deployed.as_ref())?;
            let allocated = (!check::is_complete(&mutation.key)).then(|| {
                self.complete(&mut mutation.key, database);
                mutation.key.clone()
            });
            let address = Address::of(&mutation.key);
            Ok((mutation, address, allocated))
        });
        placed.collect()
    }

    fn validate(&mut self, transaction: &Transaction, database: &Database) -> Result<()> {
        require!(!transaction.read_only, "Cannot modify entities in a read-only transaction.");
        if let (Some(snapshot), Some(store)) = (transaction.snapshot, self.stores.get_mut(database))
            && transaction.reads.iter().any(|read| read.changed(store, snapshot))
        {
            let message = "too much contention on these datastore entities. please try again.";
            return Err(Status::new(Code::Aborted, message));
        }
        Ok(())
    }
}

/// Checks what a commit does to each entity as a whole.
fn check_repeats(mutations: &[Placed], atomic: bool) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (mutation, address, _) in mutations {
        let (last, transforms) = seen.entry(address).or_insert((None, 0));
        match (last.replace(mutation.verb), mutation.verb) {
            (None, _) => {}
            _ if !atomic => {
                return Err(Status::invalid(
                    "A non-transactional commit may not contain multiple mutations affecting the same entity.",
                ));
            }
            (Some(Verb::Delete), verb) => {
                require!(verb != Verb::Update, "Cannot update an entity after deleting it.");
            }
            (Some(_), verb) => {
                require!(verb != Verb::Insert, "Cannot insert an entity after writing it.")
            }
        }
        *transforms += mutation.transforms.iter().map(Transform::weight).sum::<usize>();
        require!(
            *transforms <= MAX_TRANSFORMS,
            "An entity has more than {MAX_TRANSFORMS} transforms."
        );
    }
    Ok(())
}

fn cost(mutation: &Mutation) -> Usage {
    let delete = mutation.verb == Verb::Delete;
    Usage {
        reads: u64::from(!mutation.transforms.is_empty()),
        writes: u64::from(!delete),
        deletes: u64::from(delete),
        ..Usage::default()
    }
}
