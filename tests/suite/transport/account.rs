//! A model of a kind that has no catalog, so that every RPC is one that a test has asked for.

use typed_datastore::{Datastore, Entity, Key, Result};

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "TypedDatastoreTestAccount")]
pub struct Account {
    #[datastore(index)]
    pub balance: i64,
}

pub fn account(balance: i64) -> Account {
    Account { balance }
}

pub fn key(number: i64) -> Key<Account> {
    Key::from_id(number + 1).unwrap()
}

pub async fn put(db: &Datastore, number: i64, balance: i64) -> Result<()> {
    db.put(&key(number), &account(balance)).await.map(drop)
}

pub async fn balance(db: &Datastore, number: i64) -> Option<i64> {
    db.get(&key(number)).await.unwrap().map(|account| account.balance)
}

pub async fn deposit(db: &Datastore, number: i64, amount: i64) -> Result<()> {
    let key = key(number);
    db.transaction(async |tx| tx.update(&key, |it| it.balance += amount).await.map(drop)).await
}
