//! The one place that sends a lookup.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt};
use futures::future::try_join_all;

use super::call::RpcContext;
use super::locks::LockTarget;
use super::reply::{self, EntityResult, LookupReply};
use super::request::{LookupMask, ReadRequest};
use super::service::Service;
use super::session::View;
use crate::error::{Error, Result};
use crate::traffic::cost::{Cost, Meters};
use crate::wire::key::{self, RawKey};
use crate::wire::partition::{Partition, unless_default};
use crate::wire::protobuf::Malformed;
use crate::wire::raw;
use crate::wire::time::Micros;

/// The most keys for [`Service::lookup_direct`], few enough for 3 MiB however long they are.
pub(crate) const KEYS_PER_LOOKUP: usize = 500;

/// A key to look up, and where its answer goes.
pub(crate) trait WantedKey: Sized {
    fn partition(&self) -> &Partition;

    fn key(&self) -> &RawKey;

    /// The meters that the read is charged to.
    fn meters(&self) -> &Meters;

    fn is_answered(&self) -> bool;

    /// Answers the keys at some positions. `None` says that no entity has the key.
    fn answer(keys: &mut [Self], found: impl Iterator<Item = (usize, Option<EntityResult>)>);
}

/// The result of [`Service::lookup_direct`].
pub(crate) struct DirectLookup {
    /// One for each key, in order.
    pub entities: Vec<Option<EntityResult>>,
    pub read_time: Option<Micros>,
}

impl Service {
    /// Asks until no key is deferred, and answers each as soon as it is known. It returns the time
    /// of the last snapshot that was read, if the service said.
    ///
    /// `context_of` says whom the keys that are still unanswered are for.
    pub async fn lookup<K: WantedKey>(
        &self,
        keys: &mut [K],
        mask: LookupMask,
        view: &View,
        context_of: impl Fn(&[K]) -> RpcContext,
    ) -> Result<Option<Micros>> {
        if let View::Transaction(session) = view {
            let targets = keys.iter().map(|it| LockTarget::entity(it.partition(), it.key()));
            session.before_locking(targets.collect()).await?;
        }
        let mut stalls = None;
        let mut read_time = None;
        while !keys.iter().all(K::is_answered) {
            let context = context_of(keys);
            let (request, positions) = self.lookup_request(keys, mask);
            let answer = self.read(request, view, &context).await?;
            let reply: LookupReply = reply::decode(answer.bytes)?;
            read_time = reply.read_time;
            view.note_read_time(read_time);
            let firsts = positions.match_up(&reply, keys)?;
            if firsts.is_empty() {
                let stalls = stalls.get_or_insert_with(|| self.retrier.start(context.deadline));
                if !stalls.pause().await {
                    return Err(Error::timeout("while the service kept deferring its keys"));
                }
            }
            self.charge_reads(firsts.iter().copied(), &positions, keys, &context);
            if answer.is_doubled {
                self.charge_reads(positions.firsts.values().copied(), &positions, keys, &context);
            }
            let Positions { repeats, .. } = positions;
            if !repeats.is_empty() {
                let repeated = firsts.iter().enumerate().flat_map(|(row, first)| {
                    let found = reply.found.get(row);
                    repeats.get(first).into_iter().flatten().map(move |&at| (at, found.cloned()))
                });
                K::answer(keys, repeated);
            }
            let mut entities = reply.found.into_iter();
            K::answer(keys, firsts.into_iter().map(|first| (first, entities.next())));
        }
        Ok(read_time)
    }

    /// Charges a read of the key at each of `firsts`, to all that wanted it.
    fn charge_reads<K: WantedKey>(
        &self,
        firsts: impl ExactSizeIterator<Item = usize>,
        positions: &Positions<'_>,
        keys: &[K],
        context: &RpcContext,
    ) {
        self.charge_client(Cost::of_reads(firsts.len()));
        if context.meters.is_empty() {
            return;
        }
        for first in firsts {
            let readers = positions.repeats.get(&first).into_iter().flatten().chain([&first]);
            Meters::union(readers.map(|&at| keys[at].meters())).charge(Cost::of_reads(1));
        }
    }

    /// Looks up at most [`KEYS_PER_LOOKUP`] keys in an RPC of their own.
    pub async fn lookup_direct(
        &self,
        keys: Vec<(&Partition, &RawKey)>,
        mask: LookupMask,
        view: &View,
        context: &RpcContext,
    ) -> Result<DirectLookup> {
        let meters = &context.meters;
        let mut wanted = Vec::with_capacity(keys.len());
        for (partition, key) in keys {
            wanted.push(DirectKey { partition, key, meters, answer: None });
        }
        let read_time = self.lookup(&mut wanted, mask, view, |_| context.clone()).await?;
        let entities = wanted.into_iter().map(|key| key.answer.flatten()).collect();
        Ok(DirectLookup { entities, read_time })
    }

