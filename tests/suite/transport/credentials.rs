//! TLS, tokens and their refresh. Every client here is given credentials, or a file of them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::StatusCode;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use typed_datastore::credentials::{Credentials, user_account};

use super::*;

const SECRET: &str = "refresh-secret";
const KEY_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";

/// An OAuth token endpoint that hands out `token-1`, `token-2`, ..., or fails and quotes the request.
/// Like Google's, for a login by `gcloud`, it refuses to narrow the scope to Datastore.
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
            if request.contains("auth/datastore") || request.contains("auth%2Fdatastore") {
                return (StatusCode::BAD_REQUEST, axum::Json(json!({ "error": "invalid_scope" })));
            }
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

    fn user(&self) -> serde_json::Value {
        json!({
            "type": "authorized_user", "client_id": "id", "client_secret": SECRET,
            "refresh_token": SECRET, "token_uri": self.url,
        })
    }

    fn credentials(&self) -> Credentials {
        user_account::Builder::new(self.user()).build().unwrap()
    }
}

fn trusting(mock: &Mock) -> Builder {
    builder(mock.url()).root_certificate(mock.certificate().unwrap())
}

/// Runs the calling test again, in a process whose default credentials are a file that does not
/// exist yet. There, it returns the file's path.
fn in_child_process(emulator: Option<String>) -> Option<PathBuf> {
    const CHILD: &str = "TYPED_DATASTORE_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return Some(std::env::var_os(KEY_FILE).unwrap().into());
    }
    let directory = tempfile::tempdir().unwrap();
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(CHILD, "1")
        .env(KEY_FILE, directory.path().join("key.json"))
        .env("DATASTORE_EMULATOR_HOST", emulator.unwrap_or_default())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
    None
}

#[tokio::test]
async fn only_a_trusted_certificate_is_accepted_and_credentials_need_tls() {
    let (mock, other) = (engine_server(true).await, engine_server(true).await);
    let tokens = TokenEndpoint::start(StatusCode::OK, 3_600).await;
    for (root, kind) in [
        (other.certificate(), ErrorKind::Unavailable),
        (None, ErrorKind::Unavailable),
        (Some(b"not PEM".to_vec()), ErrorKind::Config),
    ] {
        let builder = builder(mock.url()).credentials(tokens.credentials());
        let error =
            root.into_iter().fold(builder, Builder::root_certificate).connect().await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains("certificate"), "{error:?}");
    }
    let plain = engine_server(false).await;
    let connected = builder(plain.url()).credentials(tokens.credentials()).connect().await;
    assert_eq!((kind_of(connected), plain.connections()), (ErrorKind::Config, 0));
}

#[tokio::test]
async fn callers_share_a_token_and_its_refresh() {
    // The auth crate refreshes 240 seconds before expiry, so this token is used for four.
    let ((mock, calls), tokens) =
        (recording(true).await, TokenEndpoint::start(StatusCode::OK, 244).await);
    let db = trusting(&mock).credentials(tokens.credentials()).connect().await.unwrap();
    let all_send = async |token: &str| {
        assert!(join_all((0..20).map(|_| count(&db))).await.iter().all(Result::is_ok));
        std::mem::take(&mut *calls.lock()).iter().all(|call| call.header("authorization") == token)
    };
    assert!(all_send("Bearer token-1").await);
    until(|| tokens.requests.load(SeqCst) == 2).await;
    timeout(AMPLE, async { while !all_send("Bearer token-2").await {} }).await.unwrap();
    assert_eq!(tokens.requests.load(SeqCst), 2);
}

#[tokio::test]
async fn a_token_failure_sends_nothing_and_quotes_no_secret() {
    let mock = engine_server(true).await;
    for (status, kind) in [
        (StatusCode::BAD_REQUEST, ErrorKind::Unauthenticated),
        (StatusCode::SERVICE_UNAVAILABLE, ErrorKind::Unavailable),
    ] {
        let tokens = TokenEndpoint::start(status, 0).await;
        let db = trusting(&mock).credentials(tokens.credentials()).connect().await.unwrap();
        let error = put(&db.with_timeout(3 * SECOND), 0, 1).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains("invalid_grant"), "{error:?}");
        assert!(!format!("{error:?}").contains(SECRET));
    }
    assert_eq!(mock.calls(), 0);
}

#[test]
fn an_emulator_gets_no_credentials_and_none_are_looked_for() {
    let server = Runtime::new().unwrap();
    let (mock, calls) = server.block_on(recording(false));
    if in_child_process(Some(mock.address().to_string())).is_none() {
        let calls = calls.lock();
        return assert!(
            calls.len() == 2 && calls.iter().all(|it| it.header("authorization").is_empty())
        );
    }
    server.block_on(async {
        let tls = engine_server(true).await;
        assert_eq!(kind_of(trusting(&tls).connect().await), ErrorKind::Unauthenticated);
        put(&Datastore::connect("demo").await.unwrap(), 0, 1).await.unwrap();
        let tokens = TokenEndpoint::start(StatusCode::OK, 3_600).await;
        let given = Datastore::builder("demo").credentials(tokens.credentials()).connect().await;
        put(&given.unwrap(), 0, 2).await.unwrap();
    });
}

