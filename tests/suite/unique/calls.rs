//! Each call on the handle.

use futures::future::join_all;
use typed_datastore::memory::Fault;
use typed_datastore::{Clock, Cost, Rpc, Value, WriteStatus};

use super::*;
use crate::support::*;

#[tokio::test]
async fn a_first_put_makes_the_catalog_whatever_is_ahead_of_it_in_its_commit() {
    let (other, own, ada) = (key::<User>(1), key(2), user("ada"));
    let db = db().await;
    tokio::try_join!(biased; db.delete(&other), db.put(&own, &ada)).unwrap();
    assert_eq!(owner(&db, "ada").await, Some(2));

    let db = crate::support::db().await;
    let writes = db.writes();
    writes.delete(&other).unwrap();
    writes.put(&own, &ada).unwrap();
    db.commit(writes).await.unwrap();
    assert_eq!(owner(&db, "ada").await, Some(2));
}

#[tokio::test]
async fn every_write_refuses_a_taken_value_and_stores_nothing() {
    let db = db().await;
    db.insert(&key(1), user("ada")).await.unwrap();
    let mut bob = db.insert(&key(2), user("bob")).await.unwrap();
    let email = User::fields().email();

    assert_taken(db.create(user("ada")).await, "email");
    assert_taken(db.insert(&key(3), user("ADA")).await, "email");
    assert_taken(db.put(&key(3), &user("ada")).await, "email");
    assert_taken(db.put(&key(2), &user("ada")).await, "email");
    assert_taken(db.put_if(&key(2), &user("ada"), bob.version()).await, "email");
    assert_taken(db.get_or_insert(&key(3), || user("ada")).await, "email");
    assert_taken(db.update_or_insert(&key(3), || user("ada"), |_| {}).await, "email");
    assert_taken(rename(&db, 2, "ada").await, "email");
    assert_taken(db.transform(&key(2), [email.set("ada")]).await, "email");
    let ada = db.get(&key::<User>(1)).await.unwrap().unwrap();
    assert_taken(db.put_if(&key(2), &ada, bob.version()).await, "email");
    bob.email = Some("ada".into());
    assert_taken(db.save(&mut bob).await, "email");
    let mut record = Record::new();
    record.set("email", "Ada").unwrap();
    assert_taken(db.put(&key::<User>(3).untyped(), &record).await, "email");

    assert_eq!(collect(db.query::<User>().stream()).await.len(), 2);
    assert_eq!([owner(&db, "ada").await, owner(&db, "bob").await], [Some(1), Some(2)]);
    let key_taken = db.insert(&key(1), user("ada")).await.unwrap_err();
    assert_eq!((key_taken.kind(), key_taken.property()), (ErrorKind::AlreadyExists, None));
}

#[tokio::test]
async fn every_write_frees_the_value_that_it_replaces() {
    let db = db().await;
    let at = key::<User>(1);
    let only_holds = async |email: &str| {
        assert_eq!((owner(&db, email).await, marker_count(&db).await), (Some(1), 1), "{email}");
    };
    db.put(&at, &user("a")).await.unwrap();
    let version = db.put(&at, &user("b")).await.unwrap();
    only_holds("b").await;
    db.put_if(&at, &user("c"), version).await.unwrap();
    only_holds("c").await;
    rename(&db, 1, "d").await.unwrap();
    only_holds("d").await;
    db.transform(&at, [User::fields().email().set("e")]).await.unwrap();
    only_holds("e").await;
    let mut stored = db.get(&at).await.unwrap().unwrap();
    stored.email = Some("f".into());
    db.save_all([&mut stored]).await.unwrap();
    rename(&db, 1, "F").await.unwrap();
    only_holds("f").await;
    assert_eq!(owner(&db, "e").await, None);
    db.delete(&at).await.unwrap();
    assert_eq!((owner(&db, "f").await, marker_count(&db).await), (None, 0));

    db.bulk_write((1..=20).map(|id| (key(id), user(&id.to_string())))).await.unwrap();
    assert_eq!(marker_count(&db).await, 20);
    db.delete_all((1..=10).map(key::<User>)).await.unwrap();
    db.query::<User>().delete("all").await.unwrap();
    assert_eq!(marker_count(&db).await, 0);
}

