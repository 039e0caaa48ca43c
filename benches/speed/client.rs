//! What a contender has to do.

use crate::models::Model;

pub const PROJECT: &str = "bench";

/// Each call goes to and from a native struct, and panics if it fails or finds nothing.
pub trait Client: Clone + Send + Sync + 'static {
    /// An entity that was read, with what it takes to save it again.
    type Loaded<M: Model>: Send;

    /// `distant` says that replies take milliseconds, for a client that is tuned by hand.
    fn connect(address: &str, distant: bool) -> impl Future<Output = Self>;

    fn get<M: Model>(&self, id: i64) -> impl Future<Output = Self::Loaded<M>> + Send;

    /// In the order of `ids`.
    fn get_all<M: Model>(&self, ids: &[i64]) -> impl Future<Output = Vec<Self::Loaded<M>>> + Send;

    fn put<M: Model>(&self, id: i64, value: &M) -> impl Future<Output = ()> + Send;

    /// Stores `value` under each ID.
    fn put_all<M: Model>(&self, ids: &[i64], value: &M) -> impl Future<Output = ()> + Send;

    /// Stores `value` under a new ID, which it returns.
    fn create<M: Model>(&self, value: &M) -> impl Future<Output = i64> + Send;

    /// Edits the entity and writes it, on condition that its version is unchanged.
    fn save<M: Model>(&self, loaded: &mut Self::Loaded<M>) -> impl Future<Output = ()> + Send;

    /// Reads, edits and saves.
    fn update<M: Model>(&self, id: i64) -> impl Future<Output = ()> + Send;

    /// Reads, edits and writes in a transaction.
    fn transact<M: Model>(&self, id: i64) -> impl Future<Output = ()> + Send;

    /// Decodes every entity of the kind, in bounded memory, and returns how many there were.
    fn scan<M: Model>(&self) -> impl Future<Output = usize> + Send;
}
