//! Merges an edited value into the bytes that it was read from, so that nothing is lost.
//!
//! It is a three-way merge of encoded entities: `stored` is what the service sent, `base` is the
//! model's own encoding of that, and `new` is its encoding of the edited value. So what is in
//! `stored` but not in `base` is undeclared, and what differs from `base` to `new` was edited.

use std::borrow::Cow;
use std::mem::discriminant;

use foldhash::HashMap;

use super::list_origins;
use super::stored_fields::{Properties, StoredField};
use crate::model::codec::dotted;
use crate::model::codec::read::Reading;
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
    let mut merge = Merge { out, additions, changes: 0 };
    merge.entity(stored, base, new, &[], Around::default())?;
    Ok((merge.out, merge.changes > 0))
}

struct Merge {
    out: Vec<u8>,
    additions: Additions,
    changes: usize,
}

/// One value in its three versions.
#[derive(Clone, Copy)]
struct Versions<'a> {
    stored: Option<Raw<'a>>,
    base: Option<Raw<'a>>,
    new: Raw<'a>,
    /// For a new element of a list: the same place in a stored one, whose indexes it follows.
    sibling: Option<Raw<'a>>,
    /// For an element of an edited list: whether all of them are to be indexed.
    indexed: Option<bool>,
}

/// What the enclosing entities mean for a value's index.
#[derive(Clone, Copy, Default)]
struct Around {
    /// One of them was excluded and is indexed now. So nothing here was indexed, whatever its own
    /// flag says, and what is to stay so needs a flag of its own.
    unhidden: bool,
    /// They keep an index that the model says nothing of, and new values here share it.
    inherit_index: bool,
}

impl Versions<'_> {
    fn unedited(&self) -> bool {
        self.base.is_some_and(|base| base.bytes == self.new.bytes)
    }

    fn was_indexed(&self, around: Around) -> bool {
        match self.stored.or(self.sibling) {
            Some(before) => !around.unhidden && before.is_indexed(),
            None => around.inherit_index,
        }
    }

    /// Whether the value is indexed once it is rewritten, given whether it fits an index.
    fn is_indexed(&self, around: Around, fits: bool) -> bool {
        // `unindexed` speaks only for what the model declares.
        let may_stay = || self.new.notes & note::UNINDEXED == 0 || self.has_undeclared();
        self.indexed.unwrap_or_else(|| {
            self.new.is_indexed() || (fits && self.was_indexed(around) && may_stay())
        })
    }

    fn has_undeclared(&self) -> bool {
        let both = self.stored.zip(self.base).filter(|_| !self.new.is_blank());
        both.is_some_and(|(stored, base)| list_origins::has_undeclared(stored, base))
    }

    /// The stored embedded entity, also where it was read from a serialized one.
    fn stored_entity(&self) -> Result<Option<Cow<'_, [u8]>>, ValueError> {
        match self.stored {
            Some(blob @ Raw { data: Data::Blob(_), .. }) if content(self.base).is_some() => {
                let nowhere = Partition::default();
                Ok(Some(Reading::new(&nowhere).value(blob).bytes("bytes")?.into_owned().into()))
            }
            stored => Ok(content(stored).map(Cow::Borrowed)),
        }
    }
}

fn content(value: Option<Raw<'_>>) -> Option<&[u8]> {
    if let Data::Entity(entity) = value?.data { Some(entity) } else { None }
}

fn is_entity(value: &Raw<'_>) -> bool {
    matches!(value.data, Data::Entity(_))
}

