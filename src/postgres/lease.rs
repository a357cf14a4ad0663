//! The statements by which workers lease an outbox's rows.
//!
//! Order rests on one rule: a worker is given a row only if each earlier row of its key is published,
//! or comes before it among that worker's own. Whoever sends a key therefore starts at or before its
//! first unpublished row, also after a lease has expired while its owner still sends.

use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::cleanup::Outbox;
use super::reader::{self, Columns};
use crate::error::{Error, Result};
use crate::route::Plan;
use crate::source::Table;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub lease: Duration,
    pub batch: usize,
    pub interval: Duration,
}

/// Who claims, and which keys.
pub struct Claimant<'a> {
    pub owner: &'a str,
    /// This worker's number, and how many divide the keys.
    pub share: (usize, usize),
    pub slot: &'a str,
    /// Only the worker with the record's epoch knows the parked keys.
    pub epoch: i64,
}

#[derive(Clone)]
pub struct Queue {
    pub plan: Arc<Plan>,
    pub outbox: Outbox,
    status: String,
    owner: String,
    until: String,
    key: String,
    order: Option<String>,
    /// The SQL for an index that the claim lacks.
    missing_index: Option<String>,
}

impl Queue {
    pub fn new(table: &Table, plan: Arc<Plan>, outbox: Outbox, columns: &Columns) -> Result<Queue> {
        let (Some(status), Some((owner, until))) = (outbox.status.clone(), outbox.lease.clone())
        else {
            return Err(Error::settings(format!(
                "polling needs the columns status, lease_owner and lease_until in {}, as in \
                 `walpost init --print-sql`. Add them, or name yours in WALPOST_COLUMN_STATUS, \
                 WALPOST_COLUMN_LEASE_OWNER and WALPOST_COLUMN_LEASE_UNTIL",
                table.name
            )));
        };
        let deadline = &table.relation.columns[columns.lease_until.require(&table.relation)?];
        if deadline.type_name != "timestamptz" || (0..6).contains(&deadline.modifier) {
            return Err(Error::settings(format!(
                "leases need a deadline with microseconds. Run: ALTER TABLE {} ALTER {until} TYPE timestamptz",
                table.name
            )));
        }
        let order = columns.order(&plan)?;
        let indexes =
            order.map(|column| (column, "NEW")).into_iter().chain([(&*deadline.name, "LEASED")]);
        let create = |(column, state): (&str, &str)| {
            let column = escape_identifier(column);
            format!(
                "CREATE INDEX CONCURRENTLY ON {} ({column}) WHERE {status} = '{state}'",
                table.name
            )
        };
        let missing_index =
            indexes.into_iter().find(|(column, _)| !table.has_index(column, true)).map(create);
        Ok(Queue {
            missing_index,
            order: order.map(escape_identifier),
            key: plan.key_column().map_or("NULL::text".to_owned(), escape_identifier),
            plan,
            outbox,
            status,
            owner,
            until,
        })
    }

    pub fn slowness(&self) -> Option<String> {
        Some(format!("each claim reads the whole backlog. Run: {}", self.missing_index.as_ref()?))
    }

