//! A TCP proxy on loopback that cuts connections, or swallows what they carry.

#![allow(dead_code, reason = "each test uses a part")]

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Copy)]
enum Fault {
    Cut,
    BlackHole,
}

/// The chance of each fault at each piece of data, in either direction. A struck piece is lost.
#[derive(Clone, Copy, Default)]
pub struct Odds {
    pub cut: f64,
    pub black_hole: f64,
}

struct Shared {
    upstream: String,
    odds: watch::Sender<Odds>,
    /// For the connections that are open at the time.
    orders: watch::Sender<Fault>,
    faults: AtomicUsize,
}

/// Stops when dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    server: JoinHandle<()>,
}

impl Proxy {
    /// Forwards to `upstream` (`host:port`), faithfully until it is told otherwise.
    pub async fn start(upstream: impl ToString, seed: u64) -> Self {
        let shared = Arc::new(Shared {
            upstream: upstream.to_string(),
            odds: watch::Sender::default(),
            orders: watch::Sender::new(Fault::Cut),
            faults: AtomicUsize::new(0),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = tokio::spawn(listen(listener, shared.clone(), fastrand::Rng::with_seed(seed)));
        Self { address, shared, server }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set_odds(&self, odds: Odds) {
        self.shared.odds.send_replace(odds);
    }

    /// Closes the open connections.
    pub fn cut(&self) {
        self.shared.orders.send_replace(Fault::Cut);
    }

    /// Keeps the open connections open, and drops all that they carry from now on.
    pub fn black_hole(&self) {
        self.shared.orders.send_replace(Fault::BlackHole);
    }

    /// How many connections have been cut or black-holed.
    pub fn faults(&self) -> usize {
        self.shared.faults.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn listen(listener: TcpListener, shared: Arc<Shared>, mut rng: fastrand::Rng) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        connections.spawn(forward(client, shared.clone(), rng.fork()));
    }
}

async fn forward(
    mut client: TcpStream,
    shared: Arc<Shared>,
    mut rng: fastrand::Rng,
) -> io::Result<()> {
    let mut orders = shared.orders.subscribe();
    let mut server = TcpStream::connect(&shared.upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let fault = loop {
        let (piece, to) = tokio::select! {
            biased;
            _ = orders.changed() => break *orders.borrow(),
            read = client.read(&mut up) => (&up[..read?], &mut server),
            read = server.read(&mut down) => (&down[..read?], &mut client),
        };
        let odds = *shared.odds.borrow();
        match rng.f64() {
            _ if piece.is_empty() => return Ok(()),
            roll if roll < odds.cut => break Fault::Cut,
            roll if roll < odds.cut + odds.black_hole => break Fault::BlackHole,
            _ => to.write_all(piece).await?,
        }
    };
    shared.faults.fetch_add(1, SeqCst);
    if let Fault::BlackHole = fault {
        io::copy(&mut client, &mut io::sink()).await?;
    }
    Ok(())
}
