//! Merges an edited value into the bytes that it was read from, so that nothing is lost.
//!
//! It is a three-way merge of encoded entities: `stored` is what the service sent, `base` is the
//! model's own encoding of that, and `new` is its encoding of the edited value. So what is in
//! `stored` but not in `base` is undeclared, and what differs from `base` to `new` was edited.

use std::borrow::Cow;
use std::mem::discriminant;

use foldhash::HashMap;

use super::origins::{Encodings, Origin, Origins};
use super::precedent::Precedent;
use super::spelling::is_misspelt;
use super::stored_fields::{
    PropertiesInStep, StoredField, StoredProperties, embedded_entity, may_hold_undeclared,
};
use crate::model::codec::json::JsonTypes;
use crate::model::codec::{aliases, dotted};
use crate::model::limits::fits_index;
use crate::model::types::compressed::deflate;
use crate::model::{ValueError, names};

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
    /// Those, and an indexed value in the field's own type and spelling, where it is stored in another.
    Types,
}

/// The merged properties, and whether they differ from those stored.
pub(super) fn merge(
    encodings: Encodings<'_>,
    additions: Additions,
) -> Result<(Vec<u8>, bool), ValueError> {
    let Encodings { stored, base, new, json_types } = encodings;
    let origins = &Origins::find(encodings)?;
    let out = Vec::with_capacity(stored.len().max(new.len()) + 64);
    let mut merge = ThreeWayMerge { out, origins, json_types, additions, changes: 0 };
    merge.entity(stored, base, new, None, Enclosing::default())?;
    Ok((merge.out, merge.changes > 0))
}

struct ThreeWayMerge<'m> {
    out: Vec<u8>,
    origins: &'m Origins<'m>,
    json_types: &'m JsonTypes,
    additions: Additions,
    changes: usize,
}

/// One value in its three versions.
#[derive(Clone, Copy)]
struct ValueVersions<'a> {
    stored: Option<Raw<'a>>,
    base: Option<Raw<'a>>,
    new: Raw<'a>,
    /// For a value that is new in its place, or lies in one that is: how others were stored there.
    /// It is indexed as they were.
    precedent: Option<&'a Precedent>,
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
    /// One of them is excluded from indexes as it is written.
    excluded: bool,
}

impl Enclosing {
    /// For a value that brings its stored bytes from `origin`.
    fn for_value_from(self, origin: &Origin<'_>) -> Self {
        Self { newly_indexed: origin.was_hidden && !self.excluded, ..self }
    }
}

impl ValueVersions<'_> {
    fn unedited(&self) -> bool {
        self.base.is_some_and(|base| base.bytes == self.new.bytes)
    }

    fn was_indexed(&self, enclosing: Enclosing) -> bool {
        match self.stored.map(Raw::is_indexed).or(self.precedent.map(|it| it.indexed)) {
            Some(indexed) => !enclosing.newly_indexed && indexed,
            None => enclosing.inherit_index,
        }
    }

    /// Whether it was stored elsewhere, and has moved to where values were indexed.
    fn moved_to_index(&self) -> bool {
        self.stored.is_some() && self.precedent.is_some_and(|precedent| precedent.indexed)
    }

    /// Whether the value is indexed once it is rewritten, given whether it fits an index.
    fn is_indexed(&self, enclosing: Enclosing, fits: bool) -> bool {
        // `unindexed` removes a stored index, unless the value holds undeclared properties, which
        // other code may be querying.
        let may_stay = || self.new.notes & note::UNINDEXED == 0 || self.has_undeclared();
        self.indexed.unwrap_or_else(|| {
            let had_index = self.was_indexed(enclosing) || self.moved_to_index();
            self.new.is_indexed() || (fits && had_index && may_stay())
        })
    }

    fn has_undeclared(&self) -> bool {
        let both = self.stored.zip(self.base).filter(|_| !self.new.is_blank());
        both.is_some_and(|(stored, base)| may_hold_undeclared(stored, base))
    }

    /// The stored embedded entity, also where it was read from a serialized one.
    fn stored_entity(&self) -> Result<Option<Cow<'_, [u8]>>, ValueError> {
        match self.stored {
            Some(stored) if entity_bytes(self.base).is_some() => embedded_entity(stored),
            stored => Ok(entity_bytes(stored).map(Cow::Borrowed)),
        }
    }

    /// How the stored value was indexed, unless a precedent has come with this one.
    fn own_precedent(&self) -> Result<Option<Precedent>, ValueError> {
        let stored = self.stored.filter(|_| self.precedent.is_none());
        stored.map(|stored| Precedent::of(stored, self.base)).transpose()
    }
}

