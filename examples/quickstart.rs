//! A tour of the library: `cargo run --example quickstart`.
//!
//! It runs on the embedded engine, or on Google's emulator if `DATASTORE_EMULATOR_HOST` is set.

use std::time::{Duration, SystemTime};

use typed_datastore::{Datastore, Entity, Error, ErrorKind, Key, PageToken, Stored, key};

#[derive(Entity, Debug, Clone, PartialEq)]
struct Task {
    #[datastore(index)]
    done: bool,
    // A plain index on a timestamp does not compile: it would send every write to one range.
    #[datastore(index(sharded = 16))]
    created: SystemTime,
    #[datastore(rename = "desc")]
    notes: String,
    #[datastore(default)]
    points: i64,
}

#[derive(Entity, Debug)]
#[datastore(parent = Task)]
struct Comment {
    text: String,
}

fn task(number: u64) -> Task {
    let created = SystemTime::now() + Duration::from_secs(number);
    Task { done: number % 4 == 3, created, notes: format!("task {number}"), points: 0 }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (db, backend) = match std::env::var("DATASTORE_EMULATOR_HOST") {
        Ok(host) if !host.is_empty() => (Datastore::connect("quickstart").await?, host),
        _ => (Datastore::in_memory(), "the embedded engine".to_owned()),
    };
    // A namespace of its own, so that each run starts empty.
    let db = db.namespace(&format!("run-{}", uuid::Uuid::new_v4()))?;
    println!("Running on {backend}.");

    one_entity(&db).await?;
    many_entities(&db).await?;
    queries(&db).await?;
    transaction(&db).await?;
    db.close().await;
    Ok(())
}

async fn one_entity(db: &Datastore) -> Result<(), Error> {
    let mut created: Stored<Task> = db.create(task(0)).await?;
    println!("Created {:?}.", created.key());

    let inbox = key!(Task, "inbox");
    db.insert(&inbox, task(0)).await?;
    if let Err(error) = db.insert(&inbox, task(0)).await {
        println!("A second insert was refused: {error}.");
    }
    db.delete(&inbox).await?;

    let updated = db.update(created.key(), |task| task.points += 1).await?;
    println!("Updated it to {} point.", updated.points);

    created.done = true;
    match db.save(&mut created).await {
        Err(error) if error.kind() == ErrorKind::Conflict => {
            println!("A stale copy was not saved.")
        }
        other => other?,
    }
    db.delete(created.key()).await
}

async fn many_entities(db: &Datastore) -> Result<(), Box<dyn std::error::Error>> {
    let (db, meter) = db.metered();
    let keys =
        (0..1000).map(|n| Key::hashed(&format!("task-{n}"))).collect::<Result<Vec<_>, _>>()?;
    db.put_all(keys.iter().zip((0..).map(task))).await?;
    println!("Stored {} tasks in {} RPCs.", keys.len(), meter.take().rpcs);

    let mut gets = tokio::task::JoinSet::new();
    for key in keys {
        let db = db.clone();
        gets.spawn(async move { db.get(&key).await });
    }
    let mut found = 0;
    while let Some(get) = gets.join_next().await {
        found += usize::from(get??.is_some());
    }
    println!(
        "Read {found} of them back, each from its own tokio task, in {} RPCs.",
        meter.take().rpcs
    );
    Ok(())
}

async fn queries(db: &Datastore) -> Result<(), Error> {
    let f = Task::fields();
    let open = db.query::<Task>().filter(f.done().eq(false)).order(f.created().desc());
    let notes = |tasks: &[Stored<Task>]| Vec::from_iter(tasks.iter().map(|it| it.notes.clone()));

    let page = open.page(3, None).await?;
    println!("Newest open tasks: {:?}.", notes(&page.items));
    // A token goes out to the browser as text, and comes back.
    let text = page.next.map(|token| token.to_string());
    let token: Option<PageToken> = text.map(|text| text.parse()).transpose()?;
    println!("The next page: {:?}.", notes(&open.page(3, token.as_ref()).await?.items));

    let (mut stream, mut streamed) = (open.stream(), 0);
    while stream.try_next().await?.is_some() {
        streamed += 1;
    }
    println!("Streamed {streamed} open tasks, and counted {}.", open.count().await?);
    Ok(())
}

async fn transaction(db: &Datastore) -> Result<(), Error> {
    let key = Key::<Task>::hashed("task-7")?;
    let comment = db
        .transaction(async |tx| {
            tx.update(&key, |task| task.points += 5).await?;
            tx.create_child(&key, Comment { text: "worth five more".into() }).await
        })
        .await?;
    println!("Changed a task and added {comment:?} in one transaction.");
    Ok(())
}
