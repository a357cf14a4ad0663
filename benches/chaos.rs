//! What `scripts/chaos` runs.

#[path = "../tests/support/mod.rs"]
mod support;

use support::argument;
use support::chaos::{self, Plan};

fn main() {
    let plan = Plan {
        events: argument("--events").unwrap_or(1_000_000),
        faults: argument("--faults").unwrap_or(200),
        seed: argument("--seed").unwrap_or_else(|| fastrand::u64(..1_000_000)),
        exactly_once: std::env::args().any(|argument| argument == "--exactly-once"),
    };
    println!("{} events, {} faults, seed {}", plan.events, plan.faults, plan.seed);
    let tally = chaos::run(&plan, |number, fault| println!("{:4} {fault:?}", number + 1));
    println!(
        "{} events: {} lost, {} invented, {} out of order, {} duplicates",
        tally.events, tally.lost, tally.invented, tally.out_of_order, tally.duplicates
    );
    assert!(tally.assert_sound() == 0 || !plan.exactly_once, "there are duplicates");
}
