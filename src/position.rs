//! The position that commits with each Kafka transaction, and the skipping of what lies before it.
//!
//! A log position alone proves nothing: after a failover or a restore the same numbers hold other
//! transactions. So the position names its last transaction by commit position, id and commit time.
//! Skipping is provisional, with the slot held, until the stream brings that very transaction, which
//! shows that the log before it is the one that was published. If the stream passes it by, the
//! position is in doubt, and everything is read again and sent.

use serde::{Deserialize, Serialize};

use crate::lsn::Lsn;
use crate::protocol::pgoutput::Transaction;
use crate::route::Event;

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub version: u32,
    pub system_id: String,
    pub timeline: u32,
    pub last: Option<Progress>,
    /// How many Kafka transactions have had events parked. The database must agree, or it lacks some.
    pub parkings: i64,
    /// The digests, in hex, of parked events that Kafka has and the database may still hold.
    pub released: Vec<String>,
}

/// Every event before this transaction is in Kafka or parked, and so are its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(flatten)]
    pub transaction: Transaction,
    /// If it was split: only so many of its events.
    pub part: Option<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub events: u64,
    /// Of the last of them. Other settings could make other rows of a transaction its events.
    pub digest: String,
}

impl Part {
    pub fn ending_with(event: &Event, events: u64) -> Part {
        Part { events, digest: hex::encode(event.digest()) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    /// Skipped, if the proof comes.
    Unproven,
    /// Skipped, and so is all that was before it.
    Proven,
    /// The same, and there is no more to skip.
    Reached,
    Doubt,
}

/// Follows a replay up to a position.
pub struct Skipping {
    pub goal: Progress,
    /// Events of the goal's own transaction.
    pub seen: u64,
}

impl Skipping {
    /// `None` if the slot has passed it.
    pub fn towards(goal: Progress, slot: Lsn) -> Option<Skipping> {
        (slot <= goal.transaction.commit).then_some(Skipping { goal, seen: 0 })
    }

    /// `digest` is asked for only at the end of a part.
    pub fn event(
        &mut self,
        transaction: Option<Transaction>,
        digest: impl FnOnce() -> String,
    ) -> Finding {
        if transaction.is_none_or(|transaction| transaction.commit < self.goal.transaction.commit) {
            return Finding::Unproven;
        } else if transaction != Some(self.goal.transaction) {
            return Finding::Doubt;
        }
        self.seen += 1;
        match self.goal.part.as_ref().filter(|part| part.events == self.seen) {
            None => Finding::Proven,
            Some(part) if part.digest == digest() => Finding::Reached,
            Some(_) => Finding::Doubt,
        }
    }

    /// A position between transactions.
    pub fn boundary(&self, position: Lsn) -> Finding {
        match self.seen {
            0 if position <= self.goal.transaction.commit => Finding::Unproven,
            1.. if self.goal.part.is_none() => Finding::Reached,
            _ => Finding::Doubt,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOAL: Transaction = Transaction { commit: Lsn(100), committed_at: 5, xid: 9 };

    fn skipping(part: Option<Part>) -> Skipping {
        Skipping::towards(Progress { transaction: GOAL, part }, Lsn(100)).unwrap()
    }

    #[test]
    fn only_the_same_transaction_ends_the_doubt() {
        let earlier = Transaction { commit: Lsn(99), ..GOAL };
        let others = [
            Transaction { commit: Lsn(101), ..GOAL },
            Transaction { committed_at: 6, ..GOAL },
            Transaction { xid: 8, ..GOAL },
        ];
        let mut skipping = skipping(None);
        assert_eq!(skipping.event(Some(earlier), String::new), Finding::Unproven);
        assert_eq!(
            [100, 101].map(|at| skipping.boundary(Lsn(at))),
            [Finding::Unproven, Finding::Doubt]
        );
        assert!(
            others.iter().all(|other| skipping.event(Some(*other), String::new) == Finding::Doubt)
        );
        assert_eq!(skipping.event(Some(GOAL), String::new), Finding::Proven);
        assert_eq!(skipping.boundary(Lsn(140)), Finding::Reached);
        assert!(Skipping::towards(skipping.goal, Lsn(101)).is_none());
    }

    #[test]
    fn a_part_must_end_with_the_same_event() {
        for (digest, finding) in [("a", Finding::Reached), ("b", Finding::Doubt)] {
            let mut skipping = skipping(Some(Part { events: 2, digest: "a".into() }));
            assert_eq!(skipping.event(Some(GOAL), String::new), Finding::Proven);
            assert_eq!(skipping.boundary(Lsn(140)), Finding::Doubt);
            assert_eq!(skipping.event(Some(GOAL), || digest.into()), finding);
        }
    }

    #[test]
    fn version_1_stays_readable() {
        let stored = r#"{"version":1,"system_id":"7","timeline":2,"parkings":3,"released":["ab"],
            "last":{"commit":"0/64","committed_at":5,"xid":9,"part":{"events":2,"digest":"cd"}}}"#;
        let last = serde_json::from_str::<Position>(stored).unwrap().last.unwrap();
        assert_eq!((last.transaction, last.part.unwrap().events), (GOAL, 2));
    }
}
