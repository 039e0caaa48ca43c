//! The stored layout, which no release may change.

use typed_datastore::{KeyId, Kind, Record, Stored};

use super::*;
use crate::support::{collect, embedded};

/// The digests of ("TypedDatastoreMigration", "scatter") and of ("scatter", "1").
const FIRST_COPY: &str = "cdb1c843e6d86abc6d0787afd03d1526945d20d2f0a2dceb47065d17fb808afc";
const USER_1: &str = "9d97f67d0efa3b998e0f9958a85cd409caf6c841f48dda99918771a0784066bc";

/// The digest of ("scatter", "Customer", "Client").
const START: &str = "700d04572efcdb753338bfd416f757f2c116aae55afa2a102f8a4ea7cf97dc76";

fn described(record: &Stored<Record>) -> String {
    let mark = |name| if record.is_indexed(name) { " (indexed)" } else { "" };
    let lines = record.iter().map(|(name, value)| format!("{name}: {value:?}{}\n", mark(name)));
    format!("{}\n{}", record.key().name().unwrap(), String::from_iter(lines))
}

#[tokio::test]
async fn phases_and_statuses_are_stored_as_documented() {
    let (_engine, db) = embedded();
    let all = async |kind| collect(db.records(&Kind::new(kind).unwrap()).stream()).await;
    let first_copy =
        Kind::new("TypedDatastoreReplica").unwrap().key(KeyId::from_name(FIRST_COPY).unwrap());
    let state = async || db.get(&first_copy).await.unwrap().unwrap();
    let phase = async || format!("{:?}", state().await.get("phase").unwrap());

    let migration = start::<NewKind>(&db, 1).await;
    assert_eq!(all("TypedDatastoreReplica").await.len(), 64);
    assert_eq!(phase().await, r#"String("old_only")"#);
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(phase().await, r#"String("dual_writes")"#);
    fill(&migration).await;
    let copy = db.get(&key(1).untyped()).await.unwrap().unwrap();
    assert!(described(&copy).ends_with("\n~copy: Bool(true)\n"), "{copy:?}");
    migration.enter(Phase::ParallelReads).await.unwrap();
    migration.grow_to(12.5, QUIET).await.unwrap();
    migration.move_users([1], |query, _| query).await.unwrap();

    let mut stored = state().await;
    let grown = stored.remove("grown").unwrap();
    assert!(matches!(grown, typed_datastore::Value::Timestamp(_)), "{grown:?}");
    let wanted = r#"
cohort: Double(12.5)
complete: Bool(true)
generation: Integer(2)
groups: Bool(true)
moved: Bool(true)
new_kind: String("Client")
old_kind: String("Customer")
phase: String("parallel_reads")
rolled_back: Bool(false)
verified: Bool(false)
~width: Integer(64)
"#;
    assert_eq!(described(&stored), format!("{FIRST_COPY}{wanted}"));
    let wanted = r#"
migration: String("scatter") (indexed)
status: String("moved")
"#;
    let users = all("TypedDatastoreMigrationUser").await;
    assert_eq!(Vec::from_iter(users.iter().map(described)), [format!("{USER_1}{wanted}")]);

    db.put(&old_key(2), &Customer { points: "many".into(), ..customer(2) }).await.unwrap();
    incomplete(migration.move_users([2], |query, _| query).await);
    let users = all("TypedDatastoreMigrationUser").await;
    assert!(users.iter().any(|user| described(user).contains(r#"status: String("moving")"#)));
    migration.delete(&key(2)).await.unwrap();
    migration.grow_to(100, QUIET).await.unwrap();
    fill(&migration).await;
    migration.enter(Phase::NewOnly).await.unwrap();
    assert_eq!(phase().await, r#"String("new_only")"#);
    assert!(db.get(&key(1).untyped()).await.unwrap().unwrap().get("~copy").is_none());

    let tenant = db.namespace("tenant").unwrap();
    tenant.set_initial_phase::<NewKind>("scatter", Phase::NewOnly).await.unwrap();
    let starts = all("TypedDatastoreMigrationStart").await;
    let wanted = format!("{START}\nphase: String(\"new_only\")\n");
    assert_eq!(Vec::from_iter(starts.iter().map(described)), [wanted]);
}
