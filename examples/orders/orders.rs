//! Orders and their lines.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use serde::{Deserialize, Serialize};
use typed_datastore::{Entity, Key, KeyId, Page, PageToken, Property, Stored, Version};

use crate::accounts::{Caller, User};
use crate::problem::Problem;
use crate::settings;

const MAX_LINES: usize = 100;
const MAX_PAGE: usize = 100;

#[derive(Entity, Serialize)]
pub struct Order {
    customer: Key<User>,
    #[datastore(index)]
    status: Status,
    #[datastore(index)]
    total_cents: i64,
    /// Sharded for the tenant's feed, and scoped for each customer's own list.
    #[datastore(created, index(sharded = 16, scope = customer))]
    placed: SystemTime,
}

#[derive(Property, Serialize, Deserialize, Clone, Copy)]
#[datastore(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Open,
    Shipped,
    Cancelled,
}

#[derive(Entity, Serialize, Deserialize)]
#[datastore(parent = Order, validate = Self::check)]
pub struct Line {
    product: String,
    quantity: u16,
    cents: u32,
}

impl Line {
    fn check(&self) -> Result<(), &'static str> {
        if self.quantity == 0 { Err("a line needs a quantity") } else { Ok(()) }
    }
}

#[derive(Deserialize)]
pub struct Basket {
    lines: Vec<Line>,
}

pub async fn place(
    Caller { db, user }: Caller,
    Json(Basket { lines }): Json<Basket>,
) -> Result<(StatusCode, Json<Key<Order>>), Problem> {
    if !(1..=MAX_LINES).contains(&lines.len()) {
        return Err(Problem::new(StatusCode::BAD_REQUEST, "an order has 1 to 100 lines"));
    }
    let goods: i64 =
        lines.iter().map(|line| i64::from(line.quantity) * i64::from(line.cents)).sum();
    let settings = settings::of(&db)?;
    // A lost reply must neither place the order twice nor leave the customer guessing.
    let db = db.exactly_once();
    let order = db.transaction(async |tx| {
        let shipping = settings.get_in(tx).await?.unwrap_or_default().shipping_cents;
        let (customer, total_cents) = (user.clone(), goods + i64::from(shipping));
        let order = Order { customer, status: Status::Open, total_cents, placed: UNIX_EPOCH };
        let order = tx.create(order).await?;
        // Numbered, so that they read back in order. Below a scattered parent, that is no hot spot.
        for (number, line) in (1..).zip(&lines) {
            tx.put(&order.child(KeyId::from_id(number)?), line)?;
        }
        Ok::<_, Problem>(order)
    });
    Ok((StatusCode::CREATED, Json(order.await?)))
}

#[derive(Serialize)]
pub struct Details {
    order: Stored<Order>,
    lines: Vec<Stored<Line>>,
    views: i64,
}

type Tagged<T> = ([(HeaderName, String); 1], Json<T>);

fn tagged<T>(version: Version, body: T) -> Tagged<T> {
    ([(header::ETAG, format!("\"{version}\""))], Json(body))
}

pub async fn show(
    Caller { db, .. }: Caller,
    Path((_, key)): Path<(String, Key<Order>)>,
) -> Result<Tagged<Details>, Problem> {
    let lines = db.query::<Line>().ancestor(&key).order(Line::fields().key().asc());
    let (order, lines) = tokio::try_join!(db.get(&key), lines.fetch(MAX_LINES))?;
    let order = order.ok_or(Problem::new(StatusCode::NOT_FOUND, "no such order"))?;

    let counter = db.counter(&format!("views of order {key}"))?.with_shards(4)?;
    counter.add(1).await?;
    let views = counter.total().await?;
    Ok(tagged(order.version(), Details { order, lines, views }))
}

#[derive(Deserialize)]
pub struct Change {
    status: Status,
}

pub async fn change(
    Caller { db, .. }: Caller,
    Path((_, key)): Path<(String, Key<Order>)>,
    headers: HeaderMap,
    Json(Change { status }): Json<Change>,
) -> Result<Tagged<Stored<Order>>, Problem> {
    let tag = headers.get(header::IF_MATCH).and_then(|tag| tag.to_str().ok());
    let tag = tag.ok_or(Problem::new(StatusCode::PRECONDITION_REQUIRED, "send If-Match"))?;
    let order = db.update_if(&key, tag.trim_matches('"').parse()?, |it| it.status = status).await?;
    Ok(tagged(order.version(), order))
}

#[derive(Deserialize)]
pub struct Paging {
    size: Option<usize>,
    page: Option<PageToken>,
}

type Orders = Result<Json<Page<Stored<Order>>>, Problem>;

impl Paging {
    async fn of(self, query: typed_datastore::Query<Order>) -> Orders {
        let size = self.size.unwrap_or(20).clamp(1, MAX_PAGE);
        Ok(Json(query.reversible().page(size, self.page.as_ref()).await?))
    }
}

#[derive(Deserialize)]
pub struct Filters {
    status: Option<Status>,
    min_cents: Option<i64>,
}

/// The largest orders first.
pub async fn list(
    Caller { db, .. }: Caller,
    Query(filters): Query<Filters>,
    Query(paging): Query<Paging>,
) -> Orders {
    let f = Order::fields();
    let query = db
        .query()
        .filter(filters.status.map(|status| f.status().eq(status)))
        .filter(filters.min_cents.map(|cents| f.total_cents().ge(cents)))
        .order(f.total_cents().desc());
    paging.of(query).await
}

/// Everyone's open orders, newest first.
pub async fn feed(Caller { db, .. }: Caller, Query(paging): Query<Paging>) -> Orders {
    let f = Order::fields();
    paging.of(db.query().filter(f.status().eq(Status::Open)).order(f.placed().desc())).await
}

/// The caller's own orders, newest first.
pub async fn mine(Caller { db, user }: Caller, Query(paging): Query<Paging>) -> Orders {
    paging.of(db.query().order(Order::fields().placed().within(&user).desc())).await
}
