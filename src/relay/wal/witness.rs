//! Decides when the witness position is worth a write.
//!
//! A position is confirmed only after the witness has reached it, and writing the witness makes
//! more log. Chasing that would keep an idle database busy for ever, so a write needs news.

use std::time::{Duration, Instant};

use crate::lsn::Lsn;

/// More log than walpost's own writes make, such as a vacuum's.
const NOTABLE_BYTES: u64 = 1 << 20;
/// Relays in two databases of one cluster see each other's writes as news.
const IDLE_SPACING: Duration = Duration::from_secs(3);

pub struct Witness {
    written: Lsn,
    /// The log up to here holds something other than walpost's own writes.
    news_until: Lsn,
    other_transactions: Option<(i64, Instant)>,
}

impl Witness {
    pub fn new(written: Lsn) -> Witness {
        Witness { written, news_until: Lsn::ZERO, other_transactions: None }
    }

    pub fn note_events(&mut self, until: Lsn) {
        self.news_until = self.news_until.max(until);
    }

    /// `count` transactions of others had ended when the log was flushed up to `flushed`.
    pub fn note_transactions(&mut self, count: i64, flushed: Lsn, now: Instant) {
        let is_news = |(seen, at): (i64, Instant)| seen != count && now - at >= IDLE_SPACING;
        if self.other_transactions.is_none_or(is_news) {
            self.other_transactions = Some((count, now));
            self.news_until = self.news_until.max(flushed);
        }
    }

    /// The position to write, given that everything up to `safe` is delivered.
    pub fn next(&self, safe: Lsn) -> Option<Lsn> {
        let has_news =
            self.written < self.news_until || safe.bytes_since(self.written) >= NOTABLE_BYTES;
        (safe > self.written && has_news).then_some(safe)
    }

    pub fn wrote(&mut self, position: Lsn) {
        self.written = self.written.max(position);
    }

    pub fn written(&self) -> Lsn {
        self.written
    }
}
