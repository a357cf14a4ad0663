//! Reads the forms that a Debezium configuration comes in, into Kafka Connect's option names.
//!
//! No error here quotes the file, which holds passwords.

use std::collections::BTreeMap;

use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

use crate::config::reference as names;
use crate::config::variables::Variables;
use crate::error::{Error, Result};

pub type Properties = BTreeMap<String, String>;

const MAX_BYTES: u64 = 1 << 20;
const CONVERTERS: [&str; 3] = ["key", "value", "header"];

pub struct Document {
    pub options: Properties,
    /// Debezium Server's, which has its own placeholders.
    pub is_server: bool,
}

pub fn load(env: &Variables) -> Result<Option<Document>> {
    let mut options = match env.given(names::DEBEZIUM_CONFIG) {
        Some(path) => read(path).and_then(|text| parse(&text)).map_err(|why| {
            Error::settings(format!("WALPOST_DEBEZIUM_CONFIG: cannot read {path}: {why}"))
        })?,
        // A stray DEBEZIUM_VERSION, as its images set, is no configuration.
        None if env.under("DEBEZIUM_SOURCE_").next().is_none() => return Ok(None),
        None => Properties::new(),
    };
    let is_server = options.is_empty() || options.keys().any(|key| key.starts_with("debezium."));
    if is_server {
        for (name, value) in env.under("DEBEZIUM_") {
            let name = format!("debezium.{}", name.to_lowercase().replace('_', "."));
            let same = |key: &&String| key.to_lowercase().replace(['_', '-'], ".") == name;
            options.insert(options.keys().find(same).cloned().unwrap_or(name), value.to_owned());
        }
        options = from_server(options)?;
    }
    Ok(Some(Document { options, is_server }))
}

pub fn read(path: &str) -> Result<String, String> {
    use std::io::Read;
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|e| e.to_string())?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if bytes.len() as u64 > MAX_BYTES => Err("it is over 1 MiB".to_owned()),
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("it is not UTF-8. Save it as UTF-8".to_owned()),
    }
}

fn parse(text: &str) -> Result<Properties, String> {
    let starts_line = |start: &str| text.lines().any(|line| line.trim_start().starts_with(start));
    let options = if text.lines().any(|line| line.starts_with(['{', '[']))
        || text.trim_start().starts_with('{')
    {
        let json = serde_json::from_str(text);
        from_tree(&json.map_err(|e| {
            format!("its JSON is broken at line {}, column {}. JSON allows no comments or trailing commas", e.line(), e.column())
        })?)?
    } else if starts_line("kind:") || starts_line("apiVersion:") {
        let documents = YamlLoader::load_from_str(text);
        let documents =
            documents.map_err(|e| format!("its YAML is broken at line {}", e.marker().line()))?;
        let connectors: Vec<&Yaml> =
            documents.iter().filter(|d| d["kind"].as_str() == Some("KafkaConnector")).collect();
        match connectors[..] {
            [connector] => from_tree(&yaml_to_json(connector))?,
            _ => {
                return Err(format!(
                    "it holds {} KafkaConnector manifests, not one",
                    connectors.len()
                ));
            }
        }
    } else {
        properties(text)?
    };
    if options.is_empty() { Err("it holds no options".to_owned()) } else { Ok(options) }
}

pub fn properties(text: &str) -> Result<Properties, String> {
    let mut options = Properties::new();
    java_properties::PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
        .read_into(|key, value| drop(options.insert(key, value)))
        .map_err(|error| {
            format!("line {} is not a Java property", error.line_number().unwrap_or(0))
        })?;
    Ok(options)
}

fn yaml_to_json(yaml: &Yaml) -> Value {
    match yaml {
        Yaml::String(text) | Yaml::Real(text) => text.as_str().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(flag) => (*flag).into(),
        Yaml::Array(items) => items.iter().map(yaml_to_json).collect(),
        Yaml::Hash(entries) => entries
            .iter()
            .map(|(key, value)| (key.as_str().unwrap_or_default(), yaml_to_json(value)))
            .collect(),
        _ => Value::Null,
    }
}

/// A connector's options, bare, under `config`, or in a Strimzi manifest.
fn from_tree(tree: &Value) -> Result<Properties, String> {
    let holder = tree.get("spec").unwrap_or(tree);
    let entries =
        holder.get("config").unwrap_or(holder).as_object().ok_or("expected one connector")?;
    let class = holder.get("class").map(|class| ("connector.class", class));
    let mut options = Properties::new();
    for (key, value) in entries.iter().map(|(key, value)| (key.as_str(), value)).chain(class) {
        let text = match value {
            Value::Null => continue,
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            _ => return Err(format!("{key} must be a string, a number or a boolean")),
        };
        options.insert(key.trim().to_owned(), text);
    }
    Ok(options)
}

/// Debezium Server has no worker, and writes JSON unless it is told otherwise.
fn from_server(mut server: Properties) -> Result<Properties> {
    if let Some(sink) = server.remove("debezium.sink.type").filter(|sink| sink.trim() != "kafka") {
        return Err(Error::settings(format!(
            "debezium.sink.type is {sink}, and walpost writes to Kafka"
        )));
    }
    let mut options = Properties::new();
    for part in CONVERTERS {
        let format = server.remove(&format!("debezium.format.{part}")).unwrap_or("json".to_owned());
        let class = match format.trim().to_lowercase().as_str() {
            "json" | "jsonbytearray" => "org.apache.kafka.connect.json.JsonConverter",
            "simplestring" => "org.apache.kafka.connect.storage.StringConverter",
            "binary" => "org.apache.kafka.connect.converters.ByteArrayConverter",
            _ => &format,
        };
        options.insert(format!("{part}.converter"), class.to_owned());
    }
    for (key, value) in server {
        let under = |prefix: &str| key.strip_prefix("debezium.")?.strip_prefix(prefix);
        let own =
            |part: &&str| Some(format!("{part}.converter.{}", under(&format!("format.{part}."))?));
        if let Some(name) = CONVERTERS.iter().find_map(own) {
            options.insert(name, value);
        } else if let Some(rest) = under("format.") {
            for part in CONVERTERS {
                options.entry(format!("{part}.converter.{rest}")).or_insert_with(|| value.clone());
            }
        } else {
            let chain = under("")
                .filter(|rest| rest.starts_with("transforms") || rest.starts_with("predicates"));
            options.insert(
                under("source.").or(under("sink.kafka.")).or(chain).unwrap_or(&key).to_owned(),
                value,
            );
        }
    }
    Ok(options)
}
