//! URLs, passwords and TLS.

use typed_datastore::{Builder, Error, ErrorKind};

use super::*;

async fn write(builder: Builder) -> Result<(), Error> {
    assert!(!format!("{builder:?}").contains("hunter"));
    let db = builder.in_memory(&Engine::new())?;
    assert!(!format!("{db:?}").contains("hunter"));
    db.delete(&tally(1)).await
}

fn at(url: &str) -> Builder {
    Datastore::builder("p").ndb_cache(url)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let error = result.err().expect("it is refused");
    let text = format!("{error:?}");
    assert_eq!(error.kind(), ErrorKind::Config, "{text}");
    assert!(text.contains(words) && !text.contains("hunter"), "{text}");
}

#[test]
fn bad_settings_are_refused_without_their_password() {
    let check = |builder: Builder| builder.in_memory(&Engine::new());
    for url in [
        "",
        "hunter2@127.0.0.1",
        "http://:hunter2@127.0.0.1",
        "redis://",
        "redis://:hunter/2@127.0.0.1",
        "redis://:hunter2@127.0.0.1/first",
        "redis://127.0.0.1?db=1&password=hunter2",
        "rediss://:hunter2@127.0.0.1#insecure",
        "unix:///hunter2",
    ] {
        assert_refused(check(at(url)), "`ndb_cache`: the URL must be");
    }
    let trusting = |builder: Builder| check(builder.ndb_cache_root_certificate("hunter2"));
    assert_refused(trusting(at("rediss://127.0.0.1")), "PEM");
    assert_refused(trusting(at("redis://127.0.0.1")), "needs a rediss:// URL");
    assert_refused(trusting(Datastore::builder("p")), "needs an `ndb_cache`");
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn users_passwords_and_database_numbers() {
    let redis = Redis::start();
    let login =
        |who: &str, path: &str| write(at(&format!("redis://{who}{}{path}", redis.address())));
    let commands = "+eval +time +getrange +get +set +del +select";
    redis.tell(&format!("ACL SETUSER app on >hunter/2 ~NDB30* {commands}"));
    redis.tell(&format!("ACL SETUSER other on >hunter2 ~other* {commands}"));
    redis.tell("ACL SETUSER partial on >hunter2 ~* +eval");

    let cached = &cache_key(&beside(&redis.url()).1, &tally(1));
    redis.set(cached, CACHED);
    login("app:hunter%2F2@", "/3").await.unwrap();
    assert_eq!(redis.size(), 1);
    redis.tell("SWAPDB 0 3");
    login("app:hunter%2F2@", "/3").await.unwrap();
    redis.tell("SWAPDB 0 3");
    assert_eq!(redis.size(), 0);

    assert_refused(login("app:hunter3@", "").await, "did not accept");
    assert_refused(login("other:hunter2@", "").await, "may not");
    assert_refused(login("partial:hunter2@", "").await, "may not");
    assert_refused(login(":hunter2@", "").await, "takes no password");
    assert_refused(login("", "/99").await, "no database of that number");
    redis.tell("CONFIG SET requirepass hunter2");
    assert_refused(login("", "").await, "needs a password");
    login(":hunter2@", "").await.unwrap();

    // This server's answer quotes the password.
    let redis = Redis::with_flags(&["--port", "PORT", "--rename-command", "AUTH", ""]);
    let url = format!("redis://:hunter2@{}", redis.address());
    assert_refused(write(at(&url)).await, "does not offer");
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn tls_checks_the_certificate() {
    let make = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (made, other) = (make(), make());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    let file = file.path().to_str().unwrap();
    let ports = ["--port", "0", "--tls-port", "PORT", "--tls-auth-clients", "no"];
    let files = ["--tls-cert-file", file, "--tls-key-file", file];
    let redis = Redis::with_flags(&[&ports[..], &files].concat());
    let builder = at(&format!("rediss://{}", redis.address()));

    write(builder.clone().ndb_cache_root_certificate(made.cert.pem())).await.unwrap();
    assert_refused(
        write(builder.ndb_cache_root_certificate(other.cert.pem())).await,
        "certificate",
    );
    assert_eq!(redis.scripts_run(), 2);
}
