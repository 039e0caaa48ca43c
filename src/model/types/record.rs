//! An entity without a model.

use std::collections::BTreeMap;
use std::fmt;

use crate::error::{Error, Result};
use crate::model::codec::read::EntityReader;
use crate::model::codec::write::EntityWriter;
use crate::model::entity::{Codec, FieldInfo, Index, Schema};
use crate::model::{Entity, Form, Property, Value, ValueError, ValueReader, ValueWriter, names};
use crate::wire::raw::{Data, Raw};

/// An entity whose kind and properties are known only at run time.
///
/// It goes through the same calls and the same checks as a model. Its keys come from a
/// [`Kind`](crate::Kind), or from [`Key::untyped`](crate::Key::untyped).
///
/// ```
/// use typed_datastore::{Datastore, Indexing, KeyId, Kind, Record, Value};
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// let db = Datastore::in_memory();
/// let key = Kind::new("Note")?.key(KeyId::from_name("first")?);
///
/// let mut note = Record::new();
/// note.set("text", "hello")?.set_with("pinned", true, Indexing::Indexed)?;
/// db.put(&key, &note).await?;
///
/// let found = db.get(&key).await?.unwrap();
/// assert_eq!(found.get("text"), Some(&Value::from("hello")));
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Record {
    entries: BTreeMap<String, RecordProperty>,
    /// The `Key` message that it had as an embedded entity.
    key: Option<Box<[u8]>>,
}

#[derive(Clone)]
struct RecordProperty {
    value: Value,
    index: Index,
    origin: IndexOrigin,
    meaning: i32,
    /// A vector's `ArrayValue` message, since its flags are unlike any other array's.
    vector: Option<Box<[u8]>>,
}

/// Where a property's `index` comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IndexOrigin {
    /// The caller asked for it.
    Explicit,
    /// It is the default, or the property was read with it.
    Implicit,
}

/// Whether a [`Record`]'s property is indexed, as a field's attribute would say it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Indexing {
    /// Like `index`: refused for a timestamp.
    Indexed,
    /// Like `index(unsharded)`.
    Unsharded,
    /// Like `unindexed`.
    Unindexed,
}

impl Record {
    /// A record with no properties.
    pub fn new() -> Self {
        Self::default()
    }

    /// A property's value.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.entries.get(name).map(|entry| &entry.value)
    }

    /// Sets a property. A new one is unindexed, and one that is there keeps its index. One that was
    /// read with an index loses it if the value is too long for one.
    ///
    /// It fails with [`InvalidName`](crate::ErrorKind::InvalidName) if a new property's name breaks
    /// a rule, as one with a `.` does.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) -> Result<&mut Self> {
        self.require_name(name)?;
        let value = value.into();
        let (index, origin) = match self.entries.get(name) {
            Some(before) if before.origin == IndexOrigin::Explicit || value.fits_index() => {
                (before.index, before.origin)
            }
            _ => (Index::Unspecified, IndexOrigin::Implicit),
        };
        Ok(self.store(name, value, index, origin))
    }

    /// Sets a property, and says whether it is indexed.
    ///
    /// It fails as [`set`](Self::set) does, and with
    /// [`InvalidValue`](crate::ErrorKind::InvalidValue) for a time that is
    /// [`Indexed`](Indexing::Indexed).
    pub fn set_with(
        &mut self,
        name: &str,
        value: impl Into<Value>,
        indexing: Indexing,
    ) -> Result<&mut Self> {
        self.require_name(name)?;
        let value = value.into();
        let index = indexing.checked(name, &value)?;
        Ok(self.store(name, value, index, IndexOrigin::Explicit))
    }

    /// Like [`set_with`](Self::set_with), for a name with a `.` that other code uses already.
    ///
    /// It fails as that does for the other rules.
    pub fn set_legacy(
        &mut self,
        name: &str,
        value: impl Into<Value>,
        indexing: Indexing,
    ) -> Result<&mut Self> {
        names::require(names::legacy_property(name))?;
        let value = value.into();
        let index = indexing.checked(name, &value)?;
        Ok(self.store(name, value, index, IndexOrigin::Explicit))
    }

    /// Removes a property and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.entries.remove(name).map(|entry| entry.value)
    }

    /// Whether a property was read with an index, or set with one.
    pub fn is_indexed(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.index == Index::Yes)
    }

    /// The properties, by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), &entry.value))
    }

    fn require_name(&self, name: &str) -> Result<()> {
        if self.entries.contains_key(name) {
            return Ok(());
        }
        names::require(names::property(name)).map_err(|error| {
            let name = String::from_utf8_lossy(names::clipped(name.as_bytes()));
            error.context(format_args!("property {name:?}"))
        })
    }

    fn store(&mut self, name: &str, value: Value, index: Index, origin: IndexOrigin) -> &mut Self {
        // A meaning, such as "compressed", describes the value. So it is kept only if the value is.
        let same = self.entries.remove(name).filter(|entry| entry.value == value);
        let (meaning, vector) = same.map(|it| (it.meaning, it.vector)).unwrap_or_default();
        self.entries
            .insert(name.to_owned(), RecordProperty { value, index, origin, meaning, vector });
        self
    }
}

