//! The little that the outbox and the inbox need of a Postgres driver.

use tokio_postgres::types::{ToSql, Type};

use super::Error;

/// An open transaction: `tokio_postgres::Transaction`, or `sqlx::Transaction<Postgres>`.
///
/// A bare connection is not accepted, because the event would then commit apart from its cause.
pub trait Transaction: Send {
    /// Returns the number of rows that the statement changed.
    #[doc(hidden)]
    fn run(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> impl Future<Output = Result<u64, Error>> + Send;

    #[doc(hidden)]
    fn finish(self) -> impl Future<Output = Result<(), Error>> + Send;
}

/// What can begin a [`Transaction`]: `&mut tokio_postgres::Client`, `&sqlx::PgPool` or
/// `&mut sqlx::PgConnection`.
pub trait Connection: Send {
    /// The driver's own transaction.
    type Transaction: Transaction;

    #[doc(hidden)]
    fn start(self) -> impl Future<Output = Result<Self::Transaction, Error>> + Send;
}

impl Transaction for tokio_postgres::Transaction<'_> {
    async fn run(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Error> {
        // With its types given, a statement takes one round trip and passes any pooler.
        let typed: Vec<(&(dyn ToSql + Sync), Type)> =
            parameters.iter().map(|text| (text as _, Type::TEXT)).collect();
        Ok(self.execute_typed(sql, &typed).await?)
    }

    async fn finish(self) -> Result<(), Error> {
        // Postgres answers the COMMIT of a failed transaction with success, and rolls it back.
        self.batch_execute("SELECT").await?;
        Ok(self.commit().await?)
    }
}

impl<'a> Connection for &'a mut tokio_postgres::Client {
    type Transaction = tokio_postgres::Transaction<'a>;

    async fn start(self) -> Result<Self::Transaction, Error> {
        Ok(self.transaction().await?)
    }
}

#[cfg(feature = "sqlx")]
mod with_sqlx {
    use sqlx::{AssertSqlSafe, PgConnection, PgPool, Postgres};

    use super::{Connection, Error, Transaction};

    impl Transaction for sqlx::Transaction<'_, Postgres> {
        async fn run(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Error> {
            let query = sqlx::query(AssertSqlSafe(sql));
            let query = parameters.iter().fold(query, |query, text| query.bind(*text));
            Ok(query.execute(&mut **self).await?.rows_affected())
        }

        async fn finish(mut self) -> Result<(), Error> {
            self.run("SELECT", &[]).await?;
            Ok(self.commit().await?)
        }
    }

    impl Connection for &PgPool {
        type Transaction = sqlx::Transaction<'static, Postgres>;

        async fn start(self) -> Result<Self::Transaction, Error> {
            Ok(self.begin().await?)
        }
    }

    impl<'a> Connection for &'a mut PgConnection {
        type Transaction = sqlx::Transaction<'a, Postgres>;

        async fn start(self) -> Result<Self::Transaction, Error> {
            Ok(sqlx::Connection::begin(self).await?)
        }
    }
}
