//! How rows become records.

use super::template::{Rewrite, Template};
use crate::error::{Error, Result};
use crate::row::Relation;
use crate::text;

#[derive(Clone, Debug)]
pub struct Settings {
    pub topic: Template,
    pub topic_rewrite: Option<Rewrite>,
    pub columns: Columns,
    pub standard_headers: StandardHeaders,
    pub headers: Vec<Placement>,
    pub envelope: Vec<Placement>,
    /// A placement whose column is absent is skipped instead of refused.
    pub ignore_missing: bool,
    pub key_format: Format,
    pub value_format: Format,
    pub header_format: Format,
    pub types: Types,
    pub schema_name: Template,
    /// Read a text payload as JSON.
    pub expand: Option<Pruning>,
    /// For objects inside logical messages.
    pub message_pruning: Pruning,
    pub tombstones: bool,
    pub cloud_events_source: Option<Template>,
}

#[derive(Clone, Debug)]
pub struct Columns {
    pub id: Choice,
    pub key: Choice,
    pub payload: Choice,
    pub event_type: Choice,
    pub occurred_at: Choice,
    pub headers: Choice,
    pub partition: Choice,
    pub timestamp: Choice,
    pub trace: Choice,
    pub schema_version: Choice,
}

/// The column that plays one role.
#[derive(Clone, Debug)]
pub struct Choice {
    pub setting: &'static str,
    /// The first that the table has is used. Several bridge a rename.
    pub names: Vec<String>,
    pub required: bool,
}

impl Choice {
    /// The column's name, as SQL writes it.
    pub fn quoted(&self, relation: &Relation) -> Result<Option<String>> {
        let quote =
            |at: usize| postgres_protocol::escape::escape_identifier(&relation.columns[at].name);
        Ok(self.find(relation)?.map(quote))
    }

    pub fn find(&self, relation: &Relation) -> Result<Option<usize>> {
        match self.required {
            true => self.require(relation).map(Some),
            false => Ok(self.require(relation).ok()),
        }
    }

    pub fn require(&self, relation: &Relation) -> Result<usize> {
        let found = self.names.iter().find_map(|name| relation.position(name));
        found.ok_or_else(|| missing(relation, &self.names.join(" or "), self.setting))
    }
}

pub fn missing(relation: &Relation, column: &str, setting: &str) -> Error {
    Error::settings(format!(
        "{} has no column {column}.{} Add the column, or name another in {setting}",
        relation.qualified_name(),
        text::suggestion(column, relation.columns.iter().map(|c| c.name.as_str())),
    ))
}

/// A column that goes into the record under a name.
#[derive(Clone, Debug)]
pub struct Placement {
    pub column: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug)]
pub struct StandardHeaders {
    pub event_type: bool,
    pub occurred_at: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// As Postgres prints it.
    #[default]
    Raw,
    /// Kafka Connect's StringConverter.
    String,
    /// Its SimpleHeaderConverter.
    Simple,
    /// Its JsonConverter.
    Json,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    pub style: Style,
    /// Wrap JSON as `{"schema":…,"payload":…}`.
    pub schema: bool,
    /// A decimal is a JSON number, not base64.
    pub numeric_decimals: bool,
    /// A bytea value bypasses the style.
    pub raw_bytea: bool,
}

impl std::str::FromStr for Format {
    type Err = String;

    fn from_str(words: &str) -> Result<Format, String> {
        let mut words = words.split(',').map(str::trim);
        let styles = [
            ("raw", Style::Raw),
            ("string", Style::String),
            ("simple", Style::Simple),
            ("json", Style::Json),
        ];
        let style = text::choose(words.next().unwrap_or_default(), &styles)?;
        let mut format = Format { style, ..Format::default() };
        for word in words {
            *match word.to_lowercase().as_str() {
                "schema" if style == Style::Json => &mut format.schema,
                "numeric-decimals" if style == Style::Json => &mut format.numeric_decimals,
                "raw-bytea" => &mut format.raw_bytea,
                _ => {
                    return Err(
                        "json may be followed by schema, numeric-decimals, raw-bytea".into()
                    );
                }
            } = true;
        }
        Ok(format)
    }
}

/// What some column types become in every style but [`Style::Raw`].
#[derive(Clone, Copy, Debug)]
pub struct Types {
    pub decimals: Decimals,
    pub bytea: Bytea,
    pub times: Times,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimals {
    Precise,
    String,
    Double,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bytea {
    Bytes,
    Hex,
    Base64,
    Base64UrlSafe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Times {
    /// Milliseconds or microseconds, by the column's precision.
    Adaptive,
    /// The same, but a time of day is always in microseconds.
    AdaptiveTimeMicroseconds,
    /// Kafka Connect's own types, in milliseconds.
    Connect,
}

/// The fields that expansion is asked to leave out.
#[derive(Clone, Copy, Debug)]
pub struct Pruning {
    pub nulls: bool,
    pub empty_arrays: bool,
}
