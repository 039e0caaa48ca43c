//! The first and the last line of a dump.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::from_json;
use crate::error::{Error, Result};
use crate::wire::time::Micros;

const VERSION: u32 = 1;

/// Where and when a dump was made.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The project's ID.
    pub project: String,
    /// The database's ID, which is empty for the default one.
    pub database: String,
    /// The namespace of the handle that made it, which is empty for the default one.
    pub namespace: String,
    /// The time of the snapshot, if it is of one.
    pub read_time: Option<SystemTime>,
}

/// A later release may add members, as long as they can be ignored.
#[derive(Serialize, Deserialize, Default)]
#[serde(default, rename_all = "camelCase", expecting = "a header")]
pub(super) struct JsonHeader {
    version: u32,
    project_id: String,
    database_id: String,
    namespace_id: String,
    read_time: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a trailer")]
pub(super) struct Trailer {
    pub entities: u64,
}

#[derive(Serialize)]
pub(super) enum Frame {
    #[serde(rename = "typedDatastoreDump")]
    Header(JsonHeader),
    #[serde(rename = "typedDatastoreEnd")]
    Trailer(Trailer),
}

impl From<&Header> for JsonHeader {
    fn from(header: &Header) -> Self {
        Self {
            version: VERSION,
            project_id: header.project.clone(),
            database_id: header.database.clone(),
            namespace_id: header.namespace.clone(),
            read_time: header.read_time.map(|time| Micros::of(time).to_pb().to_string()),
        }
    }
}

impl TryFrom<JsonHeader> for Header {
    type Error = Error;

    fn try_from(header: JsonHeader) -> Result<Self> {
        if header.version != VERSION {
            let version = header.version;
            let message =
                format!("the dump is of version {version}, and this release reads {VERSION}");
            return Err(Error::config(message));
        }
        let read_time = header.read_time.as_deref().map(from_json::time).transpose();
        let read_time = read_time.map_err(|error| Error::config(error.to_string()))?;
        Ok(Self {
            project: header.project_id,
            database: header.database_id,
            namespace: header.namespace_id,
            read_time: read_time.and_then(Micros::to_system),
        })
    }
}
