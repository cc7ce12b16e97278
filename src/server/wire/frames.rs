//! Reads gRPC messages from a request body, stopping at each length prefix so that the caller can
//! reserve memory before any is allocated.

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};

use crate::{
    backend::cpu::copy_past_cache,
    error::{Error, Result, ensure, error},
    memory::Pool,
    metrics::{self, Side},
    server::transport::{Source, StallTimer},
};

pub const PREFIX_BYTES: usize = 5;
/// A slice of a frame keeps the transport's whole buffer alive, which may be half a megabyte that the
/// budget knows nothing of. So only a message of about that size may keep it.
const MIN_SHARED_BYTES: usize = 384 << 10;

/// A message this large has left the cache by the time that it is read, so it is written past it.
const MIN_UNCACHED_BYTES: usize = 8 << 20;

pub struct Messages<S> {
    source: S,
    current: Bytes,
    /// What is left of a frame that [`Messages::peek`] borrowed from.
    spare: Bytes,
    max_message_bytes: usize,
    stall_timer: StallTimer,
    /// What the caller owes in messages to come.
    owed_bytes: u64,
}

/// A message behind its prefix.
pub fn framed(message: &[u8]) -> Bytes {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat().into()
}

fn cut_short() -> Error {
    error!(BadRequest, "the request ended in the middle of a message")
}

impl<S: Source> Messages<S> {
    pub fn new(source: S, max_message_bytes: usize, stall_timeout: Duration) -> Self {
        let (current, spare, stall_timer) =
            (Bytes::new(), Bytes::new(), StallTimer::new(stall_timeout));
        Self { source, current, spare, max_message_bytes, stall_timer, owed_bytes: 0 }
    }

    /// Reads nothing until `event`, which holds the caller back. Fails if the caller goes, or if
    /// there is no room for what it has already sent.
    pub async fn pause_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        self.stall_timer.stop();
        tokio::select! {
            biased;
            value = event => Ok(value),
            error = poll_fn(|cx| self.source.poll_set_aside(cx)) => Err(error),
        }
    }

    pub fn has_bytes(&self) -> bool {
        !self.current.is_empty()
    }

    /// Waits until the next message starts or the body ends. It can be dropped with nothing lost.
    pub async fn arrival(&mut self) -> Result<()> {
        self.owed_bytes = 0;
        self.stall_timer.stop();
        self.refill(0).await.map(drop)
    }

    /// The next message's length, or `None` after the caller's half-close. A caller that owes no
    /// bytes may take as long as it likes to start one.
    pub async fn next_length(&mut self, owed_bytes: u64) -> Result<Option<usize>> {
        self.owed_bytes = owed_bytes;
        if owed_bytes == 0 {
            self.stall_timer.stop();
        }
        if !self.refill(0).await? {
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
                self.refill(count).await?;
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

    /// The next bytes in one piece.
    pub async fn read(&mut self, length: usize, pool: &Arc<Pool>) -> Result<Bytes> {
        if length > 0 && self.current.is_empty() {
            self.refill(length).await?;
        }
        if length <= self.current.len() {
            let bytes = self.current.split_to(length);
            return Ok(if length < MIN_SHARED_BYTES {
                Bytes::copy_from_slice(&bytes)
            } else {
                bytes
            });
        }
        let mut buffer = pool.take(length)?;
        self.read_into(&mut buffer).await?;
        Ok(Bytes::from_owner(buffer))
    }

    pub async fn read_into(&mut self, mut place: &mut [u8]) -> Result<()> {
        let large = place.len() >= MIN_UNCACHED_BYTES;
        self.consume(place.len(), |piece| {
            let head;
            (head, place) = mem::take(&mut place).split_at_mut(piece.len());
            if large { copy_past_cache(piece, head) } else { head.copy_from_slice(piece) }
        })
        .await
    }

    pub async fn skip(&mut self, length: usize) -> Result<()> {
        self.consume(length, |_| {}).await
    }

    async fn consume(&mut self, mut length: usize, mut each: impl FnMut(&[u8])) -> Result<()> {
        while length > 0 {
            if !self.refill(length).await? {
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
    async fn refill(&mut self, wanted: usize) -> Result<bool> {
        if self.current.is_empty() {
            // This also lets go of the old frame, so that the transport can reuse its memory.
            self.current = mem::take(&mut self.spare);
        }
        let owed_bytes = self.owed_bytes.max(wanted as u64);
        while self.current.is_empty() {
            let next = poll_fn(|cx| match self.source.poll_read(cx) {
                Poll::Pending if owed_bytes > 0 => {
                    let timeout = ready!(self.stall_timer.poll_stalled(cx, owed_bytes));
                    metrics::record_stall(Side::Sender);
                    let why = "the caller stopped sending for --stall-timeout";
                    Poll::Ready(Some(Err(error!(Stalled, "{why} ({timeout:?})"))))
                }
                polled => polled,
            });
            let Some(bytes) = next.await.transpose()? else { return Ok(false) };
            self.stall_timer.moved(bytes.len() as u64);
            self.current = bytes;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_frames_of(size: usize, wire: &[u8]) -> Messages<impl Source> {
        Messages::new(wire.chunks(size).map(Bytes::copy_from_slice), 100, Duration::ZERO)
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
                assert_eq!(messages.next_length(0).await, Ok(Some(expected.len())));
                for ahead in [3, 9].map(|count| expected.len().min(count)) {
                    assert_eq!(messages.peek(ahead).await, Ok(&expected[..ahead]));
                }
                assert_eq!(*messages.read(expected.len(), &Pool::new(0)).await.unwrap(), *expected);
            }
            assert_eq!(messages.next_length(0).await, Ok(None));
        }
    }

    #[tokio::test]
    async fn a_small_message_does_not_keep_its_frame_alive() {
        let frame = Bytes::from(vec![7; 1 << 20]);
        let mut messages = Messages::new(std::iter::once(frame.clone()), 0, Duration::ZERO);
        let message = messages.read(10, &Pool::new(0)).await.unwrap();
        drop(messages);
        assert!(frame.is_unique() && message == [7; 10][..]);
    }

    #[tokio::test]
    async fn a_body_that_ends_within_a_prefix_is_refused() {
        assert_eq!(in_frames_of(2, &[0, 0, 0]).next_length(0).await, Err(cut_short()));
    }
}