    /// Returns how many rows were leased, and the time after which their deadlines lie.
    pub fn claim(&self, claimant: &Claimant<'_>, settings: &Settings) -> String {
        let Queue { status, owner, until, key, outbox: Outbox { name: table, .. }, .. } = self;
        let Claimant { share: (rank, workers), epoch, .. } = claimant;
        let (me, slot) = (escape_literal(claimant.owner), escape_literal(claimant.slot));
        let (batch, seconds) = (settings.batch, settings.lease.as_secs_f64());
        // Looking no further keeps a claim cheap when a busy key is someone else's.
        let window = batch * workers;
        let place = self.order.as_deref().unwrap_or("ctid");
        // An index gives equal values in physical order by itself, without sorting them all.
        let ties = if self.missing_index.is_some() { ", tableoid, ctid" } else { "" };
        let rows = format!(
            "SELECT tableoid, ctid, {key} AS key, {place} AS place, {until} AS until FROM {table}"
        );
        let is_mine = match workers {
            1 => "true".to_owned(),
            _ => format!("abs(hashtext(coalesce(key::text, ctid::text)) % {workers}) = {rank}"),
        };
        format!(
            "WITH waiting AS MATERIALIZED (
                ({rows} WHERE {status} = 'NEW' ORDER BY {place}{ties} LIMIT {window})
                UNION ALL {rows} WHERE {status} = 'LEASED' AND {until} <= now()
                UNION ALL {rows} WHERE {status} = 'LEASED' AND {until} IS NULL
            ), expired AS (
                -- They go together, since only their old deadlines order those whose times are equal.
                SELECT least(count(until), 100000) FROM waiting
            ), held AS MATERIALIZED (
                SELECT {key} AS key FROM {table}
                WHERE {status} = 'LEASED' AND {until} > now() AND {until} < 'infinity'
                    AND {owner} IS DISTINCT FROM {me} AND {key} IS NOT NULL
            ), free AS MATERIALIZED (
                SELECT *, row_number() OVER () AS number
                FROM (SELECT * FROM waiting ORDER BY place, until, tableoid, ctid
                      LIMIT {window} + (TABLE expired)) head
                WHERE {is_mine} AND (key NOT IN (TABLE held)) IS NOT FALSE
                    AND (NOT EXISTS (SELECT FROM walpost.parked WHERE slot = {slot})
                         OR EXISTS (SELECT FROM walpost.relay WHERE slot = {slot} AND epoch = {epoch}))
                LIMIT {batch} + (TABLE expired)
            ), tried AS MATERIALIZED (
                SELECT free.*, coalesce(free.ctid = (
                    SELECT t.ctid FROM {table} t WHERE t.ctid = free.ctid AND t.tableoid = free.tableoid
                    FOR UPDATE SKIP LOCKED), false) AS locked
                FROM free
            ), leased AS (
                -- A microsecond for each row keeps the order, which an update takes from physical order.
                UPDATE {table} t SET {status} = 'LEASED', {owner} = {me},
                    {until} = now() + interval '{seconds} s' + tried.number * interval '1 microsecond'
                FROM tried WHERE t.ctid = tried.ctid AND t.tableoid = tried.tableoid AND tried.locked
                    AND (tried.key NOT IN (SELECT key FROM tried WHERE NOT locked)) IS NOT FALSE
                RETURNING 1
            ) SELECT count(*), now() + interval '{seconds} s' FROM leased;"
        )
    }

    /// The rows of one claim, in order; or none, if another worker may have taken some since.
    pub fn read(&self, me: &str, deadline: &str) -> String {
        let Queue { status, owner, until, .. } = self;
        let (me, deadline) = (escape_literal(me), escape_literal(deadline));
        format!(
            "{} FROM {} WHERE {status} = 'LEASED' AND {owner} = {me} AND {until} > {deadline} \
             AND {until} < 'infinity' AND (SELECT clock_timestamp() < {deadline}) ORDER BY {until}",
            reader::select_list(&self.plan),
            self.outbox.name,
        )
    }

    /// Ends a worker's leases early, keeping their order.
    pub fn release(&self, me: &str, settings: &Settings) -> String {
        let Queue { status, owner, until, .. } = self;
        format!(
            "UPDATE {} SET {until} = {until} - interval '{} s' \
             WHERE {status} = 'LEASED' AND {until} > now() AND {owner} = {};",
            self.outbox.name,
            settings.lease.as_secs() + 2,
            escape_literal(me),
        )
    }

    /// Lets workers claim the rows that were set aside. Any that are still parked go aside again.
    pub fn reclaim(&self) -> String {
        let Queue { status, until, outbox: Outbox { name: table, .. }, .. } = self;
        format!(
            "UPDATE {table} SET {until} = NULL WHERE {status} = 'LEASED' AND {until} = 'infinity'"
        )
    }

    /// A status that no claim would ever take, from a sample of the table.
    pub fn foreign_status(&self) -> String {
        format!(
            "SELECT status FROM (SELECT {}::text AS status FROM {} LIMIT 1000) sample \
             WHERE (status IN ('NEW', 'LEASED', 'PUBLISHED')) IS NOT TRUE LIMIT 1;",
            self.status, self.outbox.name,
        )
    }

    /// The ids of up to `limit` rows that wait for Kafka, among `ids` or from the head of the queue.
    pub fn waiting(&self, ids: Option<&[&[u8]]>, limit: usize) -> String {
        let Queue { status, until, outbox, .. } = self;
        let among = ids.map_or("true".to_owned(), |ids| outbox.among(ids));
        let rows = format!("SELECT {} FROM {} WHERE {among}", outbox.id, outbox.name);
        format!(
            "{rows} AND {status} = 'LEASED' AND {until} < 'infinity' \
             UNION ALL ({rows} AND {status} = 'NEW' ORDER BY {} LIMIT {limit}) LIMIT {limit};",
            self.order.as_deref().unwrap_or("ctid"),
        )
    }
}
