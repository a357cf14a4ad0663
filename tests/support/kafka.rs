//! Apache Kafka in KRaft mode.

use std::ffi::CString;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::bindings::rd_kafka_AclPermissionType_t as Permission;
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::process::{self, Folder, Process, free_port, run};
use super::proxy::Proxy;
use super::{wait_for, wait_until};

/// For tests that do nothing to the broker itself.
pub static SHARED: LazyLock<Arc<Kafka>> = LazyLock::new(|| Arc::new(Kafka::start("")));

/// A JVM that starts quickly, and one that runs quickly.
pub const LIGHT_JVM: &[&str] = &["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"];
pub const SERVER_JVM: &[&str] = &["-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"];

const REQUEST_WAIT: Duration = Duration::from_secs(2);

pub fn java(options: &[&str], classpath: &str) -> Command {
    let mut java = Command::new("java");
    java.args(options).args(["-XX:-UsePerfData", "-cp", classpath]);
    java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
    java
}

pub struct Options<'a> {
    /// A folder of `scripts/maven`.
    pub release: &'a str,
    pub brokers: usize,
    /// Further listeners of the first broker: name, protocol, port, advertised port.
    pub listeners: &'a [(&'a str, &'a str, u16, u16)],
    pub settings: &'a str,
    pub format_arguments: &'a [&'a str],
    pub jvm: &'a [&'a str],
}

impl Default for Options<'_> {
    fn default() -> Self {
        Options {
            release: "kafka",
            brokers: 1,
            listeners: &[],
            settings: "",
            format_arguments: &[],
            jvm: LIGHT_JVM,
        }
    }
}

pub struct Kafka {
    nodes: Vec<Mutex<Process>>,
    jvm: Vec<String>,
    jars: String,
    folder: Folder,
    pub bootstrap: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    pub timestamp: i64,
}

impl Record {
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().rfind(|(key, _)| key == name)?;
        Some(std::str::from_utf8(value.as_ref()?).unwrap())
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(self.value.as_ref().unwrap()).unwrap()
    }
}

impl Kafka {
    pub fn start(settings: &str) -> Kafka {
        Kafka::start_with(&Options { settings, ..Options::default() })
    }

    /// Clients that start at the proxy stay behind it.
    pub fn start_behind_proxy(delay: Duration) -> (Arc<Kafka>, Proxy) {
        let port = free_port();
        let proxy = Proxy::delayed(port, delay);
        let listeners = &[("PROXIED", "PLAINTEXT", port, proxy.port)];
        (Arc::new(Kafka::start_with(&Options { listeners, ..Options::default() })), proxy)
    }

    /// A cluster that someone else runs.
    pub fn at(bootstrap: String) -> Kafka {
        Kafka {
            nodes: Vec::new(),
            jvm: Vec::new(),
            jars: String::new(),
            folder: Folder::new("kafka"),
            bootstrap,
        }
    }

    /// The first broker is also the only controller.
    pub fn start_with(options: &Options<'_>) -> Kafka {
        let ports: Vec<u16> = (0..options.brokers).map(|_| free_port()).collect();
        let addresses: Vec<String> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let mut kafka = Kafka {
            nodes: Vec::new(),
            jvm: options.jvm.iter().map(|&option| option.to_owned()).collect(),
            jars: format!("{}/*", process::provide(&["jars", options.release]).display()),
            folder: Folder::new("kafka"),
            bootstrap: addresses.join(","),
        };
        let controller = free_port();
        for (node, &port) in ports.iter().enumerate() {
            let data = kafka.folder.join(format!("data-{node}"));
            let settings = node_settings(options, node, port, controller);
            let file = format!("{settings}\nlog.dirs={}\n", data.display());
            let file = kafka.folder.write(&format!("{node}.properties"), file);
            let format =
                ["kafka.tools.StorageTool", "format", "-t", "d2FscG9zdC10ZXN0aW5nIQ", "-c", &file];
            run(java(LIGHT_JVM, &kafka.jars).args(format).args(options.format_arguments));
            kafka.nodes.push(Mutex::new(kafka.spawn(node)));
        }
        kafka.wait_until_up();
        kafka
    }

