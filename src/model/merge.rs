//! Merges an edited value into the bytes that it was read from, so that nothing is lost.
//!
//! It is a three-way merge of encoded entities: `stored` is what the service sent, `base` is the
//! model's own encoding of that, and `new` is its encoding of the edited value. So what is in
//! `stored` but not in `base` is undeclared, and what differs from `base` to `new` was edited.

use std::mem::discriminant;

use super::limits::fits_index;
use super::raw::{self, ARRAY, Data, ENTITY, ENTITY_KEY, Flags, Raw, Slot, meaning, note};
use super::wire::Put;
use super::{ValueError, dotted, lineage, names};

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
}

/// What the enclosing entities mean for a value's index.
#[derive(Clone, Copy, Default)]
struct Around {
    /// One of them was excluded, so nothing here was indexed, whatever its own flag says.
    was_hidden: bool,
    /// That one is indexed now, so what it hid needs flags of its own.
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
            Some(before) => !around.was_hidden && before.is_indexed(),
            None => around.inherit_index,
        }
    }

    /// Whether an edited value is indexed, given whether it fits an index.
    fn is_indexed(&self, around: Around, fits: bool) -> bool {
        self.new.is_indexed()
            || (fits && self.new.notes & note::UNINDEXED == 0 && self.was_indexed(around))
    }
}

/// An entity's properties by name, and which of them are accounted for.
pub(super) struct Properties<'a>(Vec<(&'a [u8], &'a [u8], bool)>);

impl<'a> Properties<'a> {
    pub(super) fn of(entity: &'a [u8]) -> Result<Self, ValueError> {
        let mut all = Vec::with_capacity(if entity.is_empty() { 0 } else { 16 });
        for property in raw::properties(entity) {
            all.push(property.map(|(name, value)| (name, value, false))?);
        }
        // By length first, which settles most comparisons without looking at the bytes.
        all.sort_unstable_by_key(|&(name, ..)| (name.len(), name));
        Ok(Self(all))
    }

    fn take(&mut self, name: &[u8]) -> Result<Option<Raw<'a>>, ValueError> {
        let found = self.0.binary_search_by_key(&(name.len(), name), |it| (it.0.len(), it.0));
        let Ok(at) = found else { return Ok(None) };
        self.0[at].2 = true;
        Ok(Some(Raw::parse(self.0[at].1)?))
    }

    pub(super) fn rest(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.0.iter().filter(|(.., taken)| !taken).map(|&(name, value, _)| (name, value))
    }
}

/// The stored properties that one field was read from.
pub(super) struct Source<'a> {
    pub(super) value: Option<Raw<'a>>,
    pub(super) gathered: Option<dotted::Gathered<'a>>,
    /// The properties behind `gathered`, with the field's own if it has one.
    group: Vec<(&'a [u8], &'a [u8])>,
    pub(super) renamed: bool,
}

impl<'a> Source<'a> {
    /// Finds them as the reader does, and takes them out of `stored`.
    pub(super) fn take(
        stored: &mut Properties<'a>,
        entity: &[u8],
        name: &'a [u8],
        field: Raw<'a>,
    ) -> Result<Self, ValueError> {
        let value = stored.take(name)?;
        let mut source = Self { value, gathered: None, group: Vec::new(), renamed: false };
        for alias in field.aliases() {
            if let Some(older) = stored.take(alias)? {
                (source.value, source.renamed) = (Some(older), true);
            }
        }
        if field.notes & note::EMBEDDED != 0 {
            let names: Vec<_> = [name].into_iter().chain(field.aliases()).collect();
            let list = field.notes & note::LIST != 0;
            source.gathered = dotted::gather(entity, names.into_iter().rev(), source.value, list)?;
        }
        if let Some(gathered) = &source.gathered {
            source.renamed |= gathered.field != name;
            source.group.extend(value.map(|value| (name, value.bytes)));
            for (member, value, taken) in &mut stored.0 {
                if dotted::member(member, gathered.field).is_some() {
                    *taken = true;
                    source.group.push((member, value));
                }
            }
        }
        Ok(source)
    }
}

