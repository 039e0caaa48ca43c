//! The attributes of a model beyond its fields' types, and the library's types in JSON.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::jobs::Flaw;
use typed_datastore::memory::{Code, Fault};
use typed_datastore::{
    Clock, Entity, ErrorKind, Key, KeyId, Kind, Property, Record, Rpc, Value, key,
};

use crate::existing_data::*;

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(tag = "via", rename_all = "snake_case")]
enum Payment {
    Cash,
    Card { last_four: String },
    Voucher(i64),
}

#[derive(Entity, Debug, Clone, PartialEq)]
enum Event {
    Opened {
        #[datastore(index)]
        user: i64,
    },
    Paid {
        #[datastore(index)]
        user: i64,
        with: Vec<Payment>,
    },
}

#[tokio::test]
async fn one_kind_holds_several_shapes() {
    let db = db().await;
    let with = vec![Payment::Cash, Payment::Card { last_four: "1234".into() }, Payment::Voucher(5)];
    let paid = Event::Paid { user: 1, with };
    db.create_all([Event::Opened { user: 1 }, paid.clone()]).await.unwrap();

    let (f, events) = (Event::fields(), || db.query::<Event>());
    assert_eq!(events().filter(f.user().eq(1)).count().await.unwrap(), 2);
    let found = collect(events().filter(f.is_paid()).stream()).await;
    assert_eq!(Vec::from_iter(found.into_iter().map(|it| it.into_inner())), [paid]);
}

#[tokio::test]
async fn a_change_of_variant_drops_only_the_old_variants_fields() {
    let with = array([entity([("via", text("voucher")), ("voucher", int(5))])]);
    let stored = |tag| [("type", text(tag)), ("user", int(1)), ("extra", int(2))];
    let it = Existing::<Event>::new(stored("Paid").into_iter().chain([("with", with)])).await;
    assert_eq!(*it.read().await.unwrap(), Event::Paid { user: 1, with: vec![Payment::Voucher(5)] });
    let after = it.saved(|it| *it = Event::Opened { user: 1 }).await.unwrap();
    assert_same(&after, &named(stored("Opened")));

    let error = Existing::<Event>::new(stored("Refunded")).await.read().await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::Decode, Some("type")));
}

#[tokio::test]
async fn a_polymodel_lists_its_classes_from_the_root() {
    #[derive(Entity, Debug, Clone, PartialEq)]
    #[datastore(polymodel)]
    enum Animal {
        #[datastore(rename = "Animal")]
        Other,
        Cat,
        #[datastore(extends = "Cat")]
        Lion,
    }
    let fixture = Fixture::new().await;
    let shapes = [
        (Animal::Other, &["Animal"][..]),
        (Animal::Cat, &["Animal", "Cat"]),
        (Animal::Lion, &["Animal", "Cat", "Lion"]),
    ];
    for (animal, classes) in shapes {
        let key = fixture.db.create(animal.clone()).await.unwrap().key().clone();
        assert_eq!(fixture.get_raw(&key).await["class"], array(classes.iter().copied().map(text)));
        assert_eq!(*fixture.db.get(&key).await.unwrap().unwrap(), animal);
    }
    let cats = fixture.db.query::<Animal>().filter(Animal::fields().is_cat());
    assert_eq!(cats.count().await.unwrap(), 2);
}

#[tokio::test]
async fn created_is_set_once_and_updated_by_each_edit() {
    #[derive(Entity, Debug, Clone)]
    struct Post {
        #[datastore(unindexed, rename = "like-`count`")]
        likes: i64,
        #[datastore(skip)]
        seen: bool,
        #[datastore(created)]
        created: SystemTime,
        #[datastore(updated, index(sharded = 2))]
        updated: Option<SystemTime>,
    }
    let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
    let clock = Clock::stopped_at(at(1));
    let (db, key) =
        (Fixture::new().await.client(|it| it.clock(clock.clone())).await, key!(Post, 1));
    let times = |post: &Post| (post.created, post.updated.unwrap());
    let stored_times = async || times(&db.get(&key).await.unwrap().unwrap());

    let blank = Post { likes: 0, seen: false, created: UNIX_EPOCH, updated: None };
    let mut post = db.insert(&key, blank).await.unwrap();
    assert_eq!([times(&post), stored_times().await], [(at(1), at(1)); 2]);

    clock.set(at(2));
    db.save(&mut post).await.unwrap();
    let same = db.update(&key, |it| it.seen = true).await.unwrap();
    assert_eq!((times(&same), same.version()), ((at(1), at(1)), post.version()));

    post.likes += 1;
    db.save(&mut post).await.unwrap();
    assert_eq!([times(&post), stored_times().await], [(at(1), at(2)); 2]);

    clock.set(at(3));
    db.transform(&key, [Post::fields().likes().increment(1)]).await.unwrap();
    assert_eq!(stored_times().await, (at(1), at(3)));
    let recent = db.query::<Post>().filter(Post::fields().updated().ge(at(3)));
    assert_eq!(recent.first().await.unwrap().unwrap().likes, 2);

    clock.set(at(4));
    db.put(&key, &post.into_inner()).await.unwrap();
    assert_eq!(stored_times().await, (at(1), at(4)));
}

