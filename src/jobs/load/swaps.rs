//! Finishes the writes whose unique values were held by entities that the load had yet to replace.
//! Those that wait for each other, as after a swap, share a commit.

use foldhash::HashMap;

use super::{Loader, Verbatim, destination};
use crate::client::Datastore;
use crate::error::Result;
use crate::jobs::Summary;
use crate::model::Key;
use crate::wire::key::RawKey;

/// The writes to one namespace that found a value taken.
pub(super) type Waiting = HashMap<RawKey, Verbatim>;

impl Loader {
    pub(super) async fn store_waiting(
        &self,
        namespace: &str,
        mut waiting: Waiting,
        summary: &mut Summary,
    ) -> Result<()> {
        let db = destination(self.context(), namespace)?;
        for key in Vec::from_iter(waiting.keys().cloned()) {
            // Each group waits for the next.
            let mut groups = Vec::from_iter(waiting.remove_entry(&key).map(|write| vec![write]));
            while let Some(mut group) = groups.pop() {
                let Err(error) = self.commit(&db, &group).await else {
                    summary.changed += group.len() as u64;
                    continue;
                };
                let owner = error.owner_of_value();
                let has_owner =
                    |group: &Vec<(RawKey, _)>| group.iter().any(|it| Some(&it.0) == owner);
                if let Some(write) = owner.and_then(|owner| waiting.remove_entry(owner)) {
                    groups.extend([group, vec![write]]);
                } else if let Some(start) = groups.iter().position(has_owner) {
                    group.extend(groups.drain(start..).flatten());
                    groups.push(group);
                } else if owner.is_some() {
                    return summary.stop_at([error.context(
                        "to load this entity, change or delete the one that has its unique value",
                    )]);
                } else {
                    return summary.stop_at([error]);
                }
            }
        }
        Ok(())
    }

    async fn commit(&self, db: &Datastore, group: &[(RawKey, Verbatim)]) -> Result<()> {
        self.context().admit(group.len()).await;
        let commit = || async {
            let writes = db.writes();
            for (key, value) in group {
                writes.put(&Key::from_raw(key.clone()), value)?;
            }
            db.commit(writes).await.map(drop)
        };
        self.context().with_retries(commit).await
    }
}
