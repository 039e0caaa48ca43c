//! What a failed attempt means.

use crate::error::{Error, ErrorKind};
use crate::status::Code;
use crate::transport::{Delivery, RpcFailure};

/// What can be concluded from a failure, and so what may be done next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It never left, for a reason that may pass.
    NotSent,
    /// It lost to another writer, or its transaction is over.
    Contention,
    /// It was not applied, by a service that is in trouble for now.
    Overloaded,
    /// The token was not accepted. A fresh one may be.
    StaleToken,
    /// It was turned away, and would be again.
    Refused,
    /// It may have been applied, or may yet be.
    Unclear,
}

impl RpcFailure {
    pub(crate) fn verdict(&self) -> Verdict {
        match (self.delivery, self.code) {
            (Delivery::Unanswered, _) => Verdict::Unclear,
            (Delivery::KnownNotApplied, _) => Verdict::Overloaded,
            (Delivery::NeverSent, Code::Unavailable | Code::DeadlineExceeded) => Verdict::NotSent,
            (Delivery::NeverSent, _) => Verdict::Refused,
            (_, Code::Aborted) => Verdict::Contention,
            (_, Code::InvalidArgument)
                if self.says("transaction has expired") || self.says("no longer valid") =>
            {
                Verdict::Contention
            }
            (_, Code::ResourceExhausted) if self.says("quota") || self.says("exceeds maximum") => {
                Verdict::Refused
            }
            (_, Code::ResourceExhausted) => Verdict::Overloaded,
            (_, Code::Unauthenticated) => Verdict::StaleToken,
            (
                _,
                Code::AlreadyExists
                | Code::NotFound
                | Code::FailedPrecondition
                | Code::InvalidArgument
                | Code::PermissionDenied
                | Code::OutOfRange
                | Code::Unimplemented,
            ) => Verdict::Refused,
            (
                _,
                Code::Unavailable
                | Code::DeadlineExceeded
                | Code::Internal
                | Code::Unknown
                | Code::Cancelled
                | Code::DataLoss,
            ) => Verdict::Unclear,
        }
    }

    /// Whether the rest of a refused commit might succeed without one of its writes.
    pub(crate) fn may_be_one_writes_fault(&self) -> bool {
        self.delivery == Delivery::Answered
            && matches!(self.verdict(), Verdict::Refused | Verdict::Contention)
            && self.code != Code::PermissionDenied
            && !(self.code == Code::ResourceExhausted && self.says("quota"))
    }

    /// Whether a version check, or the entity that it was for, turned a commit away.
    pub(crate) fn is_failed_check(&self) -> bool {
        self.delivery == Delivery::Answered
            && matches!(self.code, Code::FailedPrecondition | Code::NotFound)
    }

    /// Whether the service may have more traffic than it can take.
    pub(crate) fn is_push_back(&self) -> bool {
        self.delivery != Delivery::NeverSent
            && matches!(
                self.code,
                Code::ResourceExhausted | Code::Unavailable | Code::DeadlineExceeded
            )
    }

    pub(crate) fn says(&self, words: &str) -> bool {
        self.message.to_ascii_lowercase().contains(words)
    }

    /// The error for a call that gives up here. The service's text may quote keys, so it is left
    /// out if any of those were `secret`.
    pub(crate) fn to_error(&self, secret: bool) -> Error {
        let (kind, summary) = match self.code {
            _ if self.verdict() == Verdict::Contention => {
                (ErrorKind::Contention, "other writers kept winning")
            }
            Code::FailedPrecondition if self.says("index") => {
                (ErrorKind::MissingIndex, "the query needs a composite index")
            }
            Code::DeadlineExceeded => (ErrorKind::Timeout, "the call ran out of time"),
            Code::Unavailable | Code::Cancelled => {
                (ErrorKind::Unavailable, "the service is unavailable")
            }
            Code::ResourceExhausted => {
                (ErrorKind::Exhausted, "a quota or the service's capacity is used up")
            }
            Code::Unauthenticated => {
                (ErrorKind::Unauthenticated, "the credentials were not accepted")
            }
            Code::PermissionDenied => {
                (ErrorKind::PermissionDenied, "the credentials lack a permission")
            }
            Code::InvalidArgument if self.says("cursor") => {
                (ErrorKind::InvalidPageToken, "the service no longer accepts this position")
            }
            _ if self.verdict() == Verdict::Refused => {
                (ErrorKind::Rejected, "the service refused the request")
            }
            _ => (ErrorKind::Internal, "the service failed"),
        };
        if secret && matches!(self.delivery, Delivery::Answered | Delivery::KnownNotApplied) {
            return Error::new(
                kind,
                format!(
                    "{summary} ({:?}; its text is withheld, as it may hold a secret key)",
                    self.code
                ),
            );
        }
        Error::new(kind, format!("{summary} ({self})"))
    }
}

pub(crate) fn outcome_unknown(cause: Error) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, "the write may or may not have been stored")
        .caused_by(cause)
}

pub(crate) fn timeout(while_doing: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("the call ran out of time {while_doing}"))
}

/// For work whose task is gone.
pub(crate) fn runtime_ended() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the call needs a running tokio runtime with its timers on, and lost it",
    )
}
