//! Merges an edited value into the bytes that it was read from, so that nothing is lost.
//!
//! It is a three-way merge of encoded entities: `stored` is what the service sent, `base` is the
//! model's own encoding of that, and `new` is its encoding of the edited value. So what is in
//! `stored` but not in `base` is undeclared, and what differs from `base` to `new` was edited.

use std::borrow::Cow;
use std::mem::discriminant;

use foldhash::HashMap;

use super::list_origins;
use super::stored_fields::{StoredField, StoredProperties};
use crate::model::codec::dotted;
use crate::model::codec::read::ReadContext;
use crate::model::limits::fits_index;
use crate::model::{ValueError, names};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::raw::{self, ARRAY, Data, ENTITY, ENTITY_KEY, Flags, Raw, Slot, meaning, note};
use crate::wire::time::Micros;

/// What may be added to a declared property that was not edited.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Additions {
    /// Nothing, since other languages own the kind too.
    None,
    /// The property if it is missing, and an index that the model declares.
    Missing,
    /// Those, and a field's default in place of null.
    Defaults,
}

/// The merged properties, and whether they differ from those stored.
pub(crate) fn merge(
    stored: &[u8],
    base: &[u8],
    new: &[u8],
    additions: Additions,
) -> Result<(Vec<u8>, bool), ValueError> {
    let out = Vec::with_capacity(stored.len().max(new.len()) + 64);
    let mut merge = ThreeWayMerge { out, additions, changes: 0 };
    merge.entity(stored, base, new, &[], Enclosing::default())?;
    Ok((merge.out, merge.changes > 0))
}

struct ThreeWayMerge {
    out: Vec<u8>,
    additions: Additions,
    changes: usize,
}

/// One value in its three versions.
#[derive(Clone, Copy)]
struct ValueVersions<'a> {
    stored: Option<Raw<'a>>,
    base: Option<Raw<'a>>,
    new: Raw<'a>,
    /// For a value in a new element of a list: the matching value in a stored element. The new one
    /// is indexed as that one is.
    sibling: Option<Raw<'a>>,
    /// For an element of an edited list: whether all of them are to be indexed.
    indexed: Option<bool>,
}

/// What the enclosing entities mean for a value's index.
#[derive(Clone, Copy, Default)]
struct Enclosing {
    /// One of them was excluded from indexes and is indexed now. So nothing inside it was indexed,
    /// whatever its own flag says, and a value that is to stay unindexed now needs its own flag.
    newly_indexed: bool,
    /// They were stored with an index that the model does not ask for. They keep it, and new values
    /// inside them are indexed too.
    inherit_index: bool,
}

impl ValueVersions<'_> {
    fn unedited(&self) -> bool {
        self.base.is_some_and(|base| base.bytes == self.new.bytes)
    }

    fn was_indexed(&self, enclosing: Enclosing) -> bool {
        match self.stored.or(self.sibling) {
            Some(before) => !enclosing.newly_indexed && before.is_indexed(),
            None => enclosing.inherit_index,
        }
    }

    /// Whether the value is indexed once it is rewritten, given whether it fits an index.
    fn is_indexed(&self, enclosing: Enclosing, fits: bool) -> bool {
        // `unindexed` removes a stored index, unless the value holds undeclared properties, which
        // other code may be querying.
        let may_stay = || self.new.notes & note::UNINDEXED == 0 || self.has_undeclared();
        self.indexed.unwrap_or_else(|| {
            self.new.is_indexed() || (fits && self.was_indexed(enclosing) && may_stay())
        })
    }

    fn has_undeclared(&self) -> bool {
        let both = self.stored.zip(self.base).filter(|_| !self.new.is_blank());
        both.is_some_and(|(stored, base)| list_origins::has_undeclared(stored, base))
    }

    /// The stored embedded entity, also where it was read from a serialized one.
    fn stored_entity(&self) -> Result<Option<Cow<'_, [u8]>>, ValueError> {
        match self.stored {
            Some(blob @ Raw { data: Data::Blob(_), .. }) if entity_bytes(self.base).is_some() => {
                let no_partition = Partition::default();
                Ok(Some(
                    ReadContext::new(&no_partition).value(blob).bytes("bytes")?.into_owned().into(),
                ))
            }
            stored => Ok(entity_bytes(stored).map(Cow::Borrowed)),
        }
    }
}

fn entity_bytes(value: Option<Raw<'_>>) -> Option<&[u8]> {
    if let Data::Entity(entity) = value?.data { Some(entity) } else { None }
}

fn is_entity(value: &Raw<'_>) -> bool {
    matches!(value.data, Data::Entity(_))
}

