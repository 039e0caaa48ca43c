//! Makes a commit keep the indexes that its kinds' catalogs list, at the moment that it is sent.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::future::join_all;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::mutation::Mutation;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::unique::Unique;
use crate::model::upkeep::{Duties, Subject};
use crate::wire::partition::Partition;
use crate::wire::time::Micros;

/// How long a process may go by a catalog that it has read.
pub(crate) const LEASE: Duration = Duration::from_secs(300);

/// A point in time on two clocks, since the monotonic one stands still while the machine sleeps.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Moment {
    pub instant: Instant,
    system: SystemTime,
}

impl Moment {
    pub fn now() -> Self {
        Self { instant: Instant::now(), system: SystemTime::now() }
    }

    pub fn elapsed(self) -> Duration {
        self.instant.elapsed().max(self.system.elapsed().unwrap_or_default())
    }
}

/// What one model must do in one kind, until [`LEASE`] has passed since the catalog was asked for.
#[derive(Clone)]
pub(crate) struct Lease {
    pub duties: Arc<Duties>,
    pub start: Moment,
}

/// A mutation, and where it goes.
pub(crate) type Placed<'a> = (&'a Partition, &'a Mutation);

/// Where leases come from. The client implements it, since reading a catalog takes one.
#[async_trait]
pub(crate) trait LeaseSource: Send + Sync {
    /// `None` if the catalog must be read first.
    fn held(&self, kind: &str, model: &'static Model) -> Option<Lease>;

    async fn acquire(
        &self,
        write: Placed<'_>,
        model: &'static Model,
        deadline: Instant,
    ) -> Result<Lease>;

    /// Brings up to the catalog an entity whose write was answered after its lease had ended.
    async fn repair(&self, write: Placed<'_>, model: &'static Model);

    fn now(&self) -> Micros;
}

/// The leases for the mutations of one commit.
pub(crate) struct Leases<'a> {
    source: Option<&'a dyn LeaseSource>,
    leases: SmallVec<[(LeaseKey, Result<Lease>); 1]>,
}

struct LeaseKey {
    model: &'static Model,
    /// Empty where the model says it.
    kind: String,
}

impl LeaseKey {
    fn of(model: &'static Model, mutation: &Mutation) -> Self {
        let kind = if model.kind.is_empty() { mutation.key.last().kind } else { "" };
        Self { model, kind: kind.to_owned() }
    }

    #[inline]
    fn covers(&self, mutation: &Mutation) -> bool {
        mutation.model.is_some_and(|model| std::ptr::eq(model, self.model))
            && (self.kind.is_empty() || self.kind == mutation.key.last().kind)
    }
}

impl<'a> Leases<'a> {
    /// `None` if some catalog must be read first.
    #[inline]
    pub fn held<'m>(
        source: Option<&'a dyn LeaseSource>,
        mutations: impl Iterator<Item = &'m Mutation>,
    ) -> Option<Self> {
        let mut held = Self { source, leases: SmallVec::new() };
        let Some(source) = source else { return Some(held) };
        for mutation in mutations {
            if let Some(model) = mutation.model.filter(|_| held.find(mutation).is_none()) {
                let lease = source.held(mutation.key.last().kind, model)?;
                held.leases.push((LeaseKey::of(model, mutation), Ok(lease)));
            }
        }
        Some(held)
    }

    /// A catalog that cannot be read fails only the mutations of its kind, in [`apply`](Self::apply).
    pub async fn acquire(
        source: Option<&'a dyn LeaseSource>,
        writes: Vec<Placed<'_>>,
        deadline: Instant,
    ) -> Self {
        let mut wanted = Vec::<(LeaseKey, Placed<'_>)>::new();
        for write @ (_, mutation) in writes {
            let Some(model) = mutation.model else { continue };
            match wanted.iter_mut().find(|(key, _)| key.covers(mutation)) {
                None => wanted.push((LeaseKey::of(model, mutation), write)),
                // Only a whole value gives a new kind its catalog, so one must stand for the rest.
                Some((_, chosen)) if !chosen.1.is_whole_value() => *chosen = write,
                Some(_) => {}
            }
        }
        let mut leases = Vec::new();
        if let Some(source) = source {
            leases = join_all(
                wanted.iter().map(|(key, write)| source.acquire(*write, key.model, deadline)),
            )
            .await;
        }
        Self { source, leases: wanted.into_iter().map(|(key, _)| key).zip(leases).collect() }
    }

    #[inline]
    fn find(&self, mutation: &Mutation) -> Option<&Result<Lease>> {
        self.leases.iter().find(|(key, _)| key.covers(mutation)).map(|(_, lease)| lease)
    }

    /// Whether every mutation can be sent as it is.
    #[inline]
    pub fn ask_nothing(&self) -> bool {
        let asks_nothing = |it: &Lease| it.duties.is_empty() && it.duties.uniques.is_empty();
        self.leases.iter().all(|(_, lease)| lease.as_ref().is_ok_and(asks_nothing))
    }

    /// Whether any mutation may need markers.
    #[inline]
    pub fn have_uniques(&self) -> bool {
        self.leases.iter().flat_map(|(_, lease)| lease).any(|it| !it.duties.uniques.is_empty())
    }

    /// The unique indexes that the mutation must keep.
    pub fn uniques(&self, mutation: &Mutation) -> &[Unique] {
        match self.find(mutation) {
            Some(Ok(lease)) => &lease.duties.uniques,
            _ => &[],
        }
    }

    /// The time on the client's clock.
    pub fn now(&self) -> Micros {
        self.source.map(LeaseSource::now).unwrap_or_default()
    }

    /// Changes the mutation so that it keeps its kind's indexes. That is safe to repeat.
    pub fn apply(&self, partition: &Partition, mutation: &mut Mutation) -> Result<()> {
        let (Some(source), Some(lease)) = (self.source, self.find(mutation)) else { return Ok(()) };
        let key = &mutation.key;
        let partition = key.partition_for(partition);
        let duties = &lease.as_ref().map_err(|error| error.clone().with_key(key))?.duties;
        if let Some(patch) = &mutation.patch {
            if patch.concerns(duties) {
                let message = "an index on this field has just been added, which a blind transform cannot keep: try again";
                return Err(Error::new(ErrorKind::IndexNotReady, message).with_key(key));
            }
            return Ok(());
        }
        let Some(entity) = mutation.properties.as_deref().filter(|_| !duties.is_empty()) else {
            return Ok(());
        };
        let stored = mutation.stored.as_deref();
        let kept = duties.apply(Subject { key, partition, now: source.now(), entity, stored }).map_err(|error| {
            error.context("the write does not fit the kind's catalog (an index that no code needs can go with `drop_index`)")
        });
        if let Some(kept) = kept? {
            mutation.properties = Some(kept);
        }
        Ok(())
    }

    #[inline]
    pub fn have_ended(&self) -> bool {
        self.leases.iter().flat_map(|(_, lease)| lease).any(|lease| lease.start.elapsed() >= LEASE)
    }

    /// For a commit that was answered after they had ended. The process may have been paused just
    /// before it sent that, for so long that a job has since been through the entities.
    pub async fn repair(&self, writes: Vec<Placed<'_>>) {
        let Some(source) = self.source else { return };
        join_all(writes.into_iter().filter_map(|write| Some(source.repair(write, write.1.model?))))
            .await;
    }
}
