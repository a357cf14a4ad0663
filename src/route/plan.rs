//! The routing settings, resolved against one relation's columns.

use std::sync::Arc;

use super::schema;
use super::settings::{Choice, Format, Placement, Settings, Style, missing};
use super::template::Piece;
use super::value::Kind;
use crate::error::{Error, Result};
use crate::row::Relation;

/// A column, and how it is written.
#[derive(Debug)]
pub(super) struct Field {
    pub position: usize,
    /// `None` if it is passed on as Postgres prints it.
    pub kind: Option<Kind>,
    /// Without its closing brace. Empty unless the format shows it.
    pub schema: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Layout {
    pub topic: Vec<Piece<usize>>,
    pub id: Field,
    pub key: Option<Field>,
    pub payload: Field,
    pub headers: Vec<(String, Field)>,
    pub envelope: Vec<(String, Field)>,
    pub schema_name: Vec<Piece<usize>>,
    pub cloud_events_source: Option<Vec<Piece<usize>>>,
    pub event_type: Option<usize>,
    pub occurred_at: Option<usize>,
    pub header_object: Option<usize>,
    pub partition: Option<usize>,
    pub timestamp: Option<usize>,
    pub trace: Option<usize>,
    pub schema_version: Option<usize>,
}

#[derive(Debug)]
pub struct Plan {
    pub relation: Relation,
    pub(super) settings: Arc<Settings>,
    pub(super) id: Option<usize>,
    /// An error says why no row of this relation can become a record.
    pub(super) layout: Result<Layout>,
}

impl Plan {
    /// Fails if the settings do not fit the relation.
    pub fn new(settings: &Arc<Settings>, relation: Relation) -> Result<Plan> {
        let plan = Plan::or_unroutable(settings, relation);
        plan.layout.as_ref().map_err(Error::clone)?;
        Ok(plan)
    }

    /// For a relation that is one event's own, where a misfit is that event's fault.
    pub fn or_unroutable(settings: &Arc<Settings>, relation: Relation) -> Plan {
        let layout = match &relation.defect {
            Some(defect) => Err(Error::other(defect)),
            None => Layout::new(settings, &relation),
        };
        let id = settings.columns.id.require(&relation).ok();
        Plan { settings: settings.clone(), id, layout, relation }
    }

    pub fn key_column(&self) -> Option<&str> {
        Some(self.name(self.layout.as_ref().ok()?.key.as_ref()?.position))
    }

    pub fn id_column(&self) -> &str {
        self.id.map_or("", |position| self.name(position))
    }

    pub fn time_column(&self) -> Option<&str> {
        self.layout.as_ref().ok()?.occurred_at.map(|position| self.name(position))
    }

    pub(super) fn name(&self, position: usize) -> &str {
        &self.relation.columns[position].name
    }

    /// The names of the columns that records are made from.
    pub fn columns_used(&self) -> Vec<&str> {
        let Ok(l) = &self.layout else { return Vec::new() };
        let pieces =
            l.topic.iter().chain(&l.schema_name).chain(l.cloud_events_source.iter().flatten());
        let in_templates = pieces.filter_map(|piece| match piece {
            Piece::Column(position) => Some(*position),
            Piece::Text(_) => None,
        });
        let placed = l.headers.iter().chain(&l.envelope).map(|(_, field)| field);
        let fields = placed.chain([&l.id, &l.payload]).chain(&l.key).map(|field| field.position);
        let others =
            [l.event_type, l.occurred_at, l.header_object, l.partition, l.timestamp, l.trace];
        let others = others.into_iter().chain([l.schema_version]).flatten();
        in_templates.chain(fields).chain(others).map(|position| self.name(position)).collect()
    }
}

impl Layout {
    fn new(settings: &Settings, relation: &Relation) -> Result<Layout> {
        let columns = &settings.columns;
        let unfit = |position: usize, complaint: &str| {
            let column = &relation.columns[position];
            let (table, brackets) =
                (relation.qualified_name(), if column.is_array { "[]" } else { "" });
            let (name, type_name) = (&column.name, &column.type_name);
            Error::settings(format!(
                "column {name} of {table} is {type_name}{brackets}, {complaint}"
            ))
        };
        let field = |position: usize, format: Format| -> Result<Field> {
            let column = &relation.columns[position];
            let kind = Kind::of(column, settings.types);
            if format.style == Style::Raw {
                return Ok(Field {
                    position,
                    kind: kind.filter(|k| *k == Kind::Document),
                    schema: Vec::new(),
                });
            }
            let complaint =
                "which walpost cannot write as Debezium does. Use text, or the raw format";
            let kind = kind.ok_or_else(|| unfit(position, complaint))?;
            let schema =
                if format.schema { schema::of_column(column, kind, format) } else { Vec::new() };
            Ok(Field { position, kind: Some(kind), schema })
        };
        let placed = |placements: &[Placement], setting: &str, format| {
            let mut fields = Vec::new();
            for Placement { column, name } in placements {
                match relation.position(column) {
                    Some(position) => fields.push((name.clone(), field(position, format)?)),
                    None if settings.ignore_missing => {}
                    None => return Err(missing(relation, column, setting)),
                }
            }
            Ok(fields)
        };
        let typed = |choice: &Choice, types: &[&str]| match choice.find(relation)? {
            Some(at) if !types.contains(&relation.columns[at].type_name.as_str()) => {
                Err(unfit(at, &format!("and {} needs one of {}", choice.setting, types.join(", "))))
            }
            found => Ok(found),
        };

        let has_envelope = !settings.envelope.is_empty();
        let inside_envelope = Format { style: Style::Json, ..settings.value_format };
        let payload_format = if has_envelope { inside_envelope } else { settings.value_format };
        let source = settings.cloud_events_source.as_ref();
        Ok(Layout {
            id: field(columns.id.require(relation)?, settings.header_format)?,
            payload: field(columns.payload.require(relation)?, payload_format)?,
            key: columns
                .key
                .find(relation)?
                .map(|at| field(at, settings.key_format))
                .transpose()?,
            topic: settings.topic.resolve(relation)?,
            headers: placed(&settings.headers, "WALPOST_HEADERS", settings.header_format)?,
            envelope: placed(&settings.envelope, "WALPOST_ENVELOPE", inside_envelope)?,
            schema_name: match has_envelope && settings.value_format.schema {
                true => settings.schema_name.resolve(relation)?,
                false => Vec::new(),
            },
            cloud_events_source: source.map(|source| source.resolve(relation)).transpose()?,
            event_type: match source {
                Some(_) => Some(columns.event_type.require(relation)?),
                None => columns.event_type.find(relation)?,
            },
            occurred_at: columns.occurred_at.find(relation)?,
            header_object: columns.headers.find(relation)?,
            partition: typed(&columns.partition, &["int2", "int4", "int8"])?,
            timestamp: typed(&columns.timestamp, &["timestamptz", "timestamp", "date", "int8"])?,
            // Tracing is never a reason to stop.
            trace: columns.trace.require(relation).ok(),
            schema_version: typed(&columns.schema_version, &["int2", "int4"])?,
        })
    }
}
