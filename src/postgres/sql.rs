//! Ordinary SQL connections: tokio-postgres over walpost's own transport.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::AbortHandle;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_postgres::types::{Json, ToSql};
use tokio_postgres::{Client, Config, Row, Statement};

use super::connect::{self, Login, Transport};
use super::settings::Settings;
use crate::error::{Error, Kind, Result};

/// Dropping it closes the socket at once, even if the server hangs.
pub struct Sql {
    client: Client,
    driver: AbortHandle,
    prepared: Mutex<HashMap<String, Statement>>,
    /// If a pooler is expected: how each statement's own transaction begins. The lock keeps those
    /// transactions apart.
    pooled: Option<tokio::sync::Mutex<String>>,
    deadline: Duration,
    /// The major version.
    pub version: u32,
}

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

impl Sql {
    pub async fn connect(settings: &Settings) -> Result<Sql> {
        Ok(connect::connect(settings, SqlLogin).await?.0)
    }

    pub async fn rows(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.rows_moving(0, sql, parameters).await
    }

    /// For a statement that moves many bytes: each megabyte adds a second to the deadline.
    pub async fn rows_moving(
        &self,
        bytes: usize,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>> {
        let deadline = self.deadline + Duration::from_micros(bytes as u64);
        self.alone(deadline, async {
            if self.pooled.is_some() {
                // Rows keep a named statement open, so it only serves to learn the types.
                let types = self.client.prepare(sql).await?.params().to_vec();
                let typed: Vec<_> = parameters.iter().copied().zip(types).collect();
                return Ok(self.client.query_typed(sql, &typed).await?);
            }
            let known = self.prepared().get(sql).cloned();
            let statement = match known {
                Some(statement) => statement,
                None => self.client.prepare(sql).await?,
            };
            self.prepared().entry(sql.to_owned()).or_insert_with(|| statement.clone());
            Ok(self.client.query(&statement, parameters).await?)
        })
        .await
    }

    pub async fn row(&self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        let row = self.rows(sql, parameters).await?.pop();
        row.ok_or_else(|| Error::other("Postgres returned no row"))
    }

    /// Reads the one JSON value that `sql` returns, if it returns a row.
    pub async fn json<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Option<T>> {
        let rows = self.rows(sql, parameters).await?;
        Ok(rows.first().map(|row| row.try_get::<_, Json<T>>(0)).transpose()?.map(|json| json.0))
    }

    /// Runs statements as one transaction.
    pub async fn run(&self, sql: &str) -> Result<()> {
        self.alone(self.deadline, async { Ok(self.client.batch_execute(sql).await?) }).await
    }

    /// A pooler keeps a prepared statement and its server together only within a transaction.
    async fn alone<T>(
        &self,
        deadline: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        connect::within(deadline, async {
            let Some(begin) = &self.pooled else { return work.await };
            let begin = begin.lock().await;
            self.client.batch_execute(&begin).await?;
            let outcome = work.await;
            let ended = self.client.batch_execute("COMMIT").await;
            outcome.and_then(|output| Ok(ended.map(|()| output)?))
        })
        .await
    }

    fn prepared(&self) -> MutexGuard<'_, HashMap<String, Statement>> {
        self.prepared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Sql {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

#[derive(Clone, Copy)]
struct SqlLogin;

impl Login for SqlLogin {
    type Session = Sql;

    async fn login(
        self,
        transport: Transport,
        settings: &Settings,
        password: Option<&str>,
    ) -> Result<Sql> {
        let mut config = Config::new();
        config
            .user(&settings.user)
            .dbname(&settings.database)
            .application_name(&settings.application_name)
            .channel_binding(settings.channel_binding)
            // Together these make the driver call `Negotiated` and send nothing before it.
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(SslNegotiation::Direct);
        if let Some(options) = connect::session_options(settings) {
            config.options(options);
        }
        if let Some(password) = password {
            config.password(password);
        }
        let (client, driver) =
            config.connect_raw(transport, Negotiated).await.map_err(|error| {
                let error = Error::from(error);
                match error.to_string() {
                    text if text.contains("password missing") => connect::missing_password(),
                    text if text.contains("authentication error") => error.with_kind(Kind::Refused),
                    _ => connect::login_failure(error),
                }
            })?;
        if driver.parameter("in_hot_standby") == Some("on") {
            return Err(connect::standby());
        }
        let sql = Sql {
            client,
            version: connect::major_version(driver.parameter("server_version").unwrap_or_default()),
            driver: tokio::spawn(driver).abort_handle(),
            prepared: Mutex::default(),
            pooled: settings.pooled.then(|| connect::begin(settings, "READ COMMITTED").into()),
            deadline: settings.silence_deadline(),
        };
        if !settings.pooled {
            sql.run(connect::NO_TRANSACTION_TIMEOUT).await?;
        }
        Ok(sql)
    }
}

/// Hands the driver a transport whose encryption is already settled.
struct Negotiated;

impl TlsConnect<Transport> for Negotiated {
    type Stream = Transport;
    type Error = Infallible;
    type Future = Ready<Result<Transport, Infallible>>;

    fn connect(self, transport: Transport) -> Self::Future {
        ready(Ok(transport))
    }
}

impl TlsStream for Transport {
    fn channel_binding(&self) -> ChannelBinding {
        let binding = self.channel_binding.clone();
        binding.map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
