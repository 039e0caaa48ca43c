//! Reads a dump, line by line.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use serde::Deserialize;

use super::frame::{JsonHeader, Trailer};
use super::from_json::{self, JsonKey, JsonProperties};
use super::{Header, RawEntity};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::partition::Partition;

/// More than any entity takes. Without a bound, a file that is no dump could fill the memory.
const MAX_LINE: u64 = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The entities of a dump, or of hand-written fixtures, one at a time.
///
/// It ends after the first error, which is of the kind [`Config`](ErrorKind::Config) and has the
/// [`line`](Error::line). A dump that was cut short is an error at its end, and so is empty input.
pub struct Reader<R> {
    input: BufReader<R>,
    text: Vec<u8>,
    line: u64,
    header: Option<Header>,
    /// Where an entity is whose key names no partition.
    home: Arc<Partition>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// There has been no line but blank ones.
    Empty,
    /// There has been no header.
    Fixtures,
    /// There have been so many entities since the header.
    Open(u64),
    /// A trailer came last.
    Closed,
    Ended,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entity")]
struct Line<'a> {
    #[serde(borrow)]
    key: Option<JsonKey<'a>>,
    #[serde(borrow)]
    properties: Option<JsonProperties<'a>>,
    #[serde(rename = "typedDatastoreDump")]
    header: Option<JsonHeader>,
    #[serde(rename = "typedDatastoreEnd")]
    trailer: Option<Trailer>,
}

struct LineNumber(u64);

impl Error {
    /// The line of a dump that is at fault, counted from 1, if the error is about one.
    pub fn line(&self) -> Option<u64> {
        self.detail().map(|LineNumber(line)| *line)
    }
}

impl<R: Read> Reader<R> {
    /// A reader of `input`, which it buffers.
    pub fn new(input: R) -> Self {
        Self {
            input: BufReader::with_capacity(64 << 10, input),
            text: Vec::new(),
            line: 0,
            header: None,
            home: Arc::default(),
            state: State::Empty,
        }
    }

    /// The last header that was read. There is none before the first call of `next`, or in fixtures.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// Names the line that was read last as the place of `error`.
    pub(crate) fn at_line(&self, error: Error) -> Error {
        let line = self.line.max(1);
        error
            .with_kind(ErrorKind::Config)
            .context(format_args!("line {line}"))
            .with_detail(LineNumber(line))
    }

    fn next_entity(&mut self) -> Result<Option<RawEntity>> {
        while self.next_line()? {
            if let Some(entity) = self.parse_line().map_err(|error| self.at_line(error))? {
                return Ok(Some(entity));
            }
        }
        match self.state {
            State::Open(_) => Err(self.at_line(cut_short())),
            State::Empty => Err(self.at_line(Error::config(
                "the input is empty, which no whole dump is: see whether what wrote it failed",
            ))),
            _ => Ok(None),
        }
    }

    fn next_line(&mut self) -> Result<bool> {
        self.text.clear();
        let mut input = self.input.by_ref().take(MAX_LINE);
        let len = input.read_until(b'\n', &mut self.text).map_err(cannot_read)?;
        self.line += u64::from(len > 0);
        if len as u64 == MAX_LINE {
            return Err(self.at_line(Error::config("it is longer than any entity's")));
        }
        Ok(len > 0)
    }

    /// `None` for a line that holds no entity.
    fn parse_line(&mut self) -> Result<Option<RawEntity>> {
        let text = self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.text).trim_ascii_end();
        let text = str::from_utf8(text).map_err(|_| Error::config("it is not UTF-8"))?;
        if text.is_empty() {
            return Ok(None);
        }
        let line = serde_json::from_str(text).map_err(|error| from_json::syntax_error(&error))?;
        match line {
            Line { key: Some(key), properties, header: None, trailer: None } => {
                self.state = self.state.after_entity()?;
                from_json::entity(&key, &properties.unwrap_or_default(), &self.home, text.len() / 2)
                    .map(Some)
            }
            Line { key: None, properties: None, header: Some(header), trailer: None } => {
                self.state = self.state.after_header()?;
                let header = self.header.insert(header.try_into()?);
                self.home =
                    Arc::new(Partition::new(&header.project, &header.database, &header.namespace));
                Ok(None)
            }
            Line { key: None, properties: None, header: None, trailer: Some(trailer) } => {
                self.state = self.state.after_trailer(&trailer)?;
                Ok(None)
            }
            _ => Err(Error::config("a line is one entity, which has a `key` and `properties`")),
        }
    }
}

impl State {
    fn after_entity(self) -> Result<Self> {
        match self {
            Self::Open(entities) => Ok(Self::Open(entities + 1)),
            Self::Closed => Err(edited("an entity follows the trailer")),
            _ => Ok(Self::Fixtures),
        }
    }

    /// Whole dumps can be joined.
    fn after_header(self) -> Result<Self> {
        if matches!(self, Self::Open(_)) { Err(cut_short()) } else { Ok(Self::Open(0)) }
    }

    fn after_trailer(self, Trailer { entities }: &Trailer) -> Result<Self> {
        match self {
            Self::Open(found) if found == *entities => Ok(Self::Closed),
            Self::Open(found) => Err(edited(&format!(
                "the trailer counts {entities} entities, and there are {found}"
            ))),
            _ => Err(edited("this trailer has no header")),
        }
    }
}

fn cut_short() -> Error {
    Error::config("the dump was cut short: it has a header, and no trailer")
}

fn edited(flaw: &str) -> Error {
    Error::config(format!("{flaw}: if you edited the dump, delete both its header and its trailer"))
}

pub(crate) fn cannot_read(error: io::Error) -> Error {
    Error::config("cannot read the dump").caused_by(error)
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<RawEntity>;

    fn next(&mut self) -> Option<Self::Item> {
        if matches!(self.state, State::Ended) {
            return None;
        }
        let next = self.next_entity().transpose();
        if !matches!(next, Some(Ok(_))) {
            self.state = State::Ended;
        }
        next
    }
}

impl<R> fmt::Debug for Reader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("line", &self.line).finish_non_exhaustive()
    }
}
