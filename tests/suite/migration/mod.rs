//! Migrations from sequential IDs to scattered names: into another kind, and within one.

mod cost;
mod dangling;
mod indexes;
mod layout;
mod load;
mod pauses;
mod phases;
mod queries;
mod safety;
mod simulation;
mod tenants;
mod unique;
mod upgrade;

use typed_datastore::jobs::{ConversionError, Mapping, Migration, Phase, Summary};
use typed_datastore::{Datastore, Entity, ErrorKind, Key, Root, Writable};

use upgrade::skip_verification;

const USERS: i64 = 8;
/// A rate that the ramp allows at once.
const QUIET: u32 = 100;

#[derive(Entity, Debug, Clone, PartialEq)]
struct Customer {
    #[datastore(index)]
    user: i64,
    points: String,
    #[datastore(default)]
    fax: String,
}

/// A mapping from [`Customer`], whose new model keeps the points as a number.
trait Case: Mapping<Old = Customer, New: Root + Writable<Entity = Self::New>> + Default {
    fn value(id: i64, points: i64) -> Self::New;

    fn points(value: &mut Self::New) -> &mut i64;

    fn key(id: i64) -> Key<Self::New> {
        Key::hashed(&id.to_string()).unwrap()
    }
}

macro_rules! case {
    ($mapping:ident, $model:ident, $kind:literal) => {
        #[derive(Entity, Debug, Clone, PartialEq)]
        #[datastore(kind = $kind)]
        struct $model {
            #[datastore(index)]
            user: i64,
            total: i64,
            /// The old model has no place for it.
            vip: bool,
        }

        #[derive(Default)]
        struct $mapping;

        impl Case for $mapping {
            fn value(id: i64, total: i64) -> $model {
                $model { user: id % USERS, total, vip: false }
            }

            fn points(value: &mut $model) -> &mut i64 {
                &mut value.total
            }
        }

        impl Mapping for $mapping {
            type Old = Customer;
            type New = $model;

            fn new_key(&self, old: &Key<Customer>) -> Option<Key<$model>> {
                // A careless mapping, under which -7 and 7 collide.
                old.id().map(|id| Self::key(id.abs()))
            }

            fn old_key(&self, new: &Key<$model>) -> Option<Key<Customer>> {
                id_of(new).map(old_key)
            }

            fn to_new(&self, old: &Customer) -> Result<$model, ConversionError> {
                Ok($model { user: old.user, total: old.points.parse()?, vip: false })
            }

            fn to_old(
                &self,
                new: &$model,
                before: Option<&Customer>,
            ) -> Result<Customer, ConversionError> {
                let fax = before.map(|before| before.fax.clone()).unwrap_or_default();
                Ok(Customer { user: new.user, points: new.total.to_string(), fax })
            }

            fn user(&self, old: &Key<Customer>) -> String {
                (old.id().unwrap_or_default() % USERS).to_string()
            }
        }
    };
}

case!(NewKind, Client, "Client");
case!(SameKind, Rekeyed, "Customer");

