//! Keys as text. The strings here are fixed: they live on in links and other databases.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, ErrorKind, Key, KeyId, Kind, Record, key};

use crate::support::*;

#[derive(Entity, Debug)]
struct A {}

#[derive(Entity, Debug)]
#[datastore(parent = A)]
struct B {
    link: Option<Key<B>>,
}

const OURS: &str = "kEgYKAUEQrAISBgoBQhoBeA";
const APP_ENGINE: &str = "agZzfmRlbW9yEAsSAUEYrAIMCxIBQiIBeAyiAQJucw";
const NDB: &str = "agRkZW1vchALEgFBGKwCDAsSAUIiAXgMogECbnM";
const GO: &str = "CgQiAm5zEgYKAUEQrAISBgoBQhoBeA";
const JAVA: &str = "partition_id+%7B%0A++project_id%3A+%22demo%22%0A++namespace_id%3A+%22ns%22%0A%7D%0A\
    path+%7B%0A++kind%3A+%22A%22%0A++id%3A+300%0A%7D%0Apath+%7B%0A++kind%3A+%22B%22%0A++name%3A+%22x%22%0A%7D%0A";

fn the_key() -> Key<B> {
    key!(B, "x", parent = key!(A, 300))
}

fn handle(project: &str, namespace: &str) -> Datastore {
    let db = Datastore::builder(project).in_memory(&Engine::new()).unwrap();
    if namespace.is_empty() { db } else { db.namespace(namespace).unwrap() }
}

#[test]
fn our_form_is_fixed_and_names_no_partition() {
    assert_eq!(the_key().to_string(), OURS);
    assert_eq!(OURS.parse::<Key<B>>().unwrap(), the_key());
    assert_eq!(OURS.parse::<Key<Record>>().unwrap(), the_key().untyped());
}

#[tokio::test]
async fn every_format_gives_the_key_that_was_built() {
    let db = handle("demo", "ns");
    for text in [OURS, APP_ENGINE, NDB, GO, JAVA, &format!("{APP_ENGINE}==")] {
        assert_eq!(db.parse_key::<B>(text).unwrap(), the_key(), "{text}");
    }
}

#[tokio::test]
async fn app_engines_format_is_written_with_and_without_a_location() {
    let db = handle("demo", "ns");
    assert_eq!(db.app_engine_key(&the_key(), Some("s~")).unwrap(), APP_ENGINE);
    assert_eq!(db.app_engine_key(&the_key(), None).unwrap(), NDB);
    assert_eq!(kind_of(db.app_engine_key(&the_key(), Some("s"))), ErrorKind::Misuse);

    let foreign: Key<B> = NDB.parse().unwrap();
    assert_eq!(handle("other", "").app_engine_key(&foreign, None).unwrap(), NDB);
}

#[tokio::test]
async fn a_named_database_is_part_of_the_string() {
    let builder = Datastore::builder("demo").database("second");
    let (named, default) = (builder.in_memory(&Engine::new()).unwrap(), handle("demo", ""));
    let text = named.app_engine_key(&key!(A, 1), None).unwrap();
    assert_eq!(text, "agRkZW1vcgcLEgFBGAEMugEGc2Vjb25k");
    assert_eq!(named.parse_key(&text).unwrap(), key!(A, 1));
    assert_eq!(kind_of(default.parse_key::<A>(&text)), ErrorKind::WrongPartition);
}

#[tokio::test]
async fn another_tenants_string_is_refused_however_it_is_parsed() {
    let go_default_namespace = &OURS[1..];
    for text in [APP_ENGINE, GO, JAVA, go_default_namespace] {
        let db = handle("demo", "other");
        assert_eq!(kind_of(db.parse_key::<B>(text)), ErrorKind::WrongPartition);
        let key: Key<B> = text.parse().unwrap();
        assert_eq!(kind_of(db.get(&key).await), ErrorKind::WrongPartition);
        assert_eq!(kind_of(db.delete(&key).await), ErrorKind::WrongPartition);
        assert_eq!(kind_of(db.put(&key, &B { link: None }).await), ErrorKind::WrongPartition);
        // Our own form does not launder it.
        assert_eq!(key.to_string().parse::<Key<B>>().unwrap(), key);
        assert_eq!(kind_of(db.parse_key::<B>(&key.to_string())), ErrorKind::WrongPartition);
    }
    assert_eq!(kind_of(handle("other", "ns").parse_key::<B>(NDB)), ErrorKind::WrongPartition);
    assert_eq!(handle("other", "ns").parse_key(GO).unwrap(), the_key());
}

#[tokio::test]
async fn a_parsed_key_works_on_the_handle_that_it_names() {
    let db = db().await.namespace("ns").unwrap();
    let parsed: Key<B> = GO.parse().unwrap();
    assert_eq!(parsed, the_key());
    db.put(&parsed, &B { link: Some(parsed.clone()) }).await.unwrap();
    let found = db.get(&parsed).await.unwrap().unwrap();
    assert_eq!((found.key(), &found.link), (&the_key(), &Some(the_key())));
}

