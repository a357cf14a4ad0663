//! Waits that grow, and complaints that do not repeat.

use std::time::{Duration, Instant};

const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Backoff {
        Backoff { next: first, longest }
    }

    pub fn wait(&mut self) -> Duration {
        let wait = self.next;
        self.next = (wait * 2).min(self.longest);
        wait
    }
}

/// Lets a lasting trouble into the log at once, and then twice a minute.
#[derive(Debug, Default)]
pub struct Throttle(Option<Instant>);

impl Throttle {
    pub fn allows(&mut self) -> bool {
        let due = self.0.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL);
        if due {
            self.0 = Some(Instant::now());
        }
        due
    }

    /// The trouble is over. Returns whether it had been logged.
    pub fn reset(&mut self) -> bool {
        self.0.take().is_some()
    }
}
