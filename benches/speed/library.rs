//! This library, through its public API and with every default on.

use std::hint::black_box;

use typed_datastore::{Datastore, Error, Key, Stored};

use crate::client::{Client, PROJECT};
use crate::models::Model;

#[derive(Clone)]
pub struct Library(Datastore);

fn key<M: Model>(id: i64) -> Key<M> {
    Key::from_id(id).unwrap()
}

impl Client for Library {
    type Loaded<M: Model> = Stored<M>;

    async fn connect(address: &str, _distant: bool) -> Self {
        crate::recorder::install_if_asked();
        let builder = Datastore::builder(PROJECT).endpoint(format!("http://{address}"));
        // As on the hosted service.
        Self(builder.hedge_reads(true).connect().await.unwrap())
    }

    async fn get<M: Model>(&self, id: i64) -> Stored<M> {
        self.0.get(&key(id)).await.unwrap().unwrap()
    }

    async fn get_all<M: Model>(&self, ids: &[i64]) -> Vec<Stored<M>> {
        let found = self.0.get_all(ids.iter().map(|&id| key(id))).await.unwrap();
        found.into_iter().map(Option::unwrap).collect()
    }

    async fn put<M: Model>(&self, id: i64, value: &M) {
        self.0.put(&key(id), value).await.unwrap();
    }

    async fn put_all<M: Model>(&self, ids: &[i64], value: &M) {
        self.0.put_all(ids.iter().map(|&id| (key(id), value))).await.unwrap();
    }

    async fn create<M: Model>(&self, value: &M) -> i64 {
        self.0.create(value.clone()).await.unwrap().key().id().unwrap()
    }

    async fn save<M: Model>(&self, loaded: &mut Stored<M>) {
        loaded.edit();
        self.0.save(loaded).await.unwrap();
    }

    async fn update<M: Model>(&self, id: i64) {
        self.0.update(&key(id), M::edit).await.unwrap();
    }

    async fn transact<M: Model>(&self, id: i64) {
        let key = key(id);
        let edit = self.0.transaction(async |tx| tx.update(&key, M::edit).await.map(drop));
        edit.await.unwrap_or_else(|error: Error| panic!("{error:?}"));
    }

    async fn scan<M: Model>(&self) -> usize {
        let (mut stream, mut rows) = (self.0.query::<M>().stream(), 0);
        while let Some(row) = stream.try_next().await.unwrap() {
            black_box(row);
            rows += 1;
        }
        rows
    }
}
