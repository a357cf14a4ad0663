//! Reads rows from the tables themselves, in one snapshot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::cleanup::is_marked;
use super::connect::{self, within};
use super::login::Purpose;
use super::quote_table;
use super::settings::Settings;
use super::wire::Wire;
use crate::error::{Error, Kind, Result};
use crate::protocol::frame::{self, Frame};
use crate::route::{Choice, Event, Plan};
use crate::source::Unseen;

/// The columns that say which rows to read, and in what order.
#[derive(Clone, Debug)]
pub struct Columns {
    pub sequence: Choice,
    pub status: Choice,
    pub published_at: Choice,
    pub lease_owner: Choice,
    pub lease_until: Choice,
}

impl Columns {
    /// The column that orders rows before their physical order does.
    pub fn order<'a>(&self, plan: &'a Plan) -> Result<Option<&'a str>> {
        let sequence = self.sequence.find(&plan.relation)?;
        Ok(sequence.map(|at| plan.relation.columns[at].name.as_str()).or(plan.time_column()))
    }
}

pub(super) fn select_list(plan: &Plan) -> String {
    let columns = plan.relation.columns.iter().map(|column| escape_identifier(&column.name));
    format!("SELECT {}", columns.collect::<Vec<_>>().join(", "))
}

/// Some rows of one table.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The planner's count of the whole table, or 0.
    pub estimate: u64,
    plan: Arc<Plan>,
    order: String,
    unpublished: String,
    conditions: Vec<String>,
}

impl Selection {
    pub fn all(plan: Arc<Plan>, estimate: u64, columns: &Columns) -> Result<Selection> {
        let find = |choice: &Choice| choice.quoted(&plan.relation);
        let first = columns.order(&plan)?.map(escape_identifier);
        let (status, published_at) = (find(&columns.status)?, find(&columns.published_at)?);
        let unpublished = format!("NOT {}", is_marked(status.as_deref(), published_at.as_deref()));
        let order = first.map_or(String::new(), |column| column + ", ") + "tableoid, ctid";
        Ok(Selection { estimate, plan, order, unpublished, conditions: vec!["true".to_owned()] })
    }

    pub fn table(&self) -> String {
        self.plan.relation.qualified_name()
    }

    pub fn unpublished(mut self) -> Selection {
        self.conditions.push(self.unpublished.clone());
        self
    }

    /// From `since`, and before `until`. A row without a time is kept.
    pub fn between(mut self, since: Option<&str>, until: Option<&str>) -> Result<Selection> {
        for (operator, time) in [(">=", since), ("<", until)] {
            let Some(time) = time else { continue };
            let column = self.plan.time_column().map(escape_identifier).ok_or_else(|| {
                Error::settings(format!(
                    "{} has no time to choose rows by. Name one in WALPOST_COLUMN_OCCURRED_AT",
                    self.table()
                ))
            })?;
            let time = escape_literal(time);
            self.conditions.push(format!("({column} {operator} {time}::timestamptz) IS NOT FALSE"));
        }
        Ok(self)
    }

    pub fn meeting(mut self, condition: Option<String>) -> Selection {
        self.conditions.extend(condition);
        self
    }

    /// The rows whose `column` lies above a value, if there is one.
    pub fn after(mut self, column: &str, value: Option<&str>) -> Selection {
        let column = escape_identifier(column);
        self.conditions.extend(value.map(|value| format!("{column} > {}", escape_literal(value))));
        self
    }

    pub fn with_ids(mut self, ids: &[String]) -> Selection {
        let ids: Vec<String> = ids.iter().map(|id| escape_literal(id)).collect();
        let column = escape_identifier(self.plan.id_column());
        self.conditions.push(format!("{column} IN ({})", ids.join(", ")));
        self
    }

    /// It reads through the parent, since that is where the role's grant is. `bounds` lets the
    /// planner skip the other partitions.
    pub fn in_leaf(mut self, unseen: &Unseen, bounds: Option<String>) -> Selection {
        self.conditions.push(format!("tableoid = {}", unseen.leaf.identity.oid));
        self.conditions.extend(bounds);
        if let Some(horizon) = &unseen.written_from {
            self.conditions
                .push(format!("age(xmin) <= age({}::xid8::xid)", escape_literal(horizon)));
        }
        self
    }

    fn source(&self) -> String {
        format!("FROM {} WHERE {}", quote_table(&self.plan.relation), self.conditions.join(" AND "))
    }

    /// A table that was rewritten after the snapshot would look empty in it. This keeps rewrites
    /// out from now on, and fails, for a new snapshot, if one has happened.
    fn guard(&self) -> String {
        let table = quote_table(&self.plan.relation);
        let check = format!(
            "BEGIN IF EXISTS (SELECT FROM pg_class WHERE relfilenode <> pg_relation_filenode(oid) \
             AND oid IN (SELECT relid FROM pg_partition_tree({0}) UNION SELECT {0}::regclass)) \
             THEN RAISE 'a table was rewritten before it was read' USING ERRCODE = '40001'; \
             END IF; END",
            escape_literal(&table)
        );
        format!("LOCK {table} IN ACCESS SHARE MODE; DO {};", escape_literal(&check))
    }

    fn query(&self) -> String {
        format!("{} ORDER BY {};", self.unordered(), self.order)
    }

    fn unordered(&self) -> String {
        format!("{} {}", select_list(&self.plan), self.source())
    }
}

