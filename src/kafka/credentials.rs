//! Keeps a producer's password and OAuth token current.

use std::ffi::CString;
use std::ptr;
use std::sync::Weak;
use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rdkafka::bindings as sys;
use rdkafka::producer::Producer as _;

use super::client::Client;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::secret::Secret;

const FILE_INTERVAL: Duration = Duration::from_secs(1);
/// Assumed for a token that does not say when it expires.
const OPAQUE_LIFETIME: Duration = Duration::from_secs(600);

/// Runs on its own timer, so credentials stay fresh while no event flows.
pub async fn keep_fresh<T: Send + Sync>(client: Weak<Client<T>>, settings: Settings) {
    let config = settings.client_config().ok();
    let user = config.as_ref().and_then(|config| config.get("sasl.username")).unwrap_or_default();
    let secret =
        settings.oauth_token.clone().or(settings.password_file().cloned().map(Secret::File));
    let Some(secret) = secret else { return };
    let mut password = None;
    loop {
        let value = secret.reveal().await;
        let Some(client) = client.upgrade() else { return };
        let lifetime = value.and_then(|value| {
            if settings.oauth_token.is_some() {
                return set_token(client.client(), &value);
            }
            if password.as_ref() != Some(&value) {
                let _ = client.client().sasl_set_credentials(user, &value);
                password = Some(value);
            }
            Ok(Duration::ZERO)
        });
        let wait = match (lifetime, &secret) {
            (Ok(lifetime), Secret::Command { .. }) => FILE_INTERVAL.max(lifetime / 2),
            (Ok(_), _) => FILE_INTERVAL,
            (Err(error), _) => {
                client.context().report(&error.to_string(), true);
                client.context().wake.notify_one();
                FILE_INTERVAL * 2
            }
        };
        drop(client);
        tokio::time::sleep(wait).await;
    }
}

/// Returns how long the token will last.
pub fn set_token<C: rdkafka::ClientContext>(
    client: &rdkafka::client::Client<C>,
    token: &str,
) -> Result<Duration> {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let expiry = jwt_expiry(token).unwrap_or(now + OPAQUE_LIFETIME);
    let unusable = || {
        Error::refused(
            "the OAuth token is expired or malformed, or WALPOST_KAFKA_SASL_MECHANISM is not \
             OAUTHBEARER",
        )
    };
    let token = CString::new(token).map_err(|_| unusable())?;
    // SAFETY: the client is alive, and librdkafka copies the strings.
    let code = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            token.as_ptr(),
            expiry.as_millis() as i64,
            c"walpost".as_ptr(),
            ptr::null_mut(),
            0,
            ptr::null_mut(),
            0,
        )
    };
    match code {
        sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(expiry.saturating_sub(now)),
        _ => Err(unusable()),
    }
}

fn jwt_expiry(token: &str) -> Option<Duration> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_f64()?;
    Duration::try_from_secs_f64(seconds).ok()
}
