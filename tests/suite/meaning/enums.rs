//! Enums as fields and as models.

use super::*;

#[derive(Property, Debug, Clone, Copy, PartialEq)]
enum Level {
    Low,
    Medium,
    High,
}

#[derive(Property, Debug, Clone, Copy, PartialEq)]
#[datastore(integer)]
enum Size {
    Large = 30,
    Small = -1,
    Medium,
}

#[derive(Property, Debug, Clone, PartialEq)]
enum Status {
    Open,
    Closed {
        #[datastore(index)]
        reason: String,
    },
}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Ticket {
    #[datastore(index)]
    level: Level,
    #[datastore(index)]
    size: Size,
    #[datastore(index)]
    status: Option<Status>,
}

async fn tickets() -> Fixture {
    let fixture = Fixture::new().await;
    let closed = Status::Closed { reason: "done".into() };
    let tickets = [
        Ticket { level: Level::Low, size: Size::Large, status: Some(Status::Open) },
        Ticket { level: Level::Medium, size: Size::Small, status: Some(closed) },
        Ticket { level: Level::High, size: Size::Medium, status: None },
    ];
    store(&fixture.db, tickets).await;
    fixture
}

#[tokio::test]
async fn ranges_follow_the_declared_order_and_the_integer_form_sorts() {
    let fixture = tickets().await;
    let db = &fixture.db;
    let f = Ticket::fields();
    assert_eq!(matching(db, f.level().ge(Level::Medium)).await, [2, 3]);
    assert_eq!(matching(db, f.level().gt(Level::Low).and(f.level().lt(Level::High))).await, [2]);
    assert_eq!(ids(db.query::<Ticket>().order(f.level().by_name().asc())).await, [3, 1, 2]);

    assert_eq!(matching(db, f.size().le(Size::Medium)).await, [2, 3]);
    assert_eq!(ids(db.query::<Ticket>().order(f.size().desc())).await, [1, 3, 2]);
    assert_eq!(fixture.get_raw(&key::<Ticket>(1)).await["size"], int(30));
    assert_eq!(db.get(&key::<Ticket>(3)).await.unwrap().unwrap().size, Size::Medium);
}

#[tokio::test]
async fn an_enum_with_data_has_a_filter_and_a_negation_for_each_variant() {
    let db = &tickets().await.db;
    let status = Ticket::fields().status();
    assert_eq!(matching(db, status.is_open()).await, [1]);
    assert_eq!(matching(db, status.is_not_open()).await, [2, 3]);
    assert_eq!(matching(db, status.is_not_null()).await, [1, 2]);
    assert_eq!(matching(db, status.reason().gt("a").or(status.is_open())).await, [1, 2]);
    let by_reason = ids(db.query::<Ticket>().order(status.reason().desc())).await;
    assert_eq!((by_reason[0], by_reason.len()), (2, 3));
}

#[derive(Entity, Debug, Clone, PartialEq)]
enum Pet {
    Cat {
        #[datastore(index)]
        lives: i64,
    },
    Dog,
}

#[tokio::test]
async fn a_variant_that_lacks_a_field_is_not_lost_to_it() {
    #[derive(Projection)]
    #[datastore(of = Pet)]
    struct Lives {
        lives: i64,
    }
    let db = db().await;
    store(&db, [Pet::Cat { lives: 9 }, Pet::Dog, Pet::Cat { lives: 1 }]).await;
    let f = Pet::fields();
    let pets = || db.query::<Pet>();
    assert_eq!(matching(&db, f.lives().gt(3).or(f.is_dog())).await, [1, 2]);
    assert_eq!(ids(pets().order(f.lives().asc())).await, [2, 3, 1]);
    assert_eq!(pets().aggregate((Aggregate::count(), f.lives().sum())).await.unwrap(), (3, 10));

    assert_eq!(kind_of(pets().project::<Lives>().first().await), ErrorKind::InvalidQuery);
    let cats = collect(pets().filter(f.is_cat()).project::<Lives>().stream()).await;
    assert_eq!(cats.iter().map(|cat| cat.lives).sum::<i64>(), 10);
}

