//! Which kinds have secret keys, for keys that come without the model that says so.

use std::sync::LazyLock;

use crate::wire::key::RawKey;

/// The kind of a `secret_key` model. The derive registers it when the program is linked, so it is
/// known even if the model is never used.
#[doc(hidden)]
pub struct SecretKind(pub &'static str);

inventory::collect!(SecretKind);

static KINDS: LazyLock<Vec<&str>> =
    LazyLock::new(|| inventory::iter::<SecretKind>.into_iter().map(|kind| kind.0).collect());

#[inline]
pub(crate) fn is_secret_kind(kind: &str) -> bool {
    KINDS.contains(&kind)
}

pub(crate) fn any_kind_is_secret() -> bool {
    !KINDS.is_empty()
}

/// Whether the key or one of its ancestors is of such a kind. It has to parse the path.
pub(super) fn has_secret_kind(key: &RawKey) -> bool {
    any_kind_is_secret() && key.elements().any(|element| is_secret_kind(element.kind))
}
