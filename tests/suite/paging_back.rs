//! `reversible`, `previous` and `fetch`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{
    CompositeIndex, Datastore, Direction, Entity, ErrorKind, Key, PageToken, Property, Query,
};

use crate::support::*;

#[derive(Entity, Clone)]
struct Card {
    #[datastore(index)]
    rank: i64,
    #[datastore(index)]
    suit: i64,
    #[datastore(index)]
    note: Option<Note>,
    #[datastore(index)]
    tags: Vec<i64>,
    #[datastore(index(sharded = 4, scope = suit))]
    dealt: SystemTime,
}

#[derive(Property, Clone)]
struct Note {
    #[datastore(index)]
    stars: i64,
}

type Deck = Vec<(Key<Card>, Card)>;

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(second)
}

/// Cards with many ties in every field, in the order of their keys.
async fn deal(db: &Datastore, count: i64, rng: &mut fastrand::Rng) -> Deck {
    let card = |id| {
        let card = Card {
            rank: rng.i64(0..5),
            suit: rng.i64(0..2),
            note: rng.bool().then(|| Note { stars: rng.i64(0..3) }),
            tags: vec![rng.i64(0..3), rng.i64(38..41)],
            dealt: at(rng.u64(0..4)),
        };
        (Key::from_id(id).unwrap(), card)
    };
    let deck: Deck = (1..=count).map(card).collect();
    db.put_all(deck.iter().map(|(key, card)| (key, card))).await.unwrap();
    deck
}

/// The keys of the cards that pass, sorted by `order` and then by key.
fn oracle<O: Ord>(
    deck: &Deck,
    passes: impl Fn(&Card) -> bool,
    order: impl Fn(&Card) -> O,
) -> Vec<Key<Card>> {
    let mut rows: Vec<_> = deck.iter().filter(|(_, card)| passes(card)).collect();
    rows.sort_by_key(|(_, card)| order(card));
    rows.into_iter().map(|(key, _)| key.clone()).collect()
}

/// Walks at random through pages of random sizes, each of which must be its slice of `expected`.
async fn wander(name: &str, query: Query<Card>, expected: &[Key<Card>], rng: &mut fastrand::Rng) {
    let query = query.reversible();
    let keys_only = rng.bool();
    let (mut token, mut gap, mut forward) = (None::<PageToken>, 0, true);
    let mut pages_back = 0;
    for step in 0..if backend() == Backend::Embedded { 40 } else { 14 } {
        let size = rng.usize(1..=4);
        let page = if keys_only {
            query.clone().keys().page(size, token.as_ref()).await.unwrap()
        } else {
            query.page(size, token.as_ref()).await.unwrap().map(|row| row.key().clone())
        };
        let rows = match forward {
            true => gap..expected.len().min(gap + size),
            false => gap.saturating_sub(size)..gap,
        };
        assert_eq!(page.items, expected[rows.clone()], "{name}, step {step}");
        assert_eq!(page.previous.is_some(), rows.start > 0, "{name}, step {step}");
        assert_eq!(page.next.is_some(), rows.end < expected.len(), "{name}, step {step}");
        forward =
            page.previous.is_none() || (page.next.is_some() && step % 4 != 3 && rng.u8(..4) > 0);
        pages_back += usize::from(!forward);
        gap = if forward { rows.end } else { rows.start };
        let Some(next) = (if forward { page.next } else { page.previous }) else { return };
        token = Some(next.to_string().parse().unwrap());
    }
    assert!(pages_back > 0, "{name}");
}

