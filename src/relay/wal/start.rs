//! From nothing to holding the slot: the first start, waiting as a standby, and the search for gaps.

use std::time::Duration;

use super::feed::Feed;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::metrics::{METRICS, Role};
use crate::postgres::reader::{Reader, Snapshot};
use crate::postgres::settings::Settings;
use crate::postgres::slot::{self, Slot, Walsender};
use crate::postgres::sql::Sql;
use crate::postgres::state::{self, Leader, Phase, Record};
use crate::postgres::stream::Stream;
use crate::postgres::{catalog, schema, server};
use crate::relay::delivery::Holder;
use crate::relay::delivery::cleanup::Cleanup;
use crate::relay::survey::{self, Survey};
use crate::relay::{Goal, Memory, gauges, tables};
use crate::source::{Backfill, Catalog, Source, Table};

const STANDBY_POLL: Duration = Duration::from_millis(250);
const SLOT_IN_USE: &str = "55006";

/// Both connections to one primary that is fit for walpost.
pub struct Primary {
    pub walsender: Walsender,
    pub sql: Sql,
}

/// The slot, held, with no gap behind it.
pub struct Hold {
    pub stream: Stream,
    pub holder: Holder,
    pub database: Settings,
    pub feed: Feed,
    pub leader: Leader,
    pub catalog: Catalog,
    pub source: Source,
    /// Sees the table as it was where a new slot begins.
    pub snapshot: Option<Reader>,
}

impl Primary {
    pub async fn connect(config: &Config) -> Result<Primary> {
        let walsender = Walsender::connect(config.database()?).await?;
        let sql = Sql::connect(&walsender.settings).await?;
        Ok(Primary { walsender, sql })
    }

    /// Reads the catalog, and fails if the settings do not fit the tables.
    pub async fn catalog(&self, config: &Config) -> Result<Catalog> {
        let catalog = catalog::read(&self.sql, &config.names).await?;
        survey::table_problems(&catalog, config).into_iter().next().map_or(Ok(catalog), Err)
    }

    /// Fails at the first thing that would stop the relay.
    async fn survey(&self, config: &Config, memory: &Memory) -> Result<Survey> {
        let survey = Survey::take(&self.sql, config).await?;
        if memory.has_record && survey.record.is_none() && !survey.is_polled {
            return Err(Error::gap(format!(
                "the record of slot {} is gone: this is another cluster, or the walpost schema \
                 was dropped",
                config.names.slot
            )));
        }
        if memory.has_record && survey.is_polled {
            return Err(Error::operator(
                "polling has taken over. Set WALPOST_SOURCE=poll, or start walpost again to go back to the log",
            ));
        }
        survey.require_no_workers(&self.sql, config).await?;
        survey.require_fit(config, &self.walsender.system_id).map(|()| survey)
    }

    /// Creates the state schema, and publishes the tables that `wanted` picks.
    pub async fn set_up(
        &self,
        config: &Config,
        catalog: &Catalog,
        wanted: impl Fn(&Table) -> bool,
    ) -> Result<Catalog> {
        let statements = schema::missing_state(&self.sql, false).await?
            + &schema::publishing(catalog, &[], wanted);
        let grants = tables::grants(config, &catalog.table_names());
        schema::apply(&self.sql, &statements, &grants).await?;
        self.catalog(config).await
    }

    pub async fn slot(&self, config: &Config) -> Result<Option<Slot>> {
        let slot = slot::read(&self.sql, &config.names.slot).await?;
        slot.as_ref().map(Slot::require_ours).transpose()?;
        Ok(slot)
    }
}

/// Returns `None` if another instance has reached the goal.
pub async fn take_slot(config: &Config, goal: Goal, memory: &mut Memory) -> Result<Option<Hold>> {
    let mut primary = Primary::connect(config).await?;
    memory.has_connected = true;
    let name = &config.names.slot;
    let mut announced = false;
    let snapshot = loop {
        server::read(&primary.sql).await?.require_safe()?;
        let slot = primary.slot(config).await?;
        slot.iter().for_each(gauges::show_slot);
        let holder = slot.and_then(|slot| slot.active_pid);
        if holder.is_none() && primary.walsender.try_lock(name).await? {
            let snapshot = prepare(&mut primary, config, memory).await?;
            primary.walsender.unlock().await?;
            match Stream::request(&mut primary.walsender, &config.names).await {
                Err(error) if error.is(SLOT_IN_USE) => {}
                outcome => break outcome.map(|()| snapshot)?,
            }
        }
        let record = state::read(&primary.sql, name).await?;
        memory.has_record |= record.as_ref().is_some_and(|record| !record.source.polled);
        if goal == Goal::Backfill && record.as_ref().is_some_and(|r| r.phase == Phase::Streaming) {
            return Ok(None);
        }
        if !std::mem::replace(&mut announced, true) {
            // A standby with bad settings should say so now, not when it is needed.
            primary.catalog(config).await?;
            tracing::info!("slot {name} is in use; waiting as a standby");
        }
        METRICS.set_role(Role::Standby);
        tokio::time::sleep(STANDBY_POLL).await;
    };
    let hold = lead(primary, config, memory, snapshot).await?;
    memory.has_record = true;
    Ok(Some(hold))
}

