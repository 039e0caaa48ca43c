//! `with`, `before_write`, durations, decimals and newtypes.

use std::net::Ipv4Addr;
use std::time::Duration;

use rust_decimal::Decimal;
use typed_datastore::jobs::{ConversionError, Mapping, Phase};
use typed_datastore::{
    Datastore, Entity, ErrorKind, Filter, FixedDecimal, Key, Projection, Property, Rpc, key,
};

use crate::support::*;

mod ip_as_number {
    use std::net::Ipv4Addr;

    use typed_datastore::{Form, Property, ValueError, ValueReader, ValueWriter};

    pub const FORM: Form = u32::FORM;

    pub fn write(ip: &Ipv4Addr, out: ValueWriter<'_>) -> Result<(), ValueError> {
        ip.to_bits().write(out)
    }

    pub fn read(value: ValueReader<'_>) -> Result<Ipv4Addr, ValueError> {
        u32::read(value).map(Ipv4Addr::from_bits)
    }
}

#[derive(Property, Debug, Clone, Copy, PartialEq, Default)]
struct Bytes(i64);

#[derive(Property, Debug, Clone, PartialEq, Default)]
struct Label(String);

/// A public newtype of a private one.
#[derive(Property, Debug, Clone, PartialEq, Default)]
pub struct Quota(Bytes);

#[derive(Entity, Debug, Clone, PartialEq)]
struct Host {
    #[datastore(index, with = ip_as_number, default = loopback)]
    ip: Ipv4Addr,
    #[datastore(index, with = ip_as_number)]
    gateway: Option<Ipv4Addr>,
    #[datastore(index, with = ip_as_number)]
    peers: Vec<Ipv4Addr>,
    #[datastore(index, default)]
    uptime: Duration,
    #[datastore(index, default)]
    price: FixedDecimal<2>,
    #[datastore(index, default)]
    quota: Quota,
    #[datastore(index)]
    label: Option<Label>,
}

#[derive(Projection)]
#[datastore(of = Host)]
struct Address {
    #[datastore(with)]
    ip: Ipv4Addr,
}

fn loopback() -> Ipv4Addr {
    Ipv4Addr::LOCALHOST
}

fn ip(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, last)
}

fn decimal(text: &str) -> Decimal {
    text.parse().unwrap()
}

fn host(number: u8, price: &str) -> Host {
    Host {
        ip: ip(number),
        gateway: (number > 9).then(|| ip(1)),
        peers: vec![ip(number + 100)],
        uptime: Duration::new(number.into(), 1),
        price: decimal(price).into(),
        quota: Quota(Bytes(number.into())),
        label: Some(Label(format!("host-{number}"))),
    }
}

async fn with_hosts() -> Fixture {
    let fixture = Fixture::new().await;
    let hosts = [(2, "9.5"), (9, "-0.01"), (10, "10.000")];
    let hosts = hosts.map(|(n, price)| (Key::from_id(n.into()).unwrap(), host(n, price)));
    fixture.db.put_all(hosts).await.unwrap();
    fixture
}

async fn found(db: &Datastore, filter: Filter<Host>) -> Vec<i64> {
    let keys = db.query().filter(filter).keys().fetch(10).await.unwrap();
    keys.iter().filter_map(Key::id).collect()
}

#[tokio::test]
async fn a_module_stores_another_crates_type_also_in_an_option_or_a_list() {
    let fixture = with_hosts().await;
    let (db, f, key) = (&fixture.db, Host::fields(), key!(Host, 10));
    assert_eq!(*db.get(&key).await.unwrap().unwrap(), host(10, "10"));
    assert_eq!(fixture.get_raw(&key).await["ip"], int(0x0a00_000a));

    assert_eq!(found(db, f.ip().gt(ip(2))).await, [9, 10]);
    assert_eq!(found(db, f.gateway().eq(ip(1))).await, [10]);
    assert_eq!(found(db, f.gateway().is_null()).await, [2, 9]);
    assert_eq!(found(db, f.peers().contains(ip(109))).await, [9]);
    let highest = db.query().order(f.ip().desc()).project::<Address>().first().await.unwrap();
    assert_eq!(highest.unwrap().ip, ip(10));

    fixture.put_raw(&key, [("gateway", int(-1))]).await;
    assert_eq!(db.get(&key).await.unwrap_err().property(), Some("gateway"));
    fixture.put_raw(&key, []).await;
    let bare = db.get(&key).await.unwrap().unwrap().into_inner();
    assert_eq!((bare.ip, bare.gateway, bare.peers), (loopback(), None, vec![]));
}

