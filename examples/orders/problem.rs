//! What a handler answers when it fails.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use typed_datastore::{Error, ErrorKind};

pub struct Problem(pub StatusCode, pub String);

impl Problem {
    pub fn new(status: StatusCode, message: &str) -> Self {
        Self(status, message.to_owned())
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            InvalidName | InvalidKey | InvalidValue | InvalidPageToken => StatusCode::BAD_REQUEST,
            NotFound => StatusCode::NOT_FOUND,
            AlreadyExists => StatusCode::CONFLICT,
            Conflict => StatusCode::PRECONDITION_FAILED,
            // Nothing was stored, so the caller can try again. `OutcomeUnknown` is not among these.
            kind if error.is_transient() || kind == Closed => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        if status.is_server_error() {
            eprintln!("{error:?}");
            return Self(status, String::new());
        }
        Self(status, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}
