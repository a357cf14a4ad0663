//! Everything that talks to Kafka.

mod admin;
mod client;
mod credentials;
pub mod inspect;
pub mod positions;
pub mod producer;
pub mod settings;
pub mod topics;
pub mod transactions;

pub fn login_refused(trouble: &str) -> crate::error::Error {
    crate::error::Error::settings(format!(
        "cannot log in to Kafka: {trouble}. Check the WALPOST_KAFKA_* settings"
    ))
}