#[tokio::test]
async fn converted_fields_newtypes_and_decimals_are_transformed_blind() {
    let (engine, db) = embedded();
    let (f, key) = (Host::fields(), key!(Host, 2));
    db.put(&key, &host(2, "0.1")).await.unwrap();
    let changes = [
        f.ip().set(ip(7)),
        f.gateway().set(Some(ip(8))),
        f.peers().set(vec![ip(9)]),
        f.price().set(decimal("0.3")),
        f.quota().increment(Quota(Bytes(40))),
    ];
    db.transform(&key, changes).await.unwrap();
    assert_eq!(engine.count(Rpc::Lookup), 0);
    let changed = db.transform_and_get(&key, [f.peers().add_missing([ip(9), ip(3)])]).await;
    let expected = Host {
        ip: ip(7),
        gateway: Some(ip(8)),
        peers: vec![ip(9), ip(3)],
        quota: Quota(Bytes(42)),
        ..host(2, "0.3")
    };
    assert_eq!(*changed.unwrap(), expected);
}

#[tokio::test]
async fn durations_decimals_and_newtypes_sort_and_sum_as_what_they_stand_for() {
    let fixture = with_hosts().await;
    let (db, f) = (&fixture.db, Host::fields());
    let stored = fixture.get_raw(&key!(Host, 2)).await;
    assert_eq!([&stored["price"], &stored["uptime"]], [&int(950), &int(2_000_000_001)]);
    assert_eq!(found(db, f.price().lt(decimal("10.01"))).await, [9, 2, 10]);
    assert_eq!(found(db, f.uptime().gt(Duration::from_secs(9))).await, [9, 10]);
    assert_eq!(found(db, f.label().starts_with("host-1")).await, [10]);
    if backend() == Backend::Legacy {
        return;
    }
    let all = db.query::<Host>();
    assert_eq!(*all.sum(f.price()).await.unwrap(), decimal("19.49"));
    assert_eq!(all.sum(f.uptime()).await.unwrap(), Duration::new(21, 3));
    assert_eq!(all.sum(f.quota()).await.unwrap(), 21);
    for (mean, expected) in [
        (all.avg(f.price()).await, 19.49 / 3.0),
        (all.avg(f.uptime()).await, 7.000_000_001),
        (all.avg(f.quota()).await, 7.0),
    ] {
        assert!((mean.unwrap().unwrap() - expected).abs() < 1e-12, "{expected}");
    }
}

#[tokio::test]
async fn a_duration_or_a_decimal_is_never_rounded() {
    let fixture = Fixture::new().await;
    let (db, key) = (&fixture.db, key!(Host, 1));
    let largest = host(1, "92233720368547758.07");
    db.put(&key, &largest).await.unwrap();
    assert_eq!(*db.get(&key).await.unwrap().unwrap(), largest);
    for (value, property) in [
        (host(1, "0.001"), "price"),
        (host(1, "92233720368547758.08"), "price"),
        (Host { price: Decimal::MIN.into(), ..host(1, "0") }, "price"),
        (Host { uptime: Duration::MAX, ..host(1, "0") }, "uptime"),
    ] {
        let error = db.put(&key, &value).await.unwrap_err();
        assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some(property)));
    }
    for stored in [("price", double(12.0)), ("uptime", int(-1))] {
        fixture.put_raw(&key, [stored]).await;
        assert_eq!(kind_of(db.get(&key).await), ErrorKind::Decode);
    }
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(before_write = Self::fold, validate = Self::check)]
struct Member {
    #[datastore(unindexed)]
    name: String,
    #[datastore(index(sharded = 2), default)]
    folded: String,
}

impl Member {
    fn named(name: &str) -> Self {
        Self { name: name.into(), folded: String::new() }
    }

    fn fold(&mut self) {
        self.name = self.name.trim().into();
        self.folded = self.name.to_lowercase();
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.folded.is_empty() { Err("it needs a name") } else { Ok(()) }
    }
}

#[derive(Entity)]
#[datastore(kind = "Member")]
struct OldMember {
    name: String,
}

