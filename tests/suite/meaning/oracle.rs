//! Random queries give what a filter and a sort in plain Rust do, in every way of running them.
//!
//! On the Firestore emulator these faults of its own are not drawn: it does not index the members
//! of an array of embedded entities, finds nothing for an equality and a NOT IN on one list, and
//! cannot page `distinct` with a descending or a further order.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::rc::Rc;

use fastrand::Rng;
use futures::{StreamExt, TryStreamExt};
use typed_datastore::markers::Indexed;
use typed_datastore::{Field, Result, Row};

use super::draw::{Condition, Sample, Sort, ValueTest};
use super::*;

#[derive(Entity, Debug, Clone)]
struct Thing {
    #[datastore(index)]
    id: i64,
    #[datastore(index)]
    n: i64,
    #[datastore(index)]
    maybe: Option<i64>,
    #[datastore(index)]
    wide: i16,
    #[datastore(index)]
    float: Option<f64>,
    #[datastore(index)]
    level: Option<Level>,
    #[datastore(index)]
    list: Vec<i64>,
    #[datastore(index)]
    shape: Option<Shape>,
    #[datastore(index)]
    pairs: Vec<Pair>,
    #[datastore(index(sharded = 3, scope = n))]
    spread: Option<i64>,
}

#[derive(Property, Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Level {
    Low,
    Medium,
    High,
}

impl Sample for Level {
    fn draw(rng: &mut Rng) -> Self {
        [Self::Low, Self::Medium, Self::High][rng.usize(..3)]
    }
}

#[derive(Property, Debug, Clone, PartialEq)]
enum Shape {
    Dot,
    Circle(#[datastore(index)] i64),
    Line {
        #[datastore(index)]
        length: Option<i64>,
    },
}

#[derive(Property, Debug, Clone)]
struct Pair {
    #[datastore(index)]
    a: i64,
    #[datastore(index)]
    b: Option<i64>,
}

#[derive(Projection)]
#[datastore(of = Thing)]
struct Brief {
    id: i64,
    maybe: Option<i64>,
}

impl Thing {
    fn draw(rng: &mut Rng, id: i64) -> Self {
        let shapes =
            [Shape::Dot, Shape::Circle(i64::draw(rng)), Shape::Line { length: Sample::draw(rng) }];
        Self {
            id,
            n: Sample::draw(rng),
            maybe: Sample::draw(rng),
            wide: Sample::draw(rng),
            float: Sample::draw(rng),
            level: Sample::draw(rng),
            list: (0..rng.u8(..4)).map(|_| Sample::draw(rng)).collect(),
            shape: shapes.get(rng.usize(..4)).cloned(),
            pairs: (0..rng.u8(..3))
                .map(|_| Pair { a: Sample::draw(rng), b: Sample::draw(rng) })
                .collect(),
            spread: Sample::draw(rng),
        }
    }

    fn radius(&self) -> Option<i64> {
        if let Some(Shape::Circle(radius)) = self.shape { Some(radius) } else { None }
    }

