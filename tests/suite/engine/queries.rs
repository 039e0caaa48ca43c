use pb::aggregation_query::aggregation::{Avg, Count, Operator, Sum};
use pb::key::path_element::IdType;
use pb::mutation::Operation;
use pb::query_result_batch::MoreResultsType;

use super::*;

#[tokio::test]
async fn values_sort_by_type_and_come_back_from_a_projection() {
    let ascending = [
        null(),
        int(i64::MIN),
        int(7),
        value(ValueType::BooleanValue(false)),
        value(ValueType::BlobValue(vec![0xFF])),
        text(""),
        text("a"),
        text("a\0"),
        text("ab"),
        double(f64::NEG_INFINITY),
        double(-1.5),
        double(3.2),
        value(ValueType::GeoPointValue(Default::default())),
        value(ValueType::KeyValue(key(-1))),
        value(ValueType::KeyValue(path(&[("T", Some(IdType::Name("a".into())))]))),
    ];
    let db = Db::default();
    let all = ascending.iter().rev().zip(1..).map(|(value, id)| put(id, &[("p", value.clone())]));
    db.commit(all.collect()).await.unwrap();
    for order in ["p", "-p"] {
        let batch = db.batch(projecting(&["p"], query(vec![], &[order])), None).await.unwrap();
        let rows =
            batch.entity_results.into_iter().map(|row| row.entity.unwrap().properties["p"].clone());
        let mut rows: Vec<_> = rows.collect();
        if order == "-p" {
            rows.reverse();
        }
        assert_eq!(rows, ascending.clone().map(|value| pb::Value { meaning: 18, ..value }));
    }
}

#[tokio::test]
async fn batches_hold_300_rows_and_every_cursor_resumes() {
    let db = Db::numbered(1_500).await;
    let all = query(vec![], &["-n"]);
    let batch = db.batch(all.clone(), None).await.unwrap();
    assert_eq!(
        (batch.entity_results.len(), batch.more_results()),
        (300, MoreResultsType::NotFinished)
    );
    let cursor = |row: usize| batch.entity_results[row].cursor.clone();
    let between = pb::Query { start_cursor: cursor(0), end_cursor: cursor(2), ..all.clone() };
    assert_eq!(db.ids(between).await, [1_499, 1_498]);
    assert_eq!(
        db.ids(pb::Query { offset: 1_200, limit: Some(2), ..all.clone() }).await,
        [300, 299]
    );

    let reversed = pb::Query { start_cursor: cursor(1), ..query(vec![], &["n", "-__key__"]) };
    assert_eq!(db.ids(reversed).await, [1_499, 1_500]);
    let other = pb::Query { start_cursor: cursor(0), ..query(vec![], &["odd"]) };
    assert_eq!(code(db.batch(other, None).await), Some(Code::InvalidArgument));

    db.limit_query_batches(7).send_empty_batches(0.5);
    assert_eq!(db.ids(all).await, Vec::from_iter((1..=1_500).rev()));
}

#[tokio::test]
async fn filters_combine() {
    let db = Db::numbered(9).await;
    db.limit_query_batches(2);
    let n = |op, n| filter("n", op, int(n));
    let odd = || filter("odd", Op::Equal, int(1));
    let cases = [
        (query(vec![odd(), n(Op::GreaterThan, 3)], &["-n"]), vec![9, 7, 5]),
        (query(vec![or(vec![odd(), n(Op::LessThan, 3)])], &[]), vec![1, 2, 3, 5, 7, 9]),
        (query(vec![filter("n", Op::In, array([8, 2, 2].map(int)))], &["-n"]), vec![8, 2]),
        (query(vec![odd(), filter("n", Op::NotIn, array([3, 9].map(int)))], &[]), vec![1, 5, 7]),
        (query(vec![n(Op::LessThan, 6), filter("odd", Op::NotEqual, int(1))], &[]), vec![2, 4]),
        (query(vec![filter("n", Op::Equal, double(1.0))], &[]), vec![]),
        (query(vec![], &["absent"]), vec![]),
        (
            pb::Query {
                distinct_on: vec![property("odd").unwrap()],
                ..query(vec![], &["odd", "-n"])
            },
            vec![8, 9],
        ),
    ];
    for (query, ids) in cases {
        assert_eq!(db.ids(query.clone()).await, ids, "{query:?}");
    }
}

