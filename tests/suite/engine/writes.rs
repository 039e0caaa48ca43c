use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use pb::key::path_element::IdType;
use pb::mutation::{ConflictDetectionStrategy, ConflictResolutionStrategy, Operation};
use pb::property_transform::TransformType;
use typed_datastore::Clock;

use super::*;

fn nested(depth: usize) -> pb::Value {
    (0..depth).fold(int(1), |inner, _| entity([("e", inner)]))
}

fn put_named(kind: &str, name: &str) -> pb::Mutation {
    write(Operation::Upsert, path(&[(kind, Some(IdType::Name(name.into())))]), &[])
}

#[tokio::test]
async fn each_limit_lies_where_the_service_has_it() {
    let with = |value| put(1, &[("p", value)]);
    let zeros = |len| blob(vec![0; len]);
    let deep = |len| write(Operation::Upsert, path(&vec![("T", Some(IdType::Id(1))); len]), &[]);
    // 32 for the entity, 26 for the key and 2 for each name.
    let sized = |size: usize| put(1, &[("p", zeros(1_000_000)), ("q", zeros(size - 1_000_062))]);
    let limits: [(&dyn Fn(usize) -> pb::Mutation, usize); 8] = [
        (&|len| with(text(&"x".repeat(len))), 1_500),
        (&|len| with(zeros(len)), 1_048_487),
        (&sized, 1_048_572),
        (&|depth| with(nested(depth)), 20),
        (&|len| with(array((0..len as i64).map(int))), 20_000),
        (&|len| put_named("T", &"x".repeat(len)), 1_500),
        (&|len| put(1, &[(&"x".repeat(len), int(1))]), 1_500),
        (&deep, 100),
    ];
    let db = Db::default();
    for (mutation, most) in limits {
        assert_eq!(code(db.commit(vec![mutation(most)]).await), None, "{most}");
        assert_eq!(
            code(db.commit(vec![mutation(most + 1)]).await),
            Some(Code::InvalidArgument),
            "{most}"
        );
    }
    let large = (1..=11).map(|id| put(id, &[("p", zeros(1_000_000))]));
    assert_eq!(code(db.commit(large.collect()).await), Some(Code::InvalidArgument));
    assert_eq!(code(db.lookup(2..=1_001, None).await), None);
    assert_eq!(code(db.lookup(1..=1_001, None).await), Some(Code::InvalidArgument));
}

#[tokio::test]
async fn an_invalid_mutation_refuses_the_whole_request() {
    let elsewhere = |project: &str, database: &str, namespace: &str| {
        let partition = pb::PartitionId {
            project_id: project.into(),
            database_id: database.into(),
            namespace_id: namespace.into(),
        };
        write(Operation::Upsert, pb::Key { partition_id: Some(partition), ..key(1) }, &[])
    };
    let invalid = [
        put(0, &[]),
        pb::Mutation {
            conflict_detection_strategy: Some(ConflictDetectionStrategy::BaseVersion(5)),
            ..write(Operation::Insert, key(1), &[])
        },
        put(9, &[]),
        put_named("__T__", "a"),
        put_named("T", "__a__"),
        put_named("", "a"),
        elsewhere("other", "", ""),
        elsewhere(PROJECT, "other", ""),
        elsewhere(PROJECT, "", "a/b"),
        write(Operation::Update, path(&[("T", None)]), &[]),
        put(1, &[("e", entity([("__p__", int(1))]))]),
        put(1, &[("p", unindexed(array([int(1)])))]),
        put(1, &[("p", array([array([])]))]),
        put(1, &[("p", pb::Value { meaning: 18, ..int(1) })]),
        put(1, &[("p", pb::Value::default())]),
    ];
    let db = Db::default();
    for mutation in invalid {
        let reply = db.commit(vec![put(9, &[]), mutation.clone()]).await;
        assert_eq!(code(reply), Some(Code::InvalidArgument), "{mutation:?}");
    }
    assert_eq!(db.stored().await, [0; 0]);
    assert_eq!(code(db.raw(Rpc::Commit, b"\xFF\xFF").await), Some(Code::InvalidArgument));
}

#[tokio::test]
async fn only_a_transaction_is_atomic() {
    let db = Db::numbered(1).await;
    let batch = || vec![put(2, &[]), write(Operation::Insert, key(1), &[]), put(3, &[])];
    assert_eq!(code(db.atomically(batch()).await), Some(Code::AlreadyExists));
    assert_eq!(db.stored().await, [1]);
    assert_eq!(code(db.commit(batch()).await), Some(Code::AlreadyExists));
    assert_eq!(db.stored().await, [1, 2]);
    let update = write(Operation::Update, key(5), &[]);
    assert_eq!(code(db.commit(vec![update.clone()]).await), Some(Code::NotFound));
    assert_eq!(
        code(db.atomically(vec![delete(5), update.clone()]).await),
        Some(Code::InvalidArgument)
    );
    assert_eq!(code(db.atomically(vec![put(5, &[]), update]).await), None);
}

