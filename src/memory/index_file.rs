//! The composite indexes that queries need: checked, collected, and added to an `index.yaml`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use super::status::{self, Code, Status};
use crate::error::{Error, Result};
use crate::query::index::{CompositeIndex, Indexes};

#[derive(Default)]
pub(super) struct IndexRegistry {
    /// `None` means that every query is allowed.
    pub deployed: Option<Indexes>,
    pub needed: Indexes,
    file: Option<IndexFile>,
    log: Option<NeedsLog>,
}

impl IndexRegistry {
    pub fn record_into(&mut self, path: PathBuf) -> Result<()> {
        let mut file = IndexFile { path, held: Indexes::new(), last_written: None };
        file.add(&self.needed)?;
        self.file = Some(file);
        Ok(())
    }

    pub fn log_into(&mut self, path: PathBuf) -> Result<()> {
        let mut log = NeedsLog { path, written: HashSet::new() };
        log.append("")?;
        log.add(&self.needed)?;
        self.log = Some(log);
        Ok(())
    }

    /// Notes what a query needs, and refuses it if that is not deployed.
    pub fn check_query(&mut self, needed: Vec<CompositeIndex>) -> status::Result<()> {
        self.needed.extend(needed.iter().cloned());
        if let Some(file) = &mut self.file
            && !needed.iter().all(|index| file.held.covers(index))
        {
            file.add(&self.needed).map_err(|error| Status::invalid(error.to_string()))?;
        }
        if let Some(log) = &mut self.log {
            log.add(&needed).map_err(|error| Status::invalid(error.to_string()))?;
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

/// A log that other engines and processes may be adding to as well.
struct NeedsLog {
    path: PathBuf,
    written: HashSet<String>,
}

impl NeedsLog {
    fn add<'a>(&mut self, needed: impl IntoIterator<Item = &'a CompositeIndex>) -> Result<()> {
        for line in needed.into_iter().map(CompositeIndex::to_log_line) {
            if !self.written.contains(&line) {
                self.append(&line)?;
                self.written.insert(line);
            }
        }
        Ok(())
    }

    fn append(&self, text: &str) -> Result<()> {
        let file = File::options().read(true).append(true).create(true).open(&self.path);
        file.and_then(|mut file| file.lock().and_then(|()| file.write_all(text.as_bytes())))
            .map_err(|error| {
                Error::config(format!("cannot log indexes in {}: {error}", self.path.display()))
            })
    }
}

/// An `index.yaml` that other engines and processes may be adding to as well.
struct IndexFile {
    path: PathBuf,
    /// What the file held when it was last read or written.
    held: Indexes,
    /// The text that this engine last wrote. It holds `held`, and is known to end in the list of
    /// indexes. So while the file still has this text, adding to it needs no parsing.
    last_written: Option<String>,
}

impl IndexFile {
    /// Adds those of `needed` that the file does not cover.
    fn add(&mut self, needed: &Indexes) -> Result<()> {
        self.add_under_lock(needed).map_err(|error| {
            error.context(format_args!("cannot record indexes in {}", self.path.display()))
        })
    }

    fn add_under_lock(&mut self, needed: &Indexes) -> Result<()> {
        let unusable = |error: std::io::Error| Error::config(error.to_string());
        let (mut file, text) = open_locked(&self.path).map_err(unusable)?;
        let is_own_text = self.last_written.take().is_some_and(|written| written == text);
        let mut held = if is_own_text { self.held.clone() } else { text.parse()? };
        if !is_own_text {
            require_extensible(&text, &held)?;
        }
        let longer = extended(&text, &mut held, needed);
        if longer != text {
            // It only grows, so a reader that takes no lock never finds it emptied.
            file.rewind().and_then(|()| file.write_all(longer.as_bytes())).map_err(unusable)?;
            self.last_written = Some(longer);
        }
        self.held = held;
        Ok(())
    }
}

/// Refuses a file to which an index cannot be appended, before any query needs that.
fn require_extensible(text: &str, held: &Indexes) -> Result<()> {
    let sample =
        "indexes: [{kind: TypedDatastoreSample, properties: [{name: a}, {name: b}]}]".parse()?;
    let mut expected = held.clone();
    if extended(text, &mut expected, &sample).parse().ok() == Some(expected) {
        return Ok(());
    }
    Err(Error::config("its last part must be the list `indexes:`, with a `- kind:` line for each"))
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
///
/// `held` is what `text` holds, and gains the added indexes.
fn extended(text: &str, held: &mut Indexes, needed: &Indexes) -> String {
    let indent = text.lines().find(|line| line.trim_start().starts_with('-') && *line != "---");
    let indent = indent.and_then(|line| line.split('-').next()).unwrap_or_default();
    let was_empty = held.is_empty();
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
        return text.to_owned();
    }

    let line_end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let added = [line_end, if has_list { "" } else { "indexes:\n" }, &entries].concat();
    let added = if text.contains("\r\n") { added.replace('\n', "\r\n") } else { added };
    let start = if was_empty { &text.replacen("indexes: []", "indexes:", 1) } else { text };
    [start, &added].concat()
}
