//! One connection to a Redis server, which is made anew after any failure.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisError,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{self, pki_types::ServerName};
use tokio_util::task::AbortOnDropHandle;

use super::RpcFailure;
use super::tls::tls_config;
use crate::error::{Error, Result};
use crate::status::Code;

/// A connection on which a command takes longer than this is taken to be dead.
const PATIENCE: Duration = Duration::from_secs(5);

/// Words of the answers that waiting will not change, and what they mean.
const REFUSALS: &[(&str, &str)] = &[
    ("NOAUTH", "it needs a password"),
    ("WRONGPASS", "it did not accept the user name or the password"),
    ("invalid password", "it did not accept the password"),
    ("without any password configured", "it takes no password"),
    ("no password is set", "it takes no password"),
    ("NOPERM", "this user may not run the script, or write these keys"),
    ("The user executing the script", "this user may not run the script's commands"),
    ("ACL failure in script", "this user may not run the script's commands"),
    ("unknown command", "it does not offer a command that is needed, such as EVAL"),
    ("DB index is out of range", "it has no database of that number"),
    ("MOVED", "it is a cluster, which is not supported"),
    ("CROSSSLOT", "it is a cluster, which is not supported"),
];

pub(crate) struct Redis {
    host: String,
    port: u16,
    login: RedisConnectionInfo,
    /// The `redis` crate's own TLS panics in a program that links two of rustls's providers.
    tls: Option<(TlsConnector, ServerName<'static>)>,
    connection: Mutex<Arc<OnceCell<Connection>>>,
}

struct Connection {
    commands: MultiplexedConnection,
    _driver: AbortOnDropHandle<()>,
}

impl Redis {
    /// Checks the settings, and opens nothing. No error quotes `url`, which may hold a password.
    pub fn new(url: &str, roots: &[Vec<u8>]) -> Result<Self> {
        let bad_url = || {
            Error::config(
                "the URL must be redis://[[user]:password@]host[:port][/database], or rediss:// \
                 for TLS, with no `?` options and with the password percent-encoded",
            )
        };
        // The crate ignores options, and with `?db=1` ignored the locks would protect nothing.
        let mut url = redis::parse_redis_url(url)
            .filter(|url| url.query().is_none() && url.fragment().is_none())
            .ok_or_else(bad_url)?;
        let uses_tls = match url.scheme() {
            "redis" => false,
            "rediss" => true,
            _ => return Err(bad_url()),
        };
        url.set_scheme("redis").map_err(|()| bad_url())?;
        let info = url.into_connection_info().map_err(|_| bad_url())?;
        let ConnectionAddr::Tcp(host, port) = info.addr().clone() else { return Err(bad_url()) };
        let tls = if uses_tls {
            let mut config = tls_config(roots)?;
            config.alpn_protocols.clear();
            let name = ServerName::try_from(host.clone()).map_err(|_| bad_url())?;
            Some((Arc::new(config).into(), name))
        } else if roots.is_empty() {
            None
        } else {
            return Err(Error::config("a root certificate needs a rediss:// URL"));
        };
        let login = info.redis_settings().clone().set_skip_set_lib_name();
        Ok(Self { host, port, login, tls, connection: Mutex::default() })
    }

    /// Sends a command once. The failure's code is `Unavailable` if it may pass.
    pub async fn run(&self, command: &Cmd) -> Result<(), RpcFailure> {
        let connection = self.connection.lock().clone();
        let sent = async {
            let open = connection.get_or_try_init(|| self.dial()).await?;
            command.exec_async(&mut open.commands.clone()).await.map_err(|it| self.explain(&it))
        };
        let failure = match timeout(PATIENCE, sent).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => failure,
            Err(_) => self.silence(),
        };
        // After a failover even a server that answers may be the wrong one.
        let mut current = self.connection.lock();
        if Arc::ptr_eq(&current, &connection) {
            *current = Arc::default();
        }
        Err(failure)
    }

    /// The failure for a command whose answer did not come in time.
    pub fn silence(&self) -> RpcFailure {
        self.failure(Code::Unavailable, "it did not answer in time")
    }

    async fn dial(&self) -> Result<Connection, RpcFailure> {
        let broken = |error: io::Error| {
            let code = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => Code::FailedPrecondition,
                _ => Code::Unavailable,
            };
            self.failure(code, &error.to_string())
        };
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await.map_err(broken)?;
        socket.set_nodelay(true).map_err(broken)?;
        match &self.tls {
            Some((tls, name)) => {
                self.log_in(tls.connect(name.clone(), socket).await.map_err(broken)?).await
            }
            None => self.log_in(socket).await,
        }
    }

    async fn log_in(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Connection, RpcFailure> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (commands, driver) =
            MultiplexedConnection::new_with_config(&self.login, stream, config)
                .await
                .map_err(|error| self.explain(&error))?;
        Ok(Connection { commands, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// The server's own words are left out, since they can quote the password or a secret key.
    fn explain(&self, error: &RedisError) -> RpcFailure {
        if error.is_io_error() {
            return self.failure(Code::Unavailable, &error.to_string());
        }
        let answer = format!("{} {error}", error.code().unwrap_or_default());
        match (REFUSALS.iter().find(|(words, _)| answer.contains(words)), error.code()) {
            (Some((_, meaning)), _) => self.failure(Code::FailedPrecondition, meaning),
            (None, Some(code)) => self.failure(Code::Unavailable, &format!("it answered {code}")),
            (None, None) => self.failure(Code::Unavailable, "its answer could not be read"),
        }
    }

    fn failure(&self, code: Code, cause: &str) -> RpcFailure {
        RpcFailure::never_sent(code, format!("Redis at {}:{}: {cause}", self.host, self.port))
    }
}
