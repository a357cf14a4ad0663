//! What is measured.

#[derive(Clone, Copy)]
pub enum Load {
    /// Events that wait in the slot when the relay starts.
    Backlog {
        events: usize,
        per_transaction: usize,
    },
    Steady {
        per_second: u32,
    },
}

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    pub load: Load,
    pub payload_bytes: usize,
    pub keys: usize,
}

pub fn all() -> Vec<Case> {
    let case = |name, about, load| Case { name, about, load, payload_bytes: 276, keys: 10_000 };
    let backlog = |per_transaction| Load::Backlog { events: 500_000, per_transaction };
    vec![
        case("single", "drain, 1 event per transaction", backlog(1)),
        case("batch", "drain, 100 events per transaction", backlog(100)),
        case("latency", "1,000 events/s", Load::Steady { per_second: 1_000 }),
    ]
}
