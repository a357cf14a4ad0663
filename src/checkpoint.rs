//! Turns acknowledgements, in any order, into the highest position that is safe to confirm.
//!
//! Every event gets a ticket, in the order of the log. A position is *marked* when everything
//! before it in the log has a ticket: at a commit, or at a keepalive between transactions. It is
//! safe once every ticket issued before the mark is settled. So the safe position
//!
//! - never falls inside a transaction, whose rows can share a position (COPY) or have lower ones
//!   than the transaction before (interleaving);
//! - never passes an event without a verdict, whatever became of later ones;
//! - only rises, although a server's keepalives can lie below the slot after a reconnect.

use std::collections::VecDeque;

use crate::lsn::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Debug, Default)]
pub struct Checkpoint {
    /// Every ticket below this is settled.
    oldest: u64,
    /// For each ticket from `oldest` on: its event's time, until it is settled.
    open: VecDeque<Option<i64>>,
    /// Positions that wait, each with the first ticket issued after it.
    marks: VecDeque<(u64, Lsn)>,
    safe: Lsn,
}

impl Checkpoint {
    pub fn issue(&mut self, time: i64) -> Ticket {
        let ticket = Ticket(self.next_ticket());
        self.open.push_back(Some(time));
        ticket
    }

    pub fn mark(&mut self, position: Lsn) {
        let next = self.next_ticket();
        match self.marks.back_mut() {
            Some((after, marked)) if *after == next => *marked = position.max(*marked),
            _ => self.marks.push_back((next, position)),
        }
        self.advance();
    }

    /// Kafka has acknowledged the event, or it is parked durably.
    pub fn settle(&mut self, ticket: Ticket) {
        let index = ticket.0.checked_sub(self.oldest);
        if let Some(time) = index.and_then(|index| self.open.get_mut(index as usize)) {
            *time = None;
        }
        self.advance();
    }

    pub fn safe(&self) -> Lsn {
        self.safe
    }

    /// The number of tickets from the oldest unsettled one on.
    pub fn span(&self) -> usize {
        self.open.len()
    }

    pub fn oldest_time(&self) -> Option<i64> {
        *self.open.front()?
    }

    fn next_ticket(&self) -> u64 {
        self.oldest + self.open.len() as u64
    }

    fn advance(&mut self) {
        while self.open.front() == Some(&None) {
            self.open.pop_front();
            self.oldest += 1;
        }
        while let Some(&(after, position)) = self.marks.front()
            && after <= self.oldest
        {
            self.safe = self.safe.max(position);
            self.marks.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Issue,
        Mark(u64),
        Settle(Index),
    }

    proptest! {
        #![proptest_config(crate::seeded(2_000))]

        #[test]
        fn safe_is_the_highest_mark_with_nothing_open_before_it(
            steps in prop::collection::vec(
                prop_oneof![
                    Just(Step::Issue),
                    (1u64..1000).prop_map(Step::Mark),
                    any::<Index>().prop_map(Step::Settle),
                ],
                0..200,
            ),
        ) {
            let mut checkpoint = Checkpoint::default();
            // Tickets and marks are remembered with the step that made them.
            let mut open: Vec<(usize, Ticket)> = Vec::new();
            let mut marks: Vec<(usize, u64)> = Vec::new();
            for (at, step) in steps.into_iter().enumerate() {
                match step {
                    Step::Issue => open.push((at, checkpoint.issue(0))),
                    Step::Mark(position) => {
                        checkpoint.mark(Lsn(position));
                        marks.push((at, position));
                    }
                    Step::Settle(_) if open.is_empty() => {}
                    Step::Settle(pick) => checkpoint.settle(open.remove(pick.index(open.len())).1),
                }
                let first_open = open.first().map_or(usize::MAX, |(at, _)| *at);
                let expected = marks.iter().filter(|(at, _)| *at < first_open).map(|m| m.1).max();
                prop_assert_eq!(checkpoint.safe(), Lsn(expected.unwrap_or(0)));
            }
        }
    }
}
