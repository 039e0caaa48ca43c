//! `get`.

use typed_datastore::dump::{RawData, RawEntity, RawProperties, RawValue};
use typed_datastore::{Datastore, Value};

use crate::args::{Get, Target};
use crate::connect::enter;
use crate::failure::{Failure, Result, Status};
use crate::survey::Type;
use crate::survey::blob::Mark;
use crate::terminal::{line, table};
use crate::{key_path, show};

pub async fn get(db: &Datastore, target: &Target, Get { key, json }: Get) -> Result {
    let db = match key.points_to() {
        Some((.., namespace)) if target.namespace.is_none() => enter(db, namespace)?,
        _ => db.clone(),
    };
    let place = format!("{} in {}", key_path::show(&key), show::namespace(db.namespace_name()));
    let Some(stored) = db.get(&key).await? else {
        return Err(Failure::new(Status::NotFound, format!("there is no {place}")));
    };
    let entity = RawEntity::from(&stored);
    if json {
        return Ok(line(entity.to_json()?)?);
    }
    line(format_args!("{place}, {}", show::size(entity.size()?)))?;
    // A dump holds no times, so those would be of its loading.
    if let (Some(created), Some(updated), None) =
        (stored.create_time(), stored.update_time(), &target.file)
    {
        let [created, updated] = [created, updated].map(show::time);
        line(format_args!("Created {created}, updated {updated}, version {}", stored.version()))?;
    }
    line("")?;
    let mut rows = Vec::new();
    add_properties(&mut rows, &entity.properties()?, Place { depth: 0, is_indexed: true });
    Ok(table(&["PROPERTY", "TYPE", "INDEXED", "VALUE"], &rows)?)
}

#[derive(Clone, Copy)]
struct Place {
    depth: usize,
    /// Whether nothing around it is excluded from indexes.
    is_indexed: bool,
}

fn add_properties(rows: &mut Vec<Vec<String>>, properties: &RawProperties, place: Place) {
    for (name, value) in properties {
        add_value(rows, name, value, Mark::None, place);
    }
}

fn add_value(rows: &mut Vec<Vec<String>>, name: &str, raw: &RawValue, mark: Mark, place: Place) {
    let name = "  ".repeat(place.depth) + name;
    let mark = mark.or_that_of(raw);
    let inside = Place { depth: place.depth + 1, is_indexed: place.is_indexed && raw.is_indexed };
    let label = |it: &RawValue| {
        let flag = if inside.is_indexed && it.is_indexed { "yes" } else { "no" };
        (type_name(it, mark), flag.to_owned())
    };
    let is_single = |it: &RawValue| matches!(it.data, RawData::Single(_));
    match &raw.data {
        RawData::Single(_) => {
            let (type_name, flag) = label(raw);
            rows.push(vec![name, type_name, flag, show::value(raw, mark)]);
        }
        RawData::Entity(properties) => {
            let (type_name, flag) = label(raw);
            rows.push(vec![name, type_name, flag]);
            add_properties(rows, properties, inside);
        }
        RawData::List(elements) => match elements.first().map(label) {
            None => rows.push(vec![name, "list".into(), String::new(), "[]".into()]),
            Some(first) if elements.iter().all(|it| is_single(it) && label(it) == first) => {
                rows.push(vec![
                    name,
                    format!("list of {}", first.0),
                    first.1,
                    show::value(raw, mark),
                ]);
            }
            Some(_) => {
                rows.push(vec![name, "list".into()]);
                for (at, element) in elements.iter().enumerate() {
                    add_value(rows, &format!("[{at}]"), element, mark, inside);
                }
            }
        },
    }
}

fn type_name(raw: &RawValue, mark: Mark) -> String {
    let name = match &raw.data {
        RawData::Single(Value::Null) => "null".to_owned(),
        _ => Type::of(raw, mark).0.to_string(),
    };
    match raw.meaning {
        meaning if meaning == 0 || raw.is_compressed() => name,
        meaning => format!("{name}, meaning {meaning}"),
    }
}
