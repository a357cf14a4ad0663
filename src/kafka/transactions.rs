//! librdkafka's transaction calls, which block, as futures that outlast any outage.

use std::ffi::CStr;
use std::sync::Arc;

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer as _;

use super::client::Client;
use crate::error::{Error, Result};

/// A call that times out can be resumed, so this only bounds how long one outlives its session.
const ATTEMPT_MILLIS: i32 = 1_000;
/// librdkafka can idle for a second in an abort, and the next producer's `Init` aborts too.
const ABORT_MILLIS: i32 = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    /// Fences every earlier producer with this id, and settles the transaction that it left.
    Init,
    Commit,
    Abort,
}

pub enum Answer {
    Done,
    /// Nothing of the transaction will be seen. It must be aborted, and then another may begin.
    MustAbort(String),
    Unanswered(String),
}

/// One attempt. After an error the producer is of no more use.
pub async fn attempt<T: Send + Sync + 'static>(
    client: Arc<Client<T>>,
    call: Call,
) -> Result<Answer> {
    let blocking = move || {
        let handle = client.client().native_ptr();
        // SAFETY: the client is alive, and `answer` takes each error over.
        unsafe {
            // In a spoiled transaction every other call fails with the cause.
            if call == Call::Abort {
                let refusal = sys::rd_kafka_begin_transaction(handle);
                let code = Code::from(sys::rd_kafka_error_code(refusal));
                sys::rd_kafka_error_destroy(refusal);
                // The broker has then begun none, and its refusal to abort ends the producer.
                if code == Code::TopicAuthorizationFailed {
                    return Err(Error::outage(
                        "Kafka denies writing to a topic. Allow this user to write the topics of \
                         the events and the positions",
                    ));
                }
            }
            let outcome = answer(
                call,
                match call {
                    Call::Init => sys::rd_kafka_init_transactions(handle, ATTEMPT_MILLIS),
                    Call::Commit => sys::rd_kafka_commit_transaction(handle, ATTEMPT_MILLIS),
                    Call::Abort => sys::rd_kafka_abort_transaction(handle, ABORT_MILLIS),
                },
            );
            // The broker hears of a transaction only with its first record, so one is always open.
            match outcome {
                Ok(Answer::Done) => answer(call, sys::rd_kafka_begin_transaction(handle)),
                other => other,
            }
        }
    };
    tokio::task::spawn_blocking(blocking).await.map_err(|error| Error::other(error.to_string()))?
}

/// # Safety
/// `error` is null, or librdkafka's and not used again.
unsafe fn answer(call: Call, error: *mut sys::rd_kafka_error_t) -> Result<Answer> {
    if error.is_null() {
        return Ok(Answer::Done);
    }
    // SAFETY: the text is copied before the error is destroyed.
    let (code, text, must_abort, may_retry) = unsafe {
        let text = CStr::from_ptr(sys::rd_kafka_error_string(error)).to_string_lossy().into_owned();
        let must_abort = sys::rd_kafka_error_txn_requires_abort(error) != 0;
        let parts = (
            Code::from(sys::rd_kafka_error_code(error)),
            text,
            must_abort,
            sys::rd_kafka_error_is_retriable(error) != 0,
        );
        sys::rd_kafka_error_destroy(error);
        parts
    };
    match code {
        // An earlier attempt has succeeded.
        Code::State if call == Call::Init && text.contains("InTransaction") => Ok(Answer::Done),
        Code::TransactionalIdAuthorizationFailed | Code::ClusterAuthorizationFailed => {
            Err(Error::operator(
                "Kafka denies transactions. Allow this user to describe and write the transactional ids \
             that begin with WALPOST_TRANSACTION_PREFIX",
            ))
        }
        Code::InvalidTransactionTimeout => Err(Error::settings(
            "the brokers' transaction.max.timeout.ms is below walpost's. Lower WALPOST_KAFKA_TRANSACTION_TIMEOUT_MS",
        )),
        _ if must_abort => Ok(Answer::MustAbort(text)),
        _ if may_retry => Ok(Answer::Unanswered(text)),
        _ => Err(Error::outage(format!("Kafka ended this instance's transactions: {text}"))),
    }
}
