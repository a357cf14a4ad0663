//! Seeded random faults under load, against a leader and a standby.

use std::sync::Arc;
use std::time::Duration;

use super::kafka::{Kafka, Options};
use super::ledger::Tally;
use super::postgres::Postgres;
use super::proxy::Proxy;
use super::stack::{COLUMNS, Stack, key};
use super::walpost::Relay;
use super::writers::Writers;

pub struct Plan {
    pub events: usize,
    pub faults: usize,
    /// Decides the faults, their order and the writers' transactions. Timing still varies.
    pub seed: u64,
    pub exactly_once: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillRelay,
    StopRelay,
    FreezeRelay,
    CutConnections,
    StrandConnections,
    EndWalsender,
    RestartPostgres,
    CrashPostgres,
    FreezeKafka,
    CrashKafka,
    OversizeEvent,
}

use Fault::*;

/// Faults are dealt from this deck, shuffled each time it runs out.
pub const FAULTS: &[Fault] = &[
    KillRelay,
    KillRelay,
    KillRelay,
    KillRelay,
    StopRelay,
    FreezeRelay,
    CutConnections,
    CutConnections,
    StrandConnections,
    EndWalsender,
    RestartPostgres,
    CrashPostgres,
    FreezeKafka,
    CrashKafka,
    OversizeEvent,
];

struct World {
    stack: Stack,
    proxy: Proxy,
    relays: [Relay; 2],
    random: fastrand::Rng,
}

pub fn run(plan: &Plan, mut report: impl FnMut(usize, Fault)) -> Tally {
    // A lone broker of 4.3 or 4.4 that crashes can drop a commit's markers (KAFKA-20734).
    let release = if plan.exactly_once { "kafka-4.2" } else { "kafka" };
    let kafka = Kafka::start_with(&Options { release, ..Options::default() });
    let mut stack = Stack::on(Postgres::start(), Arc::new(kafka));
    let proxy = Proxy::to(stack.postgres.port);
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port);
    stack.walpost = stack.walpost.with("DATABASE_URL", url).with("DATABASE_TIMEOUT", "3s");
    if plan.exactly_once {
        stack.walpost = stack.walpost.with("DELIVERY", "exactly-once");
    }
    let writers = Writers::paused(&stack, plan.seed, Duration::from_millis(2));
    let relays = [stack.walpost.spawn(&[]), stack.walpost.spawn(&[])];
    let mut world = World { stack, proxy, relays, random: fastrand::Rng::with_seed(plan.seed) };

    let share = plan.events.div_ceil(plan.faults.max(1));
    let mut deck = Vec::new();
    for number in 0..plan.faults {
        if deck.is_empty() {
            deck = FAULTS.to_vec();
            world.random.shuffle(&mut deck);
        }
        // Each fault strikes a working relay, in the middle of its share of the events.
        world.wait_for_leader();
        writers.allow((number + 1) * share);
        let moment = number * share + world.random.usize(share / 4..share * 3 / 4);
        super::wait_until("the writers", || writers.written() >= moment);
        let fault = deck.pop().unwrap();
        report(number, fault);
        world.inject(fault);
    }
    writers.allow(plan.events);
    super::wait_until("the writers", || writers.written() >= plan.events);
    drop(writers);

    world.wait_for_leader();
    world.stack.postgres.wait_for_confirmation(&world.stack.postgres.position());
    world.stack.wait_for_parked(0);
    world.stack.tally("outbox_event")
}

impl World {
    /// The relay that most recently began to stream.
    fn wait_for_leader(&mut self) -> usize {
        super::wait_for("a leader", || {
            self.relays.iter_mut().for_each(|relay| assert_eq!(relay.exit_code(), None));
            let began = |relay: &Relay| {
                let log = relay.log();
                let last =
                    log.lines().rfind(|l| l.contains("streaming from") || l.contains("retrying"));
                last.filter(|line| line.contains("streaming from")).map(str::to_owned)
            };
            let leader = (0..2).filter_map(|at| Some((began(&self.relays[at])?, at))).max()?.1;
            self.stack
                .postgres
                .holds("EXISTS (SELECT FROM pg_stat_replication WHERE write_lsn IS NOT NULL)")
                .then_some(leader)
        })
    }

    fn inject(&mut self, fault: Fault) {
        let leader = self.wait_for_leader();
        let Stack { postgres, kafka, walpost, kind, topic } = &mut self.stack;
        let relay = &mut self.relays[leader];
        let walsender = postgres.run("SELECT coalesce(active_pid, 0) FROM pg_replication_slots");
        let replaced = format!("active_pid <> {walsender} FROM pg_replication_slots");
        match fault {
            KillRelay => *relay = walpost.spawn(&[]),
            StopRelay => {
                relay.signal(libc::SIGTERM);
                assert!(matches!(relay.wait(), 0 | 1));
                *relay = walpost.spawn(&[]);
            }
            FreezeRelay => {
                relay.freeze();
                postgres.wait_until(&replaced);
                relay.thaw();
            }
            CutConnections => self.proxy.cut(),
            StrandConnections => {
                self.proxy.strand();
                postgres.wait_until(&replaced);
            }
            EndWalsender => {
                drop(postgres.run("SELECT pg_terminate_backend(pid) FROM pg_stat_replication"))
            }
            RestartPostgres => postgres.restart(),
            CrashPostgres => {
                postgres.crash();
                postgres.resume();
            }
            FreezeKafka => {
                kafka.node(0).freeze();
                postgres.wait_for_rounds(self.random.usize(1..4));
                kafka.node(0).thaw();
            }
            CrashKafka => {
                kafka.node(0).kill();
                kafka.resume(0);
            }
            OversizeEvent => {
                kafka.configure_topic(topic, "max.message.bytes", "50000");
                // On a key of its own, which no writer races with.
                postgres.run(&format!(
                    "INSERT INTO outbox_event {COLUMNS} SELECT '{kind}', {}, 'Big', \
                     to_jsonb(repeat('x', size)) FROM unnest(ARRAY[1, 60000, 1, 1]) size",
                    key(-1),
                ));
                postgres.wait_for_confirmation(&postgres.position());
                kafka.configure_topic(topic, "max.message.bytes", "1000000");
            }
        }
    }
}
