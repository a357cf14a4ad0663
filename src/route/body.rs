//! A column as a key, a value or a header, and the envelope around a payload.

use super::Build;
use super::encode::{self, join, json_string, put};
use super::expand::{self, Json, Unexpandable, end_field};
use super::plan::Field;
use super::settings::{Bytea, Format, Pruning, Style};
use super::value::{Kind, Value};
use crate::record::Part;

/// A field that is ready to be written.
enum Content<'a> {
    Plain(Value<'a>),
    Expanded(Json<'a>),
}

impl<'a> Build<'a> {
    pub(super) fn value(&mut self) -> Part {
        let (payload, settings) = (&self.layout.payload, self.settings);
        let is_blank = |text: &[u8]| text.iter().all(|&byte| byte <= b' ');
        if settings.tombstones && self.text(payload.position).is_none_or(is_blank) {
            Part::Null
        } else if settings.envelope.is_empty() {
            self.converted(payload, settings.value_format, settings.expand)
        } else {
            self.envelope()
        }
    }

    pub(super) fn converted(
        &mut self,
        field: &'a Field,
        format: Format,
        expand: Option<Pruning>,
    ) -> Part {
        let is_array = || self.plan.relation.columns[field.position].is_array;
        let is_verbatim = match field.kind {
            None => true,
            Some(Kind::Text(_) | Kind::Number(_)) => format.style != Style::Json && !is_array(),
            Some(Kind::Bytea(Bytea::Bytes)) => format.raw_bytea && !is_array(),
            Some(_) => false,
        };
        let is_bytea = || self.plan.relation.columns[field.position].type_name == "bytea";
        if is_verbatim && (expand.is_none() || is_bytea()) {
            return self.raw(field.position);
        }
        let (content, name) = (self.content(field, format, expand), self.plan.name(field.position));
        match &content {
            Content::Plain(Value::Null) if format.style != Style::Json => Part::Null,
            Content::Plain(value) if format.style != Style::Json => {
                self.draft.make(|out| encode::text(out, value, format.style))
            }
            _ => self.draft.make(|out| {
                let schema = |out: &mut Vec<u8>| content.write_schema(out, field, name);
                with_schema(out, format, schema, |out| content.write(out, format));
            }),
        }
    }

    fn content(&mut self, field: &Field, format: Format, expand: Option<Pruning>) -> Content<'a> {
        let (column, text) =
            (&self.plan.relation.columns[field.position], self.text(field.position));
        let kind = field.kind.unwrap_or(Kind::Text(None));
        let is_array = column.is_array && field.kind.is_some();
        let pruning = match kind {
            Kind::Document => Some(self.settings.message_pruning),
            Kind::Text(_) if !is_array => expand,
            _ => None,
        };
        match text.zip(pruning).map(|(text, pruning)| Json::parse(text, pruning)) {
            // What no schema can describe stays a string, so that readers of the schema can read it.
            Some(Ok(json)) if !format.schema || json.shape().is_some() => {
                return Content::Expanded(json);
            }
            Some(Err(Unexpandable::TooDeep)) => self.draft.spoil(format!(
                "its {} is nested more than {} levels deep",
                column.name,
                expand::MAX_DEPTH
            )),
            _ => {}
        }
        Content::Plain(kind.read(is_array, text).unwrap_or_else(|| {
            self.draft.spoil(format!("its {} has no counterpart in Kafka Connect", column.name));
            Value::Null
        }))
    }

    /// Always JSON, whatever the style.
    fn envelope(&mut self) -> Part {
        let (plan, layout, format) = (self.plan, self.layout, self.settings.value_format);
        let payload = self.content(&layout.payload, format, self.settings.expand);
        let mut fields = vec![("payload", &layout.payload, payload)];
        for (name, field) in &layout.envelope {
            fields.push((name, field, self.content(field, format, None)));
        }
        let mut schema_name = String::new();
        self.fill(&layout.schema_name, &mut schema_name);
        let version = layout.schema_version.and_then(|column| self.text(column));

        let schema = |out: &mut Vec<u8>| {
            put(out, r#"{"type":"struct","fields":["#);
            join(out, ",", &fields, |out, (name, field, content)| {
                content.write_schema(out, field, plan.name(field.position));
                end_field(out, name);
            });
            put(out, r#"],"optional":false,"name":"#);
            json_string(out, schema_name.as_bytes());
            if let Some(version) = version {
                put(out, r#","version":"#);
                out.extend_from_slice(version);
            }
        };
        let body = |out: &mut Vec<u8>| {
            out.push(b'{');
            join(out, ",", &fields, |out, (name, _, content)| {
                json_string(out, name.as_bytes());
                out.push(b':');
                content.write(out, format);
            });
            out.push(b'}');
        };
        self.draft.make(|out| with_schema(out, format, schema, body))
    }
}

impl Content<'_> {
    fn write(&self, out: &mut Vec<u8>, format: Format) {
        match self {
            Content::Plain(value) => encode::json(out, value, format),
            Content::Expanded(json) => json.write(out),
        }
    }

    fn write_schema(&self, out: &mut Vec<u8>, field: &Field, column: &str) {
        match self {
            Content::Plain(_) => out.extend_from_slice(&field.schema),
            Content::Expanded(json) => json.shape().iter().for_each(|s| s.write(out, Some(column))),
        }
    }
}

fn with_schema(
    out: &mut Vec<u8>,
    format: Format,
    schema: impl FnOnce(&mut Vec<u8>),
    body: impl FnOnce(&mut Vec<u8>),
) {
    if !format.schema {
        return body(out);
    }
    put(out, r#"{"schema":"#);
    schema(out);
    put(out, r#"},"payload":"#);
    body(out);
    out.push(b'}');
}
