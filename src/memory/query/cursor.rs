//! Cursors: a place between two positions, with a checksum that ties it to its query.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use super::{after, first};
use crate::memory::status::{Result, Status, require};
use crate::memory::store::{Column, Span};
use crate::query::sort_key::invert;

/// The cursor lies after its position, not before it.
const AFTER: u8 = 1;
/// The query that gave it sorts its first column descending.
const DESCENDING: u8 = 2;

/// Makes and reads the cursors of one query, and of that query with every order reversed.
pub(super) struct Cursors {
    fingerprint: u64,
    direction: u8,
}

impl Cursors {
    pub fn new(query: &impl Hash, columns: &[Column]) -> Self {
        let descending = columns.first().is_some_and(|column| column.descending);
        let relative: Vec<_> =
            columns.iter().map(|it| (&it.source, it.descending == descending)).collect();
        Self {
            fingerprint: FixedState::default().hash_one((query, relative)),
            direction: if descending { DESCENDING } else { 0 },
        }
    }

    pub fn at_start(&self) -> Vec<u8> {
        self.encode(self.direction, &[])
    }

    pub fn after(&self, position: &[u8]) -> Vec<u8> {
        self.encode(self.direction | AFTER, position)
    }

    /// The positions between two cursors, of which either may be empty.
    pub fn span(&self, start: &[u8], end: &[u8]) -> Result<Span> {
        let start = if start.is_empty() { first() } else { self.bound(start)? };
        Ok(start..if end.is_empty() { after(&[]) } else { self.bound(end)? })
    }

    fn encode(&self, flags: u8, position: &[u8]) -> Vec<u8> {
        let checksum = FixedState::default().hash_one((self.fingerprint, flags, position));
        [&checksum.to_be_bytes()[..], &[flags], position].concat()
    }

    fn bound(&self, cursor: &[u8]) -> Result<Vec<u8>> {
        let body = cursor.get(size_of::<u64>()..).and_then(<[u8]>::split_first);
        let (&flags, position) = body.ok_or_else(|| Status::invalid("The cursor is invalid."))?;
        require!(
            self.encode(flags, position) == cursor,
            "The cursor is invalid, or of another query."
        );
        let mut position = position.to_vec();
        let reversed = flags & DESCENDING != self.direction;
        if reversed {
            invert(&mut position);
        }
        Ok(if (flags & AFTER != 0) == reversed { position } else { after(&position) })
    }
}
