//! A record's headers.

use super::Build;
use super::expand::{Entries, Text};
use super::scalar;
use super::settings::Style;
use super::template::Piece;
use crate::record::Part;

impl Build<'_> {
    pub(super) fn headers(&mut self) {
        let (layout, settings) = (self.layout, self.settings);
        let id = self.converted(&layout.id, settings.header_format, None);
        self.draft.add_header("id", id);
        if let Some(column) = layout.event_type.filter(|_| settings.standard_headers.event_type) {
            let event_type = self.raw(column);
            self.draft.add_header("event_type", event_type);
        }
        if let Some(column) = layout.occurred_at.filter(|_| settings.standard_headers.occurred_at) {
            let time = self.rfc3339(column).unwrap_or_else(|| self.raw(column));
            self.draft.add_header("occurred_at", time);
        }
        for (name, field) in &layout.headers {
            let value = self.converted(field, settings.header_format, None);
            self.draft.add_header(name, value);
        }
        if let Some(column) = layout.header_object {
            self.header_object(column);
        }
        if let Some(column) = layout.trace {
            self.trace_context(column);
        }
        if let Some(source) = &layout.cloud_events_source {
            self.cloud_event(source);
        }
    }

    fn rfc3339(&mut self, column: usize) -> Option<Part> {
        let is_time = self.plan.relation.columns[column].type_name.starts_with("timestamp");
        Some(self.draft.copy(&scalar::rfc3339(self.text(column).filter(|_| is_time)?)?))
    }

    /// A string becomes its text, null a null value, and anything else its JSON.
    fn header_object(&mut self, column: usize) {
        let Some(json) = self.text(column) else { return };
        let Ok(entries) = serde_json::from_slice::<Option<Entries<'_>>>(json) else {
            let name = self.plan.name(column);
            return self.draft.spoil(format!("its {name} column is not a JSON object"));
        };
        // Consumers deduplicate on the last `id` header, so nothing here may shadow it.
        for (name, json) in entries.iter().flat_map(|all| &all.0).filter(|(name, _)| name != "id") {
            let value = match serde_json::from_str::<Option<Text<'_>>>(json.get()) {
                Ok(Some(Text(text))) => self.draft.copy(text.as_bytes()),
                Ok(None) => Part::Null,
                Err(_) => self.draft.copy(json.get().as_bytes()),
            };
            self.draft.add_header(name, value);
        }
    }

    /// The column holds a W3C `traceparent`, a JSON object of trace headers, or the Java properties
    /// that Debezium's own writers store.
    fn trace_context(&mut self, column: usize) {
        let Some(text) = self.text(column).map(<[u8]>::trim_ascii) else { return };
        let entries = match text.first() {
            Some(b'{') => serde_json::from_slice(text).unwrap_or_default(),
            Some(b'0'..=b'9') => {
                [("traceparent".to_owned(), String::from_utf8_lossy(text).into())].into()
            }
            _ => java_properties::read(text).unwrap_or_default(),
        };
        for name in ["traceparent", "tracestate", "baggage"] {
            let is_set = self.draft.over(self.row).headers().any(|(set, _)| set == name.as_bytes());
            if let Some(value) = entries.get(name).filter(|_| !is_set) {
                let value = self.draft.copy(value.as_bytes());
                self.draft.add_header(name, value);
            }
        }
    }

    /// The binary content mode of CloudEvents 1.0 for Kafka.
    fn cloud_event(&mut self, source: &[Piece<usize>]) {
        let (layout, settings) = (self.layout, self.settings);
        let mut source_text = String::new();
        self.fill(source, &mut source_text);
        let is_json = settings.value_format.style == Style::Json || !settings.envelope.is_empty();
        let content_type = match self.plan.relation.columns[layout.payload.position]
            .type_name
            .as_str()
        {
            "bytea" if !is_json || settings.value_format.raw_bytea => "application/octet-stream",
            "json" | "jsonb" | super::message::DOCUMENT => "application/json",
            _ if is_json => "application/json",
            _ => "text/plain; charset=utf-8",
        };
        let attributes = [
            ("ce_specversion", true, Some(self.draft.copy(b"1.0"))),
            ("ce_id", true, Some(self.raw(layout.id.position))),
            ("ce_source", true, Some(self.draft.copy(source_text.as_bytes()))),
            ("ce_type", true, layout.event_type.map(|column| self.raw(column))),
            ("ce_subject", false, layout.key.as_ref().map(|key| self.printed(key.position))),
            ("ce_time", false, layout.occurred_at.and_then(|column| self.rfc3339(column))),
            ("content-type", false, Some(self.draft.copy(content_type.as_bytes()))),
        ];
        for (name, required, value) in attributes {
            match value {
                None | Some(Part::Null) if required => {
                    self.draft.spoil(format!("its {name} is NULL"))
                }
                None | Some(Part::Null) => {}
                Some(value) => self.draft.add_header(name, value),
            }
        }
    }
}
