//! Key strings that name a project and a namespace.

use super::Datastore;
use crate::error::{Error, Result};
use crate::model::key::text::app_engine;
use crate::model::{Entity, Key};
use crate::wire::key::Tie;

impl Datastore {
    /// Reads a key string: ours, App Engine's (as NDB writes it), Go's or Java's.
    ///
    /// It fails with [`InvalidKey`](crate::ErrorKind::InvalidKey) if the text is damaged, or for another
    /// kind or other ancestors than the model's, and with [`WrongPartition`](crate::ErrorKind::WrongPartition) if it names another project,
    /// database or namespace.
    ///
    /// ```
    /// use typed_datastore::{Datastore, Entity, key};
    ///
    /// #[derive(Entity)]
    /// struct Task {}
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// let db = Datastore::in_memory().namespace("tenant-a")?;
    /// let text = db.app_engine_key(&key!(Task, "inbox"), None)?;
    /// assert_eq!(db.parse_key(&text)?, key!(Task, "inbox"));
    /// assert!(db.namespace("tenant-b")?.parse_key::<Task>(&text).is_err());
    /// # Ok(()) }
    /// ```
    pub fn parse_key<T: Entity>(&self, text: &str) -> Result<Key<T>> {
        let mut key: Key<T> = text.parse()?;
        if let Some(home) = key.raw.points_to() {
            self.partition().require_same(home, "this key string")?;
            key.raw.tie_to(self.partition().clone(), Tie::Guard);
        }
        Ok(key)
    }

    /// The key in App Engine's URL-safe format, which NDB's `Key(urlsafe=..)` reads.
    ///
    /// NDB writes no `location_prefix`. The Cloud console and old App Engine code put one such as
    /// `"s~"` before the project. It fails if the prefix is not letters and a `~`.
    pub fn app_engine_key<T>(&self, key: &Key<T>, location_prefix: Option<&str>) -> Result<String> {
        let is_prefix = |prefix: &str| {
            prefix.strip_suffix('~').is_some_and(|it| it.bytes().all(|it| it.is_ascii_alphabetic()))
        };
        if !location_prefix.is_none_or(is_prefix) {
            let message = "a location prefix is letters and a `~`, such as \"s~\"";
            return Err(Error::misuse(message));
        }
        let home = key.raw.home().map(|(home, _)| home.seen_from(self.partition()));
        let partition = home.as_ref().unwrap_or(self.partition());
        Ok(app_engine::encode(&key.raw, partition, location_prefix.unwrap_or_default()))
    }
}
