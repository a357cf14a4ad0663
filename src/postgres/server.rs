//! The server's settings and standbys, as far as they bear on the promise.

use serde::Deserialize;

use super::sql::Sql;
use crate::error::{Error, Result};
use crate::lsn::Lsn;

#[derive(Debug, Deserialize)]
pub struct Server {
    pub flushed: Lsn,
    wal_level: String,
    synchronous_standby_names: String,
    application_name: String,
    has_standby: bool,
    /// Absent before Postgres 17.
    synchronized_standby_slots: Option<String>,
    /// How far every standby in `synchronized_standby_slots` has flushed, if it names any.
    pub standbys_flushed: Option<Lsn>,
}

pub async fn read(sql: &Sql) -> Result<Server> {
    let query = r#"
        SELECT json_build_object(
            'flushed', pg_current_wal_flush_lsn(),
            'wal_level', current_setting('wal_level'),
            'synchronous_standby_names', current_setting('synchronous_standby_names'),
            'application_name', current_setting('application_name'),
            'has_standby', EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
                OR EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid)
                           WHERE datid IS NULL),
            'synchronized_standby_slots', wanted,
            'standbys_flushed', (
                SELECT min(coalesce(restart_lsn, '0/0'))
                FROM unnest(string_to_array(wanted, ',')) AS name
                LEFT JOIN pg_replication_slots ON slot_name = lower(btrim(name, ' "'))))
        FROM current_setting('synchronized_standby_slots', true) AS wanted"#;
    sql.json(query, &[]).await?.ok_or_else(|| Error::other("Postgres returned no settings"))
}

/// What the server and the role leave room for.
#[derive(Debug, Deserialize)]
pub struct Room {
    pub free_slots: i64,
    pub free_senders: i64,
    pub caps_wal: bool,
    pub read_only: bool,
    pub may_create: bool,
    pub may_extend_state: bool,
    pub may_write_state: bool,
}

pub async fn room(sql: &Sql) -> Result<Room> {
    let query = "
        SELECT json_build_object(
            'free_slots', current_setting('max_replication_slots')::int
                - (SELECT count(*) FROM pg_replication_slots),
            'free_senders', current_setting('max_wal_senders')::int
                - (SELECT count(*) FROM pg_stat_replication),
            'caps_wal', current_setting('max_slot_wal_keep_size') <> '-1',
            'read_only', current_setting('transaction_read_only')::bool,
            'may_create', has_database_privilege(current_database(), 'CREATE'),
            'may_extend_state', has_schema_privilege(to_regnamespace('walpost'), 'CREATE') IS TRUE,
            'may_write_state', NOT EXISTS (
                SELECT FROM pg_class c, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS p
                WHERE relnamespace = to_regnamespace('walpost') AND relkind = 'r'
                    AND NOT has_table_privilege(c.oid, p)))";
    sql.json(query, &[]).await?.ok_or_else(|| Error::other("Postgres returned no settings"))
}

/// The client that holds a slot. Another role's position and address are hidden.
#[derive(Debug, Deserialize, serde::Serialize)]
pub struct Holder {
    pub pid: i32,
    pub application_name: String,
    pub client_addr: Option<String>,
    pub backend_start: Option<String>,
    /// How far walpost has delivered.
    #[serde(skip_serializing)]
    pub replay_lsn: Option<Lsn>,
}

pub async fn holder(sql: &Sql, pid: Option<i32>) -> Result<Option<Holder>> {
    sql.json("SELECT to_json(r) FROM pg_stat_replication r WHERE pid = $1", &[&pid]).await
}

pub fn needs_logical_wal(wal_level: &str) -> Error {
    Error::operator(format!(
        "wal_level is {wal_level}, and walpost needs logical. Run ALTER SYSTEM SET wal_level = \
         logical and restart Postgres; max_wal_senders must be above 0"
    ))
}

impl Server {
    pub fn require_safe(&self) -> Result<()> {
        self.problems().into_iter().next().map_or(Ok(()), Err)
    }

    pub fn problems(&self) -> Vec<Error> {
        let mut problems = Vec::new();
        if self.wal_level != "logical" {
            problems.push(needs_logical_wal(&self.wal_level));
        }
        if names_standby(&self.synchronous_standby_names, &self.application_name) {
            problems.push(Error::operator(format!(
                "synchronous_standby_names is '{}', which matches walpost, so commits would wait \
                 for Kafka and count on a copy that is no standby. List the real standbys by name",
                self.synchronous_standby_names
            )));
        }
        problems
    }

    pub fn failover_warning(&self) -> Option<&'static str> {
        match self.synchronized_standby_slots.as_deref() {
            _ if !self.has_standby => None,
            None => Some(
                "this server has a standby, and before Postgres 17 a slot does not follow a \
                 failover: afterwards walpost will report a gap, and may have published events \
                 that the standby never got",
            ),
            Some("") => Some(
                "this server has a standby, but synchronized_standby_slots is empty, so walpost \
                 may publish events that a failover then loses. Set it to the standby's slot",
            ),
            Some(_) => None,
        }
    }
}

/// Whether a list such as `ANY 2 (a, "B c", *)` would choose a client of this name.
fn names_standby(setting: &str, name: &str) -> bool {
    let matches = |word: &str| word == "*" || word.eq_ignore_ascii_case(name);
    setting.split('"').enumerate().any(|(at, piece)| match at % 2 {
        0 => piece.split([',', '(', ')', ' ', '\t', '\n']).any(matches),
        _ => matches(piece),
    })
}

#[cfg(test)]
mod tests {
    use super::names_standby;

    #[test]
    fn finds_wildcards_and_its_own_name() {
        for setting in ["*", "ANY 1 (*)", "a,WalPost", "FIRST 2(a, \"walpost\")", "\"*\""] {
            assert!(names_standby(setting, "walpost"), "{setting}");
        }
        for setting in ["", "a, b", "ANY 1 (walpost2, \"my walpost\")"] {
            assert!(!names_standby(setting, "walpost"), "{setting}");
        }
    }
}
