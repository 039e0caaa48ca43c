//! Embedded structs stored under dotted names, as NDB and Go's `flatten` write them.
//!
//! `address.city` and `address.zip` stand for one embedded entity. If the field is a list, they
//! are parallel arrays that stand for an array of entities.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::model::ValueError;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, ARRAY, Data, ENTITY, Flags, Raw, Slot};

/// What follows `field.` in a property's name.
pub(crate) fn member<'a>(name: &'a [u8], field: &[u8]) -> Option<&'a [u8]> {
    name.strip_prefix(field)?.strip_prefix(b".")
}

/// Whether a group of dotted properties stands for one embedded entity, or for a list of them.
#[derive(Clone, Copy)]
pub(crate) enum DottedLayout {
    Single,
    List,
}

/// The embedded value that a group of dotted properties stands for.
pub(crate) struct Gathered {
    /// An array that holds just that value.
    array: Vec<u8>,
}

impl Gathered {
    pub fn value(&self) -> Result<Raw<'_>, Malformed> {
        raw::elements(&self.array).next().ok_or(Malformed)?
    }
}

/// Builds a field's embedded value from its dotted properties.
///
/// `fields` are the names that the field may be stored under, and the first that has dotted
/// properties is used. `plain` is the property with the field's own name: if that holds something,
/// it wins, and the result is `None`.
pub(crate) fn gather<'n>(
    entity: &[u8],
    fields: impl IntoIterator<Item = &'n [u8]>,
    plain: Option<Raw<'_>>,
    layout: DottedLayout,
) -> Result<Option<Gathered>, ValueError> {
    if plain.is_some_and(|plain| !plain.is_blank()) {
        return Ok(None);
    }
    fields
        .into_iter()
        .find_map(|field| gather_under(entity, field, plain, layout).transpose())
        .transpose()
}

fn gather_under(
    entity: &[u8],
    field: &[u8],
    plain: Option<Raw<'_>>,
    layout: DottedLayout,
) -> Result<Option<Gathered>, ValueError> {
    let mut members = Vec::new();
    for property in raw::properties(entity) {
        let (name, value) = property?;
        if let Some(name) = member(name, field) {
            members.push((name, Raw::parse(value)?));
        }
    }
    // If the field itself is stored as blank, members that are all null are only the padding of
    // parallel arrays, and hold no value.
    if members.iter().all(|(_, value)| plain.is_some() && value.data == Data::Null) {
        return Ok(None);
    }
    let mut array = Vec::new();
    match layout {
        DottedLayout::List => put_rows(&mut array, &members)?,
        DottedLayout::Single => put_entity(&mut array, members.into_iter()),
    }
    Ok(Some(Gathered { array }))
}

fn put_entity<'a>(out: &mut Vec<u8>, members: impl Iterator<Item = (&'a [u8], Raw<'a>)>) {
    let entity = Slot::Element.open(out, ENTITY);
    let mut indexed = false;
    for (name, value) in members {
        indexed |= value.is_indexed();
        Slot::Property(name).copy(out, value.bytes);
    }
    entity.close(out, Flags::indexed(indexed), &[]);
}

