//! The compacted topic that holds each relay's position, all in its first partition.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::Context;
use super::inspect::{Cluster, Topic};
use super::settings::Settings;
use super::topics::{Lookup, NewTopic};
use super::{credentials, topics};
use crate::error::{Error, Result};

const DEADLINE: Duration = Duration::from_secs(5);
const FIRST_WINDOW: i64 = 256;

/// Blocks. Returns whether the topic exists, and fails if a position could expire in it.
pub fn is_provided(cluster: &Cluster, topic: &str) -> Result<bool> {
    match cluster.topic(topic).ok_or_else(|| unanswered(topic))? {
        Topic::Missing => Ok(false),
        Topic::Denied => Err(denied(topic)),
        Topic::Found { .. } => match cluster.topic_setting::<String>(topic, "cleanup.policy") {
            Some(policy) if policy != "compact" => Err(Error::operator(format!(
                "positions would expire in topic {topic}, whose cleanup.policy is {policy}. Set it to compact"
            ))),
            _ => Ok(true),
        },
    }
}

/// Blocks.
pub fn provide(cluster: &Cluster, topic: &str) -> Result<()> {
    if is_provided(cluster, topic)? {
        return Ok(());
    }
    // Only closed segments are compacted.
    let config = [("cleanup.policy", "compact"), ("segment.bytes", "16777216")];
    let new = NewTopic {
        partitions: 1,
        replication: cluster.brokers.len().min(3) as i32,
        config: config.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
    };
    if let Lookup::Refused(why) = topics::create(cluster.client(), topic, &new) {
        return Err(Error::operator(format!(
            "{why}. Create it with one partition and cleanup.policy=compact"
        )));
    }
    for _ in 0..100 {
        if is_provided(cluster, topic)? {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(unanswered(topic))
}

fn denied(topic: &str) -> Error {
    Error::operator(format!(
        "Kafka denies access to topic {topic}. Allow this user to read and write it"
    ))
}

fn unanswered(topic: &str) -> Error {
    Error::outage(format!("Kafka does not answer for topic {topic}"))
}

/// The last committed value of `key`. Call it after fencing its writer, so that none is undecided.
pub async fn read(
    cluster: Arc<Cluster>,
    settings: &Settings,
    topic: &str,
    key: &str,
) -> Result<Option<Vec<u8>>> {
    let mut config = settings.client_config()?;
    config.set("isolation.level", "read_committed").set("enable.partition.eof", "true");
    config
        .set("allow.auto.create.topics", "false")
        .set("fetch.wait.max.ms", "10")
        .remove("group.id");
    config.set("enable.auto.commit", "false").set("auto.offset.reset", "earliest");
    let reader: BaseConsumer<Context<()>> = config
        .create_with_context(Context::new(Arc::default()))
        .map_err(|_| Error::refused("the WALPOST_KAFKA_* settings do not work for a consumer"))?;
    if let Some(token) = &settings.oauth_token {
        credentials::set_token(reader.client(), &token.reveal().await?)?;
    }
    let (topic, key) = (topic.to_owned(), key.to_owned());
    let search = move || {
        let (start, end) = cluster
            .client()
            .fetch_watermarks(&topic, 0, DEADLINE)
            .map_err(|_| unanswered(&topic))?;
        // A reader of committed records stops at another relay's open transaction.
        for attempt in 0.. {
            match reader.fetch_watermarks(&topic, 0, DEADLINE) {
                Ok((_, stable)) if stable >= end => break,
                Ok(_) if attempt < 200 => std::thread::sleep(Duration::from_millis(10)),
                Ok(_) => {
                    return Err(Error::outage(format!(
                        "an open transaction hides the end of topic {topic}. If this outlasts the transaction \
                         timeout, a broker has left it hanging: see the runbook"
                    )));
                }
                Err(_) => return Err(unanswered(&topic)),
            }
        }
        let mut window = FIRST_WINDOW;
        let found = loop {
            let from = start.max(end - window);
            match last_between(&reader, &topic, key.as_bytes(), from..end)? {
                None if from > start => window *= 16,
                found => break found,
            }
        };
        // Closing a client takes a while.
        std::thread::spawn(move || drop(reader));
        Ok(found)
    };
    tokio::task::spawn_blocking(search).await.map_err(|error| Error::other(error.to_string()))?
}

/// Uses librdkafka's simple consumer, which needs no group, and so no right to one.
fn last_between(
    reader: &BaseConsumer<Context<()>>,
    topic: &str,
    key: &[u8],
    offsets: std::ops::Range<i64>,
) -> Result<Option<Vec<u8>>> {
    let name = CString::new(topic).map_err(|_| unanswered(topic))?;
    let (mut found, mut next) = (Ok(None), offsets.start);
    // SAFETY: the client is alive. Each object made here is destroyed here, after its last use, and
    // a message's bytes are read within the lengths that came with it.
    unsafe {
        let handle =
            sys::rd_kafka_topic_new(reader.client().native_ptr(), name.as_ptr(), ptr::null_mut());
        if handle.is_null() || sys::rd_kafka_consume_start(handle, 0, offsets.start) != 0 {
            return Err(unanswered(topic));
        }
        while next < offsets.end && found.is_ok() {
            let raw = sys::rd_kafka_consume(handle, 0, DEADLINE.as_millis() as i32);
            let Some(message) = raw.as_ref() else {
                found = Err(unanswered(topic));
                break;
            };
            let bytes = |data: *mut std::ffi::c_void, length| {
                (!data.is_null()).then(|| std::slice::from_raw_parts(data.cast::<u8>(), length))
            };
            match Code::from(message.err) {
                Code::NoError => {
                    if bytes(message.key, message.key_len) == Some(key) {
                        found = Ok(bytes(message.payload, message.len).map(<[u8]>::to_vec));
                    }
                    next = message.offset + 1;
                }
                // A new leader may show an earlier end for a moment.
                Code::PartitionEOF => next = next.max(message.offset),
                Code::TopicAuthorizationFailed => found = Err(denied(topic)),
                _ => found = Err(unanswered(topic)),
            }
            sys::rd_kafka_message_destroy(raw);
        }
        sys::rd_kafka_consume_stop(handle, 0);
        sys::rd_kafka_topic_destroy(handle);
    }
    found
}
