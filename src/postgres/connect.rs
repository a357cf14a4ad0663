//! Finds the primary and opens a socket to it. SQL and replication connections both start here.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use bytes::BytesMut;
use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};

use super::settings::{Host, Settings};
use super::tls::{self, Mode};
use crate::error::{Error, Kind, Result};

/// OpenSSL reads each record's header and body apart, and a walsender's records are small.
const TLS_READ_BUFFER_BYTES: usize = 64 * 1024;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

/// An open socket, encrypted if it should be, on which nobody has logged in yet.
pub struct Transport {
    pub io: Box<dyn Io>,
    /// A second handle on the socket, for its options.
    pub socket: Socket,
    pub channel_binding: Option<Vec<u8>>,
    encrypted: bool,
}

/// A way to log in.
pub trait Login: Copy {
    type Session;

    /// Fails on a standby, with [`standby`].
    fn login(
        self,
        transport: Transport,
        settings: &Settings,
        password: Option<&str>,
    ) -> impl Future<Output = Result<Self::Session>>;
}

pub fn standby() -> Error {
    Error::outage("it is a standby, and walpost needs the primary")
}

pub fn missing_password() -> Error {
    Error::refused("the server asks for a password. Set WALPOST_DATABASE_PASSWORD")
}

/// Logs in to the first host that is a primary. Also returns settings that name only that host.
pub async fn connect<L: Login>(settings: &Settings, login: L) -> Result<(L::Session, Settings)> {
    let mut failures = Vec::new();
    for host in &settings.hosts {
        match connect_to_host(settings, host, login).await {
            Ok(session) => {
                let mut pinned = settings.clone();
                pinned.hosts = vec![host.clone()];
                return Ok((session, pinned));
            }
            Err(error) if error.kind() == Kind::Outage => failures.push(format!("{host}: {error}")),
            Err(error) => return Err(error.context(format!("cannot connect to {host}"))),
        }
    }
    Err(Error::outage(format!("cannot connect to Postgres at {}", failures.join("; "))))
}

async fn connect_to_host<L: Login>(
    settings: &Settings,
    host: &Host,
    login: L,
) -> Result<L::Session> {
    let password = settings.password_for(host).await?;
    let password = password.as_deref();
    let limit = settings.connect_timeout;
    if let Some(path) = host.socket_path() {
        return within(limit, async {
            login.login(plain(UnixStream::connect(path).await?)?, settings, password).await
        })
        .await;
    }

    let name = host.address.map_or_else(|| host.name.clone(), |address| address.to_string());
    let lookup = async { Ok(tokio::net::lookup_host((name.as_str(), host.port)).await?) };
    let mut outcome = Err(Error::outage("the name has no address"));
    for address in within(limit, lookup).await? {
        let attempt = async |encrypt, encrypted: &mut bool| {
            *encrypted = encrypt;
            let transport = open_tcp(settings, host, address, encrypt).await?;
            *encrypted = transport.encrypted;
            login.login(transport, settings, password).await
        };
        let (mode, mut encrypted) = (settings.tls.mode, false);
        outcome = within(limit, attempt(mode >= Mode::Prefer, &mut encrypted)).await;
        // pg_hba.conf may admit only the other kind of connection.
        if outcome.as_ref().is_err_and(|error| error.kind() == Kind::Refused)
            && (mode == Mode::Allow || (mode == Mode::Prefer && encrypted))
            && let Ok(session) = within(limit, attempt(!encrypted, &mut false)).await
        {
            return Ok(session);
        }
        if !outcome.as_ref().is_err_and(|error| error.kind() == Kind::Outage) {
            break;
        }
    }
    outcome
}

