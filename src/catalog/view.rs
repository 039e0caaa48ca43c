//! A catalog as one model sees it.

use std::sync::Arc;

use super::entry::{Catalog, Entry, State};
use crate::model::description::Model;
use crate::model::upkeep::{Duties, Nulls, Step};
use crate::wire::time::Micros;

/// A catalog that was read.
#[derive(Debug, PartialEq)]
pub(crate) struct StoredCatalog {
    /// Every entry has its `since`.
    pub catalog: Catalog,
    pub created: Micros,
    pub updated: Micros,
}

/// All that follows from a catalog and a model. It is worked out once for each pair.
pub(crate) struct ModelView {
    pub model: &'static Model,
    /// `None` if the kind has no catalog, and then the model is trusted.
    pub stored: Option<Arc<StoredCatalog>>,
    pub declared: Vec<Entry>,
    pub duties: Arc<Duties>,
    /// Whether every query of the model can run as it is declared.
    pub agrees: bool,
}

impl ModelView {
    pub fn new(model: &'static Model, stored: Option<Arc<StoredCatalog>>) -> Self {
        let declared = model.entries();
        let catalog = stored.as_ref().map(|stored| &stored.catalog);
        let duties = catalog.unwrap_or(&Catalog::default()).duties(model, &declared);
        let agrees = catalog.is_none_or(|catalog| {
            let is_as_read = |(listed, own): (&Step, &Step)| {
                (own.nulls == Nulls::Allowed || listed.nulls == Nulls::Refused)
                    && !listed.lacks_variant_of(own)
                    && !listed.has_variant_beyond(own)
            };
            let is_ready = |own: &Entry| {
                catalog.find(own).is_some_and(|listed| {
                    listed.state == State::Ready
                        && listed.stored_type == own.stored_type
                        && listed.steps_beside(own).all(is_as_read)
                })
            };
            !model.kind.is_empty()
                && declared.iter().filter(|it| it.index_name().is_some()).all(is_ready)
        });
        Self { model, stored, declared, duties: Arc::new(duties), agrees }
    }

    pub fn catalog(&self) -> Option<&Catalog> {
        self.stored.as_ref().map(|stored| &stored.catalog)
    }
}
