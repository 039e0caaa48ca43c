//! What can go wrong with a call, and which call it strikes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::status::Code;
use crate::transport::Rpc;

/// Something that goes wrong with one call; see [`Engine::inject`](super::Engine::inject).
///
/// No fault breaks the service's contract: an atomic commit that is clearly refused, with
/// `Aborted` for example, is never applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The connection is refused, so the client knows that nothing was sent.
    ConnectionRefused,
    /// The service answers with this code, and applies nothing.
    FailBefore(Code),
    /// The service applies the request, and then answers with this code.
    FailAfter(Code),
    /// The service applies the first mutations of a non-transactional commit, and then fails it.
    /// Any other request fails with nothing applied.
    ApplyPrefix {
        /// How many are applied, at most.
        mutations: usize,
        /// What the service answers.
        code: Code,
    },
    /// The request is applied, and the connection breaks before the reply.
    CutConnection,
    /// The request never arrives, and the caller times out.
    LoseRequest,
    /// The request is applied, and the caller times out.
    LoseReply,
    /// The caller times out, and the request is applied this long afterwards.
    ApplyLate(Duration),
    /// The request arrives this much later, or never if the caller's time runs out first.
    Delay(Duration),
    /// A lookup defers half of its keys, rounded up, and a query sends an empty batch that is
    /// not its last. Other calls are unharmed.
    Defer,
    /// The call loses to another writer, which ends its transaction if it has one.
    Abort,
}

impl Fault {
    /// Any fault that a healthy deployment meets now and then.
    fn transient(rng: &mut Rng) -> Self {
        const CODES: [Code; 4] =
            [Code::Unavailable, Code::Unavailable, Code::DeadlineExceeded, Code::Internal];
        let code = rng.choice(CODES).unwrap_or(Code::Unavailable);
        let pause = Duration::from_millis(rng.u64(1..2_000));
        let all = [
            Self::ConnectionRefused,
            Self::FailBefore(code),
            Self::FailAfter(code),
            Self::ApplyPrefix { mutations: rng.usize(1..4), code },
            Self::CutConnection,
            Self::LoseRequest,
            Self::LoseReply,
            Self::ApplyLate(pause),
            Self::Delay(pause),
            Self::Defer,
            Self::Abort,
        ];
        rng.choice(all).unwrap_or(Self::Abort)
    }
}

/// The faults that are yet to strike.
pub(super) struct Faults {
    rng: Rng,
    /// Each with the number of calls that it has left.
    queued: BTreeMap<Rpc, VecDeque<(Fault, usize)>>,
    rate: f64,
    /// `None` stands for all transient faults.
    choices: Option<Vec<Fault>>,
}

impl Faults {
    pub fn new(rng: Rng) -> Self {
        Self { rng, queued: BTreeMap::new(), rate: 0.0, choices: None }
    }

    pub fn queue(&mut self, rpc: Rpc, fault: Fault, calls: usize) {
        if calls > 0 {
            self.queued.entry(rpc).or_default().push_back((fault, calls));
        }
    }

    pub fn at_random(&mut self, rate: f64, choices: Option<Vec<Fault>>) {
        self.rate = rate;
        self.choices = choices;
    }

    pub fn clear(&mut self) {
        self.queued.clear();
        self.rate = 0.0;
    }

    /// The fault of the call that is starting.
    pub fn next(&mut self, rpc: Rpc) -> Option<Fault> {
        if let Some(queue) = self.queued.get_mut(&rpc)
            && let Some((fault, calls)) = queue.pop_front()
        {
            if calls > 1 {
                queue.push_front((fault, calls - 1));
            }
            return Some(fault);
        }
        let strikes = self.rate > 0.0 && self.rng.f64() < self.rate;
        match &self.choices {
            _ if !strikes => None,
            Some(choices) => self.rng.choice(choices).copied(),
            None => Some(Fault::transient(&mut self.rng)),
        }
    }
}
