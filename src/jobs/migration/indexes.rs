//! Makes sure, while a rollback is still possible, that the new model can do without the old one.

use std::sync::Arc;

use super::mapping::has_one_kind;
use super::{Mapping, Migration};
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::description::Model;
use crate::model::stored::Revision;
use crate::model::upkeep::Duties;
use crate::model::{Entity, Record, Stored};

/// Refuses a new model that does not fit the catalog of its kind.
pub(super) async fn require_indexes<M: Mapping>(db: &Datastore) -> Result<()> {
    let Some(view) = db.latest_view(Model::of::<M::New>()).await? else { return Ok(()) };
    let refusal = |property: String, fault: &str| {
        let message = format!("{property:?} of {:?} {fault}", M::New::KIND);
        Err(Error::misuse(message).with_property(property))
    };
    let remedy = |within_kind, otherwise| if has_one_kind::<M>() { within_kind } else { otherwise };
    if let Some(property) = view.lacking_property() {
        let remedy = remedy(
            "give the field the same name in both models, or remove the index with `drop_index`, \
             or migrate to another kind",
            "remove the index with `drop_index`",
        );
        return refusal(
            property,
            &format!("is needed by an index, and the new model lacks it: {remedy}"),
        );
    }
    if let Some(property) = view.unbuilt_property() {
        let remedy = remedy(
            "declare the same index in the old model and run `reindex`, or add it after the \
             migration, or migrate to another kind",
            "run `reindex` with the new model",
        );
        return refusal(property, &format!("lacks an index that the new model declares: {remedy}"));
    }
    // Only the models tell a copy in which unique values it differs from its original.
    match view.undeclared_unique(Model::of::<M::Old>()).filter(|_| has_one_kind::<M>()) {
        Some(property) => refusal(
            property,
            "has a unique index that neither model declares: declare it, or remove it with \
             `drop_index`",
        ),
        None => Ok(()),
    }
}

impl<M: Mapping> Migration<M> {
    /// What the catalog adds to the new model's writes.
    pub(super) async fn new_duties(&self) -> Result<Arc<Duties>> {
        self.db.duties_of(M::New::KIND, Model::of::<M::New>()).await
    }

    /// What a write of `new` would leave, once it has done these duties.
    pub(super) fn as_stored(&self, new: Stored<Record>, duties: &Duties) -> Result<Stored<Record>> {
        let Some(kept) = self.db.with_duties(&new.key().raw, duties, &new.origin.entity, None)?
        else {
            return Ok(new);
        };
        Stored::decode(new.key().clone(), &kept, Revision::default(), self.db.partition())
    }
}
