//! Numeric IDs: scattered, and never the same one twice.

use std::collections::BTreeSet;

use prost::Message;

use super::EngineService;
use crate::memory::check;
use crate::memory::status::{Result, require};
use crate::memory::store::{Database, EntityAddress};
use crate::pb;
use crate::pb::key::path_element::IdType;

/// IDs lie from here to twice this, so they have 16 digits and fit a double.
const FIRST: u64 = 1 << 52;

pub(super) struct IdAllocator {
    counter: u64,
    reserved: BTreeSet<i64>,
}

impl IdAllocator {
    pub fn new(seed: u64) -> Self {
        Self { counter: seed, reserved: BTreeSet::new() }
    }

    fn next(&mut self) -> i64 {
        loop {
            self.counter = self.counter.wrapping_add(1);
            // Each step maps the 52-bit numbers one to one, so no two counts give one ID.
            let mut bits = self.counter % FIRST;
            for odd in [0xBF58_476D_1CE4_E5B9, 0x94D0_49BB_1331_11EB] {
                bits = bits.wrapping_mul(odd) % FIRST;
                bits ^= bits >> 26;
            }
            let id = (FIRST + bits).cast_signed();
            if !self.reserved.contains(&id) {
                return id;
            }
        }
    }
}

impl EngineService {
    pub(super) fn allocate_ids(&mut self, mut request: pb::AllocateIdsRequest) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        for key in &mut request.keys {
            check::key_to_write(key, &database)?;
            require!(!check::is_complete(key), "An ID cannot be allocated for a complete key.");
            self.complete(key, &database);
        }
        self.cost.small_operations += request.keys.len() as u64;
        Ok(pb::AllocateIdsResponse { keys: request.keys }.encode_to_vec())
    }

    pub(super) fn reserve_ids(&mut self, mut request: pb::ReserveIdsRequest) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        for key in &mut request.keys {
            check::key_to_write(key, &database)?;
            check::complete_path(key)?;
            if let Some(Some(IdType::Id(id))) = key.path.last().map(|element| &element.id_type)
                && id.cast_unsigned() / FIRST == 1
            {
                self.ids.reserved.insert(*id);
            }
        }
        Ok(pb::ReserveIdsResponse {}.encode_to_vec())
    }

    /// Gives a key an ID that no entity has.
    pub(super) fn complete(&mut self, key: &mut pb::Key, database: &Database) {
        let store = self.stores.get(database);
        while let Some(last) = key.path.last_mut() {
            last.id_type = Some(IdType::Id(self.ids.next()));
            if store.and_then(|store| store.get(&EntityAddress::of(key), self.now)).is_none() {
                break;
            }
        }
    }
}
