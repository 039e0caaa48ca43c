//! Looks up a batch of keys.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use futures::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::queue::{Batch, Work, is_bulk};
use super::replies::Reply;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::call::errand_for;
use crate::rpc::failure::timeout;
use crate::rpc::reply::{self, EntityResult, LookupReply};
use crate::rpc::retry::after;
use crate::rpc::service::Service;
use crate::rpc::session::View;
use crate::traffic::cost::{Cost, Meters};
use crate::traffic::{Action, Operation};
use crate::transport::Rpc;
use crate::wire::key::{self, RawKey};
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Malformed, Put};
use crate::wire::raw;

pub(crate) type Found = Result<Option<EntityResult>>;

/// One key that a call wants.
pub(crate) struct Want {
    pub key: RawKey,
    pub reply: Reply<Found>,
}

impl Want {
    #[inline]
    fn partition(&self) -> &Partition {
        &self.reply.call().scope.partition
    }
}

impl Work for Want {
    type Output = Found;

    const MAX_COUNT: usize = 1000;

    fn reply(&self) -> &Reply<Found> {
        &self.reply
    }

    fn size(&self) -> usize {
        self.key.len_in(self.partition())
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> {
        [Operation { partition: self.partition(), key: &self.key, action: Action::Read }]
            .into_iter()
    }

    fn give_up(&mut self, error: Error) {
        self.reply.send(Err(error));
    }

    async fn serve(mut batch: Batch<Self>) {
        let (service, deadline) = (batch.service(), batch.deadline);
        let same_call = |a: &Self, b: &Self| a.reply.same_call(&b.reply);
        match look_up(&service, &mut batch.items, &View::Latest, deadline).await {
            Ok(()) => batch.note_success(),
            // Only the call whose key was at fault should fail.
            Err(error)
                if error.kind() == ErrorKind::Rejected
                    && batch.items.chunk_by(same_call).nth(1).is_some() =>
            {
                let calls = batch.items.chunk_by_mut(same_call);
                join_all(calls.map(|wants| answer(&service, wants, &View::Latest, deadline))).await;
            }
            Err(error) => {
                batch.items.iter_mut().for_each(|want| want.reply.send(Err(error.clone())))
            }
        }
    }
}

/// Answers `wants` that go in no shared batch, once they have passed the ramps and the watch.
pub(crate) async fn answer_alone(
    service: &Service,
    mut wants: Vec<Want>,
    view: &View,
    timeout: Duration,
) {
    // As in a shared batch: half the time at the ramps, unless the call fills several RPCs.
    let is_bulk = wants.first().is_some_and(is_bulk);
    let operations = Vec::from_iter(wants.iter().flat_map(Want::operations));
    let (deadline, patience) =
        (after(timeout), after(if is_bulk { Duration::MAX } else { timeout / 2 }));
    let deadline = match timeout_at(patience, service.traffic.admit(&operations)).await {
        Ok(()) if is_bulk => after(timeout),
        Ok(()) => deadline,
        Err(_) => Instant::now(),
    };
    drop(operations);
    answer(service, &mut wants, view, deadline).await
}

/// Answers all of `wants`, with an error if need be.
async fn answer(service: &Service, wants: &mut [Want], view: &View, deadline: Instant) {
    if let Err(error) = look_up(service, wants, view, deadline).await {
        wants.iter_mut().for_each(|want| want.reply.send(Err(error.clone())));
    }
}

/// Asks until nothing is deferred, and answers each key as soon as it is known.
async fn look_up(
    service: &Service,
    wants: &mut [Want],
    view: &View,
    deadline: Instant,
) -> Result<()> {
    let mut stalls = service.retrier.start(deadline);
    while wants.iter().any(|want| want.reply.is_open()) {
        let Round { request, firsts, twins } = Round::of(wants, service);
        let open = wants.iter().filter(|want| want.reply.is_open());
        let errand = errand_for(open.map(|want| (want.reply.call(), want.key.secret)), deadline);
        let reply = service.read(Rpc::Lookup, request, view, &errand).await?;
        let answers = match_up(reply::decode(reply)?, firsts, wants)?;
        if answers.is_empty() && !stalls.pause().await {
            return Err(timeout("while the service kept deferring its keys"));
        }
        for (first, found) in answers {
            let twins = twins.get(&first).map_or(&[][..], Vec::as_slice);
            if !errand.meters.is_empty() {
                let mut meters = Meters::default();
                twins
                    .iter()
                    .chain([&first])
                    .for_each(|&at| meters.add_all(&wants[at].reply.call().scope.meters));
                meters.charge(Cost::of_reads(1));
            }
            twins.iter().for_each(|&twin| {
                wants[twin].reply.send(Ok(found.as_ref().map(EntityResult::twin)))
            });
            wants[first].reply.send(Ok(found));
        }
    }
    Ok(())
}

/// One request, which holds each key once.
struct Round<'a> {
    request: Vec<u8>,
    /// The first position of each namespace and path.
    firsts: HashMap<(&'a [u8], &'a [u8]), usize>,
    /// For a first position, the later ones that have the same key.
    twins: HashMap<usize, Vec<usize>>,
}

impl<'a> Round<'a> {
    fn of(wants: &'a [Want], service: &Service) -> Self {
        let request = service.request(wants.iter().map(|want| want.size() + 3).sum());
        let mut round =
            Self { request, firsts: HashMap::with_capacity(wants.len()), twins: HashMap::new() };
        for (at, want) in wants.iter().enumerate().filter(|(_, want)| want.reply.is_open()) {
            let partition = want.partition();
            match round.firsts.entry((partition.namespace.as_bytes(), want.key.path())) {
                Entry::Occupied(first) => round.twins.entry(*first.get()).or_default().push(at),
                Entry::Vacant(first) => {
                    first.insert(at);
                    round.request.put_header(3, want.key.len_in(partition));
                    want.key.put_in(partition, &mut round.request);
                }
            }
        }
        round
    }
}

/// Pairs the results, which come in any order, with the positions that asked for them.
fn match_up(
    reply: LookupReply,
    firsts: HashMap<(&[u8], &[u8]), usize>,
    wants: &[Want],
) -> Result<Vec<(usize, Option<EntityResult>)>> {
    let position = |result: &EntityResult, guess: usize| {
        let key = raw::key_of(&result.entity)?.ok_or(Malformed)?;
        if wants.get(guess).is_some_and(|want| {
            want.reply.is_open() && want.key.is_encoded_as(key, want.partition())
        }) && firsts.len() == wants.len()
        {
            return Ok(guess);
        }
        let (partition, path): (_, Cow<'_, [u8]>) = key::split(key)?;
        let [.., namespace] = Partition::parts(partition)?;
        firsts.get(&(namespace.as_bytes(), &*path)).copied().ok_or(Malformed)
    };
    let mut answers = Vec::with_capacity(reply.found.len() + reply.missing.len());
    // Results mostly come in the order asked, and then the next position saves parsing the key.
    let mut next = 0;
    for (results, exist) in [(reply.found, true), (reply.missing, false)] {
        for result in results {
            let at = position(&result, next)?;
            answers.push((at, exist.then_some(result)));
            next = at + 1;
        }
    }
    Ok(answers)
}
