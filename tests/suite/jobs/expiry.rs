//! How calls treat an entity whose time has passed, while it is still stored.

use std::time::{Duration, SystemTime};

use typed_datastore::{Clock, Datastore, Entity, Error, ErrorKind, Key, Projection, key};

use super::{Session, session};
use crate::support::{Backend, Fixture, backend, collect, embedded, kind_of, minutes};

/// A client whose clock moves only when told to, and a time on it a minute from now.
async fn stopped() -> (Datastore, SystemTime) {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    let db = Fixture::new().await.client(|it| it.clock(Clock::stopped_at(now))).await;
    (db, now + minutes(1))
}

#[tokio::test]
async fn an_entity_is_absent_from_the_very_microsecond() {
    let (db, until) = stopped().await;
    let key = session(0);
    db.put(&key, &Session { until }).await.unwrap();
    db.clock().set(until - Duration::from_micros(1));
    assert!(db.get(&key).await.unwrap().is_some());

    db.clock().set(until);
    assert_eq!(db.get(&key).await.unwrap(), None);
    assert_eq!(db.get_all([&key]).await.unwrap(), [None]);
    assert_eq!(db.query::<Session>().first().await.unwrap(), None);
    assert_eq!(db.transaction(async |tx| tx.get(&key).await).await.unwrap(), None);
    assert_eq!(kind_of(db.update(&key, |it| it.until += minutes(9)).await), ErrorKind::NotFound);

    let all = db.including_expired();
    assert_eq!(all.get(&key).await.unwrap().unwrap().until, until);
    assert!(db.query::<Session>().including_expired().first().await.unwrap().is_some());
    assert_eq!(kind_of(all.insert(&key, Session { until }).await), ErrorKind::AlreadyExists);
    all.update(&key, |it| it.until += minutes(9)).await.unwrap();
    assert!(db.get(&key).await.unwrap().is_some());
}

