//! Entities that other code wrote: reading, editing and saving them loses nothing.

mod dotted;
mod floats;
mod identities;
mod json;
mod lists;
mod merge;
mod moves;
mod names;
mod random;
mod records;
mod rest;
mod wire_forms;

use std::collections::HashMap;
use std::io::Read;

use typed_datastore::{Entity, Key, KeyId, Kind, Result, Stored};

pub use crate::support::*;

/// What the refusal of an edit says, where undeclared properties could go astray.
pub const ADD_REST: &str = "#[datastore(rest)]";

pub type Properties = HashMap<String, pb::Value>;

/// One entity, stored without the client.
pub struct Existing<T> {
    pub fixture: Fixture,
    pub key: Key<T>,
    pub before: Properties,
}

impl<T: Entity> Existing<T> {
    pub async fn new<'a>(properties: impl IntoIterator<Item = (&'a str, pb::Value)>) -> Self {
        let kind = Kind::legacy(if T::KIND.is_empty() { "Any" } else { T::KIND }).unwrap();
        let key = kind.key(KeyId::from_id(1).unwrap()).cast().unwrap();
        let fixture = Fixture::new().await;
        fixture.put_raw(&key, properties).await;
        Self { before: fixture.get_raw(&key).await, fixture, key }
    }

    pub async fn read(&self) -> Result<Stored<T>> {
        self.fixture.db.get(&self.key).await.map(Option::unwrap)
    }

    /// What is stored after an edit and a save. The entity is then put back as it was.
    pub async fn saved(&self, edit: impl FnOnce(&mut T)) -> Result<Properties> {
        let mut stored = self.read().await?;
        edit(&mut stored);
        self.fixture.db.save(&mut stored).await?;
        let after = self.fixture.get_raw(&self.key).await;
        self.fixture.put_raw(&self.key, self.before.iter().map(|(k, v)| (&**k, v.clone()))).await;
        Ok(after)
    }

    /// Asserts that a save after `edit` changes these properties, and nothing else.
    pub async fn changes<'a>(
        &self,
        edit: impl FnOnce(&mut T),
        changed: impl IntoIterator<Item = (&'a str, pb::Value)>,
    ) {
        let mut expected = self.before.clone();
        expected.extend(named(changed));
        assert_same(&self.saved(edit).await.unwrap(), &expected);
    }

    /// Asserts that a save after `edit` is refused with these words.
    pub async fn refuses(&self, edit: impl FnOnce(&mut T), words: &str) {
        let error = self.saved(edit).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(self.fixture.get_raw(&self.key).await, self.before);
    }
}

#[track_caller]
pub fn assert_same(found: &Properties, expected: &Properties) {
    for name in found.keys().chain(expected.keys()) {
        assert_eq!(found.get(name), expected.get(name), "property {name:?}");
    }
}

/// A compressed blob, without its meaning.
pub fn zlib(bytes: impl Read) -> pb::Value {
    let mut compressed = Vec::new();
    flate2::read::ZlibEncoder::new(bytes, Default::default()).read_to_end(&mut compressed).unwrap();
    blob(compressed)
}

pub fn long() -> String {
    "x".repeat(2000)
}
