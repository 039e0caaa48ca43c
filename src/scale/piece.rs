//! One of the entities that a sharded or replicated value is stored as.

use std::marker::PhantomData;

use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::EntityReader;
use crate::model::codec::write::EntityWriter;
use crate::model::entity::{Codec, FieldInfo, Schema};
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Property, Root, ValueError, Writable};
use crate::wire::hash;
use crate::wire::key::Id;

pub(crate) const SHARD_KIND: &str = "TypedDatastoreShard";
pub(crate) const REPLICA_KIND: &str = "TypedDatastoreReplica";

const MAX_WIDTH: u16 = 256;
const WIDTH: FieldInfo = FieldInfo::indexed("~width", u16::FORM);

/// A kind that the pieces of many values share.
pub(super) trait PieceKind: Send + Sync + 'static {
    const KIND: &'static str;
}

/// The properties of a `T`, all unindexed, and how many pieces are in use.
pub(super) struct Piece<F, T> {
    pub width: u16,
    pub value: T,
    kind: PhantomData<F>,
}

impl<F, T> Piece<F, T> {
    pub fn new(width: u16, value: T) -> Self {
        Self { width, value, kind: PhantomData }
    }
}

impl<F, T: Entity> Codec for Piece<F, T> {
    const FIELDS: &'static [FieldInfo] = T::FIELDS;

    fn write_fields(&self, out: &mut EntityWriter<'_>) -> Result<(), ValueError> {
        let mut out = out.unindexed();
        self.value.write_fields(&mut out)?;
        out.field(&WIDTH, &self.width)
    }

    fn read_fields(entity: EntityReader<'_>) -> Result<Self, ValueError> {
        Ok(Self::new(Width::read_fields(entity)?.width, T::read_fields(entity)?))
    }
}

#[derive(crate::Entity)]
struct Width {
    #[datastore(rename = "~width")]
    width: u16,
}

/// A value with no fields, to read a piece's width even if its real value does not decode.
#[derive(crate::Entity)]
pub(super) struct IgnoredValue {}

/// What `T`'s attributes say holds for its pieces too, except for indexes.
impl<F: PieceKind, T: Entity> Entity for Piece<F, T> {
    const KIND: &'static str = F::KIND;
    const SCHEMA: Schema<Self> = Schema {
        shared: T::SCHEMA.shared,
        secret: T::SCHEMA.secret,
        validate: Some(|piece| T::SCHEMA.validate.map_or(Ok(()), |check| check(&piece.value))),
        after_read: match T::SCHEMA.after_read {
            Some(_) => Some(|piece| {
                if let Some(after_read) = T::SCHEMA.after_read {
                    after_read(&mut piece.value);
                }
            }),
            None => None,
        },
        before_write: match T::SCHEMA.before_write {
            Some(_) => Some(|piece| {
                if let Some(before_write) = T::SCHEMA.before_write {
                    before_write(&mut piece.value);
                }
            }),
            None => None,
        },
        clone: |piece| Some(Self::new(piece.width, (T::SCHEMA.clone)(&piece.value)?)),
        swap_skipped: Some(|one, other| {
            if let Some(swap_skipped) = T::SCHEMA.swap_skipped {
                swap_skipped(&mut one.value, &mut other.value);
            }
        }),
        restamp: match T::SCHEMA.restamp {
            Some(_) => Some(|piece, written| {
                if let Some(restamp) = T::SCHEMA.restamp {
                    restamp(&mut piece.value, written);
                }
            }),
            None => None,
        },
        ..Schema::PLAIN
    };

    type Fields = ();

    fn fields() {}
}

impl<F: PieceKind, T: Entity> Writable for Piece<F, T> {
    type Entity = Self;

    fn draft(&self) -> Draft<'_, Self> {
        Draft::bare(self)
    }
}

/// Where the pieces of one value are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ValueAddress([u8; 32]);

impl ValueAddress {
    pub fn of<T: Root>(name: &str) -> Result<Self> {
        let refuse = |kind, message| Err(Error::new(kind, message));
        if name.is_empty() {
            refuse(ErrorKind::InvalidName, "a sharded or replicated value needs a name")
        } else if T::SCHEMA.expires.is_some() {
            refuse(ErrorKind::Misuse, "a model with `expires` cannot be sharded or replicated")
        } else if T::FIELDS.iter().any(|field| field.name == WIDTH.name) {
            refuse(ErrorKind::Misuse, "a sharded or replicated model cannot have a `~width`")
        } else {
            Ok(Self(hash::digest([T::KIND, name])))
        }
    }

    /// The key of the piece with this index. The index is added to the start of the address with
    /// its bits reversed, which spreads any number of pieces evenly over the key space.
    pub fn key<P: Entity>(self, index: u16) -> Key<P> {
        let mut name = self.0;
        [name[0], name[1]] =
            u16::from_be_bytes([name[0], name[1]]).wrapping_add(index.reverse_bits()).to_be_bytes();
        Key::below(None, Id::Name(&hex::encode(name)))
    }
}

/// Checks a count of shards or copies.
pub(super) fn width(count: usize, of: &str) -> Result<u16> {
    u16::try_from(count).ok().filter(|count| (1..=MAX_WIDTH).contains(count)).ok_or_else(|| {
        let message = format!("there can be from 1 to {MAX_WIDTH} {of}, not {count}");
        Error::config(message)
    })
}
