//! An order service: each order commits together with its event, or neither does.
//!
//!     DATABASE_URL=postgres://... cargo run --example orders -- COUNT

mod shop;

use anyhow::{Context, Result};
use shop::{Line, OrderPlaced};
use walpost::outbox::{self, Event, Outbox};

const ITEMS: [&str; 4] = ["kettle", "lamp", "notebook", "umbrella"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let count: u64 = std::env::args().nth(1).context("usage: orders COUNT")?.parse()?;
    let mut client = shop::connect().await?;
    client
        .batch_execute(
            "CREATE TABLE IF NOT EXISTS order_line (order_id uuid, item text, quantity int)",
        )
        .await?;
    let outbox = Outbox::default();
    for _ in 0..count {
        let line =
            |_| Line { item: ITEMS[fastrand::usize(..4)].into(), quantity: fastrand::i32(1..10) };
        let order = OrderPlaced {
            event_id: outbox::new_id(),
            order_id: outbox::new_id(),
            lines: (0..fastrand::u8(1..4)).map(line).collect(),
        };
        place(&mut client, &outbox, &order).await?;
    }
    println!("Placed {count} orders.");
    Ok(())
}

async fn place(
    client: &mut tokio_postgres::Client,
    outbox: &Outbox,
    order: &OrderPlaced,
) -> Result<()> {
    let mut transaction = client.transaction().await?;
    for Line { item, quantity } in &order.lines {
        let insert = "INSERT INTO order_line VALUES ($1::text::uuid, $2, $3)";
        transaction.execute(insert, &[&order.order_id.to_string(), item, quantity]).await?;
    }
    outbox.append(&mut transaction, &Event::new(order.event_id, order.order_id, order)?).await?;
    Ok(transaction.commit().await?)
}
