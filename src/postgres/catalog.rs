//! Reads the catalog's account of the publication and the tables.

use super::schema::PUBLICATION_COMMENT;
use super::sql::Sql;
use crate::error::{Error, Kind, Result};
use crate::source::Catalog;

const QUERY: &str = include_str!("../../sql/catalog.sql");

/// The table's own row of `pg_depend` changes when the table moves between schemas.
const SCHEMA_MEMBERSHIPS: &str = "
    UNION ALL SELECT format('schema %s %s', s.oid, d.xmin)
    FROM pg_publication_namespace s
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid, d.refobjid)
        = ('pg_class'::regclass, c.oid, 'pg_namespace'::regclass, s.pnnspid)
    WHERE s.pnpubid = pub.oid";

/// The objects that a relay works on.
#[derive(Clone, Debug)]
pub struct Names {
    pub slot: String,
    pub publication: String,
    /// Names as SQL would write them, and patterns.
    pub tables: Vec<String>,
    pub reads_messages: bool,
}

impl Names {
    /// The tables that are not given by a pattern.
    pub fn plain_tables(&self) -> Vec<String> {
        self.tables.iter().filter(|name| !crate::source::is_pattern(name)).cloned().collect()
    }
}

pub async fn read(sql: &Sql, names: &Names) -> Result<Catalog> {
    let memberships = if sql.version >= 15 { SCHEMA_MEMBERSHIPS } else { "" };
    let query = QUERY.replace("/* schema memberships */", memberships);
    match sql.json(&query, &[&names.publication, &names.tables, &PUBLICATION_COMMENT]).await {
        Ok(catalog) => catalog.ok_or_else(|| Error::other("Postgres returned no catalog")),
        Err(error) if ["42601", "42602", "0A000", "2201B"].iter().any(|code| error.is(code)) => {
            Err(error.context("WALPOST_TABLE is not a list of tables").with_kind(Kind::Settings))
        }
        Err(error) => Err(error),
    }
}
