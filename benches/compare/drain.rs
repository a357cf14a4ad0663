//! How fast a backlog reaches the broker.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use crate::arena::Arena;
use crate::cases::{Load, Twist};
use crate::contenders::{Contender, Heat};
use crate::report::{CPU, Figure, RATE, RSS};
use crate::support::{self, process};

const BACKENDS: &str = "SELECT pid FROM pg_stat_activity WHERE backend_type IN ('walsender', 'client backend') AND pid <> pg_backend_pid()";

/// The clock runs from the first tenth of the events to the last, which leaves start-up out. For a
/// backfill it runs from the start, since the table is sorted before its first row is sent.
pub fn measure(arena: &Arena<'_>, contender: Contender, verifies: bool) -> Vec<Figure> {
    let (events, kafka) = (arena.good_events() as i64, &arena.stack.kafka);
    let (client, mut sql) = (kafka.consumer(), arena.stack.postgres.client());
    client.fetch_metadata(None, support::PATIENCE).unwrap();
    let broker = kafka.node(0).pid();
    if contender == Contender::Shards {
        // A slot cannot read what is older than its publication.
        ["0/2", "1/2"]
            .iter()
            .for_each(|shard| drop(arena.stack.walpost.with("SHARD", shard).succeeds(&["init"])));
        arena.is_loaded.set(arena.heats.get() > 0);
    }
    arena.load();
    let mut heat = Heat::start(arena, contender);
    let relays: Vec<u32> = heat.processes().iter().map(|process| process.pid()).collect();
    let mut ends = TopicPartitionList::new();
    for (topic, partition) in heat.topics.iter().flat_map(|topic| {
        (0..if arena.case.topics == 1 { 6 } else { 1 }).map(move |at| (topic, at))
    }) {
        ends.add_partition_offset(topic, partition, Offset::End).unwrap();
    }
    // A process that has ended keeps its last reading.
    let (mut cpu, mut rss, mut checked) = (HashMap::new(), 0, Instant::now());
    let mut wait_for = |count: i64, pause: u64, backends: &[u32]| loop {
        let found = client.offsets_for_times(ends.clone(), support::PATIENCE);
        let arrived: i64 = found
            .iter()
            .flat_map(|ends| ends.elements())
            .filter_map(|end| end.offset().to_raw())
            .filter(|end| *end > 0)
            .sum();
        let now = Instant::now();
        cpu.extend(
            relays
                .iter()
                .chain(backends)
                .chain([&broker])
                .filter_map(|&pid| Some((pid, process::cpu_time_of(pid)?))),
        );
        rss = rss.max(relays.iter().filter_map(|&pid| process::peak_rss_of(pid)).sum());
        if arrived >= count {
            let total = |pids: &[u32]| pids.iter().filter_map(|pid| cpu.get(pid)).sum::<Duration>();
            break (arrived, now, [total(&relays), total(backends), total(&[broker])], rss);
        }
        if checked.elapsed() > Duration::from_secs(10) {
            heat.assert_alive();
            assert!(heat.started.elapsed() < 5 * support::PATIENCE);
            checked = now;
        }
        std::thread::sleep(Duration::from_millis(pause));
    };
    let (_, first, ..) = wait_for(1, 3, &[]);
    let backends: Vec<u32> =
        sql.query(BACKENDS, &[]).unwrap().iter().map(|row| row.get::<_, i32>(0) as u32).collect();
    let (before, start, cpu_before, _) = wait_for(events / 10, 10, &backends);
    wait_for(events * 9 / 10, 50, &backends);
    let (_, mut end, cpu_after, rss) = wait_for(events, 5, &backends);
    if contender.marks() {
        let waits = "SELECT EXISTS (SELECT FROM outbox_event WHERE status = 'NEW') OR EXISTS (SELECT FROM outbox_event WHERE status = 'LEASED')";
        sql.batch_execute("SET enable_seqscan = off").unwrap();
        support::wait_until("the marks", || !sql.query_one(waits, &[]).unwrap().get::<_, bool>(0));
        end = Instant::now();
        arena.is_loaded.set(false);
    }

    let timed = (events - before) as f64;
    let per_event = |part: usize| (cpu_after[part] - cpu_before[part]).as_secs_f64() * 1e6 / timed;
    let rate = match arena.case.load {
        Load::Table => events as f64 / (end - heat.started).as_secs_f64(),
        _ => timed / (end - start).as_secs_f64(),
    };
    let mut figures = vec![
        Figure::new(RATE, rate),
        Figure::new(CPU, per_event(0)),
        Figure::new("Postgres CPU per event, µs", per_event(1)),
        Figure::new("broker CPU per event, µs", per_event(2)),
        Figure::new(RSS, rss as f64 / f64::from(1 << 20)),
        Figure::new("start to first record, ms", (first - heat.started).as_secs_f64() * 1e3),
    ];
    if let Twist::Parked(count) = arena.case.twist {
        arena.stack.wait_for_parked(count);
        figures.push(Figure::new(
            "start to all parked, ms",
            heat.started.elapsed().as_secs_f64() * 1e3,
        ));
    }
    heat.finish(verifies);
    figures
}
