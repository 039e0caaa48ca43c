//! Whose undeclared properties are whose, after an edit of a list of structs.

use typed_datastore::Property;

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
async fn an_element_keeps_its_own_wherever_it_moves_and_when_edited_in_place() {
    let [a, b, c] = [(1, 1, 10), (2, 2, 20), (3, 3, 30)];
    let it = Existing::<Order>::new(lines([a, b, c])).await;
    it.changes(|_| {}, []).await;
    it.changes(|it| it.lines.reverse(), lines([c, b, a])).await;
    it.changes(|it| it.lines.retain(|it| it.id != 1), lines([b, c])).await;
    it.changes(|it| it.lines.insert(0, NEW), lines([(9, 9, 0), a, b, c])).await;
    it.changes(|it| it.lines.push(it.lines[0].clone()), lines([a, b, c, (1, 1, 0)])).await;
    it.changes(|it| it.lines[1].count = 7, lines([a, (2, 7, 20), c])).await;
    let count_up = |it: &mut Order| it.lines.iter_mut().for_each(|it| it.count += 1);
    it.changes(count_up, lines([(1, 2, 10), (2, 3, 20), (3, 4, 30)])).await;
    let edit_and_push = |it: &mut Order| {
        it.lines[0].count = 7;
        it.lines.push(NEW);
    };
    it.changes(edit_and_push, lines([(1, 7, 10), b, c, (9, 9, 0)])).await;
}

#[tokio::test]
async fn an_unclear_edit_is_refused_with_the_propertys_name() {
    let it = Existing::<Order>::new(lines([(1, 1, 10), (2, 2, 20)])).await;
    let line = |id, count| Line { id, count };
    let edits = [
        vec![line(2, 2), line(1, 7)],
        vec![line(2, 8), line(1, 7)],
        vec![line(2, 7)],
        vec![line(2, 2), NEW],
        vec![line(9, 1), line(1, 7), line(2, 2)],
    ];
    for edited in edits {
        it.refuses(|it| it.lines = edited, "property \"lines\": its elements have").await;
    }
    // The second became more like the first, which left.
    let it = Existing::<Order>::new(lines([(1, 1, 10), (2, 2, 0)])).await;
    it.refuses(|it| it.lines = vec![line(2, 1), NEW], "unclear").await;
}

#[tokio::test]
async fn twins_are_told_apart_by_place_or_not_at_all() {
    let it = Existing::<Order>::new(lines([(1, 1, 10), (1, 1, 20)])).await;
    it.changes(|it| it.lines[0].count = 7, lines([(1, 7, 10), (1, 1, 20)])).await;
    it.refuses(|it| it.lines.truncate(1), "unclear").await;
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