#[test]
fn a_string_is_read_as_urls_and_people_deliver_it() {
    let db = handle("demo", "ns");
    let decoded_java =
        JAVA.replace('+', " ").replace("%0A", "\n").replace("%7B", "{").replace("%7D", "}");
    let decoded_java = decoded_java.replace("%3A", ":").replace("%22", "\"");
    let padded = [format!("{APP_ENGINE}%3D%3d"), format!("{NDB}%3D")];
    for text in [OURS, APP_ENGINE, NDB, GO, JAVA, &decoded_java, &padded[0], &padded[1]] {
        for (before, after) in [("", ""), (" ", " "), ("\t", "\r\n"), ("\u{a0}", "\n")] {
            assert_eq!(
                db.parse_key(&format!("{before}{text}{after}")).ok(),
                Some(the_key()),
                "{text}"
            );
        }
    }
    for text in [OURS, APP_ENGINE, GO, JAVA] {
        assert_eq!(db.parse_key::<B>(&format!("%20{text}%0D%0A")).unwrap(), the_key());
    }
}

#[test]
fn the_ancestors_must_be_the_models() {
    #[derive(Entity)]
    #[datastore(parent = Self, parent = B)]
    struct Tree {}
    #[derive(Entity)]
    #[datastore(shared)]
    struct Theirs {}

    fn accepts<T: Entity>(kinds: &[&str]) -> bool {
        let mut kinds = kinds.iter().map(|kind| Kind::new(*kind).unwrap());
        let id = || KeyId::from_name("admin").unwrap();
        let root = kinds.next().unwrap().key(id());
        let text = kinds.fold(root, |key, kind| kind.key_below(&key, id())).to_string();
        let parsed = handle("demo", "").parse_key::<T>(&text);
        assert_eq!(serde_json::from_value::<Key<T>>(text.into()).is_ok(), parsed.is_ok());
        parsed.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidKey)).is_ok()
    }
    assert!(accepts::<A>(&["A"]) && !accepts::<A>(&["Junk", "A"]) && !accepts::<A>(&["A", "A"]));
    assert!(
        accepts::<B>(&["A", "B"]) && !accepts::<B>(&["B"]) && !accepts::<B>(&["Junk", "A", "B"])
    );
    assert!(accepts::<Tree>(&["Tree", "Tree"]) && accepts::<Tree>(&["A", "B", "Tree", "Tree"]));
    assert!(!accepts::<Tree>(&["B", "Tree", "Tree"]));
    assert!(accepts::<Theirs>(&["Junk", "Theirs"]) && accepts::<Record>(&["Junk", "A"]));
}

#[tokio::test]
async fn any_name_survives_every_format() {
    let db = handle("demo", "");
    let names = ["a/b", "é \"+%\\\n'", &"x".repeat(1500)].map(Key::<A>::legacy_name);
    let ids = [-1, i64::MIN, i64::MAX].map(Key::<A>::legacy_id);
    for key in names.into_iter().chain(ids).map(Result::unwrap) {
        let ours = key.to_string();
        assert!(ours.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)));
        assert_eq!(db.parse_key(&ours).unwrap(), key);
        assert_eq!(db.parse_key(&db.app_engine_key(&key, Some("e~")).unwrap()).unwrap(), key);
    }
    let encoded = "partition_id+%7B%0A++project_id%3A+%22demo%22%0A%7D%0Apath+%7B%0A++kind%3A+%22A%22\
        %0A++name%3A+%22%5C303%5C251+%5C%22%2B%25%5C%5C%5Cn%5C%27%22%0A%7D%0A";
    let decoded = "partition_id {\n  project_id: \"demo\"\n}\npath {\n  kind: \"A\"\n  \
        name: \"\\303\\251 \\\"+%\\\\\\n\\'\"\n}\n";
    for java in [encoded, decoded] {
        assert_eq!(db.parse_key::<A>(java).unwrap().name(), Some("é \"+%\\\n'"));
    }
}

#[test]
fn a_bad_string_is_an_error_that_does_not_repeat_it() {
    let ours = |message: &[u8]| format!("k{}", URL_SAFE_NO_PAD.encode(message));
    let name = |name: &str| KeyId::from_name(name).unwrap();
    let nested = |levels, id: KeyId| {
        let kind = Kind::new("B").unwrap();
        (1..levels).fold(kind.key(id.clone()), |key, _| kind.key_below(&key, id.clone()))
    };
    assert!(nested(100, name("x")).to_string().parse::<Key<Record>>().is_ok());
    let cases = [
        (String::new(), "no known format"),
        ("hunter2".into(), "no known format"),
        ("é".into(), "no known format"),
        ("k".into(), "no path"),
        ("k hunter2".into(), "damaged"),
        (APP_ENGINE[..30].into(), "damaged"),
        (GO[..GO.len() - 2].into(), "damaged"),
        (JAVA[..JAVA.len() - 6].into(), "damaged"),
        (JAVA.replace("300", "0"), "zero"),
        (JAVA.replace("%22x%22", "%22__hunter2__%22"), "reserved"),
        (JAVA.replace("%22ns%22", "%22hunter2/%22"), "namespace"),
        (ours(b"\x12\x03\x0a\x01B"), "lacks a name"),
        (Kind::new("hunter2").unwrap().key(name("hunter2")).to_string(), "kind is not \"B\""),
        (nested(101, name("x")).to_string(), "100 levels"),
        (nested(5, name(&"x".repeat(1500))).to_string(), "6 KiB"),
        (JAVA.replace("demo", &"hunter2".repeat(20)), "project or database is longer"),
        ("k".repeat(1 << 20), "longer"),
    ];
    for (text, reason) in cases {
        let error = text.parse::<Key<B>>().unwrap_err();
        let message = format!("{error:?}");
        assert_eq!(error.kind(), ErrorKind::InvalidKey);
        assert!(message.contains(reason) && !message.contains("hunter2"), "{reason}: {message}");
    }
}
