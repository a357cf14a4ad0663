//! The events that a replay skips, whose rows may still be waiting to be marked or deleted.

use std::collections::HashSet;

use super::cleanup::Target;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::position::{Finding, Progress, Skipping};
use crate::protocol::pgoutput::Transaction;
use crate::route::Event;

pub struct Replay {
    skipping: Skipping,
    /// Rows from before this were cleaned up.
    witness: Lsn,
    /// The ids of parked and discarded events, whose rows must stay.
    unpublished: HashSet<Vec<u8>>,
    /// Rows that wait for the proof that Kafka has them, each with its transaction.
    unproven: Vec<(Target, u32)>,
}

impl Replay {
    pub fn new(skipping: Skipping, witness: Lsn, unpublished: HashSet<Vec<u8>>) -> Replay {
        Replay { skipping, witness, unpublished, unproven: Vec::new() }
    }

    pub fn goal(&self) -> &Progress {
        &self.skipping.goal
    }

    pub fn events_seen(&self) -> u64 {
        self.skipping.seen
    }

    /// Returns the rows to clean up now, and whether the replay is over.
    pub fn event(
        &mut self,
        event: &Event,
        transaction: Option<Transaction>,
        row: impl FnOnce() -> Option<Target>,
    ) -> Result<(Vec<(Target, u32)>, bool)> {
        if let Some(transaction) =
            transaction.filter(|transaction| transaction.commit >= self.witness)
            && let Some(row) = row().filter(|row| !self.unpublished.contains(&*row.id))
        {
            self.unproven.push((row, transaction.xid));
        }
        match self.skipping.event(transaction, || hex::encode(event.digest())) {
            Finding::Doubt => Err(doubt()),
            Finding::Unproven => Ok((Vec::new(), false)),
            finding => Ok((std::mem::take(&mut self.unproven), finding == Finding::Reached)),
        }
    }

    /// Returns whether the replay is over.
    pub fn boundary(&self, position: Lsn) -> Result<bool> {
        match self.skipping.boundary(position) {
            Finding::Doubt => Err(doubt()),
            finding => Ok(finding == Finding::Reached),
        }
    }
}

fn doubt() -> Error {
    Error::outage("the log does not hold the transaction that the position in Kafka names")
}
