//! When old rows are purged: in sweeps over the tables' pages, a short step at a time.

use std::time::Duration;

use tokio::time::Instant;

use crate::postgres::cleanup::Outbox;

/// Steps grow and shrink to about this, since one page can stand for many large payloads.
const STEP: Duration = Duration::from_millis(30);
const MAX_STEP_PAGES: u64 = 256;

pub struct Purge {
    interval: Duration,
    tables: usize,
    table: usize,
    page: u64,
    step_pages: u64,
    /// When the next step is due or, during one, when it began.
    at: Instant,
    /// The time that this sweep's steps have taken.
    spent: Duration,
}

impl Purge {
    pub fn new(retention: Duration, tables: usize) -> Purge {
        Purge {
            interval: (retention / 24).clamp(Duration::from_secs(1), Duration::from_secs(3600)),
            tables,
            table: 0,
            page: 0,
            step_pages: 1,
            at: Instant::now(),
            spent: Duration::ZERO,
        }
    }

    pub fn due(&self) -> Instant {
        self.at
    }

    pub fn begin_step(&mut self, tables: &[Outbox]) -> String {
        self.at = Instant::now();
        tables[self.table].purge(self.page..self.page + self.step_pages)
    }

    /// `pages` is the table's size, or `None` if a lock was in the way.
    pub fn end_step(&mut self, pages: Option<u64>) {
        let took = self.at.elapsed();
        self.spent += took;
        self.at += 2 * took;
        // A row that stays locked must not end all purging, so its pages wait for the next sweep.
        self.page += self.step_pages;
        self.step_pages = if took < STEP { self.step_pages * 2 } else { self.step_pages / 2 };
        self.step_pages = self.step_pages.clamp(1, MAX_STEP_PAGES);
        if pages.is_some_and(|pages| self.page >= pages) {
            (self.table, self.page, self.step_pages) = ((self.table + 1) % self.tables, 0, 1);
            if self.table == 0 {
                self.at += self.interval.max(std::mem::take(&mut self.spent));
            }
        }
    }
}
