//! Reads the outer fields of a `StreamRequest`, so that what is within need not be decoded or held.

use bytes::Bytes;

use crate::{
    error::{Result, ensure},
    server::{
        transport::Source,
        wire::{
            fields::{
                BAD_FIELD, DELIMITED, FIXED_32, FIXED_64, MAX_VARINT_BYTES, VARINT, Value, field,
                key, malformed, varint,
            },
            frames::{Messages, Prefix},
        },
    },
};

const ID: u64 = 1;
const RUN: u64 = 2;
const CHUNK: u64 = 3;

/// Enough for an id, a tensor's position, two lengths and their four keys.
pub const HEAD_BYTES: usize = 4 + 4 * MAX_VARINT_BYTES;

#[derive(Debug, PartialEq, Eq)]
pub struct ChunkHead {
    pub id: u64,
    pub tensor: u32,
    /// The data follows this many bytes, and is all the rest of the chunk.
    pub head_bytes: usize,
    pub data_bytes: usize,
}

/// Recognises a chunk from its first bytes, if its fields come in the order that encoders write
/// them. Its data can then go straight to its tensor, and needs no memory of its own.
pub fn chunk_head(start: &[u8]) -> Option<ChunkHead> {
    let mut rest = start;
    let mut take =
        |field, wire_type| Some((take(&mut rest, field, wire_type)?, start.len() - rest.len()));
    let id = take(ID, VARINT).map_or(0, |(id, _)| id);
    let (chunk_bytes, chunk_start) = take(CHUNK, DELIMITED)?;
    let length = chunk_start.checked_add(usize::try_from(chunk_bytes).ok()?)?;
    let to_end = |(size, at): (u64, usize)| (size == length.checked_sub(at)? as u64).then_some(at);
    let (tensor, data_start) = take(1, VARINT).unwrap_or((0, chunk_start));
    // Encoders leave out a data field that is empty.
    let head_bytes = if data_start == length { length } else { to_end(take(2, DELIMITED)?)? };
    Some(ChunkHead { id, tensor: tensor as u32, head_bytes, data_bytes: length - head_bytes })
}

/// What a message holds, still encoded.
pub enum Body {
    Run(Bytes),
    Chunk(Bytes),
    None,
}

/// The id and the body of a message that is at hand.
pub fn open(message: &Bytes) -> Result<(u64, Body)> {
    let (mut id, mut body, mut rest) = (0, (0, Bytes::new()), &message[..]);
    // Protobuf merges a field that comes again, which is the same as joining its bytes.
    let mut joined = Vec::new();
    while !rest.is_empty() {
        match field(&mut rest)? {
            (ID, Value::Varint(value)) => id = value,
            (number @ (RUN | CHUNK), Value::Delimited(more)) if number == body.0 => {
                joined.extend_from_slice(&std::mem::take(&mut body.1));
                joined.extend_from_slice(more);
            }
            (number @ (RUN | CHUNK), Value::Delimited(bytes)) => {
                let end = message.len() - rest.len();
                body = (number, message.slice(end - bytes.len()..end));
                joined.clear();
            }
            (ID | RUN | CHUNK, _) => return Err(malformed("a field has the wrong wire type")),
            _ => {}
        }
    }
    let bytes = if joined.is_empty() { body.1 } else { joined.into() };
    Ok((
        id,
        match body.0 {
            RUN => Body::Run(bytes),
            CHUNK => Body::Chunk(bytes),
            _ => Body::None,
        },
    ))
}

/// Takes a field's value or length off the front, if that field comes next.
fn take(rest: &mut &[u8], field: u64, wire_type: u64) -> Option<u64> {
    let mut after = rest.strip_prefix(&[(field << 3 | wire_type) as u8])?;
    let value = varint(&mut after)?;
    *rest = after;
    Some(value)
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub id: u64,
    pub is_chunk: bool,
}

/// Consumes a message that is being refused, keeping only whom to tell.
pub async fn discard(messages: &mut Messages<impl Source>, prefix: Prefix) -> Result<Envelope> {
    let mut envelope = Envelope::default();
    messages.start_inflating_refused(prefix)?;
    let length = prefix.encoding.map_or(prefix.length, |_| usize::MAX);
    let note = |number, value| match number {
        ID => envelope.id = value,
        RUN | CHUNK => envelope.is_chunk = number == CHUNK,
        _ => {}
    };
    skip_fields(messages, length, note).await.map(|()| envelope)
}