impl Merge {
    fn entity(
        &mut self,
        stored_bytes: &[u8],
        base: &[u8],
        new: &[u8],
        sibling: &[u8],
        around: Around,
    ) -> Result<(), ValueError> {
        let mut stored = Properties::of(stored_bytes)?;
        let (mut base, mut sibling) = (Properties::of(base)?, Properties::of(sibling)?);
        for property in raw::properties(new) {
            let (name, new) = property?;
            let (new, base) = (Raw::parse(new)?, base.take(name)?);
            let source = Source::take(&mut stored, stored_bytes, name, base.unwrap_or(new))?;
            let versions =
                Versions { stored: source.value, base, new, sibling: sibling.take(name)? };
            self.property(name, &source, versions, around)
                .map_err(|error| error.in_property(name))?;
        }
        for (name, removed) in base.rest() {
            Source::take(&mut stored, stored_bytes, name, Raw::parse(removed)?)?;
            self.changes += 1;
        }
        stored.rest().try_for_each(|(name, value)| self.keep(Slot::Property(name), value, around))
    }

    fn property(
        &mut self,
        name: &[u8],
        source: &Source<'_>,
        versions: Versions<'_>,
        around: Around,
    ) -> Result<(), ValueError> {
        let gathered = source.gathered.as_ref().map(dotted::Gathered::value).transpose()?;
        let versions = Versions { stored: gathered.or(versions.stored), ..versions };
        if versions.stored.is_none() {
            if self.additions == Additions::None && versions.unedited() {
                return Ok(());
            }
            if versions.new.notes & note::LEGACY_NAME != 0 && versions.sibling.is_none() {
                names::property(&String::from_utf8_lossy(name)).map_err(ValueError::custom)?;
            }
        }
        let (start, changes) = (self.out.len(), self.changes);
        self.changes += usize::from(source.renamed);
        self.value(Slot::Property(name), versions, around)?;

        // A struct stays in the form in which it is stored, whichever the field asks for.
        let is_blank = |stored: Raw<'_>| matches!(stored.data, Data::Null | Data::Array([]));
        let asks = versions.new.notes & note::DOTTED != 0 && versions.stored.is_none_or(is_blank);
        if gathered.is_none() && !asks {
            return Ok(());
        }
        let merged = self.out.split_off(start);
        if gathered.is_some() && self.changes == changes {
            let mut group = source.group.iter();
            return group
                .try_for_each(|(name, value)| self.keep(Slot::Property(name), value, around));
        }
        raw::find(&merged, name)?
            .map_or(Ok(()), |value| dotted::scatter(&mut self.out, name, value))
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
        let kept = it.stored.filter(|_| it.unedited());
        if let Some(stored) = kept
            && !self.may_gain(stored, it.new, around)
        {
            return self.keep(slot, stored.bytes, around);
        }
        let (start, changes) = (self.out.len(), self.changes);
        match it.new.data {
            Data::Entity(new) => self.embedded(slot, it, new, around)?,
            Data::Array(_) => self.array(slot, it, around)?,
            data => self.scalar(slot, it.new, it.stored, it.is_indexed(around, fits_index(data))),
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
        let is_entity = |value: &Raw<'_>| matches!(value.data, Data::Entity(_));
        let gains_index = |stored: &[Raw<'_>], new: &[Raw<'_>]| {
            new.iter().all(|new| !new.flags.excluded && fits_index(new.data))
                && (around.was_hidden || stored.iter().any(|stored| stored.flags.excluded))
        };
        match (self.additions, stored.data, new.data) {
            (Additions::None, ..) | (_, _, Data::Array([])) => false,
            (Additions::Defaults, Data::Null, new) if new != Data::Null => true,
            (_, Data::Null, _) => new.is_indexed() && (around.was_hidden || stored.flags.excluded),
            (_, _, Data::Entity(_)) => true,
            (_, _, Data::Array(_)) => match (stored.as_list(), new.as_list()) {
                (Ok(stored), Ok(new)) => new.iter().any(is_entity) || gains_index(&stored, &new),
                _ => false,
            },
            _ => gains_index(&[stored], &[new]),
        }
    }

    /// Writes a new scalar. A meaning carries over unless it described the old content or form.
    fn scalar(&mut self, slot: Slot<'_>, new: Raw<'_>, before: Option<Raw<'_>>, indexed: bool) {
        let alike = before.filter(|before| {
            new.flags.meaning == 0
                && discriminant(&before.data) == discriminant(&new.data)
                && before.flags.excluded != indexed
                && !matches!(before.flags.meaning, meaning::ZLIB | meaning::PROJECTED)
        });
        let meaning = alike.unwrap_or(new).flags.meaning;
        slot.put(&mut self.out, new.data, Flags { meaning, excluded: !indexed }, &[]);
        self.changes += 1;
    }

    fn embedded(
        &mut self,
        slot: Slot<'_>,
        it: Versions<'_>,
        new: &[u8],
        around: Around,
    ) -> Result<(), ValueError> {
        fn content(value: Option<Raw<'_>>) -> Option<&[u8]> {
            if let Data::Entity(entity) = value?.data { Some(entity) } else { None }
        }
        let was_indexed = it.was_indexed(around);
        let indexed = it.is_indexed(around, true) || (it.unedited() && was_indexed);
        let stored = content(it.stored);
        let was_hidden = !was_indexed && stored.or(content(it.sibling)).is_some();
        let inside = Around {
            was_hidden,
            unhidden: was_hidden && indexed,
            inherit_index: indexed && !it.new.is_indexed(),
        };
        self.changes += usize::from(indexed != was_indexed);

        let entity = slot.open(&mut self.out, ENTITY);
        if let Some(key) = raw::key_of(stored.unwrap_or_default())? {
            self.out.put_bytes(ENTITY_KEY, key);
        }
        // Where nothing was stored, `base` is only a default, and all of `new` is to be written.
        let base = stored.and(content(it.base)).unwrap_or_default();
        let sibling = content(it.sibling).unwrap_or_default();
        self.entity(stored.unwrap_or_default(), base, new, sibling, inside)?;
        let meaning = stored.and(it.stored).map_or(0, |stored| stored.flags.meaning);
        entity.close(&mut self.out, Flags { meaning, excluded: !indexed }, &[]);
        Ok(())
    }

    fn array(
        &mut self,
        slot: Slot<'_>,
        it: Versions<'_>,
        around: Around,
    ) -> Result<(), ValueError> {
        fn list(value: Option<Raw<'_>>) -> Result<Vec<Raw<'_>>, ValueError> {
            Ok(value.map_or(Ok(Vec::new()), Raw::as_list)?)
        }
        let is_entity = |value: &Raw<'_>| matches!(value.data, Data::Entity(_));
        let (stored, base, new) = (list(it.stored)?, list(it.base)?, it.new.as_list()?);
        let origins = match it.base {
            Some(_) if stored.len() == base.len() && stored.iter().any(is_entity) => {
                lineage::trace(&stored, &base, &new)?
            }
            Some(base) if it.stored.is_some_and(|stored| lineage::has_undeclared(stored, base)) => {
                return Err(ValueError::custom("its type dropped elements when it was read"));
            }
            _ => vec![None; new.len()],
        };
        let siblings = if stored.is_empty() { list(it.sibling)? } else { stored.clone() };
        let sibling = siblings.iter().copied().find(is_entity);
        let same_meaning = stored.windows(2).all(|it| it[0].flags.meaning == it[1].flags.meaning);
        let before = stored.first().copied().filter(|_| same_meaning);
        // All scalars get one flag, since the service reorders an array of mixed ones.
        let indexed = it.is_indexed(around, new.iter().all(|new| fits_index(new.data)));
        let inside = Around { inherit_index: indexed, ..around };

        let array = slot.open(&mut self.out, ARRAY);
        for (at, (&new, origin)) in new.iter().zip(origins).enumerate() {
            let (stored, base) = origin.map(|from| (stored[from], base[from])).unzip();
            if is_entity(&new) || stored.is_some() {
                let sibling = sibling.filter(|_| stored.is_none());
                self.value(Slot::Element, Versions { stored, base, new, sibling }, inside)
                    .map_err(|error| error.in_element(at))?;
            } else {
                self.scalar(Slot::Element, new, before, indexed);
            }
        }
        // Only a vector has flags on the array itself.
        let vector = it.stored.filter(|stored| matches!(stored.data, Data::Array(_)));
        array.close(&mut self.out, vector.map(|stored| stored.flags).unwrap_or_default(), &[]);
        Ok(())
    }
}
