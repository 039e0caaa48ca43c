use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use typed_datastore::{CompositeIndex, Direction, ErrorKind, Indexes};

const VECTOR: &str = "name: v\n    vectorConfig:\n      dimension: 3\n      flat: {}";

/// A file with one index, whose last property starts with this line.
fn with_property(property: &str) -> String {
    format!("indexes:\n\n- kind: T\n  properties:\n  - name: a\n  - {property}\n")
}

fn with_ancestor(value: &str) -> String {
    format!("indexes:\n- kind: T\n  ancestor: {value}\n")
}

fn accepted() -> Vec<String> {
    let properties = [
        VECTOR,
        &VECTOR.replace('3', "0x10"),
        &VECTOR.replace('3', "010"),
        &format!("{VECTOR}\n  - name: b\n    direction: desc"),
        "name: at\n    mode: geospatial",
        "name: b\n    direction:\n    mode: ~\n    vectorConfig: null",
        "name: b\n    direction: 'descending'",
        "name: 'y'",
        "name: !!str y",
        "name: inf",
        "name: yEs",
        "name: nULL",
        "name: 08",
        "name: 1.2.3",
        "name: ~shard~at",
        "name: \"a\tb\" #\ttab",
        "name: >-\n      a\n      b",
        "{name: b, direction: desc}",
    ];
    let files =
        ["", "---\n", "indexes:\n...\n", "indexes:\n- kind: T\n", "application: s~a.com:app-1\n"];
    let ancestors = ["y", "N", "On", "FALSE"].map(with_ancestor);
    properties
        .map(with_property)
        .into_iter()
        .chain(files.map(String::from))
        .chain(ancestors)
        .collect()
}

/// Each with a word of our error.
fn refused() -> Vec<(String, &'static str)> {
    let names = ["y", "N", "off", "12", "0b1", "1:30", "1e3", ".5", ".inf", "2026-01-31", "=", "~"];
    let properties = [
        ("name:", "name"),
        ("name: !!int 1", "name"),
        ("name: !mine b", "name"),
        ("name: b\n    name: c", "name"),
        ("name: &b b", "anchors"),
        ("<<: {name: b}", "merge"),
        ("name:\tb", "\\t"),
        ("name: b\t", "\\t"),
        ("name: 0\u{2028}", "2028"),
        ("name: b # \u{7F}", "line 6"),
        ("name: b\n    direction: DESC", "DESC"),
        ("name: b\n    mode: flat", "flat"),
        ("name: b\n    mode: geospatial\n  - name: c\n    direction: asc", "geospatial"),
        (&format!("{VECTOR}\n    direction: asc"), "two of"),
        (&format!("{VECTOR}\n  - {VECTOR}"), "more than one vector"),
        (&VECTOR.replace('3', "'3'"), "3"),
        (&VECTOR.replace("{}", ""), "flat"),
        (&VECTOR.replace("\n      flat: {}", ""), "flat"),
    ];
    let files = [
        ("indexes:\n---\nindexes:\n", "document"),
        ("indexes:\n---\n", "document"),
        ("indexes:\n-\n", "kind"),
        ("indexes: ''\n", "line 1"),
        ("application: My_App\n", "application"),
    ];
    let names = names.map(|name| (with_property(&format!("name: {name}")), "line 6"));
    let ancestors = ["'yes'", "yEs", "1", ""].map(|it| (with_ancestor(it), "line 3"));
    let properties = properties.map(|(property, word)| (with_property(property), word));
    let files = files.map(|(file, word)| (file.to_owned(), word));
    names.into_iter().chain(ancestors).chain(properties).chain(files).collect()
}

