//! Adding, renaming and dropping a unique field, and migrating its kind.

use std::marker::PhantomData;

use typed_datastore::jobs::{ConversionError, Flaw, Mapping, Phase};
use typed_datastore::{IndexState, Value, Writable};

use super::*;
use crate::support::*;

#[derive(Entity, Debug, Clone)]
#[datastore(kind = "User")]
struct OldUser {
    #[datastore(unindexed)]
    email: Option<String>,
    #[datastore(unindexed)]
    visits: i64,
}

fn old_user(email: &str) -> OldUser {
    OldUser { email: Some(email.into()), visits: 0 }
}

async fn is_ready(db: &Datastore) -> bool {
    let found = db.get_by(User::fields().email(), "nobody").await;
    found.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::IndexNotReady)).is_ok()
}

#[tokio::test]
async fn reindex_builds_the_index_and_lists_the_duplicates() {
    let db = db().await;
    let emails = ["ada", "bob", "Ada", "eve"];
    db.put_all((1..).zip(emails).map(|(id, email)| (key(id), old_user(email)))).await.unwrap();
    assert!(!is_ready(&db).await);
    assert_eq!(db.audit::<User>().await.unwrap().count(Flaw::NotIndexed, "email"), 4);

    let error = db.reindex::<User>("unique").await.unwrap_err();
    let [duplicate] = &error.summary().unwrap().errors[..] else { panic!("{error}") };
    assert_taken::<()>(Err(duplicate.clone()), "email");
    let message = duplicate.to_string();
    assert!(message.contains("User(1)") && message.contains("User(3)"), "{message}");
    assert!(!is_ready(&db).await);
    assert_eq!(db.indexes::<User>().await.unwrap()[0].state, IndexState::Building);
    assert_eq!(db.audit::<User>().await.unwrap().count(Flaw::NotIndexed, "email"), 1);

    // Either can still be edited, and either can give the value up.
    let loser = duplicate.key().unwrap().id().unwrap();
    db.update_all([1, 3].map(key::<User>), |user| user.visits += 1).await.unwrap();
    rename(&db, 4 - loser, "grace").await.unwrap();
    assert_eq!(db.reindex::<User>("unique").await.unwrap().changed, 1);
    assert_eq!([owner(&db, "ada").await, owner(&db, "eve").await], [Some(loser), Some(4)]);
    assert!(db.audit::<User>().await.unwrap().is_clean());
}

#[tokio::test]
async fn an_older_model_keeps_the_index_until_it_is_dropped() {
    let db = db().await;
    db.put_all([(key(1), user("ada")), (key(2), user("bob"))]).await.unwrap();
    let email = OldUser::fields().email();
    assert_taken(db.create(old_user("ADA")).await, "email");
    assert_taken(db.transform(&key(2), [email.set("ada")]).await, "email");
    let writes = db.writes();
    writes.transform(&key(2), [email.set("eve")]).unwrap();
    db.commit(writes).await.unwrap();
    assert_eq!([owner(&db, "bob").await, owner(&db, "eve").await], [None, Some(2)]);
    let mut record = Record::new();
    record.set("email", vec![Value::from("ada")]).unwrap();
    assert_eq!(kind_of(db.put(&key::<User>(3).untyped(), &record).await), ErrorKind::InvalidValue);

    db.delete(&key::<OldUser>(2)).await.unwrap();
    db.reindex::<User>("tidy").await.unwrap();
    assert_eq!(marker_count(&db).await, 1);

    db.create(booking("other")).await.unwrap();
    db.drop_index::<OldUser>("email").await.unwrap();
    assert!(db.indexes::<OldUser>().await.unwrap().is_empty());
    db.create(old_user("ada")).await.unwrap();
    assert_eq!(marker_count(&db).await, 1);
    assert!(!is_ready(&db).await);
}

#[tokio::test(start_paused = true)]
async fn a_kind_with_no_catalog_is_not_ready_and_reindex_covers_every_namespace() {
    let (_engine, db) = embedded();
    let acme = db.namespace("acme").unwrap();
    for db in [&db, &acme] {
        db.put(&key(1), &old_user("ada")).await.unwrap();
    }
    db.forget_catalog(&Kind::new("User").unwrap()).await.unwrap();
    assert!(!is_ready(&acme).await);
    let before = db.clock().now();
    tokio::time::sleep(SECOND).await;
    db.reindex::<User>("adopt").await.unwrap();
    assert_eq!([owner(&db, "ada").await, owner(&acme, "ada").await], [Some(1), Some(1)]);
    assert!(!is_ready(&db.at(before)).await);
}

