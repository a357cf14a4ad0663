//! `walpost init`.

use super::{say, say_lines};
use crate::config::Config;
use crate::error::Result;
use crate::postgres::sql::Sql;
use crate::postgres::{catalog, schema, server, state};
use crate::relay::tables;
use crate::source::Table;

/// Needs no connection, so that the SQL can be had before the role exists.
pub fn print_sql(config: &Config) {
    let (names, tables) = (&config.names, config.names.plain_tables());
    for table in &tables {
        say_lines(&(schema::outbox_table(table) + "\n"));
    }
    say_lines(&(schema::STATE.to_owned() + "\n"));
    say_lines(&(schema::unless_present(&schema::publication(&names.publication, &tables)) + "\n"));
    let role = config.database().map_or("walpost", |database| &database.user);
    say_lines(&schema::grants(role, &tables));
}

pub async fn run(config: &Config) -> Result<()> {
    let (database, names) = (config.database()?, &config.names);
    let sql = Sql::connect(database).await?;
    let mut catalog = catalog::read(&sql, names).await?;
    let grants = schema::grants(&database.user, &catalog.table_names());
    for table in &catalog.tables {
        tables::plan(table, &config.routing)?;
    }
    let record = state::read(&sql, &names.slot).await?;
    let created = std::mem::take(&mut catalog.missing);
    let mut statements: String = created.iter().map(|name| schema::outbox_table(name)).collect();
    if !schema::has_state(&sql).await? {
        statements += schema::STATE;
    }
    let is_new = |table: &Table| record.as_ref().is_none_or(|record| !record.source.knows(table));
    statements += &schema::publishing(&catalog, &created, is_new);
    schema::apply(&sql, &statements, &grants).await?;
    catalog::read(&sql, names).await?.accept(None)?;

    for name in created {
        say(format!("Created table {name}."));
    }
    say(format!("The walpost schema and publication {} are ready.", names.publication));
    if let Err(problem) = server::read(&sql).await?.require_safe() {
        say(format!("Before you run walpost: {problem}."));
    }
    Ok(())
}
