//! How fast a backlog reaches the broker.

use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use crate::contenders::{Arena, Contender};
use crate::report::Figure;
use crate::support::{self, kafka, process};

pub fn load(arena: &Arena, events: usize, per_transaction: usize) {
    let insert = arena.insert_sql(&format!("generate_series(low, low + {per_transaction} - 1) n"));
    arena.stack.postgres.run(&format!(
        "DO $$ BEGIN FOR low IN 1..{events} BY {per_transaction} LOOP {insert}; COMMIT; END LOOP; END $$"
    ));
    arena.stack.postgres.run("VACUUM ANALYZE outbox_event");
    arena.stack.postgres.run("CHECKPOINT");
}

/// The clock runs from the first tenth of the events to the last event, which leaves start-up out.
pub fn measure(arena: &Arena, contender: &Contender<'_>) -> Vec<Figure> {
    let postgres = &arena.stack.postgres;
    let events: i64 = postgres.run("SELECT count(*) FROM outbox_event").parse().unwrap();
    let (client, mut sql) = (arena.stack.kafka.consumer(), postgres.client());
    let heat = contender.start(arena);
    let partitions =
        support::wait_for("the topic", || kafka::end_offsets(&client, &heat.topic)).len();
    let wait_for = |count: i64, pause: Duration| loop {
        let mut ends = TopicPartitionList::new();
        for partition in 0..partitions as i32 {
            ends.add_partition_offset(&heat.topic, partition, Offset::End).unwrap();
        }
        let ends = client.offsets_for_times(ends, support::PATIENCE).unwrap();
        let arrived: i64 = ends.elements().iter().filter_map(|end| end.offset().to_raw()).sum();
        if arrived >= count {
            break (arrived, Instant::now(), heat.process().cpu_time());
        }
        assert!(heat.started.elapsed() < 5 * support::PATIENCE, "{}", heat.process().log());
        std::thread::sleep(pause);
    };
    let (_, first, _) = wait_for(1, Duration::from_millis(3));
    let holder = sql.query_one("SELECT max(active_pid) FROM pg_replication_slots", &[]).unwrap();
    let walsender_cpu = || process::cpu_time_of(holder.get::<_, i32>(0) as u32);
    let (before, start, cpu_before) = wait_for(events / 10, Duration::from_millis(20));
    let walsender_before = walsender_cpu();
    wait_for(events * 9 / 10, Duration::from_millis(50));
    let (_, end, cpu_after) = wait_for(events, Duration::from_millis(10));

    let timed = (events - before) as f64;
    let per_event = |cpu: Duration| cpu.as_secs_f64() * 1e6 / timed;
    let figures = vec![
        Figure::new("events/s", timed / (end - start).as_secs_f64()),
        Figure::new("relay CPU per event, µs", per_event(cpu_after - cpu_before)),
        Figure::new("walsender CPU per event, µs", per_event(walsender_cpu() - walsender_before)),
        Figure::new("peak RSS, MiB", heat.process().peak_rss_bytes() as f64 / f64::from(1 << 20)),
        Figure::new("start to first record, ms", (first - heat.started).as_secs_f64() * 1e3),
    ];
    heat.finish();
    figures
}