#[tokio::test]
async fn paging_forth_and_back_over_ties_agrees_with_the_oracle() {
    let f = Card::fields();
    let stars = |card: &Card| card.note.as_ref().map(|note| note.stars);
    for seed in 0..if backend() == Backend::Embedded { 4 } else { 2 } {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let db = db().await;
        let deck = &deal(&db, 18, rng).await;
        let all = || db.query::<Card>();
        let mut cases = vec![
            ("no order", all(), oracle(deck, |_| true, |_| ())),
            ("ascending", all().order(f.rank().asc()), oracle(deck, |_| true, |it| it.rank)),
            ("descending", all().order(f.rank().desc()), oracle(deck, |_| true, |it| -it.rank)),
            (
                "two orders",
                all().order(f.suit().desc()).order(f.rank().asc()),
                oracle(deck, |_| true, |it| (-it.suit, it.rank)),
            ),
            (
                "an equality on the order",
                all().filter(f.suit().eq(1)).order(f.suit().desc()),
                oracle(deck, |it| it.suit == 1, |_| ()),
            ),
            (
                "a range alone",
                all().filter(f.rank().ge(1)),
                oracle(deck, |it| it.rank >= 1, |it| it.rank),
            ),
            (
                "descending key",
                all().order(f.key().desc()),
                oracle(deck, |_| true, |_| ()).into_iter().rev().collect(),
            ),
        ];
        // The legacy emulator has no `or`, and takes a range only on the first order.
        if backend() != Backend::Legacy {
            let keys = (1..=61).rev().map(|id| Key::<Card>::from_id(id).unwrap());
            cases.extend([
                (
                    "a range beside the order",
                    all().filter(f.rank().lt(4)).order(f.suit().asc()),
                    oracle(deck, |it| it.rank < 4, |it| (it.suit, it.rank)),
                ),
                (
                    "an or",
                    all().filter(f.suit().eq(0).or(f.rank().eq(2))).order(f.rank().desc()),
                    oracle(deck, |it| it.suit == 0 || it.rank == 2, |it| -it.rank),
                ),
                (
                    "a field that some lack",
                    all().order(f.note().stars().desc()),
                    oracle(deck, |_| true, |it| std::cmp::Reverse(stars(it))),
                ),
                (
                    "an or with a range on such a field",
                    all().filter(f.suit().eq(0).or(f.note().stars().ge(1))).order(f.rank().asc()),
                    oracle(
                        deck,
                        |it| it.suit == 0 || stars(it) >= Some(1),
                        |it| (it.rank, stars(it)),
                    ),
                ),
                (
                    "parts that share entities",
                    all().filter(f.tags().contains_any(1..40)).order(f.rank().asc()),
                    oracle(deck, |it| it.tags != [0, 40], |it| it.rank),
                ),
                ("many keys", all().filter(f.key().is_in(keys)), oracle(deck, |_| true, |_| ())),
            ]);
        }
        for (name, query, expected) in cases {
            wander(&format!("{name}, seed {seed}"), query, &expected, rng).await;
        }

        // Here ties come in an order of the index's own, which must be the same both ways.
        let card = |key: &Key<Card>| &deck[key.id().unwrap() as usize - 1].1;
        let time = |card: &Card| card.dealt;
        let newest = |card: &Card| std::cmp::Reverse(card.dealt);
        let mut cases = vec![
            ("sharded", all().order(f.dealt().desc()), oracle(deck, |_| true, newest)),
            (
                "a sharded range",
                all().filter(f.dealt().ge(at(1))),
                oracle(deck, |it| it.dealt >= at(1), time),
            ),
            (
                "scoped",
                all().order(f.dealt().within(1).desc()),
                oracle(deck, |it| it.suit == 1, newest),
            ),
            (
                "a scoped range",
                all().filter(f.dealt().within(0).lt(at(3))),
                oracle(deck, |it| it.suit == 0 && it.dealt < at(3), time),
            ),
        ];
        if backend() != Backend::Legacy {
            let scoped = |filter| all().filter(filter).order(f.dealt().within(1).desc());
            let in_scope =
                |passes: fn(&Card) -> bool| oracle(deck, |it| it.suit == 1 && passes(it), newest);
            let either = f.rank().gt(2).or(f.note().stars().lt(2));
            cases.extend([
                ("scoped, with ge", scoped(f.rank().ge(1)), in_scope(|it| it.rank >= 1)),
                ("scoped, with ne", scoped(f.rank().ne(2)), in_scope(|it| it.rank != 2)),
                (
                    "scoped, with not_in",
                    scoped(f.rank().not_in([2, 9])),
                    in_scope(|it| it.rank != 2),
                ),
                (
                    "scoped, with an or of ranges",
                    scoped(either),
                    in_scope(|it| it.rank > 2 || it.note.as_ref().is_some_and(|it| it.stars < 2)),
                ),
                (
                    "scoped, with a range or an equality",
                    scoped(f.rank().gt(1).or(f.rank().eq(0))),
                    in_scope(|it| it.rank != 1),
                ),
                (
                    "sharded, with ge",
                    all().filter(f.rank().ge(1)).order(f.dealt().asc()),
                    oracle(deck, |it| it.rank >= 1, time),
                ),
            ]);
        }
        for (name, query, by_time) in cases {
            let expected = query.clone().keys().fetch(100).await.unwrap();
            let times = |keys: &[Key<Card>]| Vec::from_iter(keys.iter().map(card).map(time));
            assert_eq!(times(&expected), times(&by_time), "{name}");
            wander(&format!("{name}, seed {seed}"), query, &expected, rng).await;
        }
    }
}