#[derive(Entity, Debug, Clone)]
#[datastore(validate = Self::check, after_read = Self::tidy)]
struct User {
    email: String,
}

impl User {
    fn check(&self) -> Result<(), &'static str> {
        self.email.contains('@').then_some(()).ok_or("an address has an @")
    }

    fn tidy(&mut self) {
        self.email.make_ascii_lowercase();
    }
}

#[tokio::test]
async fn validation_guards_every_write_and_no_read() {
    let it = Existing::<User>::new([("email", text("nobody"))]).await;
    let (db, key, bad) = (&it.fixture.db, &it.key, User { email: "bad".into() });
    let errors = [
        db.create(bad.clone()).await.err(),
        db.insert(&key!(User, 2), bad.clone()).await.err(),
        db.put(key, &bad).await.err(),
        db.put_all([(key, &bad)]).await.err(),
        db.save(&mut it.read().await.unwrap()).await.err(),
        db.update(key, |it| it.email.push('!')).await.err(),
        db.transaction(async |tx| tx.put(key, &bad)).await.err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert_eq!(error.kind(), ErrorKind::InvalidValue);
        assert!(error.to_string().contains("an address has an @"), "{error}");
    }
    assert_eq!(db.query::<User>().count().await.unwrap(), 1);
    assert_same(&it.fixture.get_raw(key).await, &it.before);
}

#[tokio::test]
async fn the_hook_runs_after_every_read_and_a_save_keeps_its_work() {
    let it = Existing::<User>::new([("email", text("A@B"))]).await;
    let (db, key) = (&it.fixture.db, &it.key);
    let users = [
        db.get(key).await.unwrap(),
        db.get_all([key]).await.unwrap().remove(0),
        db.query::<User>().first().await.unwrap(),
        db.transaction(async |tx| tx.get(key).await).await.unwrap(),
    ];
    assert_eq!(users.map(|it| it.unwrap().into_inner().email), ["a@b"; 4]);
    it.changes(|_| {}, [("email", text("a@b"))]).await;
}

#[tokio::test]
async fn an_index_holds_what_the_hook_makes_of_a_value() {
    #[derive(Entity, Debug, Clone)]
    #[datastore(after_read = Self::fold)]
    struct Person {
        name: String,
        #[datastore(index)]
        folded: String,
        #[datastore(index(sharded = 2))]
        sharded: String,
    }
    impl Person {
        fn fold(&mut self) {
            self.folded = self.name.to_lowercase();
            self.sharded = self.name.to_lowercase();
        }
    }
    let stale = [("name", text("Ada")), ("folded", text("old")), ("sharded", text("old"))];
    let it = Existing::<Person>::new(stale).await;
    let (db, key, f) = (&it.fixture.db, &it.key, Person::fields());
    let found = async |name: &str| {
        let plain = db.query::<Person>().filter(f.folded().eq(name)).count().await.unwrap();
        (plain, db.query::<Person>().filter(f.sharded().eq(name)).count().await.unwrap())
    };
    assert_eq!(db.audit::<Person>().await.unwrap().count(Flaw::StaleIndex, "folded"), 1);
    db.reindex::<Person>("fold").await.unwrap();
    assert_eq!(found("ada").await, (1, 1));

    assert_eq!(db.update(key, |it| it.name = "Bo".into()).await.unwrap().folded, "bo");
    assert_eq!(found("bo").await, (1, 1));
    let new = Person { name: "Cy".into(), folded: String::new(), sharded: String::new() };
    db.put(key, &new).await.unwrap();
    db.put_all([(key!(Person, 2), &new)]).await.unwrap();
    db.transaction(async |tx| tx.insert(&key!(Person, 3), new.clone())).await.unwrap();
    assert_eq!(db.create(new).await.unwrap().folded, "cy");
    assert_eq!(found("cy").await, (4, 4));
    assert!(db.audit::<Person>().await.unwrap().is_clean());
}