/// Short names of the characters that mean something to YAML.
fn odd_names() -> Vec<String> {
    let pieces: Vec<_> =
        "0 1 7 9 59 _ . : - + e E x b o y n N on no inf nan ~ = < # , [ { ? ! & * | ' \" \\ % @ \
        é 🦀 \t \n \r \0 \u{85} \u{A0} \u{2028} \u{FEFF} \u{FFFF} 2026-01-31 T10:00:00"
            .split(' ')
            .chain([" "])
            .collect();
    let mut rng = fastrand::Rng::with_seed(19);
    let mut name =
        |among: usize| (0..rng.usize(1..5)).map(|_| pieces[rng.usize(..among)]).collect();
    let numeric: Vec<String> = (0..1_000).map(|_| name(15)).collect();
    let any: Vec<String> = (0..1_000).map(|_| name(pieces.len())).collect();
    let single = pieces.iter().map(|piece| piece.to_string());
    single.chain(numeric).chain(any).chain(["long name ".repeat(140) + "."]).collect()
}

fn index_on(name: &str) -> Indexes {
    Indexes::from_iter([CompositeIndex::new(name).property(name, Direction::Ascending)])
}

#[test]
fn what_the_sdk_accepts_is_read_and_kept() {
    for file in accepted() {
        let indexes: Indexes = file.parse().unwrap_or_else(|error| panic!("{error}\n{file}"));
        assert_eq!(indexes.to_string().parse::<Indexes>().unwrap(), indexes);
    }
    let file = with_property(VECTOR);
    assert_eq!(file.parse::<Indexes>().unwrap().to_string(), file);
}

#[test]
fn what_the_sdk_refuses_is_refused() {
    for (file, word) in refused() {
        let error = file.parse::<Indexes>().expect_err(&file);
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(word), "{error}");
    }
}

#[test]
fn any_name_is_written_so_that_it_reads_back() {
    assert!(index_on("y").to_string().contains("name: \"y\""));
    for name in odd_names() {
        let indexes = index_on(&name);
        assert_eq!(indexes.to_string().parse::<Indexes>().unwrap(), indexes);
    }
}

/// What the SDK's parser makes of each file: its indexes, or null.
fn read_by_sdk(files: &[String]) -> Vec<Value> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/suite/index_files/sdk_parser.py");
    let mut python = Command::new("python3");
    let mut python =
        python.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    python.stdin.take().unwrap().write_all(json!(files).to_string().as_bytes()).unwrap();
    let read: Vec<Value> =
        serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(read.len(), files.len());
    read
}

#[test]
#[ignore = "run by scripts/check-indexes"]
fn the_sdk_reads_the_names_that_we_write() {
    let names = odd_names();
    let files: Vec<_> = names.iter().map(|name| index_on(name).to_string()).collect();
    for (name, read) in names.iter().zip(read_by_sdk(&files)) {
        assert_eq!(read, json!([[name, false, [[name, false, null, null]]]]), "{name:?}");
    }
}

#[test]
#[ignore = "run by scripts/check-indexes"]
fn the_sdk_accepts_the_same_files_and_finds_the_same_in_them() {
    // On purpose we are stricter with Unicode's line breaks, a stray byte order mark and empty names.
    let is_comparable =
        |name: &String| !name.contains(['\u{85}', '\u{2028}', '\u{FEFF}']) && name != "|";
    let unquoted = odd_names()
        .into_iter()
        .filter(is_comparable)
        .map(|name| with_property(&format!("name: {name}")));
    let refused = refused().into_iter().map(|(file, _)| file);
    let files: Vec<_> = accepted().into_iter().chain(refused).chain(unquoted).collect();
    let rewrite = |file: &String| file.parse::<Indexes>().map_or("[".into(), |it| it.to_string());
    let rewritten: Vec<_> = files.iter().map(rewrite).collect();

    let readings = read_by_sdk(&files).into_iter().zip(read_by_sdk(&rewritten));
    let differences: Vec<_> = files
        .iter()
        .zip(readings)
        .filter(|(_, (theirs, ours))| theirs != ours)
        .map(|(file, (theirs, ours))| format!("{file:?}: the SDK reads {theirs}, and we {ours}"))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