#[tokio::test]
async fn a_page_whose_rows_are_gone_leads_back_to_the_others() {
    let f = Card::fields();
    for order in [f.rank().asc(), f.dealt().desc()] {
        let db = db().await;
        deal(&db, 6, &mut fastrand::Rng::with_seed(1)).await;
        let query = db.query::<Card>().order(order).reversible().keys();
        let keys = query.fetch(6).await.unwrap();
        let first = query.page(2, None).await.unwrap();
        let second = query.page(2, first.next.as_ref()).await.unwrap();
        db.delete_all(keys[..2].iter().chain(&keys[4..])).await.unwrap();

        let after = query.page(2, second.next.as_ref()).await.unwrap();
        assert_eq!((after.items.len(), &after.next), (0, &None));
        let last = query.page(2, after.previous.as_ref()).await.unwrap();
        assert_eq!((&last.items[..], last.previous, last.next), (&keys[2..4], None, None));

        let before = query.page(2, second.previous.as_ref()).await.unwrap();
        assert_eq!((before.items.len(), &before.previous), (0, &None));
        let text = before.next.unwrap().to_string();
        assert_eq!(query.page(2, Some(&text.parse().unwrap())).await.unwrap().items, keys[2..4]);
    }
}

#[tokio::test]
async fn a_token_for_going_back_is_encrypted_and_fits_only_its_query() {
    let db = Fixture::new().await.client(|builder| builder.page_token_key([7; 32])).await;
    deal(&db, 4, &mut fastrand::Rng::with_seed(1)).await;
    let plain = db.query::<Card>().order(Card::fields().dealt().asc()).keys();
    let query = plain.clone().reversible();
    let first = query.page(2, None).await.unwrap();
    let back = query.page(2, first.next.as_ref()).await.unwrap().previous;
    assert_eq!(query.page(2, back.as_ref()).await.unwrap().items, first.items);

    assert_eq!(plain.page(2, first.next.as_ref()).await.unwrap().previous, None);
    assert_eq!(kind_of(plain.page(2, back.as_ref()).await), ErrorKind::InvalidPageToken);
    let tenant = db.namespace("acme").unwrap();
    let elsewhere = tenant.query::<Card>().order(Card::fields().dealt().asc()).keys().reversible();
    assert_eq!(kind_of(elsewhere.page(2, back.as_ref()).await), ErrorKind::InvalidPageToken);
}

#[tokio::test]
async fn the_first_page_records_the_indexes_of_both_directions() {
    let (engine, db) = embedded();
    let query = db.query::<Card>().order(Card::fields().rank().desc()).reversible();
    query.count().await.unwrap();
    assert!(engine.needed_indexes().is_empty());

    query.page(1, None).await.unwrap();
    let backward = CompositeIndex::new("Card")
        .property("rank", Direction::Ascending)
        .property("__key__", Direction::Descending);
    assert_eq!(
        engine.needed_indexes().iter().map(|it| it.to_string()).collect::<String>(),
        backward.to_string()
    );
    assert_eq!(query.indexes().unwrap().to_string(), engine.needed_indexes().to_string());
}

