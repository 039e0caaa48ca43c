//! Typed keys.

pub(super) mod id;
pub(crate) mod secret;
pub(crate) mod text;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use super::{ChildOf, Entity, KeyId, Record, Root, Stored, ValueError, names};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::key::{Element, Id, RawKey, Tie};
use crate::wire::partition::Partition;

/// The address of a `T`: its kind and name or ID, below those of its ancestors.
///
/// A key that you build is relative to the handle that uses it, so it names a different entity in
/// each namespace. One that was read or created remembers its namespace, and cannot be used or
/// stored in another unless you make it [`relative`](Self::relative) or
/// [absolute](crate::Datastore::absolute_key). That is only a guard: `==`, `Hash`, `Ord` and the
/// key's text ignore it. Keys sort as the service sorts them.
///
/// ```
/// use typed_datastore::{Entity, Key, KeyId, key};
///
/// #[derive(Entity)]
/// struct Order {}
///
/// #[derive(Entity)]
/// #[datastore(parent = Order)]
/// struct Line {}
///
/// let order = key!(Order, "spring-sale");
/// let line: Key<Line> = order.child(KeyId::from_name("socks")?);
/// assert_eq!(line.name(), Some("socks"));
/// assert_eq!(line.parent(), Some(order));
/// assert!(Key::<Order>::from_name("a/b").is_err());
/// # Ok::<(), typed_datastore::Error>(())
/// ```
pub struct Key<T> {
    pub(crate) raw: RawKey,
    model: PhantomData<fn() -> T>,
}

impl<T: Root> Key<T> {
    /// The key with this name or ID, and no parent.
    pub fn new(id: KeyId) -> Self {
        Self::below(None, id.borrowed())
    }

    /// A named key; see [`KeyId::from_name`]. For a literal, [`key!`](crate::key) cannot fail.
    pub fn from_name(name: impl Into<String>) -> Result<Self> {
        KeyId::from_name(name).map(Self::new)
    }

    /// A numbered key; see [`KeyId::from_id`]. It fails as that does.
    pub fn from_id(id: i64) -> Result<Self> {
        names::require(names::id(id)).map(|()| Self::below(None, Id::Number(id)))
    }

    /// A key with a random name; see [`KeyId::random`].
    pub fn random() -> Self {
        Self::new(KeyId::random())
    }

    /// A key for a name that is one of a sequence; see [`KeyId::hashed`]. It fails as that does.
    pub fn hashed(name: &str) -> Result<Self> {
        KeyId::hashed(name).map(Self::new)
    }

    /// A key for text that may be no legal name; see [`KeyId::digest`].
    pub fn digest(text: &str) -> Self {
        Self::new(KeyId::digest(text))
    }

    /// The key of an existing entity whose name holds a `/`.
    ///
    /// It fails as [`KeyId::legacy_name`] does.
    pub fn legacy_name(name: impl Into<String>) -> Result<Self> {
        KeyId::legacy_name(name).map(Self::new)
    }

    /// The key of an existing entity whose ID is negative. It fails as [`KeyId::legacy_id`] does.
    pub fn legacy_id(id: i64) -> Result<Self> {
        KeyId::legacy_id(id).map(Self::new)
    }
}

impl<T: Entity> Key<T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn below(parent: Option<&RawKey>, id: Id<'_>) -> Self {
        Self::from_raw(RawKey::new(parent, Element { kind: T::KIND, id }))
    }

    /// The caller knows that the kind is `T`'s.
    #[inline]
    pub(crate) fn from_raw(mut raw: RawKey) -> Self {
        raw.secret |= T::SCHEMA.secret
            || match T::KIND {
                "" => secret::has_secret_kind(&raw),
                kind => secret::is_secret_kind(kind),
            };
        Self { raw, model: PhantomData }
    }

    pub(crate) fn checked(raw: RawKey) -> Result<Self> {
        match raw.last().kind {
            kind if T::KIND.is_empty() || kind == T::KIND => Ok(Self::from_raw(raw)),
            kind => {
                let message = format!("wanted a key of kind {:?}, found one of {kind:?}", T::KIND);
                Err(Error::new(ErrorKind::InvalidKey, message))
            }
        }
    }

    /// The key of a child of this entity.
    pub fn child<C: ChildOf<T>>(&self, id: KeyId) -> Key<C> {
        Key::below(Some(&self.raw), id.borrowed())
    }

    /// The parent's key. It is `None` for a root, and for old data under a parent of another kind.
    pub fn parent<P: Entity>(&self) -> Option<Key<P>>
    where
        T: ChildOf<P>,
    {
        Key::checked(self.raw.parent()?).ok()
    }
}

impl<T> Key<T> {
    /// The same path with no namespace, which means an entity of whichever handle uses or stores it.
    #[inline]
    #[must_use]
    pub fn relative(&self) -> Self {
        Self { raw: self.raw.local(), model: PhantomData }
    }