    fn length(&self) -> Option<Option<i64>> {
        if let Some(Shape::Line { length }) = self.shape { Some(length) } else { None }
    }
}

/// A model that other languages write too, with integers for whole floats and null for a default.
#[derive(Entity, Debug, Clone)]
#[datastore(shared)]
struct Guest {
    #[datastore(index)]
    id: i64,
    #[datastore(index, default = two)]
    n: i64,
    #[datastore(index)]
    float: Option<f64>,
    #[datastore(index)]
    maybe: Option<i64>,
}

fn two() -> i64 {
    2
}

fn scalar_condition(rng: &mut Rng) -> Condition<Thing> {
    let f = Thing::fields();
    match rng.u8(..12) {
        0 | 1 => ValueTest::any(rng, &f.n()).on(|it| Some(it.n)),
        2 | 3 => ValueTest::any(rng, &f.maybe()).on(|it| Some(it.maybe)),
        4 => ValueTest::any(rng, &f.wide()).on(|it| Some(it.wide)),
        5 => ValueTest::any(rng, &f.float()).on(|it| Some(it.float)),
        6 => ValueTest::any(rng, &f.level()).on(|it| Some(it.level)),
        7 => ValueTest::any(rng, &f.shape().circle()).on(Thing::radius),
        8 => ValueTest::any(rng, &f.shape().length()).on(Thing::length),
        9 => Condition::new("dot", f.shape().is_dot(), |it| it.shape == Some(Shape::Dot)),
        10 => Condition::new("no circle", f.shape().is_not_circle(), |it| it.radius().is_none()),
        _ => Condition::new("a shape", f.shape().is_not_null(), |it| it.shape.is_some()),
    }
}

fn list_condition(rng: &mut Rng) -> Condition<Thing> {
    let f = Thing::fields();
    let is_emulator = backend() == Backend::Firestore;
    let mut tests = Vec::new();
    let (text, filter, passes): (_, _, Box<dyn Fn(&Thing) -> bool>) = match rng.u8(..4) {
        0 => {
            let values = [i64::draw(rng), i64::draw(rng)];
            let passes = move |it: &Thing| it.list.iter().any(|it| values.contains(it));
            (
                format!("list holds any of {values:?}"),
                f.list().contains_any(values),
                Box::new(passes),
            )
        }
        1 if !is_emulator => {
            let mut second = None;
            let filter = f.pairs().any(|pair| {
                tests.push(ValueTest::any(rng, &pair.a()));
                tests[0]
                    .filter
                    .clone()
                    .and(second.insert(ValueTest::any(rng, &pair.b())).filter.clone())
            });
            let (a, b) = (tests.remove(0), second.unwrap());
            let text = format!("any({} and {})", a.text, b.text);
            let passes =
                move |it: &Thing| it.pairs.iter().any(|it| (a.passes)(&it.a) && (b.passes)(&it.b));
            (text, filter, Box::new(passes))
        }
        choice => {
            let is_any = choice != 2;
            let inner = |element| {
                let draw = if is_emulator && is_any { ValueTest::range } else { ValueTest::any };
                tests.push(draw(rng, &element));
                tests[0].filter.clone()
            };
            let filter = if is_any { f.list().any(inner) } else { f.list().none(inner) };
            let test = tests.remove(0);
            let text = format!("any({}) is {is_any}", test.text);
            (text, filter, Box::new(move |it| it.list.iter().any(&test.passes) == is_any))
        }
    };
    Condition::new(text, filter, passes)
}

fn scalar_sort(rng: &mut Rng) -> Sort<Thing> {
    let f = Thing::fields();
    match rng.u8(..6) {
        0 | 1 => Sort::by(rng, f.n(), |it, _| it.n),
        2 => Sort::by(rng, f.maybe(), |it, _| it.maybe),
        3 => Sort::by(rng, f.wide(), |it, _| it.wide),
        4 => Sort::by(rng, f.shape().circle(), |it, _| it.radius()),
        _ => Sort::by(rng, f.shape().length(), |it, _| it.length().flatten()),
    }
}

struct Case<T> {
    condition: Condition<T>,
    sorts: Vec<Sort<T>>,
    /// The field of the first order, if the query is `distinct` by it.
    distinct: Option<Field<T, i64, Indexed>>,
    limit: Option<usize>,
    page: Option<usize>,
    /// Whether no index can give its rows in its order, so that it may be refused.
    is_unanswerable: bool,
}

impl<T: Entity> Case<T> {
    fn new(rng: &mut Rng, condition: Condition<T>, sorts: Vec<Sort<T>>) -> Self {
        let limit = (rng.u8(..5) == 0).then(|| rng.usize(..12));
        let page = rng.bool().then(|| rng.usize(3..15));
        Self { condition, sorts, distinct: None, limit, page, is_unanswerable: false }
    }

    fn query(&self, db: &Datastore) -> Query<T> {
        let query = db.query::<T>().filter(self.condition.filter.clone());
        let query = self.sorts.iter().fold(query, |query, sort| query.order(sort.order.clone()));
        let query = self.distinct.iter().cloned().fold(query, Query::distinct);
        self.limit.iter().fold(query, |query, limit| query.limit(*limit as u64))
    }

    fn compare(&self, a: &T, b: &T) -> Ordering {
        self.sorts
            .iter()
            .fold(Ordering::Equal, |order, sort| order.then_with(|| (sort.compare)(a, b)))
    }

