//! What one attempt at a transaction gathers: the writes to each namespace, and what is to run
//! after the commit.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::buffer::{BufferedWrite, RevisionReceivers, transaction_ended};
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
    /// The writes to the namespace that it began in.
    first: Arc<Writes>,
    /// Those to the others, by name. It is `None` once the commit has taken them.
    others: Mutex<Option<BTreeMap<String, Arc<Writes>>>>,
    callbacks: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

/// The mutations of all namespaces, and beside each the value that waits for its version.
pub(super) struct PreparedCommit {
    /// Those outside the transaction's first namespace have absolute keys.
    pub mutations: Vec<Mutation>,
    pub receivers: Vec<Option<RevisionReceiver>>,
}

impl Transaction {
    /// `db` reads through the attempt's session.
    pub(super) fn new(db: &Datastore) -> Self {
        let writes = Arc::new(db.writes());
        let others = Mutex::new(Some(BTreeMap::new()));
        let scope = Scope { first: writes.clone(), others, callbacks: Mutex::default() };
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
        let Scope { first, others, .. } = &*self.scope;
        let mut others = others.lock();
        let others = others.as_mut().ok_or_else(transaction_ended)?;
        let writes = match db.namespace_name() {
            name if name == first.db.namespace_name() => first,
            name => others.entry(name.to_owned()).or_insert_with(|| Arc::new(db.writes())),
        };
        Ok(Self { writes: writes.clone(), scope: self.scope.clone() })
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
        let others = self.scope.others.lock().take().unwrap_or_default();
        let entries = self.scope.first.take_entries();
        let others = Vec::from_iter(others.into_values().map(|it| (it.take_entries(), it)));
        let mut commit = self.scope.first.prepare(entries, call).await?;
        for (entries, writes) in others {
            let mut more = Box::pin(writes.prepare(entries, call)).await?;
            for mutation in &mut more.mutations {
                mutation.key.tie_to(writes.db.partition().clone(), Tie::Absolute);
            }
            commit.mutations.extend(more.mutations);
            commit.receivers.extend(more.receivers);
        }
        check_size(&commit.mutations).map(|()| commit)
    }
}

impl Writes {
    async fn prepare(
        &self,
        mut entries: Vec<BufferedWrite>,
        call: &Call,
    ) -> Result<PreparedCommit> {
        let call = &Call { options: self.db.options.clone(), ..call.clone() };
        if entries.iter().any(|entry| !entry.transforms.is_empty()) {
            Box::pin(self.resolve_transforms(&mut entries, call)).await?;
        }
        let receivers = RevisionReceivers::of(&entries);
        let mutations = self.finish(entries, call).await?;
        Ok(PreparedCommit { receivers: receivers.in_order_of(&mutations), mutations })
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
