//! Reads gRPC messages from a request body, stopping at each length prefix so that the caller can
//! reserve memory before any is allocated.

use std::{mem, sync::Arc};

use bytes::{Buf, Bytes};
use http_body::Body;
use http_body_util::BodyExt;

use crate::{
    error::{Error, Result, ensure, error},
    memory::Pool,
};

pub const PREFIX_BYTES: usize = 5;
/// A slice of a frame keeps the transport's whole buffer alive, which may be a megabyte that the
/// budget knows nothing of. So only a message of about that size shares it.
const MIN_SHARED_BYTES: usize = 384 << 10;

pub struct Messages<B> {
    body: B,
    current: Bytes,
    /// What is left of a frame that [`Messages::peek`] borrowed from.
    spare: Bytes,
    max_message_bytes: usize,
}

fn cut_short() -> Error {
    error!(BadRequest, "the request ended in the middle of a message")
}

impl<B: Body<Data = Bytes> + Unpin> Messages<B> {
    pub fn new(body: B, max_message_bytes: usize) -> Self {
        Self { body, current: Bytes::new(), spare: Bytes::new(), max_message_bytes }
    }

    /// The next message's length, or `None` after the caller's half-close.
    pub async fn next_length(&mut self) -> Result<Option<usize>> {
        if !self.refill().await? {
            return Ok(None);
        }
        self.peek(PREFIX_BYTES).await?;
        let (flags, length) = (self.current.get_u8(), self.current.get_u32() as usize);
        ensure!(
            flags == 0,
            BadRequest,
            "the message is marked compressed, but the call names no encoding"
        );
        let limit = self.max_message_bytes;
        ensure!(
            length <= limit,
            TooLarge,
            "a message of {length} bytes is over --max-message-size ({limit}); send large inputs in chunks on Stream"
        );
        Ok(Some(length))
    }

    /// The next few bytes, without consuming them.
    pub async fn peek(&mut self, count: usize) -> Result<&[u8]> {
        if self.current.len() < count {
            if self.current.is_empty() {
                self.refill().await?;
            }
            if self.current.len() < count {
                let mut joined = vec![0; count];
                self.read_into(&mut joined).await?;
                let rest = mem::replace(&mut self.current, joined.into());
                // A spare is only ever left here when this read did not reach it.
                self.spare = if self.spare.is_empty() {
                    rest
                } else {
                    [rest, mem::take(&mut self.spare)].concat().into()
                };
            }
        }
        Ok(&self.current[..count])
    }

    /// The next bytes in one piece: shared with their frame if they are most of one.
    pub async fn read(&mut self, length: usize, pool: &Arc<Pool>) -> Result<Bytes> {
        if length > 0 {
            self.refill().await?;
        }
        if length <= self.current.len() {
            if length >= MIN_SHARED_BYTES {
                return Ok(self.current.split_to(length));
            }
            let message = Bytes::copy_from_slice(&self.current[..length]);
            self.current.advance(length);
            return Ok(message);
        }
        let mut buffer = pool.take(length)?;
        self.read_into(&mut buffer).await?;
        Ok(Bytes::from_owner(buffer))
    }

    pub async fn read_into(&mut self, mut place: &mut [u8]) -> Result<()> {
        self.consume(place.len(), |piece| {
            let head;
            (head, place) = mem::take(&mut place).split_at_mut(piece.len());
            head.copy_from_slice(piece);
        })
        .await
    }

    pub async fn skip(&mut self, length: usize) -> Result<()> {
        self.consume(length, |_| {}).await
    }

    async fn consume(&mut self, mut length: usize, mut each: impl FnMut(&[u8])) -> Result<()> {
        while length > 0 {
            if !self.refill().await? {
                return Err(cut_short());
            }
            let count = length.min(self.current.len());
            each(&self.current[..count]);
            self.current.advance(count);
            length -= count;
        }
        Ok(())
    }

    /// Makes sure that there are bytes at hand; false at the end of the body.
    async fn refill(&mut self) -> Result<bool> {
        if self.current.is_empty() {
            // This also lets go of the old frame, so that the transport can reuse its memory.
            self.current = mem::take(&mut self.spare);
        }
        while self.current.is_empty() {
            match self.body.frame().await {
                None => return Ok(false),
                Some(Ok(frame)) => self.current = frame.into_data().unwrap_or_default(),
                Some(Err(_)) => return Err(error!(Cancelled, "the caller went away")),
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;

    fn in_frames_of(size: usize, wire: &[u8]) -> Messages<impl Body<Data = Bytes> + Unpin + use<>> {
        let frames: Vec<Result<_, Infallible>> =
            wire.chunks(size).map(|piece| Ok(Frame::data(Bytes::copy_from_slice(piece)))).collect();
        Messages::new(StreamBody::new(tokio_stream::iter(frames)), 100)
    }

    #[tokio::test]
    async fn messages_are_the_same_however_the_frames_fall() {
        let sent = [&b"a longer first message"[..], b"", b"x", b"and the last"];
        let wire: Vec<u8> = sent
            .iter()
            .flat_map(|each| [&[0, 0, 0, 0, each.len() as u8], *each].concat())
            .collect();
        for size in 1..=wire.len() {
            let mut messages = in_frames_of(size, &wire);
            for expected in sent {
                assert_eq!(messages.next_length().await, Ok(Some(expected.len())));
                for ahead in [3, 9].map(|count| expected.len().min(count)) {
                    assert_eq!(messages.peek(ahead).await, Ok(&expected[..ahead]));
                }
                assert_eq!(messages.read(expected.len(), &Pool::new(0)).await.unwrap(), expected);
            }
            assert_eq!(messages.next_length().await, Ok(None));
        }
    }

    #[tokio::test]
    async fn a_small_message_does_not_keep_its_frame_alive() {
        let frame = Bytes::from(vec![7; 1 << 20]);
        let mut messages = Messages::new(http_body_util::Full::new(frame.clone()), 100);
        let message = messages.read(10, &Pool::new(0)).await.unwrap();
        drop(messages);
        assert!(frame.is_unique() && message == [7; 10][..]);
    }

    #[tokio::test]
    async fn a_body_that_ends_within_a_prefix_is_refused() {
        assert_eq!(in_frames_of(2, &[0, 0, 0]).next_length().await, Err(cut_short()));
    }
}
