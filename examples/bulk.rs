//! Loads entities with an old model, audits them with a new one, and reindexes them.
//!
//! ```text
//! cargo run --example bulk             100,000 entities, on the embedded engine
//! cargo run --example bulk -- 5000     another number
//! ```

use std::error::Error;
use std::time::Instant;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use typed_datastore::jobs::Job;
use typed_datastore::{Datastore, Entity, Key};

/// The model that wrote the data.
#[derive(Entity)]
#[datastore(kind = "Customer")]
struct OldCustomer {
    mail: String,
}

/// The model of today, by whose indexes no query would find those entities.
#[derive(Entity)]
struct Customer {
    #[datastore(alias = "mail")]
    email: String,
    #[datastore(index, default)]
    blocked: bool,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let count: u32 = std::env::args().nth(1).map_or(Ok(100_000), |count| count.parse())?;
    let db = Datastore::in_memory();
    let welcome = db.query::<Customer>().filter(Customer::fields().blocked().eq(false));

    let customers =
        (0..count).map(|at| (Key::random(), OldCustomer { mail: format!("{at}@example.com") }));
    let loaded = with_bar("load", db.bulk_write(customers)).await?;
    println!("{} stored, of which the query finds {}\n", loaded.changed, welcome.count().await?);

    println!("{}\n", with_bar("audit", db.audit::<Customer>()).await?);

    let reindexed = with_bar("reindex", db.reindex::<Customer>("index-blocked")).await?;
    println!("{} repaired, and the query finds {}\n", reindexed.changed, welcome.count().await?);

    println!("{}", with_bar("sample", db.audit_sample::<Customer>(1000)).await?);
    Ok(())
}

/// Runs any job under a progress bar.
async fn with_bar<W>(name: &'static str, job: Job<W>) -> <Job<W> as IntoFuture>::Output
where
    Job<W>: IntoFuture,
{
    let style = ProgressStyle::with_template("{prefix:8} {bar:40} {human_pos}/{human_len} {msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("a valid template"));
    bar.set_prefix(name);
    let (mut progress, start) = (job.progress(), Instant::now());
    let draw = async {
        while let Some(now) = progress.next().await {
            bar.set_length(now.total.unwrap_or(now.done));
            bar.set_position(now.done);
            if let Some(left) = now.remaining() {
                bar.set_message(format!("{:.0}/s, {} left", now.rate, HumanDuration(left)));
            }
        }
    };
    let (output, ()) = tokio::join!(job.into_future(), draw);
    bar.abandon_with_message(format!("in {:.1?}", start.elapsed()));
    eprintln!();
    output
}