    /// Refuses a key that would come to mean another entity if it were stored in `partition`.
    pub(crate) fn require_storable(&self, partition: &Partition) -> Result<(), ValueError> {
        let message = match self.raw.home() {
            Some((home, Tie::Guard)) if !partition.is_same(home) => format!(
                "a key from {home} cannot be used in {partition}: to mean the entity with that path \
                 here, use `relative()`, and to refer to the one there, `absolute_key`"
            ),
            Some((home, Tie::Text)) if !partition.is_same(home) => {
                format!("a key string that names {home} cannot be used in {partition}")
            }
            _ => return Ok(()),
        };
        Err(ValueError::custom(message).with_kind(ErrorKind::WrongPartition))
    }

    /// The entity's kind.
    pub fn kind(&self) -> &str {
        self.raw.last().kind
    }

    /// The entity's name, if it has one and not an ID.
    pub fn name(&self) -> Option<&str> {
        match self.raw.last().id {
            Id::Name(name) => Some(name),
            Id::Number(_) => None,
        }
    }

    /// The entity's numeric ID, if it has one and not a name.
    pub fn id(&self) -> Option<i64> {
        match self.raw.last().id {
            Id::Number(number) => Some(number),
            Id::Name(_) => None,
        }
    }

    /// The entity's name or ID, whichever it has.
    pub fn key_id(&self) -> KeyId {
        KeyId::trusted(self.raw.last().id)
    }

    /// The keys above this one, from its parent up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Key<Record>> + use<T> {
        std::iter::successors(self.raw.parent(), RawKey::parent).map(Key::from_raw)
    }

    /// The nearest ancestor of kind `A`.
    pub fn ancestor<A: Entity>(&self) -> Option<Key<A>> {
        self.ancestors().find_map(|key| key.cast().ok())
    }

    /// The same key, for a [`Record`].
    pub fn untyped(&self) -> Key<Record> {
        Key::from_raw(self.raw.clone())
    }

    /// The same key, for another model of its kind. It fails if the kinds differ.
    pub fn cast<U: Entity>(&self) -> Result<Key<U>> {
        Key::checked(self.raw.clone())
    }

    /// The project, database and namespace that an absolute key, or a key string, names.
    ///
    /// A stored reference is absolute if it points away from the entity that it was read from, and
    /// [`Datastore::follow`](crate::Datastore::follow) goes there.
    pub fn points_to(&self) -> Option<(&str, &str, &str)> {
        let home = self.raw.points_to()?;
        Some((&home.project, &home.database, &home.namespace))
    }
}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        Self { raw: self.raw.clone(), model: PhantomData }
    }
}

impl<T> PartialEq for Key<T> {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl<T> Eq for Key<T> {}

impl<T> Hash for Key<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.raw.hash(state);
    }
}

impl<T> Ord for Key<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.raw.cmp(&other.raw)
    }
}

impl<T> PartialOrd for Key<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

/// A key, a [`Stored`] entity, or a reference to either, as the `_all` calls take them.
pub trait AsKey {
    /// The model that the key is for.
    type Entity: Entity;

    /// The key.
    fn as_key(&self) -> &Key<Self::Entity>;
}

impl<T: Entity> AsKey for Key<T> {
    type Entity = T;

    fn as_key(&self) -> &Self {
        self
    }
}

impl<T: Entity> AsKey for Stored<T> {
    type Entity = T;

    fn as_key(&self) -> &Key<T> {
        self.key()
    }
}

impl<K: AsKey> AsKey for &K {
    type Entity = K::Entity;

    fn as_key(&self) -> &Key<K::Entity> {
        K::as_key(self)
    }
}

/// A kind chosen at run time, for keys and queries of [`Record`]s.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind(pub(crate) String);

impl Kind {
    /// It fails if the name is empty, longer than 1,500 bytes, starts with `__` or holds a `/`.
    /// The service's statistics kinds, such as `__Stat_Kind__`, are allowed, and can only be read.
    pub fn new(name: impl Into<String>) -> Result<Self> {
        let name = name.into();
        names::require(names::kind(&name)).map(|()| Self(name))
    }

    /// A kind that exists already, whose name may hold a `/`.
    ///
    /// It fails as [`new`](Self::new) does for the other rules.
    pub fn legacy(name: impl Into<String>) -> Result<Self> {
        let name = name.into();
        names::require(names::legacy_kind(&name)).map(|()| Self(name))
    }

    /// The kind's name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A key of this kind with no parent.
    pub fn key(&self, id: KeyId) -> Key<Record> {
        Key::from_raw(RawKey::new(None, Element { kind: &self.0, id: id.borrowed() }))
    }

    /// A key of this kind below any parent.
    pub fn key_below<P>(&self, parent: &Key<P>, id: KeyId) -> Key<Record> {
        let element = Element { kind: &self.0, id: id.borrowed() };
        Key::from_raw(RawKey::new(Some(&parent.raw), element))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error {
    /// The key of the entity that the error is about, if it is about one.
    pub fn key(&self) -> Option<&Key<Record>> {
        self.detail()
    }

    /// Names the entity, in the message and for [`key`](Self::key), unless one is named already.
    pub(crate) fn with_key(self, key: &RawKey) -> Self {
        if self.key().is_some() {
            return self;
        }
        self.context(format_args!("{key:?}")).with_detail(Key::<Record>::from_raw(key.clone()))
    }
}
