//! The members of a `Json<T>` that `T` does not declare.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use typed_datastore::{Compressed, ErrorKind, Json, key};

use super::*;

const ADD_FLATTEN: &str = "#[serde(flatten)]";

#[derive(Entity)]
struct One<V> {
    v: V,
}

/// The text that is stored after an edit of `stored`.
async fn edited<T>(stored: &str, edit: impl FnOnce(&mut T)) -> Result<String>
where
    T: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let it = Existing::<One<Json<T>>>::new([("v", blob(stored))]).await;
    let after = it.saved(|it| edit(&mut it.v)).await?.remove("v").unwrap();
    let Some(ValueType::BlobValue(text)) = after.value_type else { panic!("{after:?}") };
    Ok(String::from_utf8(text.to_vec()).unwrap())
}

#[derive(Serialize, Deserialize, Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Item {
    n: i64,
}

#[tokio::test]
async fn an_edit_keeps_them_to_the_digit() {
    #[derive(Serialize, Deserialize)]
    struct Settings {
        price: f64,
        inner: Item,
        map: BTreeMap<String, Item>,
    }
    let document = |n| {
        format!(
            r#"{{"big":123456789012345678901234567890,"inner":{{"n":{n},"x":[1e400]}},"map":{{"k":{{"n":{n},"y":"\u00e9"}}}},"price":0.10000000000000000555}}"#
        )
    };
    let edit =
        |it: &mut Settings| it.map.values_mut().chain([&mut it.inner]).for_each(|it| it.n = 2);
    assert_eq!(edited(&document(1), edit).await.unwrap(), document(2));

    let packed = |n| meaning(22, zlib(document(n).as_bytes()));
    let it = Existing::<One<Compressed<Json<Settings>>>>::new([("v", packed(1))]).await;
    it.changes(|it| edit(&mut it.v), [("v", packed(2))]).await;
}

