//! What a client takes from its environment. Each client runs in a process of its own, whose home
//! is an empty folder and whose metadata server is a mock.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::Request;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use typed_datastore::credentials::anonymous;

use super::*;

/// Set only in a child process, where it is the address of a server with TLS.
const SERVER: &str = "TEST_SERVER";
const CERTIFICATE: &str = "TEST_CERTIFICATE";

/// The machine that the child processes think they are on.
struct Machine {
    home: TempDir,
    server: Mock,
    metadata_host: String,
    metadata_requests: Arc<AtomicUsize>,
}

impl Machine {
    /// Its metadata server gives `flavor` as its maker.
    async fn new(flavor: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let metadata_host = listener.local_addr().unwrap().to_string();
        let metadata_requests = Arc::new(AtomicUsize::new(0));
        let count = metadata_requests.clone();
        let answer = move |request: Request| async move {
            count.fetch_add(1, SeqCst);
            assert_eq!(request.headers()["metadata-flavor"], "Google");
            assert_eq!(request.uri(), "/computeMetadata/v1/project/project-id");
            ([("metadata-flavor", flavor)], "of-metadata")
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let home = tempfile::tempdir().unwrap();
        Self { home, server: engine_server(true).await, metadata_host, metadata_requests }
    }

    /// Writes a file below the home folder, and returns its path.
    fn write(&self, path: impl AsRef<Path>, text: impl AsRef<[u8]>) -> String {
        let path = self.home.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Runs the calling test again with these variables, and returns what it reports.
    async fn run(&self, variables: &[(&str, &str)]) -> String {
        let output = tokio::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .env_clear()
            .env("HOME", self.home.path())
            .env("GCE_METADATA_HOST", &self.metadata_host)
            .env(SERVER, self.server.url())
            .env(CERTIFICATE, String::from_utf8(self.server.certificate().unwrap()).unwrap())
            .envs(variables.iter().copied())
            .output();
        let output = output.await.unwrap();
        let reported = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{reported}");
        reported
    }
}

/// In a child process, the settings for the machine's server.
fn in_child() -> Option<Builder> {
    let builder = builder(std::env::var(SERVER).ok()?);
    Some(builder.root_certificate(std::env::var(CERTIFICATE).unwrap()))
}

fn report(outcome: Result<impl std::fmt::Display>) {
    match outcome {
        Ok(value) => eprint!("{value}"),
        Err(error) => eprint!("{error:?}"),
    }
}

async fn connect_and_count(builder: Builder) -> Result<u64> {
    count(&builder.connect().await?).await
}

fn key_file() -> String {
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem();
    let account = json!({
        "type": "service_account", "project_id": "of-key", "private_key_id": "1",
        "private_key": pem, "client_email": "robot@demo.invalid",
    });
    account.to_string()
}

#[tokio::test]
async fn the_project_is_the_first_that_the_environment_names() {
    if in_child().is_some() {
        let db = Builder::from_env().await.and_then(|it| it.in_memory(&Engine::new()));
        return report(db.map(|db| db.project().to_owned()));
    }
    let elsewhere = Machine::new("Captive").await.run(&[]).await;
    assert!(elsewhere.starts_with("Config") && elsewhere.contains("set GOOGLE_CLOUD_PROJECT"));

    // Each step adds a source that comes before all of those so far.
    let machine = Machine::new("Google").await;
    let login = json!({ "type": "authorized_user", "quota_project_id": "billed" }).to_string();
    machine.write(".config/gcloud/application_default_credentials.json", login);
    assert_eq!(machine.run(&[("GOOGLE_CLOUD_PROJECT", "")]).await, "of-metadata");

    let settings = "[billing]\nproject = billed\n\n[core]\naccount = a\nproject = of-gcloud\n";
    machine.write(".config/gcloud/configurations/config_work", settings);
    machine.write(".config/gcloud/active_config", "work\n");
    assert_eq!(machine.run(&[]).await, "of-gcloud");

    let key_file = machine.write("key.json", key_file());
    let mut variables = Vec::new();
    for (name, value, project) in [
        ("CLOUDSDK_CORE_PROJECT", "a", "a"),
        ("GOOGLE_APPLICATION_CREDENTIALS", &*key_file, "of-key"),
        ("GCLOUD_PROJECT", "b", "b"),
        ("GOOGLE_CLOUD_PROJECT", "c", "c"),
        ("DATASTORE_DATASET", "d", "d"),
        ("DATASTORE_PROJECT_ID", "e", "e"),
    ] {
        variables.push((name, value));
        assert_eq!(machine.run(&variables).await, project);
    }
    assert_eq!(machine.metadata_requests.load(SeqCst), 1);
}

#[tokio::test]
async fn with_an_emulator_only_the_variables_name_the_project() {
    if in_child().is_some() {
        let db = Datastore::from_env().await;
        return report(db.map(|db| db.project().to_owned()));
    }
    let (machine, emulator) = (Machine::new("Google").await, engine_server(false).await);
    let host = ("DATASTORE_EMULATOR_HOST", &*emulator.address().to_string());
    assert!(machine.run(&[host]).await.contains("set DATASTORE_PROJECT_ID"));
    assert_eq!(machine.run(&[host, ("DATASTORE_PROJECT_ID", "demo")]).await, "demo");
    assert_eq!((emulator.connections(), machine.metadata_requests.load(SeqCst)), (1, 0));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_image_with_no_certificates_is_told_what_to_install() {
    if let Some(with_root) = in_child() {
        let without_root = builder(std::env::var(SERVER).unwrap());
        let settings = if std::env::var("TEST_ROOT").is_ok() { with_root } else { without_root };
        return report(connect_and_count(settings).await);
    }
    let machine = Machine::new("Google").await;
    let empty = machine.write("certificates/empty.pem", "");
    let folder = empty.strip_suffix("/empty.pem").unwrap();
    let mut variables = vec![("SSL_CERT_FILE", &*empty), ("SSL_CERT_DIR", folder)];
    let is_advice =
        |error: String| error.starts_with("Config") && error.contains("ca-certificates");
    assert!(is_advice(machine.run(&variables).await));
    variables.push(("TEST_ROOT", "1"));
    assert!(is_advice(machine.run(&variables).await));

    // A key fetches no token, so its own root is all that the client needs.
    let key_file = machine.write("key.json", key_file());
    variables.push(("GOOGLE_APPLICATION_CREDENTIALS", &key_file));
    assert_eq!(machine.run(&variables).await, "0");
}

/// An HTTP proxy that leads only to `server`, for the user `ada` with the password `secret`. It
/// returns its address, and the first line of each request.
async fn proxy_to(server: &Mock) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (server, requests) = (server.address(), Arc::new(Mutex::new(Vec::new())));
    let log = requests.clone();
    let tunnel = async move |socket: TcpStream| {
        let (mut socket, mut head) = (BufReader::new(socket), String::new());
        while socket.read_line(&mut head).await? > "\r\n".len() {}
        log.lock().extend(head.lines().next().map(String::from));
        if !head.contains("Basic YWRhOnNlY3JldA==") {
            return socket.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n").await;
        }
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        copy_bidirectional(&mut socket, &mut TcpStream::connect(server).await?).await.map(drop)
    };
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let tunnel = tunnel.clone();
            tokio::spawn(async move { tunnel(socket).await });
        }
    });
    (address, requests)
}

