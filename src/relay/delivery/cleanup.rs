//! Marks or deletes the rows of acknowledged events, and purges old ones, on a connection of its own.
//!
//! An event's ticket comes back only when its row is dealt with, so the slot cannot pass a row that
//! a crash would strand.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::purge::Purge;
use crate::backoff::Throttle;
use crate::config::Config;
use crate::error::{Error, Kind, Result};
use crate::postgres::cleanup::{self, Outbox};
use crate::postgres::link::{self, Link};
use crate::postgres::settings::Settings;
use crate::relay::tables;
use crate::route::Event;
use crate::row::Row;
use crate::source::Catalog;
use crate::task::Task;
use crate::visibility::Visibility;

const BATCH_ROWS: usize = 5_000;
/// Lets rows gather, so that a steady trickle does not cost a transaction for each.
const SPACING: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Published,
    /// Published from the parking table, so under nobody's lease.
    Released,
    Parked,
}

/// A row that can be cleaned up.
pub struct Target {
    table: usize,
    pub id: Box<[u8]>,
}

struct Item<T> {
    ticket: T,
    row: Target,
    fate: Fate,
    /// The transaction that inserted it, if it came from the log.
    xid: Option<u32>,
}

pub struct Cleanup<T> {
    database: Settings,
    tables: Vec<Outbox>,
    /// The name on this worker's leases, if it polls.
    owner: Option<String>,
    link: Option<Link>,
    task: Task<(Option<Link>, Result<Vec<Row>>)>,
    waiting: VecDeque<Item<T>>,
    /// What the task works on. It purges if this is empty.
    batch: Vec<Item<T>>,
    due: Instant,
    purge: Option<Purge>,
    complaints: Throttle,
}

impl<T> Cleanup<T> {
    /// Fails if its statements would. With `keep` it has no tables, and no connection.
    pub async fn open(
        config: &Config,
        database: &Settings,
        catalog: &Catalog,
        owner: Option<&str>,
    ) -> Result<Cleanup<T>> {
        let cleaned = catalog.tables.iter().filter(|_| config.cleanup.is_on());
        let tables =
            cleaned.map(|table| tables::outbox(table, config)).collect::<Result<Vec<_>>>()?;
        let mut link = None;
        for table in &tables {
            rehearse(connected(&mut link, database).await?, table).await?;
        }
        Ok(Cleanup {
            database: database.clone(),
            purge: config
                .cleanup
                .retention
                .filter(|_| !tables.is_empty())
                .map(|age| Purge::new(age, tables.len())),
            tables,
            owner: owner.map(str::to_owned),
            link,
            task: Task::default(),
            waiting: VecDeque::new(),
            batch: Vec::new(),
            due: Instant::now(),
            complaints: Throttle::default(),
        })
    }

    /// Returns the ticket at once if there is nothing to do to the event's row.
    pub fn add(&mut self, ticket: T, event: &Event, xid: Option<u32>, fate: Fate) -> Option<T> {
        let row = self.target(event).filter(|_| fate != Fate::Parked || self.owner.is_some());
        let Some(row) = row else { return Some(ticket) };
        self.push(ticket, row, xid, fate);
        None
    }

    pub fn target(&self, event: &Event) -> Option<Target> {
        let table = self.tables.iter().position(|table| table.holds(&event.plan.relation))?;
        Some(Target { table, id: event.id()?.into() })
    }

    pub fn push(&mut self, ticket: T, row: Target, xid: Option<u32>, fate: Fate) {
        self.waiting.push_back(Item { ticket, row, fate, xid });
    }

    pub fn has_room(&self) -> bool {
        self.waiting.len() < 2 * BATCH_ROWS
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.batch.is_empty()
    }

    /// Does one batch, and returns the tickets that it settles. Cancel-safe.
    pub async fn work(&mut self) -> Result<Vec<T>> {
        if !self.task.is_running() {
            let purge_at = self.purge.as_ref().map(Purge::due);
            let rows_at = match self.waiting.len() {
                0 => None,
                1..BATCH_ROWS => Some(self.due),
                _ => Some(self.due - SPACING),
            };
            let Some(at) = purge_at.into_iter().chain(rows_at).min() else {
                return std::future::pending().await;
            };
            if at > Instant::now() {
                tokio::time::sleep_until(at).await;
            }
            let statements = match &mut self.purge {
                Some(purge) if purge_at == Some(at) => purge.begin_step(&self.tables),
                _ => self.begin_batch(),
            };
            self.start(statements);
        }
        let outcome;
        (self.link, outcome) = self.task.finished().await;
        self.finish(outcome)
    }

