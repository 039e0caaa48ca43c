//! Pages and their tokens.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use prost::Message;

use crate::error::{Error, ErrorKind, Result};
use crate::wire::hash;

const CHECKSUM_BYTES: usize = 8;
const MAX_TEXT: usize = 1 << 20;

/// Some rows of a query, and where the next ones start.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Page<R> {
    /// The rows, in the query's order.
    pub items: Vec<R>,
    /// The token for the next page. It is `None` exactly when no row followed.
    pub next: Option<PageToken>,
}

impl<R> Page<R> {
    /// A page that no query gave, for a test double to return.
    pub fn new(items: Vec<R>, next: Option<PageToken>) -> Self {
        Self { items, next }
    }
    /// The same page with each row converted, say into what a handler returns.
    pub fn map<U>(self, convert: impl FnMut(R) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next: self.next }
    }
}

/// A position in one query's rows, in one namespace. Its text form is safe in a URL.
///
/// It is checked, not encrypted: whoever decodes it can see the last row's key and sort values.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PageToken(Vec<u8>);

/// Where a query resumes.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Position {
    /// The service's cursor for each part, or the one position in a sharded index.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub cursors: Vec<Bytes>,
    /// How many rows came before, which counts against the query's limit.
    #[prost(uint64, tag = "2")]
    pub rows: u64,
    /// Where the last row stands, if the client merges the rows. None up to there is shown again.
    #[prost(bytes = "bytes", tag = "3")]
    pub last_order: Bytes,
}

fn checksum(fingerprint: &[u8], position: &[u8]) -> Vec<u8> {
    hash::digest([fingerprint, position])[..CHECKSUM_BYTES].to_vec()
}

pub(crate) fn invalid_token() -> Error {
    Error::new(
        ErrorKind::InvalidPageToken,
        "the page token is damaged, or from another query or namespace",
    )
}

impl PageToken {
    pub(crate) fn new(fingerprint: &[u8], position: &Position) -> Self {
        Self::sealed(fingerprint, position.encode_to_vec())
    }

    pub(crate) fn sealed(fingerprint: &[u8], mut bytes: Vec<u8>) -> Self {
        bytes.extend(checksum(fingerprint, &bytes));
        Self(bytes)
    }

    pub(crate) fn open(&self, fingerprint: &[u8]) -> Result<Position> {
        match self.0.split_last_chunk::<CHECKSUM_BYTES>() {
            Some((position, found)) if *found == *checksum(fingerprint, position) => {
                Position::decode(position).map_err(|_| invalid_token())
            }
            _ => Err(invalid_token()),
        }
    }
}

impl fmt::Display for PageToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(&self.0))
    }
}

impl FromStr for PageToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT {
            return Err(invalid_token());
        }
        match URL_SAFE_NO_PAD.decode(text) {
            Ok(bytes) if bytes.len() > CHECKSUM_BYTES => Ok(Self(bytes)),
            _ => Err(invalid_token()),
        }
    }
}

#[cfg(feature = "serde")]
crate::model::types::json::as_text!(PageToken);

/// Shows no content, since a cursor holds key names.
impl fmt::Debug for PageToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PageToken").finish_non_exhaustive()
    }
}
