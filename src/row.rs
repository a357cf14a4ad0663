//! A table row and the description of its columns, the same from every source.

use std::ops::Range;
use std::sync::Arc;

use bytes::BufMut;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relation {
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    /// Of the relayed table that its rows are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_oid: Option<u32>,
    /// Why its rows must not be published, under any settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defect: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// As declared, which is what the stream gives.
    pub type_oid: u32,
    /// Of the type under a domain, or of an array's elements.
    pub type_name: String,
    pub is_array: bool,
    /// A length, precision or scale in Postgres's packed form, or -1.
    pub modifier: i32,
    pub nullable: bool,
    /// As SQL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
    /// Of an enum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Vec<String>>,
}

impl Column {
    /// One of which nothing more is known.
    pub fn plain(name: &str, type_name: &str) -> Column {
        Column {
            name: name.to_owned(),
            type_oid: 0,
            type_name: type_name.to_owned(),
            is_array: false,
            modifier: -1,
            nullable: true,
            default: None,
            labels: None,
        }
    }
}

impl Relation {
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|c| c.name == column)
    }
}

/// Values as Postgres prints them, kept in pgoutput's tuple encoding: `n` for NULL, or `t`, a
/// length and the text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row(Arc<[u8]>);

impl Row {
    /// `None` unless `tuple` is exactly `count` well-formed values. It is copied, so that a row
    /// that waits for Kafka does not keep a whole read buffer alive.
    pub fn from_tuple(tuple: &[u8], count: usize) -> Option<Row> {
        let mut values = Values(tuple);
        (values.by_ref().count() == count && values.0.is_empty()).then(|| Row(tuple.into()))
    }

    pub fn from_values<'a>(values: impl Iterator<Item = Option<&'a [u8]>> + Clone) -> Row {
        let size = values.clone().map(|value| value.map_or(1, |text| text.len() + 5)).sum();
        let mut tuple = Vec::with_capacity(size);
        for value in values {
            match value {
                None => tuple.put_u8(b'n'),
                Some(text) => {
                    tuple.put_u8(b't');
                    tuple.put_u32(text.len() as u32);
                    tuple.put_slice(text);
                }
            }
        }
        Row(tuple.into())
    }

    pub fn values(&self) -> Values<'_> {
        Values(&self.0)
    }

    /// Where each value lies in [`Row::as_bytes`].
    pub fn spans(&self) -> impl Iterator<Item = Option<Range<usize>>> {
        let mut values = self.values();
        std::iter::from_fn(move || {
            let value = values.next()?;
            let end = self.0.len() - values.0.len();
            Some(value.map(|text| end - text.len()..end))
        })
    }

    /// `None` for NULL and for a column that is not there.
    pub fn get(&self, position: usize) -> Option<&[u8]> {
        self.values().nth(position).flatten()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone)]
pub struct Values<'a>(&'a [u8]);

impl<'a> Iterator for Values<'a> {
    type Item = Option<&'a [u8]>;

    fn next(&mut self) -> Option<Self::Item> {
        let (value, rest) = match self.0.split_first()? {
            (b'n', rest) => (None, rest),
            (b't', rest) => {
                let (length, rest) = rest.split_first_chunk()?;
                let (text, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
                (Some(text), rest)
            }
            _ => return None,
        };
        self.0 = rest;
        Some(value)
    }
}