fn list(value: Option<Raw<'_>>) -> Result<Vec<Raw<'_>>, ValueError> {
    Ok(value.map_or(Ok(Vec::new()), Raw::as_list)?)
}

impl ThreeWayMerge {
    fn entity(
        &mut self,
        stored: &[u8],
        base: &[u8],
        new: &[u8],
        sibling: &[u8],
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        let mut stored = StoredProperties::of(stored)?;
        let mut base = StoredProperties::of(base)?;
        let mut siblings = StoredProperties::of(sibling)?;
        for property in raw::properties(new) {
            let (name, new) = property?;
            let mut new = Raw::parse(new)?;
            let base = base.take(name)?;
            let stored_field = stored.take_field(name, base.unwrap_or(new))?;
            let sibling = siblings.take_field(name, new)?;
            if sibling.is_dotted() {
                new.notes |= note::DOTTED;
            }
            let stored = stored_field.value()?;
            let sibling = sibling.value()?;
            let versions = ValueVersions { stored, base, new, sibling, indexed: None };
            self.property(name, &stored_field, versions, enclosing)
                .map_err(|error| error.in_property(name))?;
        }
        stored.require_taken_once()?;
        for (name, removed) in base.rest() {
            stored.take_field(name, Raw::parse(removed)?)?;
            self.changes += 1;
        }
        self.keep_all(stored.rest(), enclosing)
    }

    fn property(
        &mut self,
        name: &[u8],
        stored_field: &StoredField<'_>,
        versions: ValueVersions<'_>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        if versions.stored.is_none() {
            if self.additions == Additions::None && versions.unedited() {
                return Ok(());
            }
            if versions.new.notes & note::LEGACY_NAME != 0 && versions.sibling.is_none() {
                names::property(&String::from_utf8_lossy(name)).map_err(ValueError::custom)?;
            }
        }
        let start = self.out.len();
        let changes = self.changes;
        self.changes += usize::from(stored_field.renamed);
        self.value(Slot::Property(name), versions, enclosing)?;

        // A struct stays in the form in which it is stored, whichever the field asks for.
        let wants_dotted =
            versions.new.notes & note::DOTTED != 0 && versions.stored.is_none_or(Raw::is_blank);
        let members = stored_field.members.iter().copied();
        if !stored_field.is_dotted() && !wants_dotted {
            // The plain value wins over dotted properties, so they can stay. A blank value does not
            // win, so then they must go.
            return if versions.new.is_blank() {
                Ok(())
            } else {
                self.keep_all(members, enclosing)
            };
        }
        let merged = self.out.split_off(start);
        if self.changes == changes {
            let plain = stored_field.plain.map(|plain| (name, plain.bytes));
            return self.keep_all(members.chain(plain), enclosing);
        }
        if let Some(value) = raw::find(&merged, name)? {
            dotted::scatter(&mut self.out, name, value, &stored_field.members)?;
        }
        Ok(())
    }

    fn keep_all<'a>(
        &mut self,
        mut properties: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        properties.try_for_each(|(name, value)| self.keep(Slot::Property(name), value, enclosing))
    }

    /// Copies a stored value, so that it is indexed only if it was before.
    fn keep(
        &mut self,
        slot: Slot<'_>,
        value: &[u8],
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        if enclosing.newly_indexed {
            return Ok(slot.copy_excluded(&mut self.out, Raw::parse(value)?)?);
        }
        slot.copy(&mut self.out, value);
        Ok(())
    }

    fn value(
        &mut self,
        slot: Slot<'_>,
        versions: ValueVersions<'_>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        let has_right_flag = |stored: &Raw<'_>| versions.indexed != Some(stored.flags.excluded);
        let kept = versions.stored.filter(|stored| versions.unedited() && has_right_flag(stored));
        if let Some(stored) = kept
            && !self.may_need_additions(stored, versions.new, enclosing)
        {
            return self.keep(slot, stored.bytes, enclosing);
        }
        let start = self.out.len();
        let changes = self.changes;
        match versions.new.data {
            Data::Entity(new) => self.embedded(slot, versions, new, enclosing)?,
            Data::Array(_) => self.array(slot, versions, enclosing)?,
            data => {
                let indexed = versions.is_indexed(enclosing, fits_index(data));
                self.scalar(slot, versions.new, versions.stored, indexed)?
            }
        }
        match kept {
            Some(stored) if self.changes == changes && stored.data != Data::Null => {
                self.out.truncate(start);
                self.keep(slot, stored.bytes, enclosing)?;
            }
            _ => self.changes += 1,
        }
        Ok(())
    }

    /// Whether an unedited value, or something in it, may lack what the model declares.
    fn may_need_additions(&self, stored: Raw<'_>, new: Raw<'_>, enclosing: Enclosing) -> bool {
        let gains_index = |stored: &[Raw<'_>], new: &[Raw<'_>]| {
            new.iter().all(|new| !new.flags.excluded && fits_index(new.data))
                && (enclosing.newly_indexed || stored.iter().any(|stored| stored.flags.excluded))
        };
        match (self.additions, stored.data, new.data) {
            (Additions::None, ..) | (_, _, Data::Array([])) => false,
            (Additions::Defaults, Data::Null, new) if new != Data::Null => true,
            (_, Data::Null, _) => {
                new.is_indexed() && (enclosing.newly_indexed || stored.flags.excluded)
            }
            (_, _, Data::Entity(_)) => true,
            (_, _, Data::Array(_)) => match (stored.as_list(), new.as_list()) {
                (Ok(stored), Ok(new)) => new.iter().any(is_entity) || gains_index(&stored, &new),
                _ => false,
            },
            _ => gains_index(&[stored], &[new]),
        }
    }

    /// Writes a new scalar. It keeps the `meaning` of the value before it if their types and
    /// indexing agree, unless that meaning described the old bytes, as "compressed" does.
    fn scalar(
        &mut self,
        slot: Slot<'_>,
        new: Raw<'_>,
        before: Option<Raw<'_>>,
        indexed: bool,
    ) -> Result<(), ValueError> {
        if let Data::Time(time) = new.data {
            Micros::decode(time)?.storable()?;
        }
        let alike = before.filter(|before| {
            new.flags.meaning == 0
                && discriminant(&before.data) == discriminant(&new.data)
                && before.flags.excluded != indexed
                && !matches!(before.flags.meaning, meaning::ZLIB | meaning::PROJECTED)
        });
        let meaning = alike.unwrap_or(new).flags.meaning;
        slot.put(&mut self.out, new.data, Flags { meaning, excluded: !indexed }, &[]);
        self.changes += 1;
        Ok(())
    }

    fn embedded(
        &mut self,
        slot: Slot<'_>,
        versions: ValueVersions<'_>,
        new: &[u8],
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        let was_indexed = versions.was_indexed(enclosing);
        let stays = versions.indexed.is_none() && versions.unedited() && was_indexed;
        // The length limit of an index applies to the values inside an entity, not to the entity.
        let fits = true;
        let indexed = stays || versions.is_indexed(enclosing, fits);
        let stored = versions.stored_entity()?;
        let sibling = entity_bytes(versions.sibling);
        let inside = Enclosing {
            newly_indexed: indexed && !was_indexed && (stored.is_some() || sibling.is_some()),
            inherit_index: indexed && !versions.new.is_indexed(),
        };
        self.changes += usize::from(indexed != was_indexed);

        // Where nothing was stored, `base` is only a default, and all of `new` is to be written.
        let base = entity_bytes(versions.base.filter(|_| stored.is_some())).unwrap_or_default();
        let stored = stored.as_deref().unwrap_or_default();
        let entity = slot.open(&mut self.out, ENTITY);
        let is_key_edited = raw::key_of(base)? != raw::key_of(new)?;
        if let Some(key) = raw::key_of(if is_key_edited { new } else { stored })? {
            self.out.put_bytes(ENTITY_KEY, key);
        }
        self.entity(stored, base, new, sibling.unwrap_or_default(), inside)?;
        let meaning = versions.stored.filter(is_entity).unwrap_or(versions.new).flags.meaning;
        entity.close(&mut self.out, Flags { meaning, excluded: !indexed }, &[]);
        Ok(())
    }

    fn array(
        &mut self,
        slot: Slot<'_>,
        versions: ValueVersions<'_>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        let stored = list(versions.stored)?;
        let base = list(versions.base)?;
        let new = versions.new.as_list()?;
        let origins = if stored.len() == base.len() && base.iter().any(is_entity) {
            list_origins::trace(&stored, &base, &new)?
        } else if versions.has_undeclared() {
            return Err(ValueError::custom("its type dropped elements when it was read"));
        } else {
            vec![None; new.len()]
        };
        let siblings = if stored.is_empty() { list(versions.sibling)? } else { stored.clone() };
        let sibling = siblings.iter().copied().find(is_entity);
        let same_meaning = stored.windows(2).all(|it| it[0].flags.meaning == it[1].flags.meaning);
        let before = stored.first().copied().filter(|_| same_meaning);
        let with_meaning = stored.iter().filter(|it| it.flags.meaning != 0);
        let meanings: HashMap<_, _> = with_meaning.map(|it| (it.data, it.flags.meaning)).collect();
        let vector =
            versions.stored.into_iter().chain([versions.new]).find(|array| array.is_vector());
        // All elements get one flag, since the service reorders an array of mixed ones.
        let indexed = match vector {
            Some(vector) => vector.is_indexed(),
            None => versions.is_indexed(enclosing, new.iter().all(|new| fits_index(new.data))),
        };
        let index_for_all = (!versions.unedited()).then_some(indexed);

        let array = slot.open(&mut self.out, ARRAY);
        for (at, (mut new, origin)) in new.into_iter().zip(origins).enumerate() {
            let (stored, base) = origin.map(|from| (stored[from], base[from])).unzip();
            if is_entity(&new) || stored.is_some() {
                let sibling = sibling.filter(|_| entity_bytes(base).is_none());
                let element = ValueVersions { stored, base, new, sibling, indexed: index_for_all };
                self.value(Slot::Element, element, enclosing)
                    .map_err(|error| error.in_element(at))?;
            } else {
                new.flags.meaning = meanings.get(&new.data).copied().unwrap_or(new.flags.meaning);
                self.scalar(Slot::Element, new, before, indexed)?;
            }
        }
        array.close(&mut self.out, vector.map(|vector| vector.flags).unwrap_or_default(), &[]);
        Ok(())
    }
}
