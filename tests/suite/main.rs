//! The real binary against real Postgres and real Kafka.

#[path = "../support/mod.rs"]
mod support;

mod backfill;
mod cleanup;
mod connections;
mod crashes;
mod debezium_cases;
mod debezium_config;
mod exactly_once;
mod failover;
mod formats;
mod gaps;
mod kafka_security;
mod monitoring;
mod operating;
mod outages;
mod parking;
mod pipeline;
mod polling;
mod positions;
mod records;
mod repair;
mod setup;
mod shards;
mod switching;
