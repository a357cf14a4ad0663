//! What the order service and the inventory consumer agree on.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use walpost::Uuid;
use walpost::outbox::Fact;

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub item: String,
    pub quantity: i32,
}

/// Version 1 had one `item` and `quantity` instead of `lines`.
#[derive(Serialize, Deserialize)]
pub struct OrderPlaced {
    pub event_id: Uuid,
    pub order_id: Uuid,
    pub lines: Vec<Line>,
}

impl Fact for OrderPlaced {
    const AGGREGATE_TYPE: &str = "order";
    const EVENT_TYPE: &str = "OrderPlaced";
    const SCHEMA_VERSION: u32 = 2;
}

pub fn variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("set {name}"))
}

pub async fn connect() -> Result<tokio_postgres::Client> {
    let url = variable("DATABASE_URL")?;
    let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}
