//! The bytes of a key's path.

use std::ops::Deref;
use std::sync::Arc;

/// Enough for a root with an ID from the service, and a kind of 17 letters.
const MAX_SHORT: usize = 30;

/// A key is cloned several times in each call, which for a short path takes no allocation or count.
#[derive(Clone)]
pub(super) enum Path {
    Short { len: u8, bytes: [u8; MAX_SHORT] },
    Long(Arc<[u8]>),
}

impl From<&[u8]> for Path {
    #[inline]
    fn from(path: &[u8]) -> Self {
        let mut bytes = [0; MAX_SHORT];
        let Some(used) = bytes.get_mut(..path.len()) else { return Self::Long(path.into()) };
        used.copy_from_slice(path);
        Self::Short { len: path.len() as u8, bytes }
    }
}

impl Deref for Path {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short { len, bytes } => &bytes[..usize::from(*len).min(MAX_SHORT)],
            Self::Long(bytes) => bytes,
        }
    }
}