fn list(value: Option<Raw<'_>>) -> Result<Vec<Raw<'_>>, ValueError> {
    Ok(value.map_or(Ok(Vec::new()), Raw::as_list)?)
}

impl Merge {
    fn entity(
        &mut self,
        stored: &[u8],
        base: &[u8],
        new: &[u8],
        sibling: &[u8],
        around: Around,
    ) -> Result<(), ValueError> {
        let mut stored = Properties::of(stored)?;
        let (mut base, mut siblings) = (Properties::of(base)?, Properties::of(sibling)?);
        for property in raw::properties(new) {
            let (name, new) = property?;
            let (mut new, base) = (Raw::parse(new)?, base.take(name)?);
            let source = stored.take_field(name, base.unwrap_or(new))?;
            let sibling = siblings.take_field(name, new)?;
            if sibling.is_dotted() {
                new.notes |= note::DOTTED;
            }
            let (stored, sibling) = (source.value()?, sibling.value()?);
            let versions = Versions { stored, base, new, sibling, indexed: None };
            self.property(name, &source, versions, around)
                .map_err(|error| error.in_property(name))?;
        }
        stored.require_one_taker()?;
        for (name, removed) in base.rest() {
            stored.take_field(name, Raw::parse(removed)?)?;
            self.changes += 1;
        }
        self.keep_all(stored.rest(), around)
    }

    fn property(
        &mut self,
        name: &[u8],
        source: &StoredField<'_>,
        it: Versions<'_>,
        around: Around,
    ) -> Result<(), ValueError> {
        if it.stored.is_none() {
            if self.additions == Additions::None && it.unedited() {
                return Ok(());
            }
            if it.new.notes & note::LEGACY_NAME != 0 && it.sibling.is_none() {
                names::property(&String::from_utf8_lossy(name)).map_err(ValueError::custom)?;
            }
        }
        let (start, changes) = (self.out.len(), self.changes);
        self.changes += usize::from(source.renamed);
        self.value(Slot::Property(name), it, around)?;

        // A struct stays in the form in which it is stored, whichever the field asks for.
        let asks = it.new.notes & note::DOTTED != 0 && it.stored.is_none_or(Raw::is_blank);
        let members = source.members.iter().copied();
        if !source.is_dotted() && !asks {
            // Dotted properties that the value overrules would be read in place of a blank.
            return if it.new.is_blank() { Ok(()) } else { self.keep_all(members, around) };
        }
        let merged = self.out.split_off(start);
        if self.changes == changes {
            let plain = source.plain.map(|plain| (name, plain.bytes));
            return self.keep_all(members.chain(plain), around);
        }
        raw::find(&merged, name)?
            .map_or(Ok(()), |value| dotted::scatter(&mut self.out, name, value, &source.members))
    }

    fn keep_all<'a>(
        &mut self,
        mut properties: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        around: Around,
    ) -> Result<(), ValueError> {
        properties.try_for_each(|(name, value)| self.keep(Slot::Property(name), value, around))
    }

    /// Writes a stored value so that it means what it meant.
    fn keep(&mut self, slot: Slot<'_>, value: &[u8], around: Around) -> Result<(), ValueError> {
        if around.unhidden {
            return Ok(slot.copy_excluded(&mut self.out, Raw::parse(value)?)?);
        }
        slot.copy(&mut self.out, value);
        Ok(())
    }

    fn value(
        &mut self,
        slot: Slot<'_>,
        it: Versions<'_>,
        around: Around,
    ) -> Result<(), ValueError> {
        let has_its_flag = |stored: &Raw<'_>| it.indexed != Some(stored.flags.excluded);
        let kept = it.stored.filter(|stored| it.unedited() && has_its_flag(stored));
        if let Some(stored) = kept
            && !self.may_gain(stored, it.new, around)
        {
            return self.keep(slot, stored.bytes, around);
        }
        let (start, changes) = (self.out.len(), self.changes);
        match it.new.data {
            Data::Entity(new) => self.embedded(slot, it, new, around)?,
            Data::Array(_) => self.array(slot, it, around)?,
            data => {
                self.scalar(slot, it.new, it.stored, it.is_indexed(around, fits_index(data)))?
            }
        }
        match kept {
            Some(stored) if self.changes == changes && stored.data != Data::Null => {
                self.out.truncate(start);
                self.keep(slot, stored.bytes, around)?;
            }
            _ => self.changes += 1,
        }
        Ok(())
    }

    /// Whether an unedited value, or something in it, may lack what the model declares.
    fn may_gain(&self, stored: Raw<'_>, new: Raw<'_>, around: Around) -> bool {
        let gains_index = |stored: &[Raw<'_>], new: &[Raw<'_>]| {
            new.iter().all(|new| !new.flags.excluded && fits_index(new.data))
                && (around.unhidden || stored.iter().any(|stored| stored.flags.excluded))
        };
        match (self.additions, stored.data, new.data) {
            (Additions::None, ..) | (_, _, Data::Array([])) => false,
            (Additions::Defaults, Data::Null, new) if new != Data::Null => true,
            (_, Data::Null, _) => new.is_indexed() && (around.unhidden || stored.flags.excluded),
            (_, _, Data::Entity(_)) => true,
            (_, _, Data::Array(_)) => match (stored.as_list(), new.as_list()) {
                (Ok(stored), Ok(new)) => new.iter().any(is_entity) || gains_index(&stored, &new),
                _ => false,
            },
            _ => gains_index(&[stored], &[new]),
        }
    }

    /// Writes a new scalar. A meaning carries over unless it described the old content or form.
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
        it: Versions<'_>,
        new: &[u8],
        around: Around,
    ) -> Result<(), ValueError> {
        let was_indexed = it.was_indexed(around);
        let stays = it.indexed.is_none() && it.unedited() && was_indexed;
        let indexed = stays || it.is_indexed(around, true);
        let (stored, sibling) = (it.stored_entity()?, content(it.sibling));
        let inside = Around {
            unhidden: indexed && !was_indexed && (stored.is_some() || sibling.is_some()),
            inherit_index: indexed && !it.new.is_indexed(),
        };
        self.changes += usize::from(indexed != was_indexed);

        // Where nothing was stored, `base` is only a default, and all of `new` is to be written.
        let base = content(it.base.filter(|_| stored.is_some())).unwrap_or_default();
        let stored = stored.as_deref().unwrap_or_default();
        let entity = slot.open(&mut self.out, ENTITY);
        let is_key_edited = raw::key_of(base)? != raw::key_of(new)?;
        if let Some(key) = raw::key_of(if is_key_edited { new } else { stored })? {
            self.out.put_bytes(ENTITY_KEY, key);
        }
        self.entity(stored, base, new, sibling.unwrap_or_default(), inside)?;
        let meaning = it.stored.filter(is_entity).unwrap_or(it.new).flags.meaning;
        entity.close(&mut self.out, Flags { meaning, excluded: !indexed }, &[]);
        Ok(())
    }

    fn array(
        &mut self,
        slot: Slot<'_>,
        it: Versions<'_>,
        around: Around,
    ) -> Result<(), ValueError> {
        let (stored, base, new) = (list(it.stored)?, list(it.base)?, it.new.as_list()?);
        let origins = if stored.len() == base.len() && base.iter().any(is_entity) {
            list_origins::trace(&stored, &base, &new)?
        } else if it.has_undeclared() {
            return Err(ValueError::custom("its type dropped elements when it was read"));
        } else {
            vec![None; new.len()]
        };
        let siblings = if stored.is_empty() { list(it.sibling)? } else { stored.clone() };
        let sibling = siblings.iter().copied().find(is_entity);
        let same_meaning = stored.windows(2).all(|it| it[0].flags.meaning == it[1].flags.meaning);
        let before = stored.first().copied().filter(|_| same_meaning);
        let with_meaning = stored.iter().filter(|it| it.flags.meaning != 0);
        let meanings: HashMap<_, _> = with_meaning.map(|it| (it.data, it.flags.meaning)).collect();
        let vector = it.stored.into_iter().chain([it.new]).find(|array| array.is_vector());
        // All elements get one flag, since the service reorders an array of mixed ones.
        let indexed = match vector {
            Some(vector) => vector.is_indexed(),
            None => it.is_indexed(around, new.iter().all(|new| fits_index(new.data))),
        };
        let for_all = (!it.unedited()).then_some(indexed);

        let array = slot.open(&mut self.out, ARRAY);
        for (at, (mut new, origin)) in new.into_iter().zip(origins).enumerate() {
            let (stored, base) = origin.map(|from| (stored[from], base[from])).unzip();
            if is_entity(&new) || stored.is_some() {
                let sibling = sibling.filter(|_| content(base).is_none());
                let element = Versions { stored, base, new, sibling, indexed: for_all };
                self.value(Slot::Element, element, around).map_err(|error| error.in_element(at))?;
            } else {
                new.flags.meaning = meanings.get(&new.data).copied().unwrap_or(new.flags.meaning);
                self.scalar(Slot::Element, new, before, indexed)?;
            }
        }
        array.close(&mut self.out, vector.map(|vector| vector.flags).unwrap_or_default(), &[]);
        Ok(())
    }
}
