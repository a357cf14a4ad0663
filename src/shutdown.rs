//! SIGTERM and SIGINT. The first asks for a drain, and a second ends it.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::error::Result;

/// Counts the signals received.
pub struct Shutdown(watch::Receiver<u32>);

impl Shutdown {
    pub fn on_signals() -> Result<Shutdown> {
        let (count, receiver) = watch::channel(0);
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                }
                tracing::info!("stopping");
                count.send_modify(|count| *count += 1);
            }
        });
        Ok(Shutdown(receiver))
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow() > 0
    }

    pub async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            output = work => Some(output),
            () = self.signals(1) => None,
        }
    }

    /// Ends when a drain has taken `limit`.
    pub async fn overdue(&self, limit: Duration) {
        self.signals(1).await;
        let _ = tokio::time::timeout(limit, self.signals(2)).await;
    }

    async fn signals(&self, count: u32) {
        let _ = self.0.clone().wait_for(|seen| *seen >= count).await;
    }
}
