//! What is stored outlives every release. These are the examples of `docs/layouts.md`, whose values
//! were worked out without this library.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{Clock, Entity, Key, key};

use crate::support::*;

#[derive(Entity)]
struct User {}

#[derive(Entity, Clone)]
#[datastore(parent = User)]
struct Visit {
    #[datastore(index(sharded = 16, scope = region))]
    at: SystemTime,
    region: String,
    #[datastore(index(sharded = 16))]
    page: String,
    #[datastore(index(sharded = 16))]
    score: Option<i64>,
    #[datastore(expires)]
    until: Option<SystemTime>,
}

const DIGEST: &str = "270acf63190a819deca449cd";

fn visit_key() -> Key<Visit> {
    key!(Visit, 42, parent = key!(User, "ada"))
}

fn visit() -> Visit {
    Visit {
        at: UNIX_EPOCH + Duration::from_micros(1_700_000_000_123_456),
        region: "eu".into(),
        page: "a b!é".into(),
        score: Some(-5),
        until: Some(UNIX_EPOCH + Duration::from_secs(4_102_444_800)),
    }
}

#[tokio::test]
async fn companions_are_as_documented() {
    let fixture = Fixture::new().await;
    fixture.db.put(&visit_key(), &visit()).await.unwrap();
    let mut stored = fixture.get_raw(&visit_key()).await;
    for (name, expected) in [
        ("~shard~at", "06180060a2418202240!"),
        ("~shard~page", "062a\"`b\"aé!"),
        ("~shard~score", "0617ffffffffffffffb!"),
        ("~scope~region~at", "de33825a8c1a3d91c7ad1796c496a057180060a2418202240!"),
        ("~expiry~until", "061800e9326dd03c000!"),
    ] {
        let expected = [expected, DIGEST].concat();
        assert_eq!(stored.remove(name), Some(text(&expected)), "{name}");
        assert!(include_str!("../../docs/layouts.md").contains(&expected), "{name}");
    }
    assert!(stored.len() == 5 && stored.values().all(|field| field.exclude_from_indexes));
}

#[tokio::test]
async fn null_sorts_first_and_a_past_expiry_is_indexed_at_the_write() {
    let (fixture, key) = (Fixture::new().await, visit_key());
    let clock = Clock::stopped_at(UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let db = fixture.client(|builder| builder.clock(clock)).await;
    db.put(&key, &Visit { score: None, until: Some(UNIX_EPOCH), ..visit() }).await.unwrap();
    let stored = fixture.get_raw(&key).await;
    assert_eq!(stored["~shard~score"], text(&format!("060!{DIGEST}")));
    assert_eq!(stored["~expiry~until"], text(&format!("0618006651728988000!{DIGEST}")));

    db.put(&key, &Visit { until: None, ..visit() }).await.unwrap();
    assert!(!fixture.get_raw(&key).await.contains_key("~expiry~until"));
}

#[tokio::test]
async fn each_type_of_scope_has_its_prefix() {
    #[derive(Entity, Default)]
    struct Scopes {
        none: Option<String>,
        flag: bool,
        number: i64,
        owner: Option<Key<User>>,
        #[datastore(index(scope = none))]
        a: i64,
        #[datastore(index(scope = flag))]
        b: i64,
        #[datastore(index(scope = number))]
        c: i64,
        #[datastore(index(scope = owner))]
        d: i64,
    }
    let (fixture, key) = (Fixture::new().await, key!(Scopes, 1));
    let owner = Some(key!(User, "ada"));
    fixture
        .db
        .put(&key, &Scopes { flag: true, number: -5, owner, ..Default::default() })
        .await
        .unwrap();
    let stored = fixture.get_raw(&key).await;
    for (name, prefix) in [
        ("~scope~none~a", "fdf322d144ba97b4eaadd2550cd53846"),
        ("~scope~flag~b", "ebca48ecb4cc31d6259f7a9ac8b4f1c4"),
        ("~scope~number~c", "fef049e6dc8e9a4c7fddcfa445173aa9"),
        ("~scope~owner~d", "027df637ab154cbc3b64e07733b53929"),
    ] {
        let found = &stored[name].value_type;
        assert!(
            matches!(found, Some(ValueType::StringValue(it)) if it.starts_with(prefix)),
            "{name}"
        );
    }
}

#[test]
fn hashed_and_digest_names_are_as_documented() {
    assert_eq!(Key::<User>::hashed("Customer1").unwrap().name(), Some("20b7d291-Customer1"));
    let digest = "b5fc85e55755f9e0d030a10ab4429b6b2944855f9a0d60077fe832becbc41d72";
    assert_eq!(Key::<User>::digest("ada@example.com").name(), Some(digest));
}
