//! Lists namespaces, kinds and properties.

use std::fmt;
use std::ops::Deref;

use super::Query;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::{Key, Kind, Record};
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::row::RawRow;
use crate::wire::key::{Element, Id, RawKey};

/// The name of a namespace, a kind or a property: the row of a query that lists those.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(String);

impl Datastore {
    /// The namespaces that hold any entity. The default one is `""`, and is reached with
    /// [`default_namespace`](Self::default_namespace).
    pub fn namespaces(&self) -> Query<Record, Name> {
        self.root().query_kind("__namespace__")
    }

    /// The kinds in this namespace, the service's own `__Stat` kinds included.
    pub fn kinds(&self) -> Query<Record, Name> {
        self.query_kind("__kind__")
    }

    /// The properties that are indexed in any entity of a kind.
    pub fn properties(&self, kind: &Kind) -> Query<Record, Name> {
        let kind = RawKey::new(None, Element { kind: "__kind__", id: Id::Name(kind.as_str()) });
        self.query_kind("__property__").ancestor(&Key::<Record>::from_raw(kind))
    }
}

impl Row for Name {
    type Entity = Record;

    fn select() -> Select {
        Select::Keys
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        // The default namespace has a numeric ID, since no name can be empty.
        Ok(Self(Key::<Record>::decode(row)?.name().unwrap_or_default().to_owned()))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
