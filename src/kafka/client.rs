//! The librdkafka handle, and what it reports.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::DeliveryResult;
use rdkafka::producer::{BaseProducer, ProducerContext};
use rdkafka::{ClientContext, Message, Offset};
use tokio::sync::Notify;

pub type Client<T> = BaseProducer<Context<T>>;

/// The broker's answer for one record: the partition that took it, or why none did.
pub type Outcome = Result<i32, RDKafkaErrorCode>;

pub fn code_of(error: &KafkaError) -> RDKafkaErrorCode {
    error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Fail)
}

/// What librdkafka has said since it was last asked.
pub struct News<T> {
    pub outcomes: Vec<(Box<T>, Outcome)>,
    pub position: Option<Outcome>,
    pub trouble: Option<String>,
    /// The trouble is a broker's answer to these credentials or this trust store.
    pub refused: bool,
    /// The producer will send nothing more.
    pub fatal: bool,
}

impl<T> Default for News<T> {
    fn default() -> News<T> {
        News { outcomes: Vec::new(), position: None, trouble: None, refused: false, fatal: false }
    }
}

pub struct Context<T> {
    news: Mutex<News<T>>,
    pub wake: Arc<Notify>,
}

impl<T> Context<T> {
    pub fn new(wake: Arc<Notify>) -> Context<T> {
        Context { news: Mutex::default(), wake }
    }

    pub fn news(&self) -> MutexGuard<'_, News<T>> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn report(&self, trouble: &str, refused: bool) {
        let mut news = self.news();
        if !news.refused {
            (news.trouble, news.refused) = (Some(trouble.to_owned()), refused);
        }
    }
}

impl<T: Send + Sync> ClientContext for Context<T> {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka {facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        const REFUSALS: [&str; 4] = [
            "SASL authentication error",
            "Unsupported SASL mechanism",
            "certificate verify failed",
            "alert bad certificate",
        ];
        match error.rdkafka_error_code() {
            // A summary that follows each broker's own, more telling error.
            Some(RDKafkaErrorCode::AllBrokersDown) => {}
            _ => self.report(reason, REFUSALS.iter().any(|text| reason.contains(text))),
        }
    }
}

impl<T: Send + Sync> ProducerContext for Context<T> {
    /// A `Box<T>`, or null for a position.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let outcome = match result {
            // librdkafka takes a later batch's success as proof of an earlier one that failed. That is
            // none where the broker does not know the producer yet. Only its own answer has an offset.
            Ok(message) if Offset::from_raw(message.offset()) == Offset::Invalid => {
                Err(RDKafkaErrorCode::Fail)
            }
            Ok(message) => Ok(message.partition()),
            Err((error, _)) => Err(code_of(error)),
        };
        if ticket == 0 {
            self.news().position = Some(outcome);
        } else {
            // SAFETY: `Producer::send` made it from a box, and each record is reported once.
            let ticket = unsafe { Box::from_raw(ticket as *mut T) };
            self.news().outcomes.push((ticket, outcome));
        }
    }
}

impl rdkafka::consumer::ConsumerContext for Context<()> {}
