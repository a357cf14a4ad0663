//! The transforms and the converters, which shape the records.

use super::Translation;
use super::options::{Options, refusal};
use crate::config::reference::{self as names, Setting};
use crate::error::{Error, Result};

const ROUTER: &str = "io.debezium.transforms.outbox.EventRouter";
const DECODER: &str =
    "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent";
const DEFAULT_REGEX: &str = "(?<routedByValue>.*)";

pub fn translate(options: &mut Options<'_>, out: &mut Translation) -> Result<()> {
    let connector = options.take_or("connector.class", "PostgresConnector")?;
    if !connector.ends_with("PostgresConnector") {
        return Err(refusal(&format!("connector.class={connector}"), "walpost reads Postgres"));
    }
    let mut router = None;
    for name in options.list("transforms")? {
        let prefix = format!("transforms.{name}.");
        let option = format!("{prefix}type");
        match options.take_or(&option, "")?.as_str() {
            ROUTER if router.is_none() => router = Some(prefix.clone()),
            DECODER if router.is_none() => messages(options, &prefix, out)?,
            "" => {
                return Err(Error::settings(format!(
                    "Debezium's transforms names {name}, but there is no {option}"
                )));
            }
            other => {
                let why = "walpost has the outbox router, and the message decoder before it";
                return Err(refusal(&format!("{option}={other}"), why));
            }
        }
        require_plain_predicate(options, &prefix)?;
    }
    let prefix = router.ok_or_else(|| {
        Error::settings(format!("the Debezium configuration has no transform of type {ROUTER}, and walpost relays only outboxes"))
    })?;
    columns(options, &prefix, out)?;
    topic(options, &prefix, out)?;
    placements(options, &prefix, out)?;
    payload(options, &prefix, out)?;

    for (part, setting) in [
        ("key", names::KEY_FORMAT),
        ("value", names::VALUE_FORMAT),
        ("header", names::HEADER_FORMAT),
    ] {
        let option = format!("{part}.converter");
        let format = match converter(options, &option).transpose() {
            None if part == "header" => Ok("simple".to_owned()),
            None => Err(Error::settings(format!(
                "the Debezium configuration has no {option}, so it is in the Connect worker's. \
                 Copy it here with its options, or set {} to string, json or json,schema",
                setting.name
            ))),
            Some(format) => format,
        };
        out.offer(setting.name, &option, Some(format));
    }
    out.copy(names::DECIMALS, options, "decimal.handling.mode");
    out.copy(names::BYTEA, options, "binary.handling.mode");
    out.copy(names::TIMES, options, "time.precision.mode");
    Ok(())
}

/// One that picks the outbox's topic is usual, and walpost reads nothing else anyway.
fn require_plain_predicate(options: &mut Options<'_>, prefix: &str) -> Result<()> {
    let option = format!("{prefix}predicate");
    let Some(predicate) = options.peek(&option) else { return Ok(()) };
    let kind = options.peek(&format!("predicates.{predicate}.type")).unwrap_or_default();
    if !kind.ends_with("TopicNameMatches")
        || options.flag(&format!("{prefix}negate"))? == Some(true)
    {
        return Err(refusal(&option, "walpost routes every event"));
    }
    Ok(())
}

fn messages(options: &mut Options<'_>, prefix: &str, out: &mut Translation) -> Result<()> {
    let option = "message.prefix.include.list";
    let patterns = super::source::patterns(options, option, "message.prefix.exclude.list")?;
    out.set(names::MESSAGE_PREFIX, option, patterns.join(","));
    if options.flag(&format!("{prefix}fields.null.include"))? != Some(true) {
        out.set(names::MESSAGE_NULLS, "", "drop");
    }
    Ok(())
}

fn columns(options: &mut Options<'_>, prefix: &str, out: &mut Translation) -> Result<()> {
    let roles: [(&Setting, &str, Option<&str>); 6] = [
        (names::COLUMN_ID, "table.field.event.id", None),
        (names::COLUMN_KEY, "table.field.event.key", Some("aggregateid")),
        (names::COLUMN_PAYLOAD, "table.field.event.payload", None),
        (names::COLUMN_TIMESTAMP, "table.field.event.timestamp", None),
        (names::COLUMN_SCHEMA_VERSION, "table.field.event.schema.version", None),
        (names::COLUMN_TRACE, "tracing.span.context.field", None),
    ];
    for (setting, option, default) in roles {
        let option = format!("{prefix}{option}");
        let column = options.take(&option)?.or(default.map(str::to_owned));
        out.offer(setting.name, &option, column.map(Ok));
    }
    out.set(names::STANDARD_HEADERS, "", "id");
    out.set(names::COLUMN_HEADERS, "", "-");
    Ok(())
}