#[tokio::test]
async fn connections_with_tls_go_through_the_environments_proxy() {
    if let Some(builder) = in_child() {
        let builder = match std::env::var("DATASTORE_EMULATOR_HOST") {
            Ok(_) => Datastore::builder("demo"),
            Err(_) => builder.credentials(anonymous::Builder::new().build()),
        };
        return report(connect_and_count(builder).await);
    }
    let machine = Machine::new("Google").await;
    let (proxy, requests) = proxy_to(&machine.server).await;
    let url = &*format!("http://ada:secret@{proxy}");
    for name in ["https_proxy", "HTTPS_PROXY", "all_proxy"] {
        assert_eq!(machine.run(&[(name, url)]).await, "0");
        let connect = format!("CONNECT {} HTTP/1.1", machine.server.address());
        assert_eq!(std::mem::take(&mut *requests.lock()), [connect]);
    }

    let emulator = engine_server(false).await;
    let emulator_host = emulator.address().to_string();
    for exception in [("no_proxy", "127.0.0.0/8"), ("DATASTORE_EMULATOR_HOST", &emulator_host)] {
        assert_eq!(machine.run(&[("all_proxy", url), exception]).await, "0");
    }
    assert!(requests.lock().is_empty());

    for (scheme, kind, cause) in
        [("http", "Unavailable", "authorization required"), ("socks5", "Config", "no_proxy")]
    {
        let error =
            machine.run(&[("https_proxy", &format!("{scheme}://ada:hunter2@{proxy}"))]).await;
        assert!(
            error.starts_with(kind) && error.contains(cause) && error.contains(&proxy),
            "{error}"
        );
        assert!(!error.contains("hunter2"));
    }
}