#[tokio::test]
async fn versions_rise_with_each_change_whatever_the_clock_does() {
    let db = Db::default();
    db.set_clock(Clock::stopped_at(UNIX_EPOCH + Duration::from_secs(100)));
    let version = async |n| {
        let properties = [("n", int(n)), ("nan", double(f64::NAN)), ("z", int(0))];
        db.commit(vec![put(1, &properties)]).await.unwrap().mutation_results[0].version
    };
    let first = version(1).await;
    assert_eq!(first / 1_000_000, 100);
    assert_eq!(version(1).await, first);
    db.clock().set(UNIX_EPOCH);
    assert!(version(2).await > first);
}

#[tokio::test]
async fn a_stale_version_fails_or_is_reported() {
    let db = Db::numbered(1).await;
    let version = db.lookup([1], None).await.unwrap().found[0].version;
    let based_on = |version, strategy: ConflictResolutionStrategy| {
        vec![pb::Mutation {
            conflict_detection_strategy: Some(ConflictDetectionStrategy::BaseVersion(version)),
            conflict_resolution_strategy: strategy.into(),
            ..put(1, &[("n", int(2))])
        }]
    };
    for stale in [0, version - 1] {
        let failed = db.commit(based_on(stale, ConflictResolutionStrategy::Fail)).await;
        assert_eq!(code(failed), Some(Code::FailedPrecondition));
        let skipped = db.commit(based_on(stale, ConflictResolutionStrategy::ServerValue)).await;
        assert!(skipped.unwrap().mutation_results[0].conflict_detected);
    }
    assert_eq!(db.get(1, "n").await, Some(int(1)));
    db.commit(based_on(version, ConflictResolutionStrategy::Fail)).await.unwrap();
    assert_eq!(db.get(1, "n").await, Some(int(2)));
}

#[tokio::test]
async fn a_mask_writes_only_its_paths_and_transforms_follow() {
    let db = Db::default();
    let inner = entity([("a", int(1)), ("b", int(1))]);
    let stored =
        [("e", inner), ("gone", int(1)), ("n", int(i64::MAX - 1)), ("set", array([int(3)]))];
    db.commit(vec![put(1, &stored)]).await.unwrap();
    let transform = |property: &str, change| pb::PropertyTransform {
        property: property.into(),
        transform_type: Some(change),
    };
    let added = pb::ArrayValue { values: vec![double(3.0), int(4)] };
    let mutation = pb::Mutation {
        property_mask: Some(pb::PropertyMask { paths: vec!["e.a".into(), "gone".into()] }),
        property_transforms: vec![
            transform("n", TransformType::Increment(int(5))),
            transform("set", TransformType::AppendMissingElements(added)),
        ],
        ..put(1, &[("e", entity([("a", int(2))])), ("unlisted", int(1))])
    };
    let reply = db.commit(vec![mutation]).await.unwrap();
    assert_eq!(reply.mutation_results[0].transform_results, [int(i64::MAX), null()]);
    assert_eq!(db.get(1, "e").await, Some(entity([("a", int(2)), ("b", int(1))])));
    assert_eq!(db.get(1, "set").await, Some(array([int(3), int(4)])));
    assert_eq!((db.get(1, "gone").await, db.get(1, "unlisted").await), (None, None));
}

#[tokio::test]
async fn ids_are_scattered_fresh_and_follow_from_the_seed() {
    let allocate = async |db: &Db| {
        let keys = vec![path(&[("T", None)]); 400];
        let request =
            pb::AllocateIdsRequest { project_id: PROJECT.into(), keys, ..Default::default() };
        db.call::<pb::AllocateIdsResponse>(Rpc::AllocateIds, request).await.unwrap().keys
    };
    let keys = allocate(&Db::default()).await;
    assert_eq!(keys, allocate(&Db::default()).await);
    assert_ne!(keys, allocate(&Db(Engine::with_seed(1))).await);
    let leading_digits =
        keys.iter().map(|key| format!("{:?}", key.path[0].id_type)[..10].to_owned());
    assert!(leading_digits.collect::<BTreeSet<_>>().len() > 40);

    let db = Db::default();
    let request = pb::ReserveIdsRequest {
        project_id: PROJECT.into(),
        keys: keys[1..].to_vec(),
        ..Default::default()
    };
    db.call::<pb::ReserveIdsResponse>(Rpc::ReserveIds, request).await.unwrap();
    db.commit(vec![write(Operation::Insert, keys[0].clone(), &[])]).await.unwrap();
    assert!(allocate(&db).await.iter().all(|key| !keys.contains(key)));
}
