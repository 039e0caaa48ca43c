//! Runs a query on indexes that its kind's catalog says are complete.

use std::borrow::Cow;
use std::sync::Arc;

use super::Query;
use super::cursor::Runner;
use crate::catalog::entry::{Catalog, EntryForm};
use crate::catalog::view::{ModelView, StoredCatalog};
use crate::client::Datastore;
use crate::client::catalogs::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Entity;
use crate::model::description::Model;
use crate::query::Row;
use crate::query::plan::{Plan, Select, Spec, indexes_read};
use crate::rpc::call::Call;
use crate::rpc::session::View;
use crate::wire::time::Micros;

/// One way to run a query.
pub(super) struct QueryForm<'a> {
    pub spec: Cow<'a, Spec>,
    pub runner: Runner,
    pub plan: Plan,
}

/// The catalog that a plan was chosen by.
#[derive(Clone)]
pub(super) struct PlanBasis {
    kind: Arc<str>,
    view: Arc<ModelView>,
}

impl PlanBasis {
    /// Whether the service's index on `property` holds what the model reads.
    pub fn can_read(&self, property: &str, db: &Datastore) -> bool {
        self.view.ready_at(db.snapshot_time()).is_none_or(|ready| ready.is_exact(property))
    }

    /// Refuses a request of a query that has gone on for so long that its index is being dropped.
    pub async fn check(&self, query: &crate::pb::Query, db: &Datastore, call: &Call) -> Result<()> {
        let view = db.model_view(&self.kind, self.view.model, Purpose::Use, call).await?;
        let has_changed = !Arc::ptr_eq(&view, &self.view) && view.stored != self.view.stored;
        let Some(ready) = view.ready_at(db.snapshot_time()).filter(|_| has_changed) else {
            return Ok(());
        };
        let was_listed = |index: &str| self.view.ready_at(None).is_some_and(|it| it.lists(index));
        let is_gone =
            |index: &String| !ready.allows(index) || (was_listed(index) && !ready.lists(index));
        match indexes_read(query).into_iter().find(is_gone) {
            Some(index) => Err(ready.not_ready(&self.kind, &index)),
            None => Ok(()),
        }
    }
}

impl Datastore {
    /// The past time at which this handle reads, if it does.
    fn snapshot_time(&self) -> Option<Micros> {
        match &self.options.view {
            View::Transaction(session) => self.options.read_time.or(session.snapshot_time()),
            _ => self.options.read_time,
        }
    }
}

/// Whether another form of the query may do better.
fn is_of_one_form(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::MissingIndex | ErrorKind::IndexNotReady | ErrorKind::InvalidPageToken
    )
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// Runs the query as it is declared if the indexes for that are ready, and otherwise on others.
    ///
    /// A page token fits only the form that gave it, so that one is found by trying each.
    pub(super) async fn in_ready_form<'a, O, F>(
        &'a self,
        select: Select,
        call: &Call,
        run: impl Fn(QueryForm<'a>) -> F,
    ) -> Result<O>
    where
        F: Future<Output = Result<O>>,
    {
        let mut search = self.form_search(select)?;
        loop {
            match run(search.next(call).await?).await {
                Err(error) => search.note_failure(error)?,
                outcome => return outcome,
            }
        }
    }

    /// The same query, declared on each index that is ready for it.
    pub(crate) async fn in_each_form(&self) -> Result<Vec<Self>> {
        let search = self.form_search(R::select())?;
        let call = self.db.call_on_kind("indexes", &self.spec.kind);
        let view = call.end(search.model_view(Purpose::Use, &call).await)?;
        let with_spec = |(spec, _)| {
            let mut query = self.clone();
            query.spec = spec;
            query
        };
        Ok(search.forms(&view).into_iter().flatten().map(with_spec).collect())
    }

    fn form_search(&self, select: Select) -> Result<FormSearch<'_>> {
        let (runner, plan) = self.runner(select.clone())?;
        Ok(FormSearch {
            spec: &self.spec,
            model: Model::of::<T>(),
            allows_incomplete: self.allows_incomplete,
            select,
            runner,
            stage: Stage::Start(Box::new(plan)),
            tried: Vec::new(),
            failure: None,
            unready: None,
        })
    }
}

/// Gives the forms of a query one by one, until one runs.
struct FormSearch<'a> {
    spec: &'a Spec,
    model: &'static Model,
    allows_incomplete: bool,
    select: Select,
    runner: Runner,
    stage: Stage,
    /// The fingerprints of the plans that were given.
    tried: Vec<[u8; 32]>,
    /// Why a form that was run failed.
    failure: Option<Error>,
    /// Why a form could not be run.
    unready: Option<Error>,
}

enum Stage {
    /// With the plan of the declared form.
    Start(Box<Plan>),
    /// The declared form was given, since the model and this catalog agree.
    Declared(Arc<ModelView>),
    /// It goes through the forms of the catalog that the client held.
    Held(Arc<ModelView>),
    /// The same, for a catalog that it has read again.
    Refreshed(Arc<ModelView>),
    /// What was given is the last.
    End,
}