    fn spawn(&self, node: usize) -> Process {
        let jvm: Vec<&str> = self.jvm.iter().map(String::as_str).collect();
        let mut command = java(&jvm, &self.jars);
        command.arg("kafka.Kafka").arg(self.folder.join(format!("{node}.properties")));
        Process::spawn(&mut command, self.folder.join(format!("kafka-{node}.log")))
    }

    pub fn node(&self, node: usize) -> MutexGuard<'_, Process> {
        self.nodes[node].lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn stop(&self, node: usize) {
        self.node(node).signal(libc::SIGTERM);
        self.node(node).wait();
    }

    pub fn resume(&self, node: usize) {
        *self.node(node) = self.spawn(node);
        self.wait_until_up();
    }

    fn wait_until_up(&self) {
        for (node, address) in self.bootstrap.split(',').enumerate() {
            wait_until("Kafka to listen", || {
                assert_eq!(self.node(node).exit_code(), None, "Kafka did not start");
                std::net::TcpStream::connect(address).is_ok()
            });
        }
        let client = self.consumer();
        wait_until("Kafka to start", || {
            let metadata = client.fetch_metadata(None, REQUEST_WAIT);
            metadata.is_ok_and(|metadata| metadata.brokers().len() == self.nodes.len())
        });
    }

    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.bootstrap).set("reconnect.backoff.max.ms", "200");
        config
    }

    pub fn consumer(&self) -> BaseConsumer {
        let mut config = self.client_config();
        config.set("group.id", "unused").set("enable.auto.commit", "false");
        config.set("fetch.wait.max.ms", "100").set("fetch.queue.backoff.ms", "5");
        config.create().unwrap()
    }

    fn administer<T>(&self, work: impl AsyncFnOnce(AdminClient<DefaultClientContext>) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(work(self.client_config().create().unwrap()))
    }

    pub fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_topics(&[name.to_owned()], partitions, settings);
    }

    /// Every broker gets a replica.
    pub fn create_topics(&self, names: &[String], partitions: i32, settings: &[(&str, &str)]) {
        let replication = || TopicReplication::Fixed(self.nodes.len() as i32);
        let topic = |name| NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, replication())
        };
        let topics: Vec<NewTopic<'_>> = names.iter().map(|name| topic(name)).collect();
        let results =
            self.administer(async |admin| admin.create_topics(&topics, &AdminOptions::new()).await);
        assert!(results.unwrap().iter().all(Result::is_ok));
        let client = self.consumer();
        names
            .iter()
            .for_each(|name| wait_until("the topic", || end_offsets(&client, name).is_some()));
    }

    pub fn delete_topic(&self, name: &str) {
        self.delete_topics(&[name.to_owned()]);
    }

    pub fn delete_topics(&self, names: &[String]) {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let results =
            self.administer(async |admin| admin.delete_topics(&names, &AdminOptions::new()).await);
        assert!(results.unwrap().iter().all(Result::is_ok));
    }

    /// Replaces the topic's settings.
    pub fn configure_topic(&self, name: &str, setting: &str, value: &str) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(name)).set(setting, value);
        let results = self
            .administer(async |admin| admin.alter_configs([&change], &AdminOptions::new()).await);
        results.unwrap().remove(0).unwrap();
    }

    /// `TRANSACT` is on a prefix of transactional ids.
    pub fn allow(&self, user: &str, operation: &str, topic: &str) {
        self.add_acl(Permission::RD_KAFKA_ACL_PERMISSION_TYPE_ALLOW, user, operation, topic);
    }

    pub fn deny(&self, user: &str, operation: &str, topic: &str) {
        self.add_acl(Permission::RD_KAFKA_ACL_PERMISSION_TYPE_DENY, user, operation, topic);
    }

    /// rdkafka has no safe call for this.
    fn add_acl(&self, permission: Permission, user: &str, operation: &str, topic: &str) {
        use rdkafka::bindings::{rd_kafka_AclOperation_t as Operation, *};
        use {rd_kafka_ResourcePatternType_t::*, rd_kafka_ResourceType_t::*};
        let (resource, pattern) = match operation {
            "TRANSACT" => (RD_KAFKA_RESOURCE_TRANSACTIONAL_ID, RD_KAFKA_RESOURCE_PATTERN_PREFIXED),
            _ => (RD_KAFKA_RESOURCE_TOPIC, RD_KAFKA_RESOURCE_PATTERN_LITERAL),
        };
        let operation = match operation {
            "READ" => Operation::RD_KAFKA_ACL_OPERATION_READ,
            "DESCRIBE" => Operation::RD_KAFKA_ACL_OPERATION_DESCRIBE,
            "WRITE" | "TRANSACT" => Operation::RD_KAFKA_ACL_OPERATION_WRITE,
            other => panic!("no such operation: {other}"),
        };
        let [topic, user] =
            [topic.to_owned(), format!("User:{user}")].map(|s| CString::new(s).unwrap());
        let client = self.consumer();
        // SAFETY: the client outlives the calls, and each object is destroyed after its last use.
        unsafe {
            let mut binding = rd_kafka_AclBinding_new(
                resource,
                topic.as_ptr(),
                pattern,
                user.as_ptr(),
                c"*".as_ptr(),
                operation,
                permission,
                std::ptr::null_mut(),
                0,
            );
            let queue = rd_kafka_queue_new(client.client().native_ptr());
            rd_kafka_CreateAcls(
                client.client().native_ptr(),
                &mut binding,
                1,
                std::ptr::null(),
                queue,
            );
            let answer = rd_kafka_queue_poll(queue, -1);
            assert_eq!(
                rd_kafka_event_error(answer),
                rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR
            );
            rd_kafka_event_destroy(answer);
            rd_kafka_AclBinding_destroy(binding);
            rd_kafka_queue_destroy(queue);
        }
    }

    /// The leader of each partition.
    pub fn leaders(&self, topic: &str) -> Vec<i32> {
        let metadata = self.consumer().fetch_metadata(Some(topic), super::PATIENCE).unwrap();
        metadata.topics()[0].partitions().iter().map(|partition| partition.leader()).collect()
    }

    #[track_caller]
    pub fn wait_for_count(&self, topic: &str, count: usize) {
        let client = self.consumer();
        wait_until(&format!("{count} records in {topic}"), || {
            end_offsets(&client, topic).is_some_and(|ends| ends.iter().sum::<i64>() >= count as i64)
        });
    }

    /// Everything in the topic, once it has at least `count` records.
    #[track_caller]
    pub fn records(&self, topic: &str, count: usize) -> Vec<Record> {
        self.wait_for_count(topic, count);
        let mut records = Vec::new();
        Tail::new(self, topic).read_to_end(|record| records.push(record));
        records
    }
}

