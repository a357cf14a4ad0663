//! librdkafka's properties: safe defaults, and refusal of any value that would break the promise.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;

use super::topics::NewTopics;
use crate::error::{Error, Result};
use crate::secret::{Secret, SecretFile};
use crate::text;

pub const PREFIX: &str = "WALPOST_KAFKA_";

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "walpost"),
    // Batches form while a request is out, so waiting for them would only add latency.
    ("linger.ms", "0"),
    ("batch.size", "262144"),
    // The topic's own limit decides. This one stays under what a broker reads in one request.
    ("message.max.bytes", "67108864"),
    ("partitioner", "murmur2_random"),
    ("reconnect.backoff.max.ms", "2000"),
    ("request.timeout.ms", "25000"),
    ("socket.timeout.ms", "30000"),
    ("socket.connection.setup.timeout.ms", "10000"),
    ("socket.keepalive.enable", "true"),
    ("topic.metadata.propagation.max.ms", "3000"),
];

/// A property, the values that it may have (the first is walpost's), and why.
const PINNED: &[(&str, &[&str], &str)] = &[
    ("acks", &["all", "-1"], "an event counts only once every in-sync replica has it"),
    ("enable.idempotence", &["true"], "retries would reorder events"),
    ("enable.gapless.guarantee", &["true"], "later events would overtake a rejected one"),
    ("message.timeout.ms", &["0"], "later events would overtake one that timed out"),
    ("retries", &["2147483647"], "later events would overtake one that was given up"),
    ("delivery.report.only.error", &["false"], "walpost needs each acknowledgement"),
    ("queue.buffering.max.messages", &["0"], "WALPOST_MAX_IN_FLIGHT bounds the queue"),
    ("queue.buffering.max.kbytes", &["2147483647"], "WALPOST_MAX_IN_FLIGHT bounds the queue"),
];

const REFUSED: &[(&str, &str)] = &[
    ("transactional.id", "walpost makes it, from WALPOST_TRANSACTION_PREFIX"),
    ("test.mock.num.brokers", "events would go to a mock"),
    ("sasl.oauthbearer.method", "tokens come from WALPOST_KAFKA_OAUTH_TOKEN_COMMAND or _FILE"),
    ("queuing.strategy", "events would be reordered"),
    ("max.in.flight", "walpost sets it to keep events in order"),
];

const ALIASES: &[(&str, &str)] = &[
    ("compression.codec", "compression.type"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("message.send.max.retries", "retries"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("request.required.acks", "acks"),
    ("sasl.mechanisms", "sasl.mechanism"),
];

/// Offered when a name is mistyped.
const COMMON: &[&str] = &[
    "bootstrap.servers",
    "compression.type",
    "sasl.mechanism",
    "sasl.password",
    "sasl.username",
    "security.protocol",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
];

#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, String>,
    files: BTreeMap<String, SecretFile>,
    pub oauth_token: Option<Secret>,
    /// A PKCS #12 file of trusted certificates, as Java clients use, and its password.
    pub trust_store: Option<(std::path::PathBuf, String)>,
    pub new_topics: Option<NewTopics>,
}

pub fn variable_for(property: &str) -> String {
    format!("{PREFIX}{}", property.replace('.', "_").to_uppercase())
}

impl Settings {
    pub fn set(&mut self, property: &str, value: &str) -> Result<()> {
        let property = vet(property, value)?;
        self.values.insert(property, value.to_owned());
        Ok(())
    }

    pub fn set_from_file(&mut self, property: &str, file: SecretFile) -> Result<()> {
        let property = vet(property, &file.read()?)?;
        self.files.insert(property, file);
        Ok(())
    }

    pub fn require_brokers(&self) -> Result<()> {
        if self.values.contains_key("bootstrap.servers")
            || self.files.contains_key("bootstrap.servers")
        {
            return Ok(());
        }
        Err(Error::settings(format!(
            "{PREFIX}BOOTSTRAP_SERVERS is not set. Give it your brokers, such as localhost:9092"
        )))
    }

    pub fn forget_brokers(&mut self) {
        self.values.remove("bootstrap.servers");
        self.files.remove("bootstrap.servers");
    }

    pub fn password_file(&self) -> Option<&SecretFile> {
        self.files.get("sasl.password")
    }

    /// Reads the secret files afresh.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut config = ClientConfig::new();
        let pinned = PINNED.iter().map(|(property, values, _)| (*property, values[0]));
        for (property, value) in DEFAULTS.iter().copied().chain(pinned) {
            config.set(property, value);
        }
        if self.new_topics.is_some() {
            // The broker would get there first, with its own numbers.
            config.set("allow.auto.create.topics", "false");
        }
        for (property, value) in &self.values {
            config.set(property, value);
        }
        for (property, file) in &self.files {
            config.set(property, file.read()?);
        }
        if let Some((path, password)) =
            self.trust_store.as_ref().filter(|_| config.get("ssl.ca.location").is_none())
        {
            config.set("ssl.ca.pem", trusted_certificates(path, password)?);
        }
        Ok(config)
    }

    pub fn lets_broker_create_topics(&self) -> bool {
        self.values
            .get("allow.auto.create.topics")
            .is_none_or(|flag| !flag.eq_ignore_ascii_case("false"))
    }

    pub fn batch_bytes(&self) -> usize {
        self.size("batch.size")
    }

    pub fn max_record_bytes(&self) -> usize {
        self.size("message.max.bytes")
    }

    fn size(&self, property: &str) -> usize {
        let default = DEFAULTS.iter().find(|(name, _)| *name == property).map(|(_, value)| *value);
        let given = self.values.get(property).and_then(|value| value.parse().ok());
        given.or(default.and_then(|value| value.parse().ok())).unwrap_or(0)
    }
}

