//! Sends records with a ticket, and reports each ticket's outcome.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, Producer as _, PurgeConfig};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::client::{Client, Context, code_of};
pub use super::client::{News, Outcome};
use super::credentials;
use super::settings::Settings;
use super::topics::{self, Lookup, NewTopics};
use super::transactions::{self, Answer, Call};
use crate::error::{Error, Result};
use crate::record::Record;

#[derive(Clone, Copy)]
pub enum Mode<'a> {
    /// Keeps order with many records in flight, and stops for good at the first rejection.
    Ordered { batch_bytes: usize },
    /// The same within transactions, where a rejection spoils the open one.
    Transactional { batch_bytes: usize, id: &'a str, timeout: Duration },
    /// Survives rejections, and keeps order only if given one record at a time.
    Trial,
}

pub trait Ticket {
    /// The caller numbers its topics from 0.
    fn topic_number(&self) -> usize;
}

pub struct Producer<T: Send + Sync + 'static> {
    /// `None` only while dropping.
    client: Option<Arc<Client<T>>>,
    events: *mut sys::rd_kafka_queue_t,
    topics: Vec<*mut sys::rd_kafka_topic_t>,
    in_flight: usize,
    has_refused: bool,
    has_looked_up: bool,
    is_transactional: bool,
    credentials: AbortHandle,
    new_topics: Option<NewTopics>,
}

