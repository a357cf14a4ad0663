//! Events with no table: logical messages whose content is a JSON object.
//!
//! Each field becomes a column of a relation of the message's own, so that a message is routed and
//! parked exactly as a row is.

use std::borrow::Cow;
use std::sync::Arc;

use regex::Regex;

use super::expand::{Entries, Text, Width};
use super::{Event, Plan, Settings};
use crate::lsn::Lsn;
use crate::row::{Column, Relation, Row};

/// Type names that no table can have.
pub(super) const NUMBER: &str = "JSON number";
pub(super) const DOCUMENT: &str = "JSON document";

const MAX_FIELDS: usize = 1_600;

/// The prefixes that mark a message as an event.
#[derive(Clone, Debug, Default)]
pub struct Prefixes {
    pub include: Vec<Regex>,
    pub exclude: Vec<Regex>,
}

impl Prefixes {
    pub fn accept(&self, prefix: &str) -> bool {
        let any = |patterns: &[Regex]| patterns.iter().any(|pattern| pattern.is_match(prefix));
        any(&self.include) && !any(&self.exclude)
    }
}

pub struct Messages {
    prefixes: Prefixes,
    settings: Arc<Settings>,
    /// Most messages have the fields of the one before.
    last: Option<Arc<Plan>>,
}

impl Messages {
    pub fn new(prefixes: &Prefixes, settings: &Arc<Settings>) -> Messages {
        Messages { prefixes: prefixes.clone(), settings: settings.clone(), last: None }
    }

    pub fn event(
        &mut self,
        prefix: &str,
        content: &[u8],
        transactional: bool,
        at: Lsn,
    ) -> Option<Event> {
        if !self.prefixes.accept(prefix) {
            return None;
        }
        let mut defect = (!transactional)
            .then_some("the message is not transactional, so its transaction may have rolled back");
        let fields = fields(content).unwrap_or_else(|| {
            defect = Some("the message is not a JSON object in UTF-8 with at most 1,600 fields");
            // Its position serves as an id, by which it can be discarded.
            let id = self.settings.columns.id.names.first().cloned().unwrap_or_default();
            let content = format!("\\x{}", hex::encode(content));
            vec![
                (id.into(), "text", Some(at.to_string().into())),
                ("content".into(), "bytea", Some(content.into())),
            ]
        });
        let fits = |plan: &Arc<Plan>| {
            let relation = &plan.relation;
            let columns = relation.columns.iter().map(|column| (&*column.name, &*column.type_name));
            relation.name == prefix
                && relation.defect.as_deref() == defect
                && columns.eq(fields.iter().map(|(name, type_name, _)| (&**name, *type_name)))
        };
        let plan = self.last.take().filter(fits).unwrap_or_else(|| {
            let relation = Relation {
                schema: "message".to_owned(),
                name: prefix.to_owned(),
                columns: fields
                    .iter()
                    .map(|(name, type_name, _)| Column::plain(name, type_name))
                    .collect(),
                table_oid: None,
                defect: defect.map(str::to_owned),
            };
            Arc::new(Plan::or_unroutable(&self.settings, relation))
        });
        let row =
            Row::from_values(fields.iter().map(|(.., value)| value.as_deref().map(str::as_bytes)));
        Some(Event { plan: self.last.insert(plan).clone(), row })
    }
}

type MessageField<'a> = (Cow<'a, str>, &'static str, Option<Cow<'a, str>>);

fn fields(content: &[u8]) -> Option<Vec<MessageField<'_>>> {
    let entries = serde_json::from_slice::<Entries<'_>>(content).ok()?.without_repeats().0;
    if entries.len() > MAX_FIELDS {
        return None;
    }
    let fields = entries.into_iter().map(|(name, value)| {
        let json = value.get();
        let (type_name, text) = match json.as_bytes().first()? {
            b'n' => ("text", None),
            b'"' => ("text", Some(serde_json::from_str::<Text<'_>>(json).ok()?.0)),
            b't' | b'f' => ("bool", Some(json.into())),
            b'{' | b'[' => (DOCUMENT, Some(json.into())),
            _ => (["int4", "int8", NUMBER][Width::of(json) as usize], Some(json.into())),
        };
        Some((name, type_name, text))
    });
    fields.collect()
}