#[tokio::test]
async fn arrays_embedded_entities_and_ancestors_are_indexed() {
    let db = Db::default();
    let child = path(&[("T", Some(IdType::Id(1))), ("T", Some(IdType::Id(4)))]);
    let stored = vec![
        put(1, &[("a", array([1, 9].map(int))), ("e", entity([("x", int(1))]))]),
        put(2, &[("a", array([int(5), unindexed(int(9))])), ("e.x", int(1))]),
        put(3, &[("a", array([])), ("e", unindexed(entity([("x", int(1))])))]),
        write(Operation::Upsert, child, &[("a", int(0))]),
    ];
    db.commit(stored).await.unwrap();
    let a = |op, n| filter("a", op, int(n));
    let family = || vec![filter("__key__", Op::HasAncestor, value(ValueType::KeyValue(key(1))))];
    assert_eq!(db.ids(query(vec![a(Op::Equal, 1), a(Op::Equal, 9)], &[])).await, [1]);
    assert_eq!(db.ids(query(vec![a(Op::GreaterThan, 1), a(Op::LessThan, 9)], &[])).await, [2]);
    assert_eq!(db.ids(query(vec![], &["-a"])).await, [1, 2, 4]);
    assert_eq!(db.ids(query(vec![filter("e.x", Op::Equal, int(1))], &[])).await, [1, 2]);
    assert_eq!(db.ids(query(family(), &["a"])).await, [4, 1]);
    assert_eq!(db.ids(pb::Query { kind: vec![], ..query(family(), &[]) }).await, [1, 4]);
    db.limit_query_batches(1);
    assert_eq!(db.ids(query(vec![], &["-a"])).await, [1, 2, 1, 4], "repeats across batches");
}

#[tokio::test]
async fn queries_that_the_service_refuses_are_refused() {
    let db = Db::numbered(1).await;
    let among = |name, op, count| filter(name, op, array((0..count).map(int)));
    let ancestor = filter("__key__", Op::HasAncestor, value(ValueType::KeyValue(key(1))));
    let refused = [
        query(vec![among("n", Op::In, 0)], &[]),
        query(vec![among("n", Op::In, 31)], &[]),
        query(vec![among("n", Op::NotIn, 11)], &[]),
        query(vec![among("n", Op::In, 6), among("odd", Op::In, 6)], &[]),
        query(vec![among("n", Op::NotIn, 1), among("odd", Op::In, 2)], &[]),
        query(vec![filter("n", Op::NotEqual, int(1)), filter("odd", Op::NotEqual, int(1))], &[]),
        query(vec![filter("n", Op::LessThan, int(1))], &["odd"]),
        query(vec![filter("__key__", Op::Equal, int(1))], &[]),
        query(vec![or(vec![])], &[]),
        query(vec![], &["n", "-n"]),
        pb::Query { distinct_on: vec![property("__key__").unwrap()], ..query(vec![], &[]) },
        query(vec![or(vec![ancestor, filter("n", Op::Equal, int(1))])], &[]),
        projecting(&["n"], query(vec![filter("n", Op::Equal, int(1))], &[])),
        projecting(&["n", "n"], query(vec![], &[])),
        pb::Query { kind: vec![], ..query(vec![], &["n"]) },
        pb::Query { limit: Some(-1), ..query(vec![], &[]) },
        pb::Query { start_cursor: b"made up by a user".to_vec(), ..query(vec![], &[]) },
        pb::Query { distinct_on: vec![property("odd").unwrap()], ..query(vec![], &["n"]) },
    ];
    for query in refused {
        assert_eq!(
            code(db.batch(query.clone(), None).await),
            Some(Code::InvalidArgument),
            "{query:?}"
        );
    }
}

