//! Pages and their tokens.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::error::Unspecified;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use prost::Message;

use crate::error::{Error, ErrorKind, Result};
use crate::model::key::text::as_written;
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
    /// The token for the next page. It is `None` exactly when no row followed, except that a page
    /// that was reached by going back always leads on to where it came from.
    pub next: Option<PageToken>,
    /// The token for the page before, if the query is [`reversible`](crate::Query::reversible) and
    /// this is not the first page.
    #[cfg_attr(feature = "serde", serde(default))]
    pub previous: Option<PageToken>,
}

impl<R> Page<R> {
    /// A page that no query gave, for a test double to return.
    pub fn new(items: Vec<R>, next: Option<PageToken>) -> Self {
        Self { items, next, previous: None }
    }
    /// The same page with each row converted, say into what a handler returns.
    pub fn map<U>(self, convert: impl FnMut(R) -> U) -> Page<U> {
        let Self { items, next, previous } = self;
        Page { items: items.into_iter().map(convert).collect(), next, previous }
    }
}

/// A position in one query's rows, in one namespace. Its text form is safe in a URL.
///
/// Whoever decodes it can see the last row's key and sort values, unless the client has a
/// [`page_token_key`](crate::Builder::page_token_key).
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
    /// Which way it leads. It is unset until a position is first turned round.
    #[prost(bool, optional, tag = "4")]
    pub is_backward: Option<bool>,
    /// The parts that have no rows this way, since none of them lay behind it when it was turned.
    #[prost(uint32, repeated, tag = "5")]
    pub finished: Vec<u32>,
    /// The `last_order` from before it was turned, for as long as it has not moved.
    #[prost(bytes = "bytes", tag = "6")]
    pub order_behind: Bytes,
}

/// Which way a page is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Travel {
    Forward,
    Backward,
}

impl Position {
    pub fn travel(&self) -> Travel {
        if self.is_backward() { Travel::Backward } else { Travel::Forward }
    }

    /// Whether no row can lie behind it.
    pub fn is_at_start(&self) -> bool {
        self.cursors.is_empty() && self.finished.is_empty()
    }

    pub fn has_finished(&self, part: usize) -> bool {
        self.finished.iter().any(|finished| *finished as usize == part)
    }

    /// The start of the rows, for going the other way.
    pub fn other_end(&self) -> Self {
        Self { is_backward: Some(!self.is_backward()), ..Self::default() }
    }

    /// The same place among the rows of a query with so many parts, facing the other way.
    pub fn turned(&self, parts: usize) -> Self {
        let is_unread = |part: &usize| {
            self.cursors.get(*part).is_none_or(Bytes::is_empty) && !self.has_finished(*part)
        };
        Self {
            cursors: self.cursors.clone(),
            finished: (0..parts).filter(is_unread).map(|part| part as u32).collect(),
            last_order: self.order_behind.clone(),
            order_behind: self.last_order.clone(),
            ..self.other_end()
        }
    }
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

/// What protects the position in a token, and ties it to the fingerprint of one query.
pub(crate) enum TokenSeal {
    /// It catches damage and mix-ups, and hides nothing.
    Checksum,
    /// A token is a random nonce and the encrypted position. The other keys only open.
    Encrypted { key: [u8; 32], other_keys: Vec<[u8; 32]> },
}

fn cipher(key: &[u8; 32]) -> Result<RandomizedNonceKey, Unspecified> {
    RandomizedNonceKey::new(&AES_256_GCM_SIV, key)
}

impl TokenSeal {
    pub fn seal(&self, fingerprint: &[u8], position: &Position) -> Result<PageToken> {
        self.seal_bytes(fingerprint, position.encode_to_vec())
    }

    pub fn seal_bytes(&self, fingerprint: &[u8], mut bytes: Vec<u8>) -> Result<PageToken> {
        match self {
            Self::Checksum => bytes.extend(checksum(fingerprint, &bytes)),
            Self::Encrypted { key, .. } => {
                let nonce = cipher(key)
                    .and_then(|cipher| {
                        cipher.seal_in_place_append_tag(Aad::from(fingerprint), &mut bytes)
                    })
                    .map_err(|_| {
                        Error::new(ErrorKind::Internal, "a page token could not be encrypted")
                    })?;
                bytes.splice(..0, *nonce.as_ref());
            }
        }
        Ok(PageToken(bytes))
    }

    pub fn open(&self, fingerprint: &[u8], token: &PageToken) -> Result<Position> {
        let position = self.open_bytes(fingerprint, &token.0).ok_or_else(invalid_token)?;
        Position::decode(&*position).map_err(|_| invalid_token())
    }

    fn open_bytes(&self, fingerprint: &[u8], token: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Checksum => {
                let (position, found) = token.split_last_chunk::<CHECKSUM_BYTES>()?;
                (*found == *checksum(fingerprint, position)).then(|| position.to_vec())
            }
            Self::Encrypted { key, other_keys } => {
                let (nonce, encrypted) = token.split_first_chunk::<NONCE_LEN>()?;
                [key].into_iter().chain(other_keys).find_map(|key| {
                    let mut bytes = encrypted.to_vec();
                    let position = cipher(key).ok()?.open_in_place(
                        Nonce::from(nonce),
                        Aad::from(fingerprint),
                        &mut bytes,
                    );
                    position.ok().map(|position| position.to_vec())
                })
            }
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
        match URL_SAFE_NO_PAD.decode(as_written(text).trim_end_matches('=')) {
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
