//! Relays a Postgres transactional outbox to Kafka through logical replication.
//!
//! `docs/architecture.md` maps the modules. Each group below imports only from those above it.

// Values.
mod backoff;
mod error;
mod lsn;
mod metrics;
mod record;
mod row;
mod secret;
mod text;

// Logic without I/O.
mod checkpoint;
#[doc(hidden)]
pub mod protocol;
mod rejection;
mod route;
mod source;

// The two servers, unaware of each other.
mod kafka;
mod postgres;
mod publisher;

// The program.
#[doc(hidden)]
pub mod cli;
mod commands;
mod config;
mod http;
mod logging;
mod progress;
mod relay;
mod shutdown;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x77a1_9057),
        failure_persistence: None,
        ..Default::default()
    }
}
