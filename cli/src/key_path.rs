//! Keys as paths, such as `Customer/ada/Order/7`.

use std::str::Chars;

use typed_datastore::{Key, KeyId, Kind, Record};

const SEPARATORS: [char; 3] = ['/', '(', ')'];

type Parsed<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

enum Step {
    Bare(String),
    Quoted(String),
}

/// The path that [`parse`] reads.
pub fn show(key: &Key<Record>) -> String {
    let mut keys = Vec::from_iter([key.clone()].into_iter().chain(key.ancestors()));
    keys.reverse();
    let steps = keys.iter().flat_map(|key| {
        [step(key.kind()), key.name().map_or_else(|| key.key_id().to_string(), step)]
    });
    Vec::from_iter(steps).join("/")
}

fn step(name: &str) -> String {
    let is_plain = name.chars().all(|it| it.is_alphanumeric() || "-_.@:+".contains(it));
    if is_plain && name.parse::<i64>().is_err() { name.to_owned() } else { format!("{name:?}") }
}

/// Reads a key string or a path. That can also be as the library's errors print it:
/// `Customer("ada")/Order(7)`.
pub fn parse(text: &str) -> Parsed<Key<Record>> {
    if !text.contains(SEPARATORS) {
        return text.parse().map_err(|it| format!("{it}, and a path is like Customer/ada").into());
    }
    let mut key = None;
    for pair in steps(text.trim())?.chunks(2) {
        let [Step::Bare(kind) | Step::Quoted(kind), id] = pair else {
            return Err("a path has a name or an ID after each kind".into());
        };
        let kind = Kind::legacy(kind)?;
        let id = match id {
            Step::Bare(name) => name.parse().map_or(KeyId::legacy_name(name), KeyId::legacy_id)?,
            Step::Quoted(name) => KeyId::legacy_name(name)?,
        };
        key = Some(match &key {
            Some(parent) => kind.key_below(parent, id),
            None => kind.key(id),
        });
    }
    Ok(key.ok_or("the path is empty")?)
}

fn steps(mut text: &str) -> Parsed<Vec<Step>> {
    let mut steps = Vec::new();
    loop {
        text = text.trim_start_matches(SEPARATORS);
        if text.is_empty() {
            return Ok(steps);
        } else if let Some((name, rest)) = quoted(text).transpose()? {
            steps.push(Step::Quoted(name));
            text = rest;
        } else {
            let (name, rest) = text.split_at(text.find(SEPARATORS).unwrap_or(text.len()));
            steps.push(Step::Bare(name.to_owned()));
            text = rest;
        }
    }
}

/// If `text` starts with a string as Rust writes one, its content and what follows it.
pub fn quoted(text: &str) -> Option<Parsed<(String, &str)>> {
    let mut rest = text.strip_prefix('"')?.chars();
    let mut content = String::new();
    loop {
        let next = match rest.next() {
            Some('"') => return Some(Ok((content, rest.as_str()))),
            Some('\\') => escaped(&mut rest).ok_or("a backslash starts no known escape"),
            other => other.ok_or("a quote is not closed"),
        };
        match next {
            Ok(next) => content.push(next),
            Err(flaw) => return Some(Err(flaw.into())),
        }
    }
}

fn escaped(rest: &mut Chars<'_>) -> Option<char> {
    match rest.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '0' => Some('\0'),
        'u' => {
            let (code, after) = rest.as_str().strip_prefix('{')?.split_once('}')?;
            *rest = after.chars();
            char::from_u32(u32::from_str_radix(code, 16).ok()?)
        }
        other => ['"', '\'', '\\'].contains(&other).then_some(other),
    }
}
