//! Credentials: the headers that they add, and failures that never quote a secret.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use google_cloud_auth::credentials::{
    Builder, CacheableResource, Credentials, CredentialsProvider, EntityTag,
};
use google_cloud_auth::errors::CredentialsError;
use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::status::Code;
use crate::transport::RpcFailure;
use crate::{Error, ErrorKind, Result};

const SCOPE: &str = "https://www.googleapis.com/auth/datastore";

/// Application default credentials.
pub(crate) fn default_credentials() -> Result<Credentials> {
    RebuildingCredentials::credentials(|| {
        Builder::default().with_scopes([SCOPE]).build().map_err(|error| {
            // The error itself can quote the file, or a key that was pasted in place of its path.
            let fault = if error.is_loading() { "cannot be read" } else { "is not valid" };
            let message = format!(
                "the file of application default credentials {fault}: point \
                 GOOGLE_APPLICATION_CREDENTIALS at a credentials file, or run \
                 `gcloud auth application-default login`"
            );
            Error::new(ErrorKind::Unauthenticated, message)
        })
    })
}

/// Credentials that are built anew after a permanent failure. Google's stop refreshing for good
/// after one, and also when the runtime that first used them ends.
struct RebuildingCredentials<F> {
    build: F,
    /// With the time of the last rebuild.
    current: Mutex<(Credentials, Option<Instant>)>,
}

impl<F: Fn() -> Result<Credentials> + Send + Sync + 'static> RebuildingCredentials<F> {
    /// So that revoked credentials do not cost a token request for each call.
    const PAUSE: Duration = Duration::from_secs(10);

    pub fn credentials(build: F) -> Result<Credentials> {
        Ok(Self { current: Mutex::new((build()?, None)), build }.into())
    }

    fn current(&self) -> Credentials {
        self.current.lock().0.clone()
    }

    fn rebuild(&self) {
        let (credentials, rebuilt) = &mut *self.current.lock();
        if rebuilt.is_none_or(|at| at.elapsed() >= Self::PAUSE) {
            *rebuilt = Some(Instant::now());
            if let Ok(fresh) = (self.build)() {
                *credentials = fresh;
            }
        }
    }
}

impl<F: Fn() -> Result<Credentials> + Send + Sync + 'static> CredentialsProvider
    for RebuildingCredentials<F>
{
    async fn headers(
        &self,
        extensions: Extensions,
    ) -> Result<CacheableResource<HeaderMap>, CredentialsError> {
        match self.current().headers(extensions).await {
            Err(error) if !error.is_transient() => {
                self.rebuild();
                self.current().headers(Extensions::new()).await
            }
            headers => headers,
        }
    }

    async fn universe_domain(&self) -> Option<String> {
        self.current().try_universe_domain().await.ok().flatten()
    }
}

impl<F> fmt::Debug for RebuildingCredentials<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApplicationDefaultCredentials")
    }
}

/// Credentials, and the headers that they last gave.
pub(super) struct Auth {
    credentials: Credentials,
    cached: Mutex<Option<(EntityTag, Arc<HeaderMap>)>>,
}

impl Auth {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, cached: Mutex::new(None) }
    }

    pub async fn headers(&self) -> Result<Arc<HeaderMap>, RpcFailure> {
        let (tag, cached) = self.cached.lock().clone().unzip();
        let mut extensions = Extensions::new();
        if let Some(tag) = tag {
            extensions.insert(tag);
        }
        match self.credentials.headers(extensions).await.map_err(|error| failure(&error))? {
            CacheableResource::New { entity_tag, mut data } => {
                data.values_mut().for_each(|value| value.set_sensitive(true));
                let headers = Arc::new(data);
                *self.cached.lock() = Some((entity_tag, headers.clone()));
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
        "the runtime that refreshed the credentials has ended; build them anew on this one",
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
