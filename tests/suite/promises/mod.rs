//! What calls promise: in company, under contention, and when the network or the service fails.

mod bank;
mod batching;
mod contention;
mod deadlines;
mod errors;
mod exactly_once;
mod faults;
mod hot_keys;
mod lifecycle;
mod locks;
mod overload;
mod tenants;
mod transactions;
mod transforms;
mod transforms_as_edits;
mod unpolled;

use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until, timeout};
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

const ROUND_TRIP: Duration = ms(20);

/// Like [`opened`], a round trip away.
async fn distant() -> (Engine, Datastore) {
    let (engine, db) = opened().await;
    engine.set_latency(ROUND_TRIP);
    (engine, db)
}

fn accounts(count: i64) -> impl Iterator<Item = (Key<Account>, Account)> {
    (0..count).map(|number| (key(number), account(0)))
}

#[derive(Entity, Debug)]
struct Page {
    #[datastore(unindexed)]
    text: String,
}

fn page(bytes: usize) -> Page {
    Page { text: "x".repeat(bytes) }
}

fn page_key(number: i64) -> Key<Page> {
    Key::from_id(number + 1).unwrap()
}

async fn timed<T>(call: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (call.await, start.elapsed())
}

/// How long a call takes to succeed.
async fn time_of<T>(call: impl Future<Output = Result<T>>) -> Duration {
    let (result, took) = timed(call).await;
    result.map(drop).unwrap();
    took
}

/// Starts numbered calls at a steady rate, however the earlier ones fare.
async fn at_rate<T>(
    per_second: u32,
    count: u32,
    call: impl AsyncFn(i64) -> T,
) -> Vec<(T, Duration)> {
    let start = Instant::now();
    let on_time = async |number: u32| {
        sleep_until(start + number * SECOND / per_second).await;
        timed(call(number.into())).await
    };
    join_all((0..count).map(on_time)).await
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
