//! `dump`, `load` and `delete`.

use std::fs;

use crate::*;

fn without_header(dump: &str) -> &str {
    dump.split_once('\n').unwrap().1
}

#[test]
fn a_dump_of_a_dump_is_the_same() {
    let original = fs::read_to_string(shop()).unwrap();
    let ran =
        run_with_input("-", &["dump"], &format!("\u{feff}{}", original.replace('\n', "\r\n\r\n")));
    assert_eq!(without_header(&ran.out), without_header(&original));
    assert_eq!(ran.err, "Dumped 11 entities from the default namespace.\n");

    let ran = run(shop(), &["dump", "Product", "Ordre", "Product"]);
    assert_eq!(ran.out.lines().count(), 4);
    assert_has(&ran.err, &["no entity of the kind \"Ordre\""]);
}

#[test]
fn an_output_file_is_whole_or_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.jsonl");
    let output = path.to_str().unwrap();
    assert_eq!(out(shop(), &["dump", "Order", "--output", output]), "");
    let written = fs::read_to_string(&path).unwrap();
    assert_eq!(out(&path, &["count", "Order"]), "5\n");

    let expired = run(shop(), &["dump", "--at", "2020-01-01T00:00:00Z", "--output", output]);
    assert_has(&expired.err, &["snapshot has expired"]);
    assert_eq!(run(&path, &["dump", "--output", output]).status, 2);
    out(&path, &["delete", "Order", "--yes"]);
    out(&path, &["load", shop().to_str().unwrap()]);
    assert_eq!(fs::read_to_string(&path).unwrap(), written);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_load_overwrites_only_when_asked() {
    let orders = file(&out(shop(), &["dump", "Order"]));
    let whole = fs::read_to_string(shop()).unwrap();
    let load =
        |args: &[&str]| run_with_input(&orders, &[&["load", "-"], args].concat(), &whole).err;
    assert_has(&load(&[]), &["Stored 6 entities", "Skipped 5 entities"]);
    let advice = r#"an index of "Customer", "Order", "Product". Run `reindex`"#;
    assert_has(&load(&["--overwrite"]), &["Stored 11 entities", advice]);
    assert_has(&load(&["--namespace", "acme", "--max-rate", "400"]), &["Stored 11 entities"]);

    let cut = whole.trim_end().rsplit_once('\n').unwrap().0;
    let ran = run_with_input(&orders, &["load", "-"], cut);
    assert_eq!(ran.status, 4);
    assert_has(&ran.err, &["line 12: the dump was cut short"]);
}

#[test]
fn a_key_that_comes_twice_is_refused_by_load_and_file_alike() {
    let twice = file(&entity("A", 1, json!({})).repeat(2));
    for ran in [run(&twice, &["kinds"]), run(shop(), &["load", twice.path().to_str().unwrap()])] {
        assert_eq!(ran.status, 4);
        assert_has(&ran.err, &["line 2", "an earlier line"]);
    }
}

#[test]
fn a_delete_shows_the_count_and_asks() {
    let ran = run_with_input(shop(), &["delete", "Order"], "yes\n");
    assert_has(&ran.err, &["5 entities of the kind \"Order\"", "Type yes", "Deleted 5 entities"]);
    assert_eq!(run_with_input(shop(), &["delete", "Order"], "no\n").status, 9);

    let moved = r#""projectId":"shop","namespaceId":"acme"}"#;
    let tenant =
        file(&fs::read_to_string(shop()).unwrap().replace(r#""projectId":"shop"}"#, moved));
    let ran = run(&tenant, &["delete", "--all-kinds", "--namespace", "acme", "--yes"]);
    assert_has(&ran.err, &["4 entities of the kind \"Customer\"", "Deleted 11 entities"]);
    assert!(!ran.err.contains("Type yes"));
    for args in [&["--all-kinds"][..], &["--namespace", "acme"], &["TypedDatastoreCatalog"]] {
        assert_eq!(run(&tenant, &[&["delete", "--yes"], args].concat()).status, 2, "{args:?}");
    }
}
