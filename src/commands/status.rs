//! `walpost status`: are events flowing, and if not, what to do.

use std::time::Duration;

use serde::Serialize;

use super::{Tone, say_in_tones, say_json};
use crate::config::Config;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::postgres::crew::{self, Member};
use crate::postgres::link::Link;
use crate::postgres::parked;
use crate::postgres::server::{self, Holder};
use crate::postgres::sql::Sql;
use crate::postgres::state::Phase;
use crate::relay::survey::Survey;
use crate::relay::tables;
use crate::text::size;

/// The relay reports once a second how far it has delivered.
const WATCH: Duration = Duration::from_secs(3);
const WATCHED_ROWS: usize = 10_000;

#[derive(Serialize)]
struct Status {
    state: &'static str,
    advice: String,
    slot: String,
    active: Option<Holder>,
    lag_bytes: Option<u64>,
    retained_wal_bytes: Option<u64>,
    safe_wal_bytes: Option<i64>,
    parked_events: i64,
    /// Only for polling.
    #[serde(skip_serializing_if = "Option::is_none")]
    workers: Option<Vec<Member>>,
}

pub async fn run(config: &Config, json: bool) -> Result<()> {
    let sql = Sql::connect(config.database()?).await?;
    let survey = Survey::take(&sql, config).await?;
    let slot = survey.slot.as_ref();
    let active = server::holder(&sql, slot.and_then(|slot| slot.active_pid)).await?;
    let parked_events = match survey.has_run() {
        true => parked::count(&sql, &config.names.slot).await?.events,
        false => 0,
    };
    let workers = match survey.is_polled && crew::exists(&sql).await? {
        true => Some(crew::read(&sql, &config.names.slot).await?.0),
        false => config.polling.map(|_| Vec::new()),
    };
    let (state, advice) = match survey.problems(config, None).first() {
        Some(problem) => ("blocked", problem.to_string()),
        None => {
            let (state, advice) = match &workers {
                Some(workers) => diagnose_polling(config, &survey, workers, parked_events).await?,
                None => diagnose(&sql, &survey, active.as_ref(), parked_events).await?,
            };
            let absent = crate::shard::absentees(&config.names.slot, &survey.known_slots);
            (
                state,
                absent.map_or(advice.to_owned(), |absent| {
                    format!("For this shard: {advice} But {absent}.")
                }),
            )
        }
    };
    let status = Status {
        state,
        advice,
        slot: config.names.slot.clone(),
        active,
        lag_bytes: slot.map(|slot| slot.lag_bytes()),
        retained_wal_bytes: slot.map(|slot| slot.retained_bytes()),
        safe_wal_bytes: slot.and_then(|slot| slot.safe_wal_size),
        parked_events,
        workers,
    };
    if json {
        say_json(&status);
    } else {
        print(&status);
    }
    Ok(())
}

async fn diagnose(
    sql: &Sql,
    survey: &Survey,
    holder: Option<&Holder>,
    parked: i64,
) -> Result<(&'static str, &'static str)> {
    let (holder, record) = match (&survey.slot, holder, &survey.record) {
        (None, ..) => return Ok(("not started", "There is no slot yet. Start walpost.")),
        (_, None, _) => {
            return Ok((
                "stopped",
                "No relay holds the slot, and Postgres keeps the log for it. Start walpost, or retire it with `walpost drop`.",
            ));
        }
        (_, _, None) => {
            return Ok(("foreign", "Another program, such as Debezium, holds the slot."));
        }
        (_, Some(holder), Some(record)) => (holder, record),
    };
    if record.phase != Phase::Streaming {
        return Ok((
            "backfilling",
            "Rows from before the slot are being published. The relay's log shows how far it is.",
        ));
    } else if holder.backend_start.is_none() {
        return Ok((
            "active",
            "Use the relay's role, or one with pg_monitor, to see whether it keeps up.",
        ));
    }
    let (goal, before) = (survey.server.flushed, holder.replay_lsn.unwrap_or_default());
    let (mut delivered, deadline) = (before, tokio::time::Instant::now() + WATCH);
    while delivered < goal && tokio::time::Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let now = server::holder(sql, Some(holder.pid)).await?;
        delivered = now.and_then(|now| now.replay_lsn).unwrap_or(Lsn::ZERO);
    }
    Ok(verdict(delivered >= goal, delivered > before && before > Lsn::ZERO, parked))
}

