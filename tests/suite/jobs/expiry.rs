//! How calls treat an entity whose time has passed, while it is still stored.

use std::time::{Duration, SystemTime};

use typed_datastore::{Clock, Datastore, Entity, Error, ErrorKind, Projection, key};

use super::{Session, session};
use crate::support::{Fixture, collect, kind_of, minutes};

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