    fn expected<'a>(&self, values: &'a [T]) -> Vec<&'a T> {
        let mut rows: Vec<_> = values.iter().filter(|it| (self.condition.passes)(it)).collect();
        rows.sort_by(|a, b| self.compare(a, b));
        if self.distinct.is_some() {
            rows.dedup_by(|a, b| (self.sorts[0].compare)(a, b).is_eq());
        }
        rows.truncate(self.limit.unwrap_or(usize::MAX));
        rows
    }

    async fn read<R: Row<Entity = T>>(&self, query: Query<T, R>) -> Result<Vec<R>> {
        let Some(size) = self.page else { return query.stream().try_collect().await };
        let mut rows = Vec::new();
        let mut token = None;
        loop {
            let page = query.page(size, token.as_ref()).await?;
            rows.extend(page.items);
            token = page.next;
            if token.is_none() {
                return Ok(rows);
            }
        }
    }

    /// Rows that tie may come in any order, and a limit may cut them anywhere.
    fn judge(&self, found: Vec<i64>, values: &[T]) -> Option<String> {
        let expected = self.expected(values);
        let rows: Vec<_> = found.iter().map(|id| &values[*id as usize - 1]).collect();
        let is_right = rows.len() == expected.len()
            && HashSet::<&i64>::from_iter(&found).len() == found.len()
            && rows.iter().all(|row| (self.condition.passes)(row))
            && rows.iter().zip(&expected).all(|(a, b)| self.compare(a, b).is_eq());
        (!is_right).then(|| format!("found {found:?}, wanted {} rows", expected.len()))
    }

    /// What is wrong with its entities, keys and count, if anything.
    async fn check(&self, db: &Datastore, values: &[T], number: usize) -> Result<Option<String>> {
        let query = self.query(db);
        let keys = match number % 2 {
            0 => self.read(query.clone().keys()).await?,
            _ => self.read(query.clone()).await?.iter().map(|it| it.key().clone()).collect(),
        };
        let count = query.count().await?;
        let wrong_count = (count != keys.len() as u64).then(|| format!("counted {count}"));
        Ok(self.judge(keys.iter().map(|key| key.id().unwrap()).collect(), values).or(wrong_count))
    }

    /// What is wrong with the sum and the mean of a field, if anything.
    async fn check_sum<V>(
        &self,
        db: &Datastore,
        values: &[T],
        field: Field<T, V, Indexed>,
        get: fn(&T) -> Vec<i64>,
    ) -> Result<Option<String>>
    where
        V: Property + typed_datastore::markers::Number<Sum = i64>,
    {
        if self.limit.is_some() || self.distinct.is_some() {
            return Ok(None);
        }
        let rows = self.expected(values);
        let numbers: Vec<_> = rows.iter().flat_map(|row| get(row)).collect();
        let sum: i64 = numbers.iter().sum();
        let mean = (!numbers.is_empty()).then(|| sum as f64 / numbers.len() as f64);
        let expected = (rows.len() as u64, sum, mean);
        let found =
            self.query(db).aggregate((Aggregate::count(), field.sum(), field.avg())).await?;
        Ok((found != expected).then(|| format!("{field:?} gave {found:?}, wanted {expected:?}")))
    }
}