fn node_settings(options: &Options<'_>, node: usize, port: u16, controller: u16) -> String {
    let mut listeners = vec![("PLAINTEXT", "PLAINTEXT", port, port)];
    let mut roles = "broker";
    if node == 0 {
        listeners.push(("CONTROLLER", "PLAINTEXT", controller, controller));
        listeners.extend(options.listeners);
        roles = "broker,controller";
    }
    let list = |entry: fn(&(&str, &str, u16, u16)) -> String| {
        listeners.iter().map(entry).collect::<Vec<_>>().join(",")
    };
    format!(
        "node.id={node}
        process.roles={roles}
        controller.quorum.voters=0@127.0.0.1:{controller}
        controller.listener.names=CONTROLLER
        listeners={}
        advertised.listeners={}
        listener.security.protocol.map=CONTROLLER:PLAINTEXT,{}
        num.partitions=3
        offsets.topic.num.partitions=1
        offsets.topic.replication.factor=1
        transaction.state.log.num.partitions=1
        transaction.state.log.replication.factor=1
        transaction.state.log.min.isr=1
        group.initial.rebalance.delay.ms=0
        log.cleaner.dedupe.buffer.size=4194304
        log.segment.delete.delay.ms=100
        {}",
        list(|(name, _, port, _)| format!("{name}://127.0.0.1:{port}")),
        list(|(name, _, _, port)| format!("{name}://127.0.0.1:{port}")),
        list(|(name, protocol, ..)| format!("{name}:{protocol}"))
            .replace(",CONTROLLER:PLAINTEXT", ""),
        options.settings,
    )
}

