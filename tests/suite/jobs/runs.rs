//! When a named job resumes, starts anew or does nothing.

use tokio::time::{Instant, sleep, timeout};
use typed_datastore::jobs::{JobState, Share};
use typed_datastore::scale::Ramp;
use typed_datastore::{Datastore, Entity, ErrorKind, Record};

use super::{Item, fill, item};
use crate::support::{Backend, Fixture, backend, collect, db, embedded, kind_of, minutes, ms};

fn slow() -> Ramp {
    Ramp::new().up_to(20).unwrap()
}

async fn items(db: &Datastore) -> u64 {
    db.query::<Item>().count().await.unwrap()
}

#[derive(Entity)]
#[datastore(kind = "Item")]
struct Flagged {
    #[datastore(index, default)]
    flag: bool,
}

#[tokio::test]
async fn a_finished_delete_or_reindex_starts_anew() {
    let db = db().await;
    for night in [30, 20] {
        fill(&db, night).await;
        assert_eq!(db.reindex::<Item>("index").await.unwrap().changed, 0);
        assert_eq!(db.reindex::<Flagged>("index").await.unwrap().rows, night as u64);
        let summary = db.query::<Item>().delete("nightly").await.unwrap();
        assert_eq!((summary.changed, summary.resumed), (night as u64, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_run_resumes_only_for_the_same_model() {
    let (_, db) = embedded();
    fill(&db, 300).await;
    let stop_early = async || {
        let job = db.reindex::<Item>("index").ramp(slow()).parallel(1);
        timeout(ms(5000), job).await.unwrap_err();
    };
    stop_early().await;
    let start = Instant::now();
    assert!(db.reindex::<Item>("index").await.unwrap().resumed > 0);
    assert!(start.elapsed() < ms(1000), "a job that was dropped gives up its lease");
    stop_early().await;
    assert_eq!(db.reindex::<Flagged>("index").await.unwrap().changed, 300);
    assert_eq!(db.jobs().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_late_task_of_a_finished_execution_does_nothing() {
    let (_, db) = embedded();
    let task = |execution, index| {
        let share = Share::new(index, 2).unwrap().in_execution(execution);
        db.query::<Item>().delete("nightly").share(share)
    };
    for execution in ["monday", "tuesday"] {
        fill(&db, 600).await;
        let first = task(execution, 0).await.unwrap();
        assert_eq!(first.changed + task(execution, 1).await.unwrap().changed, 600);
    }
    fill(&db, 600).await;
    for execution in ["monday", "tuesday"] {
        let late = task(execution, 0).await.unwrap();
        assert!(late.already_finished && late.changed == 0);
    }
    assert_eq!(items(&db).await, 600);
}

#[tokio::test(start_paused = true)]
async fn a_task_with_no_execution_does_its_share_each_time() {
    let (_, db) = embedded();
    let task = |index| db.query::<Item>().delete("nightly").share(Share::new(index, 2).unwrap());
    fill(&db, 600).await;
    task(0).await.unwrap();
    fill(&db, 600).await;
    task(0).await.unwrap();
    task(1).await.unwrap();
    assert_eq!(items(&db).await, 0);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_disagree_about_the_query_are_refused() {
    let (_, db) = embedded();
    let task = |index: u32| {
        let query = db.query::<Item>().filter(Item::fields().number().eq(i64::from(index)));
        query.delete("nightly").share(Share::new(index, 2).unwrap())
    };
    task(0).await.unwrap();
    assert_eq!(kind_of(task(1).await), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn the_lease_of_a_dead_worker_runs_out() {
    let (_, db) = embedded();
    fill(&db, 300).await;
    let job = db.query::<Item>().delete("clear").ramp(slow());
    let copy_lease = async {
        sleep(ms(1000)).await;
        let leases = db.records(&typed_datastore::Kind::new("TypedDatastoreJobLease").unwrap());
        leases.first().await.unwrap().unwrap()
    };
    let (_, lease) = tokio::join!(timeout(ms(2000), job), copy_lease);
    sleep(ms(100)).await;
    // A process that is killed leaves its lease behind.
    db.put(lease.key(), &*lease).await.unwrap();
    let start = Instant::now();
    db.query::<Item>().delete("clear").await.unwrap();
    assert!((ms(20_000)..ms(21_000)).contains(&start.elapsed()));
    assert_eq!(items(&db).await, 0);
}

#[tokio::test(start_paused = true)]
async fn jobs_are_listed_with_their_states_and_leave_one_record() {
    let (_, db) = embedded();
    fill(&db, 300).await;
    let status = async || {
        let [job] = &db.jobs().await.unwrap()[..] else { panic!("not one job") };
        assert_eq!(job.name, "clear");
        (job.state, job.changed)
    };
    let job = db.query::<Item>().delete("clear").ramp(slow());
    let watch = async {
        sleep(ms(5000)).await;
        status().await
    };
    let (_, (state, changed)) = tokio::join!(timeout(ms(6000), job), watch);
    assert!(state == JobState::Running && (1..300).contains(&changed), "{state:?} {changed}");
    sleep(ms(100)).await;
    assert_eq!(status().await.0, JobState::Stopped);
    db.query::<Item>().delete("clear").await.unwrap();
    assert_eq!(status().await, (JobState::Finished, 300));

    let stored = collect(db.query::<Record>().stream()).await;
    let stored = stored
        .iter()
        .filter(|it| !["Receipt", "Catalog"].iter().any(|end| it.key().kind().ends_with(end)));
    let [record] = Vec::from_iter(stored)[..] else { panic!("not one record") };
    assert!(record.iter().all(|(_, value)| !format!("{value:?}").contains("item-")));
    db.forget_job("clear").await.unwrap();
    assert!(db.jobs().await.unwrap().is_empty());
}

/// It runs itself again as each platform's task, since a process cannot safely set its variables.
#[test]
fn a_share_comes_from_the_platforms_variables() {
    const IS_TASK: &str = "TEST_IS_TASK";
    if std::env::var_os(IS_TASK).is_some() {
        return assert_eq!(
            Share::from_env().unwrap(),
            Share::new(1, 3).unwrap().in_execution("run-7")
        );
    }
    for names in [
        ["CLOUD_RUN_TASK_INDEX", "CLOUD_RUN_TASK_COUNT", "CLOUD_RUN_EXECUTION"],
        ["JOB_COMPLETION_INDEX", "JOB_COMPLETION_COUNT", "JOB_EXECUTION"],
    ] {
        let mut task = std::process::Command::new(std::env::current_exe().unwrap());
        task.args(["--exact", std::thread::current().name().unwrap()])
            .env_clear()
            .env(IS_TASK, "1");
        let output = task.envs(names.into_iter().zip(["1", "3", "run-7"])).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(printed.contains("1 passed"), "{printed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumed_delete_or_reindex_handles_what_was_stored_behind_its_checkpoints() {
    if backend() != Backend::Embedded {
        return;
    }
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    fill(db, 300).await;
    let job = db.query::<Item>().delete("nightly").ramp(slow()).parallel(1);
    timeout(ms(5000), job).await.unwrap_err();
    assert!(items(db).await < 300);
    fill(db, 300).await;
    assert!(db.query::<Item>().delete("nightly").await.unwrap().resumed > 0);
    assert_eq!(items(db).await, 0);

    fill(db, 300).await;
    timeout(ms(5000), db.reindex::<Flagged>("flag").ramp(slow()).parallel(1)).await.unwrap_err();
    sleep(minutes(2)).await;
    for number in 0..300 {
        fixture.put_raw(&item(number).0, []).await;
    }
    let summary = db.reindex::<Flagged>("flag").await.unwrap();
    assert!(summary.resumed > 0 && summary.rows == 300, "{summary:?}");
    let unflagged = db.query().filter(Flagged::fields().flag().eq(false));
    assert_eq!(unflagged.count().await.unwrap(), 300);
}
