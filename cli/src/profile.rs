//! `profile`: a table of a kind's properties, and its breaches of Google's best practices.

use typed_datastore::Kind;

use crate::failure::Result;
use crate::survey::sequence::are_sequential;
use crate::survey::{IndexEntries, Members, Shape, Survey};
use crate::terminal::{line, table};
use crate::{key_path, show};

const MAX_ENTITY: usize = 1_048_572;
/// A twentieth of what the service allows an entity.
const MANY_INDEX_ENTRIES: usize = 1000;
/// Fewer integers than this can rise by chance.
const LEAST_TIMELINE: usize = 10;

/// A property at any depth.
struct Row<'a> {
    path: String,
    shape: &'a Shape,
    /// How many entities or structs could have had it.
    holders: u64,
}

pub fn print(survey: &Survey) -> Result {
    let mean = survey.total_size / survey.members.entities.max(1) as usize;
    let largest = survey.largest.as_ref().map_or(0, |(size, _)| *size);
    let [mean, largest] = [mean, largest].map(show::size);
    line(format_args!(
        "{}, from {}: {mean} on average, {largest} at most",
        survey.kind,
        survey.extent()
    ))?;
    line("")?;
    let rows = rows(&survey.members, "");
    let heading = ["PROPERTY", "MISSING", "NULL", "INDEXED", "MEAN", "LARGEST", "TYPES"];
    table(&heading, &Vec::from_iter(rows.iter().map(Row::cells)))?;
    if survey.members.is_partial || rows.iter().any(|row| row.shape.members.is_partial) {
        line("There are more property names than these.")?;
    }
    line("")?;
    let breaches = breaches(survey, &rows);
    if breaches.is_empty() {
        line("It shows no breach of the best practices.")?;
    }
    Ok(breaches.iter().try_for_each(line)?)
}

fn rows<'a>(members: &'a Members, prefix: &str) -> Vec<Row<'a>> {
    let with_members = |(name, shape): (&String, &'a Shape)| {
        let path = format!("{prefix}{name}");
        let inside = rows(&shape.members, &format!("{path}."));
        [Row { path, shape, holders: members.entities }].into_iter().chain(inside)
    };
    members.shapes.iter().flat_map(with_members).collect()
}

impl Row<'_> {
    fn cells(&self) -> Vec<String> {
        let Self { path, shape, holders } = self;
        let indexed = shape.values.indexed + shape.null_values.indexed;
        let types = match (shape.lists, shape.singles(), shape.type_shares()) {
            (0, 0, _) => "null".to_owned(),
            (0, _, types) => types,
            (_, 0, types) if types.is_empty() => "list".to_owned(),
            (_, 0, types) => format!("list of {types}"),
            (lists, _, types) => {
                format!("{types}; a list in {}", show::share(lists, shape.present))
            }
        };
        vec![
            path.clone(),
            show::share(holders - shape.present, *holders),
            show::share(shape.nulls, *holders),
            show::share(indexed, shape.values.all() + shape.null_values.all()),
            show::size(shape.total_size / shape.present.max(1) as usize),
            show::size(shape.largest),
            types,
        ]
    }

    fn rises(&self) -> bool {
        let Shape { indexed_times, values, timeline, .. } = self.shape;
        let is_time = *indexed_times > 0 && 10 * indexed_times >= 8 * values.indexed;
        is_time
            || (timeline.len() >= LEAST_TIMELINE && timeline.values().is_sorted_by(|a, b| a < b))
    }
}

fn breaches(survey: &Survey, rows: &[Row<'_>]) -> Vec<String> {
    let mut found = Vec::new();
    for Row { path, .. } in rows.iter().filter(|row| row.rises()) {
        found.push(format!(
            "Rising indexed value: {path:?} looks like a time or a counter, which holds the kind to \
             about 500 writes a second. Unindex it, or give it a sharded index."
        ));
    }
    if let Some(first) = survey.roots.first().filter(|_| are_sequential(&survey.roots)) {
        found.push(format!(
            "Sequential keys: those such as {} put new entities in one narrow range. Let the \
             service assign IDs, or put a hash before each name.",
            key_path::show(first)
        ));
    }
    if Kind::new(survey.kind.as_str()).is_err() {
        found.push("Illegal name: the kind has a `/`, which Google reserves.".to_owned());
    }
    if let Some(key) = &survey.illegal_key {
        let key = key_path::show(key);
        found.push(format!("Illegal name: keys such as {key} have a `/` or a negative ID."));
    }
    let has_dot = |row: &&Row<'_>| row.shape.dotted > 0 || row.shape.hides_dotted;
    for Row { path, .. } in rows.iter().filter(has_dot) {
        found.push(format!(
            "Illegal name: the properties under {path:?} have a `.` in their names, which an index \
             cannot tell from an embedded entity. NDB stores a StructuredProperty so."
        ));
    }
    if let Some(IndexEntries { count, lists, key }) =
        survey.most_entries.as_ref().filter(|it| it.count >= MANY_INDEX_ENTRIES)
    {
        found.push(format!(
            "Exploding index: an index on the lists {lists:?} has {count} entries for {}, and an \
             entity can have 20,000 in all. Unindex a list, or put no two in one composite index.",
            key_path::show(key)
        ));
    }
    if let Some((size, key)) = survey.largest.as_ref().filter(|it| 4 * it.0 >= 3 * MAX_ENTITY) {
        found.push(format!(
            "Near the size limit: {} has {size} bytes, and a write fails above {MAX_ENTITY}. \
             Compress its largest property, or move that to entities of its own.",
            key_path::show(key)
        ));
    }
    found
}
