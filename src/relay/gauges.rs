//! Keeps the gauges, and the display of catching up, in step with the relay.

use std::sync::atomic::Ordering::Relaxed;

use super::delivery::Delivery;
use crate::lsn::Lsn;
use crate::metrics::{self, METRICS};
use crate::postgres::slot::Slot;
use crate::progress::Progress;

const FAR_BEHIND_BYTES: u64 = 16 << 20;

pub fn show_slot(slot: &Slot) {
    METRICS.slot_lag.set(slot.lag_bytes() as i64);
    METRICS.retained_wal.set(slot.retained_bytes() as i64);
    METRICS.safe_wal.set(slot.safe_wal_size.map_or(-1, |bytes| bytes.max(0)));
}

#[derive(Default)]
pub struct Gauges {
    /// The end of the log at some time. Once the stream has passed it, it was current then.
    marker: Option<(Lsn, i64)>,
    flushed: Lsn,
    oldest_parked: Option<i64>,
    /// Where catching up began.
    catching_up: Option<(Lsn, Progress)>,
}

impl Gauges {
    pub fn note_inspection(&mut self, flushed: Lsn, parked_for_micros: Option<i64>) {
        self.marker.get_or_insert((flushed, metrics::now()));
        self.flushed = flushed;
        self.note_parked(parked_for_micros);
    }

    pub fn note_parked(&mut self, for_micros: Option<i64>) {
        self.oldest_parked = for_micros.map(|age| metrics::now() - age);
    }

    /// A new session that has read nothing yet knows no better than the one before.
    pub fn show_delivery(&self, delivery: &Delivery, has_read: bool) {
        let parked = delivery.parking.parked();
        METRICS.parked.set(parked);
        let oldest = delivery
            .oldest_time()
            .into_iter()
            .chain(self.oldest_parked.filter(|_| parked > 0))
            .min();
        if oldest.is_some() || has_read {
            METRICS.oldest_known.store(oldest.unwrap_or(i64::MAX), Relaxed);
        }
    }

    pub fn update(&mut self, received: Lsn, delivery: &Delivery) {
        let passed = self.marker.take_if(|(position, _)| received >= *position);
        if let Some((_, time)) = passed {
            METRICS.current_at.store(time, Relaxed);
        }
        self.show_delivery(delivery, received > Lsn::ZERO);
        if received == Lsn::ZERO || self.flushed.bytes_since(received) < FAR_BEHIND_BYTES {
            self.catching_up = None;
        } else {
            let (start, progress) = self
                .catching_up
                .get_or_insert_with(|| (received, Progress::of_bytes("catching up")));
            progress.report(received.bytes_since(*start), self.flushed.bytes_since(*start));
        }
    }
}