fn thing_case(rng: &mut Rng) -> Case<Thing> {
    let f = Thing::fields();
    let leaf =
        |rng: &mut Rng| if rng.u8(..5) == 0 { list_condition(rng) } else { scalar_condition(rng) };
    let mut sorts: Vec<_> = (0..rng.u8(..3)).map(|_| scalar_sort(rng)).collect();
    match rng.u8(..10) {
        0 | 1 => {
            let scope = rng.bool().then(|| i64::draw(rng));
            let (range, sort) = match scope {
                Some(n) => {
                    let spread = f.spread().within(n);
                    let range = ValueTest::range(rng, &spread).on(|it| Some(it.spread));
                    let in_scope =
                        Condition::new(format!("n is {n}"), spread.all(), move |it| it.n == n);
                    (range.and(in_scope), Sort::by(rng, spread, |it, _| it.spread))
                }
                None => {
                    let range = ValueTest::range(rng, &f.spread()).on(|it| Some(it.spread));
                    (range, Sort::by(rng, f.spread(), |it, _| it.spread))
                }
            };
            let is_unanswerable = sorts.len() == 2 && rng.bool();
            sorts.truncate(usize::from(is_unanswerable));
            sorts.extend(rng.bool().then_some(sort));
            let condition = Condition::tree(rng, 1, &leaf).and(range);
            Case { is_unanswerable, ..Case::new(rng, condition, sorts) }
        }
        2 => {
            let element = f.list().element();
            let bounds =
                Rc::new([ValueTest::range(rng, &element), ValueTest::range(rng, &element)]);
            let text = format!("{} and {}", bounds[0].text, bounds[1].text);
            let filter = Filter::all(bounds.iter().map(|it| it.filter.clone()));
            let passing = move |it: &Thing| -> Vec<i64> {
                it.list
                    .iter()
                    .copied()
                    .filter(|it| bounds.iter().all(|test| (test.passes)(it)))
                    .collect()
            };
            let first = passing.clone();
            let first = move |it: &Thing, is_descending| {
                let elements = first(it).into_iter();
                if is_descending { elements.max() } else { elements.min() }
            };
            sorts.insert(rng.usize(..=sorts.len()), Sort::by(rng, element, first));
            let range = Condition::new(text, filter, move |it| !passing(it).is_empty());
            let condition = Condition::tree(rng, 1, &scalar_condition).and(range);
            Case::new(rng, condition, sorts)
        }
        3 => {
            let by_n = Sort::by(rng, f.n(), |it, _| it.n);
            let condition = Condition::tree(rng, 1, &leaf);
            let case = Case::new(rng, condition, [by_n].into_iter().chain(sorts.pop()).collect());
            let page = case.page.filter(|_| backend() != Backend::Firestore);
            Case { distinct: Some(f.n()), page, ..case }
        }
        4 => {
            let is_descending = rng.bool();
            let order = if is_descending { f.key().desc() } else { f.key().asc() };
            let compare = move |a: &Thing, b: &Thing| {
                if is_descending { b.id.cmp(&a.id) } else { a.id.cmp(&b.id) }
            };
            sorts.push(Sort { text: format!("{order:?}"), order, compare: Box::new(compare) });
            let condition = Condition::tree(rng, 1, &leaf);
            Case::new(rng, condition, sorts)
        }
        5 => Case::new(rng, Condition::everything(), sorts),
        _ => {
            let condition = Condition::tree(rng, 2, &leaf);
            Case::new(rng, condition, sorts)
        }
    }
}

async fn check_thing(
    case: &Case<Thing>,
    db: &Datastore,
    things: &[Thing],
    number: usize,
) -> Result<Option<String>> {
    let f = Thing::fields();
    if let Some(fault) = case.check(db, things, number).await? {
        return Ok(Some(fault));
    }
    match number % 5 {
        0 => case.check_sum(db, things, f.maybe(), |it| Vec::from_iter(it.maybe)).await,
        1 => case.check_sum(db, things, f.list().element(), |it| it.list.clone()).await,
        2 => case.check_sum(db, things, f.shape().circle(), |it| Vec::from_iter(it.radius())).await,
        3 => {
            let briefs = case.read(case.query(db).project::<Brief>()).await?;
            let is_true = briefs.iter().all(|it| it.maybe == things[it.id as usize - 1].maybe);
            let ids = briefs.iter().map(|it| it.id).collect();
            Ok(case.judge(ids, things).or((!is_true).then(|| "a wrong projection".into())))
        }
        _ if number % 40 == 4 && case.limit.is_none() && case.distinct.is_none() => {
            let db = Datastore::in_memory();
            store(&db, things.to_vec()).await;
            match case.query(&db).delete("all").await {
                Err(error) if error.to_string().contains("an empty `Filter::all`") => {
                    return Ok(None);
                }
                deleted => deleted?,
            };
            let left = collect(db.query::<Thing>().stream()).await;
            let spared = things.iter().filter(|it| !(case.condition.passes)(it)).map(|it| it.id);
            Ok((!left.iter().map(|it| it.id).eq(spared)).then(|| "a wrong delete".into()))
        }
        _ => Ok(None),
    }
}

fn case_count() -> usize {
    std::env::var("ORACLE_CASES").map_or(600, |count| count.parse().unwrap())
}

