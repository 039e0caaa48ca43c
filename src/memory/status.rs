//! How the engine refuses a request.

use crate::transport::{Delivery, Failure};

/// A status with which the service fails a call. `code as i32` is its number in gRPC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The call was cancelled on its way.
    Cancelled = 1,
    /// Nothing is known of the cause.
    Unknown = 2,
    /// The request breaks a rule or a limit, or its transaction has ended.
    InvalidArgument = 3,
    /// The call's time ran out.
    DeadlineExceeded = 4,
    /// An update found no entity.
    NotFound = 5,
    /// An insert found its key taken.
    AlreadyExists = 6,
    /// The credentials lack a permission.
    PermissionDenied = 7,
    /// A quota or the service's capacity is used up.
    ResourceExhausted = 8,
    /// A version check failed, or an index is missing.
    FailedPrecondition = 9,
    /// Another writer won.
    Aborted = 10,
    /// The engine lacks this feature.
    Unimplemented = 12,
    /// The service is at fault.
    Internal = 13,
    /// The service or the network is down.
    Unavailable = 14,
    /// The credentials were not accepted.
    Unauthenticated = 16,
}

impl Code {
    /// Whether an atomic commit that fails with this code may still have been applied.
    pub(super) fn is_unclear(self) -> bool {
        use Code::{Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
        matches!(self, Cancelled | Unknown | DeadlineExceeded | Internal | Unavailable)
    }
}

/// The failure of a raw call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{code:?}: {message}")]
#[non_exhaustive]
pub struct Status {
    /// What kind of failure it is.
    pub code: Code,
    /// What happened, in words.
    pub message: String,
}

impl Status {
    pub(super) fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(super) fn into_failure(self, delivery: Delivery) -> Failure {
        Failure { delivery, code: tonic::Code::from_i32(self.code as i32), message: self.message }
    }
}

pub(super) type Result<T> = std::result::Result<T, Status>;

/// Returns `INVALID_ARGUMENT` with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::memory::status::Status::invalid(format!($($message)+)));
        }
    };
}
pub(super) use require;
