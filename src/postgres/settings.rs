//! Where the database is and how to log in, with libpq's defaults.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use socket2::TcpKeepalive;
use tokio_postgres::config::ChannelBinding;

use super::conninfo::{self, Parameters};
use super::tls::{self, Mode};
use crate::error::Result;
use crate::secret::{Secret, SecretFile};

const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone, Debug)]
pub struct Host {
    /// A name, an address, or the directory of a Unix socket.
    pub name: String,
    /// Connect here instead of looking the name up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn socket_path(&self) -> Option<PathBuf> {
        let is_directory = self.address.is_none() && self.name.starts_with('/');
        is_directory.then(|| socket_in(&self.name, self.port))
    }
}

fn socket_in(directory: &str, port: u16) -> PathBuf {
    Path::new(directory).join(format!(".s.PGSQL.{port}"))
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub hosts: Vec<Host>,
    pub user: String,
    pub database: String,
    pub application_name: String,
    pub options: String,
    pub tls: tls::Settings,
    pub channel_binding: ChannelBinding,
    pub connect_timeout: Duration,
    pub keepalive: Option<TcpKeepalive>,
    pub tcp_user_timeout: Option<Duration>,
    /// How long the server bears with a silent walpost.
    pub timeout: Duration,
    /// The file that the URL came from, whose password may rotate.
    pub url_file: Option<SecretFile>,
    /// There may be a pooler in between, so nothing may be left in a session.
    pub pooled: bool,
    password: Option<Secret>,
    given_password: Option<Secret>,
    passfile: Option<PathBuf>,
}

impl Settings {
    pub fn new(
        parameters: &Parameters,
        password: Option<Secret>,
        home: Option<&Path>,
        timeout: Duration,
    ) -> Result<Settings, String> {
        let given = Given(parameters);
        given
            .one_of("target_session_attrs", &[("any", ()), ("read-write", ()), ("primary", ())])?;
        given.one_of("gssencmode", &[("disable", ()), ("prefer", ())])?;
        let user = match given.text("user") {
            Some(user) => user,
            None => whoami::username().map_err(|_| "it names no user")?,
        };
        let seconds = |key, default| Ok::<_, String>(given.seconds(key)?.unwrap_or(default));
        let keepalive = TcpKeepalive::new()
            .with_time(seconds("keepalives_idle", timeout)?)
            .with_interval(seconds("keepalives_interval", Duration::from_secs(3))?)
            .with_retries(given.number("keepalives_count")?.filter(|&n| n > 0).unwrap_or(3));
        let binding = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        Ok(Settings {
            hosts: given.hosts()?,
            database: given.text("dbname").unwrap_or_else(|| user.clone()),
            user,
            application_name: given
                .text("application_name")
                .or(given.text("fallback_application_name"))
                .unwrap_or_else(|| "walpost".to_owned()),
            options: given.text("options").unwrap_or_default(),
            tls: given.tls(home)?,
            channel_binding: given
                .one_of("channel_binding", &binding)?
                .unwrap_or(ChannelBinding::Prefer),
            connect_timeout: seconds("connect_timeout", Duration::from_secs(5))?,
            keepalive: (given.number("keepalives")? != Some(0)).then_some(keepalive),
            tcp_user_timeout: given.number("tcp_user_timeout")?.map(Duration::from_millis),
            timeout,
            url_file: None,
            pooled: false,
            password,
            given_password: given.text("password").map(Secret::Value),
            passfile: given.path("passfile").or(home.map(|home| home.join(".pgpass"))),
        })
    }

    /// How long walpost bears with a silent server. A busy walsender may leave requests unread
    /// for half of its own timeout, and the slot is free again only after all of it.
    pub fn silence_deadline(&self) -> Duration {
        self.timeout * 3 / 2
    }

    pub async fn password_for(&self, host: &Host) -> Result<Option<String>> {
        let url = self.url_file.as_ref().map(SecretFile::read).transpose()?;
        let in_url = url.and_then(|url| conninfo::parse(&url).ok()?.remove("password"));
        let in_url = in_url.filter(|password| !password.is_empty()).map(Secret::Value);
        if let Some(secret) =
            [&self.password, &in_url, &self.given_password].into_iter().flatten().next()
        {
            return secret.reveal().await.map(Some);
        }
        let file = self.passfile.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        let name = if host.socket_path().is_some() { "localhost" } else { &host.name };
        let wanted = [name, &host.port.to_string(), &self.database, &self.user];
        Ok(file.and_then(|file| conninfo::password_in(&file, wanted)))
    }
}