#[tokio::test]
async fn get_or_insert_writes_nothing_that_the_hooks_make_of_an_entity_that_it_finds() {
    #[derive(Entity)]
    #[datastore(before_write = Self::double, after_read = Self::trim)]
    struct Old {
        n: i64,
        #[datastore(default)]
        twice: i64,
        name: String,
    }
    impl Old {
        fn double(&mut self) {
            self.twice = 2 * self.n;
        }

        fn trim(&mut self) {
            self.name = self.name.trim().to_owned();
        }
    }
    let it = Existing::<Old>::new([("n", int(1)), ("name", text(" a "))]).await;
    let (db, read) = (&it.fixture.db, it.read().await.unwrap());
    let found = db.get_or_insert(&it.key, || unreachable!()).await.unwrap();
    assert_eq!((found.version(), found.twice, &*found.name), (read.version(), 0, "a"));
    assert_eq!(it.fixture.get_raw(&it.key).await, it.before);
}

#[tokio::test]
async fn a_hook_that_changes_its_own_result_is_not_applied_twice() {
    #[derive(Entity)]
    #[datastore(after_read = Self::unquote)]
    struct Quote {
        text: String,
    }
    impl Quote {
        fn unquote(&mut self) {
            self.text.pop();
        }
    }
    let (db, key) = (db().await, key!(Quote, 1));
    db.put(&key, &Quote { text: "abc'".into() }).await.unwrap();
    assert_eq!(db.get(&key).await.unwrap().unwrap().text, "abc");
}

#[tokio::test]
async fn every_insert_keeps_a_created_time_that_was_given() {
    #[derive(Entity, Debug, Clone)]
    struct Import {
        #[datastore(created)]
        created: SystemTime,
    }
    let db = db().await;
    let given = || Import { created: SystemTime::UNIX_EPOCH + Duration::from_secs(86_400) };
    db.create(given()).await.unwrap();
    db.create_all([given()]).await.unwrap();
    db.insert(&key!(Import, "a"), given()).await.unwrap();
    db.insert_all([(key!(Import, "b"), given())]).await.unwrap();
    db.get_or_insert(&key!(Import, "c"), given).await.unwrap();
    db.update_or_insert(&key!(Import, "d"), given, |_| {}).await.unwrap();
    let both = db.transaction(async |tx| {
        tx.insert(&key!(Import, "e"), given())?;
        tx.create(given()).await
    });
    both.await.unwrap();
    let all = collect(db.query::<Import>().stream()).await;
    assert_eq!(Vec::from_iter(all.iter().map(|it| it.created)), [given().created; 8]);
}

#[tokio::test]
async fn a_read_only_handle_sends_no_write() {
    #[derive(Entity, Debug, Clone)]
    struct Tally {
        n: i64,
    }
    let (engine, writer) = embedded();
    let (key, value) = (key!(Tally, 1), Tally { n: 0 });
    let mut stored = writer.insert(&key, value.clone()).await.unwrap();
    let commits = engine.count(Rpc::Commit);

    let db = writer.read_only().default_namespace().unwrap().exactly_once();
    let kinds = [
        kind_of(db.create(value.clone()).await),
        kind_of(db.create_all([value.clone()]).await),
        kind_of(db.insert(&key, value.clone()).await),
        kind_of(db.put(&key, &value).await),
        kind_of(db.put_all([(&key, &value)]).await),
        kind_of(db.save(&mut stored).await),
        kind_of(db.update(&key, |it| it.n += 1).await),
        kind_of(db.update_all([&key], |it| it.n += 1).await),
        kind_of(db.transform(&key, [Tally::fields().n().increment(1)]).await),
        kind_of(db.delete(&key).await),
        kind_of(db.delete_all([&key]).await),
        kind_of(db.transaction(async |tx| tx.delete(&key)).await),
    ];
    assert_eq!(kinds, [ErrorKind::ReadOnly; 12]);
    assert_eq!(db.get(&key).await.unwrap().unwrap().n, 0);
    assert_eq!([engine.count(Rpc::Commit), engine.count(Rpc::AllocateIds)], [commits, 0]);
}

const SECRET: &str = "hunter2";

#[derive(Entity, Debug, Clone)]
#[datastore(secret_key)]
struct Credential {
    text: String,
}

