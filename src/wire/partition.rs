//! The project, database and namespace that a key lives in.

use std::fmt;
use std::sync::Arc;

use super::protobuf::{Fields, Malformed, Payload, Put};
use crate::error::{Error, ErrorKind, Result};

// The fields of a `PartitionId` message.
const PROJECT: u32 = 2;
const DATABASE: u32 = 3;
const NAMESPACE: u32 = 4;

/// The name of a database or a namespace, or `None` for the default one.
///
/// Names are best compared in this form. On some CPUs `memcmp` takes fifty times as long for an empty
/// string, whose pointer dangles.
#[inline]
pub(crate) fn unless_default(name: &str) -> Option<&str> {
    (!name.is_empty()).then_some(name)
}

/// An empty `project` stands for the project and database of whichever handle uses it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Partition {
    pub project: String,
    pub database: String,
    pub namespace: String,
    /// The `PartitionId` message, which starts every key that is sent.
    encoded: Vec<u8>,
}

impl Partition {
    pub fn new(project: &str, database: &str, namespace: &str) -> Self {
        let mut encoded = Vec::new();
        for (number, part) in [(PROJECT, project), (DATABASE, database), (NAMESPACE, namespace)] {
            if !part.is_empty() {
                encoded.put_bytes(number, part.as_bytes());
            }
        }
        Self {
            project: project.into(),
            database: database.into(),
            namespace: namespace.into(),
            encoded,
        }
    }

    pub fn with_namespace(&self, namespace: &str) -> Self {
        Self::new(&self.project, &self.database, namespace)
    }

    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    /// The project, database and namespace in a `PartitionId` message.
    pub fn parts(encoded: &[u8]) -> Result<[&str; 3], Malformed> {
        let mut parts = [""; 3];
        for field in Fields(encoded) {
            if let (number @ PROJECT..=NAMESPACE, Payload::Bytes(bytes)) = field? {
                parts[(number - PROJECT) as usize] =
                    str::from_utf8(bytes).map_err(|_| Malformed)?;
            }
        }
        Ok(parts)
    }

    /// The partition that a `PartitionId` message names, or `None` if that is this one.
    #[inline]
    pub fn elsewhere(&self, encoded: &[u8]) -> Result<Option<Arc<Self>>, Malformed> {
        if encoded == self.encoded {
            return Ok(None);
        }
        let [project, database, namespace] = Self::parts(encoded)?;
        let other = Self::new(project, database, namespace).seen_from(self);
        Ok((other != *self).then(|| Arc::new(other)))
    }

    /// Fills in a project and database that were left to the handle.
    pub fn seen_from(&self, handle: &Self) -> Self {
        match (self.project.as_str(), self.database.as_str()) {
            ("", "") => handle.with_namespace(&self.namespace),
            ("", database) => Self::new(&handle.project, database, &self.namespace),
            _ => self.clone(),
        }
    }

    /// Whether `other` is this partition, for a handle on this one.
    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || other.encoded == self.encoded || other.seen_from(self) == *self
    }

    /// Refuses something that belongs to `other`, unless that is this partition.
    pub fn require_same(&self, other: &Self, what: impl fmt::Display) -> Result<()> {
        if self.is_same(other) {
            return Ok(());
        }
        let message = format!("{what} belongs to {other}, but this handle is for {self}");
        Err(Error::new(ErrorKind::WrongPartition, message))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, part) in [("project", &self.project), ("database", &self.database)] {
            if !part.is_empty() {
                write!(f, "{label} {part:?}, ")?;
            }
        }
        match self.namespace.as_str() {
            "" => f.write_str("the default namespace"),
            namespace => write!(f, "namespace {namespace:?}"),
        }
    }
}
