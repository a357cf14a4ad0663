//! Real servers and a real walpost, for the tests, the benchmarks and the demo.

// Each of those programs uses a part of this.
#![allow(dead_code)]

pub mod certificates;
pub mod chaos;
pub mod debezium;
pub mod http;
pub mod kafka;
pub mod ledger;
pub mod pooler;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod stack;
pub mod walpost;
pub mod writers;

use std::time::{Duration, Instant};

/// Generous, because it only decides how soon a failing test fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// The value after `flag` on the command line.
pub fn argument<T: std::str::FromStr>(flag: &str) -> Option<T> {
    let value = std::env::args().skip_while(|argument| argument != flag).nth(1)?;
    Some(value.parse().unwrap_or_else(|_| panic!("{flag} cannot be {value}")))
}
