//! Why a command failed, and the exit status that says so.

use std::error::Error as StdError;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use typed_datastore::{Error, ErrorKind};

use crate::terminal::note;

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug, Clone, Copy)]
pub enum Status {
    Other = 1,
    /// It is clap's too.
    Usage = 2,
    NotFound = 3,
    BadDump = 4,
    Denied = 5,
    Unreachable = 6,
    NoIndex = 7,
    Partial = 8,
    Declined = 9,
}

#[derive(Debug)]
pub struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn is_partial(&self) -> bool {
        matches!(self.status, Status::Partial)
    }

    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }

    pub fn in_file(self, path: &Path) -> Self {
        Self { message: format!("{}: {}", path.display(), self.message), ..self }
    }

    pub fn advising(self, advice: &str) -> Self {
        Self { message: format!("{}\n{advice}", self.message), ..self }
    }

    pub fn report(self) -> ExitCode {
        format!("error: {}", self.message).split('\n').for_each(note);
        ExitCode::from(self.status as u8)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            PartlyStored | OutcomeUnknown | Incomplete => Status::Partial,
            _ if error.line().is_some() => Status::BadDump,
            InvalidName | InvalidKey | InvalidQuery | WrongPartition | Misuse => Status::Usage,
            Unauthenticated | PermissionDenied => Status::Denied,
            // With no status, the service answered and the library could not use that.
            Internal if error.status().is_none() => Status::Other,
            _ if error.is_transient() => Status::Unreachable,
            MissingIndex | IndexNotReady => Status::NoIndex,
            _ => Status::Other,
        };
        let causes = std::iter::successors(Some(&error as &dyn StdError), |&it| it.source());
        Self::new(status, Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Status::Other, error.to_string())
    }
}
