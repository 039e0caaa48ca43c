//! The service's texts, which tell apart the causes that share a status code.
//!
//! Google does not promise to keep them. A text that is not here leaves the code to decide.

use super::request::RequestKind;
use crate::status::Code;
use crate::transport::Rpc;

/// Why the service turned a request away.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// An insert found its entity, or an update found none.
    Existence,
    /// The entity is not at the version that the write was based on.
    WrongVersion,
    DeadTransaction,
    MissingIndex,
    BuildingIndex,
    BadCursor,
    NoDatabase,
    NativeMode,
    /// The database's customer-managed key is disabled, or out of the service's reach.
    NoEncryptionKey,
    /// A quota that waiting will not restore.
    QuotaUsedUp,
    TooLarge,
    /// A transaction has over 25 entity groups, in the mode OPTIMISTIC_WITH_ENTITY_GROUPS.
    TooManyGroups,
    /// The client's own: the commit's keys could not be locked in NDB's cache.
    #[cfg(feature = "ndb-cache")]
    NoCacheLock,
}

/// Words in lower case, the code that they must come with, if any, and what they mean. The first
/// row that fits decides. "Both emulators" share the service's own validator and texts.
const TEXTS: &[(&str, Option<Code>, Cause)] = {
    use Cause::*;
    use Code::{AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted};
    &[
        // Both emulators. These go on to print a key or an index, so they are looked for first.
        ("no entity to update", Some(NotFound), Existence),
        ("entity already exists", Some(AlreadyExists), Existence),
        ("no matching index found", Some(FailedPrecondition), MissingIndex),
        // Both emulators. The second is for a version above the stored one.
        ("does not match the required base version", None, WrongVersion),
        ("invalid base version", None, WrongVersion),
        // The service, in googleapis/python-datastore#180.
        ("transaction has expired", None, DeadTransaction),
        ("no longer valid", Some(InvalidArgument), DeadTransaction),
        // The legacy emulator.
        ("transaction closed", None, DeadTransaction),
        // The Firestore emulator, which goes on with "closed" or "expired".
        ("transaction is invalid or", None, DeadTransaction),
        // Both emulators have this text, and App Engine's users quote it from the service.
        ("too many entity groups", None, TooManyGroups),
        // Google's guide to customer-managed encryption keys.
        ("customer-managed encryption key", None, NoEncryptionKey),
        // The service, as its users quote it: "The database (default) does not exist for project
        // p". And in GoogleCloudPlatform/spring-cloud-gcp#3142: "The project p does not exist."
        ("the database", Some(NotFound), NoDatabase),
        ("the project", Some(NotFound), NoDatabase),
        // The service, as its users quote it.
        ("not available for firestore in native mode", None, NativeMode),
        // Both emulators have this text, and App Engine's users quote it from the service.
        ("not ready to serve", Some(FailedPrecondition), BuildingIndex),
        // Google's table of errors names a missing index as the usual cause of this code.
        ("index", Some(FailedPrecondition), MissingIndex),
        // Both emulators. The second is for bytes that are no cursor at all.
        ("cursor", Some(InvalidArgument), BadCursor),
        ("error parsing protocol message", Some(InvalidArgument), BadCursor),
        // The service, as its users quote it. Google's "Understand error codes" gives two other
        // texts with "quota" for traffic that grows too fast, and those are to be retried.
        ("quota exceeded", Some(ResourceExhausted), QuotaUsedUp),
        // gRPC's limit on a message, in the Firestore emulator.
        ("exceeds maximum", Some(ResourceExhausted), TooLarge),
    ]
};

impl Cause {
    /// What the service means by this answer to `request`, if it is known.
    pub fn of(code: Code, message: &str, request: RequestKind) -> Option<Self> {
        // The service puts users' names between quotes, and those must decide nothing.
        let text = message.split('"').next().unwrap_or_default().to_ascii_lowercase();
        let known = TEXTS.iter().find(|(words, only_with, cause)| {
            only_with.is_none_or(|it| it == code)
                && cause.can_befall(request)
                && text.contains(words)
        });
        // A missing database has also been reported with no text at all.
        let is_about_no_entity = message.is_empty() || !request.needs_entity;
        match known {
            Some(&(.., cause)) => Some(cause),
            None => (code == Code::NotFound && is_about_no_entity).then_some(Self::NoDatabase),
        }
    }

    /// Whether it fails every request to the database, before any part of one is applied.
    pub fn is_about_database(self) -> bool {
        matches!(self, Self::NoDatabase | Self::NativeMode | Self::NoEncryptionKey)
    }

    fn can_befall(self, request: RequestKind) -> bool {
        match self {
            Self::Existence | Self::WrongVersion => request.rpc == Rpc::Commit,
            Self::DeadTransaction => request.in_transaction,
            Self::MissingIndex | Self::BuildingIndex => request.is_query(),
            Self::BadCursor => request.has_cursor,
            _ => true,
        }
    }
}
