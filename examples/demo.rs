//! What `scripts/demo` runs: orders go into Postgres and come out of Kafka.

#[path = "../tests/support/mod.rs"]
mod support;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use support::kafka::{Kafka, Tail};
use support::postgres::{BIN, Postgres};
use support::stack::Stack;

const TOPIC: &str = "outbox.event.order";
const ITEMS: [&str; 4] = ["kettle", "lamp", "notebook", "umbrella"];

/// The order and its event commit together, or not at all.
const PLACE_ORDER: &str = "
    WITH placed AS (INSERT INTO orders (item, quantity) VALUES ($1, $2) RETURNING *)
    INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload)
    SELECT 'order', id, 'ItemOrdered', jsonb_build_object('item', item, 'quantity', quantity)
    FROM placed RETURNING id::text";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    ensure!(arguments.iter().all(|a| a == "--keep"), "usage: scripts/demo [--keep]");

    println!("Starting Postgres and Kafka...");
    let stack = Stack::bare(Postgres::start(), Arc::new(Kafka::start("")));
    stack.kafka.create_topic(TOPIC, 3, &[]);
    stack.postgres.run(
        "CREATE TABLE orders (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), item text, quantity int)",
    );
    print!("\n$ walpost init\n{}", stack.walpost.succeeds(&["init"]));
    let mut relay = stack.walpost.start();
    println!("\n$ walpost\n{}", relay.log());

    println!("Placing orders. Each time is from COMMIT to a consumer of {TOPIC}.\n");
    let (mut client, mut tail) = (stack.postgres.client(), Tail::new(&stack.kafka, TOPIC));
    for (number, item) in ITEMS.iter().cycle().take(12).enumerate() {
        let mut transaction = client.transaction()?;
        let id: String =
            transaction.query_one(PLACE_ORDER, &[item, &(number as i32 % 3 + 1)])?.get(0);
        if number == 6 {
            transaction.rollback()?;
            println!("  rolled back, so never published: {item}");
            continue;
        }
        let committing = Instant::now();
        transaction.commit()?;
        let record = tail.poll(support::PATIENCE).context("no record arrived")?;
        let millis = committing.elapsed().as_secs_f64() * 1e3;
        ensure!(record.header("id") == Some(&id), "another record arrived: {record:?}");
        let key = String::from_utf8_lossy(record.key.as_deref().unwrap_or_default());
        println!(
            "{millis:8.1} ms  partition {}  key {key:.8}  {}",
            record.partition,
            record.text()
        );
        std::thread::sleep(Duration::from_millis(200));
    }

    if arguments.is_empty() {
        relay.stop();
        println!("\nDone. `scripts/demo --keep` leaves all of it running for you.");
        return Ok(());
    }
    println!(
        "\nStill running; Ctrl-C removes everything. To connect:\n\n  \
         export WALPOST_DATABASE_URL={}\n  export WALPOST_KAFKA_BOOTSTRAP_SERVERS={}\n  \
         {}/psql $WALPOST_DATABASE_URL -c \"INSERT INTO outbox_event (aggregate_type, \
         aggregate_id, event_type, payload) VALUES ('order', gen_random_uuid(), 'Hello', '{{}}')\"\n\n\
         New records of {TOPIC} appear here.",
        stack.postgres.url(),
        stack.kafka.bootstrap,
        BIN.display(),
    );
    loop {
        if let Some(record) = tail.poll(Duration::from_secs(1)) {
            println!("  {:?}  {}", record.header("event_type").unwrap_or_default(), record.text());
        }
    }
}