#[tokio::test]
async fn reindex_settles_a_value_that_an_expired_entity_has_too() {
    for expired in [1, 2] {
        let fixture = Fixture::new().await;
        let db = &fixture.db;
        let until = |id| (id == expired).then_some(SystemTime::UNIX_EPOCH);
        db.put(&key(1), &Booking { until: until(1), ..booking("a") }).await.unwrap();
        db.put(&key(2), &Booking { until: until(2), ..booking("b") }).await.unwrap();
        let mut properties = fixture.get_raw(&key::<Booking>(2)).await;
        properties.insert("code".into(), fixture.get_raw(&key::<Booking>(1)).await["code"].clone());
        let properties = properties.iter().map(|(name, value)| (&**name, value.clone()));
        fixture.put_raw(&key::<Booking>(2), properties).await;

        db.reindex::<Booking>("import").await.unwrap();
        let found = db.get_by(Booking::fields().code(), "a").await.unwrap().unwrap();
        assert_eq!(found.key().id(), Some(3 - expired));
        assert!(db.including_expired().get(&key::<Booking>(expired)).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn a_renamed_field_stays_unique_at_every_step() {
    #[derive(Entity)]
    #[datastore(kind = "User")]
    struct Renamed {
        #[datastore(unique(ignore_case), alias = "email")]
        address: Option<String>,
        visits: i64,
    }
    let db = db().await;
    let renamed = |address: &str| Renamed { address: Some(address.into()), visits: 0 };
    let holds = async |address, id| {
        assert_taken(db.create(renamed(address)).await, "address");
        let found = db.get_by(Renamed::fields().address(), address).await.unwrap();
        assert_eq!(found.unwrap().key().id(), Some(id));
    };
    db.put(&key(1), &user("ada")).await.unwrap();
    db.put(&key(2), &renamed("bob")).await.unwrap();
    holds("ada", 1).await;
    assert_taken(db.create(user("bob")).await, "email");
    rename(&db, 2, "eve").await.unwrap();
    db.put(&key(3), &renamed("bob")).await.unwrap();

    db.reindex::<Renamed>("rename").await.unwrap();
    let mut ada =
        db.update(&key::<User>(1), |user| user.email = Some("grace".into())).await.unwrap();
    holds("grace", 1).await;
    ada.email = Some("ada".into());
    db.save(&mut ada).await.unwrap();

    db.drop_index::<Renamed>("email").await.unwrap();
    for (address, id) in [("ada", 1), ("eve", 2), ("bob", 3)] {
        holds(address, id).await;
    }
    assert_eq!(marker_count(&db).await, 3);
}

#[derive(Entity, Debug, Clone)]
struct Member {
    #[datastore(unique(ignore_case))]
    email: Option<String>,
}

/// A model that users can be migrated to.
trait Successor: Root + Writable<Entity = Self> {
    fn of(email: Option<String>) -> Self;

    fn email(&mut self) -> &mut Option<String>;

    fn to_user(&self) -> User;
}

impl Successor for User {
    fn of(email: Option<String>) -> Self {
        Self { email, visits: 0 }
    }

    fn email(&mut self) -> &mut Option<String> {
        &mut self.email
    }

    fn to_user(&self) -> User {
        self.clone()
    }
}

impl Successor for Member {
    fn of(email: Option<String>) -> Self {
        Self { email }
    }

    fn email(&mut self) -> &mut Option<String> {
        &mut self.email
    }

    fn to_user(&self) -> User {
        User::of(self.email.clone())
    }
}

struct ToNames<N>(PhantomData<N>);

fn named<N: Root>(id: i64) -> Key<N> {
    Key::from_name(format!("user-{id}")).unwrap()
}

impl<N: Successor> Mapping for ToNames<N> {
    type Old = User;
    type New = N;

    fn new_key(&self, old: &Key<User>) -> Option<Key<N>> {
        old.id().map(named)
    }

    fn old_key(&self, new: &Key<N>) -> Option<Key<User>> {
        new.name()?.strip_prefix("user-")?.parse().ok().map(key)
    }

    fn to_new(&self, old: &User) -> Result<N, ConversionError> {
        Ok(N::of(old.email.clone()))
    }

    fn to_old(&self, new: &N, _: Option<&User>) -> Result<User, ConversionError> {
        Ok(new.to_user())
    }
}

/// Leaves the users 1 to 3 with the addresses `ada`, `bob 2` and `eve`.
async fn migrate<N: Successor>() -> Datastore {
    let (_engine, db) = embedded();
    db.put_all((1..).zip(["ada", "bob", "eve"]).map(|(id, it)| (key(id), user(it)))).await.unwrap();
    let migration = db.migration("names", ToNames::<N>(PhantomData)).await.unwrap();
    let stays_unique = async |step: i64| {
        assert_taken(migration.insert(&named(9), N::of(Some("ADA".into()))).await, "email");
        let rename = async |email: String| {
            migration.update(&named(2), |it| *it.email() = Some(email.clone())).await
        };
        assert_taken(rename("eve".into()).await, "email");
        rename(format!("bob {step}")).await.unwrap();
    };
    for (step, phase) in (0..).zip([Phase::DualWrites, Phase::ParallelReads]) {
        migration.enter(phase).await.unwrap();
        migration.grow_to(100, 100).await.unwrap();
        stays_unique(step).await;
        migration.backfill().await.unwrap();
        assert!(migration.verify().await.unwrap().is_clean());
        stays_unique(step + 1).await;
    }
    db
}

#[tokio::test(start_paused = true)]
async fn values_stay_unique_through_a_migration_to_another_kind() {
    let db = migrate::<Member>().await;
    for (id, email) in (1..).zip(["ada", "bob 2", "eve"]) {
        let found = db.get_by(Member::fields().email(), email).await.unwrap();
        assert_eq!(*found.unwrap().key(), named(id));
    }
    assert_eq!(marker_count(&db).await, 3);
}

#[tokio::test(start_paused = true)]
async fn values_stay_unique_through_a_migration_within_a_kind() {
    let db = migrate::<User>().await;
    for (id, email) in (1..).zip(["ada", "bob 2", "eve"]) {
        let found = db.get_by(User::fields().email(), email).await.unwrap();
        assert_eq!(*found.unwrap().key(), named(id));
    }
    assert_eq!(marker_count(&db).await, 3);
}
