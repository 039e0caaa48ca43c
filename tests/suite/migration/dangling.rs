//! What a change of keys would leave pointing at nothing is reported.

use typed_datastore::jobs::Dangling;
use typed_datastore::{KeyId, Kind, Record};

use super::*;
use crate::support::db;

#[derive(Entity, Clone)]
struct Employee {
    mentors: Vec<Key<Employee>>,
}

/// From IDs to names, within one kind.
#[derive(Clone, Copy, PartialEq)]
enum Rename {
    Careless,
    ConvertingReferences,
    AllowingAll,
}

impl Mapping for Rename {
    type Old = Employee;
    type New = Employee;

    fn new_key(&self, old: &Key<Employee>) -> Option<Key<Employee>> {
        Key::hashed(&old.id()?.to_string()).ok()
    }

    fn old_key(&self, new: &Key<Employee>) -> Option<Key<Employee>> {
        Key::from_id(id_of(new)?).ok()
    }

    fn to_new(&self, old: &Employee) -> Result<Employee, ConversionError> {
        let convert = |key: &Key<Employee>| {
            let new = self.new_key(key).filter(|_| *self == Self::ConvertingReferences);
            new.unwrap_or_else(|| key.clone())
        };
        Ok(Employee { mentors: old.mentors.iter().map(convert).collect() })
    }

    fn to_old(&self, new: &Employee, _: Option<&Employee>) -> Result<Employee, ConversionError> {
        Ok(new.clone())
    }

    fn allows(&self, _: &Dangling) -> bool {
        *self == Self::AllowingAll
    }
}

#[tokio::test]
async fn a_reference_to_an_old_key_is_a_problem_in_every_phase() {
    let db = db().await;
    let [first, second] = [1, 2].map(|id| Key::<Employee>::from_id(id).unwrap());
    db.put(&first, &Employee { mentors: Vec::new() }).await.unwrap();
    db.put(&second, &Employee { mentors: vec![first.clone()] }).await.unwrap();
    let open = async |mapping: Rename| db.migration("rename", mapping).await.unwrap();
    assert!(open(Rename::ConvertingReferences).await.verify().await.unwrap().is_clean());

    for phase in [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        open(Rename::AllowingAll).await.run_to(phase, QUIET).await.unwrap();
        let found = open(Rename::Careless).await.verify().await.unwrap();
        assert_eq!((found.problems, found.errors[0].property()), (1, Some("mentors")), "{phase:?}");
        assert_eq!(found.errors[0].key().and_then(id_of), Some(2));
    }
}

#[tokio::test]
async fn a_child_of_an_old_key_is_a_problem_in_every_phase() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 3).await;
    let notes = Kind::new("Note").unwrap();
    let note_below = |parent: &Key<Record>| notes.key_below(parent, KeyId::from_id(1).unwrap());
    let child = note_below(&old_key(2).untyped());
    let orphans = [note_below(&child), child];
    let stranger = Kind::new("Depot").unwrap().key(KeyId::from_id(2).unwrap());
    let others = [note_below(&key(2).untyped()), note_below(&stranger)];
    db.put_all(others.iter().map(|key| (key, Record::new()))).await.unwrap();

    for phase in [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        migration.run_to(phase, QUIET).await.unwrap();
        db.put_all(orphans.iter().map(|key| (key, Record::new()))).await.unwrap();
        let found = migration.verify().batch_size(2).await.unwrap();
        assert_eq!((found.problems, found.errors[0].key()), (2, Some(&orphans[1])), "{phase:?}");
        db.delete_all(&orphans).await.unwrap();
    }
}