/// Passes over the unknown fields that may follow the data of a compressed chunk.
pub async fn end_chunk(messages: &mut Messages<impl Source>) -> Result<()> {
    if messages.inflated_bytes() == 0 {
        return Ok(());
    }
    let mut is_in_order = true;
    let note = |number, _| is_in_order &= !matches!(number, ID | RUN | CHUNK);
    Box::pin(skip_fields(messages, usize::MAX, note)).await?;
    ensure!(
        is_in_order,
        BadRequest,
        "a compressed chunk's fields must come in the order of their numbers"
    );
    Ok(())
}

/// Consumes `length` bytes, or the rest of a compressed message, noting each field's number and varint.
async fn skip_fields(
    messages: &mut Messages<impl Source>,
    mut length: usize,
    mut note: impl FnMut(u64, u64),
) -> Result<()> {
    while let start @ [_, ..] = messages.peek(length.min(2 * MAX_VARINT_BYTES)).await? {
        let (number, value, field_bytes) = field_head(start)
            .filter(|&(.., bytes)| bytes <= length)
            .ok_or_else(|| malformed(BAD_FIELD))?;
        note(number, value);
        messages.skip(field_bytes).await?;
        length -= field_bytes;
    }
    messages.end_inflating().map(drop)
}

/// The number of the field that starts here, its value if it is a varint, and its size.
fn field_head(start: &[u8]) -> Option<(u64, u64, usize)> {
    let mut rest = start;
    let key = key(&mut rest)?;
    let (value, payload) = match key & 7 {
        VARINT => (varint(&mut rest)?, 0),
        DELIMITED => (0, usize::try_from(varint(&mut rest)?).ok()?),
        FIXED_64 => (0, 8),
        FIXED_32 => (0, 4),
        _ => return None,
    };
    Some((key >> 3, value, payload.checked_add(start.len() - rest.len())?))
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::server::wire::proto::{Chunk, StreamRequest, stream_request::Body};

    fn chunk(id: u64, tensor: u32) -> Vec<u8> {
        StreamRequest { id, body: Some(Body::Chunk(Chunk { tensor, data: vec![7; 300].into() })) }
            .encode_to_vec()
    }

    fn head(message: &[u8]) -> Option<ChunkHead> {
        chunk_head(&message[..HEAD_BYTES])
            .filter(|head| head.head_bytes + head.data_bytes == message.len())
    }

    #[test]
    fn a_chunk_is_known_by_its_head_with_or_without_default_fields() {
        for (id, tensor) in [(0, 0), (5, 0), (0, 9), (u64::MAX, u32::MAX)] {
            let message = chunk(id, tensor);
            assert_eq!(
                head(&message),
                Some(ChunkHead { id, tensor, head_bytes: message.len() - 300, data_bytes: 300 })
            );
        }
    }

    #[test]
    fn an_empty_chunk_is_all_head() {
        for tensor in [0, 3] {
            let body = Some(Body::Chunk(Chunk { tensor, data: Bytes::new() }));
            let message = StreamRequest { id: 1, body }.encode_to_vec();
            let head_bytes = message.len();
            assert_eq!(
                chunk_head(&message),
                Some(ChunkHead { id: 1, tensor, head_bytes, data_bytes: 0 })
            );
        }
    }

    #[test]
    fn a_field_number_that_protobuf_forbids_is_malformed() {
        for (number, is_valid) in [(0, false), (9, true), ((1 << 29) - 1, true), (1 << 29, false)] {
            let mut message = Vec::new();
            prost::encoding::encode_varint(number << 3, &mut message);
            message.push(0);
            assert_eq!(StreamRequest::decode(&message[..]).is_ok(), is_valid);
            assert_eq!(field_head(&message).is_some(), is_valid);
            assert_eq!(open(&message.into()).is_ok(), is_valid);
        }
    }

    #[tokio::test]
    async fn an_id_that_follows_the_data_is_left_to_the_general_path() {
        let message = [chunk(0, 1), vec![8, 42]].concat();
        assert_eq!(head(&message), None);
        let length = message.len();
        let mut messages =
            Messages::new(std::iter::once(Bytes::from(message.clone())), 0, Default::default());
        let envelope = discard(&mut messages, Prefix { length, encoding: None }).await;
        assert_eq!(envelope, Ok(Envelope { id: 42, is_chunk: true }));
        let twice = Bytes::from([chunk(7, 0), message].concat());
        let Ok((42, super::Body::Chunk(body))) = open(&twice) else { panic!("it is a chunk") };
        assert_eq!(
            Some(Body::Chunk(Chunk::decode(body).unwrap())),
            StreamRequest::decode(twice).unwrap().body
        );
    }
}
