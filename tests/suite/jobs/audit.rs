use std::time::{SystemTime, UNIX_EPOCH};

use typed_datastore::jobs::{Flaw, JobState, Report};
use typed_datastore::{Entity, ErrorKind, Key, Property, Record, Rpc, key};

use super::{Item, fill};
use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(validate = check)]
struct Order {
    #[datastore(index, alias = "client")]
    customer: String,
    #[datastore(index, default)]
    paid: bool,
    #[datastore(index)]
    price: Option<f64>,
    #[datastore(index(sharded = 4))]
    placed: SystemTime,
    #[datastore(updated)]
    updated: SystemTime,
    #[datastore(index, default)]
    lines: Vec<Line>,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Line {
    #[datastore(index)]
    product: String,
}

fn check(order: &Order) -> Result<(), &'static str> {
    if order.customer.is_empty() { Err("no customer") } else { Ok(()) }
}

fn time(seconds: i64) -> pb::Value {
    unindexed(timestamp(seconds, 0))
}

fn table(report: &Report) -> Vec<(Flaw, &str, u64)> {
    report.findings.iter().map(|it| (it.flaw, it.property.as_str(), it.rows)).collect()
}

/// Stores a sound order, and then changes its properties as other code might.
async fn spoil(fixture: &Fixture, name: &str, changes: &[(&str, Option<pb::Value>)]) -> Key<Order> {
    let key = Key::from_name(name).unwrap();
    let order = Order {
        customer: "ada".into(),
        paid: false,
        price: Some(2.0),
        placed: UNIX_EPOCH,
        updated: UNIX_EPOCH,
        lines: vec![Line { product: "tea".into() }],
    };
    fixture.db.put(&key, &order).await.unwrap();
    let mut properties = fixture.get_raw(&key).await;
    // The old name would win over any change.
    if changes.iter().any(|(name, _)| *name == "customer") {
        properties.remove("client");
    }
    for (name, value) in changes {
        properties.remove(*name);
        properties.extend(value.clone().map(|value| (name.to_string(), value)));
    }
    fixture.put_raw(&key, properties.iter().map(|(name, it)| (name.as_str(), it.clone()))).await;
    key
}

#[tokio::test]
async fn an_audit_finds_each_flaw_and_a_reindex_repairs_it() {
    let fixture = Fixture::new().await;
    let (db, f) = (&fixture.db, Order::fields());
    let line = entity([("product", unindexed(text("tea"))), ("colour", text("green"))]);
    let changes: [&[_]; _] = [
        &[],
        &[("customer", None), ("client", Some(text("ada")))],
        &[("customer", Some(unindexed(text("ada")))), ("note", Some(text("ring twice")))],
        &[("paid", None)],
        &[("paid", Some(null()))],
        &[("~shard~placed", None)],
        &[("placed", Some(time(99)))],
        &[("lines", Some(array([line])))],
        &[("price", Some(int(2)))],
    ];
    let mut before = Vec::new();
    for (at, changes) in changes.into_iter().enumerate() {
        let key = spoil(&fixture, &format!("order-{at}"), changes).await;
        before.push(db.get(&key).await.unwrap().unwrap());
    }

    let report = db.audit::<Order>().await.unwrap();
    let harmless = [(Flaw::Undeclared, "lines.colour", 1), (Flaw::Undeclared, "note", 1)];
    let wanted = [
        (Flaw::NotIndexed, "customer", 2),
        (Flaw::NotIndexed, "lines.product", 1),
        (Flaw::NotIndexed, "paid", 2),
        (Flaw::OtherType, "price", 1),
        (Flaw::StaleCompanion, "~shard~placed", 2),
        (Flaw::Missing, "paid", 2),
        (Flaw::OldName, "customer", 1),
    ];
    assert_eq!((report.rows, table(&report)), (9, [&wanted[..], &harmless].concat()));
    assert_eq!(report.findings[1].examples, [key!(Order, "order-7").untyped()]);

    let mut queries = vec![f.customer().eq("ada"), f.paid().eq(false), f.placed().ge(UNIX_EPOCH)];
    // That emulator finds nothing by a property of the entities in a list.
    if backend() != Backend::Firestore {
        queries.push(f.lines().element().fields().product().eq("tea"));
    }
    let counts = async || {
        let mut counts = Vec::new();
        for filter in &queries {
            counts.push(collect(db.query::<Order>().filter(filter.clone()).stream()).await.len());
        }
        counts
    };
    assert_eq!(counts().await, [7, 7, 8, 8][..queries.len()]);

    let summary = db.reindex::<Order>("repair").await.unwrap();
    assert_eq!((summary.rows, summary.changed, summary.failed), (9, 8, 0));
    assert_eq!(counts().await, vec![9; queries.len()]);
    let report = db.audit::<Order>().await.unwrap();
    assert_eq!(table(&report), harmless);
    for order in before {
        assert_eq!(*db.get(order.key()).await.unwrap().unwrap(), *order);
    }

    assert_eq!(db.reindex::<Order>("again").await.unwrap().changed, 0);
}

#[tokio::test]
async fn a_value_too_long_for_its_index_is_a_flaw_and_fails_the_reindex() {
    let fixture = Fixture::new().await;
    let long = || unindexed(text(&"x".repeat(1600)));
    spoil(&fixture, "name", &[("customer", Some(long()))]).await;
    spoil(&fixture, "line", &[("lines", Some(array([entity([("product", long())])])))]).await;
    spoil(&fixture, "note", &[("note", Some(long()))]).await;

    let error = fixture.db.reindex::<Order>("repair").await.unwrap_err();
    assert_eq!((error.kind(), error.summary().unwrap().failed), (ErrorKind::Incomplete, 2));
    let wanted = [
        (Flaw::TooLong, "customer", 1),
        (Flaw::TooLong, "lines.product", 1),
        (Flaw::Undeclared, "note", 1),
    ];
    assert_eq!(table(&fixture.db.audit::<Order>().await.unwrap()), wanted);
}

