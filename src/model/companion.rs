//! The string properties that stand in for an index on a rising value.
//!
//! A companion is a prefix, the value in an order-preserving form, and a digest of the key. Its
//! name says which field it follows, so it can be kept current without the model.
//! `docs/layouts.md` has the format, which is fixed.

use std::fmt::Write;

use super::ValueError;
use super::names::MAX_BYTES;
use super::types::scalars::exact_integer;
use crate::wire::hash;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Data, Flags, Raw, Slot, meaning};
use crate::wire::time::Micros;

pub(crate) const SHARD_DIGITS: usize = 2;
const SCOPE_BYTES: usize = 16;
const KEY_BYTES: usize = 12;
/// Sorts after every encoded value and every digest.
pub(crate) const END: char = '~';

/// One companion of a model.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Companion<'a> {
    pub field: &'a str,
    pub kind: CompanionKind<'a>,
}

/// What a companion's prefix is made of.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CompanionKind<'a> {
    /// One of this many shards. Zero means that the count is unknown, so the entity keeps its
    /// shard.
    Shards(u16),
    /// A digest of this other property.
    Scope(&'a str),
    /// A shard, as for `Shards`. An expiry time that is past is indexed as the time of the write.
    Expiry(u16),
}

impl<'a> Companion<'a> {
    pub(crate) fn name(self) -> String {
        match self.kind {
            CompanionKind::Shards(_) => ["~shard~", self.field].concat(),
            CompanionKind::Scope(scope) => ["~scope~", scope, "~", self.field].concat(),
            CompanionKind::Expiry(_) => ["~expiry~", self.field].concat(),
        }
    }

    /// The companion that a stored property is, judging by its name.
    pub(crate) fn named(name: &'a [u8]) -> Option<Self> {
        let (kind, field) = str::from_utf8(name.strip_prefix(b"~")?).ok()?.split_once('~')?;
        match kind {
            "shard" => Some(Self { field, kind: CompanionKind::Shards(0) }),
            "expiry" => Some(Self { field, kind: CompanionKind::Expiry(0) }),
            "scope" => {
                let (scope, field) = field.split_once('~')?;
                Some(Self { field, kind: CompanionKind::Scope(scope) })
            }
            _ => None,
        }
    }

    /// The text that it should hold now, if any. `current` is the text that is stored, or empty.
    fn compute(
        self,
        inputs: &CompanionInputs<'_>,
        current: &str,
    ) -> Result<Option<String>, ValueError> {
        let Some(value) = inputs.find(self.field)? else { return Ok(None) };
        let digest = inputs.key.digest();
        let mut text = match self.kind {
            CompanionKind::Shards(0) | CompanionKind::Expiry(0) => {
                shard_prefix(shard_of(current).unwrap_or_default())
            }
            CompanionKind::Shards(count) | CompanionKind::Expiry(count) => {
                let random = u32::from_be_bytes([digest[28], digest[29], digest[30], digest[31]]);
                shard_prefix((random % u32::from(count)) as u16)
            }
            CompanionKind::Scope(scope) => {
                let scope = inputs.find(scope)?.map_or(Data::Null, |scope| scope.data);
                let Some(prefix) = scope_prefix(scope, inputs.partition)? else { return Ok(None) };
                prefix
            }
        };
        let data = match (self.kind, time_of(value)?) {
            (CompanionKind::Expiry(_), None) => return Ok(None),
            (CompanionKind::Expiry(_), Some(time)) => Data::Integer(time.max(inputs.now).0),
            _ => value.data,
        };
        let Some(value) = ordered(data)? else { return Ok(None) };
        text.extend([value, hex::encode(&digest[..KEY_BYTES])]);
        if text.len() > MAX_BYTES {
            let message =
                format!("with its prefix and digest it is over {MAX_BYTES} bytes to index");
            return Err(ValueError::custom(message).in_property(self.field.as_bytes()));
        }
        Ok(Some(text))
    }

