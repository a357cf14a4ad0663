//! One error type, sorted by what should happen next.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What an error asks of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A server is away or busy: wait and retry.
    Outage,
    /// A server turned down the login. That is a bad setting until a login has worked, and an
    /// outage afterwards, since credentials rotate.
    Refused,
    /// Bad usage or settings.
    Settings,
    /// A gap or an unsafe server: a person must decide.
    Operator,
    Other,
}

/// Errors that some callers treat apart from their kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subject {
    Gap,
    KafkaLogin,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: Kind,
    subject: Option<Subject>,
    message: String,
    sqlstate: Option<String>,
    sql: Option<String>,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Error {
        Error { kind, subject: None, message: message.into(), sqlstate: None, sql: None }
    }

    pub fn outage(message: impl Into<String>) -> Error {
        Error::new(Kind::Outage, message)
    }

    pub fn refused(message: impl Into<String>) -> Error {
        Error::new(Kind::Refused, message)
    }

    pub fn settings(message: impl Into<String>) -> Error {
        Error::new(Kind::Settings, message)
    }

    pub fn operator(message: impl Into<String>) -> Error {
        Error::new(Kind::Operator, message)
    }

    pub fn other(message: impl Into<String>) -> Error {
        Error::new(Kind::Other, message)
    }

    pub fn kafka_login(trouble: &str) -> Error {
        let message =
            format!("cannot log in to Kafka: {trouble}. Check the WALPOST_KAFKA_* settings");
        Error { subject: Some(Subject::KafkaLogin), ..Error::settings(message) }
    }

    pub fn is_kafka_login(&self) -> bool {
        self.subject == Some(Subject::KafkaLogin)
    }

    /// Events may have bypassed the slot.
    pub fn gap(cause: impl fmt::Display) -> Error {
        let message = format!(
            "events may be missing: {cause}. Run `walpost recover` to publish what the table \
             still holds, or `walpost adopt` if you know that nothing was missed"
        );
        Error { subject: Some(Subject::Gap), ..Error::operator(message) }
    }

    pub fn is_gap(&self) -> bool {
        self.subject == Some(Subject::Gap)
    }

    pub fn would_lose(defect: String) -> Error {
        Error::operator(format!("events would be lost: {defect}"))
    }

    /// Sorts an error that Postgres sent. Only its primary message is passed in, because the
    /// detail can quote a row.
    pub fn from_server(sqlstate: &str, message: &str) -> Error {
        let (kind, remedy) = match (sqlstate, sqlstate.get(..2).unwrap_or_default()) {
            ("25006" | "53100", _) => (
                Kind::Outage,
                ". walpost holds the slot until it can write its state: free disk space or make \
                 the database writable",
            ),
            ("53400", _) => (Kind::Operator, ""),
            ("42501", _) => {
                (Kind::Operator, ". `walpost init --print-sql` prints the grants for a DBA to run")
            }
            (_, "28" | "3D") => (Kind::Refused, ". Check WALPOST_DATABASE_URL and pg_hba.conf"),
            (_, "08" | "25" | "40" | "53" | "55" | "57" | "58") => (Kind::Outage, ""),
            _ => (Kind::Other, ""),
        };
        Error {
            kind,
            subject: None,
            message: format!("Postgres: {message} ({sqlstate}){remedy}"),
            sqlstate: Some(sqlstate.to_owned()),
            sql: None,
        }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn is(&self, sqlstate: &str) -> bool {
        self.sqlstate.as_deref() == Some(sqlstate)
    }

    pub fn with_kind(self, kind: Kind) -> Error {
        Error { kind, ..self }
    }

    /// Attaches statements that mend the trouble and are too long for one line.
    pub fn with_sql(self, sql: String) -> Error {
        Error { sql: Some(sql), ..self }
    }

    pub fn sql(&self) -> Option<&str> {
        self.sql.as_deref()
    }

    pub fn context(self, what: impl fmt::Display) -> Error {
        Error { message: format!("{what}: {}", self.message), ..self }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::Settings | Kind::Refused => 2,
            Kind::Operator => 3,
            Kind::Outage | Kind::Other => 1,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        use std::error::Error as _;
        match (error.as_db_error(), error.source()) {
            (Some(db), _) => Error::from_server(db.code().code(), db.message()),
            (None, Some(cause)) => Error::outage(format!("Postgres: {error}: {cause}")),
            (None, None) => Error::outage(format!("Postgres: {error}")),
        }
    }
}
