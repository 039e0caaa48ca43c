//! What became of each entity in a write of many.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Record};
use crate::wire::key::RawKey;

/// What became of one entity in a failed write of many; see [`Error::outcomes`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The entity's key. For `create_all`, this is where it is if it was stored.
    pub key: Key<Record>,
    /// Whether it was stored.
    pub status: WriteStatus,
}

/// Whether a write was stored.
#[derive(Debug, Clone)]
pub enum WriteStatus {
    /// It was.
    Stored,
    /// It was not, and will not be.
    NotStored(Error),
    /// It may have been, or may yet be.
    Unknown(Error),
}

impl Error {
    /// After a failed write of many entities, what became of each, in the caller's order.
    ///
    /// It is empty if the call failed before anything was sent, and so nothing was stored.
    pub fn outcomes(&self) -> &[Outcome] {
        self.detail::<Vec<Outcome>>().map_or(&[], Vec::as_slice)
    }
}

fn is_unknown(error: &Error) -> bool {
    error.kind() == ErrorKind::OutcomeUnknown
}

/// The error of a write of many that had these failures, if it had any: the first of unknown
/// outcome, or else the first. `counts` goes in front of its message.
pub(crate) fn worst_failure<'a>(
    mut failures: impl Iterator<Item = &'a Error> + Clone,
    stored: u64,
    counts: impl fmt::Display,
) -> Option<Error> {
    let worst = failures.clone().find(|error| is_unknown(error)).or(failures.next())?;
    let is_partial = stored > 0 && !is_unknown(worst);
    let kind = if is_partial { ErrorKind::PartlyStored } else { worst.kind() };
    Some(worst.clone().with_kind(kind).context(format_args!("{counts}; first")))
}

/// All the results, or one error that has the outcome of each.
pub(crate) fn all_or_outcomes<'a, T>(
    keys: impl Iterator<Item = &'a RawKey>,
    results: Vec<Result<T>>,
) -> Result<Vec<T>> {
    if results.iter().all(Result::is_ok) {
        return results.into_iter().collect();
    }
    let outcomes: Vec<_> = keys.zip(results).map(outcome_of).collect();
    let failures = outcomes.iter().filter_map(|outcome| match &outcome.status {
        WriteStatus::Stored => None,
        WriteStatus::NotStored(error) | WriteStatus::Unknown(error) => Some(error),
    });
    let failed = failures.clone().count();
    let unknown = failures.clone().filter(|error| is_unknown(error)).count();
    let stored = outcomes.len() - failed;
    let counts = format!("{stored} stored, {} not stored and {unknown} unknown", failed - unknown);
    match worst_failure(failures, stored as u64, counts) {
        Some(error) => Err(error.with_detail(outcomes)),
        None => Ok(Vec::new()),
    }
}

fn outcome_of<T>((key, result): (&RawKey, Result<T>)) -> Outcome {
    let status = match result {
        Ok(_) => WriteStatus::Stored,
        Err(error) if is_unknown(&error) => WriteStatus::Unknown(error.with_key(key)),
        Err(error) => WriteStatus::NotStored(error.with_key(key)),
    };
    Outcome { key: Key::from_raw(key.clone()), status }
}
