use std::collections::BTreeSet;

use futures::future::{join_all, try_join_all};
use typed_datastore::scale::Merge;
use typed_datastore::{Entity, Error, ErrorKind, KeyId, Kind, ValueError};

use crate::support::{Fixture, array, db, embedded, int, named, text, unindexed};

#[derive(Entity, Debug, Default, PartialEq)]
struct Votes {
    #[datastore(index)]
    voters: BTreeSet<String>,
}

impl Merge for Votes {
    fn merge(&mut self, other: &Self) -> Result<(), ValueError> {
        self.voters.extend(other.voters.iter().cloned());
        assert!(!other.voters.contains("panic"), "a merge that panics");
        if other.voters.contains("") { Err(ValueError::custom("no name")) } else { Ok(()) }
    }
}

fn votes(voters: &[&str]) -> Votes {
    Votes { voters: voters.iter().map(|voter| (*voter).to_owned()).collect() }
}

#[tokio::test]
async fn a_sharded_value_is_the_merge_of_all_that_was_added() {
    let db = db().await;
    let poll = db.sharded::<Votes>("poll", 8).unwrap();
    let spawned = tokio::spawn(async move {
        poll.add(votes(&["ada"])).await.unwrap();
        try_join_all(["bo", "ada", "cy"].map(|voter| poll.add(votes(&[voter])))).await.unwrap();
        db.transaction(async |tx| poll.add_in(tx, votes(&["di"])).await).await.unwrap();
        assert_eq!(poll.get().await.unwrap(), votes(&["ada", "bo", "cy", "di"]));
        assert_eq!(db.counter("poll").unwrap().total().await.unwrap(), 0);
        poll.reset().await.unwrap();
        assert_eq!(poll.get().await.unwrap(), Votes::default());
    });
    spawned.await.unwrap();
}

#[tokio::test]
async fn a_refused_or_oversized_change_fails_no_neighbour() {
    let (_, db) = embedded();
    let (poll, huge) = (db.sharded::<Votes>("poll", 4).unwrap(), "x".repeat(1 << 20));
    let outcomes = join_all(["a", "", "b", &huge, "c"].map(|it| poll.add(votes(&[it])))).await;
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    let invalid = Some(ErrorKind::InvalidValue);
    assert_eq!(kinds, [None, invalid, None, invalid, None]);
    assert_eq!(poll.get().await.unwrap(), votes(&["a", "b", "c"]));
}

#[tokio::test]
async fn a_merge_that_panics_fails_no_other_add() {
    let (_, db) = embedded();
    let poll = db.sharded::<Votes>("poll", 4).unwrap();
    let outcomes = join_all(["ada", "panic", "bo"].map(|it| poll.add(votes(&[it])))).await;
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::InvalidValue), None]);
    assert_eq!(poll.get().await.unwrap(), votes(&["ada", "bo"]));
}

#[tokio::test]
async fn golden_layout_with_an_undeclared_property() {
    let fixture = Fixture::new().await;
    let name = KeyId::from_name("23028a2b07e384c137f71668f41da5b5c288181e4e9e0a89db77c04c979cc11b")
        .unwrap();
    let key = Kind::new("TypedDatastoreShard").unwrap().key(name);
    let shard = |voters: &[&str]| {
        let voters = array(voters.iter().map(|voter| unindexed(text(voter))));
        [("voters", voters), ("~width", unindexed(int(1))), ("later", unindexed(int(9)))]
    };
    fixture.put_raw(&key, shard(&["ada"])).await;
    fixture.db.sharded("poll", 1).unwrap().add(votes(&["bo"])).await.unwrap();
    assert_eq!(fixture.get_raw(&key).await, named(shard(&["ada", "bo"])));
}
