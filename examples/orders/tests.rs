//! The service over HTTP, on an engine that refuses queries which `index.yaml` does not cover.
//!
//! After changing a query, `WRITE_INDEXES=1 cargo test --example orders` adds to that file.

use std::time::Duration;

use metrics_exporter_prometheus::PrometheusHandle;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use typed_datastore::memory::{Engine, Fault};
use typed_datastore::{Datastore, Indexes, Rpc};

use crate::accounts::LOGIN_LIFE;

const INDEX_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/orders/index.yaml");

struct Server {
    engine: Engine,
    url: String,
    http: reqwest::Client,
}

/// A user of one tenant.
struct Session<'a> {
    server: &'a Server,
    tenant: &'a str,
    token: String,
}

impl Server {
    async fn start() -> Self {
        Self::reporting_to(crate::telemetry::recorder().unwrap().handle()).await
    }

    async fn reporting_to(metrics: PrometheusHandle) -> Self {
        let engine = Engine::new();
        match std::env::var_os("WRITE_INDEXES") {
            Some(_) => engine.record_indexes(INDEX_FILE).unwrap(),
            None => engine
                .require_indexes(Indexes::from_yaml(std::fs::read(INDEX_FILE).unwrap()).unwrap()),
        };
        let db = Datastore::builder("orders").require_namespace().in_memory(&engine).unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, crate::app(db, metrics)).into_future());
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { engine, url, http }
    }

    async fn sign_up<'a>(
        &'a self,
        tenant: &'a str,
        email: &str,
    ) -> Result<Session<'a>, StatusCode> {
        let request = self.http.post(format!("{}/{tenant}/users", self.url));
        let granted = send(request.json(&json!({ "email": email, "name": "Ada" }))).await?;
        Ok(Session { server: self, tenant, token: granted["token"].as_str().unwrap().into() })
    }
}

async fn send(request: RequestBuilder) -> Result<Value, StatusCode> {
    let response = request.send().await.unwrap();
    match response.status() {
        status if status.is_success() => Ok(response.json().await.unwrap_or_default()),
        status => Err(status),
    }
}

impl Session<'_> {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}/{}/{path}", self.server.url, self.tenant);
        self.server.http.request(method, url).bearer_auth(&self.token)
    }

    async fn get(&self, path: &str) -> Result<Value, StatusCode> {
        send(self.request(Method::GET, path)).await
    }

    /// Returns the order's path.
    async fn place(&self, lines: &[(u16, u32)]) -> Result<String, StatusCode> {
        self.server.engine.clock().advance(Duration::from_secs(1));
        let line = |&(quantity, cents): &_| json!({ "product": "socks", "quantity": quantity, "cents": cents });
        let body = json!({ "lines": Vec::from_iter(lines.iter().map(line)) });
        let id = send(self.request(Method::POST, "orders").json(&body)).await?;
        Ok(format!("orders/{}", id.as_str().unwrap()))
    }

    async fn tag(&self, order: &str) -> String {
        let response = self.request(Method::GET, order).send().await.unwrap();
        response.headers()["etag"].to_str().unwrap().into()
    }

    async fn set_status(&self, order: &str, tag: &str, status: &str) -> Result<Value, StatusCode> {
        let request = self.request(Method::PATCH, order).header("if-match", tag);
        send(request.json(&json!({ "status": status }))).await
    }

    /// The totals of all the orders in a list, read two to a page.
    async fn totals(&self, list: &str) -> Vec<i64> {
        let (mut totals, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("{list}&size=2{token}")).await.unwrap();
            let orders = page["items"].as_array().unwrap();
            totals.extend(orders.iter().map(|order| order["total_cents"].as_i64().unwrap()));
            let Some(next) = page["next"].as_str() else { return totals };
            token = format!("&page={next}");
        }
    }
}

#[tokio::test]
async fn an_address_signs_up_once_in_each_tenant() {
    let server = Server::start().await;
    let (first, second) = tokio::join!(
        server.sign_up("acme", "a/b@example.com"),
        server.sign_up("acme", "A/B@example.com")
    );
    assert_eq!(Vec::from_iter(first.err().into_iter().chain(second.err())), [StatusCode::CONFLICT]);
    assert!(server.sign_up("other", "a/b@example.com").await.is_ok());
    assert_eq!(
        server.sign_up("__bad__", "a@example.com").await.err(),
        Some(StatusCode::BAD_REQUEST)
    );
}

#[tokio::test]
async fn a_user_is_found_by_their_address_in_their_own_tenant() {
    let server = Server::start().await;
    let ada = server.sign_up("acme", "Ada@example.com").await.unwrap();
    let bob = server.sign_up("other", "bob@example.com").await.unwrap();
    assert_eq!(ada.get("users/ada@EXAMPLE.com").await.unwrap()["email"], "Ada@example.com");
    assert_eq!(bob.get("users/ada@example.com").await, Err(StatusCode::NOT_FOUND));
}

