//! Writes a dump, line by line.

use std::fmt;
use std::io::{self, BufWriter, Write};

use super::frame::{Frame, Trailer};
use super::{Header, RawEntity};
use crate::error::{Error, Result};

/// Writes entities as a dump. No [`Reader`](super::Reader) accepts that until it is
/// [finished](Self::finish).
pub struct Writer<W: Write> {
    output: BufWriter<W>,
    line: String,
    entities: u64,
}

impl<W: Write> Writer<W> {
    /// Starts a dump in `output`, which it buffers.
    pub fn new(output: W, header: &Header) -> Result<Self> {
        let output = BufWriter::with_capacity(64 << 10, output);
        let mut writer = Self { output, line: String::new(), entities: 0 };
        writer.frame(&Frame::Header(header.into())).map_err(cannot_write)?;
        Ok(writer)
    }

    /// Adds an entity.
    pub fn write(&mut self, entity: &RawEntity) -> Result<()> {
        self.line.clear();
        entity.append_json(&mut self.line)?;
        self.line.push('\n');
        self.entities += 1;
        self.output.write_all(self.line.as_bytes()).map_err(cannot_write)
    }

    /// Writes the trailer, and flushes and returns the output.
    pub fn finish(mut self) -> Result<W> {
        self.frame(&Frame::Trailer(Trailer { entities: self.entities })).map_err(cannot_write)?;
        self.output.into_inner().map_err(|error| cannot_write(error.into_error()))
    }

    /// The header is flushed too, so that a killed dump is not taken for empty fixtures.
    fn frame(&mut self, frame: &Frame) -> io::Result<()> {
        serde_json::to_writer(&mut self.output, frame)?;
        self.output.write_all(b"\n")?;
        self.output.flush()
    }
}

fn cannot_write(error: io::Error) -> Error {
    Error::config("cannot write the dump").caused_by(error)
}

impl<W: Write> fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("entities", &self.entities).finish_non_exhaustive()
    }
}