/// Under the lock: makes sure that there is a slot to read.
async fn prepare(
    primary: &mut Primary,
    config: &Config,
    memory: &Memory,
) -> Result<Option<Reader>> {
    let name = &config.names.slot;
    let survey = primary.survey(config, memory).await?;
    let backfills = survey.first_start_backfills(config);
    let Survey { slot, record, catalog, .. } = survey;
    if let Some(slot) = slot {
        if slot.failover == Some(false) && slot.active_pid.is_none() {
            primary.walsender.enable_failover(name).await?;
        }
        return Ok(None);
    }
    // Settings that only the server can judge must fail before a slot is made.
    Cleanup::<()>::open(config, &primary.walsender.settings, &catalog, None).await?;
    let source = record.map(|record| record.source);
    let is_new = |table: &Table| source.as_ref().is_none_or(|source| !source.knows(table));
    let catalog = primary.set_up(config, &catalog, is_new).await?;
    let source = match source {
        Some(source) => source.retarget(&catalog)?,
        None => Source {
            marked: backfills,
            ..catalog.accept(backfills.then(Backfill::default).as_ref())?
        },
    };
    state::reset(&primary.sql, name, &primary.walsender.system_id, &source, None).await?;
    let exported = primary.walsender.create_slot(name).await?;
    tracing::info!("created slot {name}");
    Ok(Some(Reader::open(&primary.walsender.settings, Snapshot::Exported(&exported)).await?))
}

/// Holding the slot, so that nobody can move it any more: checks it, and takes over the record.
async fn lead(
    primary: Primary,
    config: &Config,
    memory: &Memory,
    snapshot: Option<Reader>,
) -> Result<Hold> {
    let name = &config.names.slot;
    let Survey { slot, record, catalog, known_slots, .. } = primary.survey(config, memory).await?;
    crate::shard::absentees(name, &known_slots)
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let confirmed = slot.and_then(|slot| slot.confirmed_flush_lsn).ok_or_else(state::superseded)?;
    let system_id = &primary.walsender.system_id;
    match &record {
        None => {
            let source = catalog.accept(None)?;
            primary.set_up(config, &catalog, |_| false).await?;
            state::reset(&primary.sql, name, system_id, &source, Some(confirmed)).await?;
            tracing::info!("adopted slot {name} at {confirmed}, with no backfill");
        }
        Some(Record { phase: Phase::Creating, source, .. }) => {
            state::reset(&primary.sql, name, system_id, source, Some(confirmed)).await?;
        }
        Some(_) => {}
    }
    let is_new = |table: &Table| record.as_ref().is_some_and(|record| !record.source.knows(table));
    let catalog = match catalog.tables.iter().any(is_new) {
        true => primary.set_up(config, &catalog, is_new).await?,
        false => catalog,
    };

    let Primary { walsender, sql } = primary;
    let (leader, record) = Leader::claim(sql, name).await?;
    let mut source = record.source.retarget(&catalog)?;
    source.marked &= config.cleanup.is_on();
    let feed = Feed::new(&catalog, &mut source, config)?;
    if source != record.source {
        let kept = |oid| source.tables.iter().any(|table| table.oid == oid);
        for dropped in record.source.tables.iter().filter(|table| !kept(table.oid)) {
            tracing::warn!("{} has left WALPOST_TABLE; its events are not relayed", dropped.name);
        }
        leader.store_source(&source).await?;
    }
    Ok(Hold {
        holder: Holder {
            pid: walsender.pid,
            system_id: walsender.system_id.clone(),
            timeline: walsender.timeline,
            witness: record.witness,
            has_new_tables: source.needs_backfill(),
        },
        database: walsender.settings.clone(),
        stream: Stream::new(walsender),
        feed,
        leader,
        catalog,
        source,
        snapshot,
    })
}
