//! Finds the stored properties that a field was read from, for the merge.

use std::borrow::Cow;

use foldhash::HashMap;

use crate::model::ValueError;
use crate::model::codec::aliases;
use crate::model::codec::dotted::{self, DottedLayout};
use crate::model::codec::read::plain_bytes;
use crate::wire::raw::{self, Data, Raw, note};

/// Up to this many properties are searched one by one, which is quicker than sorting them.
const FEW: usize = 24;

/// An entity's properties by name, each with the number of fields that have taken it.
pub(crate) struct StoredProperties<'a> {
    entity: &'a [u8],
    /// Sorted, if there are more than a few.
    properties: Vec<StoredProperty<'a>>,
}

struct StoredProperty<'a> {
    rank: u64,
    name: &'a [u8],
    value: &'a [u8],
    times_taken: usize,
}

/// The stored properties behind one field.
pub(crate) struct StoredField<'a> {
    /// The one with the field's name, or with an alias.
    pub plain: Option<Raw<'a>>,
    /// Those with dotted names below the field's.
    pub members: Vec<(&'a [u8], &'a [u8])>,
    /// What the members stand for, if the field was read from them.
    gathered: Option<dotted::Gathered>,
    /// Whether the field was read from an alias, and its own name does not hold the same.
    pub renamed: bool,
    pub has_aliases: bool,
}

impl<'a> StoredProperties<'a> {
    pub fn of(entity: &'a [u8]) -> Result<Self, ValueError> {
        let mut properties = Vec::with_capacity(if entity.is_empty() { 0 } else { 16 });
        for property in raw::properties(entity) {
            let (name, value) = property?;
            properties.push(StoredProperty { rank: rank_of(name), name, value, times_taken: 0 });
        }
        if properties.len() > FEW {
            properties.sort_unstable_by_key(|it| (it.rank, it.name));
        }
        Ok(Self { entity, properties })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn find(&mut self, name: &[u8]) -> Option<&mut StoredProperty<'a>> {
        let rank = rank_of(name);
        if self.properties.len() <= FEW {
            return self.properties.iter_mut().find(|it| it.rank == rank && it.name == name);
        }
        let at = self.properties.binary_search_by(|it| (it.rank, it.name).cmp(&(rank, name)));
        self.properties.get_mut(at.ok()?)
    }

    #[inline]
    pub fn take_encoded(&mut self, name: &[u8]) -> Option<&'a [u8]> {
        let property = self.find(name)?;
        property.times_taken += 1;
        Some(property.value)
    }

    pub fn take(&mut self, name: &[u8]) -> Result<Option<Raw<'a>>, ValueError> {
        Ok(self.take_encoded(name).map(Raw::parse).transpose()?)
    }

    /// Takes a property only if it is `value`, byte for byte.
    #[inline]
    pub fn take_if_same(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.find(name).filter(|it| it.value == value).map(|it| it.times_taken += 1).is_some()
    }

    /// Takes every property that belongs to `field`: by its name, by an alias, or by a dotted name.
    /// Where there are several, it prefers the one that the reader would read.
    pub fn take_field(
        &mut self,
        name: &'a [u8],
        field: Raw<'a>,
    ) -> Result<StoredField<'a>, ValueError> {
        let plain = self.take(name)?;
        let mut stored_field = StoredField {
            plain,
            members: Vec::new(),
            gathered: None,
            renamed: false,
            has_aliases: false,
        };
        for alias in field.aliases() {
            stored_field.has_aliases = true;
            stored_field.plain = self.take(alias)?.or(stored_field.plain);
            let older = aliases::stored_under(self.entity, alias)?;
            stored_field.renamed |=
                !older.is_empty() && older != aliases::stored_under(self.entity, name)?;
        }
        if field.notes & note::EMBEDDED == 0 {
            return Ok(stored_field);
        }
        let names = || [name].into_iter().chain(field.aliases());
        for property in self.properties.iter_mut().filter(|it| it.name.contains(&b'.')) {
            if names().any(|name| dotted::member(property.name, name).is_some()) {
                property.times_taken += 1;
                stored_field.members.push((property.name, property.value));
            }
        }
        if !stored_field.members.is_empty() {
            let oldest_first = Vec::from_iter(names()).into_iter().rev();
            let is_list = field.notes & note::LIST != 0;
            let layout = if is_list { DottedLayout::List } else { DottedLayout::Single };
            stored_field.gathered =
                dotted::gather(self.entity, oldest_first, stored_field.plain, layout)?;
        }
        Ok(stored_field)
    }

    /// Refuses a property that two fields would write, since one edit would undo the other.
    pub fn require_taken_once(&self) -> Result<(), ValueError> {
        let Some(StoredProperty { name, .. }) =
            self.properties.iter().find(|it| it.times_taken > 1)
        else {
            return Ok(());
        };
        Err(ValueError::custom("both a struct and a field of its own declare it").in_property(name))
    }

    /// The properties that no field has taken.
    pub fn rest(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.properties.iter().filter(|it| it.times_taken == 0).map(|it| (it.name, it.value))
    }
}

