//! One look at the database, and everything in it that would stop the relay. `run` stops at the
//! first problem; `check` and `status` report them.

use super::tables;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::server::{self, Server};
use crate::postgres::slot::{self, Slot};
use crate::postgres::sql::Sql;
use crate::postgres::state::{self, Phase, Record};
use crate::postgres::{catalog, crew, schema};
use crate::shard;
use crate::source::{Catalog, Table};

pub struct Survey {
    pub server: Server,
    pub slot: Option<Slot>,
    /// That of a slot. The record of polling workers shows only in `is_polled`.
    pub record: Option<Record>,
    pub is_polled: bool,
    pub known_slots: Vec<String>,
    /// A slot under another name that was made for one of these tables.
    other_slot: Option<String>,
    pub catalog: Catalog,
}

impl Survey {
    pub async fn take(sql: &Sql, config: &Config) -> Result<Survey> {
        // The slot first: a working relay raises the witness before the slot, so this order never
        // shows the slot ahead.
        let slot = slot::read(sql, &config.names.slot).await?;
        let (server, record, sources, catalog) = tokio::try_join!(
            server::read(sql),
            state::read(sql, &config.names.slot),
            state::sources(sql),
            catalog::read(sql, &config.names)
        )?;
        let other_slot = sources.iter().find(|(slot, source)| {
            **slot != config.names.slot && catalog.tables.iter().any(|table| source.knows(table))
        });
        let other_slot = other_slot.map(|(slot, _)| slot.clone());
        let known_slots = sources.into_keys().collect();
        let is_polled = record.as_ref().is_some_and(|record| record.source.polled);
        Ok(Survey {
            server,
            slot,
            record: record.filter(|_| !is_polled),
            is_polled,
            known_slots,
            other_slot,
            catalog,
        })
    }

    pub fn require_fit(&self, config: &Config, system_id: &str) -> Result<()> {
        self.log_problems(config, Some(system_id)).into_iter().next().map_or(Ok(()), Err)
    }

    pub fn problems(&self, config: &Config, system_id: Option<&str>) -> Vec<Error> {
        match config.polling {
            Some(_) => self.polling_problems(config),
            None => self.log_problems(config, system_id),
        }
    }

    fn polling_problems(&self, config: &Config) -> Vec<Error> {
        let mut problems = table_problems(&self.catalog, config);
        if problems.is_empty() {
            problems.extend(
                self.catalog.tables.iter().filter_map(|table| tables::queue(table, config).err()),
            );
        }
        let name = &config.names.slot;
        problems.extend(self.require_no_other_slot(name).err());
        if self.record.as_ref().is_some_and(|record| !record.source.marked) {
            problems.push(Error::operator(format!(
                "the relay on slot {name} left published rows unmarked, and polling would send them \
                 again. With WALPOST_SOURCE=poll, run `walpost adopt` to mark them and remove the \
                 slot, or `walpost recover` to have them sent again"
            )));
        } else if self.slot.is_some() {
            problems.push(Error::operator(format!(
                "slot {name} would keep the log for ever, since polling does not read it. With \
                 WALPOST_SOURCE=poll, run `walpost adopt` to publish what it holds and remove it, \
                 or `walpost drop`"
            )));
        } else if !config.backfill && !self.has_run() {
            problems.push(Error::operator(
                "WALPOST_BACKFILL is false, but polling publishes every NEW row. Run `walpost \
                 adopt` to mark those that are there now",
            ));
        }
        problems
    }

    /// Polling needs no slot, so its name is easily dropped from the settings.
    pub fn require_no_other_slot(&self, name: &str) -> Result<()> {
        shard::require_one_split(name, &self.known_slots)?;
        match self.other_slot.as_ref().filter(|_| !self.is_polled) {
            None => Ok(()),
            Some(other) => Err(Error::operator(format!(
                "slot {other} relays these tables, and would keep the log for ever. With \
                 WALPOST_SLOT={other} and WALPOST_SOURCE=poll, run `walpost adopt`, and keep that name"
            ))),
        }
    }

    pub async fn require_no_workers(&self, sql: &Sql, config: &Config) -> Result<()> {
        if self.is_polled { crew::require_stopped(sql, &config.names.slot).await } else { Ok(()) }
    }

    pub fn has_run(&self) -> bool {
        self.record.is_some() || self.is_polled
    }