#[tokio::test]
async fn a_list_follows_the_rules_for_structs() {
    let stored = r#"[{"id":1,"n":1},{"id":2,"n":2}]"#;
    let reversed = edited(stored, |it: &mut Vec<Item>| it.reverse()).await;
    assert_eq!(reversed.unwrap(), r#"[{"id":2,"n":2},{"id":1,"n":1}]"#);
    let error = edited(stored, |it: &mut Vec<Item>| it[0].n = 9).await.unwrap_err();
    assert_eq!(error.property(), Some("v"));
    assert!(error.to_string().contains(ADD_FLATTEN), "{error}");
}

#[tokio::test]
async fn they_move_with_their_object_to_another_field() {
    #[derive(Entity)]
    struct Board {
        todo: Json<Vec<Item>>,
        done: Json<Vec<Item>>,
        cards: Vec<Json<Item>>,
    }
    let [a, b, c] = [r#"{"id":1,"n":1}"#, r#"{"id":2,"n":2}"#, r#"{"id": 3, "n": 3}"#];
    let list = |item| blob(format!("[{item}]"));
    let cards = ("cards", array([blob(b), blob(c)]));
    let it = Existing::<Board>::new([("todo", list(a)), ("done", list("")), cards]).await;
    it.changes(|it| it.done.extend(it.todo.pop()), [("todo", list("")), ("done", list(a))]).await;
    it.changes(|it| it.cards.reverse(), [("cards", array([blob(c), blob(b)]))]).await;
    let unpack = |it: &mut Board| it.done.push(it.cards.remove(0).0);
    it.changes(unpack, [("cards", array([blob(c)])), ("done", list(b))]).await;
    it.refuses(|it| it.cards[0].n = 9, ADD_FLATTEN).await;
}

#[tokio::test]
async fn a_hash_set_is_no_edit() {
    #[derive(Serialize, Deserialize)]
    struct Tags {
        tags: HashSet<i64>,
    }
    let stored = format!(r#"{{"tags": {:?}, "x": 1}}"#, Vec::from_iter(0..50));
    let it = Existing::<One<Json<Tags>>>::new([("v", blob(stored))]).await;
    let before = it.read().await.unwrap().version();
    assert_eq!(it.fixture.db.update(&it.key, |_| {}).await.unwrap().version(), before);
    it.changes(|_| {}, []).await;
    let replace = |it: &mut One<Json<Tags>>| it.v.tags = [3, 1, 2].into();
    it.changes(replace, [("v", blob(r#"{"tags":[1,2,3],"x":1}"#))]).await;
}

#[tokio::test]
async fn the_objects_of_a_set_keep_their_own() {
    let stored = r#"[{"id":3,"n":3},{"id":1,"n":1},{"id":2,"n":2}]"#;
    let expected = r#"[{"id":1,"n":1},{"id":3,"n":3}]"#;
    let sorted = edited(stored, |it: &mut BTreeSet<Item>| it.retain(|it| it.n != 2));
    assert_eq!(sorted.await.unwrap(), expected);
    let hashed = edited(stored, |it: &mut HashSet<Item>| it.retain(|it| it.n != 2));
    assert_eq!(hashed.await.unwrap(), expected);

    let twins = r#"[{"id":1,"n":1},{"id":2,"n":1}]"#;
    let grown = edited(twins, |it: &mut HashSet<Item>| it.extend([Item { n: 2 }]));
    assert!(grown.await.unwrap_err().to_string().contains(ADD_FLATTEN));
}

#[tokio::test]
async fn what_the_type_reads_and_does_not_write_is_declared() {
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        #[serde(alias = "old")]
        new: Item,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    }
    let stored = r#"{"note":null,"old":{"n":1,"y":2},"x":1}"#;
    let after = edited(stored, |it: &mut Renamed| it.new.n = 2).await;
    assert_eq!(after.unwrap(), r#"{"new":{"n":2,"y":2},"x":1}"#);
    let stored = r#"[{"note":null,"old":{"n":1}}]"#;
    let after = edited(stored, |it: &mut Vec<Renamed>| it[0].new.n = 2).await;
    assert_eq!(after.unwrap(), r#"[{"new":{"n":2}}]"#);

    #[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    #[serde(from = "String")]
    struct Folded(String);
    impl From<String> for Folded {
        fn from(text: String) -> Self {
            Self(text.to_lowercase())
        }
    }
    let keys = BTreeMap::from_iter((0..500).map(|n| (format!("K{n}"), n)));
    let keep_one = |it: &mut BTreeMap<Folded, i64>| it.retain(|_, n| *n == 7);
    let after = edited(&serde_json::to_string(&keys).unwrap(), keep_one).await;
    assert_eq!(after.unwrap(), r#"{"k7":7}"#);
}

#[tokio::test]
async fn a_kept_member_never_changes_what_is_read() {
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Plan {
        Free {},
        Paid {
            #[serde(skip_serializing_if = "Option::is_none")]
            discount: Option<i64>,
        },
    }
    let stored = r#"{"discount":5,"type":"Free"}"#;
    let after = edited(stored, |it| *it = Plan::Paid { discount: Some(1) }).await;
    assert_eq!(after.unwrap(), r#"{"discount":1,"type":"Paid"}"#);
    let error = edited(stored, |it| *it = Plan::Paid { discount: None }).await.unwrap_err();
    assert!(error.to_string().contains(ADD_FLATTEN), "{error}");
}

#[tokio::test]
async fn nesting_has_a_limit() {
    use serde_json::Value;

    #[derive(Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);

    let nest = |depth| move |it: &mut Value| (0..depth).for_each(|_| *it = vec![it.take()].into());
    assert_eq!(edited("{}", nest(126)).await.unwrap().len(), 2 * 127);
    let chain = (0..2000).fold(Chain(None), |chain, _| Chain(Some(chain.into())));
    let errors = [
        edited("{}", nest(127)).await.map(drop),
        edited("{}", nest(2000)).await.map(drop),
        db().await.put(&key!(One<Json<Chain>>, 1), &One { v: Json(chain) }).await.map(drop),
    ];
    for error in errors.map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::InvalidValue);
        assert!(error.to_string().contains("more than 127 deep"), "{error}");
    }

    let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
    let after = edited(&format!(r#"{{"n":1,"x":{deep}}}"#), |it: &mut Item| it.n = 2).await;
    assert_eq!(after.unwrap(), format!(r#"{{"n":2,"x":{deep}}}"#));
}
