//! Credentials: the headers that they add, and failures that never quote a secret.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use google_cloud_auth::credentials::{CacheableResource, Credentials, EntityTag};
use google_cloud_auth::errors::CredentialsError;
use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Result;
use crate::status::Code;
use crate::transport::{CredentialsSource, RpcFailure};

/// So that revoked credentials do not cost a token request for each call.
const RENEWAL_PAUSE: Duration = Duration::from_secs(10);

/// Credentials, and the headers that they last gave.
pub(super) struct Auth {
    source: CredentialsSource,
    state: Mutex<AuthState>,
}

struct AuthState {
    credentials: Credentials,
    cached: Option<(EntityTag, Arc<HeaderMap>)>,
    renewed: Option<Instant>,
}

impl Auth {
    pub fn new(source: CredentialsSource) -> Result<Self> {
        let state = AuthState { credentials: source.build()?, cached: None, renewed: None };
        Ok(Self { source, state: Mutex::new(state) })
    }

    pub async fn headers(&self) -> Result<Arc<HeaderMap>, RpcFailure> {
        match self.current_headers().await {
            Err(failure) if failure.code == Code::Unauthenticated => {
                self.renew();
                self.current_headers().await
            }
            headers => headers,
        }
    }

    /// Builds the credentials anew, which is the only way to make Google's drop a token.
    ///
    /// They time it on a clock that stands still while the machine sleeps. They also stop
    /// refreshing for good after a permanent failure, and when the runtime that first used them ends.
    pub fn renew(&self) {
        let mut state = self.state.lock();
        if state.renewed.is_none_or(|at| at.elapsed() >= RENEWAL_PAUSE) {
            state.renewed = Some(Instant::now());
            if let Ok(fresh) = self.source.build() {
                state.credentials = fresh;
            }
        }
    }

    async fn current_headers(&self) -> Result<Arc<HeaderMap>, RpcFailure> {
        let (credentials, (tag, cached)) = {
            let state = self.state.lock();
            (state.credentials.clone(), state.cached.clone().unzip())
        };
        let mut extensions = Extensions::new();
        if let Some(tag) = tag {
            extensions.insert(tag);
        }
        match credentials.headers(extensions).await.map_err(|error| failure(&error))? {
            CacheableResource::New { entity_tag, mut data } => {
                data.values_mut().for_each(|value| value.set_sensitive(true));
                let headers = Arc::new(data);
                self.state.lock().cached = Some((entity_tag, headers.clone()));
                Ok(headers)
            }
            CacheableResource::NotModified => cached.ok_or_else(|| {
                RpcFailure::never_sent(Code::Unauthenticated, "the credentials gave no headers")
            }),
        }
    }
}

/// Text to look for in a credentials error, and what to say in its place. The error itself is not
/// passed on: it quotes the token endpoint's reply, which can quote the request and its secrets.
const CAUSES: &[(&str, &str)] = &[
    (
        "refresh task terminated",
        "the runtime that refreshed the credentials has ended; give them with `credentials_from`",
    ),
    ("invalid_grant", "the credentials have expired or were revoked (invalid_grant)"),
    ("invalid_client", "the OAuth client was not accepted (invalid_client)"),
    ("unauthorized_client", "the OAuth client may not use this grant (unauthorized_client)"),
    ("invalid_scope", "the scope was not accepted (invalid_scope)"),
    ("invalid_target", "the identity pool or provider was not accepted (invalid_target)"),
    ("invalid_request", "the token request was refused as invalid (invalid_request)"),
    ("access_denied", "access was denied (access_denied)"),
    ("PERMISSION_DENIED", "the credentials may not act as the service account"),
    (
        "not running in a Google Cloud",
        "the metadata server gave none; outside Google Cloud, set GOOGLE_APPLICATION_CREDENTIALS \
         or run `gcloud auth application-default login`",
    ),
    ("private key", "the private key cannot be used"),
    ("error sending request", "the token endpoint could not be reached"),
    ("HTTP status server error", "the token endpoint reported a fault of its own"),
    ("HTTP status client error", "the token endpoint refused the credentials"),
];

fn failure(error: &CredentialsError) -> RpcFailure {
    let chain = std::iter::successors(Some(error as &dyn StdError), |&error| error.source());
    let text: String = chain.map(ToString::to_string).collect();
    let cause = CAUSES.iter().find(|(sign, _)| text.contains(sign)).map_or(
        "the credentials failed; `Credentials::headers` gives their own error",
        |(_, cause)| cause,
    );
    let code = if error.is_transient() { Code::Unavailable } else { Code::Unauthenticated };
    RpcFailure::never_sent(code, format!("no access token: {cause}"))
}

/// Takes the secrets that were sent out of a message, in case the peer quoted them.
pub(super) fn redact(mut failure: RpcFailure, sent: &HeaderMap) -> RpcFailure {
    let values = sent.get_all(AUTHORIZATION).iter().chain(sent.get("x-goog-api-key"));
    for secret in values.filter_map(|value| value.to_str().ok()?.split_whitespace().last()) {
        failure.message = failure.message.replace(secret, "[redacted]");
    }
    failure
}
