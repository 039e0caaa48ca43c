//! Runs a query on indexes that its kind's catalog says are complete.

use std::borrow::Cow;
use std::sync::Arc;

use super::Query;
use super::cursor::Runner;
use crate::catalog::entry::Catalog;
use crate::catalog::view::ModelView;
use crate::client::Datastore;
use crate::client::catalogs::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Entity;
use crate::model::description::Model;
use crate::query::Row;
use crate::query::plan::{Plan, Select, Spec};
use crate::rpc::call::Call;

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
        self.view.ready_at(db.options.read_time).is_none_or(|ready| ready.is_exact(property))
    }

    /// Refuses a request of a query that has gone on for so long that its index is being dropped.
    pub async fn check(&self, query: &crate::pb::Query, db: &Datastore, call: &Call) -> Result<()> {
        let view = db.model_view(&self.kind, self.view.model, Purpose::Use, call).await?;
        let Some(ready) =
            view.ready_at(db.options.read_time).filter(|_| view.stored != self.view.stored)
        else {
            return Ok(());
        };
        match crate::query::plan::indexes_read(query).into_iter().find(|index| !ready.allows(index))
        {
            Some(index) => Err(ready.not_ready(&self.kind, &index)),
            None => Ok(()),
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
        let (mut runner, plan) = self.runner(select.clone())?;
        let spec = Cow::Borrowed(&self.spec);
        if !Catalog::is_for(&self.spec.kind) || self.db.shared.catalogs.is_none() {
            return run(QueryForm { spec, runner, plan }).await;
        }
        let view = self.model_view(Purpose::Use, call).await?;
        let mut failure = None;
        if view.agrees && (view.stored.is_none() || self.db.options.read_time.is_none()) {
            runner.basis = self.basis(&view).filter(|_| view.stored.is_some());
            match run(QueryForm { spec, runner, plan }).await {
                Err(error) if is_of_one_form(&error) => failure = Some(error),
                outcome => return outcome,
            }
        }
        Box::pin(self.in_other_form(select, view, failure, call, &run)).await
    }

    async fn in_other_form<'a, O, F>(
        &'a self,
        select: Select,
        mut view: Arc<ModelView>,
        mut failure: Option<Error>,
        call: &Call,
        run: &impl Fn(QueryForm<'a>) -> F,
    ) -> Result<O>
    where
        F: Future<Output = Result<O>>,
    {
        let (runner, declared) = self.runner(select.clone())?;
        let fingerprint = |plan: &Plan| plan.fingerprint(self.db.partition());
        let mut tried = Vec::from_iter(failure.as_ref().map(|_| fingerprint(&declared)));
        let mut unready = None;
        for purpose in [Purpose::Use, Purpose::Refresh] {
            if purpose == Purpose::Refresh {
                // Anyone can send a bad token, and must not cause a read with each.
                let is_bad_token =
                    failure.as_ref().is_some_and(|it| it.kind() == ErrorKind::InvalidPageToken);
                let before = view.stored.clone();
                let purpose = if is_bad_token { Purpose::Recheck } else { purpose };
                view = self.model_view(purpose, call).await?;
                if view.stored == before {
                    break;
                }
            }
            let runner = Runner { basis: self.basis(&view), ..runner.clone() };
            for form in self.ready_forms(&select, &view) {
                let (spec, plan) = match form {
                    Ok((_, plan)) if tried.contains(&fingerprint(&plan)) => continue,
                    Ok(form) => form,
                    Err(error) => {
                        unready.get_or_insert(error);
                        continue;
                    }
                };
                tried.push(fingerprint(&plan));
                match run(QueryForm { spec: Cow::Owned(spec), runner: runner.clone(), plan }).await
                {
                    // That the token is of another form says least.
                    Err(error) if is_of_one_form(&error) => {
                        failure = failure
                            .filter(|it| it.kind() != ErrorKind::InvalidPageToken)
                            .or(Some(error));
                    }
                    outcome => return outcome,
                }
            }
        }
        match failure.or(unready.filter(|_| !self.allows_incomplete)) {
            Some(error) => Err(error),
            None => {
                run(QueryForm { spec: Cow::Borrowed(&self.spec), runner, plan: declared }).await
            }
        }
    }

    /// The plan of each form, or why that form cannot be used now.
    pub(super) fn ready_forms(
        &self,
        select: &Select,
        view: &ModelView,
    ) -> Vec<Result<(Spec, Plan)>> {
        let partition = self.db.partition();
        let Some(ready) = view.ready_at(self.db.options.read_time) else {
            return vec![self.plan(select.clone()).map(|plan| (self.spec.clone(), plan))];
        };
        // Whole entities stand in for a projection of what is not ready.
        let select = match select {
            Select::Properties(fields) if !fields.iter().all(|it| ready.is_exact(it.name)) => {
                Select::Entities
            }
            select => select.clone(),
        };
        let checked = |(spec, plan): (Spec, Plan)| {
            let indexes =
                plan.queries(1).into_iter().flat_map(|it| crate::query::plan::indexes_read(&it));
            match indexes.into_iter().find(|index| !ready.allows(index)) {
                Some(index) => Err(ready.not_ready(&spec.kind, &index)),
                None => Ok((spec, plan)),
            }
        };
        // Not every query can be planned on a sharded index. The declared form comes last for its error.
        let specs = ready.forms_of(&self.spec).into_iter();
        let mut forms: Vec<_> = specs
            .filter_map(|spec| spec.plan(select.clone(), partition).ok().map(|plan| (spec, plan)))
            .map(checked)
            .collect();
        if forms.is_empty() {
            forms.push(self.plan(select).and_then(|plan| checked((self.spec.clone(), plan))));
        }
        forms
    }

    pub(super) async fn model_view(&self, purpose: Purpose, call: &Call) -> Result<Arc<ModelView>> {
        self.db.model_view(&self.spec.kind, Model::of::<T>(), purpose, call).await
    }

    fn basis(&self, view: &Arc<ModelView>) -> Option<PlanBasis> {
        let basis = || PlanBasis { kind: self.spec.kind.as_str().into(), view: view.clone() };
        (!self.allows_incomplete).then(basis)
    }
}