    fn begin_batch(&mut self) -> String {
        self.batch = self.waiting.drain(..self.waiting.len().min(BATCH_ROWS)).collect();
        let mut groups: BTreeMap<(usize, Fate), Vec<&[u8]>> = BTreeMap::new();
        for item in &self.batch {
            groups.entry((item.row.table, item.fate)).or_default().push(&item.row.id);
        }
        // The statements after it see at least what this snapshot sees.
        let mut statements = "SELECT pg_current_snapshot();".to_owned();
        for ((table, fate), ids) in groups {
            statements += &match fate {
                Fate::Published => self.tables[table].finish(&ids, self.owner.as_deref()),
                Fate::Released => self.tables[table].finish(&ids, None),
                Fate::Parked => self.tables[table].set_aside(&ids),
            };
        }
        statements
    }

    fn start(&mut self, statements: String) {
        let (mut link, database) = (self.link.take(), self.database.clone());
        self.task.start(async move {
            let mut outcome = Err(Error::outage(""));
            // The statements can be repeated, and the server may have closed an idle connection.
            for _ in 0..2 {
                outcome =
                    async { connected(&mut link, &database).await?.run(&statements).await }.await;
                match &outcome {
                    Err(error) if error.kind() == Kind::Outage && !error.is(link::LOCKED) => {
                        link = None
                    }
                    _ => break,
                }
            }
            (link, outcome)
        });
    }

    fn finish(&mut self, outcome: Result<Vec<Row>>) -> Result<Vec<T>> {
        let rows = match outcome {
            Err(error) if error.is(link::LOCKED) => {
                if self.complaints.allows() {
                    tracing::warn!(
                        "cleaning up waits for a lock that another session holds on the outbox"
                    );
                }
                None
            }
            Err(error) if cleanup::is_outdated(&error) => {
                return Err(Error::outage("the outbox's or the archive's columns have changed"));
            }
            outcome => Some(outcome.map_err(|error| error.context("cannot clean up the outbox"))?),
        };
        let first = rows.as_ref().map(|rows| rows.first());
        if let Some(purge) = self.purge.as_mut().filter(|_| self.batch.is_empty()) {
            purge.end_step(first.map(|row| link::value(row, 0)).transpose()?);
            return Ok(Vec::new());
        }
        self.due = Instant::now() + SPACING;
        let snapshot: Option<Visibility> = first.map(|row| link::value(row, 0)).transpose()?;
        let is_done = |item: &Item<T>| {
            snapshot.as_ref().is_some_and(|snapshot| item.xid.is_none_or(|xid| snapshot.sees(xid)))
        };
        let (done, again): (Vec<_>, Vec<_>) = self.batch.drain(..).partition(is_done);
        if done.is_empty() {
            self.due += SPACING;
        }
        self.waiting.extend(again);
        Ok(done.into_iter().map(|item| item.ticket).collect())
    }
}

async fn connected<'a>(link: &'a mut Option<Link>, database: &Settings) -> Result<&'a mut Link> {
    match link {
        Some(link) => Ok(link),
        None => Ok(link.insert(Link::connect(database).await?)),
    }
}

async fn rehearse(link: &mut Link, table: &Outbox) -> Result<()> {
    match link.run(&table.rehearsal()).await {
        Ok(rows) if link::value::<String>(rows.last(), 0)? == "t" => Err(Error::settings(
            "WALPOST_ARCHIVE_TABLE is among the tables of WALPOST_TABLE, so its rows would be published again",
        )),
        Ok(_) => Ok(()),
        Err(error) if error.is(link::LOCKED) => Ok(()),
        Err(error) if error.is("42P01") || error.is("42703") || error.kind() == Kind::Other => {
            let advice = "cannot clean up the outbox. Check the types of its status and published_at \
                          columns. WALPOST_ARCHIVE_TABLE must exist (`walpost init` creates it), and be given \
                          each column that the outbox gains";
            Err(error.context(advice).with_kind(Kind::Settings))
        }
        Err(error) => Err(error),
    }
}
