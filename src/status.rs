//! What the service answers when it fails a request.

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
    /// An update found no entity, or there is no such database.
    NotFound = 5,
    /// An insert found its key taken.
    AlreadyExists = 6,
    /// The credentials lack a permission.
    PermissionDenied = 7,
    /// A quota or the service's capacity is used up.
    ResourceExhausted = 8,
    /// A version check failed, an index is missing, or the database cannot be used.
    FailedPrecondition = 9,
    /// Another writer won.
    Aborted = 10,
    /// An argument is past its valid range.
    OutOfRange = 11,
    /// The backend lacks this feature.
    Unimplemented = 12,
    /// The service is at fault.
    Internal = 13,
    /// The service or the network is down.
    Unavailable = 14,
    /// The service has lost or damaged data.
    DataLoss = 15,
    /// The credentials were not accepted.
    Unauthenticated = 16,
}

impl Code {
    /// The code with this number in gRPC, or `None` for success.
    pub(crate) fn from_number(number: i32) -> Option<Self> {
        Some(match number {
            0 => return None,
            1 => Self::Cancelled,
            3 => Self::InvalidArgument,
            4 => Self::DeadlineExceeded,
            5 => Self::NotFound,
            6 => Self::AlreadyExists,
            7 => Self::PermissionDenied,
            8 => Self::ResourceExhausted,
            9 => Self::FailedPrecondition,
            10 => Self::Aborted,
            11 => Self::OutOfRange,
            12 => Self::Unimplemented,
            13 => Self::Internal,
            14 => Self::Unavailable,
            15 => Self::DataLoss,
            16 => Self::Unauthenticated,
            _ => Self::Unknown,
        })
    }

    pub(crate) fn grpc_name(self) -> &'static str {
        match self {
            Self::Cancelled => "CANCELLED",
            Self::Unknown => "UNKNOWN",
            Self::InvalidArgument => "INVALID_ARGUMENT",
            Self::DeadlineExceeded => "DEADLINE_EXCEEDED",
            Self::NotFound => "NOT_FOUND",
            Self::AlreadyExists => "ALREADY_EXISTS",
            Self::PermissionDenied => "PERMISSION_DENIED",
            Self::ResourceExhausted => "RESOURCE_EXHAUSTED",
            Self::FailedPrecondition => "FAILED_PRECONDITION",
            Self::Aborted => "ABORTED",
            Self::OutOfRange => "OUT_OF_RANGE",
            Self::Unimplemented => "UNIMPLEMENTED",
            Self::Internal => "INTERNAL",
            Self::Unavailable => "UNAVAILABLE",
            Self::DataLoss => "DATA_LOSS",
            Self::Unauthenticated => "UNAUTHENTICATED",
        }
    }

    /// Whether an atomic commit that fails with this code may still have been applied.
    pub(crate) fn is_unclear(self) -> bool {
        use Code::{Cancelled, DataLoss, DeadlineExceeded, Internal, Unavailable, Unknown};
        matches!(self, Cancelled | Unknown | DeadlineExceeded | Internal | Unavailable | DataLoss)
    }
}

/// The service's own account of a failure; see [`Error::status`](crate::Error::status).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{code:?}: {message}")]
#[non_exhaustive]
pub struct Status {
    /// What kind of failure it is.
    pub code: Code,
    /// What happened, in the service's words. They may quote keys, so this is empty after a
    /// request that carried a key of a `secret_key` kind.
    pub message: String,
}

impl Status {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}
