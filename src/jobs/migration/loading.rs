//! Keeps a load from hiding entities. A phase says which side is read, so the entities of a dump and
//! those of its destination can be mixed only if both were written under the same one.

use std::collections::BTreeMap;

use super::Phase;
use super::state::MigrationState;
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::Kind;
use crate::model::codec::read::ReadContext;
use crate::model::entity::Codec;
use crate::scale::REPLICA_KIND;

const REMEDY: &str = "load the dump into an empty namespace or database";

/// The migrations of one namespace of a dump, by the part of the name that a state's copies share.
#[derive(Default)]
pub(in crate::jobs) struct DumpedPhases(BTreeMap<String, MigrationState>);

impl DumpedPhases {
    /// Keeps the piece if it is a migration's state.
    pub fn note(&mut self, value: &str, piece: &[u8]) {
        self.0.extend(decode(piece).map(|state| (value.to_owned(), state)));
    }

    /// Refuses a load that does not overwrite, if an entity may have moved since the dump. Its old
    /// key is then free, and what was loaded there would be read in its place.
    pub fn require_no_moves(&self) -> Result<()> {
        match self.0.values().find(|state| state.phase == Phase::ParallelReads) {
            Some(state) => Err(state.refusal(
                "is in ParallelReads in the dump, where an entity can be under either of two \
                 keys: load it with `overwrite`",
            )),
            None => Ok(()),
        }
    }

    /// Refuses unless a dump with these phases, and the kinds that `has_kind` names, can go to `db`.
    pub async fn require_fit(&self, db: &Datastore, has_kind: impl Fn(&str) -> bool) -> Result<()> {
        let mut stored = Self::default();
        let mut copies = db.records(&Kind(REPLICA_KIND.to_owned())).raw().stream();
        while let Some(copy) = copies.try_next().await? {
            let value = copy.key().name().and_then(|name| name.get(2..));
            stored.note(value.unwrap_or_default(), copy.encoded());
        }
        for (value, here) in &stored.0 {
            if let Some(dumped) = self.0.get(value) {
                dumped.require_like(here)?;
            } else if let Some(kind) = here.unread_kinds().into_iter().find(|kind| has_kind(kind)) {
                return Err(here.refusal(&format!(
                    "is in {:?} here, and the dump has no phase, so its entities of {kind:?} could \
                     be hidden: dump {REPLICA_KIND} with them, or {REMEDY}",
                    here.phase
                )));
            }
        }
        for (value, dumped) in &self.0 {
            if stored.0.contains_key(value) {
                continue;
            }
            for kind in dumped.unread_kinds() {
                if db.records(&Kind::legacy(kind)?).keys().first().await?.is_some() {
                    return Err(dumped.refusal(&format!(
                        "is in {:?} in the dump, which could hide the entities of {kind:?} that \
                         are here: {REMEDY}",
                        dumped.phase
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Whether these are the dump's and the database's copy of a migration's state, which a load never
/// replaces. It fails if the migration has begun or gone on since the load's check.
pub(in crate::jobs) fn is_loaded_phase(dumped: &[u8], stored: &[u8]) -> Result<bool> {
    let Some((dumped, stored)) = decode(dumped).zip(decode(stored)) else { return Ok(false) };
    dumped.require_like(&stored).map(|()| true)
}

fn decode(piece: &[u8]) -> Option<MigrationState> {
    MigrationState::read_fields(ReadContext::detached().entity(piece)).ok()
}

impl MigrationState {
    /// The kinds in which an entity that was not written under this phase may never be read.
    fn unread_kinds(&self) -> Vec<&str> {
        match self.phase {
            Phase::OldOnly if self.old_kind == self.new_kind => Vec::new(),
            Phase::OldOnly => vec![&self.new_kind],
            Phase::DualWrites | Phase::ParallelReads => vec![&self.old_kind, &self.new_kind],
            Phase::NewOnly => vec![&self.old_kind],
        }
    }

    /// Refuses unless all that `here` says holds for the entities of a dump in this state too.
    fn require_like(&self, here: &Self) -> Result<()> {
        let is_like = match self.phase {
            _ if (&self.old_kind, &self.new_kind) != (&here.old_kind, &here.new_kind) => false,
            Phase::OldOnly => here.phase == self.phase && (here.rolled_back || !self.rolled_back),
            Phase::DualWrites | Phase::ParallelReads => self == here,
            Phase::NewOnly => here.phase == self.phase,
        };
        if is_like {
            return Ok(());
        }
        let step = if self.phase == here.phase { "another step of " } else { "" };
        Err(self.refusal(&format!(
            "is in {:?} in the dump and in {step}{:?} here, so the load could hide entities: {REMEDY}",
            self.phase, here.phase
        )))
    }

    fn refusal(&self, reason: &str) -> Error {
        Error::config(format!(
            "the migration of {:?} to {:?} {reason}",
            self.old_kind, self.new_kind
        ))
    }
}
