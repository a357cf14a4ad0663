//! The transactional outbox, from Postgres to Kafka.
//!
//! The `walpost` program relays events. This library is the two ends: [`outbox`] writes an event in
//! the transaction that causes it, and [`inbox`] lets a consumer apply it once. Depend on it with
//! `default-features = false`, which leaves the relay and librdkafka out. Both ends take a
//! transaction of tokio-postgres or, with the feature `sqlx`, of sqlx.

mod client;

pub use uuid::Uuid;

pub use self::client::{Connection, Error, Transaction, inbox, outbox};

// `docs/architecture.md` maps the rest. Each group imports only from those above it.

// Values.
#[cfg(feature = "relay")]
mod backoff;
#[cfg(feature = "relay")]
mod error;
#[cfg(feature = "relay")]
mod lsn;
#[cfg(feature = "relay")]
mod metrics;
#[cfg(feature = "relay")]
mod record;
#[cfg(feature = "relay")]
mod row;
#[cfg(feature = "relay")]
mod secret;
#[cfg(feature = "relay")]
mod task;
#[cfg(feature = "relay")]
mod text;

// Logic without I/O.
#[cfg(feature = "relay")]
mod checkpoint;
#[cfg(feature = "relay")]
mod position;
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod protocol;
#[cfg(feature = "relay")]
mod rejection;
#[cfg(feature = "relay")]
mod route;
#[cfg(feature = "relay")]
mod shard;
#[cfg(feature = "relay")]
mod source;
#[cfg(feature = "relay")]
mod visibility;

// The two servers, unaware of each other.
#[cfg(feature = "relay")]
mod kafka;
#[cfg(feature = "relay")]
mod postgres;
#[cfg(feature = "relay")]
mod publisher;

// The program.
#[cfg(feature = "relay")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "relay")]
mod commands;
#[cfg(feature = "relay")]
mod config;
#[cfg(feature = "relay")]
mod http;
#[cfg(feature = "relay")]
mod logging;
#[cfg(feature = "relay")]
mod progress;
#[cfg(feature = "relay")]
mod relay;
#[cfg(feature = "relay")]
mod shutdown;

/// Property tests run the same cases every time.
#[cfg(all(test, feature = "relay"))]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x77a1_9057),
        failure_persistence: None,
        ..Default::default()
    }
}
