//! Rust identifiers for stored names, which can be any text.

use std::collections::BTreeSet;

use heck::{ToSnakeCase, ToUpperCamelCase};

const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv pub \
    ref return self static struct super trait true try type typeof unsafe unsized use virtual where \
    while yield";

/// What a model must not hide: the file's imports, and the most used of the prelude.
const TAKEN_TYPES: &str = "Box Clone Compressed Debug Default Entity Err GeoPoint Json Key None Ok \
    Option PartialEq Property Record Result Self Some String SystemTime Undeclared Value Vec";

const MAX_LEN: usize = 60;

/// The identifiers of one scope.
#[derive(Default)]
pub struct Names(BTreeSet<String>);

impl Names {
    /// For a field. A name that is an identifier already should be asked for first.
    pub fn field(&mut self, stored: &str) -> String {
        let name = match ascii(stored).to_snake_case() {
            name if name.is_empty() => "field".to_owned(),
            name if name.starts_with(|it: char| it.is_ascii_digit()) => format!("field_{name}"),
            name if KEYWORDS.split(' ').any(|keyword| keyword == name) => name + "_",
            name => name,
        };
        self.unique(name, "_", str::to_owned)
    }

    /// For a type or a variant. Those that differ only in case would share a filter's name.
    pub fn camel(&mut self, stored: &str) -> String {
        let name = match ascii(stored).to_upper_camel_case() {
            name if !name.starts_with(|it: char| it.is_ascii_alphabetic()) => format!("Kind{name}"),
            name if TAKEN_TYPES.split(' ').any(|taken| taken == name) => name + "Model",
            name => name,
        };
        self.unique(name, "", str::to_ascii_lowercase)
    }

    fn unique(&mut self, name: String, joint: &str, identity: fn(&str) -> String) -> String {
        let mut unique = name.clone();
        let mut count = 1;
        while !self.0.insert(identity(&unique)) {
            count += 1;
            unique = format!("{}{joint}{count}", name.trim_end_matches('_'));
        }
        unique
    }
}

pub fn is_identifier(stored: &str) -> bool {
    Names::default().field(stored) == stored
}

fn ascii(stored: &str) -> String {
    stored
        .chars()
        .take(MAX_LEN)
        .map(|it| if it.is_ascii_alphanumeric() { it } else { ' ' })
        .collect()
}
