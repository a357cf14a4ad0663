//! SIGKILL at each step of an event's way. The steps are reached from outside, so the binary needs
//! no hooks.

use std::time::Duration;

use crate::support::chaos;
use crate::support::kafka::Kafka;
use crate::support::postgres::Postgres;
use crate::support::process::free_port;
use crate::support::stack::Stack;
use crate::support::writers::Writers;

#[test]
fn killed_with_events_committed_but_unread() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    relay.freeze();
    stack.insert(100);
    relay.kill();
    assert_eq!(stack.records(0).len(), 0);

    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn killed_with_events_read_but_unsent() {
    let stack = Stack::new();
    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port())).start();
    stack.postgres.wait_for_reading(&stack.insert(100));
    stack.postgres.wait_for_rounds(3);
    relay.kill();
    assert_eq!(stack.records(0).len(), 0);

    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn killed_with_events_sent_but_unacknowledged() {
    let (kafka, proxy) = Kafka::start_behind_proxy(Duration::ZERO);
    let stack = Stack::on(Postgres::start(), kafka);
    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", proxy.port)).start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));

    proxy.drop_answers(true);
    stack.insert(100);
    stack.kafka.wait_for_count(&stack.topic, 11);
    stack.postgres.wait_for_rounds(3);
    relay.kill();

    let _relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert!(stack.verify() > 0, "what the broker took without an answer is sent again");
}

#[test]
fn killed_with_events_acknowledged_but_unconfirmed() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    // No position is confirmed before the witness is written.
    let mut blocker = stack.postgres.client();
    blocker.batch_execute("BEGIN; SELECT FROM walpost.relay FOR UPDATE").unwrap();
    let last = stack.insert(100);
    stack.kafka.wait_for_count(&stack.topic, 100);
    stack.postgres.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    relay.kill();
    blocker.batch_execute("ROLLBACK").unwrap();

    let _relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&last);
    assert_eq!(stack.verify(), 100, "each event comes again, with the same id");
}

#[test]
fn a_short_run_of_random_faults() {
    let plan =
        chaos::Plan { events: 20_000, faults: chaos::FAULTS.len(), seed: 1, exactly_once: false };
    chaos::run(&plan, |_, _| {}).assert_sound();
}

#[test]
fn killed_at_random_under_concurrent_writers() {
    let stack = Stack::new();
    let writers = Writers::start(&stack);
    let mut random = fastrand::Rng::with_seed(7);
    // The first kills fall in the first start.
    for round in 0..25 {
        let mut relay = stack.walpost.spawn(&[]);
        writers.wait_for_more(random.usize(1..10 + round * round * 5));
        assert_eq!(relay.exit_code(), None);
        relay.kill();
    }
    drop(writers);
    let _relay = stack.walpost.start();
    stack.verify();
}