#[tokio::test]
async fn a_page_scans_its_own_rows_and_is_billed_for_them() {
    let db = Db::numbered(3_000).await;
    let then = db.lookup([1], None).await.unwrap().read_time.map(Read::ReadTime);
    db.commit((1..=2_000).map(delete).collect()).await.unwrap();
    let page =
        pb::Query { limit: Some(10), ..query(vec![filter("odd", Op::Equal, int(1))], &["n"]) };
    for (read, first) in [(None, 2_001), (then, 1)] {
        let before = db.usage();
        assert_eq!(db.ids_at(page.clone(), read).await[0], first);
        let used = db.usage() - before;
        assert_eq!((used.reads, used.index_entries_scanned), (10, 10));
    }
    let before = db.usage();
    db.ids(projecting(&["__key__"], page)).await;
    let used = db.usage() - before;
    assert_eq!((used.reads, used.small_operations), (1, 10));
    assert_eq!((before.writes, before.deletes), (3_000, 2_000));
}

#[tokio::test]
async fn aggregations_see_entities_that_have_every_aggregated_property() {
    let db = Db::numbered(4).await;
    db.commit(vec![put(5, &[]), put(6, &[("n", text("no number"))])]).await.unwrap();
    let run = async |operators: Vec<Operator>| {
        let count = operators.len();
        let aggregations = operators.into_iter().map(|it| pb::aggregation_query::Aggregation {
            operator: Some(it),
            ..Default::default()
        });
        let query = pb::AggregationQuery {
            aggregations: aggregations.collect(),
            query_type: Some(pb::aggregation_query::QueryType::NestedQuery(query(vec![], &[]))),
        };
        let request = pb::RunAggregationQueryRequest {
            project_id: PROJECT.into(),
            query_type: Some(pb::run_aggregation_query_request::QueryType::AggregationQuery(query)),
            ..Default::default()
        };
        let reply: pb::RunAggregationQueryResponse =
            db.call(Rpc::RunAggregationQuery, request).await.unwrap();
        let values = &reply.batch.unwrap().aggregation_results[0].aggregate_properties;
        Vec::from_iter((1..=count).map(|n| values[&format!("property_{n}")].clone()))
    };
    let count = |up_to| Operator::Count(Count { up_to });
    let avg = |name| Operator::Avg(Avg { property: property(name) });
    let sum = Operator::Sum(Sum { property: property("n") });
    assert_eq!(run(vec![count(None), count(Some(2))]).await, [int(6), int(2)]);
    assert_eq!(run(vec![count(None), sum, avg("n")]).await, [int(5), int(10), double(2.5)]);
    assert_eq!(run(vec![avg("absent")]).await, [null()]);
}

#[tokio::test]
async fn metadata_scatter_and_explain_describe_the_data() {
    let db = Db::numbered(4_000).await;
    let names = async |kind: &str| {
        let query = pb::Query {
            kind: vec![pb::KindExpression { name: kind.into() }],
            ..Default::default()
        };
        let rows = db.batch(query, None).await.unwrap().entity_results.into_iter();
        Vec::from_iter(
            rows.map(|row| row.entity.unwrap().key.unwrap().path.pop().unwrap().id_type.unwrap()),
        )
    };
    assert_eq!(names("__namespace__").await, [IdType::Id(1)]);
    assert_eq!(names("__kind__").await, [IdType::Name("T".into())]);
    assert_eq!(names("__property__").await, ["n", "odd"].map(|name| IdType::Name(name.into())));
    assert!((15..50).contains(&db.ids(query(vec![], &["__scatter__"])).await.len()));

    for analyze in [false, true] {
        let request = query_request(query(vec![filter("n", Op::LessThan, int(4))], &[]), None);
        let request = pb::RunQueryRequest {
            explain_options: Some(pb::ExplainOptions { analyze }),
            ..request
        };
        let reply: pb::RunQueryResponse = db.call(Rpc::RunQuery, request).await.unwrap();
        assert_eq!(reply.batch.is_some(), analyze);
        let stats = reply.explain_metrics.unwrap().execution_stats;
        assert_eq!(stats.map(|stats| stats.results_returned), analyze.then_some(3));
    }
}
