//! The startup and authentication exchange of a [`Wire`].

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ScramSha256};
use postgres_protocol::message::frontend;
use tokio_postgres::config::ChannelBinding;

use super::connect::{self, Login, Transport};
use super::settings::Settings;
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::protocol::Malformed;
use crate::protocol::frame::{self, Frame};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Replication,
    Reading,
}

impl Login for Purpose {
    type Session = Wire;

    async fn login(
        self,
        transport: Transport,
        settings: &Settings,
        password: Option<&str>,
    ) -> Result<Wire> {
        let binding = transport.channel_binding.clone();
        let binding = binding.filter(|_| settings.channel_binding != ChannelBinding::Disable);
        let mut wire = Wire::new(transport);
        let options = connect::session_options(settings);
        let mut parameters = vec![
            ("user", settings.user.as_str()),
            ("database", &settings.database),
            ("application_name", &settings.application_name),
            ("client_encoding", "UTF8"),
        ];
        parameters.extend(options.as_deref().map(|options| ("options", options)));
        if self == Purpose::Replication {
            parameters.push(("replication", "database"));
        }
        wire.send(|out| frontend::startup_message(parameters, out)).await?;
        let greeting = async {
            authenticate(&mut wire, settings, password, binding).await?;
            read_parameters(&mut wire).await
        };
        let unknown_encoding = greeting.await.map_err(connect::login_failure)?;
        if unknown_encoding {
            // Such a database holds any bytes, and one that is not UTF-8 would end the stream.
            wire.query("SET client_encoding = 'SQL_ASCII'").await?;
        }
        if !settings.pooled {
            wire.query(connect::NO_TRANSACTION_TIMEOUT).await?;
        }
        Ok(wire)
    }
}

/// Returns whether the database's encoding is SQL_ASCII.
async fn read_parameters(wire: &mut Wire) -> Result<bool> {
    let mut unknown_encoding = false;
    loop {
        let Frame { tag, mut body } = wire.next().await?;
        match tag {
            frame::READY => break,
            frame::BACKEND_KEY => wire.pid = body.try_get_i32().map_err(Malformed::from)?,
            frame::PARAMETER => match frame::parse_parameter(body)? {
                (name, on) if name == "in_hot_standby" && on == "on" => {
                    return Err(connect::standby());
                }
                (name, value) if name == "server_encoding" => {
                    unknown_encoding = value == "SQL_ASCII"
                }
                (name, value) if name == "server_version" => {
                    wire.version = connect::major_version(&value);
                }
                _ => {}
            },
            _ => {}
        }
    }
    Ok(unknown_encoding)
}

async fn authenticate(
    wire: &mut Wire,
    settings: &Settings,
    password: Option<&str>,
    binding: Option<Vec<u8>>,
) -> Result<()> {
    let password = || password.map(str::as_bytes).ok_or_else(connect::missing_password);
    let (method, mut body) = request(wire).await?;
    let offers =
        |name: &str| method == SASL && body.split(|&b| b == 0).any(|m| m == name.as_bytes());
    let (mechanism, binding) = match binding {
        Some(end_point) if offers(sasl::SCRAM_SHA_256_PLUS) => {
            (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(end_point))
        }
        _ if settings.channel_binding == ChannelBinding::Require => {
            return Err(Error::refused("channel_binding=require needs TLS and a SCRAM password"));
        }
        Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
        None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
    };
    match method {
        OK => return Ok(()),
        CLEARTEXT => {
            let password = password()?;
            wire.send(|out| frontend::password_message(password, out)).await?;
        }
        MD5 => {
            let salt = body.try_get_u32().map_err(Malformed::from)?.to_be_bytes();
            let hash = md5_hash(settings.user.as_bytes(), password()?, salt);
            wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        SASL if offers(mechanism) => {
            let mut scram = ScramSha256::new(password()?, binding);
            let failed = |error| Error::refused(format!("the SCRAM exchange failed: {error}"));
            wire.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))
                .await?;
            scram.update(&expect(wire, SASL_CONTINUE).await?).map_err(failed)?;
            wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
            scram.finish(&expect(wire, SASL_FINAL).await?).map_err(failed)?;
        }
        _ => {
            return Err(Error::refused(
                "the server asks for a login method that walpost lacks. Use scram-sha-256, md5, \
                 password, cert or peer in pg_hba.conf",
            ));
        }
    }
    expect(wire, OK).await.map(drop)
}

async fn request(wire: &mut Wire) -> Result<(u32, Bytes)> {
    let Frame { tag, mut body } = wire.next().await?;
    let method = body.try_get_u32().ok().filter(|_| tag == frame::AUTHENTICATION);
    Ok((method.ok_or_else(connect::not_postgres)?, body))
}

async fn expect(wire: &mut Wire, step: u32) -> Result<Bytes> {
    match request(wire).await? {
        (method, body) if method == step => Ok(body),
        _ => Err(Malformed("the login steps are out of order").into()),
    }
}
