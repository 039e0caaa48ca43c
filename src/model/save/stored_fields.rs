//! Finds the stored properties that a field was read from, for the merge.

use crate::model::ValueError;
use crate::model::codec::dotted;
use crate::wire::raw::{self, Raw, note};

/// An entity's properties by name, each with the number of fields that have taken it.
pub(crate) struct Properties<'a> {
    entity: &'a [u8],
    sorted: Vec<(&'a [u8], &'a [u8], usize)>,
}

/// The stored properties behind one field.
pub(crate) struct StoredField<'a> {
    /// The one with the field's name, or with an alias.
    pub plain: Option<Raw<'a>>,
    /// Those with dotted names below the field's.
    pub members: Vec<(&'a [u8], &'a [u8])>,
    /// What the members stand for, if the field was read from them.
    gathered: Option<dotted::Gathered<'a>>,
    pub renamed: bool,
}

impl<'a> Properties<'a> {
    pub fn of(entity: &'a [u8]) -> Result<Self, ValueError> {
        let mut sorted = Vec::with_capacity(if entity.is_empty() { 0 } else { 16 });
        for property in raw::properties(entity) {
            sorted.push(property.map(|(name, value)| (name, value, 0))?);
        }
        // By length first, which settles most comparisons without looking at the bytes.
        sorted.sort_unstable_by_key(|&(name, ..)| (name.len(), name));
        Ok(Self { entity, sorted })
    }

    pub fn take(&mut self, name: &[u8]) -> Result<Option<Raw<'a>>, ValueError> {
        let found = self.sorted.binary_search_by_key(&(name.len(), name), |it| (it.0.len(), it.0));
        let Ok(at) = found else { return Ok(None) };
        self.sorted[at].2 += 1;
        Ok(Some(Raw::parse(self.sorted[at].1)?))
    }

    /// Takes all that belongs to `field`, and chooses among it as the reader does.
    pub fn take_field(
        &mut self,
        name: &'a [u8],
        field: Raw<'a>,
    ) -> Result<StoredField<'a>, ValueError> {
        let plain = self.take(name)?;
        let mut source = StoredField { plain, members: Vec::new(), gathered: None, renamed: false };
        if self.sorted.is_empty() {
            return Ok(source);
        }
        for alias in field.aliases() {
            if let Some(older) = self.take(alias)? {
                (source.plain, source.renamed) = (Some(older), true);
            }
        }
        if field.notes & note::EMBEDDED == 0 {
            return Ok(source);
        }
        let names = || [name].into_iter().chain(field.aliases());
        for (member, value, takers) in self.sorted.iter_mut().filter(|it| it.0.contains(&b'.')) {
            if names().any(|name| dotted::member(member, name).is_some()) {
                *takers += 1;
                source.members.push((member, value));
            }
        }
        if !source.members.is_empty() {
            let oldest_first = Vec::from_iter(names()).into_iter().rev();
            let list = field.notes & note::LIST != 0;
            source.gathered = dotted::gather(self.entity, oldest_first, source.plain, list)?;
            source.renamed |= source.gathered.as_ref().is_some_and(|it| it.field != name);
        }
        Ok(source)
    }

    /// Refuses a property that two fields would write, since one edit would undo the other.
    pub fn require_one_taker(&self) -> Result<(), ValueError> {
        let Some((name, ..)) = self.sorted.iter().find(|it| it.2 > 1) else { return Ok(()) };
        Err(ValueError::custom("both a struct and a field of its own declare it").in_property(name))
    }

    pub fn rest(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.sorted.iter().filter(|it| it.2 == 0).map(|&(name, value, _)| (name, value))
    }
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