impl<'a> FormSearch<'a> {
    async fn next(&mut self, call: &Call) -> Result<QueryForm<'a>> {
        let db = &self.runner.db;
        match std::mem::replace(&mut self.stage, Stage::End) {
            Stage::Start(plan)
                if !Catalog::is_for(&self.spec.kind) || db.shared.catalogs.is_none() =>
            {
                return Ok(self.declared(*plan, None));
            }
            Stage::Start(plan) => {
                let view = self.model_view(Purpose::Use, call).await?;
                // A test sees one step of a model's change, and production passes through them all.
                if !view.agrees || view.declared.iter().any(|it| it.form == EntryForm::Alias) {
                    let needed = || self.spec.indexes(self.select.clone(), db.partition());
                    db.shared.service.expect_indexes(|| needed().unwrap_or_default());
                }
                let is_newer = |stored: &Arc<StoredCatalog>| {
                    db.snapshot_time().is_some_and(|time| time < stored.updated)
                };
                if view.agrees && !view.stored.as_ref().is_some_and(is_newer) {
                    let basis = self.basis(&view).filter(|_| view.stored.is_some());
                    self.stage = Stage::Declared(view);
                    return Ok(self.declared(*plan, basis));
                }
                self.stage = Stage::Held(view);
            }
            Stage::Declared(view) => {
                self.tried.push(self.plan(self.spec, &self.select)?.fingerprint(db.partition()));
                self.stage = Stage::Held(view);
            }
            stage => self.stage = stage,
        }
        Box::pin(self.next_other(call)).await
    }

    async fn next_other(&mut self, call: &Call) -> Result<QueryForm<'a>> {
        if let Stage::Held(view) = &self.stage {
            let held = view.clone();
            if let Some(form) = self.untried(&held) {
                return Ok(form);
            }
            // Anyone can send a bad token, and must not cause a read with each.
            let purpose = match self.failure.as_ref().map(Error::kind) {
                Some(ErrorKind::InvalidPageToken) => Purpose::Recheck,
                _ => Purpose::Refresh,
            };
            self.stage = Stage::Refreshed(self.model_view(purpose, call).await?);
        }
        if let Stage::Refreshed(view) = &self.stage
            && let Some(form) = self.untried(&view.clone())
        {
            return Ok(form);
        }
        self.stage = Stage::End;
        match self.failure.take().or(self.unready.take().filter(|_| !self.allows_incomplete)) {
            Some(error) => Err(error),
            None => Ok(self.declared(self.plan(self.spec, &self.select)?, None)),
        }
    }

    /// Returns the error, unless another form may do better.
    fn note_failure(&mut self, error: Error) -> Result<()> {
        if matches!(self.stage, Stage::End) || !is_of_one_form(&error) {
            return Err(error);
        }
        // That the token is of another form says least.
        let earlier = self.failure.take().filter(|it| it.kind() != ErrorKind::InvalidPageToken);
        self.failure = earlier.or(Some(error));
        Ok(())
    }

    fn declared(&self, plan: Plan, basis: Option<PlanBasis>) -> QueryForm<'a> {
        QueryForm {
            spec: Cow::Borrowed(self.spec),
            runner: Runner { basis, ..self.runner.clone() },
            plan,
        }
    }

    fn untried(&mut self, view: &Arc<ModelView>) -> Option<QueryForm<'a>> {
        for form in self.forms(view) {
            match form {
                Ok((spec, plan)) => {
                    let fingerprint = plan.fingerprint(self.runner.db.partition());
                    if !self.tried.contains(&fingerprint) {
                        self.tried.push(fingerprint);
                        let runner = Runner { basis: self.basis(view), ..self.runner.clone() };
                        return Some(QueryForm { spec: Cow::Owned(spec), runner, plan });
                    }
                }
                Err(error) => _ = self.unready.get_or_insert(error),
            }
        }
        None
    }

    /// The plan of each form, or why that form cannot be used now.
    fn forms(&self, view: &ModelView) -> Vec<Result<(Spec, Plan)>> {
        let declared = |select| self.plan(self.spec, select).map(|plan| (self.spec.clone(), plan));
        let Some(ready) = view.ready_at(self.runner.db.snapshot_time()) else {
            return vec![declared(&self.select)];
        };
        // Whole entities stand in for a projection of what is not ready.
        let select = match &self.select {
            Select::Properties(fields) if !fields.iter().all(|it| ready.is_exact(it.name)) => {
                &Select::Entities
            }
            select => select,
        };
        let checked = |(spec, plan): (Spec, Plan)| {
            self.runner.db.shared.service.expect_indexes(|| plan.indexes());
            let mut indexes = plan.queries(1).into_iter().flat_map(|it| indexes_read(&it));
            match indexes.find(|index| !ready.allows(index)) {
                Some(index) => Err(ready.not_ready(&spec.kind, &index)),
                None => Ok((spec, plan)),
            }
        };
        // Not every query can be planned on a sharded index. The declared form comes last for its error.
        let specs = ready.forms_of(self.spec).into_iter();
        let planned =
            specs.filter_map(|spec| self.plan(&spec, select).ok().map(|plan| (spec, plan)));
        let mut forms: Vec<_> = planned.map(checked).collect();
        if forms.is_empty() {
            forms.push(declared(select).and_then(checked));
        }
        forms
    }

    fn plan(&self, spec: &Spec, select: &Select) -> Result<Plan> {
        spec.plan(select.clone(), self.runner.db.partition())
    }

    async fn model_view(&self, purpose: Purpose, call: &Call) -> Result<Arc<ModelView>> {
        self.runner.db.model_view(&self.spec.kind, self.model, purpose, call).await
    }

    fn basis(&self, view: &Arc<ModelView>) -> Option<PlanBasis> {
        let basis = || PlanBasis { kind: self.spec.kind.as_str().into(), view: view.clone() };
        (!self.allows_incomplete).then(basis)
    }
}
