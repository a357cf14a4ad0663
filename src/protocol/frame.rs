//! The outer frames of the wire protocol.

use bytes::{Buf, Bytes, BytesMut};

use super::{Malformed, take_string};
use crate::error::Error;
use crate::row::Row;

pub const AUTHENTICATION: u8 = b'R';
pub const BACKEND_KEY: u8 = b'K';
pub const COPY_BOTH: u8 = b'W';
pub const COPY_DATA: u8 = b'd';
pub const COPY_DONE: u8 = b'c';
pub const COMMAND_COMPLETE: u8 = b'C';
pub const DATA_ROW: u8 = b'D';
pub const ERROR: u8 = b'E';
pub const NOTICE: u8 = b'N';
pub const NOTIFICATION: u8 = b'A';
pub const PARAMETER: u8 = b'S';
pub const READY: u8 = b'Z';

const HEADER_BYTES: usize = 5;

#[derive(Debug)]
pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

/// The whole size of the frame that `buffer` starts with, once its header is there.
pub fn size(buffer: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *buffer.first_chunk::<HEADER_BYTES>()?;
    Some(u32::from_be_bytes(length) as usize + 1)
}

/// Takes the first frame off `buffer` without a copy, if all of it has arrived.
pub fn split(buffer: &mut BytesMut, limit: usize) -> Result<Option<Frame>, Malformed> {
    let Some(size) = size(buffer) else { return Ok(None) };
    if !(HEADER_BYTES..=limit).contains(&size) {
        return Err(Malformed("a frame has an impossible length"));
    }
    if buffer.len() < size {
        return Ok(None);
    }
    let tag = buffer[0];
    buffer.advance(HEADER_BYTES);
    Ok(Some(Frame { tag, body: buffer.split_to(size - HEADER_BYTES).freeze() }))
}

/// An error or a warning.
#[derive(Debug, Default)]
pub struct Notice {
    pub sqlstate: String,
    pub message: String,
    /// The server's function that raised it. Unlike the message, it is never translated.
    pub routine: String,
}

impl Notice {
    pub fn parse(mut body: Bytes) -> Result<Notice, Malformed> {
        let mut notice = Notice::default();
        loop {
            match body.try_get_u8()? {
                0 => return Ok(notice),
                b'C' => notice.sqlstate = take_string(&mut body)?,
                b'M' => notice.message = take_string(&mut body)?,
                b'R' => notice.routine = take_string(&mut body)?,
                _ => drop(take_string(&mut body)?),
            }
        }
    }
}

impl From<Notice> for Error {
    fn from(notice: Notice) -> Error {
        Error::from_server(&notice.sqlstate, &notice.message)
    }
}

pub fn parse_parameter(mut body: Bytes) -> Result<(String, String), Malformed> {
    Ok((take_string(&mut body)?, take_string(&mut body)?))
}

pub fn parse_data_row(mut body: &[u8]) -> Result<Row, Malformed> {
    let count = body.try_get_u16()?;
    let mut values = Vec::with_capacity(count.into());
    for _ in 0..count {
        let Ok(length) = usize::try_from(body.try_get_i32()?) else {
            values.push(None);
            continue;
        };
        let (text, rest) = body.split_at_checked(length).ok_or(Malformed("a row ends early"))?;
        values.push(Some(text));
        body = rest;
    }
    Ok(Row::from_values(values.iter().copied()))
}
