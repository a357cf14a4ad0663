//! Bytes from Postgres to messages. Nothing here touches a socket, and no input can make it panic.
//!
//! <https://www.postgresql.org/docs/current/protocol.html>

pub mod frame;
pub mod pgoutput;
pub mod replication;

use bytes::{Buf, Bytes, TryGetError};

use crate::error::Error;

/// A message that does not follow the protocol.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Malformed {
        Malformed("a message ends early")
    }
}

impl From<Malformed> for Error {
    fn from(Malformed(what): Malformed) -> Error {
        Error::other(format!("cannot read what the server sent: {what}"))
    }
}

fn take_string(bytes: &mut Bytes) -> Result<String, Malformed> {
    let end = bytes.iter().position(|&b| b == 0).ok_or(Malformed("a string has no end"))?;
    let text = String::from_utf8_lossy(&bytes[..end]).into_owned();
    bytes.advance(end + 1);
    Ok(text)
}

/// Runs every parser over `input`, for the property tests and the fuzzer.
pub fn parse_everything(input: &[u8]) {
    let decode = |payload: Bytes| {
        // The count that the message itself claims, so that the values are read.
        let columns = payload.get(7).copied().unwrap_or(0).into();
        if let Ok(pgoutput::Message::Insert { tuple, .. }) = pgoutput::parse(payload)
            && let Ok(row) = tuple.into_row(columns)
        {
            assert_eq!(row.spans().count(), columns);
        }
    };
    let body = Bytes::copy_from_slice(input);
    let _ = frame::Notice::parse(body.clone());
    let _ = frame::parse_parameter(body.clone());
    let _ = frame::parse_data_row(&body);
    decode(body);
    let mut buffer = input.into();
    while let Ok(Some(frame)) = frame::split(&mut buffer, 1 << 16) {
        if let Ok(replication::Message::Data { payload, .. }) = replication::parse(frame.body) {
            decode(payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(20_000))]

        #[test]
        fn no_bytes_cause_a_panic(
            tag in proptest::sample::select(b"BCIRYMOUDTdkw".to_vec()),
            // Mostly small bytes, so that lengths and counts are often plausible.
            rest in prop::collection::vec(
                prop_oneof![4 => 0u8..3, 1 => Just(b't'), 1 => Just(b'N'), 2 => any::<u8>()],
                0..80,
            ),
        ) {
            super::parse_everything(&[&[tag], &rest[..]].concat());
            super::parse_everything(&rest);
        }
    }
}
