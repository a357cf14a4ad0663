//! The messages inside a replication stream's CopyData frames.

use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::{Malformed, frame};
use crate::lsn::Lsn;

/// Postgres counts microseconds from 2000-01-01.
const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);

#[derive(Debug)]
pub enum Message {
    Data { sent_at: i64, payload: Bytes },
    Keepalive { position: Lsn },
}

pub fn parse(mut body: Bytes) -> Result<Message, Malformed> {
    match body.try_get_u8()? {
        b'w' => {
            // Row positions go backwards between interleaved transactions, so neither is used.
            let (_start, _end) = (body.try_get_u64()?, body.try_get_u64()?);
            Ok(Message::Data { sent_at: body.try_get_i64()?, payload: body })
        }
        b'k' => Ok(Message::Keepalive { position: Lsn(body.try_get_u64()?) }),
        _ => Err(Malformed("an unknown replication message")),
    }
}

pub fn unix_micros(postgres_micros: i64) -> i64 {
    postgres_micros.saturating_add(POSTGRES_EPOCH.as_micros() as i64)
}

/// The server shows these as `write_lsn`, `replay_lsn` and `flush_lsn`. Only the last moves the slot.
#[derive(Clone, Copy, Default)]
pub struct Status {
    pub received: Lsn,
    pub delivered: Lsn,
    pub confirmed: Lsn,
}

/// Appends a status update that asks for a keepalive in return.
pub fn put_status(out: &mut BytesMut, status: Status, now: SystemTime) {
    let clock = now.duration_since(SystemTime::UNIX_EPOCH + POSTGRES_EPOCH).unwrap_or_default();
    out.put_u8(frame::COPY_DATA);
    out.put_u32(4 + 1 + 4 * 8 + 1);
    out.put_u8(b'r');
    out.put_u64(status.received.0);
    out.put_u64(status.confirmed.0);
    out.put_u64(status.delivered.0);
    out.put_u64(clock.as_micros() as u64);
    out.put_u8(1);
}
