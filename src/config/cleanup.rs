//! The variables for polling, and for what becomes of published rows.

use std::time::Duration;

use super::variables::{Variables, split_list};
use super::{HOUR, SECOND, reference as names, table_names};
use crate::error::{Error, Result};
use crate::postgres::cleanup::{AfterPublish, Settings};
use crate::postgres::lease;
use crate::source::is_pattern;

pub fn polling(env: &Variables) -> Result<Option<lease::Settings>> {
    let settings = lease::Settings {
        lease: env.duration(names::LEASE, SECOND..=HOUR)?,
        batch: env.number(names::POLL_BATCH, 1..=50_000)? as usize,
        interval: env.duration(names::POLL_INTERVAL, Duration::from_millis(1)..=HOUR)?,
    };
    let polls = env.one_of(names::SOURCE, &[("wal", false), ("poll", true)])?;
    if polls && !split_list(env.text(names::MESSAGE_PREFIX)).is_empty() {
        return Err(Error::settings(
            "logical messages are only in the log. Unset WALPOST_MESSAGE_PREFIX, or set WALPOST_SOURCE=wal",
        ));
    }
    Ok(polls.then_some(settings))
}

pub fn read(env: &Variables, polls: bool) -> Result<Settings> {
    use AfterPublish::{Delete, Keep, Mark};
    let after_publish = match env.given(names::AFTER_PUBLISH) {
        Some(_) => {
            env.one_of(names::AFTER_PUBLISH, &[("keep", Keep), ("mark", Mark), ("delete", Delete)])?
        }
        None if polls => Mark,
        None => Keep,
    };
    let one_table = |list: &str| match &table_names(list)?[..] {
        [name] if !is_pattern(name) => Ok(name.clone()),
        _ => Err("expected one table's name".to_owned()),
    };
    let retention = env
        .given(names::RETENTION)
        .map(|_| env.duration(names::RETENTION, Duration::ZERO..=876_000 * HOUR));
    let archive =
        env.given(names::ARCHIVE_TABLE).map(|_| env.parse(names::ARCHIVE_TABLE, one_table));
    let settings = Settings {
        after_publish,
        retention: retention.transpose()?,
        archive: archive.transpose()?,
    };
    let conflict = if after_publish == Keep && polls {
        "polling would publish a kept row for ever. Set WALPOST_AFTER_PUBLISH to mark or delete"
    } else if after_publish == Keep && settings.retention.is_some() {
        "WALPOST_RETENTION purges only marked rows. Set WALPOST_AFTER_PUBLISH=mark"
    } else if settings.archive.is_some() && after_publish != Delete && settings.retention.is_none()
    {
        "nothing would move to WALPOST_ARCHIVE_TABLE. Set WALPOST_RETENTION, or WALPOST_AFTER_PUBLISH=delete"
    } else {
        return Ok(settings);
    };
    Err(Error::settings(conflict))
}
