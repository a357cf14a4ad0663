//! The replication slot, and the connection that can make and read it.

use std::time::Duration;

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::connect::{self, within};
use super::link::value;
use super::login::Purpose;
use super::settings::Settings;
use super::sql::Sql;
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::lsn::Lsn;

#[derive(Debug, Deserialize)]
pub struct Slot {
    pub slot_name: String,
    plugin: Option<String>,
    database: Option<String>,
    current_database: String,
    pub active_pid: Option<i32>,
    pub confirmed_flush_lsn: Option<Lsn>,
    restart_lsn: Option<Lsn>,
    flushed: Lsn,
    /// How much more log it may keep. `None` if there is no cap.
    pub safe_wal_size: Option<i64>,
    wal_status: Option<String>,
    invalidation_reason: Option<String>,
    /// Absent before Postgres 17.
    pub failover: Option<bool>,
}

pub async fn read(sql: &Sql, name: &str) -> Result<Option<Slot>> {
    let query = "SELECT to_json(s) FROM (
        SELECT *, current_database(), pg_current_wal_flush_lsn() AS flushed
        FROM pg_replication_slots WHERE slot_name = $1::text) s";
    sql.json(query, &[&name]).await
}

impl Slot {
    pub fn require_ours(&self) -> Result<()> {
        let name = &self.slot_name;
        match (self.plugin.as_deref(), &self.database) {
            (Some("pgoutput"), Some(database)) if *database == self.current_database => Ok(()),
            (Some("pgoutput"), Some(database)) => Err(Error::settings(format!(
                "slot {name} belongs to database {database}. Choose another name in WALPOST_SLOT"
            ))),
            (plugin, _) => Err(Error::settings(format!(
                "slot {name} is a {} slot, and walpost reads only pgoutput. Choose another name \
                 in WALPOST_SLOT. To take over from its reader: run `walpost adopt` under the new \
                 name, let the reader catch up, stop it, drop its slot, and start walpost",
                plugin.unwrap_or("physical")
            ))),
        }
    }

    pub fn lag_bytes(&self) -> u64 {
        self.confirmed_flush_lsn.map_or(0, |at| self.flushed.bytes_since(at))
    }

    pub fn retained_bytes(&self) -> u64 {
        self.restart_lsn.map_or(0, |at| self.flushed.bytes_since(at))
    }

    pub fn is_invalidated(&self) -> bool {
        self.wal_status.as_deref() == Some("lost") || self.invalidation_reason.is_some()
    }

    pub fn require_valid(&self) -> Result<()> {
        if !self.is_invalidated() {
            return Ok(());
        }
        let reason = match self.invalidation_reason.as_deref() {
            None | Some("wal_removed") => "it fell behind by more than max_slot_wal_keep_size",
            Some(reason) => reason,
        };
        Err(Error::gap(format!("Postgres invalidated slot {} ({reason})", self.slot_name)))
    }
}

/// A replication connection that is not streaming yet.
pub struct Walsender {
    pub wire: Wire,
    pub system_id: String,
    pub timeline: u32,
    pub pid: i32,
    pub settings: Settings,
}

impl Walsender {
    /// Its `settings` name only the host that it reached.
    pub async fn connect(settings: &Settings) -> Result<Walsender> {
        let mut direct = settings.clone();
        direct.pooled = false;
        let (mut wire, settings) = connect::connect(&direct, Purpose::Replication).await?;
        let identity =
            match within(settings.silence_deadline(), wire.query("IDENTIFY_SYSTEM")).await {
                // Some poolers drop the `replication` parameter, which makes this a syntax error.
                Err(error) if error.is("42601") => return Err(connect::pooler()),
                other => other?,
            };
        let (system_id, timeline) = (value(identity.first(), 0)?, value(identity.first(), 1)?);
        let pid =
            within(settings.silence_deadline(), wire.query("SELECT pg_backend_pid()")).await?;
        Ok(Walsender { wire, system_id, timeline, pid: value(pid.first(), 0)?, settings })
    }

    /// Takes the lock under which a slot and its record are made or removed. The server frees it
    /// if this process freezes.
    pub async fn try_lock(&mut self, slot: &str) -> Result<bool> {
        let query = format!(
            "SELECT set_config('idle_session_timeout', '{}', false), \
             pg_try_advisory_lock(hashtext('walpost'), hashtext('{slot}'))",
            self.settings.timeout.as_millis()
        );
        Ok(within(self.deadline(), self.wire.query_text(&query, 1)).await? == "t")
    }

    pub async fn unlock(&mut self) -> Result<()> {
        self.run("SELECT pg_advisory_unlock_all(), set_config('idle_session_timeout', '0', false)")
            .await
    }

    /// Returns the name of a snapshot that sees exactly what the slot will not send. It lasts
    /// until the next command.
    pub async fn create_slot(&mut self, slot: &str) -> Result<String> {
        let options = if self.wire.version >= 17 {
            "(SNAPSHOT 'export', FAILOVER)"
        } else {
            "EXPORT_SNAPSHOT"
        };
        let command = format!(
            "CREATE_REPLICATION_SLOT {} LOGICAL pgoutput {options}",
            escape_identifier(slot)
        );
        let report = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            tracing::info!("creating slot {slot} waits for open write transactions to end");
            std::future::pending().await
        };
        tokio::select! {
            created = self.wire.query_text(&command, 2) => created.map_err(|error| {
                if error.is("53400") {
                    error.context("raise max_replication_slots, or drop a slot that is not used")
                } else {
                    error
                }
            }),
            never = report => never,
        }
    }

    /// One that ends with this connection.
    pub async fn create_temporary_slot(&mut self, slot: &str) -> Result<()> {
        let slot = escape_identifier(slot);
        self.wire
            .query(&format!(
                "CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT"
            ))
            .await
            .map(drop)
    }

    pub async fn enable_failover(&mut self, slot: &str) -> Result<()> {
        self.run(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER)", escape_identifier(slot))).await
    }

    pub async fn drop_slot(&mut self, slot: &str) -> Result<()> {
        self.run(&format!("DROP_REPLICATION_SLOT {} WAIT", escape_identifier(slot))).await
    }

    async fn run(&mut self, command: &str) -> Result<()> {
        within(self.deadline(), self.wire.query(command)).await.map(drop)
    }

    fn deadline(&self) -> Duration {
        self.settings.silence_deadline()
    }
}
