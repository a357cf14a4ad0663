//! The code of `docs/spring.md`, compiled and run against walpost.

#[path = "support/mod.rs"]
mod support;

use std::process::Command;

use support::process::{self, Folder, Process};
use support::stack::Stack;

#[test]
fn the_guides_service_applies_each_committed_order_once() {
    let project = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/spring");
    let maven = process::provide(&["tool", "mvn", "maven"]);
    process::run(Command::new(maven).args(["-q", "-B", "package"]).current_dir(project));

    let stack = Stack::new();
    stack.postgres.run(include_str!("../sql/inbox.sql"));
    let walpost = stack.walpost.with("TOPIC", &stack.topic);
    let _relay = walpost.start();
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-jar", &format!("{project}/target/shop.jar")])
        .args(["kettle:2", "lamp:500", "kettle:3", "lamp:1"])
        .env(
            "SPRING_DATASOURCE_URL",
            format!("jdbc:postgresql://127.0.0.1:{}/postgres", stack.postgres.port),
        )
        .env("SPRING_DATASOURCE_USERNAME", "postgres")
        .env("SPRING_KAFKA_BOOTSTRAP_SERVERS", &stack.kafka.bootstrap)
        .env("SHOP_TOPIC", &stack.topic);
    let folder = Folder::new("spring");
    let mut shop = Process::spawn(&mut java, folder.join("shop.log"));
    shop.wait_for_log("Refused lamp:500");
    stack.postgres.wait_until("count(*) = 3 FROM processed_message");

    // Every event again, and behind each on its partition a new one that changes nothing.
    walpost.succeeds(&["replay", "--since", "yesterday"]);
    stack.postgres.run(
        "INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload)
         SELECT 'order', aggregate_id, event_type,
             payload || jsonb_build_object('event_id', gen_random_uuid(), 'quantity', 0)
         FROM outbox_event",
    );
    stack.postgres.wait_until("count(*) = 6 FROM processed_message");
    assert_eq!(stack.verify(), 3);
    let stock = "SELECT string_agg(item || quantity, ' ' ORDER BY item) FROM stock";
    assert_eq!(stack.postgres.run(stock), "kettle-5 lamp-1");
    assert_eq!(stack.postgres.run("SELECT count(*) FROM orders"), "3");
}

#[test]
fn the_guide_quotes_that_code() {
    let code = [
        include_str!("../examples/spring/src/main/java/shop/Orders.java"),
        include_str!("../examples/spring/src/main/java/shop/Inventory.java"),
        include_str!("../examples/spring/src/main/java/shop/Shop.java"),
    ];
    let code = code.concat().replace("\n  ", "\n");
    let blocks: Vec<&str> = include_str!("../docs/spring.md").split("```java\n").skip(1).collect();
    assert_eq!(blocks.len(), 3);
    for block in blocks {
        let block = block.split("```").next().unwrap();
        assert!(code.contains(block), "not in the example:\n{block}");
    }
}