#[derive(Entity, Debug, Clone)]
#[datastore(parent = Credential)]
struct Visit {
    session: Key<Credential>,
}

#[derive(Entity)]
#[datastore(secret_key)]
struct NeverUsed {}

#[derive(Entity, Debug)]
#[datastore(kind = "Credential")]
struct Unmarked {}

#[tokio::test]
async fn a_secret_key_is_in_no_error_and_no_debug_output() {
    let fixture = Fixture::new().await;
    let (db, key) = (&fixture.db, Key::<Credential>::from_name(SECRET).unwrap());
    let (session, huge) =
        (Credential { text: "".into() }, Credential { text: "x".repeat(1 << 20) });
    let child: Key<Visit> = key.child(KeyId::from_id(1).unwrap());
    let mut stale = db.insert(&key, session.clone()).await.unwrap();
    db.update(&key, |it| it.text.push('!')).await.unwrap();
    let (writes, mut record) = (db.writes(), Record::new());
    writes.put(&child, &Visit { session: key.clone() }).unwrap();
    record.set("key", key.clone()).unwrap();
    let (tenant, link) = (db.namespace("other").unwrap(), db.app_engine_key(&key, None).unwrap());

    let shown = [
        format!("{:?}", (&key, key.untyped(), key.key_id(), &stale, &record, Value::of(&key))),
        format!("{:?}", (child.parent::<Credential>(), Vec::from_iter(child.ancestors()))),
        format!("{:?}", db.commit(writes).await.unwrap()),
        format!("{:?}", db.query::<Unmarked>().first().await.unwrap()),
        format!("{:?}", (db.get(&child).await.unwrap(), stale.read_as::<Record>())),
        format!("{:?}", collect(db.query::<Credential>().keys().stream()).await),
        format!("{:?}", collect(db.records(&Kind::new("Credential").unwrap()).stream()).await),
        format!("{:?}", collect(db.records(&Kind::new("Visit").unwrap()).stream()).await),
        format!(
            "{:?}",
            (link.parse::<Key<Record>>(), Kind::new("NeverUsed").unwrap().key(key.key_id()))
        ),
        format!("{:?}", db.query::<Visit>().ancestor(&key).first().await.unwrap()),
        format!("{:?}", db.parse_key::<Credential>(&link).unwrap()),
    ];
    let mut errors = vec![
        db.insert(&key, session.clone()).await.unwrap_err(),
        db.insert_all([(&key, session.clone())]).await.unwrap_err(),
        db.save(&mut stale).await.unwrap_err(),
        db.transaction(async |tx| tx.save(&stale)).await.unwrap_err(),
        db.transaction(async |tx| tx.insert(&key, session.clone())).await.unwrap_err(),
        db.put(&key, &huge).await.unwrap_err(),
        tenant.save(&mut stale).await.unwrap_err(),
        tenant.update(&key, |_| {}).await.unwrap_err(),
        tenant.get(&link.parse::<Key<Credential>>().unwrap()).await.unwrap_err(),
        tenant.parse_key::<Credential>(&link).unwrap_err(),
        key.cast::<Visit>().unwrap_err(),
    ];
    fixture.put_raw(&key, [("text", int(1))]).await;
    errors.push(db.get(&key).await.unwrap_err());
    errors.push(db.query::<Credential>().first().await.unwrap_err());

    let errors = errors.iter().map(|it| format!("{it} {it:?} {:?} {:?}", it.key(), it.outcomes()));
    for text in shown.into_iter().chain(errors) {
        assert!(!text.contains(SECRET), "{text}");
    }
}

