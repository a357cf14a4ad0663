//! JSON payloads as structures: read without rounding a number, and given a schema.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::encode::{join, json_string, put};
use super::settings::Pruning;

pub const MAX_DEPTH: usize = 256;

#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's entries in their order, with the values unparsed.
pub struct Entries<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Entries<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Entries<'de>, M::Error> {
                let mut entries = Vec::new();
                while let Some((Text(name), value)) = map.next_entry()? {
                    entries.push((name, value));
                }
                Ok(Entries(entries))
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

impl Entries<'_> {
    /// A repeated name keeps its first place and its last value.
    pub fn without_repeats(mut self) -> Self {
        let repeats = |at: usize| self.0[..at].iter().any(|(name, _)| *name == self.0[at].0);
        if self.0.len() <= 32 && !(0..self.0.len()).any(repeats) {
            return self;
        }
        let mut last: HashMap<_, _> = self.0.iter().cloned().collect();
        self.0.retain_mut(|(name, value)| last.remove(name).map(|last| *value = last).is_some());
        self
    }
}

pub enum Json<'a> {
    /// `null`, a boolean or a number, as written.
    Literal(&'a str),
    String(Cow<'a, str>),
    Array(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
}

pub enum Unexpandable {
    NotJson,
    TooDeep,
}

impl From<serde_json::Error> for Unexpandable {
    fn from(_: serde_json::Error) -> Unexpandable {
        Unexpandable::NotJson
    }
}

impl<'a> Json<'a> {
    /// Only an object or an array is expanded.
    pub fn parse(text: &'a [u8], pruning: Pruning) -> Result<Json<'a>, Unexpandable> {
        let text = str::from_utf8(text).ok().filter(|text| text.starts_with(['{', '[']));
        Json::parse_at(text.ok_or(Unexpandable::NotJson)?, pruning, 1)
    }

    fn parse_at(text: &'a str, pruning: Pruning, depth: usize) -> Result<Json<'a>, Unexpandable> {
        let inner = |value: &'a RawValue| Json::parse_at(value.get(), pruning, depth + 1);
        Ok(match text.as_bytes().first() {
            Some(b'{' | b'[') if depth > MAX_DEPTH => return Err(Unexpandable::TooDeep),
            Some(b'{') => {
                let mut fields = Vec::new();
                for (name, value) in serde_json::from_str::<Entries<'_>>(text)?.without_repeats().0
                {
                    match inner(value)? {
                        Json::Literal("null") if pruning.nulls => {}
                        Json::Array(items) if items.is_empty() && pruning.empty_arrays => {}
                        value => fields.push((name, value)),
                    }
                }
                Json::Object(fields)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                Json::Array(items.into_iter().map(inner).collect::<Result<_, _>>()?)
            }
            Some(b'"') => Json::String(serde_json::from_str::<Text<'_>>(text)?.0),
            _ => Json::Literal(text),
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Json::Literal(text) => put(out, text),
            Json::String(text) => json_string(out, text.as_bytes()),
            Json::Array(items) => {
                out.push(b'[');
                join(out, ",", items, |out, item| item.write(out));
                out.push(b']');
            }
            Json::Object(fields) => {
                out.push(b'{');
                join(out, ",", fields, |out, (name, value)| {
                    json_string(out, name.as_bytes());
                    out.push(b':');
                    value.write(out);
                });
                out.push(b'}');
            }
        }
    }

    /// `None` if an array holds values that no one schema fits, such as a number and a string.
    pub fn shape(&self) -> Option<Shape<'_>> {
        Some(match self {
            Json::Literal("null") => Shape::Null,
            Json::Literal("true" | "false") => Shape::Simple("boolean"),
            Json::Literal(number) => Shape::Number(Width::of(number)),
            Json::String(_) => Shape::Simple("string"),
            Json::Array(items) => {
                let mut shapes = items.iter().map(Json::shape);
                Shape::Array(Box::new(shapes.try_fold(Shape::Nothing, |all, one| all.merge(one?))?))
            }
            Json::Object(fields) => {
                let shapes = fields.iter().map(|(name, value)| Some((&**name, value.shape()?)));
                Shape::Struct(shapes.collect::<Option<_>>()?)
            }
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    Int32,
    Int64,
    Double,
}

impl Width {
    pub fn of(number: &str) -> Width {
        match number.parse::<i64>() {
            Ok(integer) if i32::try_from(integer).is_ok() => Width::Int32,
            Ok(_) => Width::Int64,
            Err(_) => Width::Double,
        }
    }
}

pub enum Shape<'a> {
    /// The items of an empty array.
    Nothing,
    Null,
    Simple(&'static str),
    Number(Width),
    Array(Box<Shape<'a>>),
    Struct(Vec<(&'a str, Shape<'a>)>),
}

impl<'a> Shape<'a> {
    fn merge(self, other: Shape<'a>) -> Option<Shape<'a>> {
        Some(match (self, other) {
            (Shape::Nothing, shape) | (shape, Shape::Nothing) => shape,
            (Shape::Null, shape) | (shape, Shape::Null) => shape,
            (Shape::Simple(a), Shape::Simple(b)) if a == b => Shape::Simple(a),
            (Shape::Number(a), Shape::Number(b)) => Shape::Number(a.max(b)),
            (Shape::Array(a), Shape::Array(b)) => Shape::Array(Box::new(a.merge(*b)?)),
            (Shape::Struct(mut fields), Shape::Struct(others)) => {
                for (name, shape) in others {
                    match fields.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, known)) => {
                            *known = std::mem::replace(known, Shape::Nothing).merge(shape)?
                        }
                        None => fields.push((name, shape)),
                    }
                }
                Shape::Struct(fields)
            }
            _ => return None,
        })
    }

    /// Writes the schema without its closing brace. Structs are named by their path, which starts
    /// over inside an array of arrays.
    pub fn write(&self, out: &mut Vec<u8>, path: Option<&str>) {
        put(out, r#"{"type":""#);
        match self {
            Shape::Nothing => put(out, "string\""),
            Shape::Null => put(out, "bytes\""),
            Shape::Simple(name) => put(out, &format!("{name}\"")),
            Shape::Number(width) => put(out, ["int32\"", "int64\"", "double\""][*width as usize]),
            Shape::Array(items) => {
                put(out, r#"array","items":"#);
                items.write(out, path.filter(|_| !matches!(**items, Shape::Array(_))));
                out.push(b'}');
            }
            Shape::Struct(fields) => {
                put(out, r#"struct","fields":["#);
                join(out, ",", fields, |out, (name, shape)| {
                    let is_nested = matches!(shape, Shape::Array(_) | Shape::Struct(_));
                    let inner = path.filter(|_| is_nested).map(|path| format!("{path}.{name}"));
                    shape.write(out, Some(inner.as_deref().unwrap_or(name)));
                    end_field(out, name);
                });
                out.push(b']');
            }
        }
        put(out, r#","optional":true"#);
        if let (Shape::Struct(_), Some(path)) = (self, path) {
            put(out, r#","name":"#);
            json_string(out, path.as_bytes());
        }
    }
}

/// Closes the schema of a struct's field.
pub fn end_field(out: &mut Vec<u8>, name: &str) {
    put(out, r#","field":"#);
    json_string(out, name.as_bytes());
    out.push(b'}');
}
