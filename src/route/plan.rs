//! The routing settings, resolved against one table's columns.

use super::template::{Piece, Template};
use crate::error::{Error, Result};
use crate::row::Relation;
use crate::text;

/// The column that plays one role.
#[derive(Clone, Debug)]
pub struct Choice {
    pub setting: &'static str,
    /// The first that the table has is used. Several bridge a rename.
    pub names: Vec<String>,
    pub required: bool,
}

impl Choice {
    pub fn find(&self, relation: &Relation) -> Result<Option<usize>> {
        match self.names.iter().find_map(|name| relation.position(name)) {
            None if self.required => Err(missing(relation, &self.names.join(" or "), self.setting)),
            found => Ok(found),
        }
    }

    fn require(&self, relation: &Relation) -> Result<usize> {
        self.find(relation)?
            .ok_or_else(|| missing(relation, &self.names.join(" or "), self.setting))
    }
}

fn missing(relation: &Relation, column: &str, setting: &str) -> Error {
    Error::settings(format!(
        "table {} has no column {column}.{} Add the column, or name another in {setting}",
        relation.qualified_name(),
        text::suggestion(column, relation.columns.iter().map(|c| c.name.as_str())),
    ))
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub topic: Template,
    pub id: Choice,
    pub key: Choice,
    pub payload: Choice,
    pub event_type: Choice,
    pub occurred_at: Choice,
    pub headers: Choice,
}

#[derive(Debug)]
pub struct Plan {
    pub relation: Relation,
    pub(super) topic: Vec<Piece<usize>>,
    pub(super) id: usize,
    pub(super) key: Option<usize>,
    pub(super) payload: usize,
    pub(super) event_type: Option<usize>,
    pub(super) occurred_at: Option<usize>,
    pub(super) headers: Option<usize>,
}

impl Plan {
    pub fn new(settings: &Settings, relation: Relation) -> Result<Plan> {
        let resolve = |piece: &Piece<String>| match piece {
            Piece::Text(text) => Ok(Piece::Text(text.clone())),
            Piece::Column(name) => relation
                .position(name)
                .map(Piece::Column)
                .ok_or_else(|| missing(&relation, name, "WALPOST_TOPIC")),
        };
        Ok(Plan {
            id: settings.id.require(&relation)?,
            payload: settings.payload.require(&relation)?,
            key: settings.key.find(&relation)?,
            topic: settings.topic.0.iter().map(resolve).collect::<Result<_>>()?,
            event_type: settings.event_type.find(&relation)?,
            occurred_at: settings.occurred_at.find(&relation)?,
            headers: settings.headers.find(&relation)?,
            relation,
        })
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub fn id_column(&self) -> &str {
        &self.relation.columns[self.id].name
    }

    pub fn time_column(&self) -> Option<&str> {
        self.occurred_at.map(|position| self.relation.columns[position].name.as_str())
    }

    /// The names of the columns that records are made from.
    pub fn columns_used(&self) -> impl Iterator<Item = &str> {
        let in_topic = self.topic.iter().filter_map(|piece| match piece {
            Piece::Column(position) => Some(*position),
            Piece::Text(_) => None,
        });
        let optional = [self.key, self.event_type, self.occurred_at, self.headers];
        in_topic
            .chain([self.id, self.payload])
            .chain(optional.into_iter().flatten())
            .map(|position| self.relation.columns[position].name.as_str())
    }
}
