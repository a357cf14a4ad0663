//! Values to bytes, as Kafka Connect's converters write them.

use std::io::Write;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::scalar;
use super::settings::{Format, Style};
use super::value::Value;

pub fn put(out: &mut Vec<u8>, text: &str) {
    out.extend_from_slice(text.as_bytes());
}

/// Writes each item, with `separator` between them.
pub fn join<T>(
    out: &mut Vec<u8>,
    separator: &str,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    for (at, item) in items.into_iter().enumerate() {
        put(out, if at == 0 { "" } else { separator });
        write(out, item);
    }
}

/// Escapes as Jackson does: controls, and characters beyond U+FFFF as surrogate pairs.
pub fn json_string(out: &mut Vec<u8>, mut text: &[u8]) {
    out.push(b'"');
    while let Some(at) =
        text.iter().position(|&b| !(0x20..0xf0).contains(&b) || b == b'"' || b == b'\\')
    {
        out.extend_from_slice(&text[..at]);
        text = &text[at..];
        let mut length = 1;
        match text[0] {
            b'"' | b'\\' => out.extend([b'\\', text[0]]),
            0x08 => put(out, "\\b"),
            0x0c => put(out, "\\f"),
            b'\n' => put(out, "\\n"),
            b'\r' => put(out, "\\r"),
            b'\t' => put(out, "\\t"),
            byte => {
                length = if byte < 0x20 { 1 } else { text.len().min(4) };
                for unit in String::from_utf8_lossy(&text[..length]).encode_utf16() {
                    let _ = write!(out, "\\u{unit:04X}");
                }
            }
        }
        text = &text[length..];
    }
    out.extend_from_slice(text);
    out.push(b'"');
}

pub fn json(out: &mut Vec<u8>, value: &Value<'_>, format: Format) {
    match value {
        Value::Null => put(out, "null"),
        Value::Text(text) => json_string(out, text),
        Value::Literal(text) => put(out, text),
        Value::Instant(number, _) => put(out, &number.to_string()),
        Value::Bytes(bytes) => json_string(out, STANDARD.encode(bytes).as_bytes()),
        Value::Decimal(digits) if format.numeric_decimals => {
            put(out, &scalar::java_decimal(digits))
        }
        Value::Decimal(digits) => json(out, &Value::Bytes(scalar::unscaled(digits)), format),
        Value::VariableDecimal(digits) => {
            let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            let unscaled = STANDARD.encode(scalar::unscaled(digits));
            let _ = write!(out, r#"{{"scale":{scale},"value":"{unscaled}"}}"#);
        }
        Value::Array(elements) => {
            out.push(b'[');
            join(out, ",", elements, |out, element| json(out, element, format));
            out.push(b']');
        }
    }
}

/// For the string and the simple style. Where Java would describe an object instead of its
/// contents, this writes the contents.
pub fn text(out: &mut Vec<u8>, value: &Value<'_>, style: Style) {
    let simple = style == Style::Simple;
    match value {
        Value::Null => put(out, "null"),
        Value::Text(text) => out.extend_from_slice(text),
        Value::Literal(text) => put(out, text),
        Value::Instant(_, text) => put(out, text),
        Value::Bytes(bytes) if simple => put(out, &STANDARD.encode(bytes)),
        Value::Bytes(bytes) => out.extend_from_slice(bytes),
        Value::Decimal(digits) => put(out, &scalar::java_decimal(digits)),
        Value::VariableDecimal(_) if simple => json(out, value, Format::default()),
        Value::VariableDecimal(digits) => put(out, digits),
        Value::Array(elements) => {
            out.push(b'[');
            join(out, if simple { "," } else { ", " }, elements, |out, element| match element {
                Value::Text(inner) if simple => quote(out, inner),
                Value::Bytes(_) => json(out, element, Format::default()),
                _ => text(out, element, style),
            });
            out.push(b']');
        }
    }
}

fn quote(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    for &byte in text {
        out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]));
    }
    out.push(b'"');
}
