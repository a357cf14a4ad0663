//! One piece of work that a loop keeps going between its turns.

use std::pin::Pin;
use std::time::Instant;

pub struct Task<T>(Option<Pin<Box<dyn Future<Output = T>>>>);

impl<T> Default for Task<T> {
    fn default() -> Task<T> {
        Task(None)
    }
}

impl<T> Task<T> {
    pub fn start(&mut self, work: impl Future<Output = T> + 'static) {
        self.0 = Some(Box::pin(work));
    }

    pub fn is_running(&self) -> bool {
        self.0.is_some()
    }

    /// Never ends if nothing runs. Cancel-safe.
    pub async fn finished(&mut self) -> T {
        let Some(work) = &mut self.0 else { return std::future::pending().await };
        let output = work.await;
        self.0 = None;
        output
    }
}

/// Tokio's own timers round up to a millisecond.
pub async fn sleep_finely(until: Instant) {
    let sleep = move || std::thread::sleep(until.saturating_duration_since(Instant::now()));
    let _ = tokio::task::spawn_blocking(sleep).await;
}