/// `None` while the topic is missing or a partition has no leader.
pub fn end_offsets(client: &BaseConsumer, topic: &str) -> Option<Vec<i64>> {
    let metadata = client.fetch_metadata(Some(topic), REQUEST_WAIT).ok()?;
    let partitions = metadata.topics().first()?.partitions();
    let end = |partition| Some(client.fetch_watermarks(topic, partition, REQUEST_WAIT).ok()?.1);
    let ends: Option<Vec<i64>> = (0..partitions.len() as i32).map(end).collect();
    ends.filter(|ends| !ends.is_empty())
}

/// Reads a topic from its start.
pub struct Tail {
    consumer: BaseConsumer,
    topic: String,
    next: Vec<i64>,
}

impl Tail {
    #[track_caller]
    pub fn new(kafka: &Kafka, topic: &str) -> Tail {
        let consumer = kafka.consumer();
        let partitions = wait_for(topic, || end_offsets(&consumer, topic)).len();
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partitions as i32 {
            assignment.add_partition_offset(topic, partition, Offset::Offset(0)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        Tail { consumer, topic: topic.to_owned(), next: vec![0; partitions] }
    }

    pub fn poll(&mut self, wait: Duration) -> Option<Record> {
        let message = self.consumer.poll(wait)?.ok()?;
        self.next[message.partition() as usize] = message.offset() + 1;
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Some(Record {
            topic: self.topic.clone(),
            partition: message.partition(),
            key: message.key().map(<[u8]>::to_vec),
            value: message.payload().map(<[u8]>::to_vec),
            headers: headers.map(|h| (h.key.to_owned(), h.value.map(<[u8]>::to_vec))).collect(),
            timestamp: message.timestamp().to_millis().unwrap_or(-1),
        })
    }

    /// Reads what the topic holds now.
    pub fn read_to_end(&mut self, mut each: impl FnMut(Record)) {
        let ends = wait_for(&self.topic, || end_offsets(&self.consumer, &self.topic));
        wait_until("the topic's end", || {
            while self.next.iter().zip(&ends).any(|(next, end)| next < end) {
                let Some(record) = self.poll(Duration::from_millis(100)) else {
                    // A transaction's marker takes an offset, and is not handed over.
                    for at in self.consumer.position().unwrap().elements() {
                        let next = &mut self.next[at.partition() as usize];
                        *next = at.offset().to_raw().unwrap_or(0).max(*next);
                    }
                    return false;
                };
                each(record);
            }
            true
        });
    }
}

impl std::fmt::Display for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = |bytes: &Option<Vec<u8>>| {
            bytes.as_ref().map_or("NULL".to_owned(), |b| String::from_utf8_lossy(b).into_owned())
        };
        write!(
            f,
            "partition {} key {} value {}",
            self.partition,
            text(&self.key),
            text(&self.value)
        )?;
        self.headers.iter().try_for_each(|(name, value)| write!(f, " | {name}: {}", text(value)))
    }
}
