//! An event that could not be published, and why.

use crate::route::{self, Event};
use crate::text;

/// A topic and a key. Events that share one keep their order, unless the key is NULL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Queue {
    pub topic: String,
    pub key: Option<Vec<u8>>,
}

impl Queue {
    /// An illegal name is escaped and cut, so that it fits any database's index, and stays illegal.
    pub fn new(topic: &str, key: Option<&[u8]>) -> Queue {
        Queue {
            topic: text::ascii(topic).chars().take(300).collect(),
            key: key.map(<[u8]>::to_vec),
        }
    }

    pub fn digest(&self) -> Option<Vec<u8>> {
        Some(route::digest(&[self.topic.as_bytes(), self.key.as_ref()?]).to_vec())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The topic is missing or denied.
    Topic,
    /// The broker rejected this record.
    Record,
    /// No record can be made of it under these settings, so retrying is of no use.
    Unroutable,
    /// An earlier event of its queue is parked.
    Behind,
}

impl Cause {
    pub const ALL: [Cause; 4] = [Cause::Topic, Cause::Record, Cause::Unroutable, Cause::Behind];

    /// As it is stored.
    pub fn name(self) -> &'static str {
        match self {
            Cause::Topic => "topic",
            Cause::Record => "record",
            Cause::Unroutable => "unroutable",
            Cause::Behind => "behind",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Reason {
    pub cause: Cause,
    pub text: String,
}

impl Reason {
    pub fn new(cause: Cause, text: impl Into<String>) -> Reason {
        Reason { cause, text: text.into() }
    }

    pub fn behind() -> Reason {
        Reason::new(Cause::Behind, "it waits behind an earlier event with its topic and key")
    }
}

#[derive(Debug)]
pub struct Rejection {
    pub event: Event,
    pub queue: Queue,
    pub reason: Reason,
}

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (id, table) =
            (text::quoted(self.event.id()), self.event.plan.relation.qualified_name());
        write!(f, "event {id} of {table} cannot be published: {}", self.reason.text)
    }
}
