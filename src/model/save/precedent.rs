//! How the values in one place were stored, for a value that is new there to follow.

use foldhash::HashMap;

use super::stored_fields::StoredProperties;
use crate::model::ValueError;
use crate::model::codec::read::MAX_DEPTH;
use crate::wire::raw::{self, Data, Raw};

/// The indexes and forms of a stored value. It is parsed once, however many values follow it.
#[derive(Default)]
pub(super) struct Precedent {
    pub indexed: bool,
    pub dotted: bool,
    /// Those of an embedded entity.
    pub members: Option<HashMap<Vec<u8>, Precedent>>,
    /// That of a list's first embedded entity.
    pub element: Option<Box<Precedent>>,
}

impl Precedent {
    /// `base` is the model's encoding of `stored`, which tells aliases and dotted names.
    pub fn of(stored: Raw<'_>, base: Option<Raw<'_>>) -> Result<Self, ValueError> {
        Self::up_to(MAX_DEPTH, stored, base)
    }

    pub fn member(&self, name: &[u8]) -> Option<&Self> {
        self.members.as_ref()?.get(name)
    }

    fn up_to(depth: u8, stored: Raw<'_>, base: Option<Raw<'_>>) -> Result<Self, ValueError> {
        let mut precedent = Self { indexed: stored.is_indexed(), ..Self::default() };
        let Some(depth) = depth.checked_sub(1) else { return Ok(precedent) };
        if let Data::Entity(entity) = stored.data {
            let declared = match base.map(|base| base.data) {
                Some(Data::Entity(declared)) => declared,
                _ => &[],
            };
            precedent.members = Some(Self::members_of(depth, entity, declared)?);
        }
        // A single struct also reads as a list of one.
        let base = base.filter(|base| matches!(base.data, Data::Array(_)));
        if base.is_some() || matches!(stored.data, Data::Array(_)) {
            let mut elements = stored.as_list()?.into_iter().enumerate();
            if let Some((at, first)) = elements.find(|(_, it)| matches!(it.data, Data::Entity(_))) {
                let base = base.map(Raw::as_list).transpose()?.and_then(|it| it.get(at).copied());
                precedent.element = Some(Box::new(Self::up_to(depth, first, base)?));
            }
        }
        Ok(precedent)
    }

    fn members_of(
        depth: u8,
        entity: &[u8],
        declared: &[u8],
    ) -> Result<HashMap<Vec<u8>, Self>, ValueError> {
        let mut stored = StoredProperties::of(entity)?;
        let mut members = HashMap::default();
        for property in raw::properties(declared) {
            let (name, base) = property?;
            let base = Raw::parse(base)?;
            let field = stored.take_field(name, base)?;
            if let Some(value) = field.value()? {
                let member = Self::up_to(depth, value, Some(base))?;
                members.insert(name.to_vec(), Self { dotted: field.is_dotted(), ..member });
            }
        }
        // Another variant may declare these.
        for (name, value) in stored.rest() {
            members.insert(name.to_vec(), Self::up_to(depth, Raw::parse(value)?, None)?);
        }
        Ok(members)
    }
}
