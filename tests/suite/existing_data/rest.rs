//! A `rest` field, in which undeclared properties travel with their struct.

use typed_datastore::jobs::Flaw;
use typed_datastore::{Property, Undeclared, key};

use super::*;

#[derive(Property, Debug, Clone, PartialEq, Default)]
struct Payee {
    #[datastore(alias = "title")]
    name: String,
    position: i64,
    #[datastore(rest)]
    rest: Undeclared,
}

#[derive(Entity, Debug, Clone)]
struct Split {
    payees: Vec<Payee>,
    #[datastore(index)]
    main: Option<Payee>,
}

fn payee(name: &str, position: i64, iban: Option<&str>) -> pb::Value {
    let iban = iban.map(|iban| ("iban", text(iban)));
    entity(
        [("name", text(name)), ("title", text(name)), ("position", int(position))]
            .into_iter()
            .chain(iban),
    )
}

#[tokio::test]
async fn an_edit_keeps_them_and_a_replacement_does_not() {
    let [ada, bo] = [payee("ada", 0, Some("A")), payee("bo", 1, Some("B"))];
    let it =
        Existing::<Split>::new([("payees", array([ada.clone(), bo.clone()])), ("main", ada)]).await;
    it.changes(|_| {}, []).await;
    let rotate = |it: &mut Split| {
        it.payees.rotate_left(1);
        it.payees.iter_mut().zip(0..).for_each(|(payee, position)| payee.position = position);
    };
    let rotated = array([payee("bo", 0, Some("B")), payee("ada", 1, Some("A"))]);
    it.changes(rotate, [("payees", rotated)]).await;

    let eve = || Payee { name: "eve".into(), ..Payee::default() };
    it.changes(|it| it.payees[0] = eve(), [("payees", array([payee("eve", 0, None), bo.clone()]))])
        .await;
    it.changes(|it| it.main = Some(eve()), [("main", payee("eve", 0, None))]).await;
    it.changes(|it| it.main = Some(it.payees[1].clone()), [("main", bo)]).await;
}

#[tokio::test]
async fn they_are_written_as_they_were_stored_also_by_a_bare_put() {
    let path = vec![pb::key::PathElement { kind: "Inner".into(), id_type: None }];
    let mut properties = named([
        ("name", unindexed(text("ada"))),
        ("title", unindexed(text("ada"))),
        ("position", unindexed(int(0))),
        ("long", meaning(15, unindexed(text(&long())))),
        ("packed", meaning(22, zlib(&b"abc"[..]))),
        ("a.b", entity([("z", timestamp(2, 0)), ("c.d", array([unindexed(null())]))])),
    ]);
    properties.extend(named([("empty", array([]))]));
    let key = Some(pb::Key { partition_id: None, path });
    let main = value(ValueType::EntityValue(pb::Entity { key, properties }));
    let it = Existing::<Split>::new([("payees", array([])), ("main", main)]).await;
    let read = it.read().await.unwrap().into_inner();
    assert_eq!(read.main, it.read().await.unwrap().main);
    let rest = &read.main.as_ref().unwrap().rest;
    assert_eq!(format!("{rest:?}"), r#"Undeclared["a.b", "empty", "long", "packed"]"#);

    it.fixture.db.put(&key!(Split, 2), &read).await.unwrap();
    assert_same(&it.fixture.get_raw(&key!(Split, 2)).await, &it.before);
}

#[tokio::test]
async fn an_alias_is_not_among_them_and_what_was_hidden_stays_so() {
    let stored = entity([("title", text("ada")), ("position", int(0)), ("iban", text("A"))]);
    let it = Existing::<Split>::new([("payees", array([unindexed(stored)]))]).await;
    let promote = |it: &mut Split| it.main = it.payees.pop().map(|it| Payee { position: 1, ..it });
    let members =
        [("name", text("ada")), ("title", text("ada")), ("position", int(1)), ("iban", text("A"))];
    let main = entity(members.map(|(name, value)| (name, unindexed(value))));
    it.changes(promote, [("payees", array([])), ("main", main)]).await;
}

#[derive(Property, Debug, Clone)]
enum Shape {
    Dot {},
    #[datastore(fallback)]
    Unknown {
        size: i64,
        #[datastore(rest)]
        rest: Undeclared,
    },
}

#[tokio::test]
async fn a_fallback_carries_its_stored_tag() {
    #[derive(Entity, Debug)]
    struct Drawing {
        shapes: Vec<Shape>,
    }
    let shape = |tag, size| entity([("type", text(tag)), ("size", int(size))]);
    let it =
        Existing::<Drawing>::new([("shapes", array([shape("Ring", 1), shape("Star", 2)]))]).await;
    let swap_and_grow = |it: &mut Drawing| {
        it.shapes.swap(0, 1);
        if let Shape::Unknown { size, .. } = &mut it.shapes[0] {
            *size += 10;
        }
    };
    it.changes(swap_and_grow, [("shapes", array([shape("Star", 12), shape("Ring", 1)]))]).await;
}

#[tokio::test]
async fn a_model_and_a_variant_can_have_one() {
    #[derive(Entity, Debug, Clone)]
    enum Account {
        Free {
            #[datastore(rest)]
            rest: Undeclared,
        },
        Paid {
            #[datastore(index)]
            plan: i64,
            #[datastore(rest)]
            rest: Undeclared,
        },
    }
    #[derive(Entity)]
    struct Archived {}

    let it =
        Existing::<Account>::new([("type", text("Free")), ("plan", int(1)), ("email", text("e"))])
            .await;
    let db = &it.fixture.db;
    let upgrade = |it: &mut Account| {
        let Account::Free { rest } = it.clone() else { panic!("it is free") };
        assert!(rest.names().eq(["email", "plan"]));
        *it = Account::Paid { plan: 2, rest };
    };
    it.changes(upgrade, [("type", text("Paid")), ("plan", int(2))]).await;
    let report = db.audit::<Account>().await.unwrap();
    assert!(report.is_clean() && report.count(Flaw::Undeclared, "email") == 1, "{report}");

    let stored = it.read().await.unwrap();
    db.put(&it.key, &*stored).await.unwrap();
    assert_same(&it.fixture.get_raw(&it.key).await, &it.before);
    db.put(&key!(Archived, 1), &stored.convert(Archived {})).await.unwrap();
    let archived = it.fixture.get_raw(&key!(Archived, 1)).await;
    assert_same(&archived, &named([("plan", int(1)), ("email", text("e"))]));
}
