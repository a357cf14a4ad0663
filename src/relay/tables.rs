//! The configured tables, with the plan by which each one's rows are read.

use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::cleanup::Outbox;
use crate::postgres::lease::Queue;
use crate::postgres::reader::Selection;
use crate::postgres::schema;
use crate::route::{self, Plan};
use crate::source::{Catalog, Source, Table};

/// The plan for reading `table` directly, which gives what the stream would give.
pub fn plan(table: &Table, routing: &Arc<route::Settings>) -> Result<Arc<Plan>> {
    let hidden = |name: &str| table.unpublished_columns.iter().any(|column| column == name);
    if let Some(column) =
        Plan::new(routing, table.relation.clone())?.columns_used().into_iter().find(|c| hidden(c))
    {
        return Err(Error::operator(format!(
            "column {column} of {} is not published: it is generated, or the publication's column \
             list leaves it out. Publish it, or use another column",
            table.name
        )));
    }
    let mut relation = table.relation.clone();
    relation.columns.retain(|column| !hidden(&column.name));
    Ok(Arc::new(Plan::new(routing, relation)?))
}

/// What a DBA must grant for these settings.
pub fn grants(config: &Config, tables: &[String]) -> String {
    let role = config.database().map_or("walpost", |database| &database.user);
    schema::grants(role, tables, &config.cleanup, config.polling.is_some())
}

pub fn outbox(table: &Table, config: &Config) -> Result<Outbox> {
    require_readable(table, config)?;
    Outbox::new(table, &*plan(table, &config.routing)?, &config.reading, &config.cleanup)
}

pub fn queue(table: &Table, config: &Config) -> Result<Queue> {
    Queue::new(table, plan(table, &config.routing)?, outbox(table, config)?, &config.reading)
}

fn require_readable(table: &Table, config: &Config) -> Result<()> {
    if !table.readable {
        return Err(Error::operator(format!(
            "this role may not read {name}. Have a DBA run: GRANT SELECT ON {name} TO {}",
            postgres_protocol::escape::escape_identifier(&config.database()?.user),
            name = table.name,
        )));
    }
    if table.row_security {
        return Err(Error::operator(format!(
            "row-level security would hide rows of {}. Give the role BYPASSRLS",
            table.name
        )));
    }
    Ok(())
}

pub fn selection(table: &Table, config: &Config) -> Result<Selection> {
    require_readable(table, config)?;
    Selection::all(
        plan(table, &config.routing)?,
        table.leaves.iter().map(|leaf| leaf.rows).sum(),
        &config.reading,
    )
    .map(|rows| rows.meeting(table.shard_filter.clone()))
}

/// The rows that the tables in `source` still owe.
pub fn backfills(source: &Source, catalog: &Catalog, config: &Config) -> Result<Vec<Selection>> {
    let owed = catalog.tables.iter().filter_map(|table| {
        let known = source.tables.iter().find(|known| known.oid == table.oid)?;
        Some((table, known.backfill.as_ref()?.since.as_deref()))
    });
    owed.map(|(table, since)| selection(table, config)?.unpublished().between(since, None))
        .collect()
}
