//! The bytes of a key's path.

use std::num::NonZeroU8;
use std::ops::Deref;
use std::sync::Arc;

/// Enough for a root with an ID from the service, and a kind of 18 letters.
const MAX_SHORT: usize = 31;

/// A key is cloned several times in each call, which for a short path takes no allocation or count.
#[derive(Clone)]
pub(super) enum Path {
    Short(ShortPath),
    Long(Arc<[u8]>),
}

/// It is laid out so that a `Path` is four whole words.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct ShortPath {
    bytes: [u8; MAX_SHORT],
    len: NonZeroU8,
}

impl From<&[u8]> for Path {
    #[inline]
    fn from(path: &[u8]) -> Self {
        match u8::try_from(path.len()).ok().and_then(NonZeroU8::new) {
            Some(len) if path.len() <= MAX_SHORT => {
                let mut short = ShortPath { bytes: [0; MAX_SHORT], len };
                short.bytes[..path.len()].copy_from_slice(path);
                Self::Short(short)
            }
            _ => Self::Long(path.into()),
        }
    }
}

impl Deref for Path {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(short) => &short.bytes[..usize::from(short.len.get())],
            Self::Long(bytes) => bytes,
        }
    }
}
