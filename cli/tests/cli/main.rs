//! Runs the program as a user would. Every run has `--file` or a closed port on loopback, so none
//! reaches for a network.

mod browse;
mod conventions;
mod models;
mod profile;
mod transfer;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

struct Ran {
    status: i32,
    out: String,
    err: String,
}

fn shop() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/shop.jsonl")
}

fn command(dump: impl AsRef<Path>, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_typed-datastore"));
    command.arg("--file").arg(dump.as_ref()).args(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run_with_input(dump: impl AsRef<Path>, args: &[&str], input: &str) -> Ran {
    let mut child = command(dump, args).spawn().unwrap();
    // It may end without reading.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Ran { status: output.status.code().unwrap(), out, err }
}

fn run(dump: impl AsRef<Path>, args: &[&str]) -> Ran {
    run_with_input(dump, args, "")
}

/// The output of a run that must succeed.
#[track_caller]
fn out(dump: impl AsRef<Path>, args: &[&str]) -> String {
    let ran = run(dump, args);
    assert_eq!(ran.status, 0, "{args:?}: {}", ran.err);
    ran.out
}

fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

/// A line of fixtures. `id` is a name or a number.
fn entity(kind: &str, id: impl Into<Value>, properties: Value) -> String {
    let id = id.into();
    let step = json!({"kind": kind, (if id.is_string() { "name" } else { "id" }): id});
    json!({"key": {"path": [step]}, "properties": properties}).to_string() + "\n"
}

/// Asserts that `text` has each of `parts`, however many spaces stand between their words.
#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let squeezed = Vec::from_iter(text.split(' ').filter(|it| !it.is_empty())).join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "no {part:?} in:\n{text}");
    }
}
