//! One mutation: whether it is well formed, and what it makes of an entity.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::transform::CheckedTransform;
use crate::memory::check;
use crate::memory::mask::Mask;
use crate::memory::status::{Code, Result, Status, require};
use crate::memory::store::{Database, EntityRecord, Multiplicity, for_each_indexed};
use crate::memory::wire::{self, Properties};
use crate::pb;
use crate::pb::mutation::{ConflictDetectionStrategy, ConflictResolutionStrategy, Operation};
use crate::query::index::Indexes;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MutationKind {
    Insert,
    Update,
    Upsert,
    Delete,
}

pub(super) struct CheckedMutation {
    pub kind: MutationKind,
    pub key: pb::Key,
    properties: Properties,
    mask: Option<Mask>,
    pub transforms: Vec<CheckedTransform>,
    /// The version that the entity must have; 0 if there must be none.
    base_version: Option<i64>,
    fail_on_conflict: bool,
}

/// An entity as the mutations so far have left it.
#[derive(Default)]
pub(super) struct PendingEntity {
    pub record: Option<Arc<EntityRecord>>,
    /// Its properties that hold several indexed values.
    pub repeated: BTreeSet<String>,
}

impl CheckedMutation {
    pub fn parse(mutation: pb::Mutation, database: &Database) -> Result<Self> {
        let resolution =
            ConflictResolutionStrategy::try_from(mutation.conflict_resolution_strategy)
                .map_err(|_| Status::invalid("The conflict resolution strategy is unknown."))?;
        let (kind, entity) = match mutation.operation {
            Some(Operation::Insert(entity)) => (MutationKind::Insert, entity),
            Some(Operation::Update(entity)) => (MutationKind::Update, entity),
            Some(Operation::Upsert(entity)) => (MutationKind::Upsert, entity),
            Some(Operation::Delete(key)) => {
                (MutationKind::Delete, pb::Entity { key: Some(key), ..pb::Entity::default() })
            }
            None => return Err(Status::invalid("A mutation has no operation.")),
        };
        let mut key = entity.key.unwrap_or_default();
        let mut properties = entity.properties;
        check::key_to_write(&mut key, database)?;
        check::properties(&mut properties, database, 0)?;

        let base_version = match mutation.conflict_detection_strategy {
            Some(ConflictDetectionStrategy::BaseVersion(version)) => Some(version),
            Some(ConflictDetectionStrategy::UpdateTime(time)) => Some(check::timestamp(&time)?),
            None => None,
        };
        require!(
            !matches!(
                (kind, base_version),
                (_, Some(..=-1))
                    | (MutationKind::Insert, Some(1..))
                    | (MutationKind::Update, Some(0))
            ),
            "The base version must be zero for an insert, above zero for an update, and never below."
        );
        require!(
            base_version.is_some() || resolution == ConflictResolutionStrategy::StrategyUnspecified,
            "A conflict resolution strategy needs a base version or an update time."
        );
        if matches!(kind, MutationKind::Update | MutationKind::Delete) || base_version.is_some() {
            check::complete_path(&key)?;
        }
        let transforms = mutation.property_transforms.into_iter();
        require!(
            kind != MutationKind::Delete || transforms.len() == 0,
            "A delete cannot have transforms."
        );
        Ok(Self {
            kind,
            key,
            properties,
            mask: Mask::parse(mutation.property_mask.filter(|_| kind != MutationKind::Delete))?,
            transforms: transforms
                .map(|it| CheckedTransform::parse(it, database))
                .collect::<Result<_>>()?,
            base_version,
            fail_on_conflict: resolution == ConflictResolutionStrategy::Fail,
        })
    }

    /// Checks the limits on the entity as it was sent, unless it is only a part of one.
    pub fn check_whole(&self, deployed: Option<&Indexes>) -> Result<()> {
        match self.mask {
            Some(_) => Ok(()),
            None => check::entity(&self.key, &self.properties, deployed),
        }
    }

    /// Applies it in a commit at `time`. If that fails, `pending` is as it was.
    pub fn apply(
        self,
        pending: &mut PendingEntity,
        time: i64,
        deployed: Option<&Indexes>,
    ) -> Result<pb::MutationResult> {
        let current = pending.record.as_ref().map_or(0, |record| record.version);
        require!(
            pending.record.is_none() || self.base_version.is_none_or(|base| base <= current),
            "Invalid base version, it is greater than the stored version"
        );
        let conflict_detected = self.base_version.is_some_and(|base| base != current);
        let mut transform_results = Vec::new();
        match (self.kind, &pending.record) {
            _ if conflict_detected && self.fail_on_conflict => {
                let message = "the stored version does not match the required base version";
                return Err(Status::new(Code::FailedPrecondition, message));
            }
            _ if conflict_detected => {}
            (MutationKind::Insert, Some(_)) => {
                return Err(Status::new(Code::AlreadyExists, "entity already exists"));
            }
            (MutationKind::Update, None) => {
                return Err(Status::new(Code::NotFound, "no entity to update"));
            }
            (MutationKind::Delete, _) => pending.record = None,
            _ => transform_results = self.write(pending, time, deployed)?,
        }
        let record = pending.record.as_ref();
        Ok(pb::MutationResult {
            key: None,
            version: record.map_or(time, |record| record.version),
            create_time: record.map(|record| wire::timestamp(record.created)),
            update_time: record.map(|record| wire::timestamp(record.version)),
            conflict_detected,
            transform_results,
        })
    }

    fn write(
        self,
        pending: &mut PendingEntity,
        time: i64,
        deployed: Option<&Indexes>,
    ) -> Result<Vec<pb::Value>> {
        let old = pending.record.as_ref();
        let mut properties = self.properties;
        if let Some(mask) = &self.mask {
            let mut merged = old.map(|old| old.decode().properties).unwrap_or_default();
            mask.copy(&properties, &mut merged);
            properties = merged;
        }
        let results: Vec<_> =
            self.transforms.into_iter().map(|it| it.apply(&mut properties, time)).collect();
        if self.mask.is_some() || !results.is_empty() {
            check::entity(&self.key, &properties, deployed)?;
        }

        let new =
            EntityRecord::new(&self.key, &properties, old.map_or(time, |old| old.created), time);
        if old.is_none_or(|old| old.bytes != new.bytes) {
            pending.record = Some(Arc::new(new));
            for_each_indexed(&properties, &mut |names, _, multiplicity| {
                if multiplicity == Multiplicity::Repeated {
                    pending.repeated.insert(names.join("."));
                }
            });
        }
        Ok(results)
    }
}
