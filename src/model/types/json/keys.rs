//! Holds a key inside a `Json` value to the rules of one in a field. serde passes nothing along, so
//! the entity's partition goes by a scoped variable.

use std::cell::Cell;
use std::sync::Arc;

use serde::de::Error as _;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{Entity, Key, ValueError};
use crate::wire::partition::Partition;

struct StoredJson {
    /// `None` for a value that is only converted.
    partition: Option<Arc<Partition>>,
    /// Why a key was refused. serde would keep only the text of that.
    refusal: Cell<Option<ValueError>>,
}

tokio::task_local! {
    static STORED_JSON: StoredJson;
}

/// Runs `work`, which reads or writes the JSON of an entity in `partition`.
pub(super) fn in_entity<R>(
    partition: Option<Arc<Partition>>,
    work: impl FnOnce() -> Result<R, ValueError>,
) -> Result<R, ValueError> {
    STORED_JSON.sync_scope(StoredJson { partition, refusal: Cell::new(None) }, || {
        work().map_err(|error| STORED_JSON.with(|json| json.refusal.take()).unwrap_or(error))
    })
}

/// As the string that `Display` writes.
impl<T> Serialize for Key<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_refused = |json: &StoredJson| {
            let refusal = json.partition.as_ref().and_then(|it| self.require_storable(it).err());
            refusal.map(|refusal| json.refusal.set(Some(refusal))).is_some()
        };
        if STORED_JSON.try_with(is_refused).unwrap_or(false) {
            return Err(S::Error::custom("a key belongs to another namespace"));
        }
        serializer.collect_str(self)
    }
}

/// From a string that `FromStr` reads.
impl<'de, T: Entity> Deserialize<'de> for Key<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let stored = |json: &StoredJson| Self::parse_stored(&text, json.partition.as_ref());
        STORED_JSON.try_with(stored).unwrap_or_else(|_| text.parse()).map_err(D::Error::custom)
    }
}