#[tokio::test]
async fn no_error_quotes_a_stored_value() {
    use std::collections::BTreeMap;

    use typed_datastore::{Compressed, Json};

    #[derive(Entity)]
    struct One<V> {
        v: V,
    }
    #[derive(Property, serde::Serialize, serde::Deserialize)]
    enum Level {
        Low,
    }
    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Strict {}

    async fn error_of<V: Property + Send + Sync + 'static>(stored: pb::Value) -> String {
        let error = Existing::<One<V>>::new([("v", stored)]).await.read().await.err().unwrap();
        assert_eq!(
            (error.kind(), error.property().map(|it| &it[..1])),
            (ErrorKind::Decode, Some("v"))
        );
        format!("{error:?}")
    }
    let quoted = format!("{SECRET:?}");
    let huge = meaning(22, zlib(format!("\"{}\"", SECRET.repeat(3 << 20)).as_bytes()));
    let other_kind = Fixture::new().await.raw_key(&Kind::new(SECRET).unwrap().key(KeyId::random()));
    let messages = [
        error_of::<Level>(text(SECRET)).await,
        error_of::<Payment>(entity([("via", text(SECRET))])).await,
        error_of::<uuid::Uuid>(text(&format!("{SECRET}§"))).await,
        error_of::<Key<User>>(value(ValueType::KeyValue(other_kind))).await,
        error_of::<Json<i64>>(blob(quoted.clone())).await,
        error_of::<Json<Level>>(blob(quoted.clone())).await,
        error_of::<Json<Strict>>(blob(format!("{{{quoted}:1}}"))).await,
        error_of::<Compressed<Json<i64>>>(huge).await,
    ];
    for message in messages {
        assert!(
            !message.contains(SECRET) && !message.contains("`h`") && message.len() < 200,
            "{message:.200}"
        );
    }

    let long_name = "x".repeat(1 << 20);
    let errors = [
        Record::new().set(&long_name, 1).unwrap_err(),
        db().await.create(One { v: BTreeMap::from([(long_name, 1)]) }).await.err().unwrap(),
    ];
    assert!(errors.iter().all(|error| error.to_string().len() < 2000));
}

/// The service quotes keys in its messages, and one request serves many callers.
#[tokio::test(start_paused = true)]
async fn the_services_words_are_withheld_from_all_who_shared_a_request_with_a_secret() {
    let (engine, db) = embedded();
    let (secret, plain) = (key!(Credential, "hunter2"), key!(User, 1));
    let session = Credential { text: "".into() };
    for rpc in [Rpc::Lookup, Rpc::Commit, Rpc::RunQuery] {
        engine.inject_times(rpc, Fault::FailBefore(Code::PermissionDenied), 10);
    }
    let (a, b) = tokio::join!(db.get(&secret), db.get(&plain));
    assert_eq!(engine.count(Rpc::Lookup), 1);
    let c = db.put(&secret, &session).await;
    let d = db.transaction(async |tx| tx.put(&secret, &session)).await;
    let e = db.query::<Credential>().first().await;
    for error in [a.err(), b.err(), c.err(), d.err(), e.err()].map(Option::unwrap) {
        assert!(error.to_string().contains("withheld"), "{error}");
    }
    assert!(!db.get(&plain).await.unwrap_err().to_string().contains("withheld"));
}

#[tokio::test]
async fn stored_values_and_pages_go_straight_into_json() {
    use serde_json::{from_value, json, to_value};
    use typed_datastore::{GeoPoint, PageToken, Version};

    #[derive(Entity, serde::Serialize)]
    struct Shop {
        at: GeoPoint,
        twin: Option<Key<Shop>>,
    }
    let (db, key) = (db().await, key!(Shop, 9007199254740993));
    let at = GeoPoint { latitude: 1.5, longitude: 2.5 };
    let version = db.put(&key, &Shop { at, twin: Some(key.clone()) }).await.unwrap();
    db.put(&key!(Shop, "next"), &Shop { at, twin: None }).await.unwrap();

    let page = db.query::<Shop>().page(1, None).await.unwrap();
    let (token, twin) = (page.next.clone().unwrap(), key.to_string());
    let shop = json!({ "id": twin, "at": { "latitude": 1.5, "longitude": 2.5 }, "twin": twin });
    assert_eq!(
        to_value(&page).unwrap(),
        json!({ "items": [shop], "next": token.to_string(), "previous": null })
    );
    assert_eq!(from_value::<Key<Shop>>(json!(page.items[0])["id"].take()).unwrap(), key);
    assert_eq!(to_value(version).unwrap(), json!(version.to_string()));

    let sent = (key, version, token, at);
    let back: (Key<Shop>, Version, PageToken, GeoPoint) = from_value(json!(sent)).unwrap();
    assert_eq!(back, sent);
    assert!(from_value::<Key<User>>(json!(twin)).is_err());

    #[derive(Entity, serde::Serialize)]
    #[datastore(secret_key)]
    struct Invitation {
        seats: i64,
    }
    let invitation = db.insert(&key!(Invitation, "hunter2"), Invitation { seats: 2 }).await;
    assert_eq!(to_value(invitation.unwrap()).unwrap(), json!({ "seats": 2 }));

    #[derive(Entity, serde::Serialize)]
    struct Clash {
        id: i64,
    }
    let error = to_value(db.create(Clash { id: 1 }).await.unwrap()).unwrap_err();
    assert!(error.to_string().contains("clashes"), "{error}");
}
