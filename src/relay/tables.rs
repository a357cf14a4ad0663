//! The configured tables, with the plan by which each one's rows are read.

use std::collections::HashMap;
use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, Kind, Result};
use crate::postgres::reader::Selection;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::Tuple;
use crate::route::{self, Event, Plan};
use crate::row::Relation;
use crate::source::{Catalog, Source, Table};

/// The plan for reading `table` directly, which gives what the stream would give.
pub fn plan(table: &Table, routing: &route::Settings) -> Result<Arc<Plan>> {
    let hidden = |name: &str| table.unpublished_columns.iter().any(|column| column == name);
    if let Some(column) =
        Plan::new(routing, table.relation.clone())?.columns_used().find(|c| hidden(c))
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

pub fn selection(table: &Table, config: &Config) -> Result<Selection> {
    if !table.readable {
        return Err(Error::operator(format!(
            "this role may not read {name}. Have a DBA run: GRANT SELECT ON {name} TO {}",
            postgres_protocol::escape::escape_identifier(&config.database()?.user),
            name = table.name,
        )));
    }
    Selection::all(plan(table, &config.routing)?, &config.reading)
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

/// Turns the stream's inserts into events.
pub struct Feed {
    tables: Vec<(Table, route::Settings)>,
    /// `None` for a relation that is published but not relayed.
    plans: HashMap<u32, Option<Arc<Plan>>>,
}

impl Feed {
    /// Also notes in `source`, which lists the same tables, which of them have a key.
    pub fn new(catalog: &Catalog, source: &mut Source, routing: &route::Settings) -> Result<Feed> {
        let mut tables = Vec::new();
        for (table, known) in catalog.tables.iter().zip(&mut source.tables) {
            let mut routing = routing.clone();
            routing.key.required |= known.keyed;
            let plan = plan(table, &routing).map_err(|error| error.with_kind(Kind::Operator))?;
            (routing.key.required, known.keyed) = (plan.has_key(), plan.has_key());
            if !known.keyed {
                tracing::warn!(
                    "{} has no key column, so its records have no key and no order. Name one in \
                     WALPOST_COLUMN_KEY",
                    table.name
                );
            }
            tables.push((table.clone(), routing));
        }
        Ok(Feed { tables, plans: HashMap::new() })
    }

    pub fn describe(&mut self, oid: u32, mut relation: Relation) -> Result<()> {
        // After `recover`, the slot may still hold rows of a dropped table of the same name.
        let is_it = |table: &Table| {
            table.oid == oid
                || (table.relation.schema == relation.schema
                    && table.relation.name == relation.name)
        };
        let Some((table, routing)) = self.tables.iter().find(|(table, _)| is_it(table)) else {
            self.plans.insert(oid, None);
            return Ok(());
        };
        for column in &mut relation.columns {
            column.type_oid = *table.domains.get(&column.type_oid).unwrap_or(&column.type_oid);
        }
        let plan = Plan::new(routing, relation).map_err(|error| {
            let advice = "the slot holds rows that do not fit the settings (if a column was \
                          renamed, give both names, as in new,old)";
            error.context(advice).with_kind(Kind::Operator)
        })?;
        self.plans.insert(oid, Some(Arc::new(plan)));
        Ok(())
    }

    pub fn event(&self, oid: u32, tuple: Tuple) -> Result<Option<Event>> {
        let plan = self.plans.get(&oid).ok_or(Malformed("an insert into an unknown table"))?;
        let Some(plan) = plan else { return Ok(None) };
        Ok(Some(Event { row: tuple.into_row(plan.relation.columns.len())?, plan: plan.clone() }))
    }
}
