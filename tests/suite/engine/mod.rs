//! The embedded engine, spoken to in raw protobuf. These tests never use an emulator.

mod faults;
mod indexes;
mod locks;
mod queries;
mod requests;
mod transactions;
mod writes;

use std::ops::Deref;
use std::time::Duration;

use pb::commit_request::TransactionSelector;
use prost::Message;
use typed_datastore::Rpc;
use typed_datastore::memory::{Code, Concurrency, Engine, Fault, Status};

use self::requests::*;
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(10);

type Reply<T> = Result<T, Status>;

fn inside(id: &[u8]) -> Option<Read> {
    Some(Read::Transaction(id.to_vec()))
}

fn code<T>(reply: Reply<T>) -> Option<Code> {
    reply.err().map(|status| status.code)
}

#[derive(Default, Clone)]
struct Db(Engine);

impl Deref for Db {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Db {
    /// Entities 1 to `count`, each with `n` = its ID and `odd` = 0 or 1.
    async fn numbered(count: i64) -> Self {
        let db = Self::default();
        let all = (1..=count).map(|id| put(id, &[("n", int(id)), ("odd", int(id % 2))]));
        db.commit(all.collect()).await.unwrap();
        db
    }

    async fn call<R: Message + Default>(&self, rpc: Rpc, request: impl Message) -> Reply<R> {
        let reply = self.raw_with_faults(rpc, &request.encode_to_vec(), TIMEOUT).await?;
        Ok(R::decode(reply.as_slice()).unwrap())
    }

    async fn commit(&self, mutations: Vec<pb::Mutation>) -> Reply<pb::CommitResponse> {
        self.call(Rpc::Commit, commit_request(None, mutations)).await
    }

    async fn atomically(&self, mutations: Vec<pb::Mutation>) -> Reply<pb::CommitResponse> {
        let selector = TransactionSelector::SingleUseTransaction(Default::default());
        self.call(Rpc::Commit, commit_request(Some(selector), mutations)).await
    }

    async fn begin(&self) -> Vec<u8> {
        let request =
            pb::BeginTransactionRequest { project_id: PROJECT.into(), ..Default::default() };
        let reply: pb::BeginTransactionResponse =
            self.call(Rpc::BeginTransaction, request).await.unwrap();
        reply.transaction
    }

    async fn finish(&self, id: &[u8], mutations: Vec<pb::Mutation>) -> Reply<pb::CommitResponse> {
        let selector = TransactionSelector::Transaction(id.to_vec());
        self.call(Rpc::Commit, commit_request(Some(selector), mutations)).await
    }

    async fn lookup(
        &self,
        ids: impl IntoIterator<Item = i64>,
        read: Option<Read>,
    ) -> Reply<pb::LookupResponse> {
        let request = pb::LookupRequest {
            project_id: PROJECT.into(),
            read_options: options(read),
            keys: ids.into_iter().map(key).collect(),
            ..Default::default()
        };
        self.call(Rpc::Lookup, request).await
    }

    async fn get(&self, id: i64, name: &str) -> Option<pb::Value> {
        self.lookup([id], None).await.unwrap().found.pop()?.entity?.properties.remove(name)
    }

    async fn batch(&self, query: pb::Query, read: Option<Read>) -> Reply<pb::QueryResultBatch> {
        let reply: pb::RunQueryResponse =
            self.call(Rpc::RunQuery, query_request(query, read)).await?;
        Ok(reply.batch.unwrap())
    }

    /// Follows the cursors to the end.
    async fn ids_at(&self, mut query: pb::Query, read: Option<Read>) -> Vec<i64> {
        let mut ids = Vec::new();
        loop {
            let batch = self.batch(query.clone(), read.clone()).await.unwrap();
            ids.extend(batch.entity_results.iter().map(id_of));
            if batch.more_results() != pb::query_result_batch::MoreResultsType::NotFinished {
                return ids;
            }
            query.offset -= batch.skipped_results;
            query.limit = query.limit.map(|limit| limit - batch.entity_results.len() as i32);
            query.start_cursor = batch.end_cursor;
        }
    }

    async fn ids(&self, query: pb::Query) -> Vec<i64> {
        self.ids_at(query, None).await
    }

    async fn stored(&self) -> Vec<i64> {
        self.ids(query(vec![], &[])).await
    }
}
