//! The query that users build.

use std::fmt;
use std::marker::PhantomData;

use super::cursor::Runner;
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::form::rules;
use crate::model::key::secret::is_secret_kind;
use crate::model::{Entity, Key, Kind, Property, Record, Stored};
use crate::query::field::require;
use crate::query::index::Indexes;
use crate::query::markers::PlainIndex;
use crate::query::plan::{Plan, Select, Spec};
use crate::query::row::as_read;
use crate::query::{Field, IntoFilter, Order, Projection, Row};
use crate::rpc::call::Call;
use crate::rpc::session::View;
use crate::rpc::telemetry::Subject;

/// A query on the model `T`, whose rows are `R`s.
///
/// It is a plain value that owns its handle. Nothing is sent until [`page`](Self::page),
/// [`fetch`](Self::fetch), [`stream`](Self::stream), [`first`](Self::first) or an aggregation runs
/// it, and it can be run again. There is no offset and no way to fetch everything at once.
///
/// ```
/// use typed_datastore::{Datastore, Entity};
///
/// #[derive(Entity)]
/// struct Task {
///     #[datastore(index)]
///     done: bool,
///     #[datastore(index)]
///     priority: u8,
/// }
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = Datastore::in_memory();
/// db.create_all((0..3).map(|priority| Task { done: false, priority })).await?;
///
/// let f = Task::fields();
/// let open = db.query::<Task>().filter(f.done().eq(false)).order(f.priority().desc());
/// let page = open.page(2, None).await?;
/// assert_eq!(page.items[0].priority, 2);
/// assert_eq!(open.page(2, page.next.as_ref()).await?.items.len(), 1);
/// # Ok(()) }
/// ```
#[must_use = "a query does nothing until it is run"]
pub struct Query<T, R = Stored<T>> {
    pub(super) db: Datastore,
    pub(super) spec: Spec,
    pub(super) allows_incomplete: bool,
    /// The first mistake in building it, which every run reports.
    mistake: Option<Error>,
    types: PhantomData<fn() -> (T, R)>,
}

/// Never implemented, so that `offset` explains itself.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "queries have no offset, because the service reads and bills every row that one skips",
    label = "use a page token",
    note = "call `page(size, token)`, and pass each page's `next` to the following call"
)]
pub trait Offset {}

impl Datastore {
    /// A query for all entities of a model. For [`Record`], that is those of every kind, which
    /// can only be filtered by key and ancestor.
    pub fn query<T: Entity>(&self) -> Query<T> {
        let mut query = self.query_kind(T::KIND);
        query.spec.fields = T::FIELDS;
        query
    }

    /// A query for all entities of a kind, as [`Record`]s. Filter it with [`Record::field`].
    pub fn records(&self, kind: &Kind) -> Query<Record> {
        self.query_kind(kind.as_str())
    }

    pub(in crate::client) fn query_kind<T, R>(&self, kind: &str) -> Query<T, R> {
        let spec = Spec { kind: kind.to_owned(), ..Spec::default() };
        Query {
            db: self.clone(),
            spec,
            allows_incomplete: false,
            mistake: None,
            types: PhantomData,
        }
    }
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// Keeps only what `filter` matches, as well as any earlier filters. `None` changes nothing,
    /// except that [`delete`](Query::delete) refuses the query.
    pub fn filter(mut self, filter: impl IntoFilter<T>) -> Self {
        let filter = filter.into_filter();
        self.spec.has_blank_filter |= filter.has_blank;
        let added = filter.node.map(|node| self.spec.filters.push(node));
        self.noting(added)
    }

    /// Sorts by `order`, after any earlier orders. With none, the order is unspecified but stable.
    pub fn order(mut self, order: Order<T>) -> Self {
        let added = order.target.map(|target| self.spec.orders.push((target, order.direction)));
        self.noting(added)
    }

    /// Keeps only the entities at or below `key`, at any depth.
    pub fn ancestor<A>(mut self, key: &Key<A>) -> Self {
        let first = self.spec.ancestor.replace(key.raw.clone()).is_none();
        self.noting(
            first.then_some(()).ok_or_else(|| Error::invalid_query("a query has one ancestor")),
        )
    }

    /// Keeps only the first row for each value of `field`, or of all the fields so named. They must
    /// come first among the sort orders.
    pub fn distinct<V: Property, I: PlainIndex>(mut self, field: Field<T, V, I>) -> Self {
        require!(comparable, V);
        if !self.spec.distinct.iter().any(|known| known.name == field.path.name) {
            self.spec.distinct.push(field.path);
        }
        self
    }

    /// Stops after `rows` rows in all, over every page.
    pub fn limit(mut self, rows: u64) -> Self {
        self.spec.limit = Some(rows);
        self
    }

