//! TLS, tokens and their refresh.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::future::join_all;
use google_cloud_auth::credentials::{Credentials, user_account};
use http::StatusCode;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::*;
use crate::transport::grpc::Rebuilding;

const SECRET: &str = "refresh-secret";

/// An OAuth token endpoint that hands out `token-1`, `token-2`, ..., or fails and quotes the request.
#[derive(Clone)]
struct TokenEndpoint {
    url: String,
    requests: Arc<AtomicUsize>,
}

impl TokenEndpoint {
    async fn start(status: StatusCode, lifetime_seconds: u32) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let requests = Arc::new(AtomicUsize::new(0));
        let count = requests.clone();
        let answer = move |request: String| async move {
            let token = format!("token-{}", count.fetch_add(1, SeqCst) + 1);
            let body = match status {
                StatusCode::OK => json!({
                    "access_token": token, "token_type": "Bearer", "expires_in": lifetime_seconds
                }),
                _ => json!({ "error": "invalid_grant", "request": request }),
            };
            (status, axum::Json(body))
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { url, requests }
    }

    fn credentials(&self) -> Credentials {
        let user = json!({
            "type": "authorized_user", "client_id": "id", "client_secret": SECRET,
            "refresh_token": SECRET, "token_uri": self.url,
        });
        user_account::Builder::new(user).build().unwrap()
    }
}

/// Answers with the `authorization` header that it got.
async fn tls_server() -> Mock {
    Mock::start_with(Options { tls: true, ..Options::default() }, async |call: Call| {
        let token = call.header("authorization").to_owned();
        match &call.message[..] {
            b"refuse" => Reply::Status(Code::Unauthenticated, format!("bad {token}")),
            _ => Reply::Message(token.into()),
        }
    })
    .await
}

async fn connect_as(mock: &Mock, credentials: Credentials) -> Grpc {
    let (credentials, root_certificates) = (Some(credentials), vec![mock.certificate().unwrap()]);
    let settings = GrpcSettings { credentials, root_certificates, ..settings(&mock.url()) };
    Grpc::connect(settings).await.unwrap()
}

#[tokio::test]
async fn only_a_trusted_certificate_is_accepted() {
    let (mock, other) = (tls_server().await, tls_server().await);
    for (root_certificates, kind) in [
        (vec![other.certificate().unwrap()], ErrorKind::Unavailable),
        (vec![], ErrorKind::Unavailable),
        (vec![b"not PEM".to_vec()], ErrorKind::Config),
    ] {
        let settings = GrpcSettings { root_certificates, ..settings(&mock.url()) };
        let error = Grpc::connect(settings).await.err().unwrap();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}

#[tokio::test]
async fn credentials_are_refused_without_tls() {
    let (mock, tokens) = (Mock::start(echo).await, TokenEndpoint::start(StatusCode::OK, 60).await);
    let settings =
        GrpcSettings { credentials: Some(tokens.credentials()), ..settings(&mock.url()) };
    assert_eq!(Grpc::connect(settings).await.err().unwrap().kind(), ErrorKind::Config);
    assert_eq!(mock.connections(), 0);
}

#[tokio::test]
async fn callers_share_a_token_and_its_refresh() {
    // The auth crate refreshes 240 seconds before expiry, so this token is used for two.
    let (mock, tokens) = (tls_server().await, TokenEndpoint::start(StatusCode::OK, 242).await);
    let grpc = connect_as(&mock, tokens.credentials()).await;
    for token in join_all((0..20).map(|_| call(&grpc, ""))).await {
        assert_eq!(token.unwrap(), "Bearer token-1");
    }
    assert_eq!(call(&grpc, "refuse").await.unwrap_err().message, "bad Bearer [redacted]");
    until(|| tokens.requests.load(SeqCst) == 2).await;
    while call(&grpc, "").await.unwrap() == "Bearer token-1" {}
    for token in join_all((0..20).map(|_| call(&grpc, ""))).await {
        assert_eq!(token.unwrap(), "Bearer token-2");
    }
}

#[tokio::test]
async fn a_token_failure_sends_nothing_and_quotes_no_secret() {
    let mock = tls_server().await;
    for (status, code) in [
        (StatusCode::BAD_REQUEST, Code::Unauthenticated),
        (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable),
    ] {
        let tokens = TokenEndpoint::start(status, 0).await;
        let failure = call(&connect_as(&mock, tokens.credentials()).await, "").await.unwrap_err();
        assert_eq!((failure.delivery, failure.code), (Delivery::NeverSent, code));
        assert!(failure.message.contains("invalid_grant"), "{failure}");
        assert!(!format!("{failure:?}").contains(SECRET));
    }
    assert_eq!(mock.calls(), 0);
}

#[test]
fn credentials_whose_runtime_ended_are_rebuilt_or_fail_clearly() {
    let server = Runtime::new().unwrap();
    let mock = server.block_on(tls_server());
    let tokens = server.block_on(TokenEndpoint::start(StatusCode::OK, 1));
    let given = tokens.credentials();
    let rebuilding = Rebuilding::credentials(move || Ok(tokens.credentials())).unwrap();
    let (given, rebuilding) = Runtime::new().unwrap().block_on(async {
        let both = (connect_as(&mock, given).await, connect_as(&mock, rebuilding).await);
        assert_eq!(call(&both.0, "").await.unwrap(), "Bearer token-1");
        assert_eq!(call(&both.1, "").await.unwrap(), "Bearer token-2");
        both
    });
    Runtime::new().unwrap().block_on(async {
        sleep(Duration::from_millis(1100)).await;
        let failure = call(&given, "").await.unwrap_err();
        assert_eq!((failure.delivery, failure.code), (Delivery::NeverSent, Code::Unauthenticated));
        assert!(failure.message.contains("runtime"), "{failure}");
        assert_eq!(call(&rebuilding, "").await.unwrap(), "Bearer token-3");
    });
}
