//! From environment variables to each module's own settings.

mod cleanup;
mod debezium;
mod kafka;
pub mod reference;
mod routing;
mod variables;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use self::debezium::{Migration, Origins};
use self::reference as names;
use self::variables::{Variables, split_list};
use crate::error::{Error, Result};
use crate::postgres::catalog::Names;
use crate::postgres::conninfo::{self, Parameters};
use crate::postgres::{self, reader};
use crate::relay::delivery::parking;
use crate::secret::Secret;
use crate::shard::{MAX_SHARDS, Shard};
use crate::{publisher, route, source};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

pub struct Config {
    /// `None` if nothing says where it is.
    database: Option<postgres::settings::Settings>,
    publishing: publisher::Settings,
    pub names: Names,
    pub routing: Arc<route::Settings>,
    pub message_prefixes: route::message::Prefixes,
    pub backfill: bool,
    /// Present if rows are leased instead of read from the log.
    pub polling: Option<postgres::lease::Settings>,
    pub exactly_once: Option<crate::relay::ExactlyOnce>,
    pub cleanup: postgres::cleanup::Settings,
    /// Present if a Debezium configuration is in use.
    pub migration: Option<Migration>,
    pub reading: reader::Columns,
    pub parking: parking::Settings,
    pub drain_timeout: Duration,
    pub http: Option<crate::http::Settings>,
    pub logging: crate::logging::Settings,
}

impl Config {
    pub fn new(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        origins: &mut Origins,
    ) -> Result<Config> {
        let mut env = Variables::new(variables)?;
        let migration = debezium::apply(&mut env, origins)?;
        let column = |setting| routing::column(&env, setting);
        let message_prefixes = env.parse(names::MESSAGE_PREFIX, routing::prefixes)?;
        let polling = cleanup::polling(&env)?;
        let shard = shard(&env, polling.is_some(), !message_prefixes.include.is_empty())?;
        let of_shard =
            |name: &str| shard.as_ref().map_or(name.to_owned(), |shard| shard.name(name));
        Ok(Config {
            database: database(&env, polling.is_some())?,
            cleanup: cleanup::read(&env, polling.is_some())?,
            exactly_once: kafka::exactly_once(&env, polling.is_some())?,
            polling,
            publishing: publisher::Settings {
                kafka: kafka::read(&env)?,
                max_in_flight_bytes: env
                    .given(names::MAX_IN_FLIGHT)
                    .map(|_| env.bytes(names::MAX_IN_FLIGHT))
                    .transpose()?,
                topic_grace: env.duration(names::TOPIC_GRACE, Duration::ZERO..=24 * HOUR)?,
            },
            names: Names {
                slot: env.parse(names::SLOT, |name| slot_name(&of_shard(name)))?,
                publication: env.parse(names::PUBLICATION, |name| identifier(&of_shard(name)))?,
                tables: env.parse(names::TABLE, table_names)?,
                reads_messages: !message_prefixes.include.is_empty(),
                shard,
            },
            routing: Arc::new(routing::read(&env)?),
            message_prefixes,
            backfill: env.flag(names::BACKFILL)?,
            migration,
            reading: reader::Columns {
                sequence: column(names::COLUMN_SEQUENCE),
                status: column(names::COLUMN_STATUS),
                published_at: column(names::COLUMN_PUBLISHED_AT),
                lease_owner: column(names::COLUMN_LEASE_OWNER),
                lease_until: column(names::COLUMN_LEASE_UNTIL),
            },
            parking: parking::Settings {
                halt: env.one_of(names::ON_BAD_EVENT, &[("park", false), ("halt", true)])?,
                max_events: env.number(names::PARK_MAX_EVENTS, 1..=100_000_000)?,
                max_bytes: env.bytes(names::PARK_MAX_BYTES)? as i64,
            },
            drain_timeout: env.duration(names::DRAIN_TIMEOUT, Duration::ZERO..=24 * HOUR)?,
            http: (!env.text(names::HTTP_ADDR).eq_ignore_ascii_case("off")).then(|| {
                crate::http::Settings {
                    address: env.text(names::HTTP_ADDR).to_owned(),
                    required: env.given(names::HTTP_ADDR).is_some(),
                }
            }),
            logging: logging(&env)?,
        })
    }

