//! gRPC, directly on HTTP/2: only there can "never sent" be told exactly from "may have been sent".

mod auth;
mod coalesced_writes;
mod connection;
mod dial;
mod endpoint;
mod exchange;
mod health;
mod pool;
mod request;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout};

use self::auth::Auth;
use self::dial::Dialer;
pub(crate) use self::endpoint::Endpoint;
use self::pool::ConnectionPool;
use self::request::RequestHeads;
use super::{CredentialsSource, Rpc, RpcFailure, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::status::Code;

/// Where and how to connect. Not `Debug`, since credentials of the user's own could print a token.
pub(crate) struct GrpcSettings {
    pub project: String,
    /// Empty for the default database.
    pub database: String,
    pub endpoint: Endpoint,
    pub credentials: Option<CredentialsSource>,
    /// In PEM. When there are any, they are the only roots trusted.
    pub root_certificates: Vec<Vec<u8>>,
    pub max_connections: usize,
    /// How long a connection may be silent before it has to prove that it is alive.
    pub keepalive: Duration,
}

/// The service or an emulator, over a pool of connections.
pub(crate) struct Grpc {
    heads: RequestHeads,
    auth: Option<Auth>,
    pool: ConnectionPool,
    /// One connection for hedges, so that none waits behind the read that it is to overtake.
    spare: ConnectionPool,
}

impl Grpc {
    /// Opens no connection yet.
    pub fn new(settings: GrpcSettings) -> Result<Self> {
        let GrpcSettings { project, database, endpoint, credentials, .. } = settings;
        if credentials.is_some() && endpoint.is_plain_text() {
            return Err(Error::config(format!(
                "credentials are never sent in plain text, and {endpoint} has no TLS"
            )));
        }

        let heads = RequestHeads::new(&endpoint, &project, &database)?;
        let dialer =
            Arc::new(Dialer::new(endpoint, &settings.root_certificates, settings.keepalive)?);
        let pool = ConnectionPool::new(dialer.clone(), settings.max_connections);
        let spare = ConnectionPool::new(dialer, 1);
        Ok(Self { heads, auth: credentials.map(Auth::new).transpose()?, pool, spare })
    }

    /// Opens the first connection. A refusal ends it at once, but silence only after `patience`,
    /// since a new instance's network can take a while to carry packets.
    pub async fn connect(&self, patience: Duration) -> Result<()> {
        let dial_until_answered = async {
            loop {
                match self.pool.acquire().await {
                    Ok(_) => return Ok(()),
                    Err(failure) if failure.code == Code::DeadlineExceeded => {}
                    Err(failure) => return Err(failure.message),
                }
            }
        };
        let connected = timeout(patience, dial_until_answered).await.unwrap_or_else(|_| {
            let route = self.pool.dialer().route();
            Err(format!("cannot connect to {route}: no answer in {patience:?}"))
        });
        connected.map_err(|message| Error::new(ErrorKind::Unavailable, message))
    }

    async fn call_in(
        &self,
        pool: &ConnectionPool,
        rpc: Rpc,
        request: Bytes,
        deadline: Instant,
    ) -> Result<Bytes, RpcFailure> {
        let too_late = |waiting_for| {
            let message = format!("time ran out while waiting for {waiting_for}");
            RpcFailure::never_sent(Code::DeadlineExceeded, message)
        };
        let mut time_up = std::pin::pin!(sleep_until(deadline));

        let authorization = match &self.auth {
            Some(auth) => tokio::select! {
                biased;
                headers = auth.headers() => Some(headers?),
                () = &mut time_up => return Err(too_late("an access token")),
            },
            None => None,
        };
        let slot = tokio::select! {
            biased;
            slot = pool.acquire() => slot?,
            () = &mut time_up => return Err(too_late("a connection")),
        };
        let time_left = deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Err(too_late("a turn to send"));
        }

        let head = self.heads.build(rpc, time_left, authorization.as_deref());
        let outcome = tokio::select! {
            biased;
            outcome = exchange::run(slot.connection(), head, request) => outcome,
            () = &mut time_up => {
                slot.connection().health.request_ping();
                Err(RpcFailure::unanswered(Code::DeadlineExceeded, "no reply came in time"))
            }
        };
        if let (Some(auth), Err(failure)) = (&self.auth, &outcome)
            && failure.code == Code::Unauthenticated
        {
            auth.renew();
        }
        match authorization {
            Some(headers) => outcome.map_err(|failure| auth::redact(failure, &headers)),
            None => outcome,
        }
    }
}

#[async_trait]
impl Transport for Grpc {
    async fn call(&self, rpc: Rpc, request: Bytes, deadline: Instant) -> Result<Bytes, RpcFailure> {
        self.call_in(&self.pool, rpc, request, deadline).await
    }

    async fn call_apart(
        &self,
        rpc: Rpc,
        request: Bytes,
        deadline: Instant,
    ) -> Result<Bytes, RpcFailure> {
        self.call_in(&self.spare, rpc, request, deadline).await
    }

    fn endpoint(&self) -> Option<Endpoint> {
        Some(self.pool.dialer().endpoint.clone())
    }
}
