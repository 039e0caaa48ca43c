//! Loads each counter, sharded value and replica in one commit, so that it is never a mix of the
//! dump's pieces and the database's. `docs/layouts.md` has their names and widths.

use std::collections::BTreeMap;
use std::io::{Read, Seek};

use futures::future::join_all;

use super::{Existing, Input, Loader, Verbatim, destination};
use crate::client::{Datastore, Writes};
use crate::dump::RawEntity;
use crate::error::{Error, Result};
use crate::jobs::Summary;
use crate::jobs::migration::is_loaded_phase;
use crate::model::upkeep::without;
use crate::model::{Key, Record, Stored};
use crate::scale::{REPLICA_KIND, SHARD_KIND};
use crate::wire::hash;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::raw::{self, Data, Flags, Slot};

const WIDTH: &[u8] = b"~width";
/// A value's pieces lie all over a dump. So many bytes of them are gathered at each reading.
const GATHERED_BYTES: usize = 32 << 20;

/// For a piece, the part of its name that all the pieces of its value share.
pub(super) fn value_of(key: &Key<Record>) -> Option<&str> {
    let name = key.name().filter(|_| [SHARD_KIND, REPLICA_KIND].contains(&key.kind()))?;
    let is_hex = name.len() == 64 && name.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    (is_hex && key.raw.parent().is_none()).then(|| &name[2..])
}

pub(super) fn size(piece: &RawEntity) -> usize {
    piece.encoded().len() + 256
}

impl Loader {
    /// `bytes` is the size of all the pieces.
    pub(super) async fn store_values(
        &self,
        input: &mut Input<impl Read + Seek>,
        bytes: usize,
        summary: &mut Summary,
    ) -> Result<()> {
        let readings = bytes.div_ceil(GATHERED_BYTES);
        for reading in 0..readings {
            let mut values = BTreeMap::<_, Vec<RawEntity>>::new();
            let gather = |entity: RawEntity| {
                if let Some(value) = value_of(entity.key()) {
                    let id = hash::digest([entity.namespace(), entity.key().kind(), value]);
                    if usize::from(u16::from_be_bytes([id[0], id[1]])) % readings == reading {
                        values.entry(id).or_default().push(entity);
                    }
                }
                Ok(())
            };
            input.for_each(gather).await.or_else(|error| summary.stop_at([error]))?;
            for values in Vec::from_iter(values.into_values()).chunks(self.context().parallel) {
                let mut errors = Vec::new();
                for result in join_all(Vec::from_iter(values.iter().map(|it| self.store(it)))).await
                {
                    match result {
                        Ok(stored) => summary.add(stored),
                        Err(error) => errors.push(error),
                    }
                }
                summary.stop_at(errors)?;
            }
        }
        Ok(())
    }

    /// Stores one value.
    async fn store(&self, pieces: &[RawEntity]) -> Result<Summary> {
        let context = self.context();
        let db = destination(context, pieces.first().map_or("", RawEntity::namespace))?;
        let moved = |piece: &RawEntity| {
            let (key, properties) = piece.clone().moved_to(db.partition())?;
            Ok((key.cast()?, Verbatim(properties)))
        };
        let value = Value { db: &db, pieces: pieces.iter().map(moved).collect::<Result<_>>()? };
        context.admit(pieces.len()).await;
        let summary = context.with_retries(|| value.store(self.existing)).await?;
        context.tracker.advance(pieces.len());
        Ok(summary)
    }
}

/// One value of a dump, with its keys as they are in `db`.
struct Value<'a> {
    db: &'a Datastore,
    pieces: Vec<(Key<Verbatim>, Verbatim)>,
}

impl Value<'_> {
    async fn store(&self, existing: Existing) -> Result<Summary> {
        let count = self.pieces.len() as u64;
        let mut retries = self.db.retries(self.db.begin_write()?);
        loop {
            // Piece 0 is among them, and exists if any piece does.
            let keys = Vec::from_iter(self.pieces.iter().map(|(key, _)| key.clone()));
            let found = self.db.get_all(keys).await?;
            if self.is_spared(&found, existing)? {
                return Ok(Summary { spared: count, ..Summary::default() });
            }
            match self.db.commit(self.replacing(&found).await?).await {
                Ok(_) => return Ok(Summary { changed: count, ..Summary::default() }),
                Err(error) => retries.after_lost_race(error).await?,
            }
        }
    }

    fn is_spared(&self, found: &[Option<Stored<Verbatim>>], existing: Existing) -> Result<bool> {
        let mut pairs = self.pieces.iter().zip(found);
        let Some((dumped, found)) = pairs.find_map(|((_, it), found)| Some((it, found.as_ref()?)))
        else {
            return Ok(false);
        };
        Ok(is_loaded_phase(&dumped.0, &found.value.0)? || existing == Existing::Kept)
    }

    /// The writes that leave the dump's pieces and no others, unless one that was `found` changes.
    async fn replacing(&self, found: &[Option<Stored<Verbatim>>]) -> Result<Writes> {
        let old_width = found.iter().flatten().map(|it| width(&it.value)).max().unwrap_or(0);
        let writes = self.db.writes();
        for ((key, piece), found) in self.pieces.iter().zip(found) {
            // An add that is under way relies on the width never shrinking.
            let piece = if key.kind() == SHARD_KIND && width(piece) < old_width {
                with_width(piece, old_width)?
            } else {
                Verbatim(piece.0.clone())
            };
            match found {
                Some(found) => writes.put_if(key, &piece, found.version())?,
                None => writes.insert(key, piece)?,
            }
        }
        if let Some(old) = found.iter().flatten().next() {
            let mut others = siblings(old.key(), old_width);
            others.retain(|other| self.pieces.iter().all(|(key, _)| key != other));
            for stray in self.db.get_all(others).await?.iter().flatten() {
                writes.delete(stray.key())?;
            }
        }
        Ok(writes)
    }
}

/// Every key that a piece of the same value can have, if that is so wide. The indexes below a power
/// of two give first bytes that are evenly spaced, so it does not matter which piece this is.
fn siblings(piece: &Key<Verbatim>, width: i64) -> Vec<Key<Verbatim>> {
    let (first, rest) = piece.name().and_then(|it| it.split_at_checked(2)).unwrap_or_default();
    let first = u8::from_str_radix(first, 16).unwrap_or(0);
    let step = 256 / (width.clamp(1, 256) as usize).next_power_of_two();
    let key = |offset: u8| {
        let name = format!("{:02x}{rest}", first.wrapping_add(offset));
        Key::from_raw(RawKey::new(None, Element { kind: piece.kind(), id: Id::Name(&name) }))
    };
    (0..=u8::MAX).step_by(step).map(key).collect()
}

fn width(piece: &Verbatim) -> i64 {
    match raw::find(&piece.0, WIDTH).ok().flatten().map(|it| it.data) {
        Some(Data::Integer(width)) => width,
        _ => 0,
    }
}

fn with_width(piece: &Verbatim, width: i64) -> Result<Verbatim, Error> {
    let mut properties = without(&piece.0, |name| name == WIDTH)?;
    Slot::Property(WIDTH).put(&mut properties, Data::Integer(width), Flags::indexed(false), &[]);
    Ok(Verbatim(properties))
}
