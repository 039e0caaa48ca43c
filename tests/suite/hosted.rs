//! The guard on a run against the hosted service, tried on the embedded engine.

use typed_datastore::memory::{Code, Fault};
use typed_datastore::{Indexes, Rpc};

use crate::promises::put;
use crate::support::hosted::{HostedDatabase, delete_everything, refusal};
use crate::support::*;

#[test]
fn only_a_named_database_is_accepted() {
    let parsed = "projects/p/databases/scratch".parse();
    assert_eq!(parsed, Ok(HostedDatabase { project: "p".into(), id: "scratch".into() }));
    for name in ["projects/p/databases/(default)", "projects/p/databases/", "projects/p", "p", "1"]
    {
        assert!(name.parse::<HostedDatabase>().is_err(), "{name}");
    }
}

#[tokio::test]
async fn only_a_database_that_is_known_to_be_empty_is_accepted() {
    let (engine, db) = embedded();
    assert_eq!(refusal(&db).await, None);
    engine.inject(Rpc::RunQuery, Fault::FailBefore(Code::PermissionDenied));
    assert!(refusal(&db).await.unwrap().contains("cannot be read"));
    assert_eq!(engine.count(Rpc::Commit), 0);

    for namespace in [db.default_namespace(), db.namespace("tenant")] {
        put(&namespace.unwrap(), 0, 1).await.unwrap();
        assert!(refusal(&db).await.unwrap().contains("not empty"));
        delete_everything(&db).await.unwrap();
        assert_eq!(refusal(&db).await, None);
    }
}

#[test]
#[ignore = "run by scripts/suite-indexes"]
fn write_the_suites_index_file() {
    let needed = Indexes::from_log(std::fs::read(index_log().unwrap()).unwrap()).unwrap();
    std::fs::write(std::env::var("INDEX_FILE").unwrap(), needed.minimal().to_string()).unwrap();
}
