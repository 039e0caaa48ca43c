//! A Redis that is down, silent, full or restarted.

use typed_datastore::ErrorKind;

use super::*;
use crate::support::proxy::Proxy;

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn without_a_lock_nothing_is_sent_and_reads_go_on() {
    #[derive(Entity)]
    struct WithCatalog {
        #[datastore(index)]
        rank: i64,
    }

    let mut redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let (key, value) = (&tally(1), &Tally::default());
    for trouble in ["CONFIG SET maxmemory 1", "CLIENT PAUSE 600000 WRITE", "down"] {
        db.put(key, value).await.unwrap();
        let commits = engine.count(Rpc::Commit);
        match trouble {
            "down" => redis.kill(),
            command => redis.tell(command),
        }
        let (hurried, writer) = (db.with_timeout(ms(400)), db.with_timeout(ms(900)));
        let keys = [tally(2), tally(3)];
        let transaction = writer.transaction(async |tx| {
            tx.get(key).await?;
            tx.delete(key)
        });
        let reads = async {
            assert!(db.get(key).await.unwrap().is_some());
            let ranked = db.query::<WithCatalog>().filter(WithCatalog::fields().rank().eq(1));
            assert_eq!(ranked.count().await.unwrap(), 0);
        };
        // The first two share a commit.
        let (first, second, created, transacted, ()) = tokio::join!(
            hurried.put(&keys[0], value),
            writer.put(&keys[1], value),
            writer.create(WithCatalog { rank: 1 }),
            transaction,
            reads,
        );
        for error in [first.err(), second.err(), created.err(), transacted.err()] {
            let error = error.unwrap();
            assert!(error.is_transient() && error.status().is_none(), "{trouble}: {error:?}");
            if error.kind() != ErrorKind::Timeout {
                assert!(error.to_string().contains("NDB's cache"), "{trouble}: {error:?}");
            }
        }
        assert_eq!(engine.count(Rpc::Commit), commits, "{trouble}");
        until(|| engine.open_transactions() == 0).await;
        redis.restart();
    }
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn what_was_cached_after_a_restart_is_gone_when_the_write_returns() {
    let mut redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let cached = &cache_key(&db, &tally(1));
    let lose_lock = async || {
        redis.restart();
        redis.set(cached, CACHED);
    };
    during_commit(&engine, db.delete(&tally(1)), lose_lock).await.unwrap();
    assert_eq!(redis.size(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn a_stored_write_is_ok_though_redis_falls_silent_and_is_unlocked_later() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.address(), 0).await;
    let (engine, db) = beside(&format!("redis://{}", proxy.address()));
    during_commit(&engine, db.delete(&tally(1)), async || proxy.black_hole()).await.unwrap();
    assert!(redis.is_locked(&cache_key(&db, &tally(1))));
    skip_seconds(5).await;
    until(|| redis.size() == 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn a_lock_that_comes_too_late_is_removed() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    redis.tell("CLIENT PAUSE 600000 WRITE");
    assert!(db.with_timeout(ms(200)).delete(&tally(1)).await.unwrap_err().is_transient());
    redis.tell("CLIENT UNPAUSE");
    until(|| redis.scripts_run() >= 2 && redis.size() == 0).await;
    assert_eq!(engine.count(Rpc::Commit), 0);
}