    /// After polling, unmarked rows are owed whatever the setting says.
    pub fn first_start_backfills(&self, config: &Config) -> bool {
        config.backfill || self.is_polled
    }

    pub fn log_problems(&self, config: &Config, system_id: Option<&str>) -> Vec<Error> {
        let mut problems = self.server.problems();
        problems.extend(shard::require_one_split(&config.names.slot, &self.known_slots).err());
        problems.extend(self.require_unbroken_slot(&config.names.slot, system_id).err());
        if let Some(gap) =
            self.record.as_ref().and_then(|r| r.source.require_no_gap(&self.catalog).err())
        {
            problems.push(gap);
            return problems;
        }
        problems.extend(table_problems(&self.catalog, config));
        for table in self.catalog.tables.iter().filter(|table| table.storage_defect().is_none()) {
            let Some(publication) = &self.catalog.publication else { continue };
            let will_be_added =
                publication.ours && table.memberships.is_empty() && !self.is_adoption();
            let defect = table
                .defect(&self.catalog.publication_name, publication)
                .filter(|_| !will_be_added);
            problems.extend(defect.map(Error::would_lose));
        }
        if self.is_adoption() && self.catalog.publication.is_none() {
            problems.push(self.catalog.no_publication());
        }
        for table in self.catalog.tables.iter().filter(|table| self.owes_backfill(table, config)) {
            let unreadable = tables::plan(table, &config.routing)
                .ok()
                .and(tables::selection(table, config).err());
            // Before a first start, one trip to the DBA should do.
            problems.extend(unreadable.map(|error| {
                if self.record.is_none() { error.with_sql(self.set_up_sql(config)) } else { error }
            }));
        }
        problems
    }

    /// Everything that a first start would create, and the grants to go with it.
    pub fn set_up_sql(&self, config: &Config) -> String {
        let state = if self.has_run() { "" } else { schema::STATE };
        let source = match config.polling {
            Some(_) => schema::WORKERS.to_owned(),
            None => schema::publishing(&self.catalog, &[], |_| true),
        };
        state.to_owned() + &source + &tables::grants(config, &self.catalog.table_names())
    }

    fn is_adoption(&self) -> bool {
        self.slot.is_some() && self.record.is_none()
    }

    fn owes_backfill(&self, table: &Table, config: &Config) -> bool {
        match &self.record {
            None => self.first_start_backfills(config) && self.slot.is_none(),
            Some(record) => {
                let known = record.source.tables.iter().find(|known| known.oid == table.oid);
                known.is_none_or(|known| known.backfill.is_some())
            }
        }
    }

    fn require_unbroken_slot(&self, name: &str, system_id: Option<&str>) -> Result<()> {
        if let Some(slot) = &self.slot {
            slot.require_ours()?;
            slot.require_valid()?;
        }
        let Some(record) = &self.record else { return Ok(()) };
        if let Some(now) = system_id.filter(|now| *now != record.system_id) {
            return Err(Error::gap(format!(
                "the walpost schema was made on another cluster (system identifier {}, now {now})",
                record.system_id
            )));
        }
        match self.slot.as_ref().map(|slot| slot.confirmed_flush_lsn.unwrap_or_default()) {
            _ if record.phase == Phase::Creating => Ok(()),
            None => Err(Error::gap(format!("slot {name} is gone"))),
            Some(confirmed) if confirmed > record.witness => Err(Error::gap(format!(
                "slot {name} is at {confirmed}, past {} where walpost left it, so someone else \
                 advanced or recreated it",
                record.witness
            ))),
            Some(_) => Ok(()),
        }
    }
}

/// Where the tables do not fit the settings, or cannot be relayed at all.
pub fn table_problems(catalog: &Catalog, config: &Config) -> Vec<Error> {
    let mut problems = Vec::from_iter(catalog.require_tables().err());
    if catalog.table_names().is_empty() && !config.names.reads_messages {
        let patterns = config.names.tables.join(",");
        problems.push(Error::settings(format!("no table matches WALPOST_TABLE ({patterns})")));
    }
    for table in &catalog.tables {
        problems.extend(tables::plan(table, &config.routing).err());
        problems.extend(
            table.storage_defect().filter(|_| config.polling.is_none()).map(Error::would_lose),
        );
    }
    problems
}
