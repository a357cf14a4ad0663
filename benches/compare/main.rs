//! walpost beside Debezium: the same backlog, the same broker, one run. See `docs/performance.md`.

#[path = "../../tests/support/mod.rs"]
mod support;

mod arena;
mod cases;
mod chart;
mod contenders;
mod drain;
mod latency;
mod report;
mod yardsticks;

use arena::{Arena, Venue};
use cases::{Case, Load};
use contenders::Contender;
use report::{Figure, Results};

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let named = |name: &str| arguments.iter().any(|argument| argument == name);
    let mut cases = cases::all();
    if cases.iter().any(|case| named(case.name)) {
        cases.retain(|case| named(case.name));
    }
    let (venue, mut all) = (Venue::new(), Vec::new());
    for mut case in cases {
        case.events = support::argument("--events").unwrap_or(case.events);
        let mut contenders = case.contenders.to_vec();
        contenders.retain(|contender| !(named("--walpost-only") && contender.is_debezium()));
        let results = run(&venue, &case, &contenders, support::argument("--rounds").unwrap_or(3));
        results.print();
        all.push(results);
    }
    if let Some(path) = support::argument::<String>("--chart") {
        std::fs::write(path, chart::draw(&all)).unwrap();
    }
}

fn run(venue: &Venue, case: &Case, contenders: &[Contender], rounds: usize) -> Results {
    let arena = Arena::new(venue, case);
    let mut results = Results::new(case, contenders);
    // These warm the JVMs, which takes longer under a light load. The first has its records checked.
    let uncounted = if matches!(case.load, Load::Steady(_)) { 5 } else { 1 };
    for round in 0..uncounted + rounds {
        for &contender in contenders {
            let figures = measure(&arena, contender, round == 0);
            if round >= uncounted {
                results.add(contender, figures);
            }
        }
    }
    results
}

fn measure(arena: &Arena<'_>, contender: Contender, verifies: bool) -> Vec<Figure> {
    match (arena.case.load, contender) {
        (Load::Library, _) => yardsticks::writing(arena, contender == Contender::Library),
        (Load::Steady(per_second), _) => latency::measure(arena, contender, per_second, verifies),
        (_, Contender::Decoding) => yardsticks::decoding(arena),
        (_, Contender::Updating) => yardsticks::updating(arena),
        (_, Contender::Textbook) => yardsticks::textbook(arena),
        _ => drain::measure(arena, contender, verifies),
    }
}
