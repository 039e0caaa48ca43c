//! The address of the service.

use std::fmt;
use std::net::Ipv6Addr;

use http::Uri;

use crate::Result;
use crate::error::Error;

/// A host and port, with or without TLS.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    /// A name or an IP address, without brackets.
    pub(super) host: String,
    pub(super) port: u16,
    plain_text: bool,
}

const HTTPS_PORT: u16 = 443;

impl Endpoint {
    /// Google's global endpoint.
    pub fn hosted() -> Self {
        Self { host: "datastore.googleapis.com".into(), port: HTTPS_PORT, plain_text: false }
    }

    /// Reads `https://host[:port]` or `http://host:port`.
    pub fn parse(url: &str) -> Result<Self> {
        Self::from_url(url).ok_or_else(|| {
            let url = without_password(url);
            Error::config(format!(
                "the endpoint {url:?} is not https://host[:port] or http://host:port"
            ))
        })
    }

    /// Reads the value of `DATASTORE_EMULATOR_HOST`.
    pub fn emulator(host_port: &str) -> Result<Self> {
        let address = host_port.trim();
        let address = address.strip_prefix("http://").unwrap_or(address);
        let url = match address.rsplit_once(':') {
            // The emulator prints its IPv6 address without brackets.
            Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => {
                format!("http://[{host}]:{port}")
            }
            _ => format!("http://{address}"),
        };
        Self::from_url(&url).ok_or_else(|| {
            let value = without_password(host_port);
            Error::config(format!("DATASTORE_EMULATOR_HOST is {value:?}, which is not host:port"))
        })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn is_plain_text(&self) -> bool {
        self.plain_text
    }

    fn from_url(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let plain_text = match uri.scheme_str()? {
            "http" => true,
            "https" => false,
            _ => return None,
        };
        let authority = uri.authority()?;
        if authority.as_str().contains('@') || uri.path() != "/" || url.contains(['?', '#']) {
            return None;
        }
        let port = match authority.as_str().strip_prefix(authority.host())? {
            "" if !plain_text => HTTPS_PORT,
            port => port.strip_prefix(':')?.parse().ok()?,
        };
        let host = authority.host().trim_matches(['[', ']']);
        (!host.is_empty() && port != 0).then(|| Self { host: host.into(), port, plain_text })
    }
}

fn without_password(url: &str) -> String {
    url.rsplit_once('@').map_or_else(|| url.into(), |(_, host)| format!("...@{host}"))
}

/// The URL, without a path.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, plain_text } = self;
        let scheme = if *plain_text { "http" } else { "https" };
        if host.contains(':') {
            write!(f, "{scheme}://[{host}]:{port}")
        } else {
            write!(f, "{scheme}://{host}:{port}")
        }
    }
}
