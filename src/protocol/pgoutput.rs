//! Version 1 of pgoutput, which sends each transaction whole, after its commit.

use bytes::{Buf, Bytes};
use tokio_postgres::types::{Kind, Type};

use super::{Malformed, take_string};
use crate::lsn::Lsn;
use crate::row::{Column, Relation, Row};

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Begin(Transaction),
    /// Confirming `end` is what keeps the transaction from being sent again.
    Commit {
        end: Lsn,
    },
    Relation {
        oid: u32,
        relation: Relation,
    },
    Insert {
        oid: u32,
        tuple: Tuple,
    },
    Logical(LogicalMessage),
    /// An update, delete, truncation, origin or type: none is an event.
    Other,
}

/// Together these tell a transaction from any on another history of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Transaction {
    pub commit: Lsn,
    /// In microseconds since 2000.
    pub committed_at: i64,
    pub xid: u32,
}

/// What `pg_logical_emit_message` wrote.
#[derive(Debug, PartialEq, Eq)]
pub struct LogicalMessage {
    pub transactional: bool,
    pub position: Lsn,
    pub prefix: String,
    pub content: Bytes,
}

/// An inserted row, not yet checked or copied: it may belong to a table that nobody relays.
#[derive(Debug, PartialEq, Eq)]
pub struct Tuple(Bytes);

impl Tuple {
    pub fn into_row(mut self, columns: usize) -> Result<Row, Malformed> {
        if usize::from(self.0.try_get_u16()?) != columns {
            return Err(Malformed("a row does not have its table's columns"));
        }
        Row::from_tuple(&self.0, columns).ok_or(Malformed("a row has a broken value"))
    }
}

pub fn parse(mut bytes: Bytes) -> Result<Message, Malformed> {
    Ok(match bytes.try_get_u8()? {
        b'B' => Message::Begin(Transaction {
            commit: Lsn(bytes.try_get_u64()?),
            committed_at: bytes.try_get_i64()?,
            xid: bytes.try_get_u32()?,
        }),
        b'C' => {
            let (_flags, _commit) = (bytes.try_get_u8()?, bytes.try_get_u64()?);
            Message::Commit { end: Lsn(bytes.try_get_u64()?) }
        }
        b'R' => Message::Relation { oid: bytes.try_get_u32()?, relation: relation(bytes)? },
        b'I' => {
            let oid = bytes.try_get_u32()?;
            if bytes.try_get_u8()? != b'N' {
                return Err(Malformed("an insert has no new row"));
            }
            Message::Insert { oid, tuple: Tuple(bytes) }
        }
        b'M' => {
            let (flags, position) = (bytes.try_get_u8()?, Lsn(bytes.try_get_u64()?));
            let prefix = take_string(&mut bytes)?;
            if bytes.try_get_u32()? as usize != bytes.len() {
                return Err(Malformed("a logical message has the wrong length"));
            }
            Message::Logical(LogicalMessage {
                transactional: flags & 1 != 0,
                position,
                prefix,
                content: bytes,
            })
        }
        b'U' | b'D' | b'T' | b'O' | b'Y' => Message::Other,
        _ => return Err(Malformed("an unknown pgoutput message")),
    })
}

fn relation(mut bytes: Bytes) -> Result<Relation, Malformed> {
    let (schema, name) = (take_string(&mut bytes)?, take_string(&mut bytes)?);
    let _replica_identity = bytes.try_get_u8()?;
    let mut columns = Vec::new();
    for _ in 0..bytes.try_get_u16()? {
        let _flags = bytes.try_get_u8()?;
        let (name, type_oid) = (take_string(&mut bytes)?, bytes.try_get_u32()?);
        // Only a built-in type can be named without the catalog.
        let builtin = Type::from_oid(type_oid).unwrap_or(Type::TEXT);
        let (element, is_array) = match builtin.kind() {
            Kind::Array(element) => (element, true),
            _ => (&builtin, false),
        };
        let modifier = bytes.try_get_i32()?;
        columns.push(Column {
            type_oid,
            is_array,
            modifier,
            ..Column::plain(&name, element.name())
        });
    }
    Ok(Relation { schema, name, columns, table_oid: None, defect: None })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode_insert(message: Vec<u8>, columns: usize) -> Result<Row, Malformed> {
        match parse(message.into())? {
            Message::Insert { oid: 7, tuple } => tuple.into_row(columns),
            other => panic!("not the insert: {other:?}"),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn an_insert_gives_its_values_and_any_cut_is_refused(
            values in prop::collection::vec(
                prop::option::of(prop::collection::vec(any::<u8>(), 0..20)),
                0..8,
            ),
        ) {
            let mut message = vec![b'I', 0, 0, 0, 7, b'N', 0, values.len() as u8];
            for value in &values {
                match value {
                    None => message.push(b'n'),
                    Some(text) => {
                        message.extend([b't', 0, 0, 0, text.len() as u8]);
                        message.extend(text);
                    }
                }
            }
            let row = decode_insert(message.clone(), values.len()).unwrap();
            prop_assert!(row.values().eq(values.iter().map(Option::as_deref)));
            for cut in 0..message.len() {
                prop_assert!(decode_insert(message[..cut].to_vec(), values.len()).is_err());
            }
        }
    }
}
