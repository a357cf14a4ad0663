//! Everything that talks to Kafka.

mod client;
mod credentials;
pub mod producer;
pub mod settings;
pub mod topics;
