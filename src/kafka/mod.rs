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
