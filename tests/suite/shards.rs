//! Relays that split a table by key.

use crate::support::stack::{COLUMNS, Stack};
use crate::support::walpost::Walpost;
use crate::support::writers::Writers;

/// `None` on Postgres 14, which is then seen to be refused.
fn shards<const N: usize>(stack: &Stack) -> Option<[Walpost; N]> {
    let shards = std::array::from_fn(|index| stack.walpost.with("SHARD", format!("{index}/{N}")));
    if stack.postgres.version() < 15 {
        shards[0].fails(&[], 3, &["Postgres 15"]);
        return None;
    }
    Some(shards)
}

#[test]
fn together_they_deliver_every_event_once_and_in_order_null_keys_too() {
    for key_type in ["uuid", "varchar(40)", "text"] {
        let stack = Stack::new();
        stack.postgres.run(&format!("ALTER TABLE outbox_event ALTER aggregate_id DROP NOT NULL, ALTER aggregate_id TYPE {key_type}"));
        let Some(shards) = shards::<3>(&stack) else { return };
        let keyless = format!(
            "INSERT INTO outbox_event {COLUMNS} VALUES ('{}', NULL, 'Placed', '1')",
            stack.kind
        );
        stack.postgres.run(&keyless);
        stack.insert(100);
        let writers = Writers::start(&stack);
        let mut relays = shards.each_ref().map(Walpost::start);
        assert!(relays[0].log().contains("WALPOST_SHARD=1/3, 2/3"));
        writers.wait_for_more(500);
        stack.postgres.run(&keyless);
        drop(writers);
        assert_eq!(stack.verify(), 0);
        assert!(relays.iter_mut().all(|relay| !relay.stop().contains("acknowledged 0 events")));
    }
}

#[test]
fn another_number_of_shards_is_refused_until_the_old_ones_are_dropped() {
    let mut stack = Stack::new();
    stack.walpost = stack.walpost.with("AFTER_PUBLISH", "mark");
    let (Some(two), Some(three)) = (shards::<2>(&stack), shards::<3>(&stack)) else { return };
    let writers = Writers::start(&stack);
    let mut relays = two.each_ref().map(Walpost::start);
    for other in [&three[0], &stack.walpost, &stack.walpost.with("SOURCE", "poll")] {
        other.fails(&[], 3, &["another way", "walpost drop"]);
    }
    relays.iter_mut().for_each(|relay| drop(relay.stop()));
    writers.wait_for_more(200);
    two.iter().for_each(|shard| drop(shard.succeeds(&["drop", "--force"])));
    let _relays = three.each_ref().map(Walpost::start);
    writers.wait_for_more(200);
    drop(writers);
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn any_other_filter_is_refused() {
    let stack = Stack::without_table();
    let Some([shard, _]) = shards::<2>(&stack) else { return };
    stack.postgres.run(&shard.succeeds(&["init", "--print-sql"]));
    shard.succeeds(&["check"]);
    for filter in [
        "",
        "WHERE (seq % 2 = 0)",
        "WHERE (abs(hashtext(COALESCE(textin(uuid_out(aggregate_id)), '')) % 2) = 1)",
    ] {
        stack
            .postgres
            .run(&format!("ALTER PUBLICATION walpost_0_of_2 SET TABLE outbox_event {filter}"));
        shard.fails(&[], 3, &["row filter", "ADD TABLE public.outbox_event WHERE"]);
    }
    shard.succeeds(&["recover"]);
    shard.start().stop();
    stack
        .postgres
        .run("CREATE TABLE numbered (id int, aggregate_type text, aggregate_id int, payload text)");
    shard.with("TABLE", "outbox_event,numbered").start().stop();

    shard.with("COLUMN_KEY", "-").fails(&["check"], 2, &[]);
    shard.with("SHARD", "2/2").fails(&[], 2, &["0/4"]);
    shard.with("MESSAGE_PREFIX", "outbox").fails(&[], 2, &["every shard"]);
}
