//! Deletes an entity together with its descendants.

use super::query::Descendants;
use super::{Datastore, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Entity, Key};
use crate::rpc::commit::WRITES_PER_COMMIT;
use crate::rpc::session::View;

/// How many stored descendants a transaction deletes. Even the longest keys then fit in a commit.
const MAX_IN_TRANSACTION: usize = 1_000;
/// How often a tree is gone through while others add to it.
const MAX_PASSES: usize = 10;

impl Datastore {
    /// Deletes the entity and everything below it, of any kind and at any depth. It returns how
    /// many descendants that was.
    ///
    /// It is not atomic. The root goes last, once no descendant is found, so after a failure it is
    /// still there and the call can be repeated. If some were deleted by then, the error is
    /// [`PartlyStored`](ErrorKind::PartlyStored). Each batch of 500 has the time of one call.
    ///
    /// A child that is written afterwards stays, unless its writer reads the parent in the same
    /// transaction. For all or nothing, use [`Transaction::delete_tree`].
    pub async fn delete_tree<T: Entity>(&self, root: &Key<T>) -> Result<u64> {
        let mut deleted = 0;
        let whole = async {
            self.check_direct_write()?;
            self.delete_descendants(root, &mut deleted).await?;
            self.delete(root).await
        };
        match self.traced("delete_tree", T::KIND, whole).await {
            Ok(()) => Ok(deleted),
            Err(error) if deleted == 0 || error.kind() == ErrorKind::OutcomeUnknown => Err(error),
            Err(error) => Err(error
                .with_kind(ErrorKind::PartlyStored)
                .context(format_args!("after {deleted} descendants were deleted"))),
        }
    }

    async fn delete_descendants<T>(&self, root: &Key<T>, deleted: &mut u64) -> Result<()> {
        for _ in 0..MAX_PASSES {
            let before = *deleted;
            let mut descendants = Descendants::of(root, self)?;
            loop {
                let call = self.call("page", "");
                let keys = call.end(descendants.next(WRITES_PER_COMMIT, &call).await)?;
                if keys.is_empty() {
                    break;
                }
                self.delete_all(&keys).await?;
                *deleted += keys.len() as u64;
            }
            if *deleted == before {
                return Ok(());
            }
        }
        let message = "the tree gains descendants as fast as they are deleted";
        Err(Error::new(ErrorKind::Contention, message).with_key(&root.raw))
    }
}

impl Transaction {
    /// Deletes the entity and everything below it, also what this transaction has written there.
    /// It returns how many descendants that is.
    ///
    /// A tree with more than 1,000 stored descendants is
    /// [`InvalidValue`](ErrorKind::InvalidValue), and then this call deletes nothing.
    pub async fn delete_tree<T: Entity>(&self, root: &Key<T>) -> Result<u64> {
        let call = self.db.call("delete_tree", T::KIND);
        let deleted = async {
            self.db.check_not_read_only()?;
            // The Firestore emulator fails a query without a kind in a transaction, or hangs.
            let db = if self.db.is_emulator() {
                self.db.outside_transaction().with(|options| options.view = View::Latest)
            } else {
                self.db.clone()
            };
            let stored = Descendants::of(root, &db)?.next(MAX_IN_TRANSACTION + 1, &call).await?;
            if stored.len() > MAX_IN_TRANSACTION {
                let message = format!(
                    "the tree has more than {MAX_IN_TRANSACTION} descendants, which is the limit \
                     in a transaction: use `delete_tree` on a handle"
                );
                return Err(Error::invalid_value(message).with_key(&root.raw));
            }
            let descendants = self.as_written_below(&root.raw, stored);
            self.delete_all(&descendants)?;
            self.delete(root)?;
            Ok(descendants.len() as u64)
        };
        call.end(deleted.await)
    }
}
