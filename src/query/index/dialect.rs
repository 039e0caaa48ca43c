//! Where the Cloud SDK's YAML is narrower than our parser's. It is YAML 1.1, with no anchors.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, Tag};

/// What the SDK takes a scalar for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ScalarType {
    Text,
    Null,
    Boolean,
    Integer,
    /// A float, a date, or something else that no key of the file takes.
    Other,
}

/// The types of unquoted scalars in YAML 1.1, as the SDK spells them. Any other is text.
const SPELLINGS: [(ScalarType, &str); 6] = [
    (ScalarType::Null, "|~|null|Null|NULL"),
    (
        ScalarType::Boolean,
        "[yYnN]|[Yy]es|YES|[Nn]o|NO|[Tt]rue|TRUE|[Ff]alse|FALSE|[Oo]n|ON|[Oo]ff|OFF",
    ),
    (
        ScalarType::Integer,
        r"[-+]?(0b[01_]+|0x[[:xdigit:]_]+|0[0-7_]*|[1-9][\d_]*(:[0-5]?\d)*)|[-+]_[0-7_]*",
    ),
    (
        ScalarType::Other,
        r"(?x) [-+]? \d[\d_]* ( \.[\d_]* ([eE][-+]?\d+)? | [eE][-+]?\d+ | (:[0-5]?\d)+ \.[\d_]* )
             | \.[\d_]+ ([eE][-+]\d+)? | [-+]? \.(inf|Inf|INF) | \.(nan|NaN|NAN)",
    ),
    (
        ScalarType::Other,
        r"(?x) \d{4}-\d\d-\d\d
             | \d{4}-\d\d?-\d\d? ([Tt]|\s+) \d\d?:\d\d:\d\d (\.\d*)? (\s* (Z|[-+]\d\d?(:\d\d)?))?",
    ),
    (ScalarType::Other, "=|<<"),
];

/// An App Engine application's ID, with its partition and domain.
const APPLICATION: &str =
    r"([a-z\d-]{1,100}~)?([a-z\d.][a-z\d.-]{0,99}:)?([a-z\d][a-z\d-]{0,98})?[a-z\d]";

fn whole(pattern: &str) -> Regex {
    Regex::new(&format!("^(?:{pattern})$")).expect("the patterns are constants")
}

fn type_of_unquoted(scalar: &str) -> ScalarType {
    static COMPILED: LazyLock<[(ScalarType, Regex); SPELLINGS.len()]> =
        LazyLock::new(|| SPELLINGS.map(|(scalar_type, pattern)| (scalar_type, whole(pattern))));
    let spelled = COMPILED.iter().find(|(_, spelling)| spelling.is_match(scalar));
    spelled.map_or(ScalarType::Text, |(scalar_type, _)| *scalar_type)
}

/// Whether the SDK reads `name` as text when it has no quotes.
pub(super) fn is_text(name: &str) -> bool {
    type_of_unquoted(name) == ScalarType::Text
}

fn is_plain(style: ScalarStyle) -> bool {
    matches!(style, ScalarStyle::Plain { .. })
}

fn type_of(scalar: &str, style: ScalarStyle, tag: Option<&Tag>) -> ScalarType {
    match tag.map(Tag::core_suffix) {
        None if is_plain(style) => type_of_unquoted(scalar),
        None | Some(Some("str")) => ScalarType::Text,
        Some(Some("null")) => ScalarType::Null,
        Some(Some("bool")) => ScalarType::Boolean,
        Some(Some("int")) => ScalarType::Integer,
        Some(_) => ScalarType::Other,
    }
}

/// Says why the SDK would refuse a file that has the right shape, if it would.
pub(super) fn check(yaml: &str) -> Result<(), String> {
    let mut documents = 0;
    let mut key = None;
    let mut tabs_allowed = Vec::new();
    for event in Parser::new_from_str(yaml) {
        let (event, span) = event.map_err(|error| error.to_string())?;
        let at_line = |fault: &str| format!("line {}: {fault}", span.start.line());
        if event.anchor_id().is_some() || event.is_alias() {
            return Err(at_line("gcloud takes no anchors or aliases"));
        }
        match &event {
            Event::DocumentStart { .. } => {
                documents += 1;
                if documents > 1 {
                    return Err(at_line("a second document starts here"));
                }
            }
            Event::Scalar { value, style, .. } => {
                if !is_plain(*style) {
                    tabs_allowed.push(span);
                }
                // Lists hold only mappings, so a scalar is a key unless it follows one.
                match key.take() {
                    None if value == "<<" => return Err(at_line("gcloud takes no merge keys")),
                    None => key = Some(value.to_string()),
                    Some(key) => check_value(&key, value, type_of(value, *style, event.tag()))
                        .map_err(|fault| at_line(&fault))?,
                }
            }
            Event::Comment { .. } => tabs_allowed.push(span),
            Event::MappingStart { .. } | Event::SequenceStart { .. } => key = None,
            _ => {}
        }
    }
    check_characters(yaml, &tabs_allowed)
}

fn check_value(key: &str, value: &str, found: ScalarType) -> Result<(), String> {
    use ScalarType::{Boolean, Integer, Null, Text};
    let wanted = match (key, found) {
        ("kind" | "name", Text) | ("ancestor", Boolean) | ("dimension", Integer) => return Ok(()),
        ("kind" | "name", _) => "text: put it in quotes",
        ("ancestor", _) => "`yes` or `no`, without quotes",
        ("dimension", _) => "a whole number, without quotes",
        ("flat", _) => "`{}`",
        (_, Null) | ("direction" | "mode", Text) => return Ok(()),
        ("application", Text | Integer) if whole(APPLICATION).is_match(value) => return Ok(()),
        _ => "a value of this key",
    };
    Err(format!("`{key}` is {value:.100?}, which gcloud does not read as {wanted}"))
}

fn check_characters(yaml: &str, tabs_allowed: &[Span]) -> Result<(), String> {
    let mut allowed: Vec<_> = tabs_allowed.iter().filter_map(Span::byte_range).collect();
    allowed.sort_by_key(|range| range.start);
    let mut line = 1;
    for (at, character) in yaml.char_indices() {
        let is_legal = match character {
            '\t' => {
                let next = allowed.partition_point(|range| range.end <= at);
                allowed.get(next).is_some_and(|range| range.contains(&at))
            }
            '\n' | '\r' => true,
            // The SDK ends a line at these, as it does at U+0085, and so would read other names.
            '\u{2028}' | '\u{2029}' => false,
            '\u{FFFE}' | '\u{FFFF}' => false,
            _ => !character.is_control(),
        };
        if !is_legal {
            return Err(format!("line {line}: gcloud does not take {character:?} here"));
        }
        line += usize::from(character == '\n');
    }
    Ok(())
}