/// Watches the rows at the head of each queue.
async fn diagnose_polling(
    config: &Config,
    survey: &Survey,
    workers: &[Member],
    parked: i64,
) -> Result<(&'static str, &'static str)> {
    if config.polling.is_none() {
        let advice = match workers {
            [] => {
                "These tables were last polled, and no worker runs. Start walpost, with WALPOST_SOURCE=poll or for the log."
            }
            _ => "Workers poll these tables. Set WALPOST_SOURCE=poll to see how they fare.",
        };
        return Ok(("polled", advice));
    } else if workers.is_empty() {
        return Ok((
            if survey.is_polled { "stopped" } else { "not started" },
            "No worker polls. Start walpost.",
        ));
    }
    let mut link = Link::connect(config.database()?).await?;
    let deadline = tokio::time::Instant::now() + WATCH;
    for table in &survey.catalog.tables {
        let queue = tables::queue(table, config)?;
        let head = link.run(&queue.waiting(None, WATCHED_ROWS)).await?;
        let ids: Vec<&[u8]> = head.iter().filter_map(|row| row.get(0)).collect();
        let mut left = ids.len();
        while left > 0 && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(100)).await;
            left = link.run(&queue.waiting(Some(&ids), WATCHED_ROWS)).await?.len();
        }
        let may_sleep = config.polling.is_some_and(|polling| polling.interval >= WATCH)
            && workers.iter().all(|worker| worker.state == crew::State::Working);
        if left > 0 && may_sleep {
            return Ok((
                "active",
                "Rows wait for the next claim, which is up to WALPOST_POLL_INTERVAL away.",
            ));
        } else if left > 0 || ids.len() == WATCHED_ROWS {
            return Ok(verdict(false, left < ids.len(), parked));
        }
    }
    Ok(verdict(true, true, parked))
}

fn verdict(is_current: bool, has_moved: bool, parked: i64) -> (&'static str, &'static str) {
    match (is_current, parked) {
        (true, 0) => ("flowing", "Every committed event is in Kafka."),
        (true, _) => (
            "parked",
            "Events flow, except for keys with parked events. See `walpost parked list`.",
        ),
        _ if has_moved => ("catching up", "The relay is working through a backlog."),
        _ => (
            "stalled",
            "No transaction was finished in 3 s. `walpost check` tests Kafka, and the relay's log names the cause.",
        ),
    }
}

fn print(status: &Status) {
    let tone = match status.state {
        "flowing" | "active" => Tone::Good,
        "blocked" | "stopped" | "stalled" => Tone::Bad,
        _ => Tone::Warning,
    };
    let line = |label: &str, tone, text: &str| {
        say_in_tones(&[(Tone::Faint, &format!("{label:12}")), (tone, text)])
    };
    line("state", tone, status.state);
    line("", Tone::Plain, &status.advice);
    let active = status.active.as_ref().map_or("nobody".to_owned(), |holder| {
        let from =
            holder.client_addr.as_ref().map_or(String::new(), |address| format!(" at {address}"));
        let since = holder
            .backend_start
            .as_ref()
            .map_or(String::new(), |time| format!(" since {time:.19}Z"));
        format!("{}{from}{since} (walsender {})", holder.application_name, holder.pid)
    });
    if let Some(workers) = &status.workers {
        for Member { name, state } in workers {
            line("worker", Tone::Plain, &format!("{name} ({})", state.name()));
        }
    } else {
        line("slot", Tone::Plain, &status.slot);
        line("active", Tone::Plain, &active);
    }
    if let (Some(lag), Some(retained)) = (status.lag_bytes, status.retained_wal_bytes) {
        let left = status.safe_wal_bytes.map_or("no cap".to_owned(), |left| {
            format!("{} left before the slot is lost", size(left.max(0) as u64))
        });
        line("lag", Tone::Plain, &size(lag));
        line("retained WAL", Tone::Plain, &format!("{} ({left})", size(retained)));
    }
    let tone = if status.parked_events > 0 { Tone::Warning } else { Tone::Plain };
    line("parked", tone, &status.parked_events.to_string());
}
