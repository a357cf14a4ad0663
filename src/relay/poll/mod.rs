//! The leasing relay, for databases without logical replication.

mod claims;
mod worker;

use self::worker::Worker;
use super::survey::Survey;
use super::{Memory, tables};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::lease::{self, Queue};
use crate::postgres::link::Link;
use crate::postgres::sql::Sql;
use crate::postgres::{crew, schema, state};
use crate::shutdown::Shutdown;
use crate::source::Catalog;
use crate::text;

/// What outlives a worker's sessions.
#[derive(Default)]
pub struct Identity {
    name: String,
    sessions: u64,
    /// The owner of leases that an earlier session may have left.
    last_owner: Option<String>,
    rests_until: Option<tokio::time::Instant>,
}

impl Identity {
    /// Each session leases under a new name, because a claim takes its owner's rows to be in flight.
    fn next_owner(&mut self) -> String {
        if self.name.is_empty() {
            let host = text::ascii(&whoami::hostname().unwrap_or_default());
            let random = uuid::Uuid::now_v7().as_u128() as u32;
            self.name = format!("{host:.40}-{}-{random:08x}", std::process::id());
        }
        self.sessions += 1;
        format!("{}/{}", self.name, self.sessions)
    }
}

/// Works until a shutdown or an error. A change of role or of the tables begins a new session.
pub async fn work(
    config: &Config,
    settings: lease::Settings,
    shutdown: &Shutdown,
    memory: &mut Memory,
) -> Result<()> {
    while let Some(worker) = shutdown.unless_requested(Worker::join(config, settings, memory)).await
    {
        worker?.run(shutdown, memory).await?;
        if shutdown.is_requested() {
            break;
        }
    }
    Ok(())
}

/// Fails if polling would not work or do harm, and makes its state on a first start.
async fn prepare(sql: &Sql, config: &Config) -> Result<Catalog> {
    let survey = Survey::take(sql, config).await?;
    survey.problems(config, None).into_iter().next().map_or(Ok(()), Err)?;
    if !survey.is_polled || !crew::exists(sql).await? {
        set_up(sql, config, &survey).await?;
    }
    Ok(survey.catalog)
}

/// Makes the workers' state, in place of a slot's record if there is one.
pub async fn set_up(sql: &Sql, config: &Config, survey: &Survey) -> Result<()> {
    let grants = tables::grants(config, &survey.catalog.table_names());
    schema::apply(sql, &schema::missing_state(sql, true).await?, &grants).await?;
    // The state that had their parked copies may have been dropped.
    for table in survey.catalog.tables.iter().filter(|_| !survey.is_polled) {
        sql.rows(&tables::queue(table, config)?.reclaim(), &[]).await?;
    }
    state::poll(sql, &config.names.slot, survey.record.is_some()).await
}

/// Fails if rows have a status that no claim would take, or this role may not lease them.
pub async fn queues(link: &mut Link, catalog: &Catalog, config: &Config) -> Result<Vec<Queue>> {
    let mut queues = Vec::new();
    for table in &catalog.tables {
        let queue = tables::queue(table, config)?;
        if let Some(row) = link.run(&queue.foreign_status()).await?.first() {
            return Err(Error::would_lose(format!(
                "{} has a row whose status is {}. Polling takes only rows that are inserted as NEW",
                table.name,
                text::quoted(row.get(0)),
            )));
        }
        link.run(&format!("EXPLAIN {}", queue.release("", &Default::default()))).await?;
        queues.push(queue);
    }
    Ok(queues)
}