fn topic(options: &mut Options<'_>, prefix: &str, out: &mut Translation) -> Result<()> {
    let [by, regex, replacement] =
        ["route.by.field", "route.topic.regex", "route.topic.replacement"]
            .map(|o| format!("{prefix}{o}"));
    let column = format!("{{{}}}", options.take_or(&by, "aggregatetype")?);
    let pattern = options.take_or(&regex, DEFAULT_REGEX)?;
    let target = options.take_or(&replacement, "outbox.event.${routedByValue}")?;
    let template = target.replace("${routedByValue}", &column);
    if pattern == DEFAULT_REGEX && !template.contains(['$', '\\']) {
        out.set(names::TOPIC, &format!("{by} or route.topic.replacement"), template);
    } else {
        out.set(names::TOPIC, &by, &column);
        out.set(names::TOPIC_REGEX, &regex, pattern);
        out.set(names::TOPIC_REPLACEMENT, &replacement, target);
    }

    let placement = options.peek(&format!("{prefix}table.fields.additional.placement"));
    if placement.is_some_and(|list| list.to_lowercase().contains("envelope")) {
        let server = options.take("topic.prefix")?.or(options.take("database.server.name")?);
        let name = format!("{}.{{@schema}}.{{@table}}.{column}.Value", server.unwrap_or_default());
        let option = "schema.name.adjustment.mode";
        let name = options.choice(option, &[("none", ())]).map(|_| name);
        out.offer(names::SCHEMA_NAME.name, &by, Some(name));
    }
    Ok(())
}

fn placements(options: &mut Options<'_>, prefix: &str, out: &mut Translation) -> Result<()> {
    let option = format!("{prefix}table.fields.additional.placement");
    let (mut headers, mut envelope, mut partition) = (Vec::new(), Vec::new(), Vec::new());
    for entry in options.list(&option)? {
        let parts: Vec<&str> = entry.split(':').map(str::trim).collect();
        let named = || [parts[0]].iter().chain(parts.get(2)).copied().collect::<Vec<_>>().join(":");
        match parts.get(1).map(|place| place.to_lowercase()).as_deref() {
            Some("header") => headers.push(named()),
            Some("envelope") => envelope.push(named()),
            Some("partition") => partition = vec![parts[0].to_owned()],
            _ => {
                return Err(refusal(
                    &option,
                    &format!("{entry} is not column:header, column:envelope or column:partition"),
                ));
            }
        }
    }
    for (setting, list) in [
        (names::HEADERS, headers),
        (names::ENVELOPE, envelope),
        (names::COLUMN_PARTITION, partition),
    ] {
        out.offer(setting.name, &option, (!list.is_empty()).then(|| Ok(list.join(","))));
    }
    if options.flag(&format!("{prefix}table.fields.additional.error.on.missing"))? == Some(false) {
        out.set(names::MISSING_COLUMNS, "", "ignore");
    }
    out.copy(names::MISSING_COLUMNS, options, &format!("{prefix}table.field.additional.missing"));
    Ok(())
}

fn payload(options: &mut Options<'_>, prefix: &str, out: &mut Translation) -> Result<()> {
    out.copy(names::TOMBSTONES, options, &format!("{prefix}route.tombstone.on.empty.payload"));
    if options.flag(&format!("{prefix}table.expand.json.payload"))? != Some(true) {
        return Ok(());
    }
    out.set(names::EXPAND_JSON, "", "true");
    let nulls = [("ignore", "drop"), ("optional_bytes", "keep")];
    let nulls = options.choice(&format!("{prefix}table.json.payload.null.behavior"), &nulls)?;
    out.set(names::JSON_NULLS, "", nulls.unwrap_or("drop"));
    let arrays = [("ignore", "drop"), ("optional_string", "keep")];
    if let Some(arrays) =
        options.choice(&format!("{prefix}table.json.payload.empty.array.behavior"), &arrays)?
    {
        out.set(names::JSON_EMPTY_ARRAYS, "", arrays);
    }
    Ok(())
}

/// The format for the converter that `option` names.
fn converter(options: &mut Options<'_>, option: &str) -> Result<Option<String>> {
    let Some(class) = options.take(option)? else { return Ok(None) };
    let name = class.strip_prefix("org.apache.kafka.connect.").unwrap_or(&class);
    Ok(Some(match name {
        "storage.StringConverter" | "StringConverter" => {
            for encoding in ["encoding", "converter.encoding"] {
                options.choice(&format!("{option}.{encoding}"), &[("UTF-8", ()), ("UTF8", ())])?;
            }
            "string".to_owned()
        }
        "storage.SimpleHeaderConverter" | "SimpleHeaderConverter" => "simple".to_owned(),
        "json.JsonConverter" | "JsonConverter" => {
            let schema = options.flag(&format!("{option}.schemas.enable"))? != Some(false);
            let decimals = [("BASE64", ""), ("NUMERIC", ",numeric-decimals")];
            let decimals = options.choice(&format!("{option}.decimal.format"), &decimals)?;
            format!("json{}{}", if schema { ",schema" } else { "" }, decimals.unwrap_or_default())
        }
        "converters.ByteArrayConverter" | "ByteArrayConverter" => "string".to_owned(),
        "io.debezium.converters.BinaryDataConverter"
        | "io.debezium.converters.ByteArrayConverter"
        | "io.debezium.converters.ByteBufferConverter" => {
            let delegate = converter(options, &format!("{option}.delegate.converter.type"))?;
            delegate.map_or("string".to_owned(), |format| format + ",raw-bytea")
        }
        _ => {
            return Err(refusal(
                &format!("{option}={class}"),
                "walpost has the String, JSON and binary converters",
            ));
        }
    }))
}
