//! Reads and writes `index.yaml`.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use super::composite::{CompositeIndex, Direction};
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
    ancestor: Option<bool>,
    properties: Option<Vec<YamlProperty>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct YamlProperty {
    name: String,
    direction: Option<YamlDirection>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum YamlDirection {
    #[serde(alias = "ascending")]
    Asc,
    #[serde(alias = "descending")]
    Desc,
}

impl Indexes {
    /// Reads the bytes of an `index.yaml`: UTF-8, or UTF-16 with a byte order mark.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config), with the place and the cause, if it is no index file.
    pub fn from_yaml(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let file: Option<YamlFile> = serde_saphyr::from_reader(bytes.as_ref()).map_err(bad_file)?;
        let entries = file.and_then(|file| file.indexes).unwrap_or_default();
        entries.into_iter().zip(1..).map(|(entry, number)| entry.into_index(number)).collect()
    }
}

impl FromStr for Indexes {
    type Err = Error;

    fn from_str(yaml: &str) -> Result<Self> {
        Self::from_yaml(yaml)
    }
}

impl YamlIndex {
    fn into_index(self, number: usize) -> Result<CompositeIndex> {
        let properties = self.properties.unwrap_or_default();
        if self.kind.is_empty() || properties.iter().any(|property| property.name.is_empty()) {
            return Err(bad_file(format_args!("index {number} has an empty kind or name")));
        }
        let ancestor = self.ancestor.unwrap_or_default();
        let empty = CompositeIndex { ancestor, ..CompositeIndex::new(self.kind) };
        Ok(properties.into_iter().fold(empty, |index, property| match property.direction {
            Some(YamlDirection::Desc) => index.property(property.name, Direction::Descending),
            Some(YamlDirection::Asc) | None => index.property(property.name, Direction::Ascending),
        }))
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
        writeln!(f, "- kind: {}", YamlScalar(&self.kind))?;
        if self.ancestor {
            writeln!(f, "  ancestor: yes")?;
        }
        writeln!(f, "  properties:")?;
        for (name, direction) in self.properties() {
            writeln!(f, "  - name: {}", YamlScalar(name))?;
            if direction == Direction::Descending {
                writeln!(f, "    direction: desc")?;
            }
        }
        Ok(())
    }
}

/// A name on one line, which every version of YAML reads back as the same string.
struct YamlScalar<'a>(&'a str);

impl fmt::Display for YamlScalar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const KEYWORDS: [&str; 7] = ["yes", "no", "on", "off", "true", "false", "null"];
        let name = self.0;
        let plain = (name.starts_with(|c: char| c.is_ascii_alphabetic()) || name == "__key__")
            && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.'))
            && !KEYWORDS.iter().any(|keyword| name.eq_ignore_ascii_case(keyword));
        if plain {
            return f.write_str(name);
        }
        f.write_str("\"")?;
        name.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            _ if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() => write!(f, "{c}"),
            _ => write!(f, "\\U{:08X}", u32::from(c)),
        })?;
        f.write_str("\"")
    }
}
