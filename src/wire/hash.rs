//! The hash behind every stored layout.

use sha2::{Digest, Sha256};

/// SHA-256 over the parts, each preceded by its length as four big-endian bytes.
pub(crate) fn digest<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        let part = part.as_ref();
        hasher.update((part.len() as u32).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

/// Plain SHA-256 of a text, in lowercase hex.
pub(crate) fn hex_sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}
