//! The SQL that creates what walpost needs, run by walpost or printed for a DBA.

use postgres_protocol::escape::escape_identifier;

use super::sql::Sql;
use crate::error::{Error, Result};
use crate::source::{Catalog, Publication, Table};

pub const STATE: &str = include_str!("../../sql/state.sql");
pub const WORKERS: &str = include_str!("../../sql/workers.sql");
pub const DROP_STATE: &str = "DROP TABLE IF EXISTS walpost.worker, walpost.discarded, walpost.parked, walpost.relay, walpost.version;\n\
     DROP SCHEMA walpost;\n";
const OUTBOX: &str = include_str!("../../sql/outbox.sql");
const VERSION: i32 = 1;

/// Marks a publication as walpost's, which `drop` may remove and `recover` may mend.
pub const PUBLICATION_COMMENT: &str = "Made by walpost";

/// Inserts only, so that updates and deletes need no replica identity.
const PUBLICATION_OPTIONS: &str = "publish = 'insert', publish_via_partition_root = true";

/// `table` is a name as SQL would write it.
pub fn outbox_table(table: &str) -> String {
    let unqualified = table.rsplit('.').next().unwrap_or(table);
    let stem: String = unqualified.chars().filter(|&c| c.is_alphanumeric() || c == '_').collect();
    let index = |suffix| escape_identifier(&format!("{:.56}_{suffix}", stem.to_lowercase()));
    let words = OUTBOX.split(' ').map(|word| match word.strip_prefix("outbox_event") {
        Some("") => table.to_owned(),
        Some(suffix) => index(suffix.trim_start_matches('_')),
        None => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}

pub fn publication(name: &str, tables: &[String]) -> String {
    let name = escape_identifier(name);
    let tables =
        if tables.is_empty() { String::new() } else { format!(" FOR TABLE {}", tables.join(", ")) };
    format!(
        "CREATE PUBLICATION {name}{tables}\n    WITH ({PUBLICATION_OPTIONS});\n\
         COMMENT ON PUBLICATION {name} IS '{PUBLICATION_COMMENT}';\n"
    )
}

/// Makes `statements` do nothing if what they create is there.
pub fn unless_present(statements: &str) -> String {
    format!(
        "DO $walpost$ BEGIN\n{statements}EXCEPTION WHEN duplicate_object THEN NULL;\nEND $walpost$;\n"
    )
}

pub fn archive_table(archive: &str, outbox: &str) -> String {
    format!("CREATE TABLE IF NOT EXISTS {archive} (LIKE {outbox});\n")
}

pub fn grants(
    role: &str,
    tables: &[String],
    cleanup: &super::cleanup::Settings,
    polls: bool,
) -> String {
    let (role, privileges) = (escape_identifier(role), cleanup.privileges(polls).join(", "));
    let mut grants = String::new();
    if !polls {
        grants += &format!(
            "-- The role also needs the REPLICATION attribute: ALTER ROLE {role} REPLICATION;\n"
        );
    }
    grants += &format!(
        "GRANT USAGE ON SCHEMA walpost TO {role};\n\
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA walpost TO {role};\n"
    );
    grants.extend(tables.iter().map(|table| format!("GRANT {privileges} ON {table} TO {role};\n")));
    grants.extend(
        cleanup.archive.iter().map(|table| format!("GRANT INSERT ON {table} TO {role};\n")),
    );
    grants
}

/// The SQL that creates what the state schema lacks.
pub async fn missing_state(sql: &Sql, polls: bool) -> Result<String> {
    let state = if has_state(sql).await? { "" } else { STATE };
    Ok(state.to_owned() + if polls && !super::crew::exists(sql).await? { WORKERS } else { "" })
}

/// Whether the state schema is there. Fails on one that this release cannot read.
pub async fn has_state(sql: &Sql) -> Result<bool> {
    let exists = "SELECT EXISTS (SELECT FROM pg_tables \
                  WHERE schemaname = 'walpost' AND tablename = 'version')";
    if !sql.row(exists, &[]).await?.get::<_, bool>(0) {
        return Ok(false);
    }
    match sql.row("SELECT max(version) FROM walpost.version", &[]).await?.get::<_, Option<i32>>(0) {
        Some(version) if version > VERSION => Err(Error::operator(format!(
            "the walpost schema has version {version}, and this release reads up to {VERSION}. \
             Upgrade walpost"
        ))),
        version => Ok(version.is_some()),
    }
}

/// The SQL that publishes the `new` tables, and those that `wanted` picks among the unpublished.
pub fn publishing(catalog: &Catalog, new: &[String], wanted: impl Fn(&Table) -> bool) -> String {
    let name = &catalog.publication_name;
    let absent = catalog.tables.iter().filter(|t| t.memberships.is_empty() && wanted(t));
    let tables: Vec<String> = absent.map(Table::as_published).chain(new.iter().cloned()).collect();
    match &catalog.publication {
        None => publication(name, &tables),
        _ if tables.is_empty() => String::new(),
        Some(Publication { ours: true, .. }) => {
            let (name, tables) = (escape_identifier(name), tables.join(", "));
            format!("ALTER PUBLICATION {name} ADD TABLE {tables};\n")
        }
        // Someone else's publication may have other readers.
        Some(_) => String::new(),
    }
}

/// The SQL that undoes harmful changes to a publication that walpost made.
pub fn mending(catalog: &Catalog) -> String {
    let Some(publication) = catalog.publication.as_ref().filter(|p| p.ours) else {
        return String::new();
    };
    let alter = format!("ALTER PUBLICATION {}", escape_identifier(&catalog.publication_name));
    let filtered = catalog.tables.iter().filter(|table| table.has_wrong_filter());
    let mut statements: String = filtered
        .map(|table| {
            format!(
                "{alter} DROP TABLE {};\n{alter} ADD TABLE {};\n",
                table.name,
                table.as_published()
            )
        })
        .collect();
    if !publication.inserts || !publication.via_root {
        statements += &format!("{alter} SET ({PUBLICATION_OPTIONS});\n");
    }
    statements
}

/// Runs `statements` as one transaction, or hands them to a DBA along with `grants`.
pub async fn apply(sql: &Sql, statements: &str, grants: &str) -> Result<()> {
    if statements.is_empty() {
        return Ok(());
    }
    let alone = format!("SELECT pg_advisory_xact_lock(hashtext('walpost'), 0);\n{statements}");
    match sql.run(&alone).await {
        Err(error) if error.is("42501") => Err(for_dba(statements, grants)),
        // Another instance got there first.
        Err(error) if error.is("42710") => Ok(()),
        other => other,
    }
}

pub fn for_dba(statements: &str, grants: &str) -> Error {
    Error::operator("this role may not make these changes. Have a DBA run the SQL below")
        .with_sql(format!("{statements}{grants}"))
}

/// A walsender of Postgres 14 remembers that a table is unpublished, and goes on skipping its rows
/// after it becomes a partition. Any change to a publication makes it look again, also in a replay.
pub async fn refresh_walsenders(sql: &Sql) -> Result<()> {
    const CHANGE: &str = "CREATE PUBLICATION walpost_refresh; DROP PUBLICATION walpost_refresh;";
    if sql.version >= 15 {
        return Ok(());
    }
    sql.run(CHANGE).await.map_err(|error| match error.is("42501") {
        true => Error::operator(format!(
            "events may be missing: Postgres 14 can skip the rows of an attached partition. Let \
             this role CREATE in the database and start walpost again, or have a DBA run \
             `{CHANGE}` and then run `walpost recover`"
        )),
        false => error,
    })
}
