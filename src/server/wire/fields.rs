//! Walks a protobuf message's fields without decoding them.

use crate::error::{Error, Result, error};

pub const VARINT: u64 = 0;
pub const FIXED_64: u64 = 1;
pub const DELIMITED: u64 = 2;
pub const FIXED_32: u64 = 5;
pub const MAX_VARINT_BYTES: usize = 10;

pub const BAD_FIELD: &str = "a field is cut short, or has an invalid number or wire type";

pub enum Value<'a> {
    Varint(u64),
    Fixed,
    Delimited(&'a [u8]),
}

pub fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(BadRequest, "the message is not valid protobuf: {cause}")
}

/// Takes a varint off the front.
#[inline]
pub fn varint(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}

/// Takes a field's key off the front. Its number must be from 1 to 2^29 - 1.
#[inline]
pub fn key(bytes: &mut &[u8]) -> Option<u64> {
    varint(bytes).filter(|key| (1..1 << 29).contains(&(key >> 3)))
}

/// Takes a field off the front, as its number and value.
#[inline]
pub fn field<'a>(bytes: &mut &'a [u8]) -> Result<(u64, Value<'a>)> {
    let mut next = || {
        let key = key(bytes)?;
        let value = match key & 7 {
            VARINT => Value::Varint(varint(bytes)?),
            DELIMITED => {
                let length = usize::try_from(varint(bytes)?).ok()?;
                Value::Delimited(bytes.split_off(..length)?)
            }
            FIXED_64 => bytes.split_off(..8).map(|_| Value::Fixed)?,
            FIXED_32 => bytes.split_off(..4).map(|_| Value::Fixed)?,
            _ => return None,
        };
        Some((key >> 3, value))
    };
    next().ok_or_else(|| malformed(BAD_FIELD))
}
