//! From a row to a record. Every source and every format goes through [`Router::route`].

mod body;
mod encode;
mod expand;
mod headers;
pub mod message;
mod plan;
mod scalar;
mod schema;
pub mod settings;
pub mod template;
mod value;

use std::ops::Range;
use std::sync::Arc;

use self::plan::Layout;
pub use self::plan::Plan;
pub use self::settings::{Choice, Settings};
use self::template::Piece;
use crate::record::{self, Draft, Part, Record};
use crate::row::Row;
use crate::text;

/// One outbox event: a row, and how to read it.
#[derive(Clone, Debug)]
pub struct Event {
    pub plan: Arc<Plan>,
    pub row: Row,
}

impl Event {
    pub fn id(&self) -> Option<&[u8]> {
        self.row.get(self.plan.id?)
    }

    /// Empty if there is none.
    pub fn event_type(&self) -> &[u8] {
        let column = self.plan.layout.as_ref().ok().and_then(|layout| layout.event_type);
        column.and_then(|column| self.row.get(column)).unwrap_or_default()
    }

    /// The same for an event whether it is read from the log or, its status changed, from the
    /// table. The payload is included because nothing forces ids to be unique.
    pub fn digest(&self) -> [u8; 32] {
        let table = self.plan.relation.qualified_name();
        match (self.id(), &self.plan.layout) {
            (Some(id), Ok(layout)) => {
                let payload = self.row.get(layout.payload.position).unwrap_or_default();
                digest(&[table.as_bytes(), id, payload])
            }
            _ => digest(&[table.as_bytes(), self.row.as_bytes()]),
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
        match &plan.layout {
            Ok(layout) => {
                let (settings, spans, draft) = (&*plan.settings, &self.spans, &mut self.draft);
                Build { plan, layout, settings, row, spans, draft }.record();
            }
            Err(misfit) => self.draft.spoil(misfit.to_string()),
        }
        self.draft.over(row)
    }
}

struct Build<'a> {
    plan: &'a Plan,
    layout: &'a Layout,
    settings: &'a Settings,
    row: &'a [u8],
    spans: &'a [Option<Range<usize>>],
    draft: &'a mut Draft,
}

impl<'a> Build<'a> {
    fn record(&mut self) {
        self.topic();
        if let Some(key) = &self.layout.key {
            self.draft.key = self.converted(key, self.settings.key_format, None);
        }
        self.draft.value = self.value();
        self.headers();
        self.draft.event_type =
            self.layout.event_type.map_or(Part::Null, |column| self.printed(column));
        self.draft.occurred_at =
            self.layout.occurred_at.and_then(|column| scalar::epoch_micros(self.text(column)?));
        self.draft.timestamp = self.layout.timestamp.and_then(|column| self.millis(column));
        if let Some(text) = self.layout.partition.and_then(|column| self.text(column)) {
            let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
            self.draft.partition = number.filter(|&partition| partition >= 0);
            if self.draft.partition.is_none() {
                self.draft.spoil(format!("{} is not a partition", text::quoted(Some(text))));
            }
        }
    }

    fn text(&self, column: usize) -> Option<&'a [u8]> {
        self.spans[column].clone().map(|span| &self.row[span])
    }

    fn printed(&self, column: usize) -> Part {
        self.spans[column].clone().map_or(Part::Null, Part::Row)
    }

    /// As Postgres prints it, except that bytea is its bytes.
    fn raw(&mut self, column: usize) -> Part {
        let is_bytea = || self.plan.relation.columns[column].type_name == "bytea";
        let digits = self.text(column).and_then(|text| text.strip_prefix(b"\\x"));
        let Some(digits) = digits.filter(|_| is_bytea()) else { return self.printed(column) };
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

    /// Returns false, and spoils the record, if a column is NULL.
    fn fill(&mut self, template: &[Piece<usize>], out: &mut String) -> bool {
        for piece in template {
            match piece {
                Piece::Text(text) => out.push_str(text),
                Piece::Column(column) => {
                    let Some(text) = self.text(*column) else {
                        self.draft.spoil(format!("its {} is NULL", self.plan.name(*column)));
                        return false;
                    };
                    out.push_str(&String::from_utf8_lossy(text));
                }
            }
        }
        true
    }

    fn topic(&mut self) {
        let mut topic = std::mem::take(&mut self.draft.topic);
        if !self.fill(&self.layout.topic, &mut topic) {
            return;
        }
        if let Some(rewrite) = &self.settings.topic_rewrite {
            rewrite.apply(&mut topic);
        }
        if !record::is_legal_topic(&topic) {
            self.draft.spoil(format!(
                "{} is not a legal topic: Kafka allows 1 to 249 letters, digits, '.', '_' and '-'",
                text::quoted(Some(topic.as_bytes())),
            ));
        }
        self.draft.topic = topic;
    }

    /// `None`, which means the time of sending, for NULL and for what Kafka cannot express.
    fn millis(&self, column: usize) -> Option<i64> {
        let text = str::from_utf8(self.text(column)?).ok()?;
        let millis = text
            .parse()
            .ok()
            .or_else(|| Some(scalar::epoch_micros(text.as_bytes())?.div_euclid(1000)));
        millis.filter(|&millis| millis >= 0)
    }
}
