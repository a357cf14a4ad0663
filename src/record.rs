//! A Kafka record, as a view over a row and a reusable buffer.

use std::ops::Range;

const MAX_TOPIC_LENGTH: usize = 249;

/// Where some of a record's bytes are.
#[derive(Clone, Debug, Default)]
pub enum Part {
    #[default]
    Null,
    Row(Range<usize>),
    Made(Range<usize>),
}

/// The parts of one record. It is refilled for each event, so routing does not allocate.
#[derive(Debug, Default)]
pub struct Draft {
    /// Empty if there is none.
    pub topic: String,
    pub key: Part,
    pub value: Part,
    pub headers: Vec<(Part, Part)>,
    /// `None` leaves it to the key.
    pub partition: Option<i32>,
    /// Milliseconds since 1970. `None` is the time of sending.
    pub timestamp: Option<i64>,
    /// These two are for the metrics. The time is in microseconds since 1970.
    pub event_type: Part,
    pub occurred_at: Option<i64>,
    /// Why the record cannot be published as it is. It never quotes the payload.
    pub defect: Option<String>,
    made: Vec<u8>,
}

impl Draft {
    pub fn clear(&mut self) {
        self.topic.clear();
        (self.key, self.value, self.defect) = (Part::Null, Part::Null, None);
        (self.partition, self.timestamp) = (None, None);
        (self.event_type, self.occurred_at) = (Part::Null, None);
        self.headers.clear();
        self.made.clear();
        self.made.shrink_to(1 << 20);
    }

    /// Keeps what `write` appends.
    pub fn make(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Part {
        let start = self.made.len();
        write(&mut self.made);
        Part::Made(start..self.made.len())
    }

    pub fn copy(&mut self, bytes: &[u8]) -> Part {
        self.make(|out| out.extend_from_slice(bytes))
    }

    pub fn add_header(&mut self, name: &str, value: Part) {
        let name = self.copy(name.as_bytes());
        self.headers.push((name, value));
    }

    pub fn spoil(&mut self, defect: String) {
        self.defect.get_or_insert(defect);
    }

    pub fn over<'a>(&'a self, row: &'a [u8]) -> Record<'a> {
        Record { draft: self, row }
    }
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    draft: &'a Draft,
    row: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn topic(&self) -> &'a str {
        &self.draft.topic
    }

    pub fn key(&self) -> Option<&'a [u8]> {
        self.bytes(&self.draft.key)
    }

    pub fn value(&self) -> Option<&'a [u8]> {
        self.bytes(&self.draft.value)
    }

    pub fn headers(self) -> impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let pairs = self.draft.headers.iter();
        pairs.map(move |(name, value)| (self.bytes(name).unwrap_or_default(), self.bytes(value)))
    }

    pub fn partition(&self) -> Option<i32> {
        self.draft.partition
    }

    pub fn timestamp(&self) -> Option<i64> {
        self.draft.timestamp
    }

    pub fn event_type(&self) -> &'a [u8] {
        self.bytes(&self.draft.event_type).unwrap_or_default()
    }

    pub fn occurred_at(&self) -> Option<i64> {
        self.draft.occurred_at
    }

    pub fn defect(&self) -> Option<&'a str> {
        self.draft.defect.as_deref()
    }

    /// The bytes of the key, the value and the headers.
    pub fn size(&self) -> usize {
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let headers: usize = self.headers().map(|(name, value)| name.len() + length(value)).sum();
        length(self.key()) + length(self.value()) + headers
    }

    fn bytes(&self, part: &Part) -> Option<&'a [u8]> {
        match part {
            Part::Null => None,
            Part::Row(range) => Some(&self.row[range.clone()]),
            Part::Made(range) => Some(&self.draft.made[range.clone()]),
        }
    }
}

pub fn is_topic_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')
}

/// Kafka's rule for topic names.
pub fn is_legal_topic(topic: &str) -> bool {
    !matches!(topic, "" | "." | "..")
        && topic.len() <= MAX_TOPIC_LENGTH
        && topic.bytes().all(is_topic_byte)
}
