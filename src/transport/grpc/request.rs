//! The HTTP head of a request.

use std::io::{Cursor, Write};
use std::time::Duration;

use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Endpoint;
use crate::Result;
use crate::error::Error;
use crate::transport::Rpc;

const ROUTING: HeaderName = HeaderName::from_static("x-goog-request-params");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What every request to one database has in common, parsed once.
pub(super) struct RequestHeads {
    uris: Vec<(Rpc, Uri)>,
    headers: [(HeaderName, HeaderValue); 4],
}

impl RequestHeads {
    pub fn new(endpoint: &Endpoint, project: &str, database: &str) -> Result<Self> {
        use Rpc::*;
        let rpcs = [
            Lookup,
            Commit,
            RunQuery,
            RunAggregationQuery,
            BeginTransaction,
            Rollback,
            AllocateIds,
            ReserveIds,
        ];
        let uri_of = |rpc: Rpc| {
            let uri = format!("{endpoint}/google.datastore.v1.Datastore/{}", rpc.name()).parse();
            Ok((
                rpc,
                uri.map_err(|error| Error::config(format!("the endpoint {endpoint}: {error}")))?,
            ))
        };

        let mut routing = format!("project_id={}", utf8_percent_encode(project, RESERVED));
        if !database.is_empty() {
            routing += &format!("&database_id={}", utf8_percent_encode(database, RESERVED));
        }
        let routing = HeaderValue::try_from(routing)
            .map_err(|error| Error::config(format!("the project or database name: {error}")))?;

        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("application/grpc")),
            (TE, HeaderValue::from_static("trailers")),
            (USER_AGENT, HeaderValue::from_static(AGENT)),
            (ROUTING, routing),
        ];
        Ok(Self { uris: rpcs.into_iter().map(uri_of).collect::<Result<_>>()?, headers })
    }

    pub fn build(&self, rpc: Rpc, time_left: Duration, auth: Option<&HeaderMap>) -> Request<()> {
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.version_mut() = Version::HTTP_2;
        if let Some((_, uri)) = self.uris.iter().find(|(known, _)| *known == rpc) {
            *request.uri_mut() = uri.clone();
        }
        let headers = request.headers_mut();
        headers.reserve(self.headers.len() + 1 + auth.map_or(0, HeaderMap::len));
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
        if let Some(value) = timeout_header(time_left) {
            headers.insert(TIMEOUT, value);
        }
        if let Some(auth) = auth {
            for (name, value) in auth {
                headers.append(name, value.clone());
            }
        }
        request
    }
}

/// Whole milliseconds, so that calls repeat a value and header compression finds it. The format
/// has eight digits, which hold 27 hours; a longer wait is sent as no limit.
fn timeout_header(time_left: Duration) -> Option<HeaderValue> {
    let millis = u32::try_from(time_left.as_nanos().div_ceil(1_000_000)).ok()?;
    let mut text = Cursor::new([0; 9]);
    write!(text, "{millis}m").ok()?;
    HeaderValue::from_bytes(text.get_ref().get(..text.position() as usize)?).ok()
}
