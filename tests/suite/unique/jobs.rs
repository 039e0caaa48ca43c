//! Bulk writes that pass values on, and a reindex that is stopped.

use typed_datastore::jobs::Change;
use typed_datastore::scale::Ramp;

use super::*;
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_bulk_write_can_take_a_value_that_an_earlier_write_gives_up() {
    for window in [1, 7, 10_000] {
        let (engine, db) = embedded();
        engine.set_latency(ms(10));
        let put = |id, value: i64| Change::Put(key::<User>(id), user(&value.to_string()));
        db.bulk_write((1..=20).map(|id| put(id, id))).await.unwrap();

        // Each moves down by one. Then two swap, by way of a spare value.
        let shift = (2..=20).map(|id| put(id, id - 1));
        let swap = [put(2, 99), put(3, 1), put(2, 2)];
        let changes = [Change::Delete(key(1))].into_iter().chain(shift).chain(swap);
        assert_eq!(db.bulk_write(changes).window(window).await.unwrap().changed, 23);
        for (value, id) in [("1", Some(3)), ("2", Some(2)), ("19", Some(20)), ("99", None)] {
            assert_eq!(owner(&db, value).await, id);
        }

        // The owner of the first keeps it, and that of the second is not written.
        let job = db.bulk_write([put(3, 1), put(30, 1), put(31, 2), put(32, 50)]).window(window);
        let mut failures = job.failures().unwrap();
        let mut failed = Vec::new();
        while let Some(failure) = failures.next().await {
            failed.extend(failure.change.key().id());
            assert_taken::<()>(Err(failure.error), "email");
        }
        failed.sort_unstable();
        assert_eq!((failed, owner(&db, "50").await), (vec![30, 31], Some(32)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumed_reindex_goes_by_the_duplicates_that_there_are_now() {
    #[derive(Entity)]
    #[datastore(kind = "User")]
    struct OldUser {
        email: String,
        visits: i64,
    }
    for is_mended in [false, true] {
        let (_, db) = embedded();
        let old = |id: i64| (key(id), OldUser { email: id.max(2).to_string(), visits: 0 });
        db.put_all((1..=60).map(old)).await.unwrap();
        let slow = Ramp::new().up_to(10).unwrap();
        let job = db.reindex::<User>("unique").ramp(slow).batch_size(4).parallel(1);
        tokio::time::timeout(2 * SECOND, job).await.unwrap_err();
        assert_eq!(db.jobs().await.unwrap()[0].failed, 1);

        if is_mended {
            rename(&db, 1, "ada").await.unwrap();
            db.reindex::<User>("unique").await.unwrap();
            assert_eq!(owner(&db, "2").await, Some(2));
        } else {
            let error = db.reindex::<User>("unique").await.unwrap_err();
            let summary = error.summary().unwrap();
            assert_eq!((summary.rows, summary.failed, summary.errors.len()), (60, 1, 1));
        }
    }
}
