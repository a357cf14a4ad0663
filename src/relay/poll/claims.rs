//! A worker's supply of events: it claims a batch, and then reads it as there is room.
//!
//! The claim commits before the rows are read, so a slow or frozen worker holds no row lock.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::metrics::{self, METRICS};
use crate::postgres::lease::{Claimant, Queue, Settings};
use crate::postgres::link::{self, Link};
use crate::route::Event;
use crate::task::Task;

const CHANNEL: &str = "walpost";
/// The wait after a claim that found rows. It doubles with the next few that find none.
const SHORTEST_WAIT: Duration = Duration::from_millis(5);

pub struct Claims {
    settings: Settings,
    queues: Vec<(Queue, Schedule)>,
    /// With the task while a claim is out.
    link: Option<Link>,
    task: Task<Result<(Link, usize)>>,
    /// The queue that was claimed from last.
    current: usize,
    /// When that was, in microseconds since 1970.
    claimed_at: i64,
    /// The claim leased rows, and none has been read.
    owes_rows: bool,
}

struct Schedule {
    due: Instant,
    wait: Duration,
}

impl Claims {
    pub async fn new(mut link: Link, queues: Vec<Queue>, settings: Settings) -> Result<Claims> {
        link.listen(CHANNEL).await?;
        let now = |queue| (queue, Schedule { due: Instant::now(), wait: SHORTEST_WAIT });
        Ok(Claims {
            settings,
            queues: queues.into_iter().map(now).collect(),
            link: Some(link),
            task: Task::default(),
            current: 0,
            claimed_at: 0,
            owes_rows: false,
        })
    }

    /// Leased rows have not all been read.
    pub fn is_busy(&self) -> bool {
        self.link.as_ref().is_none_or(Link::is_reading)
    }

    pub fn claimed_at(&self) -> i64 {
        self.claimed_at
    }

    /// Waits until [`Claims::next`] may have something, claiming when it is time. Cancel-safe.
    pub async fn receive(&mut self, claimant: Option<Claimant<'_>>) -> Result<()> {
        if let Some(link) = &mut self.link {
            let Some(claimant) = claimant.filter(|_| !link.is_reading()) else {
                return link.receive().await;
            };
            let now = Instant::now();
            if link.take_notification() {
                self.queues
                    .iter_mut()
                    .for_each(|(_, schedule)| schedule.due = schedule.due.min(now));
            }
            let due = self.queues.iter().enumerate().map(|(at, (_, schedule))| (schedule.due, at));
            let Some((due, at)) = due.min() else { return link.receive().await };
            if due > now {
                return tokio::time::timeout_at(due, link.receive()).await.unwrap_or(Ok(()));
            }
            self.begin(at, &claimant);
        }
        let (link, count) = self.task.finished().await?;
        self.link = Some(link);
        self.note_claim(count);
        Ok(())
    }

    fn begin(&mut self, at: usize, claimant: &Claimant<'_>) {
        let Some(mut link) = self.link.take() else { return };
        (self.current, self.claimed_at) = (at, metrics::now());
        let (queue, owner) = (self.queues[at].0.clone(), claimant.owner.to_owned());
        let claim = queue.claim(claimant, &self.settings);
        self.task.start(async move {
            let rows = match link.run(&claim).await {
                Err(error) if error.is(link::LOCKED) => return Ok((link, 0)),
                rows => rows?,
            };
            let count = link::value(rows.first(), 0)?;
            if count > 0 {
                link.start(&queue.read(&owner, &link::value::<String>(rows.first(), 1)?)).await?;
            }
            Ok((link, count))
        });
    }

    fn note_claim(&mut self, count: usize) {
        self.owes_rows = count > 0;
        let (schedule, is_large) =
            (&mut self.queues[self.current].1, count * 2 > self.settings.batch);
        schedule.wait = match count {
            0 if schedule.wait >= 8 * SHORTEST_WAIT => self.settings.interval,
            0 => 2 * schedule.wait,
            _ => SHORTEST_WAIT,
        };
        schedule.wait = schedule.wait.min(self.settings.interval);
        schedule.due = Instant::now() + if is_large { Duration::ZERO } else { schedule.wait };
        METRICS.count_claim(count, is_large);
    }

    pub fn next(&mut self) -> Result<Option<Event>> {
        let Some(link) = &mut self.link else { return Ok(None) };
        match link.next()? {
            Some(row) => {
                self.owes_rows = false;
                Ok(Some(Event { plan: self.queues[self.current].0.plan.clone(), row }))
            }
            None if self.owes_rows && !link.is_reading() => {
                Err(Error::outage("a lease ran out before its rows were read"))
            }
            None => Ok(None),
        }
    }
}
