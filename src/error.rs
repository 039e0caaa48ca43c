//! The library's one error type.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

/// A result whose error is this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller acts on.
///
/// After a failed write, every kind means "not stored", except
/// [`OutcomeUnknown`](Self::OutcomeUnknown) and [`PartlyStored`](Self::PartlyStored).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An `insert` found its key taken.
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
    /// A key, key string or `Stored` belongs to another project, database or namespace, or a
    /// mandatory namespace was not chosen.
    WrongPartition,
    /// A write was made through a read-only handle or transaction.
    ReadOnly,
    /// The call cannot be made here or with these arguments, such as a write through the handle
    /// inside a transaction.
    Misuse,
    /// A setting or a file given to the library is wrong.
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
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    /// Values of the layers above, such as the key, which add the accessors for them.
    details: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner { kind, message: message.into(), source: None, details: Vec::new() }))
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

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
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