#[tokio::test]
async fn none_is_exempt_case_is_folded_and_any_length_will_do() {
    let db = db().await;
    let nobody = || User { email: None, visits: 0 };
    db.create_all([nobody(), nobody()]).await.unwrap();
    assert!(db.get_by(User::fields().email(), None::<String>).await.unwrap().is_none());
    assert_eq!(marker_count(&db).await, 0);

    let long = "x".repeat(5000);
    for (id, (one, same)) in
        (1..).zip([("Straße", "STRASSE"), ("ΟΔΟΣ", "οδοσ"), ("", ""), (&long, &long)])
    {
        db.put(&key(id), &user(one)).await.unwrap();
        assert_taken(db.create(user(same)).await, "email");
        assert_eq!(owner(&db, same).await, Some(id));
    }
    db.create_all([booking("exact"), booking("EXACT")]).await.unwrap();
}

#[tokio::test]
async fn a_value_is_unique_within_its_scope_and_its_namespace() {
    let root = db().await;
    let f = Booking::fields();
    let seat = |room, seat| Booking { code: None, room: key(room), seat: Some(seat), until: None };
    for db in [root.clone(), root.namespace("acme").unwrap()] {
        assert!(db.get_by((f.room(), f.seat()), (key(1), 7)).await.unwrap().is_none());
        db.put_all([(key(1), seat(1, 7)), (key(2), seat(2, 7)), (key(3), seat(1, 8))])
            .await
            .unwrap();
        assert_taken(db.create(seat(2, 7)).await, "seat");
        assert_taken(db.update(&key::<Booking>(2), |it| it.room = key(1)).await, "seat");
        let found = db.get_by((f.room(), f.seat()), (key(2), 7)).await.unwrap().unwrap();
        assert_eq!(found.key().id(), Some(2));
        let again = db.get_by((f.seat(), f.room()), (7, &found.room)).await.unwrap().unwrap();
        assert_eq!(again.key(), found.key());
    }
    let acme = root.namespace("acme").unwrap();
    let foreign = acme.create(user("ada")).await.unwrap();
    let by_foreign_key = root.get_by((f.room(), f.seat()), (foreign.key(), 7)).await;
    assert_eq!(kind_of(by_foreign_key), ErrorKind::WrongPartition);
    assert_eq!(owner(&root, "ada").await, None);
    assert_eq!(kind_of(root.get_by(f.seat(), 7).await), ErrorKind::Misuse);
    assert_eq!(kind_of(root.get_by(User::fields().visits(), 7).await), ErrorKind::Misuse);
}

#[tokio::test]
async fn only_the_variants_with_the_field_hold_a_value() {
    #[derive(Entity, Debug)]
    #[datastore(secret_key)]
    enum Login {
        Password {
            #[datastore(unique)]
            name: String,
        },
        Guest,
    }
    let db = db().await;
    let named = || Login::Password { name: "hunter2".into() };
    let at = |name| Key::<Login>::from_name(name).unwrap();
    db.put(&at("first-secret"), &named()).await.unwrap();
    let error = db.insert(&at("second-secret"), named()).await.unwrap_err();
    let printed = format!("{error} {error:?} {:?} {:?}", error.key(), error.status());
    assert!(!printed.contains("hunter2") && !printed.contains("-secret"), "{printed}");
    assert_taken::<()>(Err(error), "name");
    let printed = format!("{:?}", collect(markers(&db).stream()).await);
    assert!(!printed.contains("hunter2") && !printed.contains("-secret"), "{printed}");

    db.update(&at("first-secret"), |login| *login = Login::Guest).await.unwrap();
    db.create_all([Login::Guest, named()]).await.unwrap();
}

