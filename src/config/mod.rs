//! From environment variables to each module's own settings.

pub mod reference;
mod variables;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use self::reference::{self as names, Setting};
use self::variables::{Variables, split_list};
use crate::error::{Error, Result};
use crate::kafka::settings::NewTopics;
use crate::postgres::catalog::Names;
use crate::postgres::conninfo::{self, Parameters};
use crate::postgres::{self, reader};
use crate::relay::parking;
use crate::route::{self, Choice};
use crate::secret::{Secret, SecretFile};
use crate::{kafka, publisher};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

pub struct Config {
    /// `None` if nothing says where it is.
    database: Option<postgres::settings::Settings>,
    publishing: publisher::Settings,
    pub names: Names,
    pub routing: route::Settings,
    pub reading: reader::Columns,
    pub parking: parking::Settings,
    pub drain_timeout: Duration,
    pub log_level: tracing::Level,
}

impl Config {
    pub fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Config> {
        let env = Variables::new(variables)?;
        let column = |setting: &Setting| {
            let names = split_list(env.text(setting)).into_iter();
            Choice {
                setting: setting.name,
                names: names.map(|name| name.trim_matches('"').to_owned()).collect(),
                required: env.given(setting).is_some(),
            }
        };
        Ok(Config {
            database: database(&env)?,
            publishing: publisher::Settings {
                kafka: kafka(&env)?,
                max_in_flight_bytes: env.bytes(names::MAX_IN_FLIGHT)?,
                topic_grace: env.duration(names::TOPIC_GRACE, Duration::ZERO..=24 * HOUR)?,
            },
            names: Names {
                slot: env.parse(names::SLOT, slot_name)?,
                publication: env.parse(names::PUBLICATION, identifier)?,
                tables: env.parse(names::TABLE, table_names)?,
            },
            routing: route::Settings {
                topic: env.parse(names::TOPIC, str::parse)?,
                id: column(names::COLUMN_ID),
                key: column(names::COLUMN_KEY),
                payload: column(names::COLUMN_PAYLOAD),
                event_type: column(names::COLUMN_EVENT_TYPE),
                occurred_at: column(names::COLUMN_OCCURRED_AT),
                headers: column(names::COLUMN_HEADERS),
            },
            reading: reader::Columns {
                sequence: column(names::COLUMN_SEQUENCE),
                status: column(names::COLUMN_STATUS),
                published_at: column(names::COLUMN_PUBLISHED_AT),
            },
            parking: parking::Settings {
                halt: env.one_of(names::ON_BAD_EVENT, &[("park", false), ("halt", true)])?,
                max_events: env.number(names::PARK_MAX_EVENTS, 1..=100_000_000)?,
                max_bytes: env.bytes(names::PARK_MAX_BYTES)? as i64,
            },
            drain_timeout: env.duration(names::DRAIN_TIMEOUT, Duration::ZERO..=24 * HOUR)?,
            log_level: env.one_of(
                names::LOG_LEVEL,
                &[
                    ("error", tracing::Level::ERROR),
                    ("warn", tracing::Level::WARN),
                    ("info", tracing::Level::INFO),
                    ("debug", tracing::Level::DEBUG),
                ],
            )?,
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

fn database(env: &Variables) -> Result<Option<postgres::settings::Settings>> {
    let (origin, url) = match env.secret(names::DATABASE_URL.name)? {
        Some(Secret::File(file)) => (names::DATABASE_URL_FILE.name, Some(file.read()?)),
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
        postgres::settings::Settings::new(&parameters, password, home, timeout).map(Some)
    };
    build().map_err(|why| Error::settings(format!("{origin}: {why}")))
}

fn kafka(env: &Variables) -> Result<kafka::settings::Settings> {
    let mut settings = kafka::settings::Settings::default();
    settings.oauth_token = env.secret("WALPOST_KAFKA_OAUTH_TOKEN")?;
    for (name, value) in env.under(kafka::settings::PREFIX) {
        let property = name.to_lowercase().replace('_', ".");
        match property.strip_suffix(".file") {
            _ if matches!(name, "OAUTH_TOKEN" | "OAUTH_TOKEN_FILE" | "OAUTH_TOKEN_COMMAND") => {}
            Some(stem) => {
                env.secret(&kafka::settings::variable_for(stem))?;
                let setting = kafka::settings::variable_for(&property);
                settings.set_from_file(stem, SecretFile { setting, path: value.into() })?;
            }
            _ => settings.set(&property, value)?,
        }
    }
    let count = |setting, most| match env.given(setting) {
        None => Ok(None),
        Some("-1") => Ok(Some(-1)),
        Some(_) => env.number(setting, 1..=most).map(|number| Some(number as i32)),
    };
    let partitions = count(names::TOPIC_PARTITIONS, 100_000)?;
    let replication = count(names::TOPIC_REPLICATION, 1_000)?;
    settings.new_topics = partitions.or(replication).map(|_| NewTopics {
        partitions: partitions.unwrap_or(-1),
        replication: replication.unwrap_or(-1),
    });
    Ok(settings)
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

/// These go into SQL as they are, so each must be a name and nothing else.
fn table_names(list: &str) -> Result<Vec<String>, String> {
    let is_name = |name: &String| {
        let plain = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$' | '.');
        let pieces: Vec<&str> = name.split('"').collect();
        pieces.len() % 2 == 1 && pieces.iter().step_by(2).all(|piece| piece.chars().all(plain))
    };
    let names = split_list(list);
    if names.is_empty() || !names.iter().all(is_name) {
        return Err(
            r#"expected names such as outbox_event, shop.outbox or "Order Events""#.to_owned()
        );
    }
    Ok(names)
}