#[tokio::test]
async fn every_kind_of_insert_takes_the_place_of_an_expired_entity_only() {
    let (db, until) = stopped().await;
    db.put_all((0..6).map(|at| (session(at), Session { until }))).await.unwrap();
    let new = || Session { until: until + minutes(5) };
    assert_eq!(kind_of(db.insert(&session(0), new()).await), ErrorKind::AlreadyExists);

    db.clock().set(until);
    db.insert(&session(0), new()).await.unwrap();
    db.insert_all([(session(1), new())]).await.unwrap();
    db.get_or_insert(&session(2), new).await.unwrap();
    db.update_or_insert(&session(3), new, |_| {}).await.unwrap();
    let writes = db.writes();
    writes.insert(&session(4), new()).unwrap();
    db.commit(writes).await.unwrap();
    db.transaction(async |tx| Ok::<_, Error>(tx.insert(&session(5), new())?)).await.unwrap();

    let all = collect(db.query::<Session>().stream()).await;
    assert_eq!(Vec::from_iter(all.into_iter().map(|it| it.into_inner())), vec![new(); 6]);
    assert_eq!(kind_of(db.insert(&session(0), new()).await), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_fast_clock_replaces_no_living_entity() {
    if backend() == Backend::Legacy {
        return; // It does not tell its time.
    }
    let fixture = Fixture::new().await;
    let (key, now) = (session(0), fixture.db.clock().now());
    fixture.db.put(&key, &Session { until: now + minutes(60) }).await.unwrap();
    let living = fixture.db.get(&key).await.unwrap().unwrap();
    let fast = fixture.client(|it| it.clock(Clock::stopped_at(now + minutes(120)))).await;
    let new = || Session { until: now + minutes(180) };
    let writes = fast.writes();
    writes.insert(&key, new()).unwrap();
    let refused = [
        fast.insert(&key, new()).await.map(drop),
        fast.insert_all([(&key, new())]).await.map(drop),
        fast.commit(writes).await.map(drop),
        fast.transaction(async |tx| tx.insert(&key, new())).await,
    ];
    assert_eq!(refused.map(kind_of), [ErrorKind::AlreadyExists; 4]);
    assert_eq!(fast.get_or_insert(&key, new).await.unwrap(), living);
    assert_eq!(fast.update_or_insert(&key, new, |_| {}).await.unwrap(), living);
    assert_eq!(fixture.db.get(&key).await.unwrap(), Some(living));
}

#[tokio::test]
async fn only_a_variant_that_has_the_field_expires() {
    #[derive(Entity, Debug, PartialEq)]
    enum Account {
        Trial {
            #[datastore(expires)]
            until: SystemTime,
        },
        Paid {},
    }
    #[derive(Entity)]
    #[datastore(kind = "Account")]
    enum Older {
        Trial {},
        Paid {},
        Staff {},
    }
    let (_, db) = embedded();
    let until = db.clock().now() + minutes(1);
    let [trial, paid, staff] = [1, 2, 3].map(|id| Key::<Account>::from_id(id).unwrap());
    db.put_all([&trial, &paid, &staff].map(|key| (key, Account::Trial { until }))).await.unwrap();
    db.update(&paid.cast().unwrap(), |it| *it = Older::Paid {}).await.unwrap();
    db.update(&staff.cast().unwrap(), |it| *it = Older::Staff {}).await.unwrap();

    db.clock().advance(minutes(2));
    assert_eq!(db.get(&trial).await.unwrap(), None);
    assert_eq!(*db.get(&paid).await.unwrap().unwrap(), Account::Paid {});
    assert_eq!(db.query::<Account>().first().await.unwrap().unwrap().key(), &paid);
    assert_eq!(kind_of(db.insert(&paid, Account::Paid {}).await), ErrorKind::AlreadyExists);
    assert_eq!(db.sweep::<Account>().await.unwrap().changed, 1);
    assert_eq!(db.query::<Older>().count().await.unwrap(), 2);
}

#[tokio::test]
async fn of_racing_inserts_over_an_expired_entity_one_wins() {
    let (db, until) = stopped().await;
    let key = session(0);
    db.put(&key, &Session { until }).await.unwrap();
    db.clock().set(until);
    let insert = |at| db.insert(&key, Session { until: until + minutes(at) });
    let results = futures::future::join_all((1..5).map(insert)).await;
    let winners = Vec::from_iter(results.into_iter().flatten());
    assert_eq!(winners, [db.get(&key).await.unwrap().unwrap()]);
}

#[tokio::test]
async fn pages_and_limits_count_only_the_living() {
    let (db, until) = stopped().await;
    let lives = |at: usize| at % 40 == 7 && at < 200;
    let all =
        (0..250).map(|at| (session(at), Session { until: until + minutes(lives(at).into()) }));
    db.put_all(all).await.unwrap();
    db.clock().set(until);

    let (query, mut token, mut sizes) = (db.query::<Session>(), None, Vec::new());
    loop {
        let page = query.page(2, token.as_ref()).await.unwrap();
        sizes.push(page.items.len());
        let Some(next) = page.next else { break };
        token = Some(next);
    }
    assert_eq!(sizes, [2, 2, 1]);
    assert_eq!(collect(query.limit(4).stream()).await.len(), 4);
}

#[tokio::test]
async fn queries_that_cannot_see_the_time_must_ask_for_expired_entities() {
    #[derive(Entity)]
    struct Lease {
        #[datastore(index)]
        owner: String,
        #[datastore(expires(ttl_policy))]
        until: Option<SystemTime>,
    }

    #[derive(Projection)]
    #[datastore(of = Lease)]
    struct Owner {
        owner: String,
    }

    let (db, until) = stopped().await;
    db.put(&key!(Lease, "a"), &Lease { owner: "ada".into(), until: Some(until) }).await.unwrap();
    db.put(&key!(Lease, "b"), &Lease { owner: "bo".into(), until: None }).await.unwrap();
    db.clock().set(until);
    let query = db.query::<Lease>();
    assert_eq!(query.first().await.unwrap().unwrap().owner, "bo");
    assert_eq!(kind_of(query.count().await), ErrorKind::InvalidQuery);
    assert_eq!(kind_of(query.clone().keys().first().await), ErrorKind::InvalidQuery);
    assert_eq!(kind_of(query.clone().project::<Owner>().first().await), ErrorKind::InvalidQuery);

    let all = query.including_expired();
    assert_eq!(all.count().await.unwrap(), 2);
    assert_eq!(all.project::<Owner>().first().await.unwrap().unwrap().owner, "ada");
    let stored = db.get(&key!(Lease, "a").untyped()).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(stored.iter().map(|(name, _)| name)), ["owner", "until"]);
    assert!(db.sweep::<Lease>().await.unwrap_err().to_string().contains("TTL policy"));
}

#[tokio::test]
async fn an_insert_over_an_expired_entity_is_not_overtaken_by_a_later_delete() {
    #[derive(Entity)]
    struct Lease {
        #[datastore(expires)]
        until: SystemTime,
    }
    let (db, key) = (crate::support::db().await, key!(Lease, "a"));
    db.put(&key, &Lease { until: SystemTime::UNIX_EPOCH }).await.unwrap();
    let until = db.clock().now() + Duration::from_secs(3600);
    tokio::try_join!(db.insert(&key, Lease { until }), db.delete(&key)).unwrap();
    assert!(db.get(&key).await.unwrap().is_none());
}
