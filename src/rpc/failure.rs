//! What a failed attempt means.

use super::cause::Cause;
use super::mutation::Condition;
use super::request::RequestKind;
use crate::error::{Error, ErrorKind};
use crate::model::Version;
use crate::status::{Code, Status};
use crate::transport::{Delivery, RpcFailure};

/// What can be concluded from a failure, and so what may be done next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailureClass {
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

/// A failed attempt, and the request that it was for.
#[derive(Debug, Clone)]
pub(crate) struct FailedRequest {
    pub delivery: Delivery,
    pub code: Code,
    message: String,
    /// Whether the code and the message are the service's, and not the transport's.
    is_from_service: bool,
    cause: Option<Cause>,
    request: RequestKind,
}

impl FailedRequest {
    pub fn new(RpcFailure { delivery, code, message }: RpcFailure, request: RequestKind) -> Self {
        let is_from_service = delivery == Delivery::Answered;
        let cause = if is_from_service { Cause::of(code, &message, request) } else { None };
        Self { delivery, code, message, is_from_service, cause, request }
    }

    /// A commit that was held back, since NDB's cache failed so.
    #[cfg(feature = "ndb-cache")]
    pub(super) fn unlocked(failure: RpcFailure, request: RequestKind) -> Self {
        Self { cause: Some(Cause::NoCacheLock), ..Self::new(failure, request) }
    }

    pub fn class(&self) -> FailureClass {
        match (self.delivery, self.code) {
            (Delivery::Unanswered, _) => FailureClass::Unclear,
            (Delivery::KnownNotApplied, _) => FailureClass::Overloaded,
            (Delivery::NeverSent, Code::Unavailable | Code::DeadlineExceeded) => {
                FailureClass::NotSent
            }
            (Delivery::NeverSent, _) => FailureClass::Refused,
            _ if self.cause == Some(Cause::WrongVersion) => FailureClass::Refused,
            (_, code) if code.is_unclear() => FailureClass::Unclear,
            _ if self.cause == Some(Cause::DeadTransaction) => FailureClass::Contention,
            _ if self.cause.is_some() => FailureClass::Refused,
            (_, Code::Aborted) => FailureClass::Contention,
            (_, Code::ResourceExhausted) => FailureClass::Overloaded,
            (_, Code::Unauthenticated) => FailureClass::StaleToken,
            _ => FailureClass::Refused,
        }
    }

    /// The same failure, for a commit that it kept from being sent, or that is now known never to
    /// be applied.
    pub fn not_applied(self) -> Self {
        match self.class() {
            FailureClass::Unclear => Self { delivery: Delivery::KnownNotApplied, ..self },
            FailureClass::Refused => Self { delivery: Delivery::NeverSent, ..self },
            _ => self,
        }
    }

    /// Whether the service dealt with the request, if only to turn it away.
    pub fn is_verdict(&self) -> bool {
        self.delivery == Delivery::Answered
            && matches!(self.class(), FailureClass::Refused | FailureClass::Contention)
    }

    /// Whether the rest of a refused commit might succeed without one of its writes.
    pub fn may_be_one_writes_fault(&self) -> bool {
        self.is_verdict()
            && self.code != Code::PermissionDenied
            && self.cause != Some(Cause::QuotaUsedUp)
            && !self.is_about_database()
    }

    /// Whether a non-transactional commit that failed so may have applied some of its writes.
    pub fn may_have_applied_in_part(&self) -> bool {
        // The service checks who is asking before it looks at any write.
        let is_about_caller = self.is_from_service
            && matches!(self.code, Code::PermissionDenied | Code::Unauthenticated);
        self.delivery != Delivery::NeverSent && !self.is_about_database() && !is_about_caller
    }

    /// Whether a commit may have been turned away because a write did not meet `condition`.
    pub fn may_be_unmet(&self, condition: Condition) -> bool {
        if self.delivery != Delivery::Answered {
            return false;
        }
        match self.cause {
            Some(Cause::WrongVersion) => matches!(condition, Condition::At(_)),
            Some(Cause::Existence) | None => matches!(
                (self.code, condition),
                (Code::AlreadyExists, Condition::Absent)
                    | (Code::FailedPrecondition, Condition::At(_))
                    | (Code::NotFound, Condition::At(_) | Condition::Present)
            ),
            Some(_) => false,
        }
    }

