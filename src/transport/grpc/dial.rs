//! Opening a connection: TCP, then TLS.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::Endpoint;
use super::connection::Connection;
use super::health::Health;
use crate::Result;
use crate::error::Error;
use crate::status::Code;
use crate::transport::RpcFailure;

pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long one address of a host has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Dialer {
    endpoint: Endpoint,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    keepalive: Duration,
}

impl Dialer {
    pub fn new(endpoint: Endpoint, roots: &[Vec<u8>], keepalive: Duration) -> Result<Self> {
        let tls = if endpoint.is_plain_text() {
            None
        } else {
            let name = ServerName::try_from(endpoint.host.clone())
                .map_err(|error| Error::config(format!("the endpoint {endpoint}: {error}")))?;
            Some((Arc::new(tls_config(roots)?).into(), name))
        };
        Ok(Self { endpoint, tls, keepalive })
    }

    /// `changed` is notified whenever the new connection can take more calls, or is retired.
    pub async fn dial(&self, changed: Arc<Notify>) -> Result<Connection, RpcFailure> {
        let cause = match timeout(DIAL_TIMEOUT, self.open(changed)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {DIAL_TIMEOUT:?}"),
        };
        let message = format!("cannot connect to {}: {cause}", self.endpoint);
        Err(RpcFailure::never_sent(Code::Unavailable, message))
    }

    async fn open(&self, changed: Arc<Notify>) -> io::Result<Connection> {
        let socket = self.open_socket().await?;
        socket.set_nodelay(true)?;
        let health = Health::new(self.keepalive, changed);
        match &self.tls {
            Some((tls, name)) => {
                Connection::start(tls.connect(name.clone(), socket).await?, health).await
            }
            None => Connection::start(socket, health).await,
        }
    }

    async fn open_socket(&self) -> io::Result<TcpStream> {
        let mut addresses = lookup_host((self.endpoint.host.as_str(), self.endpoint.port)).await?;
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
}

fn tls_config(roots: &[Vec<u8>]) -> Result<ClientConfig> {
    let cannot = |error| Error::config(format!("cannot set up TLS: {error}"));
    let provider = CryptoProvider::get_default()
        .map_or_else(|| Arc::new(aws_lc_rs::default_provider()), Arc::clone);
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(cannot)?;
    let builder = match roots {
        [] => builder.with_platform_verifier().map_err(cannot)?,
        _ => builder.with_root_certificates(root_store(roots)?),
    };
    let mut tls = builder.with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    Ok(tls)
}

fn root_store(roots: &[Vec<u8>]) -> Result<RootCertStore> {
    // The parser's error is left out: it quotes its input, which could be a private key.
    let not_pem = || Error::config("a root certificate is not a certificate in PEM");
    let mut store = RootCertStore::empty();
    for pem in roots {
        let before = store.len();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            store.add(certificate.map_err(|_| not_pem())?).map_err(|error| {
                Error::config(format!("a root certificate is not valid: {error}"))
            })?;
        }
        if store.len() == before {
            return Err(not_pem());
        }
    }
    Ok(store)
}
