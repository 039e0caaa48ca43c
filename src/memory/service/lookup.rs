//! Reads by key.

use foldhash::{HashSet, HashSetExt};
use prost::Message;

use super::locks::{Reads, Unserved};
use super::{EngineService, FULL_REPLY_BYTES, ServeMode};
use crate::memory::check;
use crate::memory::mask::Mask;
use crate::memory::status::{Result, require};
use crate::memory::store::EntityAddress;
use crate::memory::wire::{self, field};
use crate::pb;

const MAX_KEYS: usize = 1_000;

impl EngineService {
    pub(super) fn lookup(
        &mut self,
        request: pb::LookupRequest,
        mode: ServeMode,
    ) -> Result<Vec<u8>, Unserved> {
        let database = check::database(request.project_id, request.database_id)?;
        let mut keys = request.keys;
        require!(keys.len() <= MAX_KEYS, "cannot get more than {MAX_KEYS} keys in a single call");
        keys.iter_mut().try_for_each(|key| check::key_to_read(key, &database))?;
        let mask = Mask::parse(request.property_mask)?;
        let view = self.view(request.read_options, &database)?;

        if self.reply_settings.shuffle_lookups {
            self.rng.shuffle(&mut keys);
        }
        let most = self.reply_settings.lookup_keys.min(if mode == ServeMode::Deferring {
            keys.len() / 2
        } else {
            MAX_KEYS
        });
        let store = self.stores.get(&database);
        let mut answered = HashSet::with_capacity(keys.len());
        let mut found = Vec::new();
        let mut rest = pb::LookupResponse {
            transaction: view.begun.clone(),
            read_time: Some(wire::timestamp(view.time)),
            ..pb::LookupResponse::default()
        };
        for key in keys {
            let address = EntityAddress::of(&key);
            let record = store.and_then(|store| store.get(&address, view.time));
            if answered.len() >= most || found.len() >= FULL_REPLY_BYTES {
                if !answered.contains(&address) {
                    rest.deferred.push(key);
                }
            } else if !answered.insert(address) {
                continue;
            } else if let Some(record) = record {
                let entity = Mask::trim(mask.as_ref(), record);
                let metadata = record.metadata();
                wire::put_with_field(
                    field::LOOKUP_FOUND,
                    field::RESULT_ENTITY,
                    &entity,
                    &metadata,
                    &mut found,
                );
            } else {
                rest.missing.push(pb::EntityResult {
                    entity: Some(pb::Entity { key: Some(key), ..pb::Entity::default() }),
                    version: view.time,
                    ..pb::EntityResult::default()
                });
            }
        }
        self.cost.reads += answered.len() as u64;
        let entities = view.tracked_in.map(|_| answered.into_iter().collect()).unwrap_or_default();
        self.track_reads(&view, &database, Reads { entities, ranges: Vec::new() })?;
        found.extend_from_slice(&rest.encode_to_vec());
        Ok(found)
    }
}