/// Returns the property's one name, if librdkafka and the promise both accept the value.
fn vet(given: &str, value: &str) -> Result<String> {
    let variable = variable_for(given);
    let knows = |property: &str| ClientConfig::new().set(property, value).create_native_config();
    // librdkafka also takes a topic's properties behind `topic.`.
    let bare = given.strip_prefix("topic.").filter(|bare| !bare.starts_with("metadata."));
    let bare = bare.filter(|bare| knows(bare).is_ok()).unwrap_or(given);
    let property = ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, name)| name);

    let refuse =
        |why: &str| Err(Error::settings(format!("{variable} is refused: {why}. Unset it")));
    if let Some((_, why)) = REFUSED.iter().find(|(name, _)| *name == property) {
        return refuse(why);
    }
    if let Some((_, values, why)) = PINNED.iter().find(|(name, ..)| *name == property)
        && !values.iter().any(|allowed| allowed.eq_ignore_ascii_case(value))
    {
        return refuse(why);
    }
    if property == "partitioner" && value.eq_ignore_ascii_case("random") {
        return refuse("one key's events would spread over partitions");
    }
    match knows(property) {
        Ok(_) => Ok(property.to_owned()),
        Err(KafkaError::ClientConfig(_, why, ..)) if why.starts_with("No such") => {
            let known = COMMON.iter().copied().chain(DEFAULTS.iter().map(|(name, _)| *name));
            let near = text::suggestion(property, known);
            Err(Error::settings(format!(
                "{variable}: librdkafka has no property {property}.{near}"
            )))
        }
        Err(KafkaError::ClientConfig(_, why, ..)) => {
            Err(Error::settings(format!("{variable}: {why}")))
        }
        Err(_) => Err(Error::settings(format!("{variable} holds a NUL character"))),
    }
}

fn trusted_certificates(path: &std::path::Path, password: &str) -> Result<String> {
    let read = || -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let store = openssl::pkcs12::Pkcs12::from_der(&std::fs::read(path)?)?.parse2(password)?;
        let certificates = store.ca.into_iter().flatten().chain(store.cert);
        Ok(certificates
            .map(|certificate| certificate.to_pem())
            .collect::<Result<Vec<_>, _>>()?
            .concat())
    };
    read().map(|pem| String::from_utf8_lossy(&pem).into_owned()).map_err(|_| {
        Error::refused(format!(
            "cannot open {} as a PKCS #12 trust store with that password. For a JKS file, export \
             it with `keytool -list -rfc` and name the result in {PREFIX}SSL_CA_LOCATION",
            path.display()
        ))
    })
}
