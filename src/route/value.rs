//! Column values in Kafka Connect's data model, as Debezium maps Postgres's types to it.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};

use super::scalar;
use super::settings::{Bytea, Decimals, Times, Types};
use crate::row::Column;

/// Debezium's stand-ins for a timestamp of `infinity` and `-infinity`.
const INFINITIES: (i64, i64) = (9_223_372_036_825_200_000, -9_223_372_036_832_400_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// With the name of its Debezium type, if it has one.
    Text(Option<&'static str>),
    Enum,
    /// A number that is passed on as written, with its schema's type.
    Number(&'static str),
    Boolean,
    Float,
    Double,
    Decimal {
        precision: i32,
        scale: i32,
    },
    VariableDecimal,
    DecimalText,
    Bytea(Bytea),
    Zoned,
    Timestamp(Unit),
    Time(Unit),
    Date {
        connect: bool,
    },
    /// An object or an array inside a logical message.
    Document,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Micros,
    Millis,
    /// Milliseconds, in one of Kafka Connect's own types.
    Connect,
}

#[derive(Debug)]
pub enum Value<'a> {
    Null,
    Text(Cow<'a, [u8]>),
    /// A number or a boolean.
    Literal(Cow<'a, str>),
    /// A number that a header shows as a date or a time.
    Instant(i64, String),
    Bytes(Vec<u8>),
    /// In plain digits.
    Decimal(String),
    VariableDecimal(String),
    Array(Vec<Value<'static>>),
}

impl Kind {
    /// `None` for a type that walpost cannot write as Debezium does.
    pub fn of(column: &Column, types: Types) -> Option<Kind> {
        let is_coarse = (0..=3).contains(&column.modifier);
        let unit = |fine_only: bool| match types.times {
            Times::Connect => Unit::Connect,
            _ if is_coarse && !fine_only => Unit::Millis,
            _ => Unit::Micros,
        };
        Some(match column.type_name.as_str() {
            _ if column.labels.is_some() => Kind::Enum,
            "text" | "varchar" | "bpchar" | "char" | "name" | "citext" | "inet" | "cidr"
            | "macaddr" | "macaddr8" | "int4range" | "int8range" | "numrange" | "tsrange"
            | "tstzrange" | "daterange" => Kind::Text(None),
            "json" | "jsonb" => Kind::Text(Some("io.debezium.data.Json")),
            "uuid" => Kind::Text(Some("io.debezium.data.Uuid")),
            "xml" => Kind::Text(Some("io.debezium.data.Xml")),
            "ltree" => Kind::Text(Some("io.debezium.data.Ltree")),
            "int2" => Kind::Number("int16"),
            "int4" => Kind::Number("int32"),
            "int8" | "oid" => Kind::Number("int64"),
            super::message::NUMBER => Kind::Number("double"),
            super::message::DOCUMENT => Kind::Document,
            "bool" => Kind::Boolean,
            "float4" => Kind::Float,
            "float8" => Kind::Double,
            "numeric" => match (types.decimals, column.modifier - 4) {
                (Decimals::String, _) => Kind::DecimalText,
                (Decimals::Double, _) => Kind::Double,
                (Decimals::Precise, ..0) => Kind::VariableDecimal,
                // A negative scale sets the eleventh bit.
                (Decimals::Precise, packed) if packed & 0x400 != 0 => return None,
                (Decimals::Precise, packed) => {
                    Kind::Decimal { precision: packed >> 16, scale: packed & 0x3ff }
                }
            },
            "bytea" => Kind::Bytea(types.bytea),
            "timestamptz" => Kind::Zoned,
            "timestamp" => Kind::Timestamp(unit(false)),
            "time" => Kind::Time(unit(types.times == Times::AdaptiveTimeMicroseconds)),
            "date" => Kind::Date { connect: types.times == Times::Connect },
            _ => return None,
        })
    }

    /// `None` if the value has no counterpart, such as an array of several dimensions.
    pub fn read(self, is_array: bool, text: Option<&[u8]>) -> Option<Value<'_>> {
        let Some(text) = text else { return Some(Value::Null) };
        if !is_array {
            return self.read_scalar(text);
        }
        let elements = scalar::array_elements(text)?;
        let read =
            |element: &Option<Vec<u8>>| Some(self.read(false, element.as_deref())?.into_owned());
        elements.iter().map(read).collect::<Option<_>>().map(Value::Array)
    }

    fn read_scalar(self, bytes: &[u8]) -> Option<Value<'_>> {
        let owned = |text: String| Value::Text(text.into_bytes().into());
        if matches!(self, Kind::Text(_) | Kind::Enum | Kind::Document) {
            return Some(Value::Text(bytes.into()));
        }
        let text = str::from_utf8(bytes).ok()?;
        let is_finite = text.ends_with(|c: char| c.is_ascii_digit());
        let float =
            |text: String| if is_finite { Value::Literal(text.into()) } else { owned(text) };
        let scaled = |unit, micros: i64| match unit {
            Unit::Micros => Some(Value::Literal(micros.to_string().into())),
            Unit::Millis => Some(Value::Literal(micros.div_euclid(1000).to_string().into())),
            Unit::Connect => instant(micros.div_euclid(1000), micros),
        };
        Some(match self {
            Kind::Boolean => {
                Value::Literal(if text.starts_with('t') { "true" } else { "false" }.into())
            }
            Kind::Float => float(scalar::java_float(text.parse::<f32>().ok()?)),
            Kind::Double => float(scalar::java_float(text.parse::<f64>().ok()?)),
            Kind::Decimal { .. } | Kind::VariableDecimal if !is_finite => Value::Null,
            Kind::Decimal { .. } => Value::Decimal(text.to_owned()),
            Kind::VariableDecimal if text.contains('.') => {
                Value::VariableDecimal(text.trim_end_matches('0').trim_end_matches('.').to_owned())
            }
            Kind::VariableDecimal => Value::VariableDecimal(text.to_owned()),
            Kind::DecimalText => match text {
                "NaN" => owned("NAN".to_owned()),
                "Infinity" => owned("POSITIVE_INFINITY".to_owned()),
                "-Infinity" => owned("NEGATIVE_INFINITY".to_owned()),
                _ => Value::Text(bytes.into()),
            },
            Kind::Bytea(mode) => match (mode, hex::decode(text.strip_prefix("\\x")?).ok()?) {
                (Bytea::Bytes, bytes) => Value::Bytes(bytes),
                (Bytea::Hex, bytes) => owned(hex::encode(bytes)),
                (Bytea::Base64, bytes) => owned(STANDARD.encode(bytes)),
                (Bytea::Base64UrlSafe, bytes) => owned(URL_SAFE.encode(bytes)),
            },
            Kind::Zoned => {
                Value::Text(scalar::rfc3339(bytes).map_or(bytes.into(), |t| t.to_vec().into()))
            }
            Kind::Timestamp(_) if text == "infinity" => {
                Value::Literal(INFINITIES.0.to_string().into())
            }
            Kind::Timestamp(_) if text == "-infinity" => {
                Value::Literal(INFINITIES.1.to_string().into())
            }
            Kind::Timestamp(unit) => scaled(unit, scalar::epoch_micros(bytes)?)?,
            Kind::Time(unit) => scaled(unit, scalar::time_micros(bytes)?)?,
            Kind::Date { connect: false } => {
                Value::Literal(scalar::epoch_days(bytes)?.to_string().into())
            }
            Kind::Date { .. } => instant(scalar::epoch_days(bytes)?, scalar::epoch_micros(bytes)?)?,
            Kind::Number(_) | Kind::Text(_) | Kind::Enum | Kind::Document => {
                Value::Literal(text.into())
            }
        })
    }
}

/// Connect picks the form by the value, not by the type.
fn instant(number: i64, micros: i64) -> Option<Value<'static>> {
    let format = match micros.div_euclid(1000) {
        0..86_400_000 => "%H:%M:%S%.3fZ",
        millis if millis % 86_400_000 == 0 => "%Y-%m-%d",
        _ => "%Y-%m-%dT%H:%M:%S%.3fZ",
    };
    let time = jiff::Timestamp::from_microsecond(micros).ok()?;
    Some(Value::Instant(number, time.strftime(format).to_string()))
}

impl Value<'_> {
    fn into_owned(self) -> Value<'static> {
        match self {
            Value::Null => Value::Null,
            Value::Text(text) => Value::Text(text.into_owned().into()),
            Value::Literal(text) => Value::Literal(text.into_owned().into()),
            Value::Instant(number, text) => Value::Instant(number, text),
            Value::Bytes(bytes) => Value::Bytes(bytes),
            Value::Decimal(digits) => Value::Decimal(digits),
            Value::VariableDecimal(digits) => Value::VariableDecimal(digits),
            Value::Array(elements) => Value::Array(elements),
        }
    }
}