#[tokio::test]
async fn a_fallback_reads_any_tag_and_a_save_keeps_it() {
    #[derive(Entity, Debug, Clone, PartialEq)]
    #[datastore(kind = "Pet")]
    enum AnyPet {
        Cat {
            name: String,
            #[datastore(index)]
            lives: i64,
        },
        #[datastore(fallback)]
        Other { name: String },
    }
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    let name = || ("name", unindexed(text("Rex")));
    fixture.put_raw(&key::<Pet>(1), [("type", text("Cat")), name(), ("lives", int(9))]).await;
    fixture.put_raw(&key::<Pet>(2), [("type", text("Lion")), name(), ("lives", int(9))]).await;
    fixture.put_raw(&key::<Pet>(3), [name()]).await;

    let f = AnyPet::fields();
    assert_eq!(matching(db, f.is_other()).await, [2, 3]);
    assert_eq!(matching(db, f.is_not_cat()).await, [2, 3]);
    assert_eq!(matching(db, f.is_not_other()).await, [1]);
    assert_eq!(matching(db, f.lives().gt(3)).await, [1]);
    assert!(refusal(db.query::<AnyPet>().order(f.lives().asc())).await.contains("add a filter"));

    db.update(&key(2), |pet| *pet = AnyPet::Other { name: "Leo".into() }).await.unwrap();
    let lion = fixture.get_raw(&key::<Pet>(2)).await;
    assert_eq!((&lion["type"], &lion["lives"]), (&text("Lion"), &int(9)));
    let error = db.get(&key::<Pet>(2)).await.unwrap_err();
    assert!(error.to_string().contains("`fallback`"), "{error}");
}

#[tokio::test]
async fn the_fallback_of_a_plain_enum_holds_the_stored_name() {
    #[derive(Property, Debug, Clone, PartialEq)]
    enum Colour {
        Red,
        Green,
        #[datastore(fallback)]
        Other(String),
    }
    #[derive(Entity, Debug)]
    struct Flag {
        #[datastore(index)]
        colours: Vec<Colour>,
    }
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    fixture.put_raw(&key::<Flag>(1), [("colours", array([text("Teal"), text("Red")]))]).await;
    fixture.put_raw(&key::<Flag>(2), [("colours", array([text("Red")]))]).await;

    let colours = Flag::fields().colours();
    assert_eq!(matching(db, colours.element().ge(Colour::Green)).await, [1]);
    assert_eq!(matching(db, colours.contains(Colour::Other("Teal".into()))).await, [1]);
    db.update(&key::<Flag>(1), |flag| flag.colours.reverse()).await.unwrap();
    let stored = fixture.get_raw(&key::<Flag>(1)).await;
    assert_eq!(stored["colours"], array([text("Red"), text("Teal")]));
}

#[tokio::test]
async fn an_ndb_subclass_reads_as_its_nearest_declared_class() {
    #[derive(Entity, Debug, PartialEq)]
    #[datastore(polymodel, shared)]
    enum Animal {
        Animal,
        Cat {
            #[datastore(index)]
            lives: i64,
        },
    }
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    let class = |names: &[&str]| ("class", array(names.iter().copied().map(text)));
    fixture
        .put_raw(&key::<Animal>(1), [class(&["Animal", "Cat", "Lion"]), ("lives", int(9))])
        .await;
    fixture.put_raw(&key::<Animal>(2), [class(&["Animal", "Eel"]), ("lives", int(9))]).await;

    let animals = collect(db.query::<Animal>().stream()).await;
    assert_eq!([&*animals[0], &*animals[1]], [&Animal::Cat { lives: 9 }, &Animal::Animal]);
    assert_eq!(matching(db, Animal::fields().lives().eq(9)).await, [1]);
    assert_eq!(matching(db, Animal::fields().is_not_cat()).await, [2]);
    db.update(&key(1), |lion| *lion = Animal::Cat { lives: 8 }).await.unwrap();
    assert_eq!(
        fixture.get_raw(&key::<Animal>(1)).await["class"],
        class(&["Animal", "Cat", "Lion"]).1
    );
}
