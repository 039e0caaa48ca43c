//! The spans of calls and RPCs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};
use typed_datastore::{Datastore, Entity, Error, Key, Kind, Record as AnyEntity, Value, key};

use crate::support::mock::{Mock, Reply};
use crate::support::*;

#[derive(Entity, Debug)]
struct Patient {
    #[datastore(index)]
    name: String,
}

#[derive(Debug, Default, Clone)]
struct Span {
    name: &'static str,
    fields: BTreeMap<&'static str, String>,
    /// Positions in the list of spans.
    parent: Option<usize>,
    follows: Vec<usize>,
}

impl tracing::field::Visit for Span {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.fields.insert(field.name(), format!("{value:?}").replace('"', ""));
    }
}

#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<Span>>>);

fn position(context: &Context<'_, Registry>, id: &Id) -> usize {
    *context.span(id).unwrap().extensions().get().unwrap()
}

impl Layer<Registry> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let (new, mut spans) = (context.span(id).unwrap(), self.0.lock().unwrap());
        let parent = new.parent().map(|parent| position(&context, &parent.id()));
        let mut span = Span { name: new.name(), parent, ..Span::default() };
        attributes.record(&mut span);
        new.extensions_mut().insert(spans.len());
        spans.push(span);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        values.record(&mut self.0.lock().unwrap()[position(&context, id)]);
    }

    fn on_follows_from(&self, id: &Id, cause: &Id, context: Context<'_, Registry>) {
        self.0.lock().unwrap()[position(&context, id)].follows.push(position(&context, cause));
    }
}

/// The fields of each warning.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<Span>>>);

impl Layer<Registry> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, Registry>) {
        if *event.metadata().level() == tracing::Level::WARN {
            let mut warning = Span::default();
            event.record(&mut warning);
            self.0.lock().unwrap().push(warning);
        }
    }
}

impl Spans {
    /// With only one subscriber in the process, tracing asks the thread that first meets a span
    /// whether anyone wants it, and that may be another test's. So a second one is kept.
    fn start() -> (Self, (DefaultGuard, tracing::Dispatch)) {
        let (spans, second) = (Self::default(), tracing::Dispatch::new(NoSubscriber::new()));
        let guard = tracing::subscriber::set_default(Registry::default().with(spans.clone()));
        (spans, (guard, second))
    }

    /// Those of the spans that have this field.
    fn values(&self, field: &str) -> Vec<String> {
        self.0.lock().unwrap().iter().filter_map(|span| span.fields.get(field).cloned()).collect()
    }

    fn all(&self) -> Vec<Span> {
        let ours = |span: &Span| span.name.starts_with("datastore");
        let spans = self.0.lock().unwrap().clone();
        assert!(spans.iter().all(ours), "the engine makes no spans of its own");
        spans
    }
}

#[tokio::test]
async fn a_call_has_a_span_and_its_rpc_a_child() {
    let ((spans, _guard), (_, db)) = (Spans::start(), embedded());
    db.get_all([key!(Patient, 1), key!(Patient, 2)]).await.unwrap();
    let [call, rpc] = &spans.all()[..] else { panic!("{:#?}", spans.all()) };
    let wanted = [
        ("db.collection.name", "Patient"),
        ("db.namespace", "in-memory|(default)"),
        ("db.operation.name", "get_all"),
        ("db.system.name", "gcp.datastore"),
        ("otel.kind", "client"),
        ("otel.name", "get_all Patient"),
    ];
    assert_eq!(call.fields, BTreeMap::from(wanted.map(|(name, value)| (name, value.to_owned()))));
    assert_eq!((rpc.name, rpc.parent), ("datastore.rpc", Some(0)));
    let wanted = [
        ("otel.kind", "client"),
        ("otel.name", "google.datastore.v1.Datastore/Lookup"),
        ("rpc.method", "google.datastore.v1.Datastore/Lookup"),
        ("rpc.response.status_code", "OK"),
        ("rpc.system.name", "grpc"),
    ];
    assert_eq!(rpc.fields, BTreeMap::from(wanted.map(|(name, value)| (name, value.to_owned()))));
}

#[tokio::test]
async fn only_a_write_of_several_entities_is_a_batch() {
    let ((spans, _guard), (_, db)) = (Spans::start(), embedded());
    db.delete_all([key!(Patient, 1)]).await.unwrap();
    db.delete_all([key!(Patient, 1), key!(Patient, 2)]).await.unwrap();
    assert_eq!(spans.values("db.operation.batch.size"), ["2"]);
}

