//! The one check that ends every scenario: nothing lost, nothing invented, per-key order kept.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use postgres::fallible_iterator::FallibleIterator;

use super::PATIENCE;
use super::kafka::{Kafka, Record, Tail};
use super::postgres::Postgres;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub events: usize,
    pub lost: usize,
    /// Records that match no committed row.
    pub invented: usize,
    pub out_of_order: usize,
    pub duplicates: usize,
}

impl Tally {
    /// Returns the number of duplicates.
    #[track_caller]
    pub fn assert_sound(self) -> usize {
        assert!(self.events > 0, "the check is empty");
        assert_eq!((self.lost, self.invented, self.out_of_order), (0, 0, 0), "{self:?}");
        self.duplicates
    }
}

struct Expected {
    key: u64,
    /// `None` if the source gives no payload to compare.
    payload: Option<u64>,
    seq: i64,
    arrived: bool,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Compares a topic with `rows`, an SQL source of outbox rows in which each key's `seq` follows
/// commit order. Waits for missing events as long as any records keep coming.
pub fn tally(postgres: &Postgres, rows: &str, kafka: &Kafka, topic: &str) -> Tally {
    let mut client = postgres.client();
    let query =
        format!("SELECT id::text, aggregate_id::text, payload::text, seq::bigint FROM {rows}");
    let mut found = client.query_raw(&query, [0; 0]).unwrap();
    let mut expected = HashMap::new();
    while let Some(row) = found.next().unwrap() {
        let bytes = |column| row.get::<_, Option<&str>>(column).map(str::as_bytes);
        let entry = Expected {
            key: hash(bytes(1)),
            payload: bytes(2).map(hash),
            seq: row.get(3),
            arrived: false,
        };
        expected.insert(row.get::<_, String>(0), entry);
    }

    let mut tally = Tally { events: expected.len(), lost: expected.len(), ..Tally::default() };
    // The partition and the newest first arrival of each key.
    let mut newest: HashMap<Vec<u8>, (i32, i64)> = HashMap::new();
    let mut count = |tally: &mut Tally, record: Record| {
        let differs = |event: &Expected| {
            event.key != hash(record.key.as_deref())
                || event
                    .payload
                    .is_some_and(|payload| Some(payload) != record.value.as_deref().map(hash))
        };
        match record.header("id").and_then(|id| expected.get_mut(id)) {
            Some(event) if differs(event) => tally.invented += 1,
            Some(event) if event.arrived => tally.duplicates += 1,
            Some(event) => {
                event.arrived = true;
                tally.lost -= 1;
                let place = (record.partition, event.seq);
                let before = record.key.and_then(|key| newest.insert(key, place));
                if before.is_some_and(|(partition, seq)| partition != place.0 || seq > place.1) {
                    tally.out_of_order += 1;
                }
            }
            None => tally.invented += 1,
        }
    };
    let mut tail = Tail::new(kafka, topic);
    let mut last_record = Instant::now();
    while tally.lost > 0 && last_record.elapsed() < PATIENCE / 2 {
        if let Some(record) = tail.poll(std::time::Duration::from_millis(100)) {
            count(&mut tally, record);
            last_record = Instant::now();
        }
    }
    tail.read_to_end(|record| count(&mut tally, record));
    tally
}
