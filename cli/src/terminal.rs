//! The two output streams. Stored text reaches them only with its control characters escaped.

use std::fmt::Display;
use std::io::{self, Write};

/// Standard output. When its reader has gone, as `head` does, the program ends quietly. So no
/// command that changes the database writes here.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        end_if_closed(io::stdout().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        end_if_closed(io::stdout().flush())
    }
}

fn end_if_closed<T>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        result => result,
    }
}

/// Writes a line of data.
pub fn line(text: impl Display) -> io::Result<()> {
    Stdout.write_all((printable(&text.to_string()) + "\n").as_bytes())
}

/// Writes a line to standard error. If that fails, there is nowhere to say so.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// Writes rows in columns. The last column can be of any width.
pub fn table(heading: &[&str], rows: &[Vec<String>]) -> io::Result<()> {
    let heading = Vec::from_iter(heading.iter().map(|cell| printable(cell)));
    let rows = rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell))));
    let rows = Vec::from_iter([heading.clone()].into_iter().chain(rows));
    let width =
        |column: usize| rows.iter().filter_map(|row| Some(width_of(row.get(column)?))).max();
    let widths = Vec::from_iter((0..heading.len()).filter_map(width));
    rows.iter().try_for_each(|row| {
        let padded = row.iter().zip(&widths).take(row.len().saturating_sub(1));
        let padded =
            padded.map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - width_of(cell)));
        line(padded.chain(row.last().cloned()).collect::<String>().trim_end())
    })
}

fn width_of(cell: &str) -> usize {
    cell.chars().count()
}

/// Escapes what a terminal would act on, and what would reorder or split a line.
fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for it in text.chars() {
        if it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            printable.extend(it.escape_default());
        } else {
            printable.push(it);
        }
    }
    printable
}
