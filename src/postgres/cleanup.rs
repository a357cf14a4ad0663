//! The statements that mark, delete, archive and purge an outbox's rows.

use std::ops::Range;
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::quote_table;
use super::reader::Columns;
use crate::error::{Error, Result};
use crate::route::{Choice, Plan};
use crate::row::Relation;
use crate::source::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterPublish {
    Keep,
    Mark,
    Delete,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub after_publish: AfterPublish,
    pub retention: Option<Duration>,
    /// As SQL would write it.
    pub archive: Option<String>,
}

impl Settings {
    pub fn is_on(&self) -> bool {
        self.after_publish != AfterPublish::Keep
    }

    /// What a role needs on the outbox.
    pub fn privileges(&self, leases: bool) -> Vec<&'static str> {
        let updates = leases || self.after_publish == AfterPublish::Mark;
        let deletes = self.retention.is_some() || self.after_publish == AfterPublish::Delete;
        let needs = [("SELECT", true), ("UPDATE", updates), ("DELETE", deletes)];
        needs.into_iter().filter_map(|(name, needed)| needed.then_some(name)).collect()
    }
}

/// One outbox, with its names quoted for SQL.
#[derive(Clone)]
pub struct Outbox {
    settings: Settings,
    relation: Relation,
    oid: u32,
    pub(super) name: String,
    pub(super) id: String,
    pub(super) status: Option<String>,
    published_at: Option<String>,
    /// The owner and the deadline.
    pub(super) lease: Option<(String, String)>,
}

impl Outbox {
    pub fn new(
        table: &Table,
        plan: &Plan,
        columns: &Columns,
        settings: &Settings,
    ) -> Result<Outbox> {
        let find = |choice: &Choice| choice.quoted(&table.relation);
        let outbox = Outbox {
            settings: settings.clone(),
            relation: table.relation.clone(),
            oid: table.oid,
            name: quote_table(&table.relation),
            id: escape_identifier(plan.id_column()),
            status: find(&columns.status)?,
            published_at: find(&columns.published_at)?,
            lease: find(&columns.lease_owner)?.zip(find(&columns.lease_until)?),
        };
        let (name, id) = (&table.name, &outbox.id);
        let is_marking = settings.after_publish == AfterPublish::Mark;
        if outbox.published_at.is_none()
            && (settings.retention.is_some() || is_marking && outbox.status.is_none())
        {
            return Err(Error::settings(format!(
                "{name} has no column for the time of publishing, which marking and WALPOST_RETENTION \
                 use. Name one in WALPOST_COLUMN_PUBLISHED_AT, or run: ALTER TABLE {name} ADD \
                 published_at timestamptz"
            )));
        }
        let may_be_null =
            table.relation.columns.iter().any(|c| c.name == plan.id_column() && c.nullable);
        if may_be_null || !table.has_index(plan.id_column(), false) {
            return Err(Error::operator(format!(
                "rows of {name} are cleaned up by {id}, which must be NOT NULL and lead an index. Run: \
                 ALTER TABLE {name} ADD PRIMARY KEY ({id})"
            )));
        }
        Ok(outbox)
    }

    /// The oid finds rows that were logged before the table was renamed.
    pub fn holds(&self, relation: &Relation) -> bool {
        relation.table_oid == Some(self.oid)
            || (relation.name == self.relation.name && relation.schema == self.relation.schema)
    }

    /// Marks or deletes rows that Kafka has. With an `owner`, only while their lease is its own.
    pub fn finish(&self, ids: &[&[u8]], owner: Option<&str>) -> String {
        let mut rows = self.among(ids);
        if let (Some(owner), Some((lease_owner, until))) = (owner, &self.lease) {
            rows += &format!(
                " AND {lease_owner} = {} AND {until} > clock_timestamp()",
                escape_literal(owner)
            );
        }
        if self.settings.after_publish == AfterPublish::Delete {
            return self.remove(&rows);
        }
        let changes = self.marks().map(|(column, value)| format!("{column} = {value}"));
        let changes = changes.collect::<Vec<_>>().join(", ");
        format!("UPDATE {} SET {changes} WHERE {rows} AND NOT {};", self.name, self.is_marked())
    }

