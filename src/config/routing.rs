//! The variables that shape records.

use super::reference::{self as names, Setting};
use super::variables::{Variables, split_list};
use crate::error::{Error, Result};
use crate::route::message::Prefixes;
use crate::route::settings::{
    Bytea, Choice, Columns, Decimals, Placement, Pruning, Settings, StandardHeaders, Times, Types,
};
use crate::route::template::{Rewrite, Template};
use crate::text;

pub fn read(env: &Variables) -> Result<Settings> {
    let template =
        |setting: &Setting| env.parse(setting, |text| Template::parse(setting.name, text));
    let drops = |setting| env.one_of(setting, &[("keep", false), ("drop", true)]);
    let pruning = Pruning {
        nulls: drops(names::JSON_NULLS)?,
        empty_arrays: drops(names::JSON_EMPTY_ARRAYS)?,
    };
    let topic_rewrite = topic_rewrite(env)?;
    let ignore_missing =
        env.one_of(names::MISSING_COLUMNS, &[("error", false), ("ignore", true)])?;
    let mut partition = column(env, names::COLUMN_PARTITION);
    partition.required &= !ignore_missing;
    Ok(Settings {
        topic: match topic_rewrite {
            Some(_) => template(names::TOPIC)?,
            None => env.parse(names::TOPIC, |text| {
                Template::parse(names::TOPIC.name, text)?.require_topic_characters()
            })?,
        },
        topic_rewrite,
        columns: Columns {
            id: column(env, names::COLUMN_ID),
            key: column(env, names::COLUMN_KEY),
            payload: column(env, names::COLUMN_PAYLOAD),
            event_type: column(env, names::COLUMN_EVENT_TYPE),
            occurred_at: column(env, names::COLUMN_OCCURRED_AT),
            headers: column(env, names::COLUMN_HEADERS),
            partition,
            timestamp: column(env, names::COLUMN_TIMESTAMP),
            trace: column(env, names::COLUMN_TRACE),
            schema_version: column(env, names::COLUMN_SCHEMA_VERSION),
        },
        standard_headers: env.parse(names::STANDARD_HEADERS, standard_headers)?,
        headers: placements(env.text(names::HEADERS)),
        envelope: placements(env.text(names::ENVELOPE)),
        ignore_missing,
        key_format: env.parse(names::KEY_FORMAT, str::parse)?,
        value_format: env.parse(names::VALUE_FORMAT, str::parse)?,
        header_format: env.parse(names::HEADER_FORMAT, str::parse)?,
        types: types(env)?,
        schema_name: template(names::SCHEMA_NAME)?,
        expand: env.flag(names::EXPAND_JSON)?.then_some(pruning),
        message_pruning: Pruning { nulls: drops(names::MESSAGE_NULLS)?, empty_arrays: false },
        tombstones: env.flag(names::TOMBSTONES)?,
        cloud_events_source: env
            .given(names::CLOUDEVENTS_SOURCE)
            .map(|_| template(names::CLOUDEVENTS_SOURCE))
            .transpose()?,
    })
}

fn unquote(name: &str) -> String {
    name.trim().trim_matches('"').to_owned()
}

pub fn column(env: &Variables, setting: &Setting) -> Choice {
    let names: Vec<String> =
        split_list(env.text(setting)).iter().map(|name| unquote(name)).collect();
    Choice {
        setting: setting.name,
        required: env.given(setting).is_some() && !names.is_empty(),
        names,
    }
}

fn placements(list: &str) -> Vec<Placement> {
    let placement = |item: &String| {
        let (column, name) = item.split_once(':').unwrap_or((item, item));
        Placement { column: unquote(column), name: unquote(name) }
    };
    split_list(list).iter().map(placement).collect()
}

fn standard_headers(list: &str) -> Result<StandardHeaders, String> {
    let chosen = split_list(&list.to_lowercase());
    let has = |name: &str| chosen.iter().any(|chosen| chosen == name);
    if !has("id")
        || !chosen.iter().all(|name| ["id", "event_type", "occurred_at"].contains(&&**name))
    {
        return Err("expected id, and perhaps event_type and occurred_at".to_owned());
    }
    Ok(StandardHeaders { event_type: has("event_type"), occurred_at: has("occurred_at") })
}

fn topic_rewrite(env: &Variables) -> Result<Option<Rewrite>> {
    match (env.given(names::TOPIC_REGEX), env.given(names::TOPIC_REPLACEMENT)) {
        (None, None) => Ok(None),
        (Some(_), Some(replacement)) => {
            env.parse(names::TOPIC_REGEX, |pattern| Rewrite::new(pattern, replacement).map(Some))
        }
        _ => Err(Error::settings("WALPOST_TOPIC_REGEX and WALPOST_TOPIC_REPLACEMENT go together")),
    }
}

fn types(env: &Variables) -> Result<Types> {
    let decimals = [
        ("precise", Decimals::Precise),
        ("string", Decimals::String),
        ("double", Decimals::Double),
    ];
    let bytea = [
        ("bytes", Bytea::Bytes),
        ("hex", Bytea::Hex),
        ("base64", Bytea::Base64),
        ("base64-url-safe", Bytea::Base64UrlSafe),
    ];
    let times = [
        ("adaptive", Times::Adaptive),
        ("adaptive_time_microseconds", Times::AdaptiveTimeMicroseconds),
        ("connect", Times::Connect),
    ];
    Ok(Types {
        decimals: env.one_of(names::DECIMALS, &decimals)?,
        bytea: env.one_of(names::BYTEA, &bytea)?,
        times: env.one_of(names::TIMES, &times)?,
    })
}

pub fn prefixes(list: &str) -> Result<Prefixes, String> {
    let mut prefixes = Prefixes::default();
    let caseless = |pattern: &str| text::whole_match(&format!("(?i){pattern}"));
    for item in &split_list(list) {
        match (item.strip_prefix('~'), item.strip_prefix("!~")) {
            (Some(pattern), _) => prefixes.include.push(caseless(pattern)?),
            (_, Some(pattern)) => prefixes.exclude.push(caseless(pattern)?),
            _ => prefixes.include.push(text::whole_match(&regex::escape(item))?),
        }
    }
    Ok(prefixes)
}