/// Fails on any wrong result, and on any refusal of a query that an index could answer.
fn conclude<T: Entity>(cases: &[Case<T>], verdicts: Vec<Result<Option<String>>>, values: &[T]) {
    let mut refused = 0;
    let mut faults = Vec::new();
    for (case, verdict) in cases.iter().zip(verdicts) {
        let fault = match verdict {
            Ok(None) => continue,
            Ok(Some(fault)) => fault,
            Err(error) if case.is_unanswerable && error.kind() == ErrorKind::InvalidQuery => {
                refused += 1;
                continue;
            }
            Err(error) if error.to_string().contains("the limit is 3000") => {
                refused += 1;
                continue;
            }
            Err(error) => error.to_string(),
        };
        let sorts: Vec<_> = case.sorts.iter().map(|sort| &sort.text).collect();
        let Case { condition, distinct, limit, page, .. } = case;
        faults.push(format!(
            "{fault}\n  {} {sorts:?} {distinct:?} {limit:?} {page:?}",
            condition.text
        ));
    }
    let plural = cases.iter().filter(|case| case.expected(values).len() > 1).count();
    println!("{} queries, {plural} with two rows or more, {refused} refused", cases.len());
    faults.sort_by_key(String::len);
    assert!(
        faults.is_empty(),
        "{} faults, such as:\n{}",
        faults.len(),
        faults[..faults.len().min(12)].join("\n")
    );
    assert!(2 * plural > cases.len());
}

#[tokio::test]
async fn random_queries_mean_what_they_do_in_rust() {
    let rng = &mut Rng::with_seed(15);
    let things: Vec<_> = (1..=40).map(|id| Thing::draw(rng, id)).collect();
    let cases: Vec<_> = (0..case_count()).map(|_| thing_case(rng)).collect();
    let db = match backend() {
        // The hosted service would need more composite indexes for these than it allows.
        Backend::Embedded | Backend::Hosted => {
            typed_datastore::memory::Engine::new().limit_query_batches(7).datastore()
        }
        _ => db().await,
    };
    store(&db, things.clone()).await;

    let checks =
        cases.iter().enumerate().map(|(number, case)| check_thing(case, &db, &things, number));
    conclude(&cases, futures::stream::iter(checks).buffered(4).collect().await, &things);
}

fn guest_case(rng: &mut Rng) -> Case<Guest> {
    let f = Guest::fields();
    let leaf = |rng: &mut Rng| match rng.u8(..3) {
        0 => ValueTest::any(rng, &f.n()).on(|it| Some(it.n)),
        1 => ValueTest::any(rng, &f.float()).on(|it| Some(it.float)),
        _ => ValueTest::any(rng, &f.maybe()).on(|it| Some(it.maybe)),
    };
    let sort = |rng: &mut Rng| match rng.bool() {
        true => Sort::by(rng, f.n(), |it, _| it.n),
        false => Sort::by(rng, f.float(), |it, _| {
            it.float.map(|it| (it.is_nan(), it.min(f64::INFINITY)))
        }),
    };
    let condition = Condition::tree(rng, 1, &leaf);
    let sorts = (0..rng.u8(..3)).map(|_| sort(rng)).collect();
    Case::new(rng, condition, sorts)
}

#[tokio::test]
async fn so_do_those_on_what_other_languages_wrote() {
    let rng = &mut Rng::with_seed(16);
    let fixture = Fixture::new().await;
    let mut guests = Vec::new();
    for id in 1..=40 {
        let guest =
            Guest { id, n: Sample::draw(rng), float: Sample::draw(rng), maybe: Sample::draw(rng) };
        let n = if guest.n == two() && id % 3 > 0 { null() } else { int(guest.n) };
        let float = match guest.float {
            Some(whole) if whole.fract() == 0.0 && rng.bool() => int(whole as i64),
            float => float.map_or(null(), double),
        };
        let maybe = guest.maybe.map_or(null(), int);
        let properties = [("id", int(id)), ("n", n), ("float", float), ("maybe", maybe)];
        fixture.put_raw(&key::<Guest>(id), properties).await;
        guests.push(guest);
    }
    let cases: Vec<_> = (0..case_count() / 3).map(|_| guest_case(rng)).collect();

    let mut verdicts = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        verdicts.push(match case.check(&fixture.db, &guests, number).await {
            Ok(None) => {
                case.check_sum(&fixture.db, &guests, Guest::fields().n(), |it| vec![it.n]).await
            }
            fault => fault,
        });
    }
    conclude(&cases, verdicts, &guests);
}