    pub fn database(&self) -> Result<&postgres::settings::Settings> {
        self.database.as_ref().ok_or_else(|| {
            Error::settings(
                "WALPOST_DATABASE_URL is not set. Give it your database, such as \
                 postgres://user:password@localhost:5432/shop",
            )
        })
    }

    pub fn publishing(&self) -> Result<&publisher::Settings> {
        self.publishing.kafka.require_brokers().map(|()| &self.publishing)
    }
}

fn database(env: &Variables, pooled: bool) -> Result<Option<postgres::settings::Settings>> {
    let mut url_file = None;
    let (origin, url) = match env.secret(names::DATABASE_URL.name)? {
        Some(Secret::File(file)) => {
            (names::DATABASE_URL_FILE.name, Some(url_file.insert(file).read()?))
        }
        Some(Secret::Value(url)) => (names::DATABASE_URL.name, Some(url)),
        _ => ("DATABASE_URL", env.named("DATABASE_URL").map(str::to_owned)),
    };
    let origin = if url.is_some() { origin } else { "the PG* variables" };
    let password = env.secret(names::DATABASE_PASSWORD.name)?;
    let timeout = env.duration(names::DATABASE_TIMEOUT, SECOND..=HOUR)?;
    let build = || {
        let mut parameters = url.as_deref().map_or(Ok(Parameters::new()), conninfo::parse)?;
        conninfo::complete(&mut parameters, |name| env.named(name).map(str::to_owned))?;
        if url.is_none() && parameters.is_empty() {
            return Ok(None);
        }
        let home = env.named("HOME").map(Path::new);
        let mut settings = postgres::settings::Settings::new(&parameters, password, home, timeout)?;
        (settings.url_file, settings.pooled) = (url_file, pooled);
        Ok::<_, String>(Some(settings))
    };
    build().map_err(|why| Error::settings(format!("{origin}: {why}")))
}

fn shard(env: &Variables, polls: bool, reads_messages: bool) -> Result<Option<Shard>> {
    if env.given(names::SHARD).is_none() {
        return Ok(None);
    }
    let numbers = |text: &str| {
        let (index, count) = text.split_once('/')?;
        Some((index.trim().parse().ok()?, count.trim().parse().ok()?))
    };
    env.parse(names::SHARD, |text| match numbers(text) {
        _ if polls => Err("polling workers divide the keys by themselves. Unset it".to_owned()),
        _ if reads_messages => {
            Err("every shard would send each logical message. Unset WALPOST_MESSAGE_PREFIX"
                .to_owned())
        }
        Some((index, count)) if index < count && count <= MAX_SHARDS => {
            Ok(Some(Shard { index, count, key: routing::column(env, names::COLUMN_KEY) }))
        }
        _ => Err(format!(
            "expected a number from 0 and a count up to {MAX_SHARDS}, such as 0/4 to 3/4"
        )),
    })
}

fn logging(env: &Variables) -> Result<crate::logging::Settings> {
    use tracing::Level;
    let levels = [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
    ];
    Ok(crate::logging::Settings {
        level: env.one_of(names::LOG_LEVEL, &levels)?,
        json: env.one_of(names::LOG_FORMAT, &[("text", false), ("json", true)])?,
    })
}

fn slot_name(name: &str) -> Result<String, String> {
    if !name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_') {
        return Err("a slot's name may hold only lower-case letters, digits and _".to_owned());
    }
    identifier(name)
}

fn identifier(name: &str) -> Result<String, String> {
    if name.len() > 63 {
        return Err("Postgres allows 63 bytes in a name".to_owned());
    }
    Ok(name.to_owned())
}

/// Names go into SQL as they are, so each must be a name and nothing else.
fn table_names(list: &str) -> Result<Vec<String>, String> {
    let is_name = |name: &String| {
        let plain = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$' | '.');
        let pieces: Vec<&str> = name.split('"').collect();
        pieces.len() % 2 == 1 && pieces.iter().step_by(2).all(|piece| piece.chars().all(plain))
    };
    let names = split_list(list);
    if !names.iter().all(|name| source::is_pattern(name) || is_name(name)) {
        return Err(
            r#"expected names such as outbox_event, shop.outbox or "Order Events""#.to_owned()
        );
    }
    Ok(names)
}