impl<T: Send + Sync + 'static> Producer<T> {
    /// `wake` is notified whenever [`Producer::poll`] has something to read.
    pub fn new(settings: &Settings, mode: Mode<'_>, wake: Arc<Notify>) -> Result<Producer<T>> {
        let mut config = settings.client_config()?;
        match mode {
            Mode::Ordered { batch_bytes } => config.set("batch.size", batch_bytes.to_string()),
            Mode::Transactional { batch_bytes, id, timeout } => {
                if config.get("transaction.timeout.ms").is_none() {
                    config.set("transaction.timeout.ms", timeout.as_millis().to_string());
                }
                // librdkafka refuses a request timeout above the transaction's.
                let timeouts = ["socket.timeout.ms", "transaction.timeout.ms"];
                let millis = |name| config.get(name)?.parse::<u32>().ok();
                if let Some(least) = timeouts.into_iter().filter_map(millis).min() {
                    config.set("socket.timeout.ms", least.to_string());
                }
                config.set("batch.size", batch_bytes.to_string()).set("transactional.id", id);
                // Each transaction would wait out the lingering of its last records.
                config.set("linger.ms", "0").set("enable.gapless.guarantee", "false")
            }
            Mode::Trial => {
                config.set("enable.idempotence", "false").set("enable.gapless.guarantee", "false")
            }
        };
        let client: Client<T> =
            config.create_with_context(Context::new(wake)).map_err(|error| match error {
                KafkaError::ClientCreation(why) => {
                    Error::refused(format!("the WALPOST_KAFKA_* settings do not work: {why}"))
                }
                // This error's own text would quote the value.
                _ => Error::refused("a WALPOST_KAFKA_*_FILE holds a value that is not valid"),
            })?;

        unsafe extern "C" fn on_event(_: *mut sys::rd_kafka_t, wake: *mut c_void) {
            // SAFETY: the context owns the `Notify`, and outlives the client's threads.
            unsafe { &*wake.cast::<Notify>() }.notify_one();
        }
        let wake = &client.context().wake;
        // SAFETY: the client is alive, and `drop` releases the queue before it.
        let events = unsafe {
            let events = sys::rd_kafka_queue_get_main(client.client().native_ptr());
            let wake = Arc::as_ptr(wake).cast_mut().cast();
            sys::rd_kafka_queue_cb_event_enable(events, Some(on_event), wake);
            events
        };
        // The callback fires only when the queue stops being empty, which may have happened.
        wake.notify_one();

        let client = Arc::new(client);
        let refresh = credentials::keep_fresh(Arc::downgrade(&client), settings.clone());
        Ok(Producer {
            client: Some(client),
            events,
            topics: Vec::new(),
            in_flight: 0,
            has_refused: false,
            has_looked_up: false,
            is_transactional: matches!(mode, Mode::Transactional { .. }),
            credentials: tokio::spawn(refresh).abort_handle(),
            new_topics: settings.new_topics.clone(),
        })
    }

    /// Every ticket comes back from [`Producer::poll`], also one that is refused on the spot.
    ///
    /// rdkafka's own `send` allocates the topic's name and searches a list for it each time.
    pub fn send(&mut self, record: Record<'_>, ticket: Box<T>)
    where
        T: Ticket,
    {
        use sys::rd_kafka_vtype_t::*;
        let raw = |bytes: Option<&[u8]>| bytes.map_or((ptr::null(), 0), |b| (b.as_ptr(), b.len()));
        let ((key, key_length), (value, value_length)) = (raw(record.key()), raw(record.value()));
        let topic = self.topic(ticket.topic_number(), record.topic());
        self.in_flight += 1;
        let ticket = Box::into_raw(ticket);
        // SAFETY: librdkafka copies the bytes, and each argument has the type that its tag names.
        // It owns the headers and the ticket only if it takes the record.
        let (code, ticket) = unsafe {
            let headers = sys::rd_kafka_headers_new(record.headers().len());
            for (name, value) in record.headers() {
                let (value, length) = raw(value);
                let (name, name_length) = (name.as_ptr().cast(), name.len() as isize);
                sys::rd_kafka_header_add(headers, name, name_length, value.cast(), length as isize);
            }
            #[rustfmt::skip]
            let code = sys::rd_kafka_producev(
                self.client().client().native_ptr(),
                RD_KAFKA_VTYPE_RKT, topic,
                RD_KAFKA_VTYPE_PARTITION, record.partition().unwrap_or(-1),
                // librdkafka reads 0 as "now", so the first millisecond of 1970 becomes the second.
                RD_KAFKA_VTYPE_TIMESTAMP, record.timestamp().map_or(0i64, |millis| millis.max(1)),
                RD_KAFKA_VTYPE_MSGFLAGS, sys::RD_KAFKA_MSG_F_COPY,
                RD_KAFKA_VTYPE_KEY, key, key_length,
                RD_KAFKA_VTYPE_VALUE, value, value_length,
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_OPAQUE, ticket,
                RD_KAFKA_VTYPE_END,
            );
            if code == sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR {
                return;
            }
            sys::rd_kafka_headers_destroy(headers);
            (code, Box::from_raw(ticket))
        };
        let context = self.client().context();
        context.news().outcomes.push((ticket, Err(code.into())));
        context.wake.notify_one();
        self.has_refused = true;
    }

    /// The records whose outcome has not come back.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// A record was refused on the spot since the last poll. Later ones would overtake it.
    pub fn has_refused(&self) -> bool {
        self.has_refused
    }

    /// One at a time. Its outcome too comes back from [`Producer::poll`].
    pub fn send_position(&mut self, topic: &str, key: &[u8], position: &[u8]) {
        self.in_flight += 1;
        let record = BaseRecord::with_opaque_to(topic, 0).partition(0).key(key).payload(position);
        if let Err((error, _)) = self.client().send(record) {
            let context = self.client().context();
            context.news().position = Some(Err(code_of(&error)));
            context.wake.notify_one();
        }
    }

    pub fn call(&self, call: Call) -> impl Future<Output = Result<Answer>> + use<T> {
        transactions::attempt(self.client().clone(), call)
    }

    fn topic(&mut self, number: usize, name: &str) -> *mut sys::rd_kafka_topic_t {
        if self.topics.len() <= number {
            self.topics.resize(number + 1, ptr::null_mut());
        }
        if self.topics[number].is_null() {
            let (handle, name) = (self.client().client().native_ptr(), CString::new(name));
            let name = name.expect("a legal topic holds no NUL");
            // SAFETY: the client is alive, and `drop` releases the topic before it.
            let topic = unsafe { sys::rd_kafka_topic_new(handle, name.as_ptr(), ptr::null_mut()) };
            assert!(!topic.is_null(), "librdkafka takes every legal topic");
            self.topics[number] = topic;
        }
        self.topics[number]
    }

    fn gather_news(&self) {
        // SAFETY: `events` lives until `drop`.
        while unsafe { sys::rd_kafka_queue_length(self.events) } > 0 {
            self.client().poll(Duration::ZERO);
        }
    }

    /// For a producer that rests. Its news would be stale by its turn.
    pub fn forget_passing_trouble(&self) {
        self.gather_news();
        if self.client().client().fatal_error().is_none() {
            let mut news = self.client().context().news();
            (news.trouble, news.refused) = (None, false);
        }
    }

    pub fn poll(&mut self) -> News<T> {
        self.gather_news();
        let mut news = std::mem::take(&mut *self.client().context().news());
        self.in_flight -= news.outcomes.len() + usize::from(news.position.is_some());
        self.has_refused = false;
        news.fatal = news.trouble.is_some() && self.client().client().fatal_error().is_some();
        news
    }

    /// Fails the records that have not left yet and, if `all`, those that have no answer.
    pub fn recall(&self, all: bool) {
        let queued = PurgeConfig::default().queue().non_blocking();
        self.client().purge(if all { queued.inflight() } else { queued });
    }

    /// Blocking work that renews librdkafka's knowledge of `topic`.
    pub fn refresh(&self, topic: &str) -> impl FnOnce() + Send + use<T> {
        let (client, topic) = (self.client().clone(), topic.to_owned());
        move || drop(topics::look_up(&client, &topic, None))
    }

    /// Blocking work that finds out whether `topic` can be written to.
    pub fn lookup(&mut self, topic: &str) -> impl FnOnce() -> Lookup + Send + use<T> {
        let create = self.new_topics.as_ref().map(|new| new.for_topic(topic));
        let (client, topic) = (self.client().clone(), topic.to_owned());
        let is_first = !std::mem::replace(&mut self.has_looked_up, true);
        let is_transactional = self.is_transactional;
        move || {
            let mut lookup = topics::look_up(&client, &topic, create.as_ref());
            // librdkafka asks for its producer id when metadata arrives, or else after 500 ms. The
            // first metadata closes the bootstrap connection, so it takes a second to save that wait.
            if is_first && matches!(lookup, Lookup::Found { .. }) {
                lookup = topics::look_up(&client, &topic, None);
            }
            if !(is_transactional && matches!(lookup, Lookup::Found { .. })) {
                return lookup;
            }
            // A transactional producer does not survive finding this out by trying.
            match topics::denies_writes(client.client(), &topic) {
                Some(false) => lookup,
                Some(true) => Lookup::Refused(topics::denied(&topic)),
                None => Lookup::Unanswered,
            }
        }
    }

    pub(super) fn client(&self) -> &Arc<Client<T>> {
        self.client.as_ref().expect("the client is only taken in drop")
    }
}

