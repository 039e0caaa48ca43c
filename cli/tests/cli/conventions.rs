//! What every command-line tool should do.

use serde_json::json;

use crate::*;

#[test]
fn each_sort_of_failure_has_its_status_and_prints_no_data() {
    let damaged = file("\n{\n");
    for (dump, args, status, reason) in [
        (&*shop(), &["get", "Customer"][..], 2, "a path is like"),
        (&shop(), &["count", "Order", "-w", "total"], 2, "a filter is"),
        (&shop(), &["count", "Order", "-w", "total>null"], 2, "compare numbers"),
        (&shop(), &["count", "Order", "-w", "total=>7"], 2, "the operators are"),
        (&shop(), &["count", "Order", "-w", "total<>7"], 2, "the operators are"),
        (&shop(), &["count", "Order", "-w", "at=2024-13-01"], 2, "no valid time"),
        (&shop(), &["count", "Order", "-w", "total<1e999"], 2, "too large"),
        (&shop(), &["count", "Order", "-w", "total=double:NaN"], 2, "no filter finds NaN"),
        (&shop(), &["load", "-"], 4, "the input is empty"),
        (&shop(), &["kinds", "--namespace", "a/b"], 2, "a namespace holds"),
        (&shop(), &["get", "Customer/nobody"], 3, "there is no Customer/nobody"),
        (&shop(), &["model", "Customer", "Ordre"], 3, "\"Ordre\""),
        (damaged.path(), &["kinds"], 4, "line 2"),
        (Path::new("no-such.jsonl"), &["kinds"], 4, "no-such.jsonl"),
        (&shop(), &["delete", "Order"], 9, "nothing was deleted"),
    ] {
        let ran = run(dump, args);
        assert_eq!((ran.status, &*ran.out), (status, ""), "{args:?}: {}", ran.err);
        assert_has(&ran.err, &[reason]);
    }
}

#[test]
fn the_ndb_cache_reaches_the_builder_unless_it_is_empty() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let certificate = file("");
    let certificate = ["--ndb-cache-certificate", certificate.path().to_str().unwrap()];
    for (variable, args, reason) in [
        ("", &["--ndb-cache", "nonsense"][..], "the URL must be redis://"),
        ("nonsense", &[], "the URL must be redis://"),
        ("", &certificate, "needs an `ndb_cache`"),
    ] {
        let output = Command::new(env!("CARGO_BIN_EXE_typed-datastore"))
            .args(["--project", "p", "--emulator", &closed.to_string(), "kinds"])
            .args(args)
            .env("TYPED_DATASTORE_NDB_CACHE", variable)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert_has(str::from_utf8(&output.stderr).unwrap(), &[reason]);
    }
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let help = out(shop(), &["--help"]);
    let commands = help.lines().skip_while(|it| *it != "Commands:").skip(1);
    let names = commands.map_while(|it| it.split_whitespace().next()).filter(|it| *it != "help");
    let names = Vec::from_iter(names);
    assert_eq!(names.len(), 13);
    let script = out(shop(), &["completions", "bash"]);
    for name in names {
        assert_has(
            &out(shop(), &[name, "--help"]),
            &["Example", &format!("typed-datastore {name}")],
        );
        assert!(script.contains(name));
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    for args in [&["dump"][..], &["query", "Order"], &["model", "Order"], &["completions", "zsh"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(shop(), args).stdout(writer).output().unwrap();
        assert!(output.status.success() && !output.stderr.starts_with(b"error"), "{output:?}");
    }
}

#[test]
fn stored_text_cannot_reach_the_terminal_as_codes() {
    let codes = "\u{1b}[2J\r\u{9b}\u{7}\u{7f}\u{202e}";
    let properties = json!({
        codes: {"stringValue": codes},
        // The JSON string "\u009b".
        "json": {"blobValue": "WyJcdTAwOWIiXQ=="},
        "inner": {"entityValue": {"properties": {codes: {"keyValue": {"path": [{"kind": codes, "name": codes}]}}}}},
    });
    let dump = file(&entity(codes, codes, properties));
    let path = format!("{codes:?}/{codes:?}");
    let bad = file(&json!({codes: 1}).to_string());
    let runs = [
        &["kinds"][..],
        &["get", &path],
        &["get", &path, "--json"],
        &["query", codes],
        &["profile", codes],
        &["model", codes],
        &["dump"],
        &["delete", codes, "--yes"],
    ];
    let runs = runs.iter().map(|args| (0, run(&dump, args))).chain([(4, run(&bad, &["kinds"]))]);
    for (status, ran) in runs {
        let text = ran.out + &ran.err;
        assert!(ran.status == status && text.contains("[2J"), "{text:?}");
        assert!(text.chars().all(|it| it == '\n' || (' '..='~').contains(&it)), "{text:?}");
    }
}
