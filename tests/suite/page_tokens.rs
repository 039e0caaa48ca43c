//! Encrypted page tokens, and the secret keys that need them.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use typed_datastore::memory::{Code, Fault};
use typed_datastore::{Datastore, Entity, ErrorKind, Key, KeyId, Kind, PageToken, Record, Rpc};

use crate::support::*;

#[derive(Entity, Debug)]
#[datastore(secret_key)]
struct Voucher {
    #[datastore(index(sharded = 2))]
    seat: i64,
}

#[derive(Entity, Debug)]
#[datastore(parent = Voucher)]
struct Scan {}

#[derive(Entity, Debug)]
struct Receipt {
    #[datastore(index)]
    voucher: Option<Key<Voucher>>,
}

async fn filled() -> Fixture {
    let fixture = Fixture::new().await;
    for seat in 0..3 {
        let key = Key::from_name(format!("hunter2-{seat}")).unwrap();
        fixture.db.put(&key, &Voucher { seat }).await.unwrap();
        fixture.db.put(&key.child(KeyId::random()), &Scan {}).await.unwrap();
        fixture.db.create(Receipt { voucher: Some(key) }).await.unwrap();
    }
    fixture
}

/// The token after the first row of each query whose cursor holds a voucher's key.
async fn tokens(db: &Datastore) -> Vec<Result<PageToken, ErrorKind>> {
    let records = |kind| db.records(&Kind::new(kind).unwrap());
    let voucher = Receipt::fields().voucher();
    let any = [0, 1].map(|seat| Key::<Voucher>::from_name(format!("hunter2-{seat}")).unwrap());
    let pages = [
        db.query::<Voucher>().page(1, None).await.map(|it| it.next),
        db.query::<Voucher>().keys().page(1, None).await.map(|it| it.next),
        db.query::<Scan>().page(1, None).await.map(|it| it.next),
        records("Voucher").page(1, None).await.map(|it| it.next),
        records("Scan").keys().page(1, None).await.map(|it| it.next),
        records("Receipt")
            .order(Record::field("voucher").asc())
            .page(1, None)
            .await
            .map(|it| it.next),
        records("Receipt")
            .order(Record::field("voucher").asc())
            .keys()
            .page(1, None)
            .await
            .map(|it| it.next),
        db.query::<Receipt>().order(voucher.asc()).keys().page(1, None).await.map(|it| it.next),
        db.query::<Receipt>()
            .filter(voucher.is_not_null())
            .keys()
            .page(1, None)
            .await
            .map(|it| it.next),
        db.query::<Receipt>().filter(voucher.is_in(any)).page(1, None).await.map(|it| it.next),
    ];
    pages.into_iter().map(|next| next.map(Option::unwrap).map_err(|error| error.kind())).collect()
}

#[tokio::test]
async fn a_token_that_could_show_a_secret_key_must_be_encrypted() {
    let fixture = filled().await;
    assert_eq!(tokens(&fixture.db).await, vec![Err(ErrorKind::Config); 10]);
    let error = fixture.db.query::<Voucher>().page(10, None).await.unwrap_err();
    assert!(error.to_string().contains("page_token_key"), "{error}");
    assert!(fixture.db.query::<Receipt>().page(1, None).await.unwrap().next.is_some());

    for token in tokens(&fixture.client(|it| it.page_token_key([1; 32])).await).await {
        let bytes = URL_SAFE_NO_PAD.decode(token.unwrap().to_string()).unwrap();
        assert!(!bytes.windows(7).any(|it| it == b"hunter2"));
    }
}

#[tokio::test]
async fn the_services_text_is_dropped_if_it_could_quote_a_secret_operand() {
    let (engine, db) = embedded();
    engine.inject(Rpc::RunQuery, Fault::FailBefore(Code::InvalidArgument));
    let filter = Receipt::fields().voucher().eq(Key::<Voucher>::from_name("hunter2").unwrap());
    let error = db.query::<Receipt>().filter(filter).first().await.unwrap_err();
    assert_eq!(error.status().unwrap().message, "");
}

#[tokio::test]
async fn only_a_client_with_the_key_accepts_a_token_and_only_as_it_was_made() {
    let fixture = filled().await;
    let db = fixture.client(|it| it.page_token_key([1; 32])).await;
    let seats = async |db: &Datastore, token: Option<&PageToken>| {
        let page =
            db.query::<Voucher>().order(Voucher::fields().seat().asc()).page(2, token).await?;
        Ok(page.map(|voucher| voucher.seat))
    };
    let token = seats(&db, None).await.unwrap().next.unwrap();
    let rotated =
        fixture.client(|it| it.page_token_key([2; 32]).other_page_token_key([1; 32])).await;
    let pasted = format!(" {token}%0A").parse().unwrap();
    for db in [&db, &rotated] {
        assert_eq!(seats(db, Some(&pasted)).await.unwrap().items, [2]);
    }

    let from_new_key = seats(&rotated, None).await.unwrap().next;
    let plain = fixture.db.query::<Receipt>().page(1, None).await.unwrap().next;
    let mut refused = vec![
        kind_of(seats(&db, from_new_key.as_ref()).await),
        kind_of(seats(&db.namespace("other").unwrap(), Some(&token)).await),
        kind_of(db.query::<Voucher>().page(1, Some(&token)).await),
        kind_of(db.query::<Receipt>().page(1, plain.as_ref()).await),
    ];
    let bytes = URL_SAFE_NO_PAD.decode(token.to_string()).unwrap();
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        for damaged in [&changed[..], &bytes[..at]] {
            refused.push(match URL_SAFE_NO_PAD.encode(damaged).parse() {
                Ok(damaged) => kind_of(seats(&db, Some(&damaged)).await),
                Err(error) => kind_of::<()>(Err(error)),
            });
        }
    }
    assert!(refused.iter().all(|kind| *kind == ErrorKind::InvalidPageToken), "{refused:?}");

    let only_other = Datastore::builder("p").other_page_token_key([1; 32]);
    assert_eq!(kind_of(only_other.in_memory(&Default::default())), ErrorKind::Config);
}

#[tokio::test]
async fn jobs_need_no_key_and_resume_under_another() {
    let fixture = filled().await;
    let db = fixture.client(|it| it.page_token_key([1; 32])).await;
    let scan = async |db: &Datastore, last_seat| {
        let job = db.query::<Voucher>().order(Voucher::fields().seat().asc()).scan(
            "seats",
            async move |batch| {
                let is_fine = batch.rows[0].seat <= last_seat;
                is_fine.then_some(()).ok_or(typed_datastore::Error::new(ErrorKind::Misuse, "stop"))
            },
        );
        job.batch_size(1).await
    };
    assert_eq!(kind_of(scan(&db, 0).await), ErrorKind::Misuse);
    let summary = scan(&fixture.db, 2).await.unwrap();
    assert_eq!((summary.resumed, summary.rows), (1, 3));
}
