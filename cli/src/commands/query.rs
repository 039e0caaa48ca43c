//! `query` and `count`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use futures::TryStreamExt;
use typed_datastore::dump::RawEntity;
use typed_datastore::{Code, Datastore, ErrorKind, Query, QueryStream, Record};

use crate::args::{self, Selection};
use crate::failure::{Failure, Result};
use crate::survey::blob::Mark;
use crate::terminal::{line, note, table};
use crate::{key_path, show};

const DEFAULT_ROWS: u64 = 50;
/// A longer table starts anew, so that no more than this is held.
const ROWS_PER_TABLE: usize = 1000;
const CELL_WIDTH: usize = 40;

type Row = (String, BTreeMap<String, String>);

pub async fn query(db: &Datastore, args: args::Query) -> Result {
    let orders = args.orders.iter().map(|it| it.order());
    let query = orders.fold(args.selection.query(db), Query::order).raw();
    match args.limit.map(NonZeroU64::get) {
        Some(limit) if args.json => print_json(query.limit(limit).stream()).await,
        None if args.json => print_json(query.stream()).await,
        Some(limit) => print_tables(query.limit(limit).stream(), limit).await,
        None => print_tables(query.limit(DEFAULT_ROWS + 1).stream(), DEFAULT_ROWS).await,
    }
}

async fn print_json(mut entities: QueryStream<RawEntity>) -> Result {
    while let Some(entity) = next(&mut entities).await? {
        line(entity.to_json()?)?;
    }
    Ok(())
}

async fn print_tables(mut entities: QueryStream<RawEntity>, most: u64) -> Result {
    let mut rows = Vec::new();
    for _ in 0..most {
        let Some(entity) = next(&mut entities).await? else { break };
        if rows.len() == ROWS_PER_TABLE {
            print_table(&std::mem::take(&mut rows))?;
        }
        let cell = |value| show::clipped(show::value(&value, Mark::None), CELL_WIDTH);
        let cells = entity.properties()?.into_iter().map(|(name, value)| (name, cell(value)));
        rows.push((key_path::show(entity.key()), cells.collect()));
    }
    if rows.is_empty() {
        note("No entity matches. A filter or an order finds only the values that are indexed.");
        return Ok(());
    }
    print_table(&rows)?;
    if next(&mut entities).await?.is_some() {
        note(format_args!("These are the first {most}. For more, use --limit or --json."));
    }
    Ok(())
}

fn print_table(rows: &[Row]) -> Result {
    let names = BTreeSet::from_iter(rows.iter().flat_map(|(_, cells)| cells.keys()));
    let heading = Vec::from_iter(["KEY"].into_iter().chain(names.iter().map(|it| it.as_str())));
    let in_columns = |(key, cells): &Row| {
        let cells = names.iter().map(|name| cells.get(*name).cloned().unwrap_or_default());
        [key.clone()].into_iter().chain(cells).collect()
    };
    Ok(table(&heading, &Vec::from_iter(rows.iter().map(in_columns)))?)
}

/// A batch that is fetched ahead runs out of time while a pager holds up the output.
async fn next(entities: &mut QueryStream<RawEntity>) -> Result<Option<RawEntity>> {
    let entity = match entities.try_next().await {
        Err(error) if error.is_transient() => entities.try_next().await,
        entity => entity,
    };
    entity.map_err(|error| match (error.kind(), error.status()) {
        (ErrorKind::Internal, None) => Failure::from(error).advising(
            "The Firestore emulator does this if a property has both strings and byte strings. \
             There, `dump` the kind and query that with --file.",
        ),
        _ => error.into(),
    })
}

pub async fn count(db: &Datastore, selection: Selection) -> Result {
    Ok(line(count_of(selection.query(db)).await?)?)
}

pub async fn count_of(query: Query<Record>) -> Result<u64> {
    Ok(match query.count().await {
        // The legacy emulator has no aggregations.
        Err(error) if error.status().is_some_and(|it| it.code == Code::Unimplemented) => {
            query.keys().stream().try_fold(0, async |count, _| Ok(count + 1)).await?
        }
        count => count?,
    })
}

impl Selection {
    fn query(&self, db: &Datastore) -> Query<Record> {
        let filters = self.conditions.iter().map(|it| it.filter());
        let query = filters.fold(db.records(&self.kind), Query::filter);
        self.ancestor.iter().fold(query, Query::ancestor)
    }
}
