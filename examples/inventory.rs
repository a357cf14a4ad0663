//! An inventory consumer: each order changes the stock once, however often it is delivered.
//!
//!     DATABASE_URL=postgres://... KAFKA=localhost:9092 cargo run --example inventory -- outbox.event.order

mod shop;

use anyhow::{Context, Result, bail};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message};
use serde::Deserialize;
use shop::{Line, OrderPlaced};
use walpost::Uuid;
use walpost::inbox::{self, Inbox};
use walpost::outbox::Fact;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let topic = std::env::args().nth(1).context("usage: inventory TOPIC [INSTANCE]")?;
    let mut client = shop::connect().await?;
    client.batch_execute(include_str!("../sql/inbox.sql")).await?;
    client
        .batch_execute("CREATE TABLE IF NOT EXISTS stock (item text PRIMARY KEY, quantity int)")
        .await?;
    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", shop::variable("KAFKA")?)
        .set("group.id", format!("inventory.{topic}"))
        // Under its old name, a restarted instance has its partitions back at once.
        .set("group.instance.id", std::env::args().nth(2).unwrap_or("first".to_owned()))
        .set("auto.offset.reset", "earliest")
        // Only offsets that are stored below get committed.
        .set("enable.auto.offset.store", "false")
        .create()?;
    consumer.subscribe(&[&topic])?;

    let inbox = Inbox::new("inventory");
    loop {
        let message = match consumer.recv().await {
            Ok(message) => message,
            // The client reconnects by itself.
            Err(error) => {
                eprintln!("{error}");
                continue;
            }
        };
        if let Some(order) = order_in(&message)?
            && let Some(transaction) = inbox.begin(&mut client, order.event_id).await?
        {
            for Line { item, quantity } in &order.lines {
                let update = "INSERT INTO stock VALUES ($1, 0 - $2)
                              ON CONFLICT (item) DO UPDATE SET quantity = stock.quantity - $2";
                transaction.execute(update, &[item, quantity]).await?;
            }
            transaction.commit().await?;
        }
        consumer.store_offset_from_message(&message)?;
    }
}

/// A topic carries every type of its aggregate's events.
fn order_in(message: &BorrowedMessage<'_>) -> Result<Option<OrderPlaced>> {
    let mut headers = message.headers().into_iter().flat_map(Headers::iter);
    let event_type = headers.find(|header| header.key == "event_type").context("no event_type")?;
    let is_order = event_type.value == Some(OrderPlaced::EVENT_TYPE.as_bytes());
    is_order.then(|| read(message.payload().unwrap_or_default())).transpose()
}

/// Old events stay in the topic as they were written, so every version must stay readable.
fn read(payload: &[u8]) -> Result<OrderPlaced> {
    #[derive(Deserialize)]
    struct Version1 {
        event_id: Uuid,
        order_id: Uuid,
        item: String,
        quantity: i32,
    }
    Ok(match inbox::schema_version(payload)? {
        1 => {
            let Version1 { event_id, order_id, item, quantity } = serde_json::from_slice(payload)?;
            OrderPlaced { event_id, order_id, lines: vec![Line { item, quantity }] }
        }
        2 => serde_json::from_slice(payload)?,
        // Skipping it would lose it.
        version => bail!("this consumer cannot read version {version}. Upgrade it"),
    })
}
