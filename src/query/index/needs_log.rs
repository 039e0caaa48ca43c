//! The log of what queries need: a line of JSON for each index, with what `index.yaml` cannot hold,
//! which is why the query needs each property.

use serde::{Deserialize, Serialize};

use super::composite::{CompositeIndex, Direction, Purpose};
use super::set::Indexes;
use crate::error::{Error, Result};

#[derive(Serialize, Deserialize)]
struct LoggedIndex {
    kind: String,
    ancestor: bool,
    properties: Vec<LoggedProperty>,
}

#[derive(Serialize, Deserialize)]
struct LoggedProperty {
    name: String,
    descending: bool,
    purpose: Purpose,
}

impl CompositeIndex {
    pub(crate) fn to_log_line(&self) -> String {
        let logged =
            |((name, direction), &purpose): ((&str, Direction), &Purpose)| LoggedProperty {
                name: name.to_owned(),
                descending: direction == Direction::Descending,
                purpose,
            };
        let properties = self.properties().zip(&self.purposes).map(logged).collect();
        let index = LoggedIndex { kind: self.kind.clone(), ancestor: self.ancestor, properties };
        format!("{}\n", serde_json::json!(index))
    }
}

impl Indexes {
    /// Reads a file that [`Engine::log_needed_indexes`](crate::memory::Engine::log_needed_indexes)
    /// wrote: what the queries of all those engines needed.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if it is no such file.
    pub fn from_log(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let to_index = |logged: LoggedIndex| {
            let mut index =
                CompositeIndex { ancestor: logged.ancestor, ..CompositeIndex::new(logged.kind) };
            for LoggedProperty { name, descending, purpose } in logged.properties {
                let direction =
                    if descending { Direction::Descending } else { Direction::Ascending };
                index.push(name, direction, purpose);
            }
            index
        };
        let lines = serde_json::Deserializer::from_slice(bytes.as_ref()).into_iter();
        let indexes: serde_json::Result<Self> = lines.map(|line| line.map(to_index)).collect();
        indexes.map_err(|error| Error::config(format!("not a log of needed indexes: {error}")))
    }
}
