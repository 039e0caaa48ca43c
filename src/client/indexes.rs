//! The calls that show a kind's catalog, and bring single entities up to it.

use std::sync::Arc;

use super::Datastore;
use super::catalogs::{Catalogs, Purpose};
use crate::batch::editor::EditKind;
use crate::catalog::IndexStatus;
use crate::catalog::view::ModelView;
use crate::error::{Error, Result};
use crate::model::description::Model;
use crate::model::upkeep::{Duties, Subject};
use crate::model::{Entity, Kind, Record};
use crate::rpc::call::Call;
use crate::rpc::leases::LeaseSource;
use crate::rpc::mutation::Mutation;
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;
use crate::wire::time::Micros;

impl Datastore {
    /// The indexes that the kind has or that the model declares, each with its state and the step
    /// that it needs next.
    ///
    /// It reads the catalog, and so fails [as any call can](Self#errors).
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, IndexState, NextStep};
    /// # #[derive(Entity)] #[datastore(kind = "Task")] struct OldTask { done: bool }
    /// #[derive(Entity)]
    /// struct Task {
    ///     #[datastore(index)] // which it was not, when the kind was first written
    ///     done: bool,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create(OldTask { done: true }).await?;
    /// assert_eq!(db.indexes::<Task>().await?[0].next_step, Some(NextStep::Reindex));
    /// db.reindex::<Task>("index-done").await?;
    /// assert_eq!(db.indexes::<Task>().await?[0].state, IndexState::Ready);
    /// # Ok(()) }
    /// ```
    pub async fn indexes<T: Entity>(&self) -> Result<Vec<IndexStatus>> {
        self.statuses(T::KIND, Model::of::<T>()).await
    }

    /// What a kind's catalog lists, for a tool that has no model of it.
    ///
    /// It reads the catalog, and so fails [as any call can](Self#errors).
    pub async fn indexes_of(&self, kind: &Kind) -> Result<Vec<IndexStatus>> {
        self.statuses(kind.as_str(), Model::of::<Record>()).await
    }

    async fn statuses(&self, kind: &str, model: &'static Model) -> Result<Vec<IndexStatus>> {
        let call = self.call_on_kind("indexes", kind);
        let view = call.end(self.model_view(kind, model, Purpose::Refresh, &call).await)?;
        Ok(view.statuses())
    }

    /// Deletes a kind's catalog, for a kind that has been emptied and is to start anew.
    ///
    /// A kind that still has entities then trusts each model's indexes, until a
    /// [`reindex`](Self::reindex). Other processes go by the old catalog for up to five minutes.
    ///
    /// It fails with [`ReadOnly`](crate::ErrorKind::ReadOnly) on a read-only handle, and [as any
    /// call can](Self#errors).
    pub async fn forget_catalog(&self, kind: &Kind) -> Result<()> {
        let call = self.call_on_kind("forget_catalog", kind.as_str());
        let forgotten = async {
            self.root().check_direct_write()?;
            self.catalogs()?.forget(kind.as_str()).await
        };
        call.end(forgotten.await)
    }

    pub(crate) fn catalogs(&self) -> Result<&Catalogs> {
        self.shared.catalogs.as_ref().ok_or_else(|| Error::misuse("this client keeps no catalogs"))
    }

    pub(super) async fn model_view(
        &self,
        kind: &str,
        model: &'static Model,
        purpose: Purpose,
        call: &Call,
    ) -> Result<Arc<ModelView>> {
        crate::tasks::check_runtime()?;
        match &self.shared.catalogs {
            Some(catalogs) => {
                catalogs.view(kind, model, self.namespace_name(), purpose, call.deadline).await
            }
            None => Ok(Arc::new(ModelView::new(model, None))),
        }
    }

    /// What a writer with no model must do in the kind.
    pub(crate) async fn listed_duties(&self, kind: &str) -> Result<Arc<Duties>> {
        self.duties_of(kind, Model::of::<Record>()).await
    }

    /// What `model` must do in the kind.
    pub(crate) async fn duties_of(&self, kind: &str, model: &'static Model) -> Result<Arc<Duties>> {
        let call = self.call_on_kind("indexes", kind);
        let view = self.model_view(kind, model, Purpose::Use, &call).await;
        Ok(call.end(view)?.duties.clone())
    }

    /// The catalog as it is now, or `None` if the model's kind has neither that nor entities.
    pub(crate) async fn latest_view(
        &self,
        model: &'static Model,
    ) -> Result<Option<Arc<ModelView>>> {
        let call = self.call("indexes", model.kind);
        let (catalogs, namespace) = (self.catalogs()?, self.namespace_name());
        call.end(
            catalogs.view_unless_empty(model, namespace, Purpose::Refresh, call.deadline).await,
        )
    }

    /// What `model` must do in the kind, if the client holds its catalog.
    pub(super) fn held_duties(&self, kind: &str, model: &'static Model) -> Option<Arc<Duties>> {
        Some(self.shared.catalogs.as_ref()?.held(kind, model)?.duties)
    }

    /// What `duties` make of properties that are stored already, if they change them.
    pub(crate) fn with_duties(
        &self,
        key: &RawKey,
        duties: &Duties,
        entity: &[u8],
        stored: Option<&[u8]>,
    ) -> Result<Option<Vec<u8>>> {
        if duties.is_empty() {
            return Ok(None);
        }
        let now = Micros::of(self.clock().now());
        duties.apply(Subject { key, partition: self.partition(), now, entity, stored })
    }

    /// Makes a write that is not yet committed look to the model `reader` as it will when it is stored.
    pub(super) async fn complete_for(
        &self,
        reader: &'static Model,
        written: &mut Mutation,
        call: &Call,
    ) -> Result<()> {
        let Mutation { key, properties: Some(properties), model: Some(writer), stored, .. } =
            written
        else {
            return Ok(());
        };
        if std::ptr::eq(*writer, reader) && !reader.kind.is_empty() {
            return Ok(());
        }
        let view = self.model_view(key.last().kind, writer, Purpose::Use, call).await?;
        if let Some(kept) = self.with_duties(key, &view.duties, properties, stored.as_deref())? {
            *properties = kept;
        }
        Ok(())
    }

    /// Applies `duties` to the stored entity, whether or not any model can read it. It returns
    /// whether that changed it.
    pub(crate) async fn apply_duties(&self, key: &RawKey, duties: &Duties) -> Result<bool> {
        if duties.is_empty() {
            return Ok(false);
        }
        let call = self.call_on_kind("repair", key.last().kind);
        let edit = |found: Option<EntityResult>| {
            let kept = found.map(|it| self.with_duties(key, duties, &it.entity, Some(&it.entity)));
            match kept.transpose().map(Option::flatten) {
                Ok(properties) => (Ok(properties.is_some()), properties.map(Into::into)),
                Err(error) => (Err(error), None),
            }
        };
        let edited =
            self.queue_edit(&call, key, Model::of::<Record>(), EditKind::Versioned, edit).await;
        call.end(edited.and_then(|(changed, _)| changed).map_err(|error| error.with_key(key)))
    }
}
