//! walpost beside Debezium: the same backlog, the same broker, one run. See `docs/performance.md`.

#[path = "../../tests/support/mod.rs"]
mod support;

mod cases;
mod contenders;
mod drain;
mod latency;
mod report;

use std::sync::Arc;

use cases::{Case, Load};
use contenders::{Arena, Contender};
use support::debezium::Connect;
use support::kafka::{Kafka, Options, SERVER_JVM};

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let named = |name: &str| arguments.iter().any(|argument| argument == name);
    let mut cases = cases::all();
    if cases.iter().any(|case| named(case.name)) {
        cases.retain(|case| named(case.name));
    }
    let rounds = support::argument("--rounds").unwrap_or(3);

    let kafka = Arc::new(Kafka::start_with(&Options { jvm: SERVER_JVM, ..Options::default() }));
    let connect = (!named("--walpost-only")).then(|| Connect::start(&kafka));
    let mut contenders = vec![Contender::Walpost];
    contenders.extend(connect.as_ref().map(Contender::Debezium));
    for case in cases {
        run(&case, &kafka, &contenders, rounds);
    }
}

fn run(case: &Case, kafka: &Arc<Kafka>, contenders: &[Contender<'_>], rounds: usize) {
    println!("\n{}: {}", case.name, case.about);
    let arena = Arena::new(case, kafka.clone());
    if let Load::Backlog { events, per_transaction } = case.load {
        drain::load(&arena, support::argument("--events").unwrap_or(events), per_transaction);
    }
    let mut results = vec![Vec::new(); contenders.len()];
    // Round 0 warms both JVMs, and does not count.
    for round in 0..=rounds {
        for (contender, results) in contenders.iter().zip(&mut results) {
            let figures = match case.load {
                Load::Backlog { .. } => drain::measure(&arena, contender),
                Load::Steady { per_second } => latency::measure(&arena, contender, per_second),
            };
            results.extend((round > 0).then_some(figures));
        }
    }
    report::print(&results);
}
