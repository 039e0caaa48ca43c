//! A value together with the entity that it was read from.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::str::FromStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::Bytes;

use super::codec::read::ReadContext;
use super::{Entity, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::partition::Partition;
use crate::wire::time::OptionalTime;

/// A `T` as it is stored: with its key, its version, and every property that `T` does not declare.
///
/// It derefs to `T`. Writing it back merges your edits into the bytes that were read, so what
/// other code stored stays as it was. A bare `T`, such as one from
/// [`into_inner`](Self::into_inner), has none of that, and replaces the whole entity.
#[derive(Clone)]
pub struct Stored<T> {
    pub(crate) key: Key<T>,
    pub(crate) value: T,
    pub(crate) origin: Origin,
    pub(crate) revision: Revision,
    /// Set if it shows a write of a transaction's, whose commit then replaces `revision`.
    pub(crate) awaited: Option<RevisionReceiver>,
    pub(crate) saved_as: SavedAs,
}

/// Gets the revision that a write left, once its transaction has committed.
pub(crate) type RevisionReceiver = Arc<OnceLock<Revision>>;

/// The uncommitted write that last saved a value, by the version that stands for it. A clone starts
/// with the same, and goes its own way from there.
#[derive(Default)]
pub(crate) struct SavedAs(AtomicI64);

impl SavedAs {
    pub fn get(&self) -> Version {
        Version(self.0.load(Relaxed))
    }

    pub fn set(&self, version: Version) {
        self.0.store(version.0, Relaxed);
    }
}

impl Clone for SavedAs {
    fn clone(&self) -> Self {
        Self(self.get().0.into())
    }
}

/// The `Entity` message that a value was read from, and where.
#[derive(Clone)]
pub(crate) struct Origin {
    pub entity: Bytes,
    pub partition: Arc<Partition>,
}

/// The version and times that the service reports with an entity.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Revision {
    pub version: Version,
    pub created: OptionalTime,
    pub updated: OptionalTime,
}

impl<T: Entity> Stored<T> {
    pub(crate) fn decode(
        key: Key<T>,
        entity: &[u8],
        revision: Revision,
        partition: &Arc<Partition>,
    ) -> Result<Self> {
        Self::decode_kept(key, Bytes::copy_from_slice(entity), revision, partition)
    }

    /// Like `decode`, without a copy. So it keeps alive the whole buffer that `entity` is a slice
    /// of.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn decode_kept(
        mut key: Key<T>,
        entity: Bytes,
        revision: Revision,
        partition: &Arc<Partition>,
    ) -> Result<Self> {
        key.raw.guard(partition);
        let mut value = T::read_fields(ReadContext::new(partition).entity(&entity))
            .map_err(|error| error.into_error(ErrorKind::Decode, &key.raw))?;
        if let Some(after_read) = T::SCHEMA.after_read {
            after_read(&mut value);
        }
        let origin = Origin { entity, partition: partition.clone() };
        Ok(Self::new(key, value, origin, revision))
    }

    /// The state after `entity`, the encoding of `value`, was written.
    pub(crate) fn written(mut key: Key<T>, value: T, origin: Origin, revision: Revision) -> Self {
        key.raw.guard(&origin.partition);
        let mut stored = Self::new(key, value, origin, revision);
        stored.show_written();
        stored
    }

    /// Moves on to the state after a save.
    pub(crate) fn rewritten(&mut self, origin: Origin, revision: Revision) {
        let created = revision.created.or(self.latest_revision().created);
        self.awaited = None;
        self.origin = origin;
        self.revision = Revision { created, ..revision };
        self.show_written();
    }

    /// For an edit that left nothing to write, which may be because `before_write` undid it.
    pub(crate) fn unchanged(&mut self) {
        if T::SCHEMA.before_write.is_some() {
            self.show_written();
        }
    }

    /// Shows what the last write added: the `created` and `updated` times, and what the hooks do.
    fn show_written(&mut self) {
        let Origin { entity, partition } = &self.origin;
        if T::SCHEMA.before_write.is_some()
            && let Ok(mut written) = T::read_fields(ReadContext::new(partition).entity(entity))
        {
            if let Some(swap_skipped) = T::SCHEMA.swap_skipped {
                swap_skipped(&mut self.value, &mut written);
            }
            self.value = written;
        }
        if let Some(restamp) = T::SCHEMA.restamp {
            restamp(
                &mut self.value,
                ReadContext::new(&self.origin.partition).entity(&self.origin.entity),
            );
        }
        if let Some(after_read) = T::SCHEMA.after_read {
            after_read(&mut self.value);
        }
    }

    /// Reads the same entity, as it was stored, with another model of its kind or as a
    /// [`Record`](super::Record).
    ///
    /// It fails with [`InvalidKey`](ErrorKind::InvalidKey) if `U` is of another kind, and with
    /// [`Decode`](ErrorKind::Decode) if the entity does not fit it.
    pub fn read_as<U: Entity>(&self) -> Result<Stored<U>> {
        let Origin { entity, partition } = &self.origin;
        let other = Stored::decode(self.key.cast()?, entity, self.revision, partition)?;
        Ok(Stored { awaited: self.awaited.clone(), ..other })
    }

    /// A `Stored` that was never stored, for a test double to return. No handle will write it.
    pub fn detached(key: Key<T>, value: T, version: Version) -> Self {
        let partition = Arc::new(Partition::new("(detached)", "", ""));
        let origin = Origin { entity: Bytes::new(), partition };
        Self::new(key, value, origin, Revision { version, ..Revision::default() })
    }
}

impl<T> Stored<T> {
    #[inline]
    fn new(key: Key<T>, value: T, origin: Origin, revision: Revision) -> Self {
        Self { key, value, origin, revision, awaited: None, saved_as: SavedAs::default() }
    }

    fn latest_revision(&self) -> Revision {
        match self.awaited.as_deref().and_then(OnceLock::get) {
            Some(&committed) => {
                Revision { created: committed.created.or(self.revision.created), ..committed }
            }
            None => self.revision,
        }
    }

    /// The entity's key.
    pub fn key(&self) -> &Key<T> {
        &self.key
    }

    /// The version that was read or last saved. A value that shows a transaction's own write gets
    /// it when that commits.
    pub fn version(&self) -> Version {
        self.latest_revision().version
    }

    /// When the entity was first stored, by the service's clock, if the service said.
    pub fn create_time(&self) -> Option<SystemTime> {
        self.latest_revision().created.get()?.to_system()
    }

    /// When the entity last changed, by the service's clock, if the service said.
    pub fn update_time(&self) -> Option<SystemTime> {
        self.latest_revision().updated.get()?.to_system()
    }

    /// The bare value, without the undeclared properties.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Stored<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Compares the key, the version and the value.
impl<T: PartialEq> PartialEq for Stored<T> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.version() == other.version() && self.value == other.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Stored<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored")
            .field("key", &self.key)
            .field("version", &self.version().0)
            .field("value", &self.value)
            .finish()
    }
}

/// One state of an entity. It changes with every write that changes the entity.
///
/// Its text form is a number that suits an HTTP `ETag`. The default is a version that no entity has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version(pub(crate) i64);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.parse().ok().filter(|number| *number >= 0);
        number
            .map(Self)
            .ok_or_else(|| Error::invalid_value("a version is a whole number, with no quotes"))
    }
}
