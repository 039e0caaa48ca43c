//! Folds the writes that wait on one key into a run, which has one read and one commit.
//!
//! Each write is staged by its caller, on what those before it leave. No result is released before
//! the commit, a refusal included, and after a conflict they are all staged again.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::Instant;

use super::backfill::is_about_data;
use super::found::{Found, Reads};
use super::group_commit::Verdict;
use super::key_queue::{Answer, Caller, Event, Line, Offer};
use super::route::{Route, Source};
use super::{Mapping, Migration};
use crate::client::internal::Staged;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Key;

/// A longer run would keep its first callers waiting.
const MAX_RUN: usize = 1000;

impl<M: Mapping> Migration<M> {
    /// Commits what `stage` gives for the key's route. It runs again if the route has changed, or
    /// what it `reads` has. It must not wait for anything, since the key's other writes wait for it.
    pub(super) async fn write<T, F>(
        &self,
        key: &Key<M::New>,
        reads: Reads,
        stage: impl Fn(Route, Found) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<(Staged, T)>>,
    {
        let deadline = self.db.begin_write()?;
        key.raw.require_usable(self.db.partition())?;
        loop {
            let (mut place, new_line) = self.committer.queues.join(key.untyped(), reads, deadline);
            if let Some(line) = new_line {
                self.db.spawn(self.clone().serve(key.clone(), line));
            }
            let mut result = None;
            loop {
                match (place.next_event().await, result) {
                    (Event::Offer(Offer { route, found, reply }), _) => {
                        let (staged, output) = match stage(route, found).await {
                            Ok((staged, output)) => (staged, Ok(output)),
                            Err(refusal) => (Staged::default(), Err(refusal)),
                        };
                        result = Some(output);
                        let _ = reply.send(staged);
                    }
                    (Event::Outcome(Ok(())), Some(result)) => return result,
                    // A refusal stores nothing, so only the writes that it rested on are in doubt.
                    (Event::Outcome(Err(error)), Some(Err(_)))
                        if error.kind() == ErrorKind::OutcomeUnknown =>
                    {
                        break;
                    }
                    (Event::Outcome(Err(error)), _) => return Err(error.with_key(&key.raw)),
                    (Event::LostPlace | Event::Outcome(Ok(())), _) => break,
                }
            }
            self.db.begin_write()?;
        }
    }

    /// Writes for the key's callers, until none is left.
    async fn serve(self, key: Key<M::New>, mut line: Line) {
        let committer = &self.committer;
        let mut retries = committer.db.retries(Instant::now());
        let mut longest = MAX_RUN;
        while let Some(deadline) = committer.queues.refill(&mut line) {
            let Some((route, found)) = self.prepare_run(&key, &mut line.callers).await else {
                continue;
            };
            let (run, staged) = self.fold(route, found, &mut line.callers, longest).await;
            if run.is_empty() {
                continue;
            }
            let staged = Arc::new(staged);
            let committed = self.commit(&key, route, staged.clone(), run.clone()).await;
            let is_not_stored = match &committed {
                Ok(verdict) => *verdict == Verdict::LeftOut,
                Err(error) => error.kind() != ErrorKind::OutcomeUnknown,
            };
            if is_not_stored {
                run.iter().for_each(Caller::note_not_stored);
            }
            let outcome = match committed {
                Ok(Verdict::Stored) => Some(Ok(())),
                Ok(Verdict::LeftOut) => None,
                // One write may be at fault, and it must fail alone.
                Err(error) if run.len() > 1 && is_about_data(&error) => {
                    longest = run.len() / 2;
                    None
                }
                Err(error) if error.is_taken_value() => {
                    let is_free = self.free_values(route, &staged).await.unwrap_or(false);
                    (!is_free).then(|| Err(without_key(&error)))
                }
                Err(error) => {
                    retries.deadline = deadline;
                    retries.after_lost_race(error).await.err().map(Err)
                }
            };
            if let Some(outcome) = outcome {
                run.iter().for_each(|caller| caller.answer(outcome.clone()));
                retries = committer.db.retries(deadline);
                longest = MAX_RUN.min(2 * longest);
            } else {
                run.into_iter().rev().for_each(|caller| line.callers.push_front(caller));
            }
        }
    }

    /// Guesses the route, and reads for it. That is after all of `callers` began, so it is stale for
    /// none of them. If it fails, so do those that needed it.
    async fn prepare_run(
        &self,
        key: &Key<M::New>,
        callers: &mut VecDeque<Caller>,
    ) -> Option<(Route, Found)> {
        let reads = callers.iter().map(|caller| caller.reads).max()?;
        let (error, needed_from) = match self.expected_route(key).await {
            Ok(route) => match self.find(route, key, reads).await {
                Ok(found) => return Some((route, found)),
                Err(error) => (error, Reads::Value),
            },
            Err(error) => (error, Reads::Nothing),
        };
        let failed = callers.iter().filter(|caller| caller.reads >= needed_from);
        failed.for_each(|caller| caller.answer(Err(error.clone())));
        callers.retain(|caller| caller.reads < needed_from);
        None
    }

    /// The route under the state that was last seen, which the commit must confirm.
    async fn expected_route(&self, key: &Key<M::New>) -> Result<Route> {
        let db = &self.committer.db;
        match self.route(Source::Latest(db), &self.last_seen_state(), key).await {
            // In the last phase a key needs no old one.
            Err(_) => self.route(Source::Latest(db), &self.state().await?, key).await,
            route => route,
        }
    }

    /// Takes up to `longest` callers from the front, and returns them with what they write together.
    async fn fold(
        &self,
        route: Route,
        mut found: Found,
        callers: &mut VecDeque<Caller>,
        longest: usize,
    ) -> (Vec<Caller>, Staged) {
        let is_shared = longest.min(callers.len()) > 1;
        let mut run = Vec::new();
        let mut folded = Staged::default();
        while run.len() < longest
            && let Some(caller) = callers.pop_front()
        {
            let staged = match caller.ask(route, &found).await {
                Answer::Staged(staged) => staged,
                Answer::Gone => continue,
                // Those that are polled queue again at once, so all the others cost this one wait.
                Answer::NotPolled => {
                    caller.lose_place();
                    callers.drain(..).for_each(Caller::lose_place);
                    break;
                }
            };
            if !folded.can_take(&staged) || self.hides_refusal(&folded, &staged).await {
                callers.push_front(caller);
                break;
            }
            // Once other writes may rest on it, it can no longer be left out.
            if is_shared && !caller.put_in_doubt() {
                continue;
            }
            run.push(caller);
            let is_last = callers.is_empty() || found.apply(&staged, &self.db).is_err();
            folded.take(staged);
            if is_last {
                break;
            }
        }
        (run, folded)
    }

    /// Whether `later` replaces what the commit of `earlier` might refuse, such as a taken value.
    async fn hides_refusal(&self, earlier: &Staged, later: &Staged) -> bool {
        if earlier.is_empty() || later.is_empty() {
            return false;
        }
        let db = &self.committer.db;
        match (earlier.markers(db).await, later.markers(db).await) {
            (Ok(earlier), Ok(later)) => earlier.iter().any(|marker| !later.contains(marker)),
            _ => true,
        }
    }
}

/// The error for a taken value. The caller adds its own key, whichever side was refused.
fn without_key(taken: &Error) -> Error {
    let property = taken.property().unwrap_or_default();
    let message = format!("another entity has this value of {property:?}");
    Error::new(ErrorKind::AlreadyExists, message).with_property(property)
}
