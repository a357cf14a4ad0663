//! How long an event takes at a steady rate.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::arena::Arena;
use crate::contenders::{Contender, Heat};
use crate::report::{Figure, P99};
use crate::support::stack::COLUMNS;
use crate::support::{PATIENCE, kafka::Tail};

const WARM_UP_SECONDS: u32 = 3;
const TIMED_SECONDS: u32 = 6;

/// From sending the INSERT to a consumer's receipt. That is the same outside view of both relays,
/// and holds the commit and a fetch as well as the way to the acknowledgement.
pub fn measure(
    arena: &Arena<'_>,
    contender: Contender,
    per_second: u32,
    verifies: bool,
) -> Vec<Figure> {
    let postgres = &arena.stack.postgres;
    postgres.run("TRUNCATE outbox_event");
    let heat = Heat::start(arena, contender);
    postgres.wait_until("EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming')");
    let events = (WARM_UP_SECONDS + TIMED_SECONDS) * per_second;

    let mut tail = Tail::new(&arena.stack.kafka, &heat.topics[0]);
    let consumer = std::thread::spawn(move || {
        let mut arrivals = HashMap::new();
        while arrivals.len() < events as usize {
            let record = tail.poll(PATIENCE).expect("an event did not arrive");
            arrivals.entry(record.header("id").unwrap().to_owned()).or_insert_with(Instant::now);
        }
        arrivals
    });
    let mut client = postgres.client();
    let insert = format!(
        "INSERT INTO outbox_event {COLUMNS} {} RETURNING id::text",
        arena.select_sql("(SELECT $1::int AS n) one")
    );
    let insert = client.prepare(&insert).unwrap();
    let start = Instant::now();
    let send = |n: u32| {
        let due = start + Duration::from_secs(1) * n / per_second;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let sent = Instant::now();
        (client.query_one(&insert, &[&(n as i32)]).unwrap().get::<_, String>(0), sent)
    };
    let sent: Vec<(String, Instant)> = (0..events).map(send).collect();
    let rate = f64::from(events) / start.elapsed().as_secs_f64();
    let arrivals = consumer.join().unwrap();
    heat.finish(verifies);

    let timed = &sent[(WARM_UP_SECONDS * per_second) as usize..];
    let mut delays: Vec<Duration> = timed.iter().map(|(id, sent)| arrivals[id] - *sent).collect();
    delays.sort();
    let millis = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e3;
    vec![
        Figure::new("events/s written", rate),
        Figure::new("p50, ms", millis(50)),
        Figure::new(P99, millis(99)),
    ]
}
