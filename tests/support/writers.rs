//! Applications that keep writing events, whatever happens to the database.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use postgres::NoTls;

use super::stack::{COLUMNS, Stack, key};

const WRITERS: u64 = 3;

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    written: AtomicUsize,
    allowed: AtomicUsize,
}

/// Each writer has keys of its own, so a key's `seq` follows commit order. Their transactions
/// interleave, and some roll back.
pub struct Writers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    pub fn start(stack: &Stack) -> Writers {
        let writers = Writers::paused(stack, 1, Duration::from_millis(5));
        writers.allow(usize::MAX);
        writers
    }

    pub fn paused(stack: &Stack, seed: u64, pause: Duration) -> Writers {
        let shared = Arc::new(Shared::default());
        let spawn = |writer| {
            let (config, kind, shared) =
                (stack.postgres.client_config(), stack.kind.clone(), shared.clone());
            std::thread::spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed * WRITERS + writer);
                let mut client = None;
                while !shared.stop.load(Relaxed) {
                    std::thread::sleep(pause);
                    if shared.written.load(Relaxed) >= shared.allowed.load(Relaxed) {
                        continue;
                    }
                    let (sql, events) = transaction(&kind, writer, &mut random);
                    client = client.or_else(|| config.connect(NoTls).ok());
                    if client.as_mut().is_some_and(|client| client.batch_execute(&sql).is_ok()) {
                        shared.written.fetch_add(events, Relaxed);
                    } else {
                        client = None;
                    }
                }
            })
        };
        Writers { threads: (0..WRITERS).map(spawn).collect(), shared }
    }

    /// Lets the total go up to about `events`.
    pub fn allow(&self, events: usize) {
        self.shared.allowed.store(events, Relaxed);
    }

    pub fn written(&self) -> usize {
        self.shared.written.load(Relaxed)
    }

    #[track_caller]
    pub fn wait_for_more(&self, events: usize) {
        let goal = self.written() + events;
        super::wait_until("the writers", || self.written() >= goal);
    }
}

/// Returns the SQL, and how many events it commits.
fn transaction(kind: &str, writer: u64, random: &mut fastrand::Rng) -> (String, usize) {
    let mut sql = "BEGIN;".to_owned();
    let mut events = 0;
    for _ in 0..random.usize(1..=2) {
        let count = if random.u8(..4) == 0 { random.usize(2..30) } else { 1 };
        let key = key(format!("{writer} * 1000 + (n + {}) % 20", random.u8(..20)));
        sql += &format!(
            "INSERT INTO outbox_event {COLUMNS} SELECT '{kind}', {key}, 'Placed', \
             jsonb_build_object('n', n) FROM generate_series(1, {count}) n;"
        );
        events += count;
    }
    if random.u8(..10) == 0 { (sql + "ROLLBACK", 0) } else { (sql + "COMMIT", events) }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}
