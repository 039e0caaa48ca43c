use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, timeout};
use typed_datastore::jobs::{Batch, Job, Scan, Share};
use typed_datastore::scale::Ramp;
use typed_datastore::{Error, ErrorKind, Query, Rpc, Stored};

use super::{Item, all_of, fill, item};
use crate::support::{Backend, backend, db, embedded, kind_of, ms};

/// The numbers that a scan's handler was given, in that order.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<i64>>>);

impl Seen {
    fn scan(&self, query: &Query<Item>, name: &str) -> Job<Scan<'static>> {
        let seen = self.clone();
        query.scan(name, async move |batch| {
            tokio::task::yield_now().await;
            seen.0.lock().unwrap().extend(batch.rows.iter().map(|item| item.number));
            Ok(())
        })
    }

    fn sorted(&self) -> Vec<i64> {
        let mut seen = self.0.lock().unwrap().clone();
        seen.sort_unstable();
        seen
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_handles_each_entity_once_and_then_is_finished() {
    let (db, seen) = (db().await, Seen::default());
    fill(&db, 700).await;
    let (handle, counted) = (db.clone(), seen.clone());
    let spawned = tokio::spawn(async move {
        let job = handle.query::<Item>().scan("all", async |batch| {
            tokio::task::yield_now().await;
            counted.0.lock().unwrap().extend(batch.rows.iter().map(|item| item.number));
            Ok::<_, Error>(())
        });
        job.await
    });
    let summary = spawned.await.unwrap().unwrap();
    assert_eq!((summary.rows, summary.resumed), (700, 0));
    assert_eq!(summary.ranges > 1, backend() != Backend::Firestore);

    let again = seen.scan(&db.query(), "all").await.unwrap();
    assert!(again.already_finished && !summary.already_finished);
    assert_eq!((again.rows, again.resumed), (0, 0));
    assert_eq!(seen.sorted(), Vec::from_iter(0..700));

    db.forget_job("all").await.unwrap();
    assert_eq!(seen.scan(&db.query(), "all").await.unwrap().resumed, 0);
    assert_eq!(seen.sorted().len(), 1400);
}

#[tokio::test]
async fn any_query_can_be_scanned() {
    let (db, f) = (db().await, Item::fields());
    fill(&db, 400).await;
    let all = db.query::<Item>();
    let cases = [
        (all.clone().filter(f.odd().eq(true)), Vec::from_iter((1..400).step_by(2))),
        (all.clone().filter(f.number().is_in([3, 399, 500])), vec![3, 399]),
        (all.clone().filter(f.key().ge(item(150).0)), Vec::from_iter(150..400)),
        (all.clone().filter(f.number().lt(120)), Vec::from_iter(0..120)),
        (all.clone().order(f.number().desc()).limit(70), Vec::from_iter(330..400)),
        (all.filter(f.number().eq(-1)), Vec::new()),
    ];
    for (at, (query, wanted)) in cases.into_iter().enumerate() {
        let seen = Seen::default();
        seen.scan(&query, &format!("case-{at}")).batch_size(50).await.unwrap();
        assert_eq!(seen.sorted(), wanted, "case {at}");
    }
}

#[tokio::test]
async fn a_failed_handler_ends_the_job_and_gets_its_batch_again() {
    let (db, seen) = (db().await, Seen::default());
    fill(&db, 100).await;
    let picky = db.query::<Item>().scan("picky", async |batch: Batch<Stored<Item>>| {
        if batch.rows.iter().any(|item| item.number == 55) {
            return Err(Box::<dyn std::error::Error + Send + Sync>::from("no 55"));
        }
        seen.0.lock().unwrap().extend(batch.rows.iter().map(|item| item.number));
        Ok(())
    });
    assert_eq!(picky.batch_size(10).parallel(1).await.unwrap_err().to_string(), "no 55");
    assert!(seen.scan(&db.query(), "picky").await.unwrap().resumed > 0);
    assert_eq!(seen.sorted(), Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_job_killed_again_and_again_under_faults_misses_nothing() {
    let ((engine, db), seen) = (embedded(), Seen::default());
    fill(&db, 1500).await;
    engine.set_latency(ms(20));
    engine.inject_randomly(0.1);
    let (mut rng, mut kills) = (fastrand::Rng::with_seed(1), 0);
    loop {
        let job = seen.scan(&engine.datastore().query(), "tough").batch_size(10).parallel(4);
        match timeout(ms(rng.u64(..1500)), job).await {
            Ok(Ok(_)) => break,
            _ => kills += 1,
        }
    }
    let seen = seen.sorted();
    assert!(kills > 5, "{kills}");
    assert!(seen.len() <= 1500 + kills * 4 * 10, "{} after {kills} kills", seen.len());
    assert_eq!(BTreeSet::from_iter(seen), BTreeSet::from_iter(0..1500));
}

#[tokio::test(start_paused = true)]
async fn tasks_share_the_ranges_and_the_ramp() {
    let ((engine, db), seen) = (embedded(), Seen::default());
    fill(&db, 3000).await;
    engine.set_latency(ms(5));
    let task = |index| {
        let job = seen.scan(&engine.datastore().query(), "shared").ramp(Ramp::new());
        job.share(Share::new(index, 3).unwrap()).into_future()
    };
    let start = Instant::now();
    let summaries = futures::future::try_join_all((0..3).map(task)).await.unwrap();
    assert_eq!(seen.sorted(), Vec::from_iter(0..3000));
    assert!(summaries.iter().all(|it| it.ranges >= 2));
    let largest = summaries.iter().map(|it| it.rows).max().unwrap() as f64;
    let rate = largest / start.elapsed().as_secs_f64();
    assert!((160.0..172.0).contains(&rate), "{rate}");
}

#[tokio::test(start_paused = true)]
async fn a_second_worker_is_refused_while_the_first_is_alive() {
    for share in [Share::WHOLE, Share::new(1, 3).unwrap()] {
        let ((engine, db), seen) = (embedded(), Seen::default());
        fill(&db, 600).await;
        engine.set_latency(ms(5));
        let worker = || seen.scan(&engine.datastore().query(), "twins");
        let first = worker().ramp(Ramp::new().up_to(10).unwrap());
        let second = async {
            tokio::time::sleep(ms(100)).await;
            worker().share(share).await
        };
        let (first, second) = tokio::join!(first.into_future(), second);
        assert_eq!((first.unwrap().rows, kind_of(second)), (600, ErrorKind::AlreadyRunning));
        assert_eq!(seen.sorted(), Vec::from_iter(0..600));
    }
}

#[tokio::test(start_paused = true)]
async fn progress_has_a_rate_and_an_estimate_and_ranges_are_not_taken_in_order() {
    let ((_, db), seen) = (embedded(), Seen::default());
    fill(&db, 3000).await;
    let job = seen.scan(&db.query(), "watched").ramp(Ramp::new()).parallel(1).batch_size(50);
    let progress = tokio::spawn(all_of(job.progress()));
    let ranges = job.await.unwrap().ranges as usize;
    let progress = progress.await.unwrap();

    assert!(progress.is_sorted_by_key(|it| it.done));
    let half = progress.iter().find(|it| it.done >= 1500).unwrap();
    assert_eq!(half.total, Some(3000));
    assert!((480.0..540.0).contains(&half.rate), "{half:?}");
    assert!((ms(2600)..ms(3200)).contains(&half.remaining().unwrap()), "{half:?}");
    assert_eq!(progress.last().map(|it| (it.done, it.total)), Some((3000, Some(3000))));

    let jumps = seen.0.lock().unwrap().windows(2).filter(|it| it[1] != it[0] + 1).count();
    assert!(ranges > 10 && jumps == ranges - 1, "{jumps} jumps among {ranges} ranges");
}

#[tokio::test]
async fn all_namespaces_are_scanned_or_the_job_says_why_not() {
    let db = db().await;
    for (namespace, items) in [("", 3), ("a", 300), ("b", 5)] {
        let tenant =
            if namespace.is_empty() { db.default_namespace() } else { db.namespace(namespace) };
        fill(&tenant.unwrap(), items).await;
    }
    let found = Mutex::new(Vec::new());
    let job = db.query::<Item>().keys().scan("everywhere", async |batch| {
        let namespace = batch.db.namespace_name();
        found.lock().unwrap().extend(batch.rows.into_iter().map(|key| (namespace.to_owned(), key)));
        Ok::<_, Error>(())
    });
    let result = job.all_namespaces().await;
    if backend() == Backend::Firestore {
        return assert!(result.unwrap_err().to_string().starts_with("cannot list the namespaces"));
    }
    assert_eq!(result.unwrap().rows, 308);
    let found = BTreeSet::from_iter(found.into_inner().unwrap());
    assert_eq!(found.len(), 308);
    assert!(found.contains(&("b".to_owned(), item(4).0)));
}

#[tokio::test]
async fn a_read_only_scan_stores_nothing() {
    let ((engine, db), seen) = (embedded(), Seen::default());
    fill(&db, 300).await;
    let (query, commits) = (db.read_only().query(), engine.count(Rpc::Commit));
    assert_eq!(seen.scan(&query, "look").await.unwrap().rows, 300);
    assert_eq!(engine.count(Rpc::Commit), commits);
    let shared = seen.scan(&query, "look").share(Share::new(0, 2).unwrap());
    assert_eq!(kind_of(shared.await), ErrorKind::Config);
}

#[tokio::test]
async fn wrong_settings_are_refused() {
    let (db, seen) = (db().await, Seen::default());
    let all = db.query::<Item>();
    seen.scan(&all, "taken").await.unwrap();
    let other = all.clone().filter(Item::fields().odd().eq(true));
    for job in [
        seen.scan(&other, "taken"),
        seen.scan(&all, ""),
        seen.scan(&all, "a").parallel(0),
        seen.scan(&all, "a").batch_size(0),
    ] {
        assert_eq!(kind_of(job.await), ErrorKind::Config);
    }
    assert_eq!(kind_of(Share::new(3, 3)), ErrorKind::Config);
}
