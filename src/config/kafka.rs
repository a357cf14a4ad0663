//! The variables for the producer and for new topics.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::reference as names;
use super::variables::Variables;
use crate::error::Result;
use crate::kafka::settings::{PREFIX, Settings, variable_for};
use crate::kafka::topics::{NewTopic, NewTopics, TopicRule};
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
