//! The variables for the producer and for new topics.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::reference as names;
use super::variables::Variables;
use crate::error::{Error, Result};
use crate::kafka::settings::{PREFIX, Settings, variable_for};
use crate::kafka::topics::{NewTopic, NewTopics, TopicRule};
use crate::record::is_legal_topic;
use crate::relay::ExactlyOnce;
use crate::secret::{Secret, SecretFile};
use crate::text;

/// Under the prefix, but not librdkafka's.
const OWN: [&str; 6] = [
    "OAUTH_TOKEN",
    "OAUTH_TOKEN_FILE",
    "OAUTH_TOKEN_COMMAND",
    "SSL_TRUSTSTORE_LOCATION",
    "SSL_TRUSTSTORE_PASSWORD",
    "SSL_TRUSTSTORE_PASSWORD_FILE",
];

pub fn read(env: &Variables) -> Result<Settings> {
    let mut settings = Settings::default();
    for (name, value) in env.under(PREFIX).filter(|(name, _)| !OWN.contains(name)) {
        let property = name.to_lowercase().replace('_', ".");
        match property.strip_suffix(".file") {
            Some(stem) => {
                env.secret(&variable_for(stem))?;
                let file = SecretFile { setting: variable_for(&property), path: value.into() };
                settings.set_from_file(stem, file)?;
            }
            None => settings.set(&property, value)?,
        }
    }
    settings.oauth_token = env.secret("WALPOST_KAFKA_OAUTH_TOKEN")?;
    let password = match env.secret(names::KAFKA_SSL_TRUSTSTORE_PASSWORD.name)? {
        Some(Secret::File(file)) => file.read()?,
        _ => env.text(names::KAFKA_SSL_TRUSTSTORE_PASSWORD).to_owned(),
    };
    settings.trust_store =
        env.given(names::KAFKA_SSL_TRUSTSTORE_LOCATION).map(|path| (path.into(), password));
    settings.new_topics = new_topics(env)?;
    Ok(settings)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    include: Option<String>,
    exclude: Option<String>,
    partitions: Option<i32>,
    replication: Option<i32>,
    #[serde(default)]
    config: BTreeMap<String, String>,
}

fn new_topics(env: &Variables) -> Result<Option<NewTopics>> {
    if [names::TOPIC_PARTITIONS, names::TOPIC_REPLICATION, names::TOPIC_RULES]
        .iter()
        .all(|s| env.given(s).is_none())
    {
        return Ok(None);
    }
    let count = |setting, most| match env.given(setting) {
        None | Some("-1") => Ok(-1),
        Some(_) => env.number(setting, 1..=most).map(|number| number as i32),
    };
    let default = NewTopic {
        partitions: count(names::TOPIC_PARTITIONS, 100_000)?,
        replication: count(names::TOPIC_REPLICATION, 1_000)?,
        config: BTreeMap::new(),
    };
    let rule = |rule: Rule| {
        Ok(TopicRule {
            include: text::whole_match(rule.include.as_deref().unwrap_or(".*"))?,
            exclude: rule.exclude.as_deref().map(text::whole_match).transpose()?,
            topic: NewTopic {
                partitions: rule.partitions.unwrap_or(default.partitions),
                replication: rule.replication.unwrap_or(default.replication),
                config: rule.config,
            },
        })
    };
    let rules = env.parse(names::TOPIC_RULES, |json| {
        let rules = serde_json::from_str::<Vec<Rule>>(if json.is_empty() { "[]" } else { json });
        rules
            .map_err(|error| format!("expected a JSON list of rules: {error}"))?
            .into_iter()
            .map(rule)
            .collect()
    })?;
    Ok(Some(NewTopics { rules, default }))
}

pub fn exactly_once(env: &Variables, polls: bool) -> Result<Option<ExactlyOnce>> {
    let legal = |name: &str| match is_legal_topic(name) {
        true => Ok(name.to_owned()),
        false => Err("expected up to 249 letters, digits, '.', '_' and '-'".to_owned()),
    };
    let settings = ExactlyOnce {
        prefix: env.parse(names::TRANSACTION_PREFIX, legal)?,
        topic: env.parse(names::POSITION_TOPIC, legal)?,
        max_transaction_bytes: env.bytes(names::MAX_TRANSACTION)?,
    };
    if !env.one_of(names::DELIVERY, &[("at-least-once", false), ("exactly-once", true)])? {
        return Ok(None);
    } else if polls {
        return Err(Error::settings(
            "polling marks rows apart from Kafka's commit, so it cannot deliver exactly once. Set \
             WALPOST_SOURCE=wal, or unset WALPOST_DELIVERY",
        ));
    }
    // A transaction stays open during the grace, and brokers allow one 15 minutes.
    let grace = env.duration(names::TOPIC_GRACE, Duration::ZERO..=Duration::from_secs(14 * 60))?;
    let timeout =
        env.named("WALPOST_KAFKA_TRANSACTION_TIMEOUT_MS").and_then(|millis| millis.parse().ok());
    if timeout.is_some_and(|millis| Duration::from_millis(millis) < grace + Duration::from_secs(2))
    {
        return Err(Error::settings(
            "WALPOST_KAFKA_TRANSACTION_TIMEOUT_MS must be 2 s longer than WALPOST_TOPIC_GRACE, or a \
             missing topic would stop all events",
        ));
    }
    Ok(Some(settings))
}