fn entity_bytes(value: Option<Raw<'_>>) -> Option<&[u8]> {
    if let Data::Entity(entity) = value?.data { Some(entity) } else { None }
}

fn is_entity(value: &Raw<'_>) -> bool {
    matches!(value.data, Data::Entity(_))
}

/// Whether the index would hold `new`, or one of its elements, as another type or value than it does `stored`.
fn has_other_type(stored: Raw<'_>, new: Raw<'_>) -> bool {
    let (Ok(stored), Ok(new)) = (stored.as_list(), new.as_list()) else { return false };
    stored.iter().zip(new).any(|(stored, new)| {
        let is_far_time = stored.flags.meaning == meaning::FAR_TIME;
        let differs =
            discriminant(&stored.data) != discriminant(&new.data) || is_misspelt(*stored, new);
        !new.flags.excluded && !is_far_time && differs
    })
}

fn list(value: Option<Raw<'_>>) -> Result<Vec<Raw<'_>>, ValueError> {
    Ok(value.map_or(Ok(Vec::new()), Raw::as_list)?)
}

impl ThreeWayMerge<'_> {
    fn entity(
        &mut self,
        stored: &[u8],
        base: &[u8],
        new: &[u8],
        precedent: Option<&Precedent>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        let stored_entity = stored;
        let mut stored = StoredProperties::of(stored)?;
        let mut base = PropertiesInStep::of(base);

        for property in raw::properties(new) {
            let (name, new) = property?;
            let base = base.take(name)?;
            // Most fields are unedited, and are stored just as the model writes them.
            if base == Some(new)
                && precedent.is_none()
                && !enclosing.newly_indexed
                && stored.take_if_same(name, new)
            {
                Slot::Property(name).copy(&mut self.out, new);
                continue;
            }
            let mut new = Raw::parse(new)?;
            let base = base.map(Raw::parse).transpose()?;
            let stored_field = stored.take_field(name, base.unwrap_or(new))?;
            if new.notes & note::UNDECLARED != 0 {
                let unedited = base.is_some_and(|base| base.bytes == new.bytes);
                self.rest_property(name, stored_field.plain.filter(|_| unedited), new, enclosing)?;
                continue;
            }
            let precedent = precedent.and_then(|precedent| precedent.member(name));
            if precedent.is_some_and(|precedent| precedent.dotted) {
                new.notes |= note::DOTTED;
            }
            let stored = stored_field.value()?;
            let versions = ValueVersions { stored, base, new, precedent, indexed: None };
            let start = self.out.len();
            self.property(name, &stored_field, versions, enclosing)
                .map_err(|error| error.in_property(name))?;
            if stored_field.has_aliases {
                self.old_names(start, name, base.unwrap_or(new), stored_entity)?;
            }
        }
        stored.require_taken_once()?;
        for (name, removed) in base.rest()? {
            stored.take_field(name, Raw::parse(removed)?)?;
            self.changes += 1;
        }
        self.keep_all(stored.rest(), enclosing)
    }

    /// Repeats under its aliases the field that was just written from `start` on.
    fn old_names(
        &mut self,
        start: usize,
        name: &[u8],
        field: Raw<'_>,
        stored: &[u8],
    ) -> Result<(), ValueError> {
        aliases::repeat(&mut self.out, start, name, field.aliases())?;
        for alias in field.aliases() {
            let is_lacking =
                self.out.len() > start && aliases::stored_under(stored, alias)?.is_empty();
            self.changes += usize::from(is_lacking);
        }
        Ok(())
    }

    /// Writes a property from a `rest` field. `stored` is what it was read from, if it is still there.
    fn rest_property(
        &mut self,
        name: &[u8],
        stored: Option<Raw<'_>>,
        new: Raw<'_>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        if let Some(stored) = stored {
            return self.keep(Slot::Property(name), stored.bytes, enclosing);
        }
        Slot::Property(name).copy(&mut self.out, new.without_undeclared_note());
        self.changes += 1;
        Ok(())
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
            if versions.new.notes & note::LEGACY_NAME != 0 && versions.precedent.is_none() {
                names::property(&String::from_utf8_lossy(name)).map_err(ValueError::custom)?;
            }
        }
        let start = self.out.len();
        let changes = self.changes;
        self.changes += usize::from(stored_field.renamed);
        match self.origins.of(versions.new)?.filter(|origin| origin.moved) {
            Some(origin) => {
                let own = versions.own_precedent()?;
                let precedent = versions.precedent.or(own.as_ref());
                let moved = ValueVersions {
                    stored: origin.stored,
                    base: Some(origin.base),
                    precedent,
                    ..versions
                };
                self.value(Slot::Property(name), moved, enclosing.for_value_from(&origin))?;
                self.changes += 1;
            }
            None => self.value(Slot::Property(name), versions, enclosing)?,
        }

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
        let has_right_flag = |stored: &Raw<'_>| {
            let excluded = stored.flags.excluded || enclosing.newly_indexed;
            let holds_values = matches!(stored.data, Data::Entity(_) | Data::Array(_));
            let may_lack_index = versions.moved_to_index() && (excluded || holds_values);
            versions.indexed != Some(excluded) && !may_lack_index
        };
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
            _ if versions.new.notes & note::JSON != 0 => self.json(slot, versions, enclosing)?,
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
            (Additions::Defaults | Additions::Types, Data::Null, new) if new != Data::Null => true,
            (Additions::Types, ..) if has_other_type(stored, new) => true,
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

    fn json(
        &mut self,
        slot: Slot<'_>,
        versions: ValueVersions<'_>,
        enclosing: Enclosing,
    ) -> Result<(), ValueError> {
        // An unedited one is rewritten only to change its index.
        if let Some(stored) =
            versions.stored.filter(|it| versions.unedited() && it.data != Data::Null)
        {
            return self.scalar(
                slot,
                stored,
                None,
                versions.is_indexed(enclosing, fits_index(stored.data)),
            );
        }
        let merged = match self.origins.json(versions.new, self.json_types)? {
            Some(text) if versions.new.flags.meaning == meaning::ZLIB => Some(deflate(&text)?),
            text => text,
        };
        let new =
            Raw { data: merged.as_deref().map_or(versions.new.data, Data::Blob), ..versions.new };
        self.scalar(
            slot,
            new,
            versions.stored,
            versions.is_indexed(enclosing, fits_index(new.data)),
        )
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
        let has_precedent = versions.precedent.is_some_and(|it| it.members.is_some());
        let inside = Enclosing {
            newly_indexed: indexed && !was_indexed && (stored.is_some() || has_precedent),
            inherit_index: indexed && !versions.new.is_indexed(),
            excluded: enclosing.excluded || !indexed,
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
        self.entity(stored, base, new, versions.precedent, inside)?;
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
        if stored.len() != base.len() && versions.has_undeclared() {
            return Err(ValueError::custom("its type dropped elements when it was read"));
        }
        let holds_structs = new.iter().any(|it| is_entity(it) || it.notes & note::JSON != 0);
        let is_in_step = holds_structs && versions.unedited() && stored.len() == base.len();
        let own = if holds_structs && !is_in_step { versions.own_precedent()? } else { None };
        let inherited = versions.precedent.and_then(|it| it.element.as_deref());
        let for_newcomers = inherited.or(own.as_ref().and_then(|it| it.element.as_deref()));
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
        let index_for_all =
            (!versions.unedited() || versions.precedent.is_some()).then_some(indexed);

        let origins = self.origins;
        let array = slot.open(&mut self.out, ARRAY);
        for (at, mut new) in new.into_iter().enumerate() {
            let mut element = ValueVersions {
                stored: None,
                base: None,
                new,
                precedent: inherited,
                indexed: index_for_all,
            };
            let mut enclosing = enclosing;
            if is_in_step {
                element.stored = stored.get(at).copied();
                element.base = base.get(at).copied();
            } else if let Some(origin) = origins.of(new)? {
                element.stored = origin.stored;
                element.base = Some(origin.base);
                element.precedent = if origin.moved { for_newcomers } else { inherited };
                enclosing = enclosing.for_value_from(&origin);
            } else {
                element.precedent = for_newcomers;
            }
            if is_entity(&new) || new.notes & note::JSON != 0 || element.stored.is_some() {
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
