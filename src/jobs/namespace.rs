//! Deletes a whole namespace.

use futures::{StreamExt, TryStreamExt};

use super::context::JobContext;
use super::summary::RowOutcome;
use super::{Job, Scan, Summary};
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::{Key, Record};
use crate::query::PageToken;

impl Datastore {
    /// A job that deletes every entity in the namespace `name`, of every kind.
    ///
    /// Stop its writers first, since what they store meanwhile may stay. It needs no checkpoints:
    /// run it again, and it deletes what is left. The default namespace is refused.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity)] struct Task {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.namespace("acme")?.create(Task {}).await?;
    /// assert_eq!(db.delete_namespace("acme").await?.changed, 1);
    /// # Ok(()) }
    /// ```
    pub fn delete_namespace(&self, name: &str) -> Job<Scan<'static>> {
        let name = name.to_owned();
        Job::new(&self.exactly_once(), move |context| async move {
            let context = context.writable()?;
            if name.is_empty() {
                return Err(Error::misuse("the default namespace cannot be deleted"));
            }
            if context.all_namespaces || context.share.count() > 1 {
                return Err(Error::config("`delete_namespace` is for one namespace and one task"));
            }
            delete_all(context, &context.db.namespace(&name)?).await
        })
    }
}

async fn delete_all(context: &JobContext, db: &Datastore) -> Result<Summary> {
    let query = &db.query::<Record>().keys();
    let batches =
        futures::stream::try_unfold(Some(None), |next: Option<Option<PageToken>>| async move {
            let Some(token) = next else { return Ok(None) };
            let mut page = context
                .with_retries(|| query.page(context.next_batch_size(), token.as_ref()))
                .await?;
            // The statistics are the service's own.
            page.items.retain(|key| !key.kind().starts_with("__Stat_"));
            context.admit(page.items.len()).await;
            Ok::<_, Error>(Some((page.items, page.next.map(Some))))
        });
    let deleted = batches.map_ok(|keys| delete_batch(context, db, keys));
    let mut deleted = deleted.try_buffer_unordered(context.parallel).boxed();
    let mut all = Summary::default();
    while let Some(summary) = deleted.try_next().await? {
        context.tracker.advance(summary.rows as usize);
        all.add(summary);
    }
    context.tracker.finish();
    Ok(all)
}

async fn delete_batch(
    context: &JobContext,
    db: &Datastore,
    keys: Vec<Key<Record>>,
) -> Result<Summary> {
    let delete = |key: Key<Record>| async move {
        context.with_retries(|| db.delete(&key)).await.map(|()| RowOutcome::Changed)
    };
    Summary::gather(db, keys.into_iter().map(delete)).await
}
