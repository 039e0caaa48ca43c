//! Whose undeclared properties are whose, after an edit of a list of structs.

use std::collections::BTreeMap;

use typed_datastore::{ErrorKind, Property};

use super::*;

#[derive(Property, Debug, Clone, PartialEq)]
struct Line {
    id: i64,
    count: i64,
}

#[derive(Entity, Debug)]
struct Order {
    lines: Vec<Line>,
}

/// `owner` is undeclared, and missing where it is 0.
fn line((id, count, owner): (i64, i64, i64)) -> pb::Value {
    let owner = (owner != 0).then(|| ("owner", int(owner)));
    entity([("id", int(id)), ("count", int(count))].into_iter().chain(owner))
}

fn lines<const N: usize>(lines: [(i64, i64, i64); N]) -> [(&'static str, pb::Value); 1] {
    [("lines", array(lines.map(line)))]
}

const NEW: Line = Line { id: 9, count: 9 };

#[tokio::test]
async fn an_unchanged_element_keeps_its_own_wherever_it_moves() {
    let [a, b, c] = [(1, 1, 10), (2, 2, 20), (3, 3, 30)];
    let it = Existing::<Order>::new(lines([a, b, c])).await;
    it.changes(|_| {}, []).await;
    it.changes(|it| it.lines.reverse(), lines([c, b, a])).await;
    it.changes(|it| it.lines.retain(|it| it.id != 1), lines([b, c])).await;
    it.changes(|it| it.lines.insert(0, NEW), lines([(9, 9, 0), a, b, c])).await;
    it.changes(|it| it.lines.push(it.lines[0].clone()), lines([a, b, c, (1, 1, 0)])).await;
}

#[tokio::test]
async fn an_element_with_none_can_be_edited_beside_those_with_some() {
    let [a, c] = [(1, 1, 10), (3, 3, 30)];
    let it = Existing::<Order>::new(lines([a, (2, 2, 0), c])).await;
    let edit = |it: &mut Order| {
        it.lines[1].count = 7;
        it.lines.rotate_left(1);
        it.lines.push(NEW);
    };
    it.changes(edit, lines([(2, 7, 0), c, a, (9, 9, 0)])).await;
    it.changes(|it| it.lines[1] = it.lines[2].clone(), lines([a, (3, 3, 0), c])).await;
}

#[tokio::test]
async fn an_element_that_may_have_changed_is_refused_with_the_lists_name() {
    let it = Existing::<Order>::new(lines([(1, 1, 10), (2, 2, 20)])).await;
    let line = |id, count| Line { id, count };
    let edits = [
        vec![line(1, 7), line(2, 2)],
        vec![line(2, 1), line(1, 2)],
        vec![line(2, 2), line(2, 2)],
        vec![line(2, 7)],
        vec![NEW, line(2, 2)],
        vec![line(9, 1), line(1, 7), line(2, 2)],
    ];
    for edited in edits {
        let error = it.saved(|it| it.lines = edited).await.unwrap_err();
        assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("lines")));
        assert!(error.to_string().contains(ADD_REST), "{error}");
    }
}

#[tokio::test]
async fn every_way_to_write_refuses_such_an_edit() {
    let it = Existing::<Order>::new(lines([(1, 1, 10), (2, 2, 20)])).await;
    let (db, key) = (&it.fixture.db, &it.key);
    let replace = |it: &mut Order| it.lines[0] = NEW;
    let mut stored = it.read().await.unwrap();
    replace(&mut stored);
    let refused = [
        db.update(key, replace).await.map(drop),
        db.update_all([key], replace).await.map(drop),
        db.save_all([&mut stored]).await,
        db.put(key, &stored).await.map(drop),
        db.writes().save(&stored),
        db.transaction(async |tx| tx.update(key, replace).await).await.map(drop),
        db.bulk_write([(key.clone(), stored)]).await.map(drop),
    ];
    for error in refused.map(Result::unwrap_err) {
        assert!(error.to_string().contains(ADD_REST), "{error}");
    }
    assert_same(&it.fixture.get_raw(key).await, &it.before);
}

#[tokio::test]
async fn of_equal_elements_it_is_not_guessed_which_left() {
    let [a, b, c] = [(1, 1, 10), (1, 1, 20), (3, 3, 30)];
    let it = Existing::<Order>::new(lines([a, b, c])).await;
    it.changes(|it| it.lines.rotate_right(1), lines([c, a, b])).await;
    it.changes(|it| it.lines.retain(|it| it.id != 1), lines([c])).await;
    it.refuses(|it| it.lines[0].count = 7, ADD_REST).await;
    it.refuses(|it| _ = it.lines.remove(0), ADD_REST).await;

    let it = Existing::<Order>::new(lines([a, a])).await;
    it.changes(|it| it.lines.truncate(1), lines([a])).await;
}

#[tokio::test]
async fn many_new_elements_follow_a_large_one() {
    #[derive(Entity)]
    struct Table {
        rows: Vec<BTreeMap<String, i64>>,
    }
    const COUNT: i64 = 15_000;
    let (_, db) = embedded();
    let first = (0..COUNT).map(|n| (n.to_string(), n)).collect();
    let table = db.create(Table { rows: vec![first] }).await.unwrap();
    let rows = || (0..COUNT).map(|n| BTreeMap::from([("0".to_owned(), n)]));
    db.update(table.key(), |it| it.rows.extend(rows())).await.unwrap();
    assert!(db.get(table.key()).await.unwrap().unwrap().rows[1..].iter().cloned().eq(rows()));
}

#[tokio::test]
async fn any_edit_goes_where_nothing_is_undeclared() {
    let it = Existing::<Order>::new(lines([(1, 1, 0), (2, 2, 0)])).await;
    let edit = |it: &mut Order| it.lines = vec![NEW, Line { id: 2, count: 1 }, NEW];
    it.changes(edit, lines([(9, 9, 0), (2, 1, 0), (9, 9, 0)])).await;
}

#[tokio::test]
async fn nulls_may_lie_among_the_structs() {
    #[derive(Entity)]
    struct Sparse {
        lines: Vec<Option<Line>>,
    }
    let [a, b, new] = [(1, 1, 10), (2, 2, 20), (9, 9, 0)].map(line);
    let list = |values: [&pb::Value; 3]| [("lines", array(values.map(Clone::clone)))];
    let it = Existing::<Sparse>::new(list([&a, &null(), &b])).await;
    it.changes(|_| {}, []).await;
    it.changes(|it| it.lines.swap(0, 1), list([&null(), &a, &b])).await;
    it.changes(|it| it.lines[0] = None, list([&null(), &null(), &b])).await;
    it.changes(|it| it.lines[1] = Some(NEW), list([&a, &new, &b])).await;
}

/// The service reorders an array whose elements differ in their flags.
#[tokio::test]
async fn the_elements_of_an_edited_list_share_one_flag() {
    #[derive(Entity)]
    struct Hidden {
        #[datastore(unindexed)]
        lines: Vec<Line>,
    }
    for (owner, excluded) in [(0, true), (10, false)] {
        let it = Existing::<Hidden>::new(lines([(1, 1, owner)])).await;
        let after = it.saved(|it| it.lines.push(NEW)).await.unwrap();
        let Some(ValueType::ArrayValue(list)) = &after["lines"].value_type else { panic!() };
        let flags = Vec::from_iter(list.values.iter().map(|it| it.exclude_from_indexes));
        assert_eq!(flags, [excluded; 2]);
    }
}
