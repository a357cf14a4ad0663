//! The once-a-second look at the database that comes before every confirmation.

use std::rc::Rc;
use std::time::Duration;

use crate::backoff::Throttle;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::postgres::catalog::{self, Names};
use crate::postgres::state::{self, Activity, Leader};
use crate::postgres::{server, slot};
use crate::source::{Source, Unseen};

const STANDBY_POLL: Duration = Duration::from_millis(50);
const STANDBY_PATIENCE: Duration = Duration::from_secs(5);

pub struct Inspection {
    pub leader: Rc<Leader>,
    pub names: Names,
    pub walsender_pid: i32,
    pub source: Source,
    pub witness: Option<Lsn>,
    pub confirm: Option<Lsn>,
}

pub struct Findings {
    pub source: Source,
    /// If there are any, `source` has not been stored.
    pub unseen: Vec<Unseen>,
    pub activity: Activity,
    pub flushed: Lsn,
    pub failover_warning: Option<&'static str>,
    pub witness: Option<Lsn>,
    pub confirm: Option<Lsn>,
}

impl Inspection {
    /// The positions were received before the catalog is read here, so no change to the
    /// publication can lie before them unnoticed.
    pub async fn run(self) -> Result<Findings> {
        let (leader, sql) = (&self.leader, &self.leader.sql);
        let activity = leader.activity().await?;
        let (catalog, server, slot) = tokio::try_join!(
            catalog::read(sql, &self.names),
            server::read(sql),
            slot::read(sql, &self.names.slot),
        )?;
        slot.iter().for_each(crate::relay::gauges::show_slot);
        server.require_safe()?;
        if let Some(table) = catalog.tables.iter().find(|table| !self.source.knows(table)) {
            self.source.require_no_gap(&catalog)?;
            // Its rows were passed over, and are not confirmed. A new session takes it in.
            return Err(Error::outage(format!("table {} now matches WALPOST_TABLE", table.name)));
        }
        let (source, unseen) = self.source.follow(&catalog)?;
        if slot.is_none_or(|slot| slot.active_pid != Some(self.walsender_pid)) {
            return Err(state::superseded());
        }
        if unseen.is_empty() && source.tables != self.source.tables {
            leader.store_source(&source).await?;
        }
        if let Some(position) = self.witness {
            leader
                .raise_witness(
                    position,
                    if unseen.is_empty() { &source.horizon } else { &self.source.horizon },
                )
                .await?;
        }
        if self.confirm.is_some() && server.standbys_flushed.is_some() {
            await_standbys(leader).await?;
        }
        Ok(Findings {
            source,
            unseen,
            activity,
            flushed: server.flushed,
            failover_warning: server.failover_warning(),
            witness: self.witness,
            confirm: self.confirm,
        })
    }
}

/// State is written later in the log than the position that it protects, so a promoted standby
/// could have the moved slot and lack the state. This waits as the walsender would before it sent
/// those writes, without needing the stream to get through a backlog first.
async fn await_standbys(leader: &Leader) -> Result<()> {
    let started = tokio::time::Instant::now();
    let mut complaints = Throttle::default();
    let mut server = server::read(&leader.sql).await?;
    let written = server.flushed;
    while server.standbys_flushed.is_some_and(|flushed| flushed < written) {
        if started.elapsed() >= STANDBY_PATIENCE && complaints.allows() {
            tracing::warn!("events wait for a standby that synchronized_standby_slots names");
        }
        tokio::time::sleep(STANDBY_POLL).await;
        server = server::read(&leader.sql).await?;
    }
    Ok(())
}
