//! TLS to Postgres, with the meanings that libpq gives to `sslmode`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslContext, SslFiletype, SslMethod, SslRef, SslVerifyMode, SslVersion};
use openssl::x509::X509VerifyResult;
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

use crate::error::{Error, Result};
use crate::secret::Secret;

pub const SYSTEM_ROOTS: &str = "system";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub direct: bool,
    pub server_name_indication: bool,
    /// If there is one, the chain is checked in every mode.
    pub root: Option<PathBuf>,
    pub revocations: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub key_password: Option<Secret>,
}

/// Files are read for each connection, so certificates can rotate.
pub async fn handshake<S>(settings: &Settings, host: &str, socket: S) -> Result<SslStream<S>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let mut ssl = Ssl::new(&*context(settings).await?)?;
    let address = host.parse::<IpAddr>().ok();
    if settings.server_name_indication && address.is_none() {
        ssl.set_hostname(host)?;
    }
    if settings.mode == Mode::VerifyFull {
        let check = ssl.param_mut();
        check.set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
        match address {
            Some(address) => check.set_ip(address)?,
            None => check.set_host(host)?,
        }
    }
    let mut stream = SslStream::new(ssl, socket)?;
    let Err(error) = Pin::new(&mut stream).connect().await else { return Ok(stream) };
    let verdict = stream.ssl().verify_result();
    Err(if settings.root.is_some() && verdict != X509VerifyResult::OK {
        Error::refused(format!(
            "the server's certificate is not trusted: {}. Check sslrootcert and the host name",
            verdict.error_string()
        ))
    } else {
        Error::outage(format!("the TLS handshake failed: {error}"))
    })
}

async fn context(settings: &Settings) -> Result<SslContext> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    context.set_mode(
        openssl::ssl::SslMode::ACCEPT_MOVING_WRITE_BUFFER
            | openssl::ssl::SslMode::ENABLE_PARTIAL_WRITE,
    );
    context.set_alpn_protos(b"\x0apostgresql")?;
    if let Some(root) = &settings.root {
        context.set_verify(SslVerifyMode::PEER);
        if root == Path::new(SYSTEM_ROOTS) {
            context.set_default_verify_paths()?;
        } else {
            context.set_ca_file(root).map_err(|_| unusable("sslrootcert", root))?;
        }
    }
    if let Some(list) = &settings.revocations {
        let store = context.cert_store_mut();
        let lookup = store.add_lookup(X509Lookup::file())?;
        lookup.load_crl_file(list, SslFiletype::PEM).map_err(|_| unusable("sslcrl", list))?;
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    if let Some(certificate) = &settings.certificate {
        context
            .set_certificate_chain_file(certificate)
            .map_err(|_| unusable("sslcert", certificate))?;
        let path = settings.key.as_ref().ok_or_else(|| Error::settings("sslcert needs sslkey"))?;
        let password = match &settings.key_password {
            Some(secret) => secret.reveal().await?,
            None => String::new(),
        };
        let bytes = std::fs::read(path).map_err(|_| unusable("sslkey", path))?;
        // As in libpq, a key is PEM or DER. The JDBC driver's keys are DER.
        PKey::private_key_from_pem_passphrase(&bytes, password.as_bytes())
            .or_else(|_| PKey::private_key_from_der(&bytes))
            .or_else(|_| PKey::private_key_from_pkcs8_passphrase(&bytes, password.as_bytes()))
            .and_then(|key| context.set_private_key(&key))
            .map_err(|_| unusable("sslkey (with sslcert and sslpassword)", path))?;
    }
    Ok(context.build())
}

fn unusable(parameter: &str, path: &Path) -> Error {
    let cause = std::fs::File::open(path)
        .map_or_else(|error| error.to_string(), |_| "it is not the right PEM file".to_owned());
    Error::refused(format!("cannot use {} as {parameter}: {cause}", path.display()))
}

/// The `tls-server-end-point` of RFC 5929, which SCRAM binds the login to.
pub fn channel_binding(ssl: &SslRef) -> Option<Vec<u8>> {
    let certificate = ssl.peer_certificate()?;
    let digest =
        match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
            Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
            nid => MessageDigest::from_nid(nid)?,
        };
    Some(certificate.digest(digest).ok()?.to_vec())
}

impl From<ErrorStack> for Error {
    fn from(error: ErrorStack) -> Error {
        Error::other(format!("OpenSSL: {error}"))
    }
}