#[tokio::test]
async fn what_has_other_rows_from_its_end_cannot_be_reversible() {
    let (_, db) = embedded();
    let f = Card::fields();
    let all = || db.query::<Card>().reversible();
    for query in [
        all().limit(3),
        all().distinct(f.rank()),
        all().filter(f.tags().element().gt(1)),
        all().filter(f.tags().is_not_empty()).order(f.tags().element().asc()),
    ] {
        let error = query.page(1, None).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidQuery);
        assert!(error.to_string().contains("reversible"), "{error}");
    }
}

#[tokio::test]
async fn fetch_reads_the_first_rows_and_no_more() {
    let (engine, db) = embedded();
    let deck = deal(&db, 9, &mut fastrand::Rng::with_seed(1)).await;
    engine.limit_query_batches(2);
    let (db, meter) = db.metered();
    let query = db.query::<Card>().order(Card::fields().rank().asc());
    let expected = oracle(&deck, |_| true, |it| it.rank);
    let rows = query.fetch(5).await.unwrap();
    assert!(rows.iter().map(|row| row.key()).eq(&expected[..5]));
    assert_eq!(meter.cost().reads, 5);

    assert!(query.fetch(0).await.unwrap().is_empty());
    assert_eq!(query.clone().keys().fetch(10_000).await.unwrap(), expected);
    assert_eq!(query.clone().limit(3).fetch(5).await.unwrap().len(), 3);
    assert_eq!(kind_of(query.fetch(10_001).await), ErrorKind::InvalidQuery);

    db.delete_all(&rows).await.unwrap();
    assert_eq!(query.keys().fetch(9).await.unwrap(), expected[5..]);
}

#[tokio::test]
async fn a_token_keeps_its_index_both_ways_while_the_model_changes() {
    #[derive(Entity)]
    #[datastore(kind = "Score")]
    struct Plain {
        #[datastore(index)]
        points: i64,
    }
    #[derive(Entity)]
    struct Score {
        #[datastore(index(sharded = 4))]
        points: i64,
    }
    let (_, db) = embedded();
    let keys = Vec::from_iter((1..=9).map(|id| Key::<Plain>::from_id(id).unwrap()));
    db.put_all(keys.iter().map(|key| (key, Plain { points: 0 }))).await.unwrap();
    let query = db.query::<Score>().order(Score::fields().points().asc()).reversible().keys();
    let first = query.page(3, None).await.unwrap();
    let second = query.page(3, first.next.as_ref()).await.unwrap();

    db.reindex::<Score>("shard").await.unwrap();
    // The sharded index breaks the ties in another way.
    assert_ne!(query.page(3, None).await.unwrap().items, first.items);
    let back = query.page(3, second.previous.as_ref()).await.unwrap();
    assert_eq!(back.items, first.items);
    assert_eq!(query.page(3, back.next.as_ref()).await.unwrap().items, second.items);

    // An old model keeps the new index in a transaction's other namespace too.
    let write = async |tx: &typed_datastore::Transaction| {
        tx.namespace("acme")?.put_all(keys[..2].iter().map(|key| (key, Plain { points: 1 })))
    };
    db.transaction(write).await.unwrap();
    let tenant = db.namespace("acme").unwrap().query();
    assert_eq!(tenant.filter(Score::fields().points().eq(1)).count().await.unwrap(), 2);
}

#[tokio::test]
async fn expired_rows_are_left_out_in_both_directions() {
    #[derive(Entity)]
    struct Offer {
        #[datastore(expires)]
        until: SystemTime,
    }
    let (_, db) = embedded();
    let later = db.clock().now() + Duration::from_secs(3600);
    let offer =
        |id| (Key::from_id(id).unwrap(), Offer { until: if id % 3 == 0 { later } else { at(0) } });
    db.put_all((1..=20).map(offer)).await.unwrap();
    let query = db.query::<Offer>().reversible();
    let page = async |token: Option<PageToken>| {
        query.page(2, token.as_ref()).await.unwrap().map(|row| row.key().id().unwrap())
    };
    let last = page(page(page(None).await.next).await.next).await;
    let middle = page(last.previous).await;
    let first = page(middle.previous).await;
    assert_eq!([first.items, middle.items, last.items], [[3, 6], [9, 12], [15, 18]]);
    assert_eq!((first.previous, last.next), (None, None));
}
