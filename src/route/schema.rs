//! The JSON form of a column's Kafka Connect schema.
//!
//! Schemas are returned without their closing brace, because a struct's field adds its name there.

use super::encode::{self, json_string, put};
use super::settings::{Bytea, Format};
use super::value::{Kind, Unit};
use crate::row::Column;

pub fn of_column(column: &Column, kind: Kind, format: Format) -> Vec<u8> {
    let mut out = Vec::new();
    if column.is_array {
        put(&mut out, r#"{"type":"array","items":"#);
        of_kind(&mut out, column, kind, true);
        put(&mut out, &format!(r#"}},"optional":{}"#, column.nullable));
        return out;
    }
    of_kind(&mut out, column, kind, column.nullable);
    let default = column.default.as_deref().and_then(|default| default_text(default, column, kind));
    if let Some(value) = default.as_ref().and_then(|text| kind.read(false, Some(text.as_bytes()))) {
        put(&mut out, r#","default":"#);
        encode::json(&mut out, &value, format);
    }
    out
}

fn of_kind(out: &mut Vec<u8>, column: &Column, kind: Kind, optional: bool) {
    const VARIABLE_DECIMAL: &str = r#""struct","fields":[{"type":"int32","optional":false,"field":"scale"},{"type":"bytes","optional":false,"field":"value"}]"#;
    let (type_name, name) = match kind {
        Kind::Text(name) => ("string", name),
        Kind::Enum => ("string", Some("io.debezium.data.Enum")),
        Kind::Number(type_name) => (type_name, None),
        Kind::Boolean => ("boolean", None),
        Kind::Float => ("float", None),
        Kind::Double => ("double", None),
        Kind::Decimal { .. } => ("bytes", Some("org.apache.kafka.connect.data.Decimal")),
        Kind::VariableDecimal => ("", Some("io.debezium.data.VariableScaleDecimal")),
        Kind::Bytea(Bytea::Bytes) => ("bytes", None),
        Kind::DecimalText | Kind::Bytea(_) | Kind::Document => ("string", None),
        Kind::Zoned => ("string", Some("io.debezium.time.ZonedTimestamp")),
        Kind::Timestamp(Unit::Micros) => ("int64", Some("io.debezium.time.MicroTimestamp")),
        Kind::Timestamp(Unit::Millis) => ("int64", Some("io.debezium.time.Timestamp")),
        Kind::Timestamp(Unit::Connect) => {
            ("int64", Some("org.apache.kafka.connect.data.Timestamp"))
        }
        Kind::Time(Unit::Micros) => ("int64", Some("io.debezium.time.MicroTime")),
        Kind::Time(Unit::Millis) => ("int32", Some("io.debezium.time.Time")),
        Kind::Time(Unit::Connect) => ("int32", Some("org.apache.kafka.connect.data.Time")),
        Kind::Date { connect: false } => ("int32", Some("io.debezium.time.Date")),
        Kind::Date { connect: true } => ("int32", Some("org.apache.kafka.connect.data.Date")),
    };
    match kind {
        Kind::VariableDecimal => put(out, &format!(r#"{{"type":{VARIABLE_DECIMAL}"#)),
        _ => put(out, &format!(r#"{{"type":"{type_name}""#)),
    }
    put(out, &format!(r#","optional":{optional}"#));
    if let Some(name) = name {
        put(out, &format!(r#","name":"{name}","version":1"#));
    }
    match kind {
        Kind::VariableDecimal => put(out, r#","doc":"Variable scaled decimal""#),
        Kind::Decimal { precision, scale } => put(
            out,
            &format!(
                r#","parameters":{{"scale":"{scale}","connect.decimal.precision":"{precision}"}}"#
            ),
        ),
        Kind::Enum => {
            put(out, r#","parameters":{"allowed":"#);
            json_string(out, column.labels.as_deref().unwrap_or_default().join(",").as_bytes());
            out.push(b'}');
        }
        _ => {}
    }
}

/// A default such as `'NEW'::character varying`, as the column would print it. For one that is
/// computed, Debezium shows the type's zero.
fn default_text(expression: &str, column: &Column, kind: Kind) -> Option<String> {
    let literal = match expression.strip_prefix('\'') {
        Some(quoted) => quoted.rsplit_once('\'').map(|(inside, _)| inside.replace("''", "'")),
        None if expression.starts_with("NULL") => return None,
        None if expression.parse::<f64>().is_ok() || expression.parse::<bool>().is_ok() => {
            Some(expression.to_owned())
        }
        None => None,
    };
    let zero = match kind {
        Kind::Bytea(_) => return None,
        Kind::Text(_) if column.type_name == "uuid" => "00000000-0000-0000-0000-000000000000",
        Kind::Text(_) if column.type_name.starts_with("json") => "{}",
        Kind::Text(_) if !expression.contains('(') => expression,
        Kind::Text(_) | Kind::Enum => "",
        Kind::Boolean => "false",
        Kind::Zoned | Kind::Timestamp(_) => "1970-01-01 00:00:00",
        Kind::Date { .. } => "1970-01-01",
        _ => "0",
    };
    let text = literal.unwrap_or_else(|| zero.to_owned());
    Some(match kind {
        Kind::Decimal { scale: scale @ 1.., .. } => {
            let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
            format!("{whole}.{fraction:0<width$.width$}", width = scale as usize)
        }
        _ => text,
    })
}