#[test]
fn a_key_file_signs_the_token_and_neither_shows_in_errors_debug_output_or_logs() {
    let Some(file) = in_child_process(None) else { return };
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem();
    let account = json!({
        "type": "service_account", "project_id": "demo", "private_key_id": "1",
        "private_key": pem, "client_email": "robot@demo.invalid",
    });
    let (runtime, token) = (Runtime::new().unwrap(), Arc::new(Mutex::new(String::new())));
    let seen = token.clone();
    let refuse_writes = move |call: Call| {
        *seen.lock() = call.header("authorization").to_owned();
        let quote = Reply::Status(tonic::Code::Unauthenticated, format!("bad {}", seen.lock()));
        std::future::ready((call.method == "Commit").then_some(quote))
    };
    let mock = runtime.block_on(server(Options { tls: true, ..Options::default() }, refuse_writes));

    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE)
        .with_writer(Arc::new(log.reopen().unwrap()));
    let _logging = tracing::subscriber::set_default(subscriber.finish());
    let client = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let shown = client.block_on(async {
        std::fs::write(&file, account.to_string().replace('}', "")).unwrap();
        let damaged = trusting(&mock).connect().await.unwrap_err();
        std::fs::write(&file, account.to_string()).unwrap();
        let db = trusting(&mock).connect().await.unwrap();
        assert_eq!(balance(&db, 0).await, None);
        let refused = put(&db, 0, 1).await.unwrap_err();
        assert_eq!([damaged.kind(), refused.kind()], [ErrorKind::Unauthenticated; 2]);
        format!("{damaged:?} {refused:?} {db:?} {:?}", trusting(&mock))
    });
    let shown = shown + &std::fs::read_to_string(log.path()).unwrap();
    assert!(shown.contains("bad Bearer [redacted]") && shown.contains("datastore.rpc"));
    let token = token.lock();
    let signature = token.strip_prefix("Bearer ey").unwrap().rsplit('.').next().unwrap();
    for secret in pem.lines().filter(|line| line.len() == 64).chain([signature]) {
        assert!(!shown.contains(secret), "{:?}", shown.lines().find(|it| it.contains(secret)));
    }
}

#[tokio::test]
async fn a_login_by_gcloud_gives_a_token() {
    let Some(file) = in_child_process(None) else { return };
    let (mock, calls) = recording(true).await;
    let tokens = TokenEndpoint::start(StatusCode::OK, 3_600).await;
    std::fs::write(file, tokens.user().to_string()).unwrap();
    count(&trusting(&mock).connect().await.unwrap()).await.unwrap();
    assert_eq!(calls.lock()[0].header("authorization"), "Bearer token-1");
}

#[tokio::test]
async fn a_refused_token_is_replaced_once_for_all_callers() {
    let Some(file) = in_child_process(None) else { return };
    for is_default in [true, false] {
        let oldest_valid = Arc::new(AtomicUsize::new(1));
        let oldest = oldest_valid.clone();
        let refuse_expired = move |call: Call| {
            let number = call.header("authorization").strip_prefix("Bearer token-").unwrap();
            let is_expired = number.parse::<usize>().unwrap() < oldest.load(SeqCst);
            let refusal = Reply::Status(tonic::Code::Unauthenticated, "expired".into());
            std::future::ready(is_expired.then_some(refusal))
        };
        let mock = server(Options { tls: true, ..Options::default() }, refuse_expired).await;
        let tokens = TokenEndpoint::start(StatusCode::OK, 3_600).await;
        let user = tokens.user();
        std::fs::write(&file, user.to_string()).unwrap();
        let build = move || user_account::Builder::new(user.clone()).build();
        let builder =
            if is_default { trusting(&mock) } else { trusting(&mock).credentials_from(build) };
        let db = builder.connect().await.unwrap();
        count(&db).await.unwrap();

        oldest_valid.store(2, SeqCst);
        let (counts, written) = tokio::join!(join_all((0..20).map(|_| count(&db))), put(&db, 0, 1));
        assert!(counts.iter().all(Result::is_ok) && written.is_ok());

        // If no token is accepted, calls fail, and do not each ask for another.
        oldest_valid.store(usize::MAX, SeqCst);
        for _ in 0..3 {
            assert_eq!(kind_of(count(&db).await), ErrorKind::Unauthenticated);
        }
        assert_eq!(tokens.requests.load(SeqCst), 2);
    }
}

#[test]
fn credentials_whose_runtime_ended_are_rebuilt_or_fail_clearly() {
    let Some(file) = in_child_process(None) else { return };
    let server = Runtime::new().unwrap();
    let (mock, calls) = server.block_on(recording(true));
    let tokens = server.block_on(TokenEndpoint::start(StatusCode::OK, 2));
    std::fs::write(file, tokens.user().to_string()).unwrap();
    let (given, default) = Runtime::new().unwrap().block_on(async {
        let given = trusting(&mock).credentials(tokens.credentials()).connect().await.unwrap();
        let default = trusting(&mock).connect().await.unwrap();
        count(&given).await.and(count(&default).await).unwrap();
        (given, default)
    });
    let next = format!("Bearer token-{}", tokens.requests.load(SeqCst) + 1);
    Runtime::new().unwrap().block_on(async {
        sleep(2_100 * MILLISECOND).await;
        let error = count(&given).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unauthenticated && error.to_string().contains("runtime")
        );
        count(&default).await.unwrap();
    });
    assert_eq!(calls.lock().last().unwrap().header("authorization"), next);
}