/// The properties of an encoding by the same model, which are mostly asked for in their order.
pub(super) enum PropertiesInStep<'a> {
    /// Those that have not been taken.
    InOrder(raw::Properties<'a>),
    /// Those that were left when one was asked for out of turn.
    ByName(StoredProperties<'a>),
}

impl<'a> PropertiesInStep<'a> {
    pub fn of(entity: &'a [u8]) -> Self {
        Self::InOrder(raw::properties(entity))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take(&mut self, name: &[u8]) -> Result<Option<&'a [u8]>, ValueError> {
        let left = match self {
            Self::InOrder(left) => left,
            Self::ByName(left) => return Ok(left.take_encoded(name)),
        };
        let unread = left.unread();
        if let Some((_, value)) = left.next().transpose()?.filter(|(next, _)| *next == name) {
            return Ok(Some(value));
        }
        let mut by_name = StoredProperties::of(unread)?;
        let value = by_name.take_encoded(name);
        *self = Self::ByName(by_name);
        Ok(value)
    }

    /// The properties that were not taken.
    pub fn rest(self) -> Result<Vec<(&'a [u8], &'a [u8])>, ValueError> {
        Ok(match self {
            Self::InOrder(left) => left.collect::<Result<_, _>>()?,
            Self::ByName(left) => left.rest().collect(),
        })
    }
}

/// A name's length and first bytes, which settle most comparisons.
#[inline]
fn rank_of(name: &[u8]) -> u64 {
    let byte = |at: usize| name.get(at).copied().map_or(0, u64::from);
    (name.len() as u64) << 24 | byte(0) << 16 | byte(1) << 8 | byte(2)
}

impl StoredField<'_> {
    /// The value that the field was read from.
    pub fn value(&self) -> Result<Option<Raw<'_>>, ValueError> {
        Ok(self.gathered.as_ref().map(dotted::Gathered::value).transpose()?.or(self.plain))
    }

    pub fn is_dotted(&self) -> bool {
        !self.members.is_empty() && self.plain.is_none_or(Raw::is_blank)
    }
}

/// The `Entity` message that a struct was read from, also where that was serialized into a blob.
pub(crate) fn embedded_entity(stored: Raw<'_>) -> Result<Option<Cow<'_, [u8]>>, ValueError> {
    match stored.data {
        Data::Entity(entity) => Ok(Some(entity.into())),
        Data::Blob(_) => plain_bytes(stored).map(Some),
        _ => Ok(None),
    }
}

/// Whether `stored` may hold a property that no field of `base` stands for. It goes no deeper than
/// `base`, which was written within the service's limit.
pub(crate) fn may_hold_undeclared(stored: Raw<'_>, base: Raw<'_>) -> bool {
    match (stored.data, base.data) {
        _ if base.notes & note::UNDECLARED != 0 => true,
        (Data::Entity(entity), Data::Entity(known)) => {
            let declared: HashMap<_, _> = raw::properties(known).flatten().collect();
            raw::key_of(entity) != raw::key_of(known)
                || raw::properties(entity).flatten().any(|(name, value)| {
                    match (Raw::parse(value), declared.get(name).map(|base| Raw::parse(base))) {
                        (Ok(stored), Some(Ok(base))) => may_hold_undeclared(stored, base),
                        _ => true,
                    }
                })
        }
        // A serialized entity, which may be compressed.
        (Data::Blob(_), Data::Entity(_)) => true,
        (_, Data::Array(_)) => {
            let (Ok(stored), Ok(base)) = (stored.as_list(), base.as_list()) else { return true };
            stored.iter().enumerate().any(|(at, &stored)| match base.get(at) {
                Some(&base) => may_hold_undeclared(stored, base),
                None => matches!(stored.data, Data::Entity(_)),
            })
        }
        _ => false,
    }
}
