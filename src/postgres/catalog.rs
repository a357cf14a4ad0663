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
    /// The slot and the publication are already its own.
    pub shard: Option<crate::shard::Shard>,
}

impl Names {
    /// For a publication's list of tables, if the table is one that `walpost init` makes.
    pub fn as_published(&self, table: &str) -> String {
        crate::source::with_filter(
            table,
            self.shard.as_ref().map(|shard| shard.default_filter()).as_deref(),
        )
    }

    /// The tables that are not given by a pattern.
    pub fn plain_tables(&self) -> Vec<String> {
        self.tables.iter().filter(|name| !crate::source::is_pattern(name)).cloned().collect()
    }
}

pub async fn read(sql: &Sql, names: &Names) -> Result<Catalog> {
    let query = match sql.version {
        15.. => QUERY
            .replace("/* schema memberships */", SCHEMA_MEMBERSHIPS)
            .replace("NULL /* row filter */", "pg_get_expr(r.prqual, r.prrelid)"),
        _ if names.shard.is_some() => {
            return Err(Error::operator(
                "WALPOST_SHARD needs row filters, which came with Postgres 15",
            ));
        }
        _ => QUERY.to_owned(),
    };
    match sql
        .json::<Catalog>(&query, &[&names.publication, &names.tables, &PUBLICATION_COMMENT])
        .await
    {
        Ok(None) => Err(Error::other("Postgres returned no catalog")),
        Ok(Some(mut catalog)) => {
            for table in &mut catalog.tables {
                table.shard_filter =
                    names.shard.as_ref().map(|shard| shard.filter(&table.relation)).transpose()?;
            }
            Ok(catalog)
        }
        Err(error) if ["42601", "42602", "0A000", "2201B"].iter().any(|code| error.is(code)) => {
            Err(error.context("WALPOST_TABLE is not a list of tables").with_kind(Kind::Settings))
        }
        Err(error) => Err(error),
    }
}
