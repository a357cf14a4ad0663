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
    let published = |tables: &[String]| {
        tables.iter().map(|table| names.as_published(table)).collect::<Vec<_>>()
    };
    for table in &tables {
        say_lines(&(schema::outbox_table(table) + "\n"));
    }
    say_lines(&archive(config, &tables));
    say_lines(&(schema::STATE.to_owned() + "\n"));
    say_lines(
        &(match config.polling {
            Some(_) => schema::WORKERS.to_owned(),
            None => schema::unless_present(&schema::publication(
                &names.publication,
                &published(&tables),
            )),
        } + "\n"),
    );
    say_lines(&tables::grants(config, &tables));
}

fn archive(config: &Config, tables: &[String]) -> String {
    let names = config.cleanup.archive.as_ref().zip(tables.first());
    names.map_or(String::new(), |(archive, outbox)| schema::archive_table(archive, outbox))
}

pub async fn run(config: &Config) -> Result<()> {
    let (database, names) = (config.database()?, &config.names);
    let sql = Sql::connect(database).await?;
    let mut catalog = catalog::read(&sql, names).await?;
    let grants = tables::grants(config, &catalog.table_names());
    let archive = archive(config, &catalog.table_names());
    for table in &catalog.tables {
        tables::plan(table, &config.routing)?;
    }
    let record = state::read(&sql, &names.slot).await?;
    let created = std::mem::take(&mut catalog.missing);
    let mut statements: String = created.iter().map(|name| schema::outbox_table(name)).collect();
    statements += &(archive + &schema::missing_state(&sql, config.polling.is_some()).await?);
    if config.polling.is_none() {
        let is_new =
            |table: &Table| record.as_ref().is_none_or(|record| !record.source.knows(table));
        let new: Vec<String> = created.iter().map(|table| names.as_published(table)).collect();
        statements += &schema::publishing(&catalog, &new, is_new);
    }
    schema::apply(&sql, &statements, &grants).await?;
    for name in created {
        say(format!("Created table {name}."));
    }
    config.cleanup.archive.iter().for_each(|name| say(format!("The archive {name} exists.")));
    if config.polling.is_some() {
        say("The walpost schema is ready.");
        return Ok(());
    }
    catalog::read(&sql, names).await?.accept(None)?;
    say(format!("The walpost schema and publication {} are ready.", names.publication));
    if let Err(problem) = server::read(&sql).await?.require_safe() {
        say(format!("Before you run walpost: {problem}."));
    }
    Ok(())
}
