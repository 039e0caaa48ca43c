// Written by `typed-datastore model`. It is yours to edit.
// `db.audit::<T>()` checks a model against every stored entity.
// `Json` needs the crate `serde_json`, and the feature `serde` of `typed-datastore`.

use typed_datastore::{Compressed, Entity, Json, Key, Property, Record, Undeclared, Value};

/// Modelled on all 5 entities.
#[allow(clippy::enum_variant_names)]
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, polymodel)]
pub enum Pet {
    #[datastore(rename = "AB")]
    Ab {
        #[datastore(index)]
        name: String,
    },
    #[datastore(rename = "Ab")]
    Ab2 {
        #[datastore(index)]
        name: String,
    },
    #[datastore(rename = "None")]
    NoneModel {
        #[datastore(index)]
        name: String,
    },
    Pet {
        #[datastore(index)]
        name: String,
    },
    #[datastore(rename = "big cat", extends = "Self")]
    BigCat {
        #[datastore(index)]
        is_ab: bool,
        #[datastore(index)]
        name: String,
    },
    #[datastore(fallback)]
    Unclassified {
        #[datastore(index)]
        name: String,
        #[datastore(index)]
        old: i64,
    },
}

/// Modelled on its only entity.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, kind = "String")]
pub struct StringModel {
    #[datastore(index, rename = "\"] fn main() {} //\n```\npanic!()\n```\u{202e}")]
    pub fn_main_panic: i64,
    #[datastore(index, legacy_name = ".hidden")]
    pub hidden: i64,
    #[datastore(index, rename = "9")]
    pub field_9: i64,
    #[datastore(index, rename = "Self")]
    pub self_: i64,
    #[datastore(index, rename = "_")]
    pub field: i64,
    #[datastore(index, legacy_name = "__z__.a")]
    pub z_a: i64,
    #[datastore(index, dotted)]
    pub a: StringModelA,
    #[datastore(index, dotted)]
    pub end: StringModelEnd,
    #[datastore(index)]
    pub fields: i64,
    #[datastore(index)]
    pub key: i64,
    #[datastore(index)]
    pub rest: i64,
    #[datastore(index, rename = "self")]
    pub self_2: i64,
    #[datastore(index, rename = "type")]
    pub type_: i64,
    #[datastore(index, rename = "user name")]
    pub user_name_2: i64,
    #[datastore(index, rename = "userName")]
    pub user_name_3: i64,
    #[datastore(index)]
    pub user_name: i64,
    #[datastore(index, dotted)]
    pub x: StringModelX,
    #[datastore(index, rename = "é")]
    pub field_2: i64,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct StringModelA {
    #[datastore(index, legacy_name = ".b")]
    pub b: i64,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct StringModelEnd {
    // No field can be named "". Every save keeps it.
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct StringModelX {
    // No field can be named "__y__". Every save keeps it.
}

/// Modelled on all 2 entities.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, legacy_kind = "a/b\"]", parent = Self)]
pub struct AB {
    #[datastore(index)]
    pub blob: Key<Record>,
    #[datastore(index)]
    pub next: Option<Key<AB>>,
    #[datastore(index)]
    pub other: Key<OptionModel>,
}

/// Modelled on all 2 entities.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, kind = "shapes")]
pub struct Shapes {
    #[datastore(index)]
    pub blank: Record,
    // Mixed: compressed text 50%, damaged compressed bytes 50%.
    #[datastore(unindexed)]
    pub damaged: Value,
    #[datastore(index)]
    pub deep: ShapesDeep,
    // A list in 50%.
    #[datastore(unindexed, dotted)]
    pub either: Vec<ShapesEither>,
    // Mixed: integer 50%, string 50%.
    #[datastore(index)]
    pub mixed: Vec<Value>,
    #[datastore(unindexed, dotted)]
    pub ragged: Vec<ShapesRagged>,
    #[datastore(index)]
    pub rows: Vec<ShapesRows>,
    #[datastore(unindexed)]
    pub text: Compressed<String>,
    #[datastore(unindexed)]
    pub unmarked: Compressed<Json<serde_json::Value>>,
    #[datastore(unindexed)]
    pub vector: Vec<f64>,
    // Mixed: entity 50%, integer 50%.
    #[datastore(unindexed)]
    pub was: Value,
    #[datastore(unindexed)]
    pub zip: Vec<u8>,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeep {
    #[datastore(index)]
    pub d: ShapesDeepD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepD {
    #[datastore(index)]
    pub d: ShapesDeepDD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDD {
    #[datastore(index)]
    pub d: ShapesDeepDdD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDdD {
    #[datastore(index)]
    pub d: ShapesDeepDdDD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDdDD {
    #[datastore(index)]
    pub d: ShapesDeepDdDdD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDdDdD {
    #[datastore(index)]
    pub d: ShapesDeepDdDdDD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDdDdDD {
    #[datastore(index)]
    pub d: ShapesDeepDdDdDdD,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesDeepDdDdDdD {
    #[datastore(index)]
    pub d: Record,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesEither {
    #[datastore(unindexed)]
    pub name: Option<String>,
    // A list in 50%.
    #[datastore(unindexed)]
    pub tags: Vec<String>,
    #[datastore(rest)]
    pub rest: Undeclared,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesRagged {
    #[datastore(unindexed)]
    pub a: i64,
    // Missing in 50%.
    #[datastore(unindexed)]
    pub b: Option<String>,
    #[datastore(rest)]
    pub rest: Undeclared,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct ShapesRows {
    #[datastore(index)]
    pub rest: i64,
    #[datastore(rest)]
    pub rest_2: Undeclared,
}

/// Only its keys are used here.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, kind = "Option")]
pub struct OptionModel {}