#[tokio::test]
async fn each_decode_failure_is_a_finding_and_hides_no_other_flaw() {
    let fixture = Fixture::new().await;
    let line = |product| entity([("product", product)]);
    let changes: [&[_]; _] = [
        &[("customer", None), ("paid", None)],
        &[("customer", Some(int(1))), ("placed", Some(text("noon"))), ("note", Some(int(1)))],
        &[("lines", Some(array([line(int(1))])))],
        &[("lines", Some(array([line(text("tea")), line(int(1))])))],
    ];
    for (at, changes) in changes.into_iter().enumerate() {
        spoil(&fixture, &format!("order-{at}"), changes).await;
    }
    let report = fixture.db.audit::<Order>().await.unwrap();
    let wanted = [
        (Flaw::Undecodable, "customer", 1),
        (Flaw::Undecodable, "customer", 1),
        (Flaw::Undecodable, "lines.product", 2),
        (Flaw::Undecodable, "placed", 1),
        (Flaw::NotIndexed, "paid", 1),
        (Flaw::Missing, "paid", 1),
        (Flaw::Undeclared, "note", 1),
    ];
    assert_eq!(table(&report), wanted);
    assert_eq!(report.count(Flaw::Undecodable, "customer"), 2);
    assert_eq!(report.to_string().lines().count(), 1 + wanted.len() + report.indexes.len());
}

#[tokio::test]
async fn what_cannot_be_read_or_written_is_reported_and_passed() {
    let fixture = Fixture::new().await;
    let broken = spoil(&fixture, "broken", &[("paid", Some(text("yes")))]).await;
    let invalid = spoil(&fixture, "invalid", &[("customer", Some(unindexed(text(""))))]).await;
    spoil(&fixture, "mendable", &[("paid", None)]).await;

    let report = fixture.db.audit::<Order>().await.unwrap();
    assert_eq!(report.findings[0].examples, [broken.untyped()]);
    assert!(!report.is_clean());
    let line = report.to_string().lines().nth(1).unwrap().to_owned();
    assert!(line.contains("undecodable") && line.contains(r#"property "paid""#), "{line}");

    let error = fixture.db.reindex::<Order>("repair").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incomplete);
    let summary = error.summary().unwrap();
    assert_eq!((summary.rows, summary.changed, summary.failed), (3, 1, 2));
    let mut errors = Vec::from_iter(summary.errors.iter().map(|it| (it.key().cloned(), it.kind())));
    errors.sort_by(|a, b| a.0.cmp(&b.0));
    let wanted = [(broken, ErrorKind::Decode), (invalid, ErrorKind::InvalidValue)];
    assert_eq!(errors, wanted.map(|(key, kind)| (Some(key.untyped()), kind)));
    assert_eq!(kind_of(fixture.db.reindex::<Order>("repair").await), ErrorKind::Incomplete);
    assert_eq!(fixture.db.jobs().await.unwrap()[0].state, JobState::Incomplete);
    assert_eq!(kind_of(fixture.db.read_only().reindex::<Order>("no").await), ErrorKind::ReadOnly);
}

#[tokio::test]
async fn dotted_properties_count_as_their_struct() {
    let fixture = Fixture::new().await;
    let dotted = [("lines", None), ("lines.product", Some(array([text("tea")])))];
    spoil(&fixture, "flat", &dotted).await;
    assert_eq!(table(&fixture.db.audit::<Order>().await.unwrap()), []);
}

#[tokio::test]
async fn a_sample_comes_from_all_over_and_nothing_is_written() {
    #[derive(Entity)]
    #[datastore(kind = "Item")]
    struct Small {
        number: u8,
    }

    let (engine, db) = embedded();
    fill(&db, 2000).await;
    let before = engine.usage();
    let commits = engine.count(Rpc::Commit);
    let report = db.audit_sample::<Small>(100).await.unwrap();
    assert!((90..=100).contains(&report.rows), "{report}");
    // The first 256 fit, and are about an eighth of the kind.
    assert!((60..report.rows).contains(&report.count(Flaw::Undecodable, "number")), "{report}");
    assert!((engine.usage() - before).reads < 150);
    assert_eq!(engine.count(Rpc::Commit), commits);
}

#[tokio::test]
async fn a_report_is_bounded_and_points_into_other_namespaces() {
    let (_, db) = embedded();
    let tenant = db.namespace("tenant").unwrap();
    let mut wide = Record::new();
    wide.set("number", 1).unwrap().set("odd", true).unwrap();
    (0..300).for_each(|at| _ = wide.set(&format!("p{at:03}"), at).unwrap());
    tenant.put(&key!(Item, "wide").untyped(), &wide).await.unwrap();

    let report = db.audit::<Item>().all_namespaces().await.unwrap();
    assert_eq!(report.findings.len(), 2 + 201);
    assert_eq!(report.count(Flaw::Undeclared, ""), 1);
    let (there, key) = db.follow(&report.findings[0].examples[0]).unwrap();
    assert!(there.get(&key).await.unwrap().is_some());

    assert_eq!(db.reindex::<Item>("everywhere").all_namespaces().await.unwrap().changed, 1);
    assert!(tenant.audit::<Item>().await.unwrap().is_clean());
}