#[tokio::test]
async fn a_marker_is_stored_as_documented() {
    let db = db().await;
    db.put(&key(1), &user("Ada@example.com")).await.unwrap();
    let marker = markers(&db).first().await.unwrap().unwrap();
    assert_eq!(
        marker.key().name(),
        Some("fa8a1116ab19b187b524cf05fb9149406b0cda87386da98ed9fb2725fe091649b998f1c32589c8b3")
    );
    assert_eq!(marker.get("owner"), Some(&Value::from(key::<User>(1))));
    assert_eq!(Vec::from_iter(marker.iter().map(|(name, _)| name)), ["owner", "token"]);
    assert!(!marker.is_indexed("owner") && !marker.is_indexed("token"));
}

#[tokio::test(start_paused = true)]
async fn each_call_costs_what_the_manual_says() {
    let (db, meter) = embedded().1.metered();
    let cost = || {
        let Cost { rpcs, reads, writes, deletes, .. } = meter.take();
        [rpcs, reads, writes, deletes]
    };
    db.create(user("first")).await.unwrap();
    cost();
    let mut ada = db.create(user("ada")).await.unwrap();
    assert_eq!(cost(), [1, 0, 2, 0]);
    ada.visits += 1;
    db.save(&mut ada).await.unwrap();
    assert_eq!(cost(), [1, 0, 1, 0]);
    ada.email = Some("eve".into());
    db.save(&mut ada).await.unwrap();
    assert_eq!(cost(), [2, 3, 2, 1]);
    db.update(ada.key(), |user| user.visits += 1).await.unwrap();
    assert_eq!(cost(), [2, 1, 1, 0]);
    db.transaction(async |tx| tx.update(ada.key(), |user| user.visits += 1).await).await.unwrap();
    assert_eq!(cost(), [2, 1, 1, 0]);
    db.transform(ada.key(), [User::fields().visits().increment(1)]).await.unwrap();
    assert_eq!(cost(), [1, 1, 1, 0]);
    db.put(ada.key(), &user("eve")).await.unwrap();
    assert_eq!(cost(), [2, 2, 2, 0]);
    owner(&db, "eve").await;
    assert_eq!(cost(), [2, 2, 0, 0]);
    db.delete(ada.key()).await.unwrap();
    assert_eq!(cost(), [3, 2, 0, 2]);
}

#[tokio::test(start_paused = true)]
async fn each_of_many_writes_has_its_own_outcome() {
    let (engine, db) = embedded();
    db.put(&key(1), &user("0")).await.unwrap();
    let users = (0..400).map(|number| user(&(number % 100).to_string()));
    let error = db.create_all(users).await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::PartlyStored, Some("email")));
    for (number, outcome) in error.outcomes().iter().enumerate() {
        match &outcome.status {
            WriteStatus::Stored => assert!((1..100).contains(&number)),
            WriteStatus::NotStored(error) => assert_taken::<()>(Err(error.clone()), "email"),
            WriteStatus::Unknown(error) => panic!("{error}"),
        }
    }
    assert_eq!(db.query::<User>().count().await.unwrap(), 100);
    assert!(engine.count(Rpc::Commit) < 10, "{}", engine.count(Rpc::Commit));

    let writes = [(key(2), user("new")), (key(3), user("0"))];
    let mut failures = db.bulk_write(writes).failures().unwrap();
    assert_taken::<()>(Err(failures.next().await.unwrap().error), "email");
    assert!(failures.next().await.is_none());
    assert_eq!(owner(&db, "new").await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn writes_that_share_a_hot_keys_commit_are_each_checked() {
    let (engine, db) = embedded();
    db.put_all([(key(1), user("ada")), (key(2), user("bob"))]).await.unwrap();
    engine.set_latency(ms(10));
    let names = ["a", "bob", "b", "b", "bob", "bob", "c"];
    let expected = names.map(|name| name != "bob");
    let at = key::<User>(1);

    let puts = join_all(names.map(async |name| db.put(&at, &user(name)).await.is_ok()));
    assert_eq!(puts.await, expected);
    let visit = |user: &mut User, name: &str| {
        user.email = Some(name.into());
        user.visits += 1;
    };
    let edits =
        join_all(names.map(async |name| db.update(&at, |it| visit(it, name)).await.is_ok()));
    assert_eq!(edits.await, expected);
    assert_eq!(*db.get(&at).await.unwrap().unwrap(), User { visits: 4, ..user("c") });
    assert_eq!(marker_count(&db).await, 2);

    let commits = engine.count(Rpc::Commit);
    join_all((0..100).map(|_| db.update(&at, |user| user.visits += 1))).await;
    assert!(engine.count(Rpc::Commit) - commits <= 2);
    assert_eq!(db.get(&at).await.unwrap().unwrap().visits, 104);
}

#[tokio::test]
async fn a_value_whose_owner_lost_it_behind_the_librarys_back_is_free() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    db.put_all([(key(1), user("ada")), (key(2), user("bob"))]).await.unwrap();
    db.delete(&key::<User>(1).untyped()).await.unwrap();
    fixture.put_raw(&key::<User>(2), []).await;
    assert_eq!([owner(db, "ada").await, owner(db, "bob").await], [None, None]);
    db.insert_all([(key(3), user("ada")), (key(4), user("bob"))]).await.unwrap();
    assert_eq!([owner(db, "ada").await, owner(db, "bob").await], [Some(3), Some(4)]);
}