    /// Whether a version check, or the entity that it was for, turned a commit away.
    pub fn is_failed_check(&self) -> bool {
        // Which version it is makes no difference.
        self.may_be_unmet(Condition::At(Version::default()))
    }

    /// Whether the service may have more traffic than it can take.
    pub fn is_push_back(&self) -> bool {
        self.delivery != Delivery::NeverSent
            && matches!(
                self.code,
                Code::ResourceExhausted | Code::Unavailable | Code::DeadlineExceeded
            )
    }

    /// Whether its transaction has more entity groups than the database's mode allows.
    pub fn is_over_group_limit(&self) -> bool {
        self.cause == Some(Cause::TooManyGroups) && self.is_verdict()
    }

    fn is_about_database(&self) -> bool {
        self.cause.is_some_and(Cause::is_about_database)
    }

    /// The service's answer. Its text may quote keys, so it is left out if any of those was secret.
    pub fn status(&self) -> Option<Status> {
        let message = if self.request.secret { "" } else { &self.message };
        self.is_from_service.then(|| Status::new(self.code, message))
    }

    /// The error for a call that gives up here.
    pub fn to_error(&self) -> Error {
        let (kind, summary) = self.meaning();
        let detail = if self.request.secret && self.is_from_service {
            "its text is withheld, as it may hold a secret key"
        } else {
            &self.message
        };
        Error::new(kind, format!("{summary} ({:?}: {detail})", self.code))
            .with_status(self.status())
    }

    fn meaning(&self) -> (ErrorKind, &'static str) {
        let class = self.class();
        if let Some(meaning) = self.cause.and_then(|cause| meaning_of(cause, class)) {
            return meaning;
        }
        match self.code {
            _ if class == FailureClass::Contention => {
                (ErrorKind::Contention, "other writers kept winning")
            }
            Code::InvalidArgument if self.request.is_query() => {
                (ErrorKind::InvalidQuery, "the service refused the query")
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
            _ if class == FailureClass::Refused => {
                (ErrorKind::Rejected, "the service refused the request")
            }
            _ => (ErrorKind::Internal, "the service failed"),
        }
    }
}

/// `None` where the code, or the write that failed, says it as well.
#[cfg_attr(not(feature = "ndb-cache"), expect(unused_variables))]
fn meaning_of(cause: Cause, class: FailureClass) -> Option<(ErrorKind, &'static str)> {
    Some(match cause {
        #[cfg(feature = "ndb-cache")]
        Cause::NoCacheLock => (
            if class == FailureClass::Refused { ErrorKind::Config } else { ErrorKind::Unavailable },
            "the write was not sent, as its keys could not be locked in NDB's cache",
        ),
        Cause::WrongVersion => (ErrorKind::Conflict, "an entity is not at the expected version"),
        Cause::MissingIndex => (ErrorKind::MissingIndex, "the query needs a composite index"),
        Cause::BuildingIndex => (
            ErrorKind::IndexNotReady,
            "the query's composite index is deployed, but still building",
        ),
        Cause::BadCursor => {
            (ErrorKind::InvalidPageToken, "the service no longer accepts this position")
        }
        Cause::NoDatabase => {
            (ErrorKind::Config, "the database does not exist: check its ID and the project's")
        }
        Cause::NativeMode => (ErrorKind::Config, "the database is not in Datastore mode"),
        Cause::NoEncryptionKey => {
            (ErrorKind::Config, "the service cannot use the database's encryption key")
        }
        Cause::TooManyGroups => (
            ErrorKind::Rejected,
            "a transaction takes 25 entity groups in this database, and `exactly_once` uses one: \
             use fewer, or change its concurrency mode from OPTIMISTIC_WITH_ENTITY_GROUPS",
        ),
        Cause::Existence | Cause::DeadTransaction | Cause::QuotaUsedUp | Cause::TooLarge => {
            return None;
        }
    })
}

impl From<FailedRequest> for Error {
    fn from(failure: FailedRequest) -> Self {
        failure.to_error()
    }
}