/// A module with the models `Old` and `New`, each with a text field and a count, and their `Map`.
macro_rules! texts {
    (
        $module:ident: $old_kind:literal $(#[$old_rule:meta])? $old:ident: $old_type:ty
        => $new_kind:literal $(#[$new_rule:meta])? $new:ident: $new_type:ty, $there:expr, $back:expr
    ) => {
        mod $module {
            use super::*;

            #[derive(Entity, Debug)]
            #[datastore(kind = $old_kind)]
            pub struct Old {
                $(#[$old_rule])?
                pub $old: $old_type,
                pub count: i64,
            }

            #[derive(Entity, Debug)]
            #[datastore(kind = $new_kind)]
            pub struct New {
                $(#[$new_rule])?
                pub $new: $new_type,
                pub count: i64,
            }

            #[derive(Default)]
            pub struct Map;

            impl Mapping for Map {
                type Old = Old;
                type New = New;

                fn new_key(&self, old: &Key<Old>) -> Option<Key<New>> {
                    old.id().map(Self::key)
                }

                fn old_key(&self, new: &Key<New>) -> Option<Key<Old>> {
                    Key::from_id(id_of(new)?).ok()
                }

                fn to_new(&self, old: &Old) -> Result<New, ConversionError> {
                    Ok(New { $new: $there(&old.$old), count: old.count })
                }

                fn to_old(&self, new: &New, _: Option<&Old>) -> Result<Old, ConversionError> {
                    Ok(Old { $old: $back(&new.$new), count: new.count })
                }
            }

            impl Texts for Map {
                fn old(text: &str) -> Old {
                    Old { $old: text.to_owned().into(), count: 0 }
                }

                fn count(new: &mut New) -> &mut i64 {
                    &mut new.count
                }
            }
        }
    };
}
use texts;

trait Texts:
    Mapping<
        Old: Root + Writable<Entity = <Self as Mapping>::Old>,
        New: Root + Writable<Entity = <Self as Mapping>::New>,
    > + Default
{
    fn old(text: &str) -> Self::Old;

    fn count(new: &mut Self::New) -> &mut i64;

    /// What the old value with this text becomes.
    fn value(text: &str) -> Self::New {
        Self::default().to_new(&Self::old(text)).unwrap()
    }

    fn key(id: i64) -> Key<Self::New> {
        Key::hashed(&id.to_string()).unwrap()
    }

    fn id(id: i64) -> Key<Self::Old> {
        Key::from_id(id).unwrap()
    }

    /// A migration of entities with these texts, and IDs from 1.
    async fn start(db: &Datastore, texts: &[&str]) -> Migration<Self> {
        let entities = (1..).zip(texts).map(|(id, text)| (Self::id(id), Self::old(text)));
        db.put_all(entities).await.unwrap();
        db.migration("texts", Self::default()).await.unwrap()
    }
}

fn id_of<T>(new: &Key<T>) -> Option<i64> {
    new.name()?.split_once('-')?.1.parse().ok()
}

fn old_key(id: i64) -> Key<Customer> {
    Key::from_id(id).unwrap()
}

fn key(id: i64) -> Key<Client> {
    NewKind::key(id)
}

fn client(id: i64, total: i64) -> Client {
    NewKind::value(id, total)
}

/// Each has its ID as its points.
fn customer(id: i64) -> Customer {
    Customer { user: id % USERS, points: id.to_string(), fax: "555".into() }
}

async fn open<C: Case>(db: &Datastore) -> Migration<C> {
    db.migration("scatter", C::default()).await.unwrap()
}

/// A migration of the customers from 1 to `count`.
async fn start<C: Case>(db: &Datastore, count: i64) -> Migration<C> {
    db.put_all((1..=count).map(|id| (old_key(id), customer(id)))).await.unwrap();
    open(db).await
}

/// Enters a phase for all users.
async fn enter<M: Mapping>(migration: &Migration<M>, phase: Phase) {
    migration.enter(phase).await.unwrap();
    migration.grow_to(100, QUIET).await.unwrap();
}

/// Backfills, and requires a clean verification.
async fn fill<M: Mapping>(migration: &Migration<M>) {
    migration.backfill().await.unwrap();
    let verification = migration.verify().await.unwrap();
    assert!(verification.is_clean(), "{verification:?}");
}

/// The summary of a job that went past entities that failed.
fn incomplete(result: typed_datastore::Result<Summary>) -> Summary {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incomplete);
    error.summary().unwrap().clone()
}

/// Takes a migration in `OldOnly` to where the cohort's writes move their entities.
async fn begin_moves<M: Mapping>(migration: &Migration<M>) {
    enter(migration, Phase::DualWrites).await;
    fill(migration).await;
    enter(migration, Phase::ParallelReads).await;
}

async fn total(migration: &Migration<NewKind>, id: i64) -> Option<i64> {
    migration.get(&key(id)).await.unwrap().map(|client| client.total)
}

async fn exists<T: Entity>(db: &Datastore, key: &Key<T>) -> bool {
    db.get(&key.untyped()).await.unwrap().is_some()
}
