//! The bytes of a key's path.

use std::num::NonZeroU32;
use std::ops::Deref;
use std::sync::Arc;

/// Enough for a root with an ID from the service, and a kind of 15 letters.
const MAX_SHORT: usize = 28;

/// A key is cloned several times in each call, which for a short path takes no allocation or count.
#[derive(Clone)]
pub(super) enum Path {
    Short(ShortPath),
    Long(Arc<[u8]>),
}

/// It is laid out so that a `Path` is four words.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct ShortPath {
    bytes: [u8; MAX_SHORT],
    len: NonZeroU32,
}

impl Path {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn concat<const N: usize>(pieces: [&[u8]; N]) -> Self {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        let Some(len) = NonZeroU32::new(len as u32).filter(|_| len <= MAX_SHORT) else {
            return Self::Long(pieces.concat().into());
        };
        let mut bytes = [0; MAX_SHORT];
        let mut end = 0;
        for piece in pieces {
            bytes[end..end + piece.len()].copy_from_slice(piece);
            end += piece.len();
        }
        Self::Short(ShortPath { bytes, len })
    }
}

impl From<&[u8]> for Path {
    #[inline]
    fn from(path: &[u8]) -> Self {
        if path.len() <= MAX_SHORT { Self::concat([path]) } else { Self::Long(path.into()) }
    }
}

impl Deref for Path {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(short) => &short.bytes[..short.len.get() as usize],
            Self::Long(bytes) => bytes,
        }
    }
}