#[tokio::test]
async fn prometheus_can_scrape_the_metrics() {
    let recorder = crate::telemetry::recorder().unwrap();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let server = Server::reporting_to(recorder.handle()).await;
    server.sign_up("acme", "ada@example.com").await.unwrap().get("feed").await.unwrap();

    let response = server.http.get(format!("{}/metrics", server.url)).send().await.unwrap();
    let text = response.text().await.unwrap();
    let is_bucket_of_feed = |line: &str| {
        line.starts_with("db_client_operation_duration_seconds_bucket")
            && line.contains(r#"db_operation_name="page",db_collection_name="Order",le="0.005""#)
    };
    assert!(text.lines().any(is_bucket_of_feed), "{text}");
    assert!(text.contains("datastore_client_billed_operations_total") && !text.contains("acme"));
}

#[tokio::test]
async fn a_login_works_in_its_own_tenant_until_it_expires() {
    let server = Server::start().await;
    let mut ada = server.sign_up("acme", "ada@example.com").await.unwrap();
    let elsewhere = Session { server: &server, tenant: "other", token: ada.token.clone() };
    assert_eq!(elsewhere.get("feed").await, Err(StatusCode::UNAUTHORIZED));

    server.engine.clock().advance(LOGIN_LIFE / 2);
    let renewed = send(ada.request(Method::POST, "logins")).await.unwrap();
    server.engine.clock().advance(LOGIN_LIFE / 2);
    assert_eq!(ada.get("feed").await, Err(StatusCode::UNAUTHORIZED));
    ada.token = renewed["token"].as_str().unwrap().into();
    assert!(ada.get("feed").await.is_ok());
}

#[tokio::test]
async fn an_order_is_stored_with_all_its_lines_or_not_at_all() {
    let server = Server::start().await;
    let ada = server.sign_up("acme", "ada@example.com").await.unwrap();
    send(ada.request(Method::PUT, "settings").json(&json!({ "shipping_cents": 5 }))).await.unwrap();
    assert_eq!(ada.get("settings").await.unwrap()["shipping_cents"], 5);

    let order = ada.place(&[(2, 100), (1, 30)]).await.unwrap();
    assert_eq!(ada.place(&[(2, 100), (0, 30)]).await, Err(StatusCode::BAD_REQUEST));
    server.engine.inject(Rpc::Commit, Fault::CutConnection);
    ada.place(&[(1, 1)]).await.unwrap();
    assert_eq!(ada.totals("feed?").await, [6, 235]);

    for views in 1..=2 {
        let shown = ada.get(&order).await.unwrap();
        assert_eq!(
            (&shown["lines"][0]["cents"], &shown["lines"][1]["cents"]),
            (&json!(100), &json!(30))
        );
        assert_eq!(shown["views"], views);
    }
    let listed = ada.get("feed").await.unwrap();
    assert_eq!(format!("orders/{}", listed["items"][1]["id"].as_str().unwrap()), order);
    let missing = typed_datastore::key!(crate::orders::Order, 7);
    assert_eq!(ada.get(&format!("orders/{missing}")).await, Err(StatusCode::NOT_FOUND));
    assert_eq!(ada.get("orders/7").await, Err(StatusCode::BAD_REQUEST));
}

#[tokio::test]
async fn a_stale_tag_is_412() {
    let server = Server::start().await;
    let ada = server.sign_up("acme", "ada@example.com").await.unwrap();
    let order = ada.place(&[(1, 1)]).await.unwrap();
    let tag = ada.tag(&order).await;
    assert_eq!(ada.set_status(&order, &tag, "shipped").await.unwrap()["status"], "shipped");
    assert_eq!(
        ada.set_status(&order, &tag, "cancelled").await,
        Err(StatusCode::PRECONDITION_FAILED)
    );
    assert_eq!(ada.get(&order).await.unwrap()["order"]["status"], "shipped");
}

#[tokio::test]
async fn lists_are_filtered_sorted_and_paged_by_the_indexes_in_the_file() {
    let server = Server::start().await;
    let ada = server.sign_up("acme", "ada@example.com").await.unwrap();
    let bob = server.sign_up("acme", "bob@example.com").await.unwrap();
    for (who, cents) in [(&ada, 30), (&bob, 50), (&ada, 10), (&bob, 20)] {
        who.place(&[(1, cents)]).await.unwrap();
    }
    let last = ada.place(&[(1, 40)]).await.unwrap();
    ada.set_status(&last, &ada.tag(&last).await, "shipped").await.unwrap();

    assert_eq!(ada.totals("orders?").await, [50, 40, 30, 20, 10]);
    assert_eq!(ada.totals("orders?min_cents=30").await, [50, 40, 30]);
    assert_eq!(ada.totals("orders?status=open&min_cents=20").await, [50, 30, 20]);
    assert_eq!(ada.totals("feed?").await, [20, 10, 50, 30]);
    assert_eq!(ada.totals("me/orders?").await, [40, 10, 30]);
    assert_eq!(bob.totals("me/orders?").await, [20, 50]);

    let first = ada.get("me/orders?size=2").await.unwrap();
    let follow = |token: &Value| format!("me/orders?size=2&page={}", token.as_str().unwrap());
    let second = ada.get(&follow(&first["next"])).await.unwrap();
    assert_eq!(ada.get(&follow(&second["previous"])).await.unwrap()["items"], first["items"]);

    // The file has no index that these queries do not use.
    let file = Indexes::from_yaml(std::fs::read(INDEX_FILE).unwrap()).unwrap();
    assert_eq!(server.engine.needed_indexes().to_string(), file.to_string());
}

#[tokio::test]
async fn a_bad_page_token_is_400() {
    let server = Server::start().await;
    let ada = server.sign_up("acme", "ada@example.com").await.unwrap();
    let bob = server.sign_up("acme", "bob@example.com").await.unwrap();
    for cents in [1, 2] {
        ada.place(&[(1, cents)]).await.unwrap();
    }
    let token = ada.get("me/orders?size=1").await.unwrap()["next"].as_str().unwrap().to_owned();
    assert!(ada.get(&format!("me/orders?page={token}")).await.is_ok());
    for (who, path) in [
        (&ada, "feed?page=nonsense".into()),
        (&ada, format!("feed?page={token}")),
        (&bob, format!("me/orders?page={token}")),
    ] {
        assert_eq!(who.get(&path).await, Err(StatusCode::BAD_REQUEST), "{path}");
    }
}
