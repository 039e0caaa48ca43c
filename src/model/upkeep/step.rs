//! One name in a property's path, as a catalog stores it.

use typed_datastore_derive::Property;

#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) struct Step {
    pub name: String,
    pub missing: Missing,
    /// A `Value` message, for [`Missing::Constant`].
    pub constant: Vec<u8>,
    pub nulls: Nulls,
    /// If only some variants of an enum have the property: the tag, and their names.
    pub tag: Option<String>,
    pub variants: Vec<String>,
    /// Those whose entities may lack it. One that is in both lists is gaining it.
    pub other_variants: Vec<String>,
}

/// What a writer does that has no value for a property.
#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) enum Missing {
    /// Nothing, since it then has no index entries.
    Leave,
    Constant,
    /// It cannot write, since no value is known.
    Refuse,
    /// The same, but `before_write` may make the value from any other. So a model that lacks the
    /// field cannot change an entity that has it either.
    Computed,
    /// The step is no one property, but stands for each value of a map.
    Each,
}

/// Whether a property can hold null. A model with a `default` reads that as the default, so its
/// queries must know.
#[derive(Property, Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nulls {
    Refused,
    /// Queries expect them, and writers do not write them yet.
    Announced,
    Allowed,
}

impl Step {
    /// Has a writer refused that has no value for it.
    pub fn require(&mut self, missing: Missing) {
        self.missing = missing;
        self.constant.clear();
    }

    pub fn is_required(&self) -> bool {
        matches!(self.missing, Missing::Refuse | Missing::Computed)
    }
}

/// In these methods the step is the catalog's, and `own` is a model's for the same property.
impl Step {
    fn is_in(&self, variant: &String) -> bool {
        self.tag.is_none() || self.variants.contains(variant)
    }

    /// Whether the model has the property in a variant whose entities may lack it.
    pub fn lacks_variant_of(&self, own: &Self) -> bool {
        self.other_variants.iter().any(|variant| own.is_in(variant))
    }

    /// Whether the index holds it for a variant in which the model lacks it.
    pub fn has_variant_beyond(&self, own: &Self) -> bool {
        own.other_variants.iter().any(|variant| self.variants.contains(variant))
    }

    /// Whether the model writes nulls that other models' queries do not yet expect.
    pub fn lacks_nulls_of(&self, own: &Self) -> bool {
        own.nulls == Nulls::Allowed && self.nulls != Nulls::Allowed
    }

    pub fn has_news(&self) -> bool {
        self.nulls == Nulls::Announced || self.other_variants.iter().any(|it| self.is_in(it))
    }

    /// Tells queries of the model's nulls, and writers of its variants.
    pub fn announce(&mut self, own: &Self) {
        if self.lacks_nulls_of(own) {
            self.nulls = Nulls::Announced;
        }
        if self.lacks_variant_of(own) {
            let is_gained = |it: &&String| own.is_in(it) && !self.variants.contains(it);
            let gained = Vec::from_iter(self.other_variants.iter().filter(is_gained).cloned());
            self.variants.extend(gained);
            self.missing = own.missing.clone();
            self.constant = own.constant.clone();
        }
    }

    /// For when every entity has been brought up to the model.
    pub fn complete(&mut self, own: Self) {
        let mut completed = Self { nulls: self.nulls, ..own };
        if completed.nulls == Nulls::Announced {
            completed.nulls = Nulls::Allowed;
        }
        // Older models may still lack the property in some variants, and must go on adding it there.
        if completed.tag.is_none() {
            completed.tag = self.tag.take();
            completed.variants = std::mem::take(&mut self.variants);
        }
        *self = completed;
    }
}