/// Which moment a reader sees.
#[derive(Clone, Copy)]
pub enum Snapshot<'a> {
    /// The one that a new slot exported.
    Exported(&'a str),
    /// One taken after every transaction that is open now has ended, so that it holds all rows
    /// from before the slot, or before a table joined the publication.
    AfterOpenTransactions,
    Now,
    /// The same, but the server bears with it however long it lies unused.
    Held,
}

pub struct Reader {
    wire: Wire,
    /// The plans of the selections that have not ended.
    plans: VecDeque<Arc<Plan>>,
}

impl Reader {
    pub async fn open(settings: &Settings, snapshot: Snapshot<'_>) -> Result<Reader> {
        let (mut wire, _) = connect::connect(settings, Purpose::Reading).await?;
        let deadline = settings.silence_deadline();
        let import = match snapshot {
            Snapshot::Exported(name) => {
                format!("SET TRANSACTION SNAPSHOT {}", escape_literal(name))
            }
            Snapshot::AfterOpenTransactions => {
                outlast_open_transactions(&mut wire, deadline).await?;
                "SELECT 1".to_owned()
            }
            Snapshot::Now => "SELECT 1".to_owned(),
            Snapshot::Held => {
                "SET LOCAL idle_in_transaction_session_timeout = 0; SELECT 1".to_owned()
            }
        };
        // If this process freezes, the server frees the snapshot by itself. A scan that joined
        // another half-way would not give physical order.
        let begin = format!(
            "{} SET LOCAL tcp_user_timeout = {limit}; SET LOCAL synchronize_seqscans = off; \
             SET LOCAL idle_in_transaction_session_timeout = {limit}; {import}",
            connect::begin(settings, "REPEATABLE READ READ ONLY"),
            limit = (settings.timeout * 6).as_millis(),
        );
        within(deadline, wire.query(&begin)).await?;
        Ok(Reader { wire, plans: VecDeque::new() })
    }

    pub async fn count(&mut self, selections: &[Selection]) -> Result<u64> {
        let counts =
            selections.iter().map(|rows| format!(" + (SELECT count(*) {})", rows.source()));
        let query = format!("SELECT 0{}", counts.collect::<String>());
        Ok(self.wire.query_text(&query, 0).await.map_err(unreadable)?.parse().unwrap_or(0))
    }

    pub async fn highest(&mut self, selection: &Selection, column: &str) -> Result<Option<String>> {
        let query = format!("SELECT max({}) {}", escape_identifier(column), selection.source());
        self.text_or_null(&query).await
    }

    async fn text_or_null(&mut self, query: &str) -> Result<Option<String>> {
        let rows = self.wire.query(query).await?;
        Ok(rows.first().and_then(|row| row.get(0)).map(|text| String::from_utf8_lossy(text).into()))
    }

    /// A time as Postgres reads it, such as `yesterday`, fixed so that it means the same later.
    pub async fn resolve_time(&mut self, time: &str) -> Result<String> {
        let query = format!("SELECT {}::timestamptz", escape_literal(time));
        self.wire.query_text(&query, 0).await.map_err(unreadable)
    }

    /// The condition that a partition's rows meet.
    pub async fn bounds(&mut self, leaf: u32) -> Result<Option<String>> {
        self.text_or_null(&format!("SELECT pg_get_partition_constraintdef({leaf})")).await
    }

    /// Some rows of a table, without sorting it.
    pub async fn sample(&mut self, selection: &Selection, rows: usize) -> Result<()> {
        self.plans = [selection.plan.clone()].into();
        self.wire.start_query(&format!("{} LIMIT {rows}", selection.unordered())).await
    }

    pub async fn start(&mut self, selections: &[Selection]) -> Result<()> {
        self.plans = selections.iter().map(|selection| selection.plan.clone()).collect();
        self.wire
            .start_query(
                &selections
                    .iter()
                    .map(Selection::guard)
                    .chain(selections.iter().map(Selection::query))
                    .collect::<String>(),
            )
            .await
    }

    pub fn is_finished(&self) -> bool {
        self.plans.is_empty()
    }

    /// Waits until [`Reader::next`] may have something. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        self.wire.receive().await
    }

    /// The next event that has arrived.
    pub fn next(&mut self) -> Result<Option<Event>> {
        while let Some(plan) = self.plans.front()
            && let Some(Frame { tag, body }) = self.wire.buffered().map_err(unreadable)?
        {
            match tag {
                frame::DATA_ROW => {
                    return Ok(Some(Event {
                        plan: plan.clone(),
                        row: frame::parse_data_row(&body)?,
                    }));
                }
                frame::COMMAND_COMPLETE if body.starts_with(b"SELECT") => {
                    drop(self.plans.pop_front())
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

async fn outlast_open_transactions(wire: &mut Wire, deadline: Duration) -> Result<()> {
    let newest = within(deadline, wire.query_text("SELECT pg_current_xact_id()", 0)).await?;
    let ended =
        format!("SELECT pg_snapshot_xmin(pg_current_snapshot()) > {}", escape_literal(&newest));
    let mut polls = 0;
    while within(deadline, wire.query_text(&ended, 0)).await? != "t" {
        polls += 1;
        if polls == 40 {
            tracing::info!("the backfill waits for open write transactions to end");
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

/// What the server refuses here is a time or an id that the user gave.
fn unreadable(error: Error) -> Error {
    match error.kind() {
        Kind::Other => error.context("cannot read the table").with_kind(Kind::Settings),
        _ => error,
    }
}
