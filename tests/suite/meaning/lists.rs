//! Lists of values and of structs.

use super::*;

#[derive(Entity, Debug)]
struct Player {
    #[datastore(index)]
    scores: Vec<i64>,
}

fn player(scores: &[i64]) -> Player {
    Player { scores: scores.to_vec() }
}

#[tokio::test]
async fn a_sum_takes_every_element_and_a_range_each_entity_once() {
    let db = db().await;
    store(&db, [&[5, 5, 7][..], &[], &[9, 1]].map(player)).await;
    let scores = Player::fields().scores();
    let score = scores.element();
    let players = || db.query::<Player>();
    let totals = (Aggregate::count(), score.sum(), score.avg());
    assert_eq!(players().aggregate(totals).await.unwrap(), (3, 27, Some(5.4)));
    assert_eq!(ids(players().filter(score.gt(2))).await, [1, 3]);
    assert_eq!(ids(players().filter(scores.is_not_empty()).order(score.asc())).await, [3, 1]);
    assert!(refusal(players().order(score.asc())).await.contains("is_not_empty"));
}

#[tokio::test]
async fn a_range_on_a_list_streams_each_of_many_entities_once() {
    let db = db().await;
    store(&db, (0..400).map(|n| player(&[n, n + 1000]))).await;
    let rows =
        collect(db.query::<Player>().filter(Player::fields().scores().element().ge(0)).stream())
            .await;
    assert!(rows.iter().map(|row| row.scores[0]).eq(0..400));
}

#[tokio::test]
async fn a_negation_must_say_whether_it_is_about_one_element_or_all() {
    let db = db().await;
    store(&db, [&[1, 2][..], &[1], &[], &[3]].map(player)).await;
    let scores = Player::fields().scores();
    for unclear in [scores.element().not_in([1, 5]), scores.element().ne(1)] {
        assert!(refusal(db.query::<Player>().filter(unclear)).await.contains("`none`"));
    }
    assert_eq!(matching(&db, scores.any(|score| score.not_in([1, 5]))).await, [1, 4]);
    assert_eq!(matching(&db, scores.none(|score| score.is_in([1, 5]))).await, [3, 4]);
    let spans = scores.any(|score| score.lt(2)).and(scores.any(|score| score.ge(2)));
    assert_eq!(matching(&db, spans).await, [1]);
}

#[tokio::test]
async fn a_token_is_tied_to_the_part_of_the_filter_that_the_client_checks() {
    let db = db().await;
    store(&db, [&[1][..], &[2], &[3]].map(player)).await;
    let without =
        |n: i64| db.query::<Player>().filter(Player::fields().scores().none(|it| it.eq(n)));
    let token = without(1).page(1, None).await.unwrap().next;
    assert_eq!(kind_of(without(2).page(1, token.as_ref()).await), ErrorKind::InvalidPageToken);
}

#[derive(Entity, Debug)]
struct Team {
    #[datastore(index)]
    members: Vec<Member>,
    #[datastore(index, dotted)]
    alumni: Vec<Member>,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Member {
    #[datastore(index)]
    user: String,
    #[datastore(index)]
    role: Option<String>,
}

fn member(user: &str, role: &str) -> Member {
    Member { user: user.into(), role: Some(role.into()) }
}

#[tokio::test]
async fn one_filter_on_one_element_is_checked_and_the_ambiguous_form_refused() {
    let db = db().await;
    let teams = [
        [member("eve", "guest"), member("ada", "admin")],
        [member("eve", "admin"), member("ada", "guest")],
    ];
    store(&db, teams.map(|it| Team { members: it.to_vec(), alumni: it.to_vec() })).await;
    let f = Team::fields();
    // The Firestore emulator does not index the members of an array of embedded entities.
    let lists = [f.alumni(), f.members()].into_iter().take(if backend() == Backend::Firestore {
        1
    } else {
        2
    });
    for list in lists {
        let eve_is_admin = list.any(|it| it.user().eq("eve").and(it.role().eq("admin")));
        assert_eq!(matching(&db, eve_is_admin).await, [2]);
        assert_eq!(matching(&db, list.user().eq("eve").and(list.user().eq("ada"))).await, [1, 2]);

        let ambiguous =
            db.query::<Team>().filter(list.user().eq("eve")).filter(list.role().eq("admin"));
        assert!(refusal(ambiguous).await.contains("inside one `any`"));
    }
}

#[tokio::test]
async fn dotted_arrays_of_different_lengths_read_as_ndb_reads_them() {
    let fixture = Fixture::new().await;
    let stored = [
        ("alumni.user", array([text("ada"), text("eve")])),
        ("alumni.role", array([text("admin")])),
        ("alumni.since", array([int(1999)])),
    ];
    fixture.put_raw(&key::<Team>(1), stored.clone()).await;
    let team = fixture.db.query::<Team>().first().await.unwrap().unwrap();
    assert_eq!(team.alumni, [member("ada", "admin"), Member { user: "eve".into(), role: None }]);

    fixture.db.update(team.key(), |team| team.members.push(member("bob", "guest"))).await.unwrap();
    let saved = fixture.get_raw(team.key()).await;
    assert_eq!((&saved["alumni.user"], &saved["alumni.since"]), (&stored[0].1, &stored[2].1));
}

#[tokio::test]
async fn another_variant_has_no_list_for_none_and_no_number_for_a_sum() {
    #[derive(typed_datastore::Entity)]
    enum Animal {
        Cat {
            #[datastore(index)]
            toys: Vec<String>,
            #[datastore(index)]
            lives: i64,
        },
        Dog {},
    }
    use crate::support::{Fixture, int, text};
    let (fixture, f) = (Fixture::new().await, <Animal as typed_datastore::Entity>::fields());
    let dog = typed_datastore::key!(Animal, "dog");
    fixture.put_raw(&dog, [("type", text("Dog")), ("lives", int(100))]).await;
    fixture.db.create(Animal::Cat { toys: Vec::new(), lives: 9 }).await.unwrap();
    let animals = fixture.db.query::<Animal>();
    assert_eq!(animals.sum(f.lives()).await.unwrap(), 9);
    assert_eq!(animals.filter(f.toys().none(|it| it.eq("ball"))).count().await.unwrap(), 1);
}