    /// The latest state of any number of keys, each with the meters that it is charged to.
    pub async fn lookup_latest(
        &self,
        keys: Vec<(&Partition, &RawKey, &Meters)>,
        mask: LookupMask,
        context: &RpcContext,
    ) -> Result<Vec<Option<EntityResult>>> {
        self.lookup_all(keys, mask, &View::Latest, context).await
    }

    /// The same in any view.
    pub async fn lookup_all(
        &self,
        keys: Vec<(&Partition, &RawKey, &Meters)>,
        mask: LookupMask,
        view: &View,
        context: &RpcContext,
    ) -> Result<Vec<Option<EntityResult>>> {
        let mut wanted = Vec::with_capacity(keys.len());
        for (partition, key, meters) in keys {
            wanted.push(DirectKey { partition, key, meters, answer: None });
        }
        let mut lookups = Vec::new();
        for keys in wanted.chunks_mut(KEYS_PER_LOOKUP) {
            lookups.push(self.lookup(keys, mask, view, |_| context.clone()));
        }
        try_join_all(lookups).await?;
        Ok(wanted.into_iter().map(|key| key.answer.flatten()).collect())
    }

    /// A request that holds each unanswered key once.
    fn lookup_request<'a, K: WantedKey>(
        &self,
        keys: &'a [K],
        mask: LookupMask,
    ) -> (ReadRequest, Positions<'a>) {
        let size = keys.iter().map(|it| it.key().len_in(it.partition()) + 3).sum();
        let mut request = ReadRequest::lookup(&self.root, mask, size);
        let mut firsts = HashMap::with_capacity(keys.len());
        let mut repeats = HashMap::<_, Vec<_>>::new();
        for (at, wanted) in keys.iter().enumerate().filter(|(_, it)| !it.is_answered()) {
            let partition = wanted.partition();
            match firsts.entry((unless_default(&partition.namespace), wanted.key().path())) {
                Entry::Occupied(first) => {
                    request.kind().secret |= wanted.key().secret;
                    repeats.entry(*first.get()).or_default().push(at);
                }
                Entry::Vacant(first) => {
                    first.insert(at);
                    request.add_key(partition, wanted.key());
                }
            }
        }
        request.kind().hedge_price = Some(request.kind().entities);
        (request, Positions { firsts, repeats })
    }
}

/// Where the keys of one request stand among those wanted.
struct Positions<'a> {
    /// The first position of each namespace and path.
    firsts: HashMap<(Option<&'a str>, &'a [u8]), usize>,
    /// For a first position, the later ones that have the same key.
    repeats: HashMap<usize, Vec<usize>>,
}

impl Positions<'_> {
    /// The positions that asked for the results, which come in any order: first for those found,
    /// then for those missing.
    fn match_up<K: WantedKey>(
        &self,
        reply: &LookupReply,
        keys: &[K],
    ) -> Result<Vec<usize>, Malformed> {
        let mut positions = Vec::with_capacity(reply.found.len() + reply.missing.len());
        let mut next = 0;
        for result in reply.found.iter().chain(&reply.missing) {
            let at = self.position_of(result, keys, next)?;
            positions.push(at);
            next = at + 1;
        }
        Ok(positions)
    }

    /// Results mostly come in the order asked, and then `guess` saves parsing the key.
    #[inline]
    fn position_of<K: WantedKey>(
        &self,
        result: &EntityResult,
        keys: &[K],
        guess: usize,
    ) -> Result<usize, Malformed> {
        let key = raw::key_of(&result.entity)?.ok_or(Malformed)?;
        let all_were_asked = self.firsts.len() == keys.len();
        if all_were_asked
            && keys.get(guess).is_some_and(|it| it.key().is_encoded_as(key, it.partition()))
        {
            return Ok(guess);
        }
        let (partition, path) = key::split(key)?;
        let [.., namespace] = Partition::parts(partition)?;
        self.firsts.get(&(unless_default(namespace), &*path)).copied().ok_or(Malformed)
    }
}

struct DirectKey<'a> {
    partition: &'a Partition,
    key: &'a RawKey,
    meters: &'a Meters,
    answer: Option<Option<EntityResult>>,
}

impl WantedKey for DirectKey<'_> {
    fn partition(&self) -> &Partition {
        self.partition
    }

    fn key(&self) -> &RawKey {
        self.key
    }

    fn meters(&self) -> &Meters {
        self.meters
    }

    fn is_answered(&self) -> bool {
        self.answer.is_some()
    }

    fn answer(keys: &mut [Self], found: impl Iterator<Item = (usize, Option<EntityResult>)>) {
        found.for_each(|(at, found)| keys[at].answer = Some(found));
    }
}