#[tokio::test]
async fn a_query_has_a_summary_a_text_and_its_rows() {
    let ((spans, _guard), (_, db)) = (Spans::start(), embedded());
    let f = Patient::fields();
    db.create(Patient { name: "b".into() }).await.unwrap();
    let filter = f.name().is_in(["a", "b"]).or(f.name().gt("x"));
    db.query().filter(filter).order(f.name().desc()).limit(5).page(2, None).await.unwrap();
    db.query::<Patient>().ancestor(&key!(Patient, 1)).count().await.unwrap();
    let records = db.records(&Kind::new("Visit").unwrap());
    records.filter(AnyEntity::field("ward-7").eq(Value::from(true))).first().await.unwrap();

    let summaries = [
        "page Patient where name order by name",
        "aggregate Patient where ancestor",
        "first Visit where ?",
    ];
    assert_eq!(spans.values("db.query.summary"), summaries);
    assert!(spans.values("otel.name").contains(&summaries[0].to_owned()));
    let texts = [
        "SELECT * FROM Patient WHERE (name IN (?) OR name > ?) ORDER BY name DESC LIMIT ?",
        "SELECT * FROM Patient WHERE __key__ HAS ANCESTOR ?",
        "SELECT * FROM Visit WHERE ? = ?",
    ];
    assert_eq!(spans.values("db.query.text"), texts);
    assert_eq!(spans.values("db.response.returned_rows"), ["1", "0"]);
}

#[tokio::test]
async fn spans_name_the_server_and_its_code() {
    let mock =
        Mock::start(async |_| Reply::Status(tonic::Code::PermissionDenied, "no".into())).await;
    let db = Datastore::builder("demo").database("ward").endpoint(mock.url());
    let db = db.connect().await.unwrap();
    let (spans, _guard) = Spans::start();
    db.get(&key!(Patient, 1)).await.unwrap_err();
    let port = mock.address().port().to_string();
    assert_eq!(spans.values("db.namespace"), ["demo|ward"]);
    assert_eq!(spans.values("server.address"), ["127.0.0.1"; 2]);
    assert_eq!(spans.values("server.port"), [&*port; 2]);
    assert_eq!(spans.values("error.type"), ["PermissionDenied", "PERMISSION_DENIED"]);
}

#[tokio::test]
async fn a_shared_rpc_follows_from_each_of_its_calls() {
    let ((spans, _guard), (_, db)) = (Spans::start(), embedded());
    let (a, b) = (key!(Patient, 1), key!(Patient, 2));
    tokio::try_join!(db.get(&a), db.get(&b)).unwrap();
    let [_, _, rpc] = &spans.all()[..] else { panic!("{:#?}", spans.all()) };
    assert_eq!((rpc.parent, &rpc.follows[..]), (None, &[0, 1][..]));
}

#[tokio::test]
async fn spans_say_how_a_call_failed_and_hold_no_users_data() {
    let ((spans, _guard), (_, db)) = (Spans::start(), embedded());
    let (db, key) =
        (db.namespace("private-tenant").unwrap(), Key::from_name("private-key").unwrap());
    let patient = || Patient { name: "private-name".into() };
    db.insert(&key, patient()).await.unwrap();
    db.insert(&key, patient()).await.unwrap_err();
    db.query::<Patient>()
        .filter(Patient::fields().name().eq("private-name"))
        .page(1, None)
        .await
        .unwrap();
    db.transaction(async |tx| {
        Ok::<_, Error>(tx.update(&key, |it| it.name.clear()).await?.key().clone())
    })
    .await
    .unwrap();
    db.counter("private-counter").unwrap().add(1).await.unwrap();

    let spans = spans.all();
    assert!(!format!("{spans:?}").contains("private"), "{spans:#?}");
    assert_eq!(
        (&*spans[2].fields["error.type"], &*spans[2].fields["otel.status_code"]),
        ("AlreadyExists", "ERROR")
    );
    assert_eq!(spans[2].fields["db.response.status_code"], "ALREADY_EXISTS");
    assert_eq!(spans[3].fields["rpc.response.status_code"], "ALREADY_EXISTS");
    let transaction = spans.iter().position(|span| span.fields["otel.name"] == "transaction");
    assert_eq!(
        spans.iter().filter(|span| span.parent == transaction).count(),
        2,
        "its get and its commit"
    );
}

#[tokio::test]
async fn writes_that_are_never_committed_leave_a_warning() {
    let warnings = Warnings::default();
    let _second = tracing::Dispatch::new(NoSubscriber::new());
    let _guard = tracing::subscriber::set_default(Registry::default().with(warnings.clone()));
    let (_, db) = embedded();
    let key = key!(Patient, "ada");
    let delete = || {
        let writes = db.writes();
        writes.delete(&key).unwrap();
        writes
    };
    drop(db.writes());
    db.commit(delete()).await.unwrap();
    db.read_only().commit(delete()).await.unwrap_err();
    let rolled_back = db.transaction(async |tx| tx.delete(&key).and(tx.update(&key, |_| {}).await));
    rolled_back.await.unwrap_err();
    assert_eq!(warnings.0.lock().unwrap().len(), 0);

    drop(delete());
    let [Span { fields, .. }] = &warnings.0.lock().unwrap()[..] else { panic!("one warning") };
    assert_eq!((&*fields["entities"], &*fields["kind"]), ("1", "Patient"));
    assert!(fields["message"].contains("without `commit`"));
}
