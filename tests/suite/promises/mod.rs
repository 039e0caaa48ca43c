//! What calls promise: in company, under contention, and when the network or the service fails.

mod bank;
mod batching;
mod contention;
mod deadlines;
mod errors;
mod exactly_once;
mod faults;
mod lifecycle;
mod tenants;
mod transactions;
mod transforms;

use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use typed_datastore::memory::{Code, Engine, Fault};
use typed_datastore::{Datastore, Entity, Error, ErrorKind, Key, Result, RetryPolicy, Rpc};

use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq)]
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

/// Adds to a balance with `update`.
async fn add(db: &Datastore, number: i64, amount: i64) -> Result<()> {
    db.update(&key(number), |account| account.balance += amount).await.map(drop)
}

/// Adds to a balance in a transaction.
pub async fn deposit(db: &Datastore, number: i64, amount: i64) -> Result<()> {
    let key = key(number);
    db.transaction(async |tx| tx.update(&key, |it| it.balance += amount).await.map(drop)).await
}

/// An engine that logs its calls, on which account 0 holds 0.
async fn opened() -> (Engine, Datastore) {
    let (engine, db) = embedded();
    put(&db, 0, 0).await.unwrap();
    engine.record_calls();
    (engine, db)
}

/// Empties the engine's log, and returns its requests of one RPC.
fn requests<M: Message + Default>(engine: &Engine, rpc: Rpc) -> Vec<M> {
    let calls = engine.take_calls().into_iter().filter(|call| call.rpc() == rpc);
    calls.map(|call| M::decode(call.request()).unwrap()).collect()
}

fn commits(engine: &Engine) -> Vec<pb::CommitRequest> {
    requests(engine, Rpc::Commit)
}

/// Empties the engine's log, and returns which RPCs it held.
fn rpcs(engine: &Engine) -> Vec<Rpc> {
    engine.take_calls().iter().map(|call| call.rpc()).collect()
}

pub fn alive_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}
