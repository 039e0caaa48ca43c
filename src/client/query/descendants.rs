//! Lists the keys below an entity.

use super::cursor::Runner;
use super::reader::Reader;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::{Key, Record};
use crate::query::plan::Select;
use crate::query::token::Position;
use crate::rpc::call::Call;
use crate::wire::key::RawKey;

/// The stored descendants of one key, of all kinds. Unlike a query, it can be read in a
/// transaction that has written, whose writes the caller must allow for.
pub(in crate::client) struct Descendants {
    db: Datastore,
    root: RawKey,
    reader: Reader,
}

impl Descendants {
    pub fn of<T>(root: &Key<T>, db: &Datastore) -> Result<Self> {
        let plan = db.query::<Record>().ancestor(root).plan(Select::Keys)?;
        let runner = Runner {
            db: db.clone(),
            secret: root.raw.secret,
            names_secret: false,
            is_expired: Datastore::is_expired::<Record>,
            as_read: None,
            basis: None,
            is_limited: false,
        };
        let reader = Reader::new(runner, plan, &Position::default());
        Ok(Self { db: db.clone(), root: root.raw.clone(), reader })
    }

    /// The next `count` keys, or fewer at the end.
    pub async fn next(&mut self, count: usize, call: &Call) -> Result<Vec<Key<Record>>> {
        let mut keys = Vec::new();
        while keys.len() < count && !self.reader.is_done() {
            for row in self.reader.next(count - keys.len(), call).await? {
                let key: Key<Record> = row.decode(&[], &self.db)?;
                if key.raw.is_below(&self.root) {
                    keys.push(key);
                }
            }
        }
        Ok(keys)
    }
}