impl Indexing {
    fn checked(self, name: &str, value: &Value) -> Result<Index> {
        match self {
            Self::Indexed if value.holds_time() => Err(Error::invalid_value(format!(
                "property {name:?}: an index on a timestamp sends every write to one range: \
                     use `Indexing::Unsharded` if the kind takes under about 500 writes a second"
            ))),
            Self::Indexed | Self::Unsharded => Ok(Index::Yes),
            Self::Unindexed => Ok(Index::No),
        }
    }
}

/// Records are equal when they hold the same values, as models are.
impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// A value's meaning, or the one that all its elements share.
fn shared_meaning(raw: Raw<'_>) -> Result<i32, ValueError> {
    if raw.flags.meaning != 0 || !matches!(raw.data, Data::Array(_)) {
        return Ok(raw.flags.meaning);
    }
    let meanings = raw.as_list()?.into_iter().map(|element| element.flags.meaning);
    Ok(meanings.reduce(|a, b| if a == b { a } else { 0 }).unwrap_or(0))
}

impl Codec for Record {
    const FIELDS: &'static [FieldInfo] = &[];

    fn write_fields(&self, out: &mut EntityWriter<'_>) -> Result<(), ValueError> {
        if let Some(key) = &self.key {
            out.key(key);
        }
        // Every name was checked on its way in.
        self.entries.iter().try_for_each(|(name, entry)| {
            let index = if entry.vector.is_some() { Index::Unspecified } else { entry.index };
            let out = out.value(name.as_bytes(), index).with_meaning(entry.meaning);
            let written = match &entry.vector {
                Some(array) => out.scalar(Data::Array(array)),
                None => entry.value.write(out),
            };
            written.map_err(|error| error.in_property(name.as_bytes()))
        })
    }

    fn read_fields(entity: EntityReader<'_>) -> Result<Self, ValueError> {
        let mut entries = BTreeMap::new();
        entity.entries(|name, reader| {
            let raw = reader.raw;
            let value = Value::read(reader)?;
            let vector = match raw.data {
                Data::Array(array) if raw.is_vector() => Some(array.into()),
                _ => None,
            };
            let indexed = raw.is_indexed() && value.fits_index();
            let index = if indexed { Index::Yes } else { Index::Unspecified };
            let entry = RecordProperty {
                value,
                index,
                origin: IndexOrigin::Implicit,
                meaning: shared_meaning(raw)?,
                vector,
            };
            entries.insert(name.to_owned(), entry);
            Ok(())
        })?;
        Ok(Self { entries, key: entity.embedded_key()?.map(Box::from) })
    }
}

impl Entity for Record {
    const KIND: &'static str = "";
    const SCHEMA: Schema<Self> = Schema { restamp: Some(show_written), ..Schema::PLAIN };

    type Fields = ();

    fn fields() {}
}

/// A write can change more than was edited, such as the other name of a renamed property.
fn show_written(record: &mut Record, written: EntityReader<'_>) {
    if let Ok(read) = Record::read_fields(written) {
        *record = read;
    }
}

impl Property for Record {
    const FORM: Form = Form::SHARED_STRUCT;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.embedded(self)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        value.embedded()
    }
}
