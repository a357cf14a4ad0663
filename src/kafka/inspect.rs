//! Asks a cluster about itself, changing nothing.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::Producer as _;

use super::client::{Client, Context};
use super::producer::{Mode, Producer};
use super::settings::Settings;
use super::topics;
use crate::error::{Error, Result};

const DEADLINE: Duration = Duration::from_secs(5);

pub struct Cluster {
    client: Arc<Client<()>>,
    pub brokers: Vec<i32>,
    pub topics: Vec<String>,
}

pub enum Topic {
    Missing,
    Denied,
    Found { replicas: usize, in_sync: usize },
}

impl Cluster {
    /// Its credentials are not refreshed, so it is for brief use.
    pub async fn connect(settings: &Settings) -> Result<Cluster> {
        let mut settings = settings.clone();
        settings.set("allow.auto.create.topics", "false")?;
        settings.set("isolation.level", "read_uncommitted")?;
        let mut producer = Producer::new(&settings, Mode::Trial, Arc::default())?;
        let (started, mut trouble) = (Instant::now(), "the brokers do not answer".to_owned());
        while started.elapsed() < DEADLINE {
            let client = producer.client().clone();
            // The first answer may take several round trips, so a request gets ever longer.
            let wait = started.elapsed().max(Duration::from_millis(300));
            let answer = tokio::task::spawn_blocking(move || {
                let metadata = client.client().fetch_metadata(None, wait).ok()?;
                let brokers = metadata.brokers().iter().map(|broker| broker.id()).collect();
                Some((
                    brokers,
                    metadata.topics().iter().map(|topic| topic.name().to_owned()).collect(),
                ))
            });
            if let Ok(Some((brokers, topics))) = answer.await {
                return Ok(Cluster { client: producer.client().clone(), brokers, topics });
            }
            let news = producer.poll();
            trouble = news.trouble.unwrap_or(trouble);
            if news.refused {
                return Err(Error::kafka_login(&trouble));
            }
        }
        Err(Error::outage(format!(
            "cannot reach Kafka: {trouble}. Check WALPOST_KAFKA_BOOTSTRAP_SERVERS and \
             WALPOST_KAFKA_SECURITY_PROTOCOL"
        )))
    }

    pub(super) fn client(&self) -> &rdkafka::client::Client<Context<()>> {
        self.client.client()
    }

    /// Blocks.
    pub fn topic(&self, name: &str) -> Option<Topic> {
        let metadata = self.client().fetch_metadata(Some(name), DEADLINE).ok()?;
        let topic = metadata.topics().first()?;
        let partitions = topic.partitions().iter();
        Some(match topic.error().map(RDKafkaErrorCode::from) {
            Some(RDKafkaErrorCode::TopicAuthorizationFailed) => Topic::Denied,
            Some(_) => Topic::Missing,
            None if topics::denies_writes(self.client(), name) == Some(true) => Topic::Denied,
            None => Topic::Found {
                replicas: partitions.clone().map(|partition| partition.replicas().len()).min()?,
                in_sync: partitions.map(|partition| partition.isr().len()).min()?,
            },
        })
    }

    pub fn topic_setting<T: std::str::FromStr>(&self, topic: &str, setting: &str) -> Option<T> {
        self.setting(sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, topic, setting)?
            .parse()
            .ok()
    }

    pub fn creates_topics(&self) -> Option<bool> {
        let (kind, broker) =
            (sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER, self.brokers.first()?);
        self.setting(kind, &broker.to_string(), "auto.create.topics.enable")?.parse().ok()
    }

    /// Blocks. `None` if this user may not read it.
    fn setting(
        &self,
        kind: sys::rd_kafka_ResourceType_t,
        resource: &str,
        setting: &str,
    ) -> Option<String> {
        let (handle, resource) = (self.client().native_ptr(), CString::new(resource).ok()?);
        // SAFETY: the client is alive. Each object made here is destroyed here, after its last use,
        // and each list is read within the count that came with it.
        unsafe {
            let mut request = sys::rd_kafka_ConfigResource_new(kind, resource.as_ptr());
            let event = super::admin::ask(handle, DEADLINE, |queue| {
                sys::rd_kafka_DescribeConfigs(handle, &mut request, 1, ptr::null(), queue);
                sys::rd_kafka_ConfigResource_destroy(request);
            })?;
            let (mut resources, mut count) = (0, 0);
            let result = sys::rd_kafka_event_DescribeConfigs_result(event);
            let found = sys::rd_kafka_DescribeConfigs_result_resources(result, &mut resources);
            let entries = if resources > 0 {
                sys::rd_kafka_ConfigResource_configs(*found, &mut count)
            } else {
                ptr::null_mut()
            };
            let text = |text: *const std::ffi::c_char| {
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
            };
            let value = (0..count)
                .map(|at| *entries.add(at))
                .find(|&entry| {
                    text(sys::rd_kafka_ConfigEntry_name(entry)).as_deref() == Some(setting)
                })
                .and_then(|entry| text(sys::rd_kafka_ConfigEntry_value(entry)));
            sys::rd_kafka_event_destroy(event);
            value
        }
    }
}
