//! The composite indexes that typed queries need.

use typed_datastore::{Aggregate, ErrorKind, Indexes};

use crate::queries::Task;
use crate::sharded::{Event, event};
use crate::support::*;

/// An `index.yaml` of one index on `Event`.
fn file(ancestor: bool, columns: &[&str]) -> Indexes {
    let column = |name: &&str| match name.strip_prefix('-') {
        Some(name) => format!("{{name: '{name}', direction: desc}}"),
        None => format!("{{name: '{name}'}}"),
    };
    let columns = columns.iter().map(column).collect::<Vec<_>>().join(", ");
    format!("indexes: [{{kind: Event, ancestor: {ancestor}, properties: [{columns}]}}]")
        .parse()
        .unwrap()
}

#[tokio::test]
async fn a_missing_index_error_has_the_yaml_that_cures_it() {
    let ((engine, db), f) = (embedded(), Task::fields());
    engine.require_indexes(Indexes::new());
    let query = db.query::<Task>().filter(f.name().eq("a")).order(f.n().desc());
    let error = query.page(1, None).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MissingIndex);
    assert_eq!(error.missing_index(), Some(&query.indexes().unwrap()));
    let message = error.to_string();
    let (_, pasted) = message.split_once('\n').unwrap();
    assert_eq!(
        pasted,
        "- kind: Task\n  properties:\n  - name: name\n  - name: \"n\"\n    direction: desc"
    );
    engine.require_indexes(format!("indexes:\n{pasted}").parse().unwrap());
    query.page(1, None).await.unwrap();
}

#[tokio::test]
async fn a_missing_index_error_names_the_indexes_of_every_part() {
    let ((engine, db), f) = (embedded(), Task::fields());
    engine.require_indexes(Indexes::new());
    let either = f.n().eq(1).or(f.tags().element().lt(0));
    let query = db.query::<Task>().filter(either).order(f.score().desc());
    let needed = query.indexes().unwrap();
    assert_eq!(needed.len(), 2, "{needed}");
    assert_eq!(query.first().await.unwrap_err().missing_index(), Some(&needed));
}

#[tokio::test]
async fn queries_on_companions_need_indexes_on_them() {
    let ((engine, db), f) = (embedded(), Event::fields());
    let parent = db.create(event(1)).await.unwrap();
    let (all, newest) = (db.query::<Event>(), f.at().desc());
    let cases = [
        (all.clone().order(newest.clone()), Indexes::new()),
        (all.clone().order(f.at().within("ada").desc()), Indexes::new()),
        (
            all.clone().filter(f.group().eq(1)).order(newest.clone()),
            file(false, &["group", "-~shard~at"]),
        ),
        (all.clone().ancestor(parent.key()).order(newest), file(true, &["-~shard~at"])),
        (
            all.filter(f.group().eq(1)).order(f.at().within("ada").asc()),
            file(false, &["group", "~scope~user~at"]),
        ),
    ];
    for (query, needed) in cases {
        assert_eq!(query.indexes().unwrap(), needed);
        engine.require_indexes(Indexes::new());
        let refused = query.first().await.err().and_then(|it| it.missing_index().cloned());
        assert_eq!(refused.unwrap_or_default(), needed);
        engine.require_indexes(needed.to_string().parse().unwrap());
        query.first().await.unwrap();
    }
    assert_eq!(engine.needed_indexes().len(), 3);
}

#[tokio::test]
async fn aggregations_say_which_indexes_they_need() {
    let ((engine, db), f) = (embedded(), Event::fields());
    db.create(event(1)).await.unwrap();
    let figures = (Aggregate::count(), f.points().avg());
    for (filter, first) in [(f.group().eq(1), "group"), (f.at().ge(event(0).at), "~shard~at")] {
        let (query, needed) = (db.query::<Event>().filter(filter), file(false, &[first, "points"]));
        assert!(query.aggregate_indexes(Aggregate::count()).unwrap().is_empty());
        assert_eq!(query.aggregate_indexes(figures.clone()).unwrap(), needed);
        engine.require_indexes(Indexes::new());
        let error = query.aggregate(figures.clone()).await.unwrap_err();
        assert_eq!(error.missing_index(), Some(&needed));
        engine.require_indexes(needed);
        assert_eq!(query.aggregate(figures.clone()).await.unwrap(), (1, Some(1.0)));
    }
}
