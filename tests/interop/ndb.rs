//! NDB, which has forms of its own.

use std::collections::HashMap;
use std::time::SystemTime;

use chrono::{NaiveDate, NaiveTime};
use typed_datastore::{Compressed, Entity, Json, Property, key};

use super::{City, at, edit_score, ours, theirs};
use crate::existing_data::*;

const SCRIPT: &str = "with_ndb.py";

#[derive(Entity, Debug, PartialEq)]
#[datastore(shared, polymodel)]
enum Animal {
    #[datastore(extends = "Cat")]
    Lion {
        #[datastore(index)]
        score: i64,
        #[datastore(index)]
        name: String,
        #[datastore(index)]
        unset: Option<String>,
        #[datastore(index)]
        tags: Vec<String>,
        #[datastore(index)]
        at: SystemTime,
        #[datastore(index)]
        born: NaiveDate,
        #[datastore(index)]
        fed: NaiveTime,
        #[datastore(unindexed)]
        story: Compressed<String>,
        #[datastore(unindexed)]
        scans: Vec<Compressed<Vec<u8>>>,
        #[datastore(unindexed)]
        settings: Json<HashMap<String, Vec<i64>>>,
        #[datastore(unindexed)]
        history: Compressed<Json<Vec<String>>>,
        #[datastore(index, dotted)]
        home: Place,
        #[datastore(index, dotted)]
        visits: Vec<Place>,
        #[datastore(unindexed)]
        memo: Memo,
    },
}

#[derive(Property, Debug, PartialEq)]
#[datastore(shared)]
struct Place {
    #[datastore(index)]
    city: String,
    #[datastore(unindexed)]
    note: String,
    #[datastore(index, dotted)]
    geo: Geo,
    #[datastore(unindexed)]
    photo: Compressed<Vec<u8>>,
}

#[derive(Property, Debug, PartialEq)]
#[datastore(shared)]
struct Geo {
    #[datastore(index)]
    lat: f64,
}

#[derive(Property, Debug, PartialEq)]
#[datastore(shared)]
struct Memo {
    #[datastore(unindexed)]
    text: String,
    #[datastore(unindexed)]
    page: i64,
}

#[derive(Entity)]
#[datastore(shared, kind = "Animal")]
struct PartOfAnimal {
    #[datastore(index)]
    score: i64,
    #[datastore(index)]
    visits: Vec<City>,
    #[datastore(unindexed)]
    memo: PartOfMemo,
}

#[derive(Property)]
#[datastore(shared)]
struct PartOfMemo {
    #[datastore(unindexed)]
    page: i64,
}

fn lion(score: i64) -> Animal {
    let place = |city: &str| Place {
        city: city.into(),
        note: format!("in {city}"),
        geo: Geo { lat: 1.5 },
        photo: Compressed(city.into()),
    };
    Animal::Lion {
        score,
        name: "naïve".into(),
        unset: None,
        tags: vec!["a".into(), "b".into()],
        at: at(),
        born: NaiveDate::from_ymd_opt(1969, 7, 20).unwrap(),
        fed: NaiveTime::from_hms_opt(17, 30, 0).unwrap(),
        story: Compressed("é".repeat(2000)),
        scans: vec![Compressed(vec![0]), Compressed(vec![255])],
        settings: Json([("é".into(), vec![1, 2])].into()),
        history: Compressed(Json(vec!["😀".into()])),
        home: place("Oslo"),
        visits: vec![place("Rome"), place("Bern")],
        memo: Memo { text: "m".into(), page: 1 },
    }
}

#[tokio::test]
#[ignore = "needs Google's clients: use tests/interop/run"]
async fn with_and_without_legacy_data() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    let (legacy, modern) = (theirs(SCRIPT, &fixture, None, &lion(1)).await, key!(Animal, "modern"));
    assert_eq!(*db.get(&modern).await.unwrap().unwrap(), lion(0));
    edit_score::<PartOfAnimal>(&fixture, legacy.cast().unwrap(), |it| it.score = 2).await;
    let rearrange = |it: &mut PartOfAnimal| {
        it.visits.reverse();
        it.memo.page = 2;
    };
    db.update_all([legacy, modern].map(|it| it.cast().unwrap()), rearrange).await.unwrap();
    assert_eq!(ours(SCRIPT, &fixture, lion(1)).await, lion(3));

    let f = Animal::fields();
    for filter in [f.is_lion(), f.home().fields().geo().fields().lat().eq(1.5)] {
        assert_eq!(db.query::<Animal>().filter(filter).count().await.unwrap(), 3);
    }
}