async fn open_tcp(
    settings: &Settings,
    host: &Host,
    address: SocketAddr,
    encrypt: bool,
) -> Result<Transport> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    if let Some(keepalive) = &settings.keepalive {
        SockRef::from(&stream).set_tcp_keepalive(keepalive)?;
    }
    #[cfg(target_os = "linux")]
    SockRef::from(&stream).set_tcp_user_timeout(settings.tcp_user_timeout)?;
    if !encrypt {
        return plain(stream);
    }
    if !settings.tls.direct {
        let mut request = BytesMut::new();
        postgres_protocol::message::frontend::ssl_request(&mut request);
        stream.write_all(&request).await?;
        match stream.read_u8().await? {
            b'S' => {}
            b'N' if settings.tls.mode < Mode::Require => return plain(stream),
            b'N' => return Err(Error::refused("the server has no TLS, which sslmode requires")),
            b'E' => return Err(Error::outage("the server cannot take a connection now")),
            _ => return Err(not_postgres()),
        }
    }
    let socket = stream.as_fd().try_clone_to_owned()?.into();
    let buffered = BufReader::with_capacity(TLS_READ_BUFFER_BYTES, stream);
    let stream = tls::handshake(&settings.tls, &host.name, buffered).await?;
    let channel_binding = tls::channel_binding(stream.ssl());
    Ok(Transport { io: Box::new(stream), socket, channel_binding, encrypted: true })
}

pub fn not_postgres() -> Error {
    Error::refused("what answers there is not Postgres. Check the host and port")
}

fn plain(stream: impl Io + AsFd + 'static) -> Result<Transport> {
    let socket = stream.as_fd().try_clone_to_owned()?.into();
    Ok(Transport { io: Box::new(stream), socket, channel_binding: None, encrypted: false })
}

/// What walpost's reading of values and its deadlines depend on.
fn pinned(settings: &Settings) -> Vec<String> {
    const FIXED: &str = "DateStyle=ISO TimeZone=UTC IntervalStyle=postgres bytea_output=hex \
        extra_float_digits=3 client_min_messages=warning standard_conforming_strings=on \
        row_security=off jit=off synchronous_commit=on statement_timeout=0 lock_timeout=0";
    let idle = format!("idle_in_transaction_session_timeout={}", settings.timeout.as_millis());
    FIXED.split(' ').map(str::to_owned).chain([idle]).collect()
}

/// The user's `options`, then walpost's. They go in the startup packet, so a pooler refuses them
/// instead of leaking them into the application's sessions. If one is expected, [`begin`] sets them.
pub fn session_options(settings: &Settings) -> Option<String> {
    if settings.pooled {
        return Some(settings.options.clone()).filter(|options| !options.is_empty());
    }
    Some(format!(
        "{} -c {} -c idle_session_timeout=0 -c default_transaction_isolation=read\\ committed \
         -c wal_sender_timeout={}",
        settings.options,
        pinned(settings).join(" -c "),
        settings.timeout.as_millis(),
    ))
}

/// Begins a transaction that has walpost's settings, and takes no snapshot yet.
pub fn begin(settings: &Settings, isolation: &str) -> String {
    let local = pinned(settings).into_iter().filter(|_| settings.pooled);
    let local: String = local.map(|setting| format!(" SET LOCAL {setting};")).collect();
    format!("BEGIN ISOLATION LEVEL {isolation};{local}")
}

/// Apart from [`session_options`], because servers before 17 would refuse the name.
pub const NO_TRANSACTION_TIMEOUT: &str = "SELECT set_config('transaction_timeout', '0', false) \
     WHERE current_setting('transaction_timeout', true) IS NOT NULL";

pub fn major_version(server_version: &str) -> u32 {
    let major = server_version.split(|c: char| !c.is_ascii_digit()).next();
    major.and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

/// Says what a server's error during login means.
pub fn login_failure(error: Error) -> Error {
    let message = error.to_string();
    if message.contains("unsupported startup parameter") {
        pooler()
    } else if message.contains("idle_session_timeout") {
        Error::operator("walpost needs Postgres 14 or later")
    } else if message.contains("max_wal_senders") && message.contains("(currently 0)") {
        super::server::needs_logical_wal("minimal")
    } else if error.is("42501") {
        Error::refused(format!(
            "{message}. The role needs CONNECT on the database and the REPLICATION attribute"
        ))
    } else if error.kind() == Kind::Other {
        error.with_kind(Kind::Refused)
    } else {
        error
    }
}

pub fn pooler() -> Error {
    Error::settings(
        "this is a connection pooler, such as PgBouncer, which cannot carry replication. Point \
         WALPOST_DATABASE_URL at the database's direct endpoint, or set WALPOST_SOURCE=poll",
    )
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::outage(format!("Postgres did not answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::outage(error.to_string())
    }
}
