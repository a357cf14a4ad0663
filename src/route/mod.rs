//! From a row to a record.

mod plan;
mod template;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

pub use self::plan::{Choice, Plan, Settings};
use self::template::Piece;
use crate::record::{self, Draft, Part, Record};
use crate::row::{Row, oid};
use crate::text;

/// One outbox event: a row, and how to read it.
#[derive(Clone, Debug)]
pub struct Event {
    pub plan: Arc<Plan>,
    pub row: Row,
}

impl Event {
    pub fn id(&self) -> Option<&[u8]> {
        self.row.get(self.plan.id)
    }

    /// The same for an event whether it is read from the log or, its status changed, from the
    /// table. The payload is included because nothing forces ids to be unique.
    pub fn digest(&self) -> [u8; 32] {
        let table = self.plan.relation.qualified_name();
        match self.id() {
            Some(id) => {
                let payload = self.row.get(self.plan.payload).unwrap_or_default();
                digest(&[table.as_bytes(), id, payload])
            }
            None => digest(&[table.as_bytes(), self.row.as_bytes()]),
        }
    }
}

pub fn digest(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = openssl::sha::Sha256::new();
    for part in parts {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finish()
}

#[derive(Default)]
pub struct Router {
    draft: Draft,
    spans: Vec<Option<Range<usize>>>,
}

impl Router {
    pub fn route<'a>(&'a mut self, event: &'a Event) -> Record<'a> {
        let (plan, row) = (&*event.plan, event.row.as_bytes());
        self.spans.clear();
        self.spans.extend(event.row.spans());
        self.draft.clear();
        let mut build = Build { plan, row, spans: &self.spans, draft: &mut self.draft };
        build.topic();
        build.draft.key = plan.key.map_or(Part::Null, |key| build.bytes(key));
        build.draft.value = build.bytes(plan.payload);
        build.headers();
        self.draft.over(row)
    }
}

struct Build<'a> {
    plan: &'a Plan,
    row: &'a [u8],
    spans: &'a [Option<Range<usize>>],
    draft: &'a mut Draft,
}

impl<'a> Build<'a> {
    fn text(&self, column: usize) -> Option<&'a [u8]> {
        self.spans[column].clone().map(|span| &self.row[span])
    }

    fn bytes(&mut self, column: usize) -> Part {
        let Some(span) = self.spans[column].clone() else { return Part::Null };
        match self.row[span.clone()].strip_prefix(b"\\x") {
            Some(digits) if self.plan.relation.columns[column].type_oid == oid::BYTEA => {
                let mut decoded = Ok(());
                let part = self.draft.make(|out| {
                    let start = out.len();
                    out.resize(start + digits.len() / 2, 0);
                    decoded = hex::decode_to_slice(digits, &mut out[start..]);
                });
                if decoded.is_err() {
                    self.draft.spoil("a bytea value is not in hex format".to_owned());
                }
                part
            }
            _ => Part::Row(span),
        }
    }

    fn topic(&mut self) {
        for piece in &self.plan.topic {
            match piece {
                Piece::Text(text) => self.draft.topic.push_str(text),
                Piece::Column(column) => {
                    let Some(text) = self.text(*column) else {
                        let name = &self.plan.relation.columns[*column].name;
                        self.draft.topic.clear();
                        return self.draft.spoil(format!("it has no topic: {name} is NULL"));
                    };
                    self.draft.topic.push_str(&String::from_utf8_lossy(text));
                }
            }
        }
        if !record::is_legal_topic(&self.draft.topic) {
            self.draft.spoil(format!(
                "{} is not a legal topic: Kafka allows 1 to 249 letters, digits, '.', '_' and '-'",
                text::quoted(Some(self.draft.topic.as_bytes())),
            ));
        }
    }

    fn headers(&mut self) {
        let id = self.bytes(self.plan.id);
        self.draft.add_header("id", id);
        if let Some(column) = self.plan.event_type {
            let event_type = self.bytes(column);
            self.draft.add_header("event_type", event_type);
        }
        if let Some(column) = self.plan.occurred_at {
            let time = self.rfc3339(column);
            self.draft.add_header("occurred_at", time);
        }
        if let Some(column) = self.plan.headers
            && let Some(json) = self.text(column).filter(|json| json.trim_ascii() != b"null")
        {
            let mut parser = serde_json::Deserializer::from_slice(json);
            if parser
                .deserialize_map(HeaderEntries(self.draft))
                .and_then(|()| parser.end())
                .is_err()
            {
                let name = &self.plan.relation.columns[column].name;
                self.draft.spoil(format!("its {name} column is not a JSON object"));
            }
        }
    }

    /// Sessions print times as `2024-03-05 10:15:30.1234+00`. One that RFC 3339 cannot express,
    /// such as `infinity`, stays as it is.
    fn rfc3339(&mut self, column: usize) -> Part {
        let type_oid = self.plan.relation.columns[column].type_oid;
        let time = self
            .text(column)
            .filter(|_| matches!(type_oid, oid::TIMESTAMP | oid::TIMESTAMPTZ))
            .map(|text| text.strip_suffix(b"+00").unwrap_or(text))
            .filter(|text| text.len() >= 19 && text[10] == b' ' && !text.ends_with(b"BC"));
        let Some(time) = time else { return self.bytes(column) };
        self.draft.make(|out| {
            let mut stamp = *b"0000-00-00T00:00:00.000000Z";
            let length = time.len().min(26);
            stamp[..length].copy_from_slice(&time[..length]);
            stamp[10] = b'T';
            out.extend_from_slice(&stamp);
        })
    }
}

/// Adds each entry of a JSON object as a header: a string as its text, null as a null value, and
/// anything else as its JSON.
struct HeaderEntries<'a>(&'a mut Draft);

impl<'de> Visitor<'de> for HeaderEntries<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut entries: M) -> Result<(), M::Error> {
        while let Some((name, json)) = entries.next_entry::<String, &RawValue>()? {
            // Consumers deduplicate on the last `id` header, so nothing may shadow it.
            if name == "id" {
                continue;
            }
            let value = match serde_json::from_str::<Option<String>>(json.get()) {
                Ok(Some(text)) => self.0.copy(text.as_bytes()),
                Ok(None) => Part::Null,
                Err(_) => self.0.copy(json.get().as_bytes()),
            };
            self.0.add_header(&name, value);
        }
        Ok(())
    }
}
