//! Reads a whole dump before anything is written, and refuses one that cannot be loaded as it is.

use std::collections::BTreeMap;
use std::io::{Read, Seek};

use foldhash::HashSet;

use super::{Input, destination, pieces};
use crate::dump::RawEntity;
use crate::error::{Error, Result};
use crate::jobs::context::JobContext;
use crate::jobs::migration::DumpedPhases;
use crate::model::{Key, Record};
use crate::wire::hash;

#[derive(Default)]
pub(super) struct Contents {
    pub entities: u64,
    /// The size of all the pieces of counters and replicas.
    pub piece_bytes: usize,
    pub namespaces: BTreeMap<String, Namespace>,
}

#[derive(Default)]
pub(super) struct Namespace {
    pub kinds: BTreeMap<String, KeyOrder>,
    pub phases: DumpedPhases,
}

/// A dump has each kind's keys in order, which shows at no cost in memory that none comes twice.
pub(super) enum KeyOrder {
    RisingTo(Key<Record>),
    Mixed,
}

impl Contents {
    pub async fn check(context: &JobContext, input: &mut Input<impl Read + Seek>) -> Result<Self> {
        let mut contents = Self::default();
        input.for_each(|entity| contents.add(context, &entity)).await?;
        let mut orders = contents.namespaces.values().flat_map(|it| it.kinds.values());
        if orders.any(|order| matches!(order, KeyOrder::Mixed)) {
            contents.refuse_repeated_keys(input).await?;
        }
        Ok(contents)
    }

    fn add(&mut self, context: &JobContext, entity: &RawEntity) -> Result<()> {
        let name = entity.namespace();
        if !self.namespaces.contains_key(name) {
            if let Some(other) = self.namespaces.keys().next().filter(|_| !context.all_namespaces) {
                return Err(Error::config(format!(
                    "the dump holds the namespaces {other:?} and {name:?}, which cannot be loaded \
                     into one: load each into its own"
                )));
            }
            destination(context, name)?;
        }
        let namespace = self.namespaces.entry(name.to_owned()).or_default();
        namespace.add(entity.key());
        if let Some(value) = pieces::value_of(entity.key()) {
            self.piece_bytes += pieces::size(entity);
            namespace.phases.note(value, entity.encoded());
        }
        self.entities += 1;
        Ok(())
    }

    async fn refuse_repeated_keys(&self, input: &mut Input<impl Read + Seek>) -> Result<()> {
        let mut seen = HashSet::default();
        let check = |entity: RawEntity| {
            let (namespace, key) = (entity.namespace(), entity.key());
            let order = self.namespaces.get(namespace).and_then(|it| it.kinds.get(key.kind()));
            if matches!(order, Some(KeyOrder::RisingTo(_)))
                || seen.insert(hash::digest([namespace.as_bytes(), &key.raw.digest()]))
            {
                return Ok(());
            }
            let message = "an earlier line has the same namespace and path, so one of the two \
                           would be lost: remove one, or load them into different namespaces";
            Err(Error::config(message).with_key(&key.raw))
        };
        input.for_each(check).await
    }
}

impl Namespace {
    fn add(&mut self, key: &Key<Record>) {
        match self.kinds.get_mut(key.kind()) {
            Some(KeyOrder::RisingTo(last)) if *last < *key => last.clone_from(key),
            Some(order) => *order = KeyOrder::Mixed,
            None => drop(self.kinds.insert(key.kind().into(), KeyOrder::RisingTo(key.clone()))),
        }
    }
}
