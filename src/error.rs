//! The library's one error type.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::status::Status;

/// A result whose error is this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller acts on.
///
/// After a failed write, every kind means "not stored", except
/// [`OutcomeUnknown`](Self::OutcomeUnknown) and [`PartlyStored`](Self::PartlyStored). The manual says
/// [what to do about each](crate::manual::errors).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An `insert` found its key taken, or a write a unique value; then [`Error::property`] is the field.
    AlreadyExists,
    /// The entity to edit does not exist.
    NotFound,
    /// The entity was changed or deleted since the version that the write was based on.
    Conflict,
    /// Other writers kept winning until the call's time ran out.
    Contention,
    /// The write may have been stored, or may yet be.
    OutcomeUnknown,
    /// Of a write of many entities, some were stored and the rest were not; see [`Error::outcomes`].
    PartlyStored,
    /// A job came to its end, but some entities failed; see [`Error::summary`].
    Incomplete,
    /// Another worker is running this job, or this share of it.
    AlreadyRunning,
    /// A kind, key name, ID, property name, namespace or database name breaks a rule.
    InvalidName,
    /// A key string is damaged, a key is too large or of another kind, or a migration cannot map it.
    InvalidKey,
    /// A value cannot be stored: it breaks a limit of the service, or the model's `validate` refused it.
    InvalidValue,
    /// A stored value does not fit its field.
    Decode,
    /// The service cannot run this query, or not without missing rows.
    InvalidQuery,
    /// A page token is damaged, or belongs to another query or namespace.
    InvalidPageToken,
    /// The query needs a composite index; see [`Error::missing_index`].
    MissingIndex,
    /// The query needs an index that is still being built.
    IndexNotReady,
    /// A key, key string or `Stored` belongs to another project, database or namespace, or a
    /// mandatory namespace was not chosen.
    WrongPartition,
    /// A write was made through a read-only handle or transaction.
    ReadOnly,
    /// The call cannot be made here or with these arguments, such as a write through the handle
    /// inside a transaction.
    Misuse,
    /// A setting or a file given to the library is wrong, or the database is missing or unusable.
    Config,
    /// The service refused the request as invalid.
    Rejected,
    /// Credentials are missing, or were not accepted.
    Unauthenticated,
    /// The credentials lack a permission.
    PermissionDenied,
    /// A quota or the service's capacity is used up.
    Exhausted,
    /// The call's time ran out.
    Timeout,
    /// The service could not be reached, or kept failing.
    Unavailable,
    /// The handle was closed, or the runtime that served the call has ended.
    Closed,
    /// The service reported a fault of its own, or sent a reply that breaks its contract.
    Internal,
}

/// An error from this library: one word wide and cheap to clone.
///
/// ```
/// use typed_datastore::{Error, ErrorKind};
///
/// // What a test double for your own storage layer might return.
/// let error = Error::new(ErrorKind::Conflict, "someone else saved first");
/// assert_eq!(error.kind(), ErrorKind::Conflict);
/// ```
#[derive(Clone)]
pub struct Error(Arc<ErrorParts>);

#[derive(Clone)]
struct ErrorParts {
    kind: ErrorKind,
    message: String,
    /// A cause is here or in the message, never in both, so that a report shows it once.
    source: Option<Arc<dyn StdError + Send + Sync>>,
    status: Option<Status>,
    property: Option<String>,
    /// Values of the layers above, such as the key, which add the accessors for them.
    details: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(ErrorParts {
            kind,
            message: message.into(),
            source: None,
            status: None,
            property: None,
            details: Vec::new(),
        }))
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn misuse(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Misuse, message)
    }

    pub(crate) fn invalid_query(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidQuery, message)
    }

    pub(crate) fn invalid_value(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidValue, message)
    }

    pub(crate) fn timeout(while_doing: &str) -> Self {
        Self::new(ErrorKind::Timeout, format!("the call ran out of time {while_doing}"))
    }

    pub(crate) fn outcome_unknown(cause: Self) -> Self {
        Self::new(ErrorKind::OutcomeUnknown, "the write may or may not have been stored")
            .with_status(cause.status().cloned())
            .caused_by(cause)
    }

    /// For work that has no task to run it.
    pub(crate) fn runtime_ended() -> Self {
        Self::new(ErrorKind::Closed, "the call needs a running tokio runtime with its timers on")
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code and the text with which the service failed the call, if it answered.
    ///
    /// It is for logs and support cases. Act on the [`kind`](Self::kind), since one code can mean
    /// several things, and the texts change.
    pub fn status(&self) -> Option<&Status> {
        self.0.status.as_ref()
    }

    /// Whether the same call may succeed if it is made again later. Nothing was stored, so that is safe.
    ///
    /// The library has retried already, for as long as the call's timeout allowed.
    /// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) is not transient, since a repeat could apply
    /// the write twice.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::{Contention, Exhausted, Internal, Timeout, Unavailable};
        matches!(self.kind(), Contention | Exhausted | Internal | Timeout | Unavailable)
    }

    /// The property at fault, if the error is about one. Inside a struct or a list it is a path,
    /// such as `phones[2].number`.
    pub fn property(&self) -> Option<&str> {
        self.0.property.as_deref()
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    pub(crate) fn with_status(mut self, status: Option<Status>) -> Self {
        Arc::make_mut(&mut self.0).status = status;
        self
    }

    pub(crate) fn with_property(mut self, property: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).property = Some(property.into());
        self
    }

    /// Sets the error that [`source`](StdError::source) returns.
    pub(crate) fn caused_by(mut self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// Says where it happened, in front of the message.
    pub(crate) fn context(mut self, place: impl fmt::Display) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        inner.message = format!("{place}: {}", inner.message);
        self
    }

    pub(crate) fn with_detail(mut self, detail: impl Any + Send + Sync) -> Self {
        Arc::make_mut(&mut self.0).details.push(Arc::new(detail));
        self
    }

    pub(crate) fn detail<D: Any>(&self) -> Option<&D> {
        self.0.details.iter().find_map(|detail| detail.downcast_ref())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Readable as it is, since this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)?;
        match &self.0.source {
            Some(source) => write!(f, " (caused by {source:?})"),
            None => Ok(()),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