    /// Whether `current` is as good as `wanted`. They may differ in their shard if the model has both, and an expiry that
    /// is past may have been moved up to the time of an earlier write.
    fn is_up_to_date(
        self,
        inputs: &CompanionInputs<'_>,
        current: &str,
        wanted: &str,
    ) -> Result<bool, ValueError> {
        let unsharded = |text: &str| text.get(SHARD_DIGITS..).map(str::to_owned);
        Ok(match self.kind {
            CompanionKind::Scope(_) => current == wanted,
            CompanionKind::Shards(count) | CompanionKind::Expiry(count)
                if count > 0 && shard_of(current) >= Some(count) =>
            {
                false
            }
            CompanionKind::Shards(_) => unsharded(current) == unsharded(wanted),
            CompanionKind::Expiry(_) => {
                let earliest =
                    self.compute(&CompanionInputs { now: Micros(i64::MIN), ..*inputs }, current)?;
                let earliest = earliest.as_deref().and_then(unsharded);
                (earliest..=unsharded(wanted)).contains(&unsharded(current))
            }
        })
    }
}

fn put(out: &mut Vec<u8>, name: &str, text: Option<String>) {
    if let Some(text) = text {
        Slot::Property(name.as_bytes()).put(
            out,
            Data::Text(text.as_bytes()),
            Flags::default(),
            &[],
        );
    }
}

pub(crate) fn shard_prefix(shard: u16) -> String {
    format!("{shard:0SHARD_DIGITS$x}")
}

pub(crate) fn shard_of(companion: &str) -> Option<u16> {
    u16::from_str_radix(companion.get(..SHARD_DIGITS)?, 16).ok()
}

/// The prefix for a scope's value, or `None` for a type that cannot be a scope.
pub(crate) fn scope_prefix(
    scope: Data<'_>,
    partition: &Partition,
) -> Result<Option<String>, ValueError> {
    let digest = match scope {
        Data::Null => hash::digest(["null"]),
        Data::Bool(value) => hash::digest(["bool", &value.to_string()]),
        Data::Text(bytes) | Data::Blob(bytes) => hash::digest([b"bytes", bytes]),
        Data::Geo(_) | Data::Entity(_) | Data::Array(_) | Data::Unknown => return Ok(None),
        Data::Key(key) => {
            let key = RawKey::decode(key, partition, false)?;
            let home = key
                .absolute_home()
                .into_iter()
                .flat_map(|it| [&it.project, &it.database, &it.namespace]);
            let path = key.digest();
            hash::digest([b"key", &path[..]].into_iter().chain(home.map(String::as_bytes)))
        }
        Data::Integer(_) | Data::Double(_) | Data::Time(_) => match integer_of(scope)? {
            Some(value) => hash::digest(["integer", &value.to_string()]),
            None => return Ok(None),
        },
    };
    Ok(Some(hex::encode(&digest[..SCOPE_BYTES])))
}

/// The value as text that sorts as the value does and is no prefix of another's, or `None` for a
/// type that has no such form.
pub(crate) fn ordered(data: Data<'_>) -> Result<Option<String>, ValueError> {
    let mut text = String::new();
    if data == Data::Null {
        text.push('0');
    } else if let Some(value) = integer_of(data)? {
        let _ = write!(text, "1{:016x}", value as u64 ^ 1 << 63);
    } else if let Data::Text(bytes) = data {
        text.push('2');
        // The terminator `!` sorts before the escape `"`, and that before every other character.
        for character in str::from_utf8(bytes).map_err(ValueError::custom)?.chars() {
            match u8::try_from(character) {
                Ok(low @ ..=b'"') => text.extend(['"', char::from(low + 0x40)]),
                _ => text.push(character),
            }
        }
    } else {
        return Ok(None);
    }
    text.push('!');
    Ok(Some(text))
}

fn integer_of(data: Data<'_>) -> Result<Option<i64>, ValueError> {
    Ok(match data {
        Data::Integer(value) => Some(value),
        Data::Double(bits) => exact_integer(f64::from_bits(bits)),
        Data::Time(time) => Some(Micros::decode(time)?.0),
        _ => None,
    })
}

