//! Queries, which go to whichever side has every entity.

use std::fmt;

use super::mapping::{Side, has_one_kind};
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::Query;
use crate::error::{Error, Result};
use crate::model::{Entity, Key, Record, Stored};
use crate::query::token::{Position, TokenSeal, invalid_token};
use crate::query::{Page, PageToken};

/// One question, put to each model; see [`Migration::query`].
#[must_use = "a query does nothing until it is run"]
pub struct MigrationQuery<M: Mapping> {
    pub(super) migration: Migration<M>,
    pub(super) old: Query<M::Old>,
    pub(super) new: Query<M::New>,
}

pub(super) type KeyAndValue<T> = (Key<T>, T);

/// Whether the kind that a query reads also holds entities of the other side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KindHolds {
    OneSide,
    BothSides,
}

impl<M: Mapping> Migration<M> {
    /// A query, written once for each model. Each run goes to the side that has every entity: the
    /// old one until moves begin, and then the new one.
    pub fn query(
        &self,
        old: impl FnOnce(Query<M::Old>) -> Query<M::Old>,
        new: impl FnOnce(Query<M::New>) -> Query<M::New>,
    ) -> MigrationQuery<M> {
        let old = old(self.db.query());
        let new = new(self.db.query());
        MigrationQuery { migration: self.clone(), old, new }
    }
}

impl<M: Mapping> MigrationQuery<M> {
    /// Up to `size` values with their new keys, as [`Query::page`] gives them.
    ///
    /// A token from before moves began is [`InvalidPageToken`](crate::ErrorKind::InvalidPageToken)
    /// after it. While one kind holds both key schemes, a page can be short or empty without being
    /// the last, and a query with a limit or `distinct` is refused.
    pub async fn page(
        &self,
        size: usize,
        token: Option<&PageToken>,
    ) -> Result<Page<KeyAndValue<M::New>>> {
        let Page { items, next, previous } = self.fallible_page(size, token).await?;
        Ok(Page { items: items.into_iter().collect::<Result<_>>()?, next, previous })
    }

    /// Like [`page`](Self::page), but a row that does not decode or convert fails only itself.
    pub async fn fallible_page(
        &self,
        size: usize,
        token: Option<&PageToken>,
    ) -> Result<Page<Result<KeyAndValue<M::New>>>> {
        let read = |side, holds| async move {
            match side {
                Side::Old => {
                    self.read(&self.old, side, holds, size, token, |old| {
                        self.migration.row_of(&old)
                    })
                    .await
                }
                Side::New => {
                    let row = |new: Stored<M::New>| Ok((new.key().clone(), new.into_inner()));
                    self.read(&self.new, side, holds, size, token, row).await
                }
            }
        };
        self.on_complete_side(read).await
    }

    /// How many entities match. It is refused while one kind holds both key schemes.
    pub async fn count(&self) -> Result<u64> {
        let count = |side, holds| async move {
            match side {
                _ if holds == KindHolds::BothSides => Err(mixed("a count")),
                Side::Old => self.old.count().await,
                Side::New => self.new.count().await,
            }
        };
        self.on_complete_side(count).await
    }

    /// Calls `run` with the side to read, and whether the other side's entities are in its kind.
    async fn on_complete_side<T, F>(&self, run: impl Fn(Side, KindHolds) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.migration.is_finished() {
            return run(Side::New, KindHolds::OneSide).await;
        }
        let mut state = self.migration.state().await?;
        while !state.moved {
            let result = run(Side::Old, kind_holds::<M>(&state)).await;
            // The answer holds only if nothing began to change the old side while it was read.
            let before = std::mem::replace(&mut state, self.migration.state().await?);
            if !state.moved && state.generation == before.generation {
                return result;
            }
        }
        state.require_complete()?;
        run(Side::New, kind_holds::<M>(&state)).await
    }

    async fn read<T: Entity>(
        &self,
        query: &Query<T>,
        side: Side,
        holds: KindHolds,
        size: usize,
        token: Option<&PageToken>,
        row: impl Fn(Stored<T>) -> Result<(Key<M::New>, M::New)>,
    ) -> Result<Page<Result<KeyAndValue<M::New>>>> {
        if holds == KindHolds::BothSides
            && (query.spec().limit.is_some() || !query.spec().distinct.is_empty())
        {
            return Err(mixed("a limit or `distinct`"));
        }
        let seal = self.migration.db.token_seal();
        let token = token.map(|token| unwrap_token(seal, side, token)).transpose()?;
        let page = query.clone().fallible().page(size, token.as_ref()).await?;
        let is_own = |key: &Key<Record>| self.migration.side_of(key) == side;
        let found = page.items.into_iter().filter(|found| match found {
            _ if holds == KindHolds::OneSide => true,
            Ok(stored) => is_own(&stored.key().untyped()),
            Err(error) => error.key().is_none_or(is_own),
        });
        let items = found.map(|found| found.and_then(&row)).collect();
        let wrap =
            |token: Option<PageToken>| token.map(|it| wrap_token(seal, side, &it)).transpose();
        Ok(Page { items, next: wrap(page.next)?, previous: wrap(page.previous)? })
    }
}

impl MigrationState {
    /// Release 0.1.0 let moves begin before every entity had a copy.
    pub fn require_complete(&self) -> Result<()> {
        if self.complete {
            return Ok(());
        }
        Err(Error::invalid_query(
            "some entities have moved and others may have no copy, so neither side can answer a \
             query: finish `backfill`, and `verify`",
        ))
    }
}

fn kind_holds<M: Mapping>(state: &MigrationState) -> KindHolds {
    let has_both = match state.phase {
        Phase::OldOnly => state.rolled_back,
        Phase::DualWrites | Phase::ParallelReads => true,
        Phase::NewOnly => false,
    };
    if has_one_kind::<M>() && has_both { KindHolds::BothSides } else { KindHolds::OneSide }
}

pub(super) fn mixed(what: &str) -> Error {
    Error::invalid_query(format!(
        "the kind holds entities under both key schemes, so {what} would be wrong"
    ))
}

/// Ties a token to its side. If the sides share a kind, the two queries can be equal, and would
/// otherwise accept each other's tokens.
fn wrap_token(seal: &TokenSeal, side: Side, token: &PageToken) -> Result<PageToken> {
    let position = Position { cursors: vec![token.to_string().into()], ..Position::default() };
    seal.seal(side.name().as_bytes(), &position)
}

fn unwrap_token(seal: &TokenSeal, side: Side, token: &PageToken) -> Result<PageToken> {
    let inner =
        seal.open(side.name().as_bytes(), token)?.cursors.pop().ok_or_else(invalid_token)?;
    str::from_utf8(&inner).map_err(|_| invalid_token())?.parse()
}

impl<M: Mapping> Clone for MigrationQuery<M> {
    fn clone(&self) -> Self {
        Self { migration: self.migration.clone(), old: self.old.clone(), new: self.new.clone() }
    }
}

impl<M: Mapping> fmt::Debug for MigrationQuery<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MigrationQuery").field("old", &self.old).field("new", &self.new).finish()
    }
}
