//! A gRPC server on loopback that answers as a test tells it to.

#![allow(dead_code, reason = "each test uses a part")]

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::{HeaderMap, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tonic::{Code, Status};

/// A request that reached the server.
#[derive(Debug, Clone)]
pub struct Call {
    /// Such as `Lookup`.
    pub method: String,
    pub headers: HeaderMap,
    pub message: Bytes,
}

impl Call {
    /// A header's value, or "" if it was not sent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

#[derive(Debug, Clone)]
pub enum Reply {
    Message(Bytes),
    Status(Code, String),
    /// Resets the stream.
    Reset(Reason),
    /// An HTTP status and nothing else, as a proxy would send.
    Http(u16),
    /// DATA frames exactly as given, then these trailers.
    Raw(Vec<Bytes>, Vec<(&'static str, &'static str)>),
}

#[derive(Clone, Copy)]
pub struct Options {
    pub tls: bool,
    pub max_streams: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { tls: false, max_streams: 100 }
    }
}

/// What the connections that are open at the time are told to do.
#[derive(Clone, Copy)]
enum Order {
    GoAway,
    GoAwayAbruptly,
    FallSilent,
}

struct Shared {
    handler: Box<dyn Fn(Call) -> BoxFuture<'static, Reply> + Send + Sync>,
    tls: Option<TlsAcceptor>,
    max_streams: u32,
    orders: watch::Sender<Option<Order>>,
    connections: AtomicUsize,
    closed: AtomicUsize,
    calls: AtomicUsize,
}

/// Stops when dropped.
pub struct Mock {
    address: SocketAddr,
    certificate: Option<String>,
    shared: Arc<Shared>,
    server: Option<JoinHandle<()>>,
}

impl Mock {
    /// Starts in plain text.
    pub async fn start<F>(handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        Self::start_with(Options::default(), handler).await
    }

    pub async fn start_with<F>(
        options: Options,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let (tls, certificate) = options.tls.then(self_signed).unzip();
        let shared = Arc::new(Shared {
            handler: Box::new(move |call| handler(call).boxed()),
            tls,
            max_streams: options.max_streams,
            orders: watch::Sender::new(None),
            connections: AtomicUsize::new(0),
            closed: AtomicUsize::new(0),
            calls: AtomicUsize::new(0),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Some(tokio::spawn(listen(listener, shared.clone())));
        Self { address, certificate, shared, server }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        let scheme = if self.certificate.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// The server's certificate in PEM, if it has TLS.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        self.certificate.clone().map(String::into_bytes)
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    /// How many of those are open.
    pub fn open_connections(&self) -> usize {
        self.connections() - self.shared.closed.load(SeqCst)
    }

    /// How many requests have reached the handler.
    pub fn calls(&self) -> usize {
        self.shared.calls.load(SeqCst)
    }

    /// Sends GOAWAY on the open connections, and lets their calls finish.
    pub fn go_away(&self) {
        self.shared.orders.send_replace(Some(Order::GoAway));
    }

    /// Sends GOAWAY with an error on the open connections, and closes them.
    pub fn go_away_abruptly(&self) {
        self.shared.orders.send_replace(Some(Order::GoAwayAbruptly));
    }

    /// Neither reads, writes nor closes the open connections any more. New ones are served.
    pub fn go_silent(&self) {
        self.shared.orders.send_replace(Some(Order::FallSilent));
    }

    /// Closes the port and every connection.
    pub async fn stop(&mut self) {
        if let Some(server) = self.server.take() {
            server.abort();
            let _ = server.await;
        }
    }

    /// Stops, if it has not, and starts again on the same port.
    pub async fn restart(&mut self) {
        self.stop().await;
        let listener = TcpListener::bind(self.address).await.unwrap();
        self.server = Some(tokio::spawn(listen(listener, self.shared.clone())));
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.server.iter().for_each(JoinHandle::abort);
    }
}

/// A message behind gRPC's five-byte prefix.
pub fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

fn self_signed() -> (TlsAcceptor, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec()];
    (Arc::new(config).into(), made.cert.pem())
}

async fn listen(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        shared.connections.fetch_add(1, SeqCst);
        socket.set_nodelay(true).unwrap();
        let shared = shared.clone();
        connections.spawn(async move {
            let served = match &shared.tls {
                Some(tls) => serve(tls.accept(socket).await.ok()?, &shared).await,
                None => serve(socket, &shared).await,
            };
            shared.closed.fetch_add(1, SeqCst);
            served
        });
    }
}

async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin, shared: &Arc<Shared>) -> Option<()> {
    let mut orders = shared.orders.subscribe();
    let mut h2 = h2::server::Builder::new()
        .max_concurrent_streams(shared.max_streams)
        .handshake(socket)
        .await
        .ok()?;
    let mut calls = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            _ = orders.changed() => {
                let order = (*orders.borrow())?;
                match order {
                    Order::GoAway => h2.graceful_shutdown(),
                    Order::GoAwayAbruptly => h2.abrupt_shutdown(Reason::INTERNAL_ERROR),
                    Order::FallSilent => std::future::pending().await,
                }
            }
            Some(_) = calls.join_next() => {}
            request = h2.accept() => {
                let (request, respond) = request?.ok()?;
                calls.spawn(answer(request, respond, shared.clone()));
            }
        }
    }
}

async fn answer(
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    shared: Arc<Shared>,
) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    let mut bytes = Vec::new();
    while let Some(piece) = body.data().await.transpose()? {
        body.flow_control().release_capacity(piece.len())?;
        bytes.extend_from_slice(&piece);
    }
    let message = Bytes::copy_from_slice(&bytes[5..]);
    assert_eq!(framed(&message), bytes, "the request's prefix is wrong");
    let method = head.uri.path().strip_prefix("/google.datastore.v1.Datastore/").unwrap().into();
    shared.calls.fetch_add(1, SeqCst);

    let mut response =
        Response::builder().header("content-type", "application/grpc").body(()).unwrap();
    let (frames, trailers) =
        match (shared.handler)(Call { method, headers: head.headers, message }).await {
            Reply::Message(message) => (vec![framed(&message)], vec![("grpc-status", "0")]),
            Reply::Raw(frames, trailers) => (frames, trailers),
            Reply::Status(code, message) => {
                Status::new(code, message).add_header(response.headers_mut()).unwrap();
                return respond.send_response(response, true).map(drop);
            }
            Reply::Http(status) => {
                let response = Response::builder().status(status).body(()).unwrap();
                return respond.send_response(response, true).map(drop);
            }
            Reply::Reset(reason) => {
                respond.send_reset(reason);
                return Ok(());
            }
        };
    let mut stream = respond.send_response(response, false)?;
    for frame in frames {
        stream.send_data(frame, false)?;
    }
    let header = |(name, value): (&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    stream.send_trailers(trailers.into_iter().map(header).collect::<HeaderMap>())
}