pub(crate) fn time_of(value: Raw<'_>) -> Result<Option<Micros>, ValueError> {
    let is_time = matches!(value.data, Data::Time(_)) || value.flags.meaning == meaning::FAR_TIME;
    Ok(integer_of(value.data)?.filter(|_| is_time).map(Micros))
}

pub(crate) fn holds_companion(entity: &[u8]) -> bool {
    raw::properties(entity).flatten().any(|(name, _)| Companion::named(name).is_some())
}

/// The entity that companions are computed for.
#[derive(Clone, Copy)]
pub(crate) struct CompanionInputs<'a> {
    pub key: &'a RawKey,
    pub partition: &'a Partition,
    pub now: Micros,
    /// The model's own encoding, in which defaults are filled in.
    pub declared: &'a [u8],
    /// All the properties.
    pub entity: &'a [u8],
}

impl<'a> CompanionInputs<'a> {
    fn find(&self, name: &str) -> Result<Option<Raw<'a>>, ValueError> {
        match raw::find(self.declared, name.as_bytes())? {
            None => Ok(raw::find(self.entity, name.as_bytes())?),
            found => Ok(found),
        }
    }

    /// The entity with this one companion recomputed, unless that is up to date.
    pub fn refresh_one(&self, companion: Companion<'_>) -> Result<Option<Vec<u8>>, ValueError> {
        let name = companion.name();
        let stored = raw::find(self.entity, name.as_bytes())?;
        let (wanted, is_up_to_date) = self.wanted(companion, stored)?;
        if is_up_to_date {
            return Ok(None);
        }
        let mut out = super::upkeep::without(self.entity, |it| it == name.as_bytes())?;
        put(&mut out, &name, wanted);
        Ok(Some(out))
    }

    /// The text that a companion should hold, and whether what is `stored` is as good.
    fn wanted(
        &self,
        companion: Companion<'_>,
        stored: Option<Raw<'_>>,
    ) -> Result<(Option<String>, bool), ValueError> {
        let current = match stored {
            Some(Raw { data: Data::Text(text), flags: Flags { excluded: false, .. }, .. }) => {
                str::from_utf8(text).unwrap_or_default()
            }
            _ => "",
        };
        let wanted = companion.compute(self, current)?;
        let is_up_to_date = match &wanted {
            Some(wanted) => {
                !current.is_empty() && companion.is_up_to_date(self, current, wanted)?
            }
            None => stored.is_none(),
        };
        Ok((wanted, is_up_to_date))
    }

    /// Recomputes the companions that the model declares, and any others that the entity holds.
    ///
    /// It returns the new properties, and the names of the companions that were missing or stale.
    /// It returns `None` if there are no companions.
    pub fn refresh(
        &self,
        declared: &[Companion<'_>],
    ) -> Result<Option<(Vec<u8>, Vec<String>)>, ValueError> {
        let mut companions: Vec<_> = declared.iter().map(|&it| (it.name(), it, None)).collect();
        for property in raw::properties(self.entity) {
            let (name, value) = property?;
            let Some(stored) = Companion::named(name) else { continue };
            match companions.iter_mut().find(|(known, ..)| known.as_bytes() == name) {
                Some((.., current)) => *current = Some(Raw::parse(value)?),
                None => companions.push((stored.name(), stored, Some(Raw::parse(value)?))),
            }
        }
        if companions.is_empty() {
            return Ok(None);
        }
        let mut out = Vec::with_capacity(self.entity.len() + 96 * companions.len());
        for (name, value) in raw::properties(self.entity).flatten() {
            if Companion::named(name).is_none() {
                Slot::Property(name).copy(&mut out, value);
            }
        }
        let mut stale = Vec::new();
        for (name, companion, stored) in companions {
            let (wanted, is_up_to_date) = self.wanted(companion, stored)?;
            put(&mut out, &name, wanted);
            if !is_up_to_date {
                stale.push(name);
            }
        }
        Ok(Some((out, stale)))
    }
}
