//! Moves chosen users ahead of the cohort.

use super::mapping::{KeyPair, Side};
use super::route::Source;
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::{Query, Transaction};
use crate::error::{Error, Result};
use crate::jobs::checkpoint::hashed_key;
use crate::jobs::context::JobContext;
use crate::jobs::{Job, Scan, Summary};
use crate::model::Key;
use crate::{Entity, Property};

/// How far [`Migration::move_users`] has come with one user.
#[derive(Property, Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[datastore(rename_all = "snake_case")]
pub enum UserStatus {
    /// The user has been in no group. The cohort may have moved their entities all the same.
    NotStarted,
    /// The user's writes move their entities, and some may be left.
    Moving,
    /// All of the user's entities have moved.
    Moved,
}

#[derive(Entity)]
#[datastore(kind = "TypedDatastoreMigrationUser")]
struct UserEntry {
    #[datastore(index)]
    migration: String,
    status: UserStatus,
}

impl<M: Mapping> Migration<M> {
    /// A job that moves a small group of users under parallel reads, whatever the cohort is.
    ///
    /// `users` are named as [`Mapping::user`] names them, and `find` narrows a query to one that
    /// finds all old entities of one. What else it finds stays. Starting a group rules out a
    /// rollback. A user with an entity that cannot move stays [`Moving`](UserStatus::Moving), as
    /// after a crash, and the job ends as [`Incomplete`](crate::ErrorKind::Incomplete).
    pub fn move_users(
        &self,
        users: impl IntoIterator<Item = impl ToString>,
        find: impl Fn(Query<M::Old>, &str) -> Query<M::Old>,
    ) -> Job<Scan<'static>> {
        let with_query = |user: String| (find(self.db.query(), &user), user);
        let users = users.into_iter().map(|user| with_query(user.to_string()));
        let this = self.clone();
        let users = Vec::from_iter(users);
        Job::new(
            &self.db,
            |context| async move { this.move_group(context.writable()?, users).await },
        )
    }

    /// What [`move_users`](Self::move_users) has done for this user.
    ///
    /// It fails [as any call can](crate::Datastore#errors).
    pub async fn user_status(&self, user: &str) -> Result<UserStatus> {
        let found = self.db.get(&self.user_key(user)).await?;
        Ok(found.map_or(UserStatus::NotStarted, |user| user.status))
    }

    /// Whether each entity's user has been in a group.
    pub(super) async fn have_status(
        &self,
        source: Source<'_>,
        pairs: &[&KeyPair<M>],
    ) -> Result<Vec<bool>> {
        let keys = pairs.iter().map(|pair| self.user_key(&self.mapping.user(&pair.old)));
        let found = source.get_all(keys.collect()).await?;
        Ok(found.iter().map(Option::is_some).collect())
    }

    async fn move_group(
        &self,
        context: &JobContext,
        users: Vec<(Query<M::Old>, String)>,
    ) -> Result<Summary> {
        require_moves(&self.state_for(context).await?)?;
        if users.iter().any(|(query, _)| query.spec().limit.is_some()) {
            return Err(Error::misuse("a query with a limit may miss some of a user's entities"));
        }
        let mut all = Summary::default();
        for (query, user) in users {
            // From this commit on the user gains no old entity, so the query finds all there are.
            context.with_retries(|| self.raise_status(&user, UserStatus::Moving)).await?;
            let summary = self.move_user(context, query.keys(), &user).await?;
            if summary.failed == 0 {
                context.with_retries(|| self.raise_status(&user, UserStatus::Moved)).await?;
            }
            all.add(summary);
        }
        context.tracker.finish();
        all.require_complete()
    }

    async fn move_user(
        &self,
        context: &JobContext,
        query: Query<M::Old, Key<M::Old>>,
        user: &str,
    ) -> Result<Summary> {
        let mut summary = Summary::default();
        let mut token = None;
        loop {
            let page = context
                .with_retries(|| query.bounded_page(context.next_batch_size(), token.as_ref()))
                .await?;
            let keys = page.items.iter().filter(|key| {
                self.side_of(&key.untyped()) == Side::Old && self.mapping.user(key) == user
            });
            let keys: Vec<_> = keys.map(Key::untyped).collect();
            let rows = keys.len();
            context.admit(rows).await;
            summary.add(self.reconcile_all(context, keys, &require_moves).await?);
            context.tracker.advance(rows);
            let Some(next) = page.next else { return Ok(summary) };
            token = Some(next);
        }
    }

    async fn raise_status(&self, user: &str, status: UserStatus) -> Result<()> {
        let key = self.user_key(user);
        let raise = async |tx: &Transaction| {
            let state = self.state_in(tx).await?;
            require_moves(&state)?;
            if !state.groups {
                self.replica
                    .update_in(tx, |state| {
                        state.groups = true;
                        state.moved = true;
                    })
                    .await?;
            }
            match tx.get(&key).await? {
                Some(found) if found.status >= status => Ok(()),
                _ => tx.put(&key, &UserEntry { migration: self.name.to_string(), status }),
            }
        };
        self.db.transaction(raise).await
    }

    fn user_key(&self, user: &str) -> Key<UserEntry> {
        hashed_key([&self.name, user])
    }
}

fn require_moves(state: &MigrationState) -> Result<()> {
    match state.phase {
        Phase::ParallelReads | Phase::NewOnly => Ok(()),
        phase => {
            Err(Error::misuse(format!("users move under parallel reads, and this is {phase:?}")))
        }
    }
}
