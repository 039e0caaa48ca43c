//! How the engine refuses a request.

pub(super) use crate::status::{Code, Status};
use crate::transport::{Delivery, RpcFailure};

impl Status {
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(super) fn into_failure(self, delivery: Delivery) -> RpcFailure {
        RpcFailure { delivery, code: self.code, message: self.message }
    }
}

pub(super) type Result<T, E = Status> = std::result::Result<T, E>;

/// Returns `INVALID_ARGUMENT` with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::memory::status::Status::invalid(format!($($message)+)).into());
        }
    };
}
pub(super) use require;
