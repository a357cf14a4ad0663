//! The JDBC connection and the Java producer.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Translation;
use super::options::{Options, refusal};
use crate::config::reference as names;
use crate::config::variables::Variables;
use crate::error::Result;
use crate::kafka::settings::variable_for;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The Java producer's settings that librdkafka has too, with its name for them.
const SHARED: &[(&str, &str)] = &[
    ("bootstrap.servers", "bootstrap.servers"),
    ("client.id", "client.id"),
    ("client.rack", "client.rack"),
    ("compression.type", "compression.type"),
    ("sasl.mechanism", "sasl.mechanism"),
    ("security.protocol", "security.protocol"),
    ("ssl.key.password", "ssl.key.password"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.keystore.password", "ssl.keystore.password"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.truststore.password", "ssl.truststore.password"),
];

pub fn translate(options: &mut Options<'_>, out: &mut Translation, env: &Variables) -> Result<()> {
    out.offer(names::DATABASE_URL.name, "database.*", database_url(options).transpose());
    out.copy(names::DATABASE_PASSWORD, options, "database.password");
    // Later ones override earlier ones.
    out.copy(names::KAFKA_BOOTSTRAP_SERVERS, options, "bootstrap.servers");
    for prefix in ["producer.", "producer.override."] {
        producer(options, prefix, out, env)?;
    }
    Ok(())
}

fn database_url(options: &mut Options<'_>) -> Result<Option<String>> {
    let mut take = |name: &str| options.take(&format!("database.{name}"));
    let [host, port, user, database] = ["hostname", "port", "user", "dbname"].map(&mut take);
    let tls = ["sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword"]
        .map(|name| (name, take(name)));
    let factory = take("sslfactory")?.unwrap_or_default();
    let Some(host) = host? else { return Ok(None) };
    let encode =
        |text: Option<String>| utf8_percent_encode(&text.unwrap_or_default(), RESERVED).to_string();
    let mut parameters = Vec::new();
    for (name, value) in tls {
        parameters.extend(
            value?.map(|value| format!("{name}={}", encode(Some(value)).replace("%2F", "/"))),
        );
    }
    match factory.rsplit('.').next() {
        Some("DefaultJavaSSLFactory") => parameters.push("sslrootcert=system".to_owned()),
        Some("" | "LibPQFactory" | "NonValidatingFactory") => {}
        _ => {
            return Err(refusal(
                "database.sslfactory",
                "name the certificate files in WALPOST_DATABASE_URL",
            ));
        }
    }
    let query =
        if parameters.is_empty() { String::new() } else { format!("?{}", parameters.join("&")) };
    let (user, database, port) =
        (encode(user?), encode(database?), port?.unwrap_or("5432".to_owned()));
    Ok(Some(format!("postgres://{user}@{host}:{port}/{database}{query}")))
}

fn producer(
    options: &mut Options<'_>,
    prefix: &str,
    out: &mut Translation,
    env: &Variables,
) -> Result<()> {
    let named = |setting: &str| format!("{prefix}{setting}");
    for (java, native) in SHARED {
        out.offer(&variable_for(native), &named(java), options.take(&named(java)).transpose());
    }
    for (setting, harmless) in [
        ("partitioner.class", "DefaultPartitioner"),
        ("partitioner.ignore.keys", "false"),
        ("interceptor.classes", "MonitoringProducerInterceptor"),
    ] {
        if options
            .peek(&named(setting))
            .is_some_and(|value| !value.is_empty() && !value.ends_with(harmless))
        {
            return Err(refusal(&named(setting), "it can change records or their partitions"));
        }
    }
    let option = named("ssl.endpoint.identification.algorithm");
    if options.peek(&option).is_some() {
        let check = options.take_or(&option, "none").map(|name| name.to_lowercase());
        out.offer(&variable_for("ssl.endpoint.identification.algorithm"), &option, Some(check));
    }

    for (store, pem_settings) in [
        ("truststore", &["ssl.ca.location"][..]),
        ("keystore", &["ssl.certificate.location", "ssl.key.location"]),
    ] {
        let is_pem = options
            .take(&named(&format!("ssl.{store}.type")))?
            .is_some_and(|t| t.eq_ignore_ascii_case("PEM"));
        let setting = format!("ssl.{store}.location");
        let path = options.take(&named(&setting)).transpose();
        let is_replaced = env.has_any_form(&variable_for(pem_settings[0]));
        for native in if is_pem || is_replaced { pem_settings.to_vec() } else { vec![&*setting] } {
            out.offer(&variable_for(native), &named(&setting), path.clone());
        }
    }

    let option = named("sasl.jaas.config");
    let has_token = env.has_any_form("WALPOST_KAFKA_OAUTH_TOKEN");
    if let Some(jaas) = options.take(&option).transpose().filter(|_| !has_token) {
        for name in ["username", "password"] {
            let why = "it has no username and password. For tokens, set WALPOST_KAFKA_OAUTH_TOKEN_COMMAND";
            let value = jaas
                .clone()
                .and_then(|jaas| jaas_option(&jaas, name).ok_or_else(|| refusal(&option, why)));
            out.offer(&variable_for(&format!("sasl.{name}")), &option, Some(value));
        }
    }
    Ok(())
}

/// One option of `SomeLoginModule required username="a" password='b';`.
fn jaas_option(jaas: &str, wanted: &str) -> Option<String> {
    let option = regex::Regex::new(
        r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))"#,
    )
    .ok()?;
    let found = option.captures_iter(jaas).find(|found| &found[1] == wanted)?;
    let mut chars = found.iter().skip(2).flatten().next()?.as_str().chars();
    Some(
        std::iter::from_fn(|| {
            chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) })
        })
        .collect(),
    )
}