    /// Gives each page a token for the [`previous`](crate::Page::previous) one.
    ///
    /// Going back sorts by descending key, which needs a composite index unless the order is a
    /// sharded one. It rules out a limit, `distinct`, and an order or a range on a list.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity, Debug, PartialEq)] struct Task { #[datastore(index)] points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all((0..5).map(|points| Task { points })).await?;
    /// let tasks = db.query::<Task>().order(Task::fields().points().desc()).reversible();
    /// let first = tasks.page(2, None).await?;
    /// let second = tasks.page(2, first.next.as_ref()).await?;
    /// assert_eq!(tasks.page(2, second.previous.as_ref()).await?.items, first.items);
    /// # Ok(()) }
    /// ```
    pub fn reversible(mut self) -> Self {
        self.spec.is_reversible = true;
        self
    }

    /// Includes entities whose `expires` time has passed. Keys, projections and aggregations
    /// cannot see that time, so on such a model they need this.
    pub fn including_expired(self) -> Self {
        Self { db: self.db.including_expired(), ..self }
    }

    /// Runs the query even if an index that it needs is [not ready](crate::ErrorKind::IndexNotReady).
    /// It then misses the entities that lack that index.
    pub fn allow_incomplete(self) -> Self {
        Self { allows_incomplete: true, ..self }
    }

    #[doc(hidden)]
    pub fn offset<N: Offset>(self, _: N) -> Self {
        self
    }

    /// Returns only keys. That is billed as one read for each batch, not for each row.
    pub fn keys(self) -> Query<T, Key<T>> {
        self.returning()
    }

    /// Returns only the fields of `P`, from the index. That is billed as [`keys`](Self::keys) is.
    ///
    /// Whole entities are read, and billed, where the index alone would not give the right rows: on
    /// a sharded or scoped index, in a query that the client merges or checks, in key order, if one
    /// of the fields has an `is_in` or an equality inside an `or`, and if the model has `after_read`.
    pub fn project<P: Projection<Entity = T>>(self) -> Query<T, P> {
        self.returning()
    }

    /// Returns each row as a `Result`, so that one that does not decode fails only itself and not
    /// its page.
    pub fn fallible(self) -> Query<T, Result<R>> {
        self.returning()
    }

    /// The composite indexes that this query needs in `index.yaml`. Those of a field with an `alias`
    /// are listed under its old name too.
    ///
    /// It sends nothing, and fails with [`InvalidQuery`](crate::ErrorKind::InvalidQuery) if the
    /// query cannot be run.
    pub fn indexes(&self) -> Result<Indexes> {
        self.checked_spec()?.indexes(R::select(), self.db.partition())
    }

    fn noting(mut self, step: Result<()>) -> Self {
        self.mistake = self.mistake.or(step.err());
        self
    }

    pub(crate) fn returning<S>(self) -> Query<T, S> {
        Query {
            db: self.db,
            spec: self.spec,
            allows_incomplete: self.allows_incomplete,
            mistake: self.mistake,
            types: PhantomData,
        }
    }

    /// It fails with the first mistake that was made in building the query.
    fn checked_spec(&self) -> Result<&Spec> {
        self.mistake.clone().map_or(Ok(&self.spec), Err)
    }

    pub(super) fn plan(&self, select: Select) -> Result<Plan> {
        self.checked_spec()?.plan(select, self.db.partition())
    }

    /// Checks that the query can run here and now, and plans it.
    pub(super) fn runner(&self, select: Select) -> Result<(Runner, Plan)> {
        self.db.check_usable()?;
        self.db.check_no_escape()?;
        if let View::Transaction(session) = &self.db.options.view {
            session.check_unwritten(self.db.partition(), &self.spec.kind)?;
        }
        let sees_expiry = matches!(select, Select::Entities | Select::CheckedEntities)
            && self.spec.distinct.is_empty();
        if T::SCHEMA.expires.is_some() && !sees_expiry && !self.db.options.include_expired {
            return Err(Error::invalid_query(
                "keys, projections, `distinct` and aggregations cannot leave out expired entities: \
                 add `including_expired()`, or read whole entities",
            ));
        }
        let secret = T::SCHEMA.secret
            || is_secret_kind(&self.spec.kind)
            || self.spec.ancestor.as_ref().is_some_and(|key| key.secret);
        let checks_as_read = matches!(select, Select::CheckedEntities);
        let runner = Runner {
            db: self.db.clone(),
            secret,
            names_secret: self.spec.names_secret(),
            is_expired: Datastore::is_expired::<T>,
            as_read: T::SCHEMA.after_read.filter(|_| checks_as_read).map(|_| as_read::<T> as _),
            basis: None,
            is_limited: self.spec.limit.is_some(),
        };
        Ok((runner, self.plan(select)?))
    }

    /// Starts a call that runs this query.
    pub(super) fn call(&self, operation: &'static str) -> Call {
        let Self { db, spec, .. } = self;
        db.start(Subject { operation, kind: &spec.kind, model_kind: T::KIND, query: Some(spec) })
    }
}

impl<T, R> Clone for Query<T, R> {
    fn clone(&self) -> Self {
        Self {
            db: self.db.clone(),
            spec: self.spec.clone(),
            allows_incomplete: self.allows_incomplete,
            mistake: self.mistake.clone(),
            types: PhantomData,
        }
    }
}

/// Shows no operands, which are users' data.
impl<T, R> fmt::Debug for Query<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query").field("kind", &self.spec.kind).finish_non_exhaustive()
    }
}
