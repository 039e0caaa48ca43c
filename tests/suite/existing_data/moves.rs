//! Whose undeclared properties are whose, when structs move between fields, maps and lists.

use std::collections::BTreeMap;
use std::mem::{swap, take};

use typed_datastore::Property;

use super::*;

#[derive(Property, Debug, Clone)]
struct Payee {
    n: i64,
}

/// Another type with the same fields.
#[derive(Property, Debug)]
struct Tag {
    n: i64,
}

#[derive(Entity, Debug)]
struct Book {
    open: Vec<Payee>,
    #[datastore(index)]
    closed: Vec<Payee>,
    main: Option<Payee>,
    spare: Option<Payee>,
    by_name: BTreeMap<String, Payee>,
    tags: Vec<Tag>,
}

fn payee(n: i64, iban: i64) -> pb::Value {
    entity([("n", int(n)), ("iban", int(iban))])
}

fn new(n: i64) -> pb::Value {
    entity([("n", int(n))])
}

async fn book() -> Existing<Book> {
    Existing::new([
        ("open", array([payee(1, 10), payee(2, 20)])),
        ("closed", array([payee(3, 30)])),
        ("main", payee(4, 40)),
        ("spare", null()),
        ("by_name", entity([("a", payee(5, 50)), ("b", payee(6, 60))])),
        ("tags", array([new(7)])),
    ])
    .await
}

#[tokio::test]
async fn an_unchanged_struct_keeps_its_own_anywhere() {
    let it = book().await;
    let rest = || ("open", array([payee(2, 20)]));
    let closed = ("closed", array([payee(3, 30), payee(1, 10)]));
    it.changes(|it| it.closed.push(it.open.remove(0)), [rest(), closed]).await;
    it.changes(|it| it.main = Some(it.open.remove(0)), [rest(), ("main", payee(1, 10))]).await;
    let swapped = [("main", null()), ("spare", payee(4, 40))];
    it.changes(|it| swap(&mut it.main, &mut it.spare), swapped).await;
    let rekey = |it: &mut Book| {
        let a = it.by_name.remove("a").unwrap();
        it.by_name.insert("c".into(), a);
    };
    it.changes(rekey, [("by_name", entity([("c", payee(5, 50)), ("b", payee(6, 60))]))]).await;
    let lists = [("open", array([payee(3, 30)])), ("closed", array([payee(1, 10), payee(2, 20)]))];
    it.changes(|it| swap(&mut it.open, &mut it.closed), lists).await;
}

#[tokio::test]
async fn a_changed_struct_is_known_by_its_field_or_its_key() {
    let it = book().await;
    let edit =
        |it: &mut Book| it.main.iter_mut().chain(it.by_name.values_mut()).for_each(|it| it.n += 10);
    let by_name = entity([("a", payee(15, 50)), ("b", payee(16, 60))]);
    it.changes(edit, [("main", payee(14, 40)), ("by_name", by_name)]).await;
    it.changes(|it| it.main = Some(Payee { n: 1 }), [("main", payee(1, 40))]).await;

    let keep_a_copy = |it: &mut Book| it.closed.extend(it.main.replace(Payee { n: 9 }));
    let closed = array([payee(3, 30), payee(4, 40)]);
    it.changes(keep_a_copy, [("main", payee(9, 40)), ("closed", closed)]).await;
}

#[tokio::test]
async fn what_may_be_an_edit_and_a_move_at_once_is_refused() {
    let it = book().await;
    let edited = |payee: Payee| Payee { n: payee.n + 10 };
    it.refuses(|it| it.closed.push(edited(it.open.remove(0))), ADD_REST).await;
    it.refuses(|it| it.main = it.open.pop().map(edited), ADD_REST).await;
    it.refuses(|it| it.closed.extend(take(&mut it.main).map(edited)), ADD_REST).await;
    // Now `a` looks like the old `b`.
    it.refuses(|it| it.by_name.values_mut().for_each(|it| it.n += 1), ADD_REST).await;
}

#[tokio::test]
async fn a_struct_of_another_type_is_never_the_same_one() {
    let edit = |it: &mut Book| it.tags.push(Tag { n: it.open.remove(0).n });
    let changed = [("open", array([payee(2, 20)])), ("tags", array([new(7), new(1)]))];
    book().await.changes(edit, changed).await;
}

#[tokio::test]
async fn a_moved_struct_is_indexed_as_its_new_place_was_and_shows_nothing_hidden() {
    let hidden = entity([("n", int(1)), ("note", unindexed(text(&long()))), ("iban", int(10))]);
    let it = Existing::<Book>::new([
        ("by_name", unindexed(entity([("a", hidden)]))),
        ("open", array([payee(2, 20)])),
    ])
    .await;
    let after = it.saved(|it| it.open.extend(it.by_name.remove("a"))).await.unwrap();
    let note = ("note", unindexed(text(&long())));
    let moved = entity([("n", int(1)), note, ("iban", unindexed(int(10)))]);
    assert_eq!(after["open"], array([payee(2, 20), moved]));
}

#[tokio::test]
async fn a_struct_moves_between_elements_that_have_nothing_undeclared_themselves() {
    #[derive(Property)]
    struct Team {
        name: String,
        members: Vec<Payee>,
    }
    #[derive(Entity)]
    struct League {
        teams: Vec<Team>,
    }
    let team = |name, members: &[i64]| {
        entity([("name", text(name)), ("members", array(members.iter().map(|&n| payee(n, -n))))])
    };
    let it = Existing::<League>::new([("teams", array([team("a", &[1, 2]), team("b", &[3])]))]);
    let it = it.await;
    let transfer = |it: &mut League| {
        let member = it.teams[0].members.remove(0);
        it.teams[1].members.push(member);
        it.teams[0].name = "c".into();
    };
    it.changes(transfer, [("teams", array([team("c", &[2]), team("b", &[3, 1])]))]).await;
    it.refuses(|it| it.teams[1].members[0].n = 9, ADD_REST).await;
}