    /// Leases parked rows for ever, so that no worker claims them again.
    pub fn set_aside(&self, ids: &[&[u8]]) -> String {
        let Some((owner, until)) = &self.lease else { return String::new() };
        let (table, rows) = (&self.name, self.among(ids));
        format!(
            "UPDATE {table} SET {owner} = 'parked', {until} = 'infinity' WHERE {rows} AND {until} IS NOT NULL;"
        )
    }

    /// Purges some pages of each partition, which needs no index. Returns the number of pages.
    pub fn purge(&self, pages: Range<u64>) -> String {
        let (Some(retention), Some(published_at)) = (self.settings.retention, &self.published_at)
        else {
            return String::new();
        };
        let rows = format!(
            "ctid >= '({},0)' AND ctid < '({},0)' AND {} AND {published_at} < now() - interval '{} s'",
            pages.start,
            pages.end,
            self.is_marked(),
            retention.as_secs_f64(),
        );
        format!(
            "{} SELECT max(pg_relation_size(relid)) / current_setting('block_size')::int \
             FROM (SELECT relid FROM pg_partition_tree({oid}) UNION SELECT {oid}) leaves;",
            self.remove(&rows),
            oid = self.oid,
        )
    }

    /// Fails as the real statements would, and changes nothing. Its last row says whether the
    /// archive is this table.
    pub fn rehearsal(&self) -> String {
        let archive = escape_literal(self.settings.archive.as_deref().unwrap_or(&self.name));
        let purge = self.settings.retention.map(|_| format!("EXPLAIN {}", self.purge(0..0)));
        format!(
            "EXPLAIN {} {} SELECT {} AND to_regclass({archive}) = {};",
            self.finish(&[], None),
            purge.unwrap_or_default(),
            self.settings.archive.is_some(),
            self.oid,
        )
    }

    fn remove(&self, rows: &str) -> String {
        let delete = format!("DELETE FROM {} WHERE {rows}", self.name);
        let Some(archive) = &self.settings.archive else { return delete + ";" };
        let columns: Vec<String> =
            self.relation.columns.iter().map(|c| escape_identifier(&c.name)).collect();
        let value = |column: &String| match self.marks().find(|(marked, _)| *marked == column) {
            Some((_, mark)) => {
                format!("CASE WHEN {} THEN {column} ELSE {mark} END", self.is_marked())
            }
            None => column.clone(),
        };
        let (names, values) = (columns.join(", "), columns.iter().map(value).collect::<Vec<_>>());
        // The union fails once the table has gained a column, whose values would be left behind.
        format!(
            "WITH gone AS ({delete} RETURNING *), whole AS (SELECT {names} FROM gone UNION ALL TABLE gone) \
             INSERT INTO {archive} ({names}) OVERRIDING SYSTEM VALUE SELECT {} FROM gone ON CONFLICT DO NOTHING;",
            values.join(", "),
        )
    }

    fn marks(&self) -> impl Iterator<Item = (&String, &'static str)> {
        let lease = self.lease.iter().flat_map(|(owner, until)| [(owner, "NULL"), (until, "NULL")]);
        let status = self.status.iter().map(|column| (column, "'PUBLISHED'"));
        status.chain(self.published_at.iter().map(|column| (column, "now()"))).chain(lease)
    }

    fn is_marked(&self) -> String {
        is_marked(self.status.as_deref(), self.published_at.as_deref())
    }

    /// The array has no type, so it takes the column's.
    pub(super) fn among(&self, ids: &[&[u8]]) -> String {
        let mut array = Vec::with_capacity(ids.len() * 40);
        for id in ids {
            array.extend(if array.is_empty() { &b"\""[..] } else { b",\"" });
            for &byte in *id {
                if matches!(byte, b'"' | b'\\') {
                    array.push(b'\\');
                }
                array.push(byte);
            }
            array.push(b'"');
        }
        let array = escape_literal(&format!("{{{}}}", String::from_utf8_lossy(&array)));
        format!("{} = ANY ({array})", self.id)
    }
}

/// The statements were made for other columns than the table now has.
pub fn is_outdated(error: &Error) -> bool {
    error.is("42601") || error.is("42703")
}

/// The condition that a published row meets.
pub(super) fn is_marked(status: Option<&str>, published_at: Option<&str>) -> String {
    match (status, published_at) {
        (Some(status), _) => format!("({status}::text IS NOT DISTINCT FROM 'PUBLISHED')"),
        (None, Some(published_at)) => format!("({published_at} IS NOT NULL)"),
        (None, None) => "false".to_owned(),
    }
}
