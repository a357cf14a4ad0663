//! Shows how far long work has got: a bar on a terminal, and otherwise a line now and then.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::text;

const BAR_WIDTH: usize = 30;

/// Erases a bar, so that a line can be written in its place.
pub const ERASE: &str = "\r\x1b[2K";

pub struct Progress {
    work: &'static str,
    show: fn(u64) -> String,
    is_terminal: bool,
    due: Instant,
    is_drawn: bool,
}

impl Progress {
    pub fn of_rows(work: &'static str) -> Progress {
        Progress::new(work, |rows| format!("{rows} rows"))
    }

    pub fn of_bytes(work: &'static str) -> Progress {
        Progress::new(work, text::size)
    }

    fn new(work: &'static str, show: fn(u64) -> String) -> Progress {
        let is_terminal = std::io::stderr().is_terminal();
        Progress {
            work,
            show,
            is_terminal,
            due: Instant::now() + Duration::from_secs(1),
            is_drawn: false,
        }
    }

    /// `total` may be an estimate, or 0 if there is none.
    pub fn report(&mut self, done: u64, total: u64) {
        let now = Instant::now();
        if now < self.due {
            return;
        }
        self.due = now + Duration::from_millis(if self.is_terminal { 200 } else { 10_000 });
        let (work, mut figures) = (self.work, (self.show)(done));
        let share = if total >= done && total > 0 { done as f64 / total as f64 } else { 0.0 };
        if total >= done.max(1) {
            figures += &format!(" of about {} ({:.0}%)", (self.show)(total), share * 100.0);
        }
        if self.is_terminal {
            let bar = "#".repeat((share * BAR_WIDTH as f64) as usize);
            let _ = write!(std::io::stderr(), "{ERASE}{work} [{bar:.<BAR_WIDTH$}] {figures}");
            self.is_drawn = true;
        } else {
            tracing::info!("{work}: {figures}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_drawn {
            let _ = write!(std::io::stderr(), "{ERASE}");
        }
    }
}
