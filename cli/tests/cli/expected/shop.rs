// Written by `typed-datastore model`. It is yours to edit.
// `db.audit::<T>()` checks a model against every stored entity.
// `Json` needs the crate `serde_json`, and the feature `serde` of `typed-datastore`.

use std::time::SystemTime;

use typed_datastore::{Compressed, Entity, Json, Key, Property, Undeclared, Value};

/// Modelled on all 4 entities.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct Customer {
    #[datastore(index, dotted)]
    pub address: CustomerAddress,
    #[datastore(index, rename = "fullName")]
    pub full_name: String,
    #[datastore(index)]
    pub joined: SystemTime,
    // Missing in 25%.
    #[datastore(unindexed)]
    pub notes: Option<Compressed<String>>,
    #[datastore(unindexed)]
    pub settings: Json<serde_json::Value>,
    #[datastore(index)]
    pub tags: Vec<String>,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct CustomerAddress {
    #[datastore(index)]
    pub city: String,
    // Mixed: string 75%, integer 25%.
    #[datastore(index)]
    pub zip: Value,
}

/// Modelled on all 5 entities.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, parent = Customer)]
pub struct Order {
    #[datastore(index)]
    pub lines: Vec<OrderLines>,
    #[datastore(unindexed)]
    pub placed: SystemTime,
    #[datastore(index)]
    pub status: String,
    #[datastore(index)]
    pub total: f64,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
pub struct OrderLines {
    #[datastore(unindexed)]
    pub count: i64,
    #[datastore(index)]
    pub product: Key<Product>,
    #[datastore(rest)]
    pub rest: Undeclared,
}

/// Modelled on all 2 entities.
#[allow(clippy::enum_variant_names)]
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared, polymodel)]
pub enum Product {
    Product {
        #[datastore(index)]
        price: f64,
        #[datastore(index)]
        title: String,
    },
    Tea {
        #[datastore(index)]
        grams: i64,
        #[datastore(index)]
        price: f64,
        #[datastore(index)]
        title: String,
    },
    Ware {
        #[datastore(index)]
        fragile: bool,
        #[datastore(index)]
        price: f64,
        #[datastore(index)]
        title: String,
    },
}
