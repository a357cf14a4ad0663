//! Turns what the stream carries into events.

use std::collections::HashMap;
use std::sync::Arc;

use crate::config::Config;
use crate::error::{Kind, Result};
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{LogicalMessage, Tuple};
use crate::relay::tables;
use crate::route::message::Messages;
use crate::route::{self, Event, Plan};
use crate::row::Relation;
use crate::source::{Catalog, Source, Table};

pub struct Feed {
    tables: Vec<(Table, Arc<route::Settings>)>,
    /// `None` for a relation that is published but not relayed.
    plans: HashMap<u32, Option<Arc<Plan>>>,
    messages: Messages,
}

impl Feed {
    /// Also notes in `source`, which lists the same tables, which of them have a key.
    pub fn new(catalog: &Catalog, source: &mut Source, config: &Config) -> Result<Feed> {
        let mut tables = Vec::new();
        for (table, known) in catalog.tables.iter().zip(&mut source.tables) {
            let requiring_key = |required| {
                let mut routing = (*config.routing).clone();
                routing.columns.key.required |= required && !routing.columns.key.names.is_empty();
                Arc::new(routing)
            };
            let plan = tables::plan(table, &requiring_key(known.keyed));
            known.keyed =
                plan.map_err(|error| error.with_kind(Kind::Operator))?.key_column().is_some();
            if !known.keyed {
                tracing::warn!(
                    "{} has no key column, so its records have no key and no order. Name one in \
                     WALPOST_COLUMN_KEY",
                    table.name
                );
            }
            tables.push((table.clone(), requiring_key(known.keyed)));
        }
        let messages = Messages::new(&config.message_prefixes, &config.routing);
        Ok(Feed { tables, plans: HashMap::new(), messages })
    }

    /// By name too: after `recover`, the slot may hold rows of a dropped table of that name. And
    /// by partition, for rows from before the publication gave them under the parent's name.
    fn table_of(&self, oid: u32, relation: &Relation) -> Option<&(Table, Arc<route::Settings>)> {
        self.tables.iter().find(|(table, _)| {
            table.oid == oid
                || (table.relation.schema == relation.schema
                    && table.relation.name == relation.name)
                || table.leaves.iter().any(|leaf| leaf.identity.oid == oid)
        })
    }

    /// Whether the catalog should be read before [`Feed::describe`], because a relayed table has
    /// changed. The stream says nothing of nullability, defaults or custom types.
    pub fn is_news(&self, oid: u32, relation: &Relation) -> bool {
        let has_grown = |table: &Table| {
            relation.columns.iter().any(|c| table.relation.position(&c.name).is_none())
        };
        self.table_of(oid, relation)
            .is_some_and(|(table, _)| self.plans.contains_key(&oid) || has_grown(table))
    }

    pub fn refresh(&mut self, catalog: Catalog) {
        for now in catalog.tables {
            if let Some((table, _)) = self.tables.iter_mut().find(|(table, _)| table.oid == now.oid)
            {
                *table = now;
            }
        }
    }

    pub fn describe(&mut self, oid: u32, mut relation: Relation) -> Result<()> {
        let Some((table, routing)) = self.table_of(oid, &relation) else {
            self.plans.insert(oid, None);
            return Ok(());
        };
        relation.table_oid = Some(table.oid);
        for column in &mut relation.columns {
            let mut known = table.relation.columns.iter();
            if let Some(known) =
                known.find(|known| known.name == column.name && known.type_oid == column.type_oid)
            {
                let modifier = if column.modifier >= 0 { column.modifier } else { known.modifier };
                column.clone_from(known);
                column.modifier = modifier;
            }
        }
        let plan = Plan::new(routing, relation).map_err(|error| {
            let advice = "the slot holds rows that do not fit the settings (if a column was \
                          renamed, give both names, as in new,old)";
            error.context(advice).with_kind(Kind::Operator)
        })?;
        self.plans.insert(oid, Some(Arc::new(plan)));
        Ok(())
    }

    pub fn insert(&self, oid: u32, tuple: Tuple) -> Result<Option<Event>> {
        let plan = self.plans.get(&oid).ok_or(Malformed("an insert into an unknown table"))?;
        let Some(plan) = plan else { return Ok(None) };
        Ok(Some(Event { row: tuple.into_row(plan.relation.columns.len())?, plan: plan.clone() }))
    }

    pub fn message(&mut self, message: &LogicalMessage) -> Option<Event> {
        self.messages.event(
            &message.prefix,
            &message.content,
            message.transactional,
            message.position,
        )
    }
}
