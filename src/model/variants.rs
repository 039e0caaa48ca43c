//! What the codec and the planner know of an enum.

use super::entity::FieldInfo;
use super::{Property, ValueError, ValueReader};

/// The variants of an enum, in the order in which they are declared.
#[doc(hidden)]
#[derive(Debug)]
pub struct Variants {
    /// The name under which each is stored.
    pub names: &'static [&'static str],
    /// Their discriminants, by which Rust orders them.
    pub ranks: &'static [i64],
    /// The one that stands for every name that is not listed.
    pub fallback: Option<usize>,
}

/// Says that only some variants of an enum have a field.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct OnlyIn {
    /// The property that names the variant.
    pub tag: &'static FieldInfo,
    pub variants: &'static Variants,
    /// The positions of the variants that have the field.
    pub owners: &'static [usize],
}

impl Variants {
    /// The variant that `name` reads as.
    pub(crate) fn position(&self, name: &[u8]) -> Option<usize> {
        self.listed(name).or(self.fallback)
    }

    pub(crate) fn listed(&self, name: &[u8]) -> Option<usize> {
        self.names.iter().position(|known| known.as_bytes() == name)
    }

    /// Reads a variant's name.
    pub fn by_name(&self, value: ValueReader<'_>) -> Result<usize, ValueError> {
        self.position(&value.bytes("a string")?).ok_or_else(|| self.unknown())
    }

    /// Reads a variant's discriminant.
    pub fn by_rank(&self, value: ValueReader<'_>) -> Result<usize, ValueError> {
        let rank = i64::read(value)?;
        self.ranks.iter().position(|known| *known == rank).ok_or_else(|| {
            ValueError::custom(format!("wanted one of {:?}, found another number", self.ranks))
        })
    }

    #[cold]
    pub(crate) fn unknown(&self) -> ValueError {
        ValueError::custom(format!(
            "wanted one of {:?}, found another name: add that variant, or mark one as the `fallback`",
            self.names
        ))
    }
}

impl OnlyIn {
    /// The names of the variants that lack the field.
    pub(crate) fn others(&self) -> impl Iterator<Item = &'static str> {
        let owners = self.owners;
        let names = self.variants.names.iter().enumerate();
        names.filter(move |(at, _)| !owners.contains(at)).map(|(_, name)| *name)
    }
}