async fn folded_names(db: &Datastore) -> Vec<String> {
    let sorted = db.query().order(Member::fields().folded().asc()).fetch(20).await.unwrap();
    sorted.into_iter().map(|member| member.into_inner().folded).collect()
}

#[tokio::test]
async fn every_write_stores_and_shows_what_before_write_computes() {
    let db = db().await;
    let [a, b, c, d] = [1, 2, 3, 4].map(|id| Key::<Member>::from_id(id).unwrap());
    let mut first = db.insert(&a, Member::named(" A ")).await.unwrap();
    assert_eq!((&*first.name, &*first.folded), ("A", "a"));
    db.put(&b, &Member::named("B")).await.unwrap();
    db.put_all([(&c, Member::named("C"))]).await.unwrap();
    let inserted = db.transaction(async |tx| tx.get_or_insert(&d, || Member::named("D")).await);
    assert_eq!(inserted.await.unwrap().folded, "d");
    assert_eq!(folded_names(&db).await, ["a", "b", "c", "d"]);
    assert_eq!(kind_of(db.put(&a, &Member::named(" ")).await), ErrorKind::InvalidValue);

    first.name = "E".into();
    db.save(&mut first).await.unwrap();
    assert_eq!(db.update(&b, |member| member.name = "F".into()).await.unwrap().folded, "f");
    db.transform(&c, [Member::fields().name().set("G")]).await.unwrap();
    assert_eq!(folded_names(&db).await, ["d", "e", "f", "g"]);

    // The hook undoes this edit, so there is nothing to write.
    let pad = |member: &mut Member| member.name.push(' ');
    assert_eq!(db.update(&a, pad).await.unwrap(), first);
    assert_eq!(db.transaction(async |tx| tx.update(&a, pad).await).await.unwrap(), first);

    let copies = db.replicated::<Member>("owner", 2).unwrap();
    copies.put(&Member::named("H")).await.unwrap();
    assert_eq!(copies.get().await.unwrap().unwrap().folded, "h");
}

#[tokio::test]
async fn a_hook_alone_makes_a_transform_read_first_and_sees_skipped_fields() {
    #[derive(Entity, Clone)]
    #[datastore(before_write = measure)]
    struct Upload {
        #[datastore(skip)]
        content: Option<String>,
        #[datastore(unindexed)]
        length: i64,
        #[datastore(unindexed)]
        doubled: i64,
    }
    fn measure(upload: &mut Upload) {
        upload.length = upload.content.as_ref().map_or(upload.length, |it| it.len() as i64);
        upload.doubled = 2 * upload.length;
    }
    let (_, db) = embedded();
    let upload = Upload { content: Some("abc".into()), length: 0, doubled: 0 };
    let upload = db.create(upload).await.unwrap();
    assert_eq!((upload.content.as_deref(), upload.doubled), (Some("abc"), 6));
    db.transform(upload.key(), [Upload::fields().length().increment(1)]).await.unwrap();
    assert_eq!(db.get(upload.key()).await.unwrap().unwrap().doubled, 8);
}

#[tokio::test]
async fn a_reindex_computes_the_field_for_old_entities() {
    let (_, db) = embedded();
    db.put(&key!(OldMember, 1), &OldMember { name: "Ada".into() }).await.unwrap();
    db.reindex::<Member>("fold").await.unwrap();
    assert_eq!(folded_names(&db).await, ["ada"]);

    let rename = db.update(&key!(OldMember, 1), |member| member.name = "Bob".into()).await;
    assert_eq!(rename.map(drop).unwrap_err().kind(), ErrorKind::InvalidValue);
    let record = key!(OldMember, 1).untyped();
    db.update(&record, |member| _ = member.set("name", "Bob").unwrap()).await.unwrap();
    assert!(!db.audit::<Member>().await.unwrap().is_clean());
    db.reindex::<Member>("fold").await.unwrap();
    assert_eq!(folded_names(&db).await, ["bob"]);
}

