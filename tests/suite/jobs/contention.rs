//! Three processes share one job. Only the legacy emulator both serves them all and splits a kind.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use typed_datastore::jobs::Share;
use typed_datastore::{Datastore, Entity, Error};

use super::{Item, fill};
use crate::support::{Backend, backend, collect, db};

const ITEMS: i64 = 3000;
/// Set for the processes that the test starts, which run this same test as tasks.
const PROJECT: &str = "TEST_TASK_PROJECT";
const HANG: &str = "TEST_TASK_HANGS";

#[derive(Entity)]
struct Handled {
    number: i64,
    task: u32,
}

async fn run_task(project: String) {
    let (db, share) = (Datastore::connect(project).await.unwrap(), Share::from_env().unwrap());
    let batches = AtomicUsize::new(0);
    let job = db.query::<Item>().scan("shared", async |batch| {
        if batches.fetch_add(1, SeqCst) == 6 && std::env::var_os(HANG).is_some() {
            println!("task: hanging");
            std::future::pending::<()>().await;
        }
        let handled =
            batch.rows.iter().map(|it| Handled { number: it.number, task: share.index() });
        batch.db.put_all(handled.map(|it| (typed_datastore::Key::random(), it))).await?;
        Ok::<_, Error>(())
    });
    let summary = job.share(share).batch_size(40).parallel(2).await.unwrap();
    println!("task: {} {} {}", summary.ranges, summary.rows, summary.resumed);
}

fn task(db: &Datastore, index: u32) -> Command {
    let [index_variable, count_variable] = match index {
        0 => ["JOB_COMPLETION_INDEX", "JOB_COMPLETION_COUNT"],
        _ => ["CLOUD_RUN_TASK_INDEX", "CLOUD_RUN_TASK_COUNT"],
    };
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["three_processes_share_a_job_and_one_is_killed", "--nocapture"]);
    command.env(PROJECT, db.project()).env(count_variable, "3");
    command.env(index_variable, index.to_string()).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

async fn said(task: &mut Child) -> String {
    let mut lines = BufReader::new(task.stdout.as_mut().unwrap()).lines();
    loop {
        let line = lines.next_line().await.unwrap().expect("the task reports before it ends");
        if let Some((_, words)) = line.split_once("task: ") {
            return words.to_owned();
        }
    }
}

#[tokio::test]
async fn three_processes_share_a_job_and_one_is_killed() {
    if let Ok(project) = std::env::var(PROJECT) {
        return run_task(project).await;
    }
    if backend() != Backend::Legacy {
        return;
    }
    let db = db().await;
    fill(&db, ITEMS).await;
    let mut doomed = task(&db, 1).env(HANG, "1").spawn().unwrap();
    let [first, last] = [0, 2].map(|index| task(&db, index).spawn().unwrap());
    assert_eq!(said(&mut doomed).await, "hanging");
    doomed.kill().await.unwrap();

    let mut total = 0;
    for (index, mut task) in [first, task(&db, 1).spawn().unwrap(), last].into_iter().enumerate() {
        let figures = Vec::from_iter(said(&mut task).await.split(' ').flat_map(str::parse::<i64>));
        let [ranges, rows, resumed] = figures[..] else { panic!("{figures:?}") };
        assert!(ranges >= 2 && resumed < rows, "task {index}: {figures:?}");
        assert_eq!(resumed > 0, index == 1, "task {index}: {figures:?}");
        assert!(task.wait().await.unwrap().success());
        total += rows;
    }
    assert_eq!(total, ITEMS);

    let handled = collect(db.query::<Handled>().stream()).await;
    assert!(handled.len() as i64 <= ITEMS + 2 * 40);
    let by_task = BTreeSet::from_iter(handled.iter().map(|it| (it.number, it.task)));
    assert_eq!(Vec::from_iter(by_task.iter().map(|it| it.0)), Vec::from_iter(0..ITEMS));
}
