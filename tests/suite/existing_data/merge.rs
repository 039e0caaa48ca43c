//! What a save writes for each sort of property, at the top and inside other values.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::{AtomicI64, Ordering};

use typed_datastore::{ErrorKind, Property, Undeclared, key};

use super::*;

#[derive(Entity, Debug)]
struct Flat {
    a: i64,
}

#[tokio::test]
async fn undeclared_properties_keep_their_value_flag_and_meaning() {
    let it = Existing::<Flat>::new([
        ("a", int(1)),
        ("indexed", text("b")),
        ("hidden", unindexed(text("c"))),
        ("long", meaning(15, unindexed(text(&long())))),
        ("packed", meaning(22, zlib(&b"abc"[..]))),
        ("time", timestamp(1, 1000)),
        ("nothing", null()),
        ("empty", array([])),
        ("list", array([int(1), text("two"), entity([("x", null())])])),
    ])
    .await;
    it.changes(|_| {}, []).await;
    it.changes(|it| it.a = 2, [("a", int(2))]).await;
}

#[tokio::test]
async fn any_number_of_undeclared_properties_stays() {
    // They begin alike and are as long, so only their ends tell them apart.
    let names = Vec::from_iter((10..50).map(|number| format!("other{number}")));
    for count in [1, 22, 23, 24, 25, 40] {
        let others = names[..count].iter().map(|name| (name.as_str(), text(name)));
        let it = Existing::<Flat>::new(others.chain([("a", int(1))])).await;
        it.changes(|it| it.a = 2, [("a", int(2))]).await;
    }
}

#[derive(Entity, Debug)]
struct Ticketed {
    a: i64,
    #[datastore(default = next_ticket)]
    ticket: i64,
}

