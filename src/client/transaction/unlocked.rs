//! Reads in a transaction that take no lock, for the library's own entities.
//!
//! Transactions that each lock an entity and then write it deadlock. So counters and replicas read
//! outside the transaction, and write under a version check. If that fails, the closure runs again.

use super::Transaction;
use super::commit::AttemptFailure;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::{Entity, Key, Stored};
use crate::rpc::call::Call;
use crate::rpc::locks::LockTarget;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::retry::{is_lost_race, kept_losing};
use crate::rpc::session::{Session, View};
use crate::wire::key::RawKey;

impl Transaction {
    /// Like [`get`](Self::get), but nothing guards the result. A write that depends on it must be
    /// an insert, or name its version.
    pub(crate) async fn get_unlocked<T: Entity>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        let db = &self.db;
        let target = LockTarget::entity(db.partition(), &key.raw);
        let is_written = self.buffer.lock().pending(&key.raw)?.is_some();
        match &db.options.view {
            View::Transaction(session) if !is_written && !session.has_locked(target) => {
                session.note_unlocked_read(target);
                let call = db.call("get", T::KIND);
                let found = async {
                    session.come_after_dropped(&[target]).await?;
                    let keys = std::slice::from_ref(key);
                    let mut found = db.look_up(&call, keys, &View::Latest).await?;
                    db.decode(key, found.next().transpose()?.flatten())
                };
                call.end(found.await)
            }
            _ => self.get(key).await,
        }
    }
}

/// The conditions that the user put on a commit which has some of the library's too.
pub(super) struct UsersConditions(Vec<(RawKey, Condition)>);

impl UsersConditions {
    /// `None` if the library has none among `mutations`.
    pub fn among(db: &Datastore, session: &Session, mutations: &[Mutation]) -> Option<Self> {
        let conditional = mutations.iter().filter(|it| it.condition != Condition::None);
        let (ours, users): (Vec<_>, Vec<_>) = conditional
            .partition(|it| session.has_read_unlocked(LockTarget::entity(db.partition(), &it.key)));
        let users = users.iter().map(|it| (it.key.clone(), it.condition));
        (!ours.is_empty()).then(|| Self(users.collect()))
    }

    /// What a failed commit comes to. The service does not say whose condition was not met.
    pub async fn judge(
        self,
        db: &Datastore,
        call: &Call,
        failure: AttemptFailure,
    ) -> AttemptFailure {
        match failure {
            AttemptFailure::Final(error) if is_lost_race(&error) => {
                match self.check(db, call).await {
                    Ok(()) => AttemptFailure::Rerun(kept_losing(error)),
                    Err(unmet) => AttemptFailure::Final(unmet),
                }
            }
            failure => failure,
        }
    }

    async fn check(self, db: &Datastore, call: &Call) -> Result<()> {
        for together in self.0.chunk_by(|a, b| a.0.absolute_home() == b.0.absolute_home()) {
            let (keys, conditions): (Vec<_>, Vec<_>) = together.iter().cloned().unzip();
            let db = db.at_home_of(&keys[0]);
            let call = Call { options: db.options.clone(), ..call.clone() };
            let found = db.look_up(&call, &keys, &View::Latest).await?;
            for ((key, condition), found) in keys.iter().zip(conditions).zip(found) {
                if !condition.holds_for(found?.map(|found| found.revision().version)) {
                    return Err(condition.unmet().with_key(key));
                }
            }
        }
        Ok(())
    }
}
