//! Opening a connection: TCP, through a proxy if there is one, and then TLS.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tower::{ServiceExt, service_fn};

use super::Endpoint;
use super::connection::Connection;
use super::health::Health;
use crate::Result;
use crate::error::Error;
use crate::status::Code;
use crate::transport::RpcFailure;
use crate::transport::tls::tls_config;

pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long one address of a host has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

const HTTP_PORT: u16 = 80;

pub(super) struct Dialer {
    pub endpoint: Endpoint,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    proxy: Option<Proxy>,
    keepalive: Duration,
}

/// An HTTP proxy, and what it is asked to connect to.
struct Proxy {
    server: Intercept,
    destination: Uri,
}

impl Dialer {
    pub fn new(endpoint: Endpoint, roots: &[Vec<u8>], keepalive: Duration) -> Result<Self> {
        if endpoint.is_plain_text() {
            return Ok(Self { endpoint, tls: None, proxy: None, keepalive });
        }
        let name = ServerName::try_from(endpoint.host.clone())
            .map_err(|error| Error::config(format!("the endpoint {endpoint}: {error}")))?;
        let tls = Some((Arc::new(tls_config(roots)?).into(), name));
        Ok(Self { proxy: Proxy::from_env(&endpoint)?, endpoint, tls, keepalive })
    }

    /// `changed` is notified whenever the new connection can take more calls, or is retired. If
    /// nothing answers, the failure's code is `DeadlineExceeded`.
    pub async fn dial(&self, changed: Arc<Notify>) -> Result<Connection, RpcFailure> {
        let (code, cause) = match timeout(DIAL_TIMEOUT, self.open(changed)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => (Code::Unavailable, with_causes(&error)),
            Err(_) => (Code::DeadlineExceeded, format!("no answer in {DIAL_TIMEOUT:?}")),
        };
        Err(RpcFailure::never_sent(code, format!("cannot connect to {}: {cause}", self.route())))
    }

    /// Where it dials, for an error message.
    pub fn route(&self) -> String {
        match &self.proxy {
            Some(proxy) => format!("{} through the proxy {}", self.endpoint, proxy.server.uri()),
            None => self.endpoint.to_string(),
        }
    }

    async fn open(&self, changed: Arc<Notify>) -> io::Result<Connection> {
        let socket = match &self.proxy {
            Some(proxy) => proxy.open_tunnel().await?,
            None => open_socket(&self.endpoint.host, self.endpoint.port).await?,
        };
        socket.set_nodelay(true)?;
        let health = Health::new(self.keepalive, changed);
        match &self.tls {
            Some((tls, name)) => {
                Connection::start(tls.connect(name.clone(), socket).await?, health).await
            }
            None => Connection::start(socket, health).await,
        }
    }
}

impl Proxy {
    /// Reads `https_proxy`, `all_proxy` and `no_proxy` as the client that fetches tokens does.
    fn from_env(endpoint: &Endpoint) -> Result<Option<Self>> {
        let destination = endpoint.to_string().parse();
        let destination: Uri = destination
            .map_err(|error| Error::config(format!("the endpoint {endpoint}: {error}")))?;
        let Some(server) = Matcher::from_env().intercept(&destination) else { return Ok(None) };
        if server.uri().scheme_str() != Some("http") {
            return Err(Error::config(format!(
                "the proxy {} is not an http:// one: change https_proxy, or add {} to no_proxy",
                server.uri(),
                endpoint.host
            )));
        }
        Ok(Some(Self { server, destination }))
    }

    async fn open_tunnel(&self) -> io::Result<TcpStream> {
        let connector = service_fn(|proxy: Uri| async move {
            let host = proxy.host().unwrap_or_default().trim_matches(['[', ']']);
            open_socket(host, proxy.port_u16().unwrap_or(HTTP_PORT)).await.map(TokioIo::new)
        });
        let mut tunnel = Tunnel::new(self.server.uri().clone(), connector);
        if let Some(password) = self.server.basic_auth() {
            tunnel = tunnel.with_auth(password.clone());
        }
        let opened = tunnel.oneshot(self.destination.clone()).await;
        opened.map(TokioIo::into_inner).map_err(io::Error::other)
    }
}

async fn open_socket(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut addresses = lookup_host((host, port)).await?;
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the host has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_still_trying) => {}
        }
    }
}

fn with_causes(error: &dyn StdError) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
