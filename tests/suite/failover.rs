//! A second walpost, and a second Postgres.

use crate::support::kafka;
use crate::support::postgres::Postgres;
use crate::support::stack::Stack;
use crate::support::writers::Writers;

#[test]
fn a_standby_takes_over_from_a_killed_and_from_a_frozen_leader() {
    let stack = Stack::new();
    let walpost = stack.walpost.with("DATABASE_TIMEOUT", "4s");
    let standby = || {
        let mut standby = walpost.spawn(&[]);
        standby.wait_for_log("waiting as a standby");
        standby
    };
    let mut first = walpost.start();
    let epoch = stack.postgres.run("SELECT epoch FROM walpost.relay");
    let mut second = standby();
    let writers = Writers::start(&stack);
    writers.wait_for_more(500);
    assert_eq!(
        stack.postgres.run("SELECT epoch FROM walpost.relay"),
        epoch,
        "a standby writes nothing"
    );
    first.kill();
    second.wait_for_log("streaming from slot");

    let mut third = standby();
    writers.wait_for_more(500);
    second.freeze();
    third.wait_for_log("streaming from slot");
    writers.wait_for_more(500);
    second.thaw();
    second.wait_for_log_count("waiting as a standby", 2);
    writers.wait_for_more(500);
    drop(writers);
    stack.verify();
    second.stop();
    third.stop();
}

#[test]
fn an_instance_with_an_old_epoch_writes_nothing() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    relay.freeze();
    let witness =
        stack.postgres.run("UPDATE walpost.relay SET epoch = epoch + 10 RETURNING witness");
    // Keeps it from claiming the record afresh, so that only writes under the old epoch could show.
    stack.postgres.run("ALTER TABLE walpost.relay ADD CHECK (epoch <= 12) NOT VALID");
    stack.insert_sized(1, 2_000_000);
    relay.thaw();
    relay.wait_for_log("another instance has taken over");
    relay.wait();
    assert_eq!(stack.postgres.run("SELECT witness FROM walpost.relay"), witness);
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM walpost.parked)"));
}

#[test]
fn a_promotion_is_followed_with_nothing_lost_or_reported_as_a_gap() {
    let mut stack =
        Stack::on(Postgres::start_with("hot_standby_feedback = on"), kafka::SHARED.clone());
    let syncs_slots = stack.postgres.version() >= 17;
    let mut standby = stack.postgres.start_standby("wal_receiver_status_interval = 1");
    let url = format!(
        "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres",
        standby.port, stack.postgres.port
    );
    let walpost = stack.walpost.with("DATABASE_URL", url);
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let mut relay = walpost.start();
    relay.wait_for_log("this server has a standby");
    stack.insert_sized(1, 60_000);
    stack.postgres.wait_for_confirmation(&stack.insert(100));

    if syncs_slots {
        stack.postgres.set("synchronized_standby_slots", "standby");
        standby.set("sync_replication_slots", "on");
        crate::support::wait_until("the slot to be synchronized", || {
            stack.postgres.run("SELECT pg_log_standby_snapshot(), pg_current_xact_id()");
            standby
                .holds("EXISTS (SELECT FROM pg_replication_slots WHERE synced AND NOT temporary)")
        });
    }
    standby.wait_until(&format!("pg_last_wal_replay_lsn() >= '{}'", stack.insert(100)));
    if syncs_slots {
        // These never reach the standby, so they must never reach Kafka.
        standby.stop();
        stack.insert(100);
        stack.postgres.wait_for_rounds(2);
        stack.postgres.crash();
        standby.resume();
    } else {
        stack.postgres.crash();
    }
    standby.run("SELECT pg_promote()");
    stack.postgres = standby;
    stack.insert(100);
    if !syncs_slots {
        relay.exits(3, &["slot walpost is gone"]);
        walpost.succeeds(&["recover"]);
        relay = walpost.start();
    }
    stack.wait_for_parked(31);
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.walpost = walpost;
    stack.walpost.succeeds(&["parked", "retry", "--all"]);
    stack.verify();
    relay.stop();
}