#[tokio::test]
async fn a_migration_takes_a_model_with_computed_fields() {
    #[derive(Entity)]
    struct Guest {
        name: String,
    }
    struct Joining;
    impl Mapping for Joining {
        type Old = Guest;
        type New = Member;

        fn new_key(&self, old: &Key<Guest>) -> Option<Key<Member>> {
            Some(Key::new(old.key_id()))
        }

        fn old_key(&self, new: &Key<Member>) -> Option<Key<Guest>> {
            Some(Key::new(new.key_id()))
        }

        fn to_new(&self, old: &Guest) -> Result<Member, ConversionError> {
            Ok(Member::named(&old.name))
        }

        fn to_old(&self, new: &Member, _: Option<&Guest>) -> Result<Guest, ConversionError> {
            Ok(Guest { name: new.name.clone() })
        }
    }
    let (_, db) = embedded();
    db.put_all([1, 2, 3].map(|id| (Key::from_id(id).unwrap(), Guest { name: format!("G{id}") })))
        .await
        .unwrap();
    let migration = db.migration("join", Joining).await.unwrap();
    let key = key!(Member, 1);
    assert_eq!(migration.get(&key).await.unwrap().unwrap().folded, "g1");
    migration.enter(Phase::DualWrites).await.unwrap();
    migration.grow_to(100, 1).await.unwrap();
    migration.update(&key, |member| member.name = "Ada".into()).await.unwrap();
    migration.backfill().await.unwrap();
    assert!(migration.verify().await.unwrap().is_clean());
    assert_eq!(folded_names(&db).await, ["ada", "g2", "g3"]);

    // Its pages lead back too.
    let all = migration.query(|old| old.reversible(), |new| new.reversible());
    let first = all.page(2, None).await.unwrap();
    let second = all.page(2, first.next.as_ref()).await.unwrap();
    assert_eq!(all.page(2, second.previous.as_ref()).await.unwrap().items, first.items);
}

#[tokio::test]
async fn an_increment_past_the_range_of_a_decimal_is_refused_as_in_update() {
    let db = db().await;
    let (f, key) = (Host::fields(), key!(Host, 1));
    for (end, step) in [("92233720368547758.00", "1"), ("-92233720368547758.00", "-1")] {
        db.put(&key, &host(1, end)).await.unwrap();
        let step = decimal(step);
        let in_transaction =
            db.transaction(async |tx| tx.transform(&key, [f.price().increment(step)]));
        for result in [
            db.update(&key, |host| *host.price += step).await.map(drop),
            db.transform(&key, [f.price().increment(step)]).await.map(drop),
            in_transaction.await,
        ] {
            let error = result.unwrap_err();
            assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("price")));
        }
        db.transform(&key, [f.price().increment(-step)]).await.unwrap();
        assert_eq!(*db.get(&key).await.unwrap().unwrap().price, decimal(end) - step);
    }
}

#[tokio::test]
async fn a_filter_can_compare_with_a_number_that_cannot_be_stored() {
    #[derive(Entity)]
    struct Reading {
        #[datastore(index)]
        amount: Option<FixedDecimal<2>>,
        #[datastore(index(sharded = 2))]
        count: u64,
        #[datastore(index)]
        took: Duration,
    }
    let (db, f) = (db().await, Reading::fields());
    let ends = ["-92233720368547758.08", "92233720368547758.07"];
    let amounts = Vec::from_iter(["-1.01", "-1", "1", "1.01"].into_iter().chain(ends).map(decimal));
    let stored = amounts.iter().map(|it| Some(FixedDecimal(*it))).chain([None]);
    db.create_all(stored.map(|amount| Reading { amount, count: 1, took: SECOND })).await.unwrap();
    let count =
        async |filter: Filter<Reading>| db.query().filter(filter).fetch(9).await.unwrap().len();
    let amount = f.amount();
    let barely_past = ["-92233720368547758.081", "92233720368547758.071"];
    let odd = ["1.005", "-1.005"].into_iter().chain(barely_past).map(decimal);
    for bound in odd.chain([Decimal::MIN, Decimal::MAX]) {
        let below = amounts.iter().filter(|it| **it < bound).count();
        assert_eq!([count(amount.lt(bound)).await, count(amount.le(bound)).await], [below; 2]);
        assert_eq!([count(amount.gt(bound)).await, count(amount.ge(bound)).await], [6 - below; 2]);
        assert_eq!([count(amount.eq(bound)).await, count(amount.ne(bound)).await], [0, 7]);
        assert_eq!(count(amount.is_in([bound, Decimal::ONE])).await, 1);
    }
    assert_eq!(count(f.took().lt(Duration::MAX)).await, 7);
    assert_eq!(count(f.took().ge(Duration::MAX)).await, 0);
    assert_eq!(count(f.count().le(u64::MAX)).await, 7);
    assert_eq!(count(f.count().eq(u64::MAX)).await, 0);
}
