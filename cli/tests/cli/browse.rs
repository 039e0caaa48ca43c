//! The commands that only look.

use serde_json::json;
use typed_datastore::{Datastore, Entity, key};

use crate::*;

#[test]
fn kinds_and_namespaces_are_listed() {
    let tenant = r#"{"key":{"partitionId":{"namespaceId":"acme"},"path":[{"kind":"B","id":1}]}}"#;
    let dump = file(&(entity("A", 1, json!({})) + tenant));
    assert_eq!(out(&dump, &["namespaces"]), "(default)\nacme\n");
    assert_eq!(out(&dump, &["kinds"]), "A\n");
    assert_eq!(out(&dump, &["kinds", "--namespace", "acme"]), "B\n");
    assert_eq!(run(&dump, &["kinds"]).err, "");
    let dump = file(tenant);
    assert_has(&run(&dump, &["count", "B"]).err, &["entities in the namespace \"acme\""]);
}

#[test]
fn bytes_do_not_pass_for_other_types() {
    let values =
        [json!({"integerValue": 7}), json!({"stringValue": "7"}), json!({"blobValue": "Nw=="})];
    let lines = values.iter().zip(1..).map(|(it, id)| entity("A", id, json!({"p": it})));
    let dump = file(&String::from_iter(lines));
    let table = out(&dump, &["query", "A"]);
    assert_has(&table, &["A/1 7\n", "A/2 \"7\"\n", "A/3 b\"7\"\n"]);
}

#[test]
fn a_blob_that_is_too_large_to_inflate_is_not_called_damaged() {
    // The start of a zlib stream of zeros, in which each further zero byte stands for 1,032 more.
    let zeros = format!("eNrswQEBAAAAgJD+r+4ICgAA{}", "A".repeat(44_000));
    let blob = |it: &str| json!({"blobValue": it, "meaning": 22, "excludeFromIndexes": true});
    let dump = file(&entity("A", 1, json!({"large": blob(&zeros), "bad": blob("AAAA")})));
    let parts = ["large compressed bytes of over 32 MiB", "bad damaged compressed bytes"];
    assert_has(&out(&dump, &["get", "A/1"]), &parts);
}

#[test]
fn get_shows_types_flags_and_what_is_packed() {
    assert_has(
        &out(shop(), &["get", "Customer/ada"]),
        &[
            "joined timestamp yes 2023-03-14T09:26:53Z",
            r#"notes compressed text no "Asks for loose tea only.""#,
            r#"settings JSON no {"mail":true,"theme":"dark"}"#,
            r#"tags list of string yes ["vip", "early"]"#,
        ],
    );
    let order = out(shop(), &["get", "Customer/ada/Order/5629499534213120"]);
    assert_has(&order, &["[1] entity yes\n count integer no 1\n product key yes Product/teapot"]);
}

#[test]
fn get_takes_paths_and_all_four_key_strings() {
    let line = out(shop(), &["get", "--json", "Customer/ada"]);
    assert!(std::fs::read_to_string(shop()).unwrap().contains(&line));
    let java = "partition_id+%7B%0A++project_id%3A+%22shop%22%0A%7D%0Apath+%7B%0A++kind%3A+%22Customer%22\
                %0A++name%3A+%22ada%22%0A%7D%0A";
    let app_engine = "agRzaG9wchELEghDdXN0b21lciIDYWRhDA";
    for key in [
        r#"Customer("ada")"#,
        "kEg8KCEN1c3RvbWVyGgNhZGE",
        "Eg8KCEN1c3RvbWVyGgNhZGE",
        app_engine,
        java,
    ] {
        assert_eq!(out(shop(), &["get", "--json", key]), line, "{key}");
    }
    assert_eq!(run(shop(), &["get", app_engine, "--namespace", "acme"]).status, 2);
}

#[test]
fn every_key_that_a_query_prints_can_be_got() {
    let ids = [json!(7), json!(-7), json!("7"), json!("a/b"), json!("\"(\\\n\u{1b}"), json!("é f")];
    let dump = file(&String::from_iter(ids.iter().map(|id| entity("A/B", id.clone(), json!({})))));
    let table = out(&dump, &["query", "A/B"]);
    let got = table.lines().skip(1).map(|key| out(&dump, &["get", "--json", key]));
    assert_eq!(String::from_iter(got), out(&dump, &["query", "A/B", "--json"]));
    assert_eq!(table.lines().count(), 1 + ids.len());
}

#[test]
fn a_filter_finds_both_sorts_of_number_and_no_other_type() {
    let values = [
        json!({"nullValue": null}),
        json!({"integerValue": 2}),
        json!({"doubleValue": 2.0}),
        json!({"doubleValue": 2.5}),
        json!({"integerValue": 3}),
        json!({"doubleValue": "NaN"}),
        json!({"stringValue": "2"}),
        json!({"stringValue": "b"}),
        json!({"booleanValue": true}),
        json!({"keyValue": {"path": [{"kind": "B", "id": 1}]}}),
    ];
    let dump = file(&String::from_iter(
        values.iter().zip(1..).map(|(it, id)| entity("A", id, json!({"p": it}))),
    ));
    for (filter, count) in [
        ("p=2", 2),
        ("p == int:2", 1),
        ("p!=2", 8),
        ("p>2", 2),
        ("p>=2.1", 2),
        ("p<3", 3),
        ("p<=2.9", 3),
        ("p=\"2\"", 1),
        ("p=\">7\"", 0),
        ("p=2024-05-31-report", 0),
        ("p>a", 1),
        ("p<z", 2),
        ("\"p\"=null", 1),
        ("p=true", 1),
        ("p=key:B/1", 1),
    ] {
        assert_eq!(
            out(&dump, &["count", "A", "--where", filter]),
            format!("{count}\n"),
            "{filter}"
        );
    }
    assert_eq!(out(shop(), &["count", "Customer", "-w", "joined>2024-01-01"]), "2\n");
    assert_eq!(
        out(shop(), &["count", "Order", "--ancestor", "Customer/ada", "-w", "status=paid"]),
        "1\n"
    );
}

#[test]
fn a_query_sorts_and_says_when_it_leaves_rows_out() {
    let rows = (1..=60).map(|id| entity("A", id, json!({"n": {"integerValue": id}})));
    let dump = file(&String::from_iter(rows));
    let top = out(&dump, &["query", "A", "--order", "n:desc", "--limit", "2"]);
    assert_eq!(top, "KEY   n\nA/60  60\nA/59  59\n");
    let ran = run(&dump, &["query", "A"]);
    assert_eq!((ran.out.lines().count(), ran.err.contains("first 50")), (51, true));
    assert_eq!(out(&dump, &["query", "A", "--json"]).lines().count(), 60);
}

#[tokio::test]
async fn a_dump_has_no_jobs_and_no_catalog() {
    #[derive(Entity)]
    struct Task {
        #[datastore(index)]
        done: bool,
    }
    let db = Datastore::in_memory();
    db.put(&key!(Task, "a"), &Task { done: true }).await.unwrap();
    db.reindex::<Task>("index-done").await.unwrap();
    let mut dump = file("");
    db.dump(&[], &mut dump).await.unwrap();
    assert_has(&run(&dump, &["jobs"]).err, &["No job has run"]);
    assert_has(&run(&dump, &["indexes", "Task"]).err, &["No catalog lists"]);
}
