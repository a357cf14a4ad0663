//! Finds a topic before the first record goes to it, and creates it if walpost is told to.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer as _;

use super::client::Client;

const DEADLINE: Duration = Duration::from_secs(3);

/// How walpost creates a topic. -1 leaves a number to the broker.
#[derive(Clone, Debug)]
pub struct NewTopic {
    pub partitions: i32,
    pub replication: i32,
    pub config: BTreeMap<String, String>,
}

/// The first rule that a topic's name meets decides, and else the default.
#[derive(Clone, Debug)]
pub struct NewTopics {
    pub rules: Vec<TopicRule>,
    pub default: NewTopic,
}

#[derive(Clone, Debug)]
pub struct TopicRule {
    pub include: regex::Regex,
    pub exclude: Option<regex::Regex>,
    pub topic: NewTopic,
}

impl NewTopics {
    pub fn for_topic(&self, name: &str) -> NewTopic {
        let meets = |rule: &&TopicRule| {
            rule.include.is_match(name) && !rule.exclude.as_ref().is_some_and(|e| e.is_match(name))
        };
        self.rules.iter().find(meets).map_or(&self.default, |rule| &rule.topic).clone()
    }
}

#[derive(Debug)]
pub enum Lookup {
    Found {
        partitions: usize,
    },
    /// The cluster answered, and will not take records for it. Holds why.
    Refused(String),
    /// The cluster did not answer, or is still making the topic.
    Unanswered,
}

pub fn missing(topic: &str) -> String {
    format!(
        "topic {topic} does not exist. Create it, or set WALPOST_TOPIC_PARTITIONS to let walpost \
         create topics"
    )
}

pub fn denied(topic: &str) -> String {
    format!("Kafka denies access to topic {topic}. Allow this user to describe and write it")
}

/// Blocks. Asking is also what makes a broker create the topic, if it does that.
pub fn look_up<T: Send + Sync>(client: &Client<T>, topic: &str, new: Option<&NewTopic>) -> Lookup {
    let Ok(metadata) = client.client().fetch_metadata(Some(topic), DEADLINE) else {
        return Lookup::Unanswered;
    };
    let Some(found) = metadata.topics().first() else { return Lookup::Unanswered };
    match (found.error().map(Code::from), new) {
        (None, _) if !found.partitions().is_empty() => {
            Lookup::Found { partitions: found.partitions().len() }
        }
        (Some(Code::UnknownTopicOrPartition | Code::UnknownTopic), Some(new)) => {
            create(client.client(), topic, new)
        }
        (Some(Code::UnknownTopicOrPartition | Code::UnknownTopic), None) => {
            Lookup::Refused(missing(topic))
        }
        (Some(Code::TopicAuthorizationFailed), _) => Lookup::Refused(denied(topic)),
        (Some(code @ (Code::InvalidTopic | Code::PolicyViolation)), _) => {
            Lookup::Refused(format!("Kafka refuses topic {topic}: {code}"))
        }
        _ => Lookup::Unanswered,
    }
}

/// Blocks. Whether the cluster says that this user may see `topic` and not write it, if it answers.
pub fn denies_writes<C: rdkafka::ClientContext>(
    client: &rdkafka::client::Client<C>,
    topic: &str,
) -> Option<bool> {
    use sys::rd_kafka_AclOperation_t::*;
    use sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
    let (handle, name) = (client.native_ptr(), CString::new(topic).ok()?);
    // SAFETY: the client is alive. Each object made here is destroyed here, after its last use,
    // and each list is read within the count that came with it.
    unsafe {
        let event = super::admin::ask(handle, DEADLINE, |queue| {
            let names = sys::rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
            let options = sys::rd_kafka_AdminOptions_new(handle, RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
            sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
            sys::rd_kafka_DescribeTopics(handle, names, options, queue);
            sys::rd_kafka_AdminOptions_destroy(options);
            sys::rd_kafka_TopicCollection_destroy(names);
        })?;
        let (mut topics, mut count) = (0, 0);
        let result = sys::rd_kafka_event_DescribeTopics_result(event);
        let found = sys::rd_kafka_DescribeTopics_result_topics(result, &mut topics);
        let rights = match topics {
            0 => ptr::null(),
            _ => sys::rd_kafka_TopicDescription_authorized_operations(*found, &mut count),
        };
        let has = |right| (0..count).any(|at| *rights.add(at) == right);
        // A broker that does not list rights leaves out the one that it has just granted too.
        let denies = has(RD_KAFKA_ACL_OPERATION_DESCRIBE)
            && !has(RD_KAFKA_ACL_OPERATION_WRITE)
            && !has(RD_KAFKA_ACL_OPERATION_ALL);
        sys::rd_kafka_event_destroy(event);
        Some(denies)
    }
}

/// Uses the producer's own connections and credentials. rdkafka's admin client would open more.
pub fn create<C: rdkafka::ClientContext>(
    client: &rdkafka::client::Client<C>,
    topic: &str,
    new: &NewTopic,
) -> Lookup {
    let refused = |why: &str| Lookup::Refused(format!("topic {topic} cannot be created: {why}"));
    let Ok(name) = CString::new(topic) else { return refused("its name holds a NUL") };
    let handle = client.native_ptr();
    // SAFETY: the client is alive. Each object made here is destroyed here, after its last use.
    unsafe {
        let mut request = sys::rd_kafka_NewTopic_new(
            name.as_ptr(),
            new.partitions,
            new.replication,
            ptr::null_mut(),
            0,
        );
        if request.is_null() {
            return refused("the number of partitions or replicas is out of range");
        }
        for (setting, value) in &new.config {
            let [setting, value] =
                [setting, value].map(|text| CString::new(&**text).unwrap_or_default());
            sys::rd_kafka_NewTopic_set_config(request, setting.as_ptr(), value.as_ptr());
        }
        let Some(event) = super::admin::ask(handle, DEADLINE, |queue| {
            sys::rd_kafka_CreateTopics(handle, &mut request, 1, ptr::null(), queue);
            sys::rd_kafka_NewTopic_destroy(request);
        }) else {
            return Lookup::Unanswered;
        };
        let mut count = 0;
        let result = sys::rd_kafka_event_CreateTopics_result(event);
        let results = sys::rd_kafka_CreateTopics_result_topics(result, &mut count);
        let lookup = match (count > 0)
            .then(|| Code::from(sys::rd_kafka_topic_result_error(*results)))
        {
            Some(Code::NoError) => {
                tracing::info!("created topic {topic}");
                Lookup::Unanswered
            }
            None | Some(Code::TopicAlreadyExists | Code::RequestTimedOut | Code::NotController) => {
                Lookup::Unanswered
            }
            Some(code) => match sys::rd_kafka_topic_result_error_string(*results) {
                why if why.is_null() => refused(&code.to_string()),
                why => refused(&CStr::from_ptr(why).to_string_lossy()),
            },
        };
        sys::rd_kafka_event_destroy(event);
        lookup
    }
}