fn put_rows(out: &mut Vec<u8>, members: &[(&[u8], Raw<'_>)]) -> Result<(), ValueError> {
    let mut columns = Vec::new();
    for &(name, value) in members {
        let is_array = matches!(value.data, Data::Array(_));
        columns.push((name, if is_array { value.as_list()? } else { vec![value] }));
    }
    // As NDB reads them, a shorter array has no values for the last elements.
    let rows = columns.iter().map(|(_, column)| column.len()).max().unwrap_or(0);
    let array = Slot::Element.open(out, ARRAY);
    for row in 0..rows {
        put_entity(
            out,
            columns.iter().filter_map(|(name, column)| Some((*name, *column.get(row)?))),
        );
    }
    array.close(out, Flags::default(), &[]);
    Ok(())
}

/// Writes `value` under dotted names. With nothing in it, it goes under the field's own name.
///
/// `stored` holds the dotted properties that it replaces.
pub(crate) fn scatter(
    out: &mut Vec<u8>,
    field: &[u8],
    value: Raw<'_>,
    stored: &[(&[u8], &[u8])],
) -> Result<(), ValueError> {
    let rows = value.as_list()?;
    let mut columns = BTreeMap::<_, Vec<Option<Raw<'_>>>>::new();
    for (at, row) in rows.iter().enumerate() {
        let Data::Entity(entity) = row.data else { return Err(cannot_hold("a null")) };
        for property in raw::properties(entity) {
            let (name, cell) = property?;
            columns.entry(name).or_insert_with(|| vec![None; rows.len()])[at] =
                Some(Raw::parse(cell)?);
        }
    }
    if columns.is_empty() {
        Slot::Property(field).copy(out, value.bytes);
    }
    let stored: HashMap<_, _> = stored.iter().copied().collect();
    for (name, cells) in &columns {
        let dotted = [field, b".", name].concat();
        let slot = Slot::Property(&dotted);
        let before = stored.get(&*dotted).map(|before| Raw::parse(before)).transpose()?;
        let inner = [name, &b"."[..]].concat();
        let next = columns.range(&*inner..).next();
        let written = match (value.data, &cells[..], before) {
            (Data::Entity(_), [Some(cell)], _) => Ok(put_cell(out, slot, value, *cell)?),
            // Gaps are padded with nulls, so a `None` would read back as a struct of nulls.
            _ if cells.iter().any(Option::is_none)
                && next.is_some_and(|(it, _)| it.starts_with(&inner)) =>
            {
                Err(cannot_hold("a struct in some elements and `None` in others"))
            }
            (_, _, Some(before)) if is_same_column(before, cells)? => {
                slot.copy(out, before.bytes);
                Ok(())
            }
            _ => put_column(out, slot, &rows, cells),
        };
        written.map_err(|error| error.in_property(name))?;
    }
    Ok(())
}

fn cannot_hold(what: &str) -> ValueError {
    ValueError::custom(format!("a list under dotted names cannot hold {what}"))
}

fn is_same_column(stored: Raw<'_>, cells: &[Option<Raw<'_>>]) -> Result<bool, Malformed> {
    let mut stored: Vec<_> = stored.as_list()?.into_iter().map(|cell| Some(cell.bytes)).collect();
    stored.resize(stored.len().max(cells.len()), None);
    Ok(stored.into_iter().eq(cells.iter().map(|cell| cell.map(|cell| cell.bytes))))
}

fn put_cell(
    out: &mut Vec<u8>,
    slot: Slot<'_>,
    row: Raw<'_>,
    cell: Raw<'_>,
) -> Result<(), Malformed> {
    if row.flags.excluded {
        return slot.copy_excluded(out, cell);
    }
    slot.copy(out, cell.bytes);
    Ok(())
}

fn put_column(
    out: &mut Vec<u8>,
    slot: Slot<'_>,
    rows: &[Raw<'_>],
    cells: &[Option<Raw<'_>>],
) -> Result<(), ValueError> {
    let pairs = || rows.iter().zip(cells);
    let is_excluded = |(row, cell): (&Raw<'_>, &Option<Raw<'_>>)| {
        cell.is_some_and(|cell| row.flags.excluded || cell.flags.excluded)
    };
    // The service reorders an array of mixed flags, which would pair the wrong values.
    let excluded = pairs().any(is_excluded);
    let array = slot.open(out, ARRAY);
    for cell in cells {
        match cell {
            Some(Raw { data: Data::Array(_), .. }) => return Err(cannot_hold("a list")),
            Some(cell) if excluded => Slot::Element.copy_excluded(out, *cell)?,
            Some(cell) => Slot::Element.copy(out, cell.bytes),
            None => Slot::Element.put(out, Data::Null, Flags::indexed(!excluded), &[]),
        }
    }
    array.close(out, Flags::default(), &[]);
    Ok(())
}