/// The taker has seen that the marker's owner lacks the value, which the owner then gets back.
#[tokio::test(start_paused = true)]
async fn a_takeover_loses_to_an_owner_that_comes_back() {
    let (engine, db) = embedded();
    db.put(&key(1), &user("ada")).await.unwrap();
    db.delete(&key::<User>(1).untyped()).await.unwrap();
    engine.inject(Rpc::Commit, Fault::Delay(SECOND));
    let comes_back = async {
        tokio::time::sleep(ms(500)).await;
        engine.datastore().put(&key(1), &user("ada")).await.unwrap();
    };
    let (taker, value) = (key(2), user("ada"));
    assert_taken(tokio::join!(db.put(&taker, &value), comes_back).0, "email");
}

#[tokio::test(start_paused = true)]
async fn taking_over_from_an_expired_owner_deletes_it_unless_it_is_renewed() {
    let (engine, db) = embedded();
    let code = || Booking::fields().code();
    let brief = |code| Booking { until: Some(db.clock().now() + MINUTE), ..booking(code) };
    db.put_all([(key(1), brief("a")), (key(2), brief("b")), (key(3), brief("c"))]).await.unwrap();
    let fast = Datastore::builder(db.project()).clock(Clock::running_from(db.clock().now() + DAY));
    assert_taken(fast.in_memory(&engine).unwrap().create(booking("a")).await, "code");

    tokio::time::sleep(2 * MINUTE).await;
    let all = db.including_expired();
    assert!(db.get_by(code(), "a").await.unwrap().is_none());
    assert!(all.get_by(code(), "a").await.unwrap().is_some());
    assert_taken(all.create(booking("a")).await, "code");
    db.insert(&key(4), booking("a")).await.unwrap();
    assert!(all.get(&key::<Booking>(1)).await.unwrap().is_none());

    engine.inject(Rpc::Commit, Fault::Delay(SECOND));
    let renew = async {
        tokio::time::sleep(ms(500)).await;
        all.update(&key::<Booking>(2), |it| it.until = None).await.unwrap();
    };
    let (taker, value) = (key(5), booking("b"));
    assert_taken(tokio::join!(db.put(&taker, &value), renew).0, "code");

    assert_eq!(db.sweep::<Booking>().await.unwrap().changed, 1);
    assert_eq!(marker_count(&db).await, 2);
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_shares_a_commit_goes_by_its_own_handles_view_of_expiry() {
    let (engine, db) = embedded();
    let expired = Booking { until: Some(SystemTime::UNIX_EPOCH), ..booking("a") };
    db.put_all([(key(1), expired), (key(2), booking("b"))]).await.unwrap();
    engine.set_latency(ms(10));
    let at = key::<Booking>(2);
    let all = db.including_expired();
    let (looked, took) =
        tokio::join!(all.update(&at, |_| {}), db.update(&at, |it| it.code = Some("a".into())));
    looked.and(took).unwrap();
}