fn next_ticket() -> i64 {
    static NEXT: AtomicI64 = AtomicI64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[tokio::test]
async fn to_an_update_a_default_that_differs_on_each_read_is_no_edit() {
    let Existing { fixture, key, before } = Existing::<Ticketed>::new([("a", int(1))]).await;
    let db = &fixture.db;
    db.update(&key, |_| {}).await.unwrap();
    db.transaction(async |tx| tx.update(&key, |_| {}).await).await.unwrap();
    assert_eq!(fixture.get_raw(&key).await, before);

    let edited = db.update(&key, |it| it.a = 2).await.unwrap();
    assert_eq!(db.get(&key).await.unwrap().unwrap().ticket, edited.ticket);
}

#[derive(Property, Debug, Clone, Default)]
struct Leaf {
    plain: String,
    #[datastore(unindexed)]
    never: String,
    #[datastore(index)]
    always: Option<i64>,
    #[datastore(index, alias = "older", alias = "oldest")]
    newest: Option<i64>,
    tags: Vec<String>,
}

#[derive(Property, Debug)]
struct Middle {
    #[datastore(index)]
    leaf: Leaf,
}

/// What an edit of a list's element needs.
#[derive(Property, Debug)]
struct Element {
    #[datastore(index)]
    leaf: LeafWithRest,
}

#[derive(Property, Debug)]
struct LeafWithRest {
    plain: String,
    #[datastore(unindexed)]
    never: String,
    #[datastore(index)]
    always: Option<i64>,
    #[datastore(index, alias = "older", alias = "oldest")]
    newest: Option<i64>,
    tags: Vec<String>,
    #[datastore(rest)]
    rest: Undeclared,
}

impl LeafWithRest {
    fn edit(&mut self, edit: impl Fn(&mut Leaf)) {
        let Self { plain, never, always, newest, tags, .. } = self;
        let mut leaf = Leaf {
            plain: plain.clone(),
            never: never.clone(),
            always: *always,
            newest: *newest,
            tags: tags.clone(),
        };
        edit(&mut leaf);
        Leaf { plain: *plain, never: *never, always: *always, newest: *newest, tags: *tags } = leaf;
    }
}

#[derive(Property, Debug)]
enum Holder {
    Empty,
    Full {
        #[datastore(index)]
        leaf: Leaf,
    },
}

/// A `Leaf` in every place where a struct can be.
#[derive(Entity, Debug)]
struct Tree {
    #[datastore(index)]
    one: Leaf,
    #[datastore(index)]
    deep: Option<Box<Middle>>,
    #[datastore(index)]
    list: Vec<Element>,
    #[datastore(index)]
    map: BTreeMap<String, Middle>,
    #[datastore(index)]
    variant: Holder,
}

fn tree(leaf: &Properties) -> [(&'static str, pb::Value); 5] {
    let leaf = || entity(leaf.iter().map(|(name, value)| (&**name, value.clone())));
    let middle = || entity([("leaf", leaf()), ("extra", int(7))]);
    let variant = entity([("type", text("Full")), ("leaf", leaf()), ("extra", int(7))]);
    let (list, map) = (array([entity([("leaf", leaf())])]), entity([("k", middle())]));
    [("one", leaf()), ("deep", middle()), ("list", list), ("map", map), ("variant", variant)]
}

/// Stores leaves that differ from the usual by `before`, edits each, and expects them to differ
/// from the usual by `after`. `None` stands for a missing property.
async fn everywhere(
    before: &[(&str, Option<pb::Value>)],
    edit: impl Fn(&mut Leaf),
    after: &[(&str, Option<pb::Value>)],
) {
    let leaf = |differences: &[(&str, Option<pb::Value>)]| {
        let mut leaf = named([
            ("plain", text("p")),
            ("never", text("n")),
            ("always", int(1)),
            ("newest", int(2)),
            ("older", int(2)),
            ("oldest", int(2)),
            ("tags", array([text("t")])),
            ("extra", meaning(15, unindexed(text("e")))),
            ("searched", int(9)),
        ]);
        for (name, value) in differences {
            let aliases = ["older", "oldest"].into_iter().filter(|_| *name == "newest");
            for name in aliases.chain([*name]) {
                leaf.remove(name);
                leaf.extend(value.clone().map(|value| (name.to_string(), value)));
            }
        }
        leaf
    };
    let edit_all = |it: &mut Tree| {
        let Holder::Full { leaf } = &mut it.variant else { panic!("the variant is `Full`") };
        let middles = it.deep.as_deref_mut().into_iter().chain(it.map.values_mut());
        let leaves = [&mut it.one, leaf].into_iter();
        it.list.iter_mut().for_each(|it| it.leaf.edit(&edit));
        leaves.chain(middles.map(|it| &mut it.leaf)).for_each(&edit);
    };
    Existing::new(tree(&leaf(before))).await.changes(edit_all, tree(&leaf(after))).await;
}

#[tokio::test]
async fn an_unchanged_property_stays_as_it_was() {
    let odd = [
        ("plain", Some(meaning(15, unindexed(text("p"))))),
        ("always", Some(double(1.0))),
        ("tags", Some(text("single"))),
    ];
    everywhere(&odd, |_| {}, &odd).await;
}

#[tokio::test]
async fn what_the_model_declares_is_added() {
    let before = [("always", Some(unindexed(int(1)))), ("newest", None), ("tags", None)];
    everywhere(&before, |_| {}, &[("newest", Some(null())), ("tags", Some(array([])))]).await;
}

#[tokio::test]
async fn a_changed_property_keeps_its_index_unless_it_must_not() {
    let edit =
        |it: &mut Leaf| (it.plain, it.never, it.tags[0]) = ("1".into(), "2".into(), "3".into());
    let (one, two, three) = (text("1"), Some(unindexed(text("2"))), text("3"));
    let after = [
        ("plain", Some(one.clone())),
        ("never", two.clone()),
        ("tags", Some(array([three.clone()]))),
    ];
    everywhere(&[], edit, &after).await;

    let hidden = |it| Some(unindexed(it));
    let before = [("plain", hidden(text("p"))), ("tags", Some(array([unindexed(text("t"))])))];
    let after = [("plain", hidden(one)), ("never", two), ("tags", Some(array([unindexed(three)])))];
    everywhere(&before, edit, &after).await;

    let grow = |it: &mut Leaf| (it.plain, it.tags) = (long(), vec!["t".into(), long()]);
    let tags = array([text("t"), text(&long())].map(unindexed));
    everywhere(&[], grow, &[("plain", hidden(text(&long()))), ("tags", Some(tags))]).await;
}

#[tokio::test]
async fn none_is_null_and_an_empty_list_is_an_empty_array() {
    let clear = |it: &mut Leaf| (it.always, it.tags) = (None, Vec::new());
    everywhere(&[], clear, &[("always", Some(null())), ("tags", Some(array([])))]).await;
}

#[tokio::test]
async fn every_name_of_a_renamed_field_is_written_and_the_oldest_wins() {
    let renamed = [("newest", Some(int(5)))];
    everywhere(&[("newest", None), ("older", Some(int(5)))], |_| {}, &renamed).await;
    let all = [("older", Some(int(4))), ("oldest", Some(int(5)))];
    everywhere(&all, |it| assert_eq!(it.newest, Some(5)), &renamed).await;
    everywhere(&all, |it| it.newest = Some(6), &[("newest", Some(int(6)))]).await;
}

#[tokio::test]
async fn removing_a_value_removes_what_was_in_it() {
    let leaf = named([("plain", text("")), ("never", text("")), ("extra", int(1))]);
    let clear = |it: &mut Tree| {
        (it.deep, it.variant) = (None, Holder::Empty);
        it.list.clear();
        it.map.clear();
    };
    let after = Existing::new(tree(&leaf)).await.saved(clear).await.unwrap();
    assert_eq!([&after["deep"], &after["list"], &after["map"]], [&null(), &array([]), &entity([])]);
    assert_eq!(after["variant"], entity([("type", text("Empty")), ("extra", int(7))]));
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Note {
    text: String,
}

#[tokio::test]
async fn unindexed_does_not_hide_undeclared_properties_from_queries() {
    #[derive(Entity)]
    struct Model {
        #[datastore(unindexed)]
        guest: Note,
        #[datastore(unindexed)]
        own: Note,
    }
    let guest = |text| entity([("text", text), ("zip", int(1))]);
    let it = Existing::new([("guest", guest(text("a"))), ("own", entity([("text", text("a"))]))]);
    let edit = |it: &mut Model| (it.guest.text, it.own.text) = ("b".into(), "b".into());
    let b = || unindexed(text("b"));
    let changed = [("guest", guest(b())), ("own", unindexed(entity([("text", b())])))];
    it.await.changes(edit, changed).await;
}

#[tokio::test]
async fn indexing_a_hidden_struct_leaves_its_undeclared_properties_hidden() {
    #[derive(Entity)]
    struct Model {
        #[datastore(index)]
        note: Note,
    }
    let members = || [("text", text("a")), ("extra", int(1))];
    let it = Existing::<Model>::new([("note", unindexed(entity(members())))]).await;
    it.changes(|_| {}, [("note", entity(members().map(|(k, v)| (k, unindexed(v)))))]).await;
}

#[tokio::test]
async fn an_unchanged_set_keeps_its_order_and_repeats() {
    #[derive(Entity)]
    struct Sets {
        sorted: BTreeSet<i64>,
        hashed: HashSet<i64>,
    }
    let stored = || array([3, 1, 3, 2].map(int));
    let it = Existing::<Sets>::new([("sorted", stored()), ("hashed", stored())]).await;
    it.changes(|it| it.hashed = HashSet::from([1, 2, 3]), []).await;
    it.changes(|it| assert!(it.sorted.remove(&2)), [("sorted", array([1, 3].map(int)))]).await;
}

#[tokio::test]
async fn a_shared_model_adds_nothing() {
    #[derive(Entity)]
    #[datastore(shared)]
    struct Guest {
        #[datastore(index)]
        hidden: i64,
        #[datastore(index)]
        missing: Option<i64>,
        #[datastore(index, default)]
        count: i64,
        #[datastore(unindexed)]
        omitted: Vec<i64>,
    }
    let it = Existing::<Guest>::new([("hidden", unindexed(int(1))), ("count", null())]).await;
    it.changes(|_| {}, []).await;
    it.changes(|it| it.count += 1, [("count", int(1))]).await;
    it.changes(|it| it.hidden = 2, [("hidden", int(2))]).await;
    it.changes(|it| it.missing = Some(3), [("missing", int(3))]).await;
}

#[tokio::test]
async fn every_way_to_write_a_stored_value_merges() {
    let it = Existing::<Flat>::new([("a", int(0)), ("b", text("b"))]).await;
    let (db, key) = (&it.fixture.db, &it.key);
    let mut stored = db.update(key, |it| it.a += 1).await.unwrap();
    stored.a += 1;
    db.save_all([&mut stored]).await.unwrap();
    stored.a += 1;
    db.put(key, &stored).await.unwrap();
    db.update_all([key], |it| it.a += 1).await.unwrap();
    let edit = db.transaction(async |tx| {
        let mut stored = tx.get(key).await?.unwrap();
        stored.a += 1;
        tx.save(&stored)
    });
    edit.await.unwrap();
    assert_same(&it.fixture.get_raw(key).await, &named([("a", int(5)), ("b", text("b"))]));
}

#[tokio::test]
async fn a_value_that_does_not_fit_names_its_place() {
    let leaf = named([("plain", int(1)), ("never", text(""))]);
    let error = Existing::<Tree>::new(tree(&leaf)).await.read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Decode);
    let message = "Tree(1): property \"one.plain\": wanted a string, found an integer";
    assert_eq!(error.to_string(), message);
}

#[tokio::test]
async fn exclusion_is_on_every_leaf_and_never_on_an_array() {
    #[derive(Property, Debug, Clone, PartialEq)]
    struct Part {
        note: Option<Note>,
        inner: Option<Vec<String>>,
    }
    #[derive(Entity, Debug, Clone, PartialEq)]
    struct Whole {
        part: Part,
        parts: Vec<Part>,
    }
    let full = Part { note: Some(Note { text: long() }), inner: Some(vec![long()]) };
    let whole = Whole { part: full.clone(), parts: vec![full, Part { note: None, inner: None }] };
    let (fixture, key) = (Fixture::new().await, key!(Whole, 1));
    fixture.db.put(&key, &whole).await.unwrap();
    assert_eq!(*fixture.db.get(&key).await.unwrap().unwrap(), whole);

    let long = || unindexed(text(&long()));
    let part = |note, inner| unindexed(entity([("note", note), ("inner", inner)]));
    let full = part(unindexed(entity([("text", long())])), array([long()]));
    let parts = array([full.clone(), part(unindexed(null()), unindexed(null()))]);
    assert_same(&fixture.get_raw(&key).await, &named([("part", full), ("parts", parts)]));
}
