//! Unique values that a hook computes, or that a field's type spells in its own way.

use typed_datastore::jobs::Flaw;
use uuid::Uuid;

use super::*;
use crate::support::*;

#[derive(Entity, Debug, Clone)]
#[datastore(before_write = fold)]
struct Author {
    name: String,
    #[datastore(unique, default)]
    folded: String,
}

fn fold(author: &mut Author) {
    author.folded = author.name.to_lowercase();
}

#[derive(Entity, Debug, Clone)]
#[datastore(kind = "Author")]
struct OldAuthor {
    name: String,
}

fn old(name: &str) -> OldAuthor {
    OldAuthor { name: name.into() }
}

#[track_caller]
fn assert_names_both(error: &typed_datastore::Error, kind: &str) {
    let [duplicate] = &error.summary().unwrap().errors[..] else { panic!("{error}") };
    assert_eq!(duplicate.kind(), ErrorKind::AlreadyExists);
    let message = duplicate.to_string();
    assert!([1, 2].iter().all(|id| message.contains(&format!("{kind}({id})"))), "{message}");
}

#[tokio::test]
async fn a_reindex_names_both_entities_whose_computed_values_are_equal() {
    let (_, db) = embedded();
    db.put_all([(key(1), old("Ada")), (key(2), old("ADA"))]).await.unwrap();
    for _ in 0..2 {
        assert_names_both(&db.reindex::<Author>("fold").await.unwrap_err(), "Author");
    }
    db.update(&key::<Author>(2), |it| it.name = "Bob".into()).await.unwrap();
    db.reindex::<Author>("fold").await.unwrap();
    for (folded, id) in [("ada", Some(1)), ("bob", Some(2)), ("", None)] {
        let found = db.get_by(Author::fields().folded(), folded).await.unwrap();
        assert_eq!(found.and_then(|it| it.key().id()), id);
    }
    let error = db.update(&key::<OldAuthor>(2), |it| it.name = "Eve".into()).await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("folded")));
    let rename = [OldAuthor::fields().name().set("Eve")];
    let error = db.transform(&key::<OldAuthor>(2), rename).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidValue);
    assert!(db.audit::<Author>().await.unwrap().is_clean());

    db.update(&key::<Author>(2).untyped(), |it| _ = it.set("name", "Eve").unwrap()).await.unwrap();
    assert_eq!(db.audit::<Author>().await.unwrap().count(Flaw::StaleIndex, "folded"), 1);
}

#[tokio::test]
async fn an_older_model_is_refused_where_it_could_only_guess_a_value() {
    #[derive(Entity)]
    #[datastore(kind = "Author", before_write = split)]
    struct Searchable {
        name: String,
        #[datastore(index)]
        folded: Vec<String>,
    }
    fn split(author: &mut Searchable) {
        author.folded = author.name.split(' ').map(str::to_lowercase).collect();
    }
    #[derive(Entity)]
    #[datastore(kind = "Author")]
    struct WithNoHook {
        name: String,
        #[datastore(unique, default)]
        folded: String,
    }
    async fn check<New: Entity>() {
        let (_, db) = embedded();
        db.put(&key(1), &old("Ada")).await.unwrap();
        db.reindex::<New>("fold").await.unwrap();
        let error = db.put(&key(2), &old("Bob")).await.unwrap_err();
        assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("folded")));
        assert!(error.to_string().contains("a model that has the field"), "{error}");
        db.drop_index::<OldAuthor>("folded").await.unwrap();
        db.put(&key(2), &old("Bob")).await.unwrap();
    }
    check::<Author>().await;
    check::<Searchable>().await;
    check::<WithNoHook>().await;
}

#[derive(Entity, Debug, Clone)]
struct Device {
    #[datastore(unique, unindexed)]
    serial: Uuid,
    #[datastore(index)]
    maker: Uuid,
    batch: Uuid,
    #[datastore(index(scope = batch))]
    number: i64,
}

#[tokio::test]
async fn a_reindex_stores_each_value_as_its_field_spells_it() {
    let fixture = Fixture::new().await;
    let (db, f) = (&fixture.db, Device::fields());
    let [first, second, third] = [0xa, 0xb, 0xc].map(Uuid::from_u128);
    let device = |serial| Device { serial, maker: first, batch: first, number: 0 };
    db.put(&key(1), &device(first)).await.unwrap();
    let capitals = |uuid: Uuid| text(&uuid.to_string().to_uppercase());
    let import = async |id, serial| {
        let others = [("maker", capitals(first)), ("batch", capitals(first)), ("number", int(0))];
        fixture.put_raw(&key::<Device>(id), others.into_iter().chain([("serial", serial)])).await;
    };
    import(2, capitals(first)).await;
    import(3, value(ValueType::BlobValue(third.as_bytes().to_vec()))).await;
    let report = db.audit::<Device>().await.unwrap();
    assert_eq!(["serial", "maker", "batch"].map(|it| report.count(Flaw::OtherType, it)), [2; 3]);
    assert_names_both(&db.reindex::<Device>("import").await.unwrap_err(), "Device");

    import(2, capitals(second)).await;
    db.reindex::<Device>("import").await.unwrap();
    for (id, serial) in (1..).zip([first, second, third]) {
        assert_eq!(db.get_by(f.serial(), serial).await.unwrap().unwrap().key().id(), Some(id));
    }
    for filter in [f.maker().eq(first), f.number().within(first).all()] {
        assert_eq!(db.query().filter(filter).fetch(9).await.unwrap().len(), 3);
    }
    assert!(db.audit::<Device>().await.unwrap().is_clean());
    assert_eq!(marker_count(db).await, 3);
}