impl<T: Send + Sync + 'static> Drop for Producer<T> {
    fn drop(&mut self) {
        self.credentials.abort();
        self.recall(true);
        // SAFETY: the client is still alive, and these handles are not used again.
        unsafe {
            for topic in self.topics.drain(..).filter(|topic| !topic.is_null()) {
                sys::rd_kafka_topic_destroy(topic);
            }
            sys::rd_kafka_queue_cb_event_enable(self.events, None, ptr::null_mut());
            sys::rd_kafka_queue_destroy(self.events);
        }
        // librdkafka joins its threads, and one may be stuck in a name lookup.
        let client = self.client.take();
        tokio::task::spawn_blocking(move || drop(client));
    }
}

/// Fails if librdkafka will not make a producer of them. It connects to nobody.
pub fn try_settings(settings: &Settings) -> Result<()> {
    let mut unconnected = settings.clone();
    unconnected.forget_brokers();
    Producer::<()>::new(
        &unconnected,
        Mode::Ordered { batch_bytes: settings.batch_bytes() },
        Arc::default(),
    )
    .map(drop)
}

/// What a failed delivery says about the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It, or the batch around it, is over the topic's limit.
    TooLarge,
    /// It, or another in its batch, is not acceptable.
    Rejected,
    TopicMissing,
    TopicDenied,
    /// Nothing: it was recalled, or the cluster had trouble.
    Blameless,
}

impl From<RDKafkaErrorCode> for Failure {
    fn from(code: RDKafkaErrorCode) -> Failure {
        use RDKafkaErrorCode as Code;
        match code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => Failure::TooLarge,
            Code::InvalidRecord
            | Code::InvalidMessage
            | Code::InvalidTimestamp
            | Code::InvalidTopic
            | Code::PolicyViolation => Failure::Rejected,
            Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition => {
                Failure::TopicMissing
            }
            Code::TopicAuthorizationFailed => Failure::TopicDenied,
            _ => Failure::Blameless,
        }
    }
}
