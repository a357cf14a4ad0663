//! What applications call: writing events, and consuming them once.

mod driver;
pub mod inbox;
pub mod outbox;

use std::fmt;

pub use self::driver::{Connection, Transaction};

/// Why an event could not be written, read or claimed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The payload is not a JSON object that `jsonb` can hold, or has no schema version.
    Payload(serde_json::Error),
    /// The table's name is not `table` or `schema.table`.
    TableName(String),
    /// tokio-postgres failed, and so has the transaction.
    Postgres(tokio_postgres::Error),
    /// sqlx failed, and so has the transaction.
    #[cfg(feature = "sqlx")]
    Sqlx(sqlx::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Payload(error) => write!(f, "the event's payload is not valid: {error}"),
            Error::TableName(name) => {
                write!(f, "{name:?} is not a table's name: expected table or schema.table")
            }
            // The driver's own text is only "db error", and the server's detail can quote the row.
            Error::Postgres(error) => match error.as_db_error() {
                Some(error) => write!(f, "Postgres: {}", error.message()),
                None => write!(f, "Postgres: {error}"),
            },
            #[cfg(feature = "sqlx")]
            Error::Sqlx(error) => write!(f, "Postgres: {error}"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Error::Payload(error) => Some(error),
            Error::TableName(_) => None,
            Error::Postgres(error) => Some(error),
            #[cfg(feature = "sqlx")]
            Error::Sqlx(error) => Some(error),
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        Error::Postgres(error)
    }
}

#[cfg(feature = "sqlx")]
impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Error {
        Error::Sqlx(error)
    }
}

/// Each part is taken letter for letter, so no name can be more than a name.
fn quote_table(name: &str) -> Result<String, Error> {
    let parts: Vec<&str> = name.split('.').collect();
    if parts.len() > 2 || parts.iter().any(|part| part.is_empty() || part.contains('\0')) {
        return Err(Error::TableName(name.to_owned()));
    }
    let quoted = parts.iter().map(|part| format!("\"{}\"", part.replace('"', "\"\"")));
    Ok(quoted.collect::<Vec<_>>().join("."))
}
