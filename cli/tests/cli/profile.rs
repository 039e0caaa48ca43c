//! `profile`.

use serde_json::json;

use crate::*;

#[test]
fn it_gives_each_propertys_shares() {
    assert_has(
        &out(shop(), &["profile", "Customer"]),
        &[
            "from all 4 entities",
            "address.zip 0% 0% 100% 6 B 8 B string 75%, integer 25%",
            "notes 25% 50% 0% 11 B 32 B compressed text",
            "Rising indexed value: \"joined\"",
            "Illegal name: the properties under \"address\"",
        ],
    );
    assert_has(&out(shop(), &["profile", "Order"]), &["lines.product", "no breach"]);
}

#[test]
fn its_sample_is_from_all_over_the_kind() {
    let late = |id| if id > 100 { json!({"late": {"booleanValue": true}}) } else { json!({}) };
    let dump = file(&String::from_iter((1..=200).map(|id| entity("A", id, late(id)))));
    let profile = out(&dump, &["profile", "A", "--sample", "40"]);
    assert_has(&profile, &["a sample of 40 entities", "\nlate ", "Sequential keys"]);
    assert_has(&out(&dump, &["profile", "A", "--all"]), &["all 200 entities", "late 50%"]);
}

#[test]
fn it_flags_each_breach() {
    let list = json!({"arrayValue": {"values": vec![json!({"integerValue": 1}); 40]}});
    let large = json!({"stringValue": "x".repeat(900_000), "excludeFromIndexes": true});
    let named =
        |kind: &str, name: fn(u64) -> String| {
            String::from_iter((1..10).map(|n| {
                entity(kind, name(n), json!({"at": {"integerValue": 1_700_000_000_000 + n}}))
            }))
        };
    let dump = [
        entity("A/B", "a/b", json!({"tags": list, "users": list, "body": large})),
        named("Numbered", |n| format!("Customer{n}")),
        named("Dated", |n| format!("2024-05-0{n}-report")),
        named("Scattered", |n| format!("{:x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15))),
    ];
    let dump = file(&dump.concat());
    assert_has(
        &out(&dump, &["profile", "A/B"]),
        &[
            "the kind has a `/`",
            "keys such as \"A/B\"/\"a/b\"",
            "has 1600 entries",
            "Near the size limit",
        ],
    );
    for (kind, is_sequential) in [("Numbered", true), ("Dated", true), ("Scattered", false)] {
        let profile = out(&dump, &["profile", kind]);
        assert_eq!(profile.contains("Sequential keys"), is_sequential, "{profile}");
        assert_has(&profile, &["Rising indexed value: \"at\""]);
    }
}
