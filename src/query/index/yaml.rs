//! Reads and writes `index.yaml`, by the rules of the Cloud SDK's parser.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde_saphyr::{DoubleQuoted, ser_options, to_string_with_options};

use super::composite::{CompositeIndex, Direction, Search};
use super::dialect;
use super::set::Indexes;
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct YamlFile {
    indexes: Option<Vec<YamlIndex>>,
    /// App Engine's tools once wrote this.
    #[serde(rename = "application")]
    _application: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct YamlIndex {
    kind: String,
    #[serde(default)]
    ancestor: bool,
    properties: Option<Vec<YamlProperty>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct YamlProperty {
    name: String,
    direction: Option<YamlDirection>,
    mode: Option<YamlMode>,
    vector_config: Option<YamlVector>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum YamlDirection {
    #[serde(alias = "ascending")]
    Asc,
    #[serde(alias = "descending")]
    Desc,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum YamlMode {
    Geospatial,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct YamlVector {
    dimension: i64,
    #[serde(rename = "flat")]
    _flat: YamlFlat,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct YamlFlat {}

impl Indexes {
    /// Reads the bytes of an `index.yaml`: UTF-8, or UTF-16 with a byte order mark.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config), with the place and the cause, if it is no index file or
    /// the Cloud SDK's parser would refuse it.
    pub fn from_yaml(bytes: impl AsRef<[u8]>) -> Result<Self> {
        decode(bytes.as_ref()).ok_or_else(|| bad_file("it is neither UTF-8 nor UTF-16"))?.parse()
    }
}

fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let unit = match bytes {
        [0xFF, 0xFE, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] => u16::from_be_bytes,
        _ => return str::from_utf8(bytes).ok().map(Cow::Borrowed),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    let units: Vec<_> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units).ok().map(Cow::Owned)
}

impl FromStr for Indexes {
    type Err = Error;

    fn from_str(yaml: &str) -> Result<Self> {
        let yaml = yaml.strip_prefix('\u{FEFF}').unwrap_or(yaml);
        let options = serde_saphyr::options! { legacy_octal_numbers: true, null_as_string: true };
        let file: Option<YamlFile> =
            serde_saphyr::from_str_with_options(yaml, options).map_err(bad_file)?;
        dialect::check(yaml).map_err(bad_file)?;
        let entries = file.and_then(|file| file.indexes).unwrap_or_default();
        let to_index = |(entry, number): (YamlIndex, usize)| {
            entry.into_index().map_err(|fault| bad_file(format_args!("index {number} {fault}")))
        };
        entries.into_iter().zip(1..).map(to_index).collect()
    }
}

impl YamlIndex {
    fn into_index(self) -> Result<CompositeIndex, &'static str> {
        let properties = self.properties.unwrap_or_default();
        if self.kind.is_empty() || properties.iter().any(|property| property.name.is_empty()) {
            return Err("has an empty kind or name");
        }
        if properties.iter().any(|property| property.mode.is_some()) {
            if properties.iter().any(|property| property.direction.is_some()) {
                return Err("is geospatial, and so cannot have a direction");
            }
        } else if properties.iter().filter(|it| it.vector_config.is_some()).count() > 1 {
            return Err("has more than one vector");
        }

        let mut index =
            CompositeIndex { ancestor: self.ancestor, ..CompositeIndex::new(self.kind) };
        for (position, property) in properties.into_iter().enumerate() {
            let search = match (&property.direction, property.mode, property.vector_config) {
                (_, None, None) => None,
                (None, Some(YamlMode::Geospatial), None) => Some(Search::Geospatial),
                (None, None, Some(YamlVector { dimension, .. })) => {
                    Some(Search::Vector { dimension })
                }
                _ => return Err("gives a property two of `direction`, `mode` and `vectorConfig`"),
            };
            index.searches.extend(search.map(|search| (position, search)));
            let direction = match property.direction {
                Some(YamlDirection::Desc) => Direction::Descending,
                Some(YamlDirection::Asc) | None => Direction::Ascending,
            };
            index = index.property(property.name, direction);
        }
        Ok(index)
    }
}

fn bad_file(cause: impl fmt::Display) -> Error {
    Error::config(format!("not a valid index.yaml: {cause}"))
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "indexes:")?;
        self.iter().try_for_each(|index| write!(f, "\n{index}"))
    }
}

impl fmt::Display for CompositeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "- kind: {}", YamlName(&self.kind))?;
        if self.ancestor {
            writeln!(f, "  ancestor: yes")?;
        }
        writeln!(f, "  properties:")?;
        for (position, (name, direction)) in self.properties().enumerate() {
            writeln!(f, "  - name: {}", YamlName(name))?;
            match self.searches.get(&position) {
                Some(Search::Geospatial) => writeln!(f, "    mode: geospatial")?,
                Some(Search::Vector { dimension }) => {
                    writeln!(
                        f,
                        "    vectorConfig:\n      dimension: {dimension}\n      flat: {{}}"
                    )?;
                }
                None if direction == Direction::Descending => writeln!(f, "    direction: desc")?,
                None => {}
            }
        }
        Ok(())
    }
}

/// A name on one line, which every version of YAML reads back as the same string.
struct YamlName<'a>(&'a str);

impl fmt::Display for YamlName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let one_line = ser_options! { prefer_block_scalars: false };
        // The library quotes what needs it, but the SDK takes a few more spellings for numbers.
        let yaml = if dialect::is_text(self.0) {
            to_string_with_options(&self.0, one_line)
        } else {
            to_string_with_options(&DoubleQuoted(self.0), one_line)
        };
        f.write_str(yaml.map_err(|_| fmt::Error)?.trim_end_matches('\n'))
    }
}
