//! The composite indexes that queries need: checked, collected, and added to an `index.yaml`.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use super::status::{self, Code, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::query::index::{CompositeIndex, Indexes};

#[derive(Default)]
pub(super) struct Catalog {
    /// `None` stands for every index there could be.
    pub deployed: Option<Indexes>,
    pub needed: Indexes,
    /// The file to record into, and what it held when last seen.
    file: Option<(PathBuf, Indexes)>,
}

impl Catalog {
    pub fn record_into(&mut self, path: PathBuf) -> Result<()> {
        let held = add_to_file(&path, &self.needed)?;
        self.file = Some((path, held));
        Ok(())
    }

    /// Notes what a query needs, and refuses it if that is not deployed.
    pub fn admit(&mut self, needed: Vec<CompositeIndex>) -> status::Result<()> {
        self.needed.extend(needed.iter().cloned());
        if let Some((path, held)) = &mut self.file
            && !needed.iter().all(|index| held.covers(index))
        {
            *held = add_to_file(path, &self.needed)
                .map_err(|error| Status::invalid(error.to_string()))?;
        }
        let Some(deployed) = &self.deployed else { return Ok(()) };
        let missing = needed.iter().filter(|index| !deployed.covers(index));
        let yaml: String = missing.map(ToString::to_string).collect();
        if yaml.is_empty() {
            return Ok(());
        }
        let message = format!("no matching index found. recommended index is:\n{yaml}");
        Err(Status::new(Code::FailedPrecondition, message))
    }
}

/// Returns all that the file holds afterwards.
fn add_to_file(path: &Path, needed: &Indexes) -> Result<Indexes> {
    let update = || {
        let unusable = |error: std::io::Error| Error::new(ErrorKind::Config, error.to_string());
        let (mut file, text) = open_locked(path).map_err(unusable)?;
        let (longer, held) = extended(&text, needed)?;
        if longer != text {
            // It only grows, so a reader that takes no lock never finds it emptied.
            file.rewind().and_then(|()| file.write_all(longer.as_bytes())).map_err(unusable)?;
        }
        Ok(held)
    };
    let place = format_args!("cannot record indexes in {}", path.display());
    update().map_err(|error: Error| error.context(place))
}

fn open_locked(path: &Path) -> std::io::Result<(File, String)> {
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    file.lock()?;
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    Ok((file, text))
}

/// `text` with the indexes that it lacks at its end, in its own indentation and line endings.
fn extended(text: &str, needed: &Indexes) -> Result<(String, Indexes)> {
    let mut held: Indexes = text.parse()?;
    let indent = text.lines().find(|line| line.trim_start().starts_with('-') && *line != "---");
    let indent = indent.and_then(|line| line.split('-').next()).unwrap_or_default();
    let mut entries = String::new();
    for index in needed {
        if !held.covers(index) {
            held.insert(index.clone());
            entries.push('\n');
            entries.extend(index.to_string().lines().flat_map(|line| [indent, line, "\n"]));
        }
    }
    let has_list =
        text.lines().any(|line| line.trim_start_matches('\u{FEFF}').starts_with("indexes"));
    if entries.is_empty() && !text.is_empty() {
        return Ok((text.to_owned(), held));
    }

    let line_end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let added = [line_end, if has_list { "" } else { "indexes:\n" }, &entries].concat();
    let added = if text.contains("\r\n") { added.replace('\n', "\r\n") } else { added };
    let longer = text.replacen("indexes: []", "indexes:", 1) + &added;
    if longer.parse().ok().as_ref() != Some(&held) {
        let advice = "its last part must be the list `indexes:`, with a `- kind:` line for each";
        return Err(Error::new(ErrorKind::Config, advice));
    }
    Ok((longer, held))
}
