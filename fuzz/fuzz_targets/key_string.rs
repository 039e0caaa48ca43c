//! Any text as a key string. What parses must survive being written and parsed again.

#![no_main]

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use typed_datastore::{Datastore, Key, Record};

static DB: LazyLock<Datastore> = LazyLock::new(Datastore::in_memory);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (text, base64) = (String::from_utf8_lossy(bytes), URL_SAFE_NO_PAD.encode(bytes));
    let java = format!("partition_id {{\n}}\npath {{\nkind: \"A\"\nname: \"{text}\"\n}}\n");
    for text in [&*text, &java, &base64, &format!("k{base64}")] {
        let Ok(key) = text.parse::<Key<Record>>() else { continue };
        assert_eq!(key.to_string().parse::<Key<Record>>().unwrap(), key);
        if let Ok(local) = DB.parse_key::<Record>(text) {
            let again = DB.app_engine_key(&local, Some("s~")).unwrap();
            assert_eq!(DB.parse_key(&again).unwrap(), local);
        }
    }
});
