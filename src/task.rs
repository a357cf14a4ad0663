//! One piece of work that a loop keeps going between its turns.

use std::pin::Pin;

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