struct Given<'a>(&'a Parameters);

impl Given<'_> {
    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).cloned()
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        self.0.get(key).map(PathBuf::from)
    }

    fn number<N: FromStr>(&self, key: &str) -> Result<Option<N>, String> {
        let parsed = self.0.get(key).map(|text| text.trim().parse());
        parsed.transpose().map_err(|_| format!("{key} must be a whole number"))
    }

    /// Zero asks for the default.
    fn seconds(&self, key: &str) -> Result<Option<Duration>, String> {
        Ok(self.number::<u32>(key)?.filter(|&n| n > 0).map(|n| Duration::from_secs(n.into())))
    }

    fn one_of<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
        let chosen = self.0.get(key).map(|word| crate::text::choose(word, choices));
        chosen.transpose().map_err(|why| format!("{key}: {why}"))
    }

    fn hosts(&self) -> Result<Vec<Host>, String> {
        let list = |key| -> Vec<&str> {
            self.0.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect())
        };
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        let uneven = |list: &[&str]| !list.is_empty() && list.len() != count;
        if uneven(&names) || uneven(&addresses) || (ports.len() != 1 && uneven(&ports)) {
            return Err("host, hostaddr and port must list the same number of servers".to_owned());
        }
        let host = |at: usize| {
            let port = match ports.get(at).or(ports.first()).filter(|port| !port.is_empty()) {
                Some(port) => port.parse().map_err(|_| "a port must be a number up to 65535")?,
                None => 5432,
            };
            let address = addresses.get(at).copied().filter(|address| !address.is_empty());
            let name = names.get(at).copied().filter(|name| !name.is_empty()).or(address);
            let local = || SOCKET_DIRECTORIES.into_iter().find(|dir| socket_in(dir, port).exists());
            let address = address.map(str::parse).transpose();
            Ok(Host {
                name: name.or_else(local).unwrap_or(SOCKET_DIRECTORIES[0]).to_owned(),
                address: address.map_err(|_| "hostaddr must be an IP address")?,
                port,
            })
        };
        (0..count).map(host).collect()
    }

    fn tls(&self, home: Option<&Path>) -> Result<tls::Settings, String> {
        let file = |key, default: &str| {
            let usual = home.map(|home| home.join(".postgresql").join(default));
            self.path(key).or(usual.filter(|path| path.exists()))
        };
        let modes = [
            ("disable", Mode::Disable),
            ("allow", Mode::Allow),
            ("prefer", Mode::Prefer),
            ("require", Mode::Require),
            ("verify-ca", Mode::VerifyCa),
            ("verify-full", Mode::VerifyFull),
        ];
        let root = file("sslrootcert", "root.crt");
        let system_roots = root.as_deref() == Some(Path::new(tls::SYSTEM_ROOTS));
        let default = if system_roots { Mode::VerifyFull } else { Mode::Prefer };
        let mode = self.one_of("sslmode", &modes)?.unwrap_or(default);
        let direct = self.one_of("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        if system_roots && mode != Mode::VerifyFull {
            return Err("sslrootcert=system needs sslmode=verify-full".to_owned());
        }
        if root.is_none() && mode >= Mode::VerifyCa {
            return Err("this sslmode needs sslrootcert: a CA file, or `system`".to_owned());
        }
        if direct == Some(true) && mode < Mode::Require {
            return Err("sslnegotiation=direct needs sslmode=require or stricter".to_owned());
        }
        Ok(tls::Settings {
            mode,
            direct: direct == Some(true),
            server_name_indication: self.number("sslsni")? != Some(0),
            root,
            revocations: file("sslcrl", "root.crl"),
            certificate: file("sslcert", "postgresql.crt"),
            key: file("sslkey", "postgresql.key"),
            key_password: self.text("sslpassword").map(Secret::Value),
        })
    }
}
