//! What one attempt at a transaction gathers: the writes to each namespace, and what is to run
//! after the commit.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::buffer::{RevisionReceivers, transaction_ended};
use super::{Transaction, Writes};
use crate::client::Datastore;
use crate::error::Result;
use crate::model::stored::RevisionReceiver;
use crate::rpc::call::Call;
use crate::rpc::commit::check_size;
use crate::rpc::mutation::Mutation;
use crate::wire::key::{RawKey, Tie};

/// What the [`Transaction`]s of one attempt share.
pub(super) struct Scope {
    /// By namespace. It is `None` once the commit has taken them.
    writes: Mutex<Option<BTreeMap<String, Arc<Writes>>>>,
    callbacks: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

/// The mutations of all namespaces, and beside each the value that waits for its version.
#[derive(Default)]
pub(super) struct PreparedCommit {
    /// Those outside the transaction's first namespace have absolute keys.
    pub mutations: Vec<Mutation>,
    pub receivers: Vec<Option<RevisionReceiver>>,
}

impl Transaction {
    /// `db` reads through the attempt's session.
    pub(super) fn new(db: &Datastore) -> Self {
        let writes = Arc::new(db.writes());
        let by_namespace = BTreeMap::from([(db.namespace_name().to_owned(), writes.clone())]);
        let scope = Scope { writes: Mutex::new(Some(by_namespace)), callbacks: Mutex::default() };
        Self { writes, scope: Arc::new(scope) }
    }

    /// This same transaction, in another namespace. Its reads see the same state of the database,
    /// and its writes go in the same commit.
    ///
    /// It takes the names that [`Datastore::namespace`] does. Once the closure has returned, what
    /// this gave refuses every call.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Error, key};
    /// # #[derive(Entity)] struct Tenant {}
    /// # #[derive(Entity)] struct User {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.transaction(async |tx| {
    ///     tx.insert(&key!(Tenant, "acme"), Tenant {})?;
    ///     tx.namespace("acme")?.insert(&key!(User, "ada"), User {})
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    pub fn namespace(&self, name: &str) -> Result<Self> {
        self.through(self.db.namespace(name)?)
    }

    /// Like [`namespace`](Self::namespace), for the default one.
    ///
    /// It fails with [`WrongPartition`](crate::ErrorKind::WrongPartition) if the builder made a
    /// namespace mandatory.
    pub fn default_namespace(&self) -> Result<Self> {
        self.through(self.db.default_namespace()?)
    }

    fn through(&self, db: Datastore) -> Result<Self> {
        let mut by_namespace = self.scope.writes.lock();
        let by_namespace = by_namespace.as_mut().ok_or_else(transaction_ended)?;
        let writes = by_namespace.entry(db.namespace_name().to_owned());
        let writes = writes.or_insert_with(|| Arc::new(db.writes())).clone();
        Ok(Self { writes, scope: self.scope.clone() })
    }

    /// Runs `callback` once this attempt has committed, and before the transaction returns.
    ///
    /// Callbacks run in order, outside the transaction. Those of an attempt that is rolled back or
    /// run again are dropped. So are those of a commit whose outcome is unknown, or whose future is
    /// dropped. One that panics stops neither the others nor the transaction's `Ok`.
    pub fn after_commit(&self, callback: impl FnOnce() + Send + 'static) {
        self.scope.callbacks.lock().push(Box::new(callback));
    }

    pub(super) fn run_callbacks(&self) {
        let callbacks = std::mem::take(&mut *self.scope.callbacks.lock());
        for callback in callbacks {
            if catch_unwind(AssertUnwindSafe(callback)).is_err() {
                tracing::error!("an `after_commit` callback panicked; its transaction is stored");
            }
        }
    }

    /// Takes the writes of every namespace, which accept no more from here on.
    pub(super) async fn prepare_commit(&self, call: &Call) -> Result<PreparedCommit> {
        let namespaces = self.scope.writes.lock().take().unwrap_or_default();
        let entries: Vec<_> = namespaces.values().map(|writes| writes.take_entries()).collect();
        let mut commit = PreparedCommit::default();
        for (writes, mut entries) in namespaces.into_values().zip(entries) {
            let call = &Call { options: writes.db.options.clone(), ..call.clone() };
            let receivers = RevisionReceivers::of(&entries);
            writes.resolve_transforms(&mut entries, call).await?;
            let mut mutations = writes.finish(entries, call).await?;
            commit.receivers.extend(receivers.in_order_of(&mutations));
            if !Arc::ptr_eq(&writes, &self.writes) {
                for mutation in &mut mutations {
                    mutation.key.tie_to(writes.db.partition().clone(), Tie::Absolute);
                }
            }
            commit.mutations.extend(mutations);
        }
        check_size(&commit.mutations).map(|()| commit)
    }
}

impl Datastore {
    /// The handle on the namespace of one of a transaction's mutations.
    pub(super) fn at_home_of(&self, key: &RawKey) -> Self {
        match key.absolute_home() {
            Some(home) => self.with(|options| options.partition = Arc::new(home.clone())),
            None => self.clone(),
        }
    }
}
