//! Waits for the answer to one of librdkafka's admin requests.

use std::time::Duration;

use rdkafka::bindings as sys;

/// Blocks. `send` makes the request, with the queue that is to get the answer.
///
/// # Safety
/// The client must be alive, and the caller destroys the event.
pub unsafe fn ask(
    client: *mut sys::rd_kafka_t,
    deadline: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_queue_t),
) -> Option<*mut sys::rd_kafka_event_t> {
    // SAFETY: the client is alive, and the queue is destroyed after its last use.
    unsafe {
        let queue = sys::rd_kafka_queue_new(client);
        send(queue);
        let event = sys::rd_kafka_queue_poll(queue, deadline.as_millis() as i32);
        sys::rd_kafka_queue_destroy(queue);
        (!event.is_null()).then_some(event)
    }
}
