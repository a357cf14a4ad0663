//! Everything that talks to Postgres.

pub mod catalog;
pub mod cleanup;
pub mod connect;
pub mod conninfo;
pub mod crew;
pub mod lease;
pub mod link;
pub mod login;
mod pacing;
pub mod parked;
pub mod reader;
pub mod schema;
pub mod server;
pub mod settings;
pub mod slot;
pub mod sql;
pub mod staging;
pub mod state;
pub mod stream;
mod tls;
pub mod wire;

use postgres_protocol::escape::escape_identifier;

use crate::row::Relation;

pub fn quote_table(relation: &Relation) -> String {
    format!("{}.{}", escape_identifier(&relation.schema), escape_identifier(&relation.name))
}
