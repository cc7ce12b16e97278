//! Reads gRPC messages from a request body, stopping at each length prefix so that the caller can
//! reserve memory before any is allocated.

use std::{future::poll_fn, mem, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};

use super::{
    body::{Body, Inflating, cut_short},
    inflate::{Encoding, INFLATER_BYTES},
};
use crate::{
    backend::cpu::copy_past_cache,
    error::{Result, ensure, error},
    memory::Pool,
    server::transport::Source,
};

pub const PREFIX_BYTES: usize = 5;
/// A slice of a frame keeps the transport's whole buffer alive, which may be half a megabyte that the
/// budget knows nothing of. So only a message of about that size may keep it.
const MIN_SHARED_BYTES: usize = 384 << 10;

/// A message this large has left the cache by the time that it is read, so it is written past it.
const MIN_UNCACHED_BYTES: usize = 8 << 20;

pub struct Messages<S> {
    body: Body<S>,
    current: Bytes,
    /// What is left of a frame that [`Messages::peek`] borrowed from.
    spare: Bytes,
    max_message_bytes: usize,
    /// The call's, which each message may use or not.
    pub encoding: Option<Encoding>,
    /// While this is set, reads give one message's inflated bytes, and end where it does.
    inflating: Option<Box<Inflating>>,
}

/// What comes before a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// On the wire.
    pub length: usize,
    pub encoding: Option<Encoding>,
}

/// A message behind its prefix.
pub fn framed(message: &[u8]) -> Bytes {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat().into()
}

impl<S: Source> Messages<S> {
    pub fn new(source: S, max_message_bytes: usize, stall_timeout: Duration) -> Self {
        let (body, current, spare) = (Body::new(source, stall_timeout), Bytes::new(), Bytes::new());
        Self { body, current, spare, max_message_bytes, encoding: None, inflating: None }
    }

    /// Reads nothing until `event`, which holds the caller back. Fails if the caller goes, or if
    /// there is no room for what it has already sent.
    pub async fn pause_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        self.body.stall_timer.stop();
        tokio::select! {
            biased;
            value = event => Ok(value),
            error = poll_fn(|cx| self.body.source.poll_set_aside(cx)) => Err(error),
        }
    }

    pub fn has_bytes(&self) -> bool {
        !self.current.is_empty()
    }

    /// Waits until the next message starts or the body ends. It can be dropped with nothing lost.
    pub async fn arrival(&mut self) -> Result<()> {
        self.body.owed_bytes = 0;
        self.body.stall_timer.stop();
        self.refill(0).await.map(drop)
    }

    /// The next message's prefix, or `None` after the caller's half-close. A caller that owes no
    /// bytes may take as long as it likes to start one.
    pub async fn next_prefix(&mut self, owed_bytes: u64) -> Result<Option<Prefix>> {
        self.body.owed_bytes = owed_bytes;
        if owed_bytes == 0 {
            self.body.stall_timer.stop();
        }
        if !self.refill(0).await? {
            return Ok(None);
        }
        self.peek(PREFIX_BYTES).await?;
        let (flags, length) = (self.current.get_u8(), self.current.get_u32() as usize);
        let encoding = match (flags, self.encoding) {
            (0, _) => None,
            (1, Some(encoding)) => Some(encoding),
            (1, None) => {
                return Err(error!(
                    BadRequest,
                    "the message is marked compressed, but the call names no encoding"
                ));
            }
            _ => return Err(error!(BadRequest, "a message's first byte must be 0 or 1")),
        };
        let limit = self.max_message_bytes;
        ensure!(
            length <= limit,
            TooLarge,
            "a message of {length} bytes is over --max-message-size ({limit}); send large inputs in chunks on Stream"
        );
        Ok(Some(Prefix { length, encoding }))
    }

    /// Starts to inflate the message whose prefix has just been read, if it is compressed and that
    /// has not been done. [`Messages::end_inflating`] must follow before the next message.
    pub fn start_inflating(&mut self, Prefix { length, encoding }: Prefix) {
        let Some(encoding) = encoding.filter(|_| self.inflating.is_none()) else { return };
        self.body.source.expect(length);
        // A prefix that was joined from two frames has left the rest as the spare.
        let input =
            mem::take(if self.current.is_empty() { &mut self.spare } else { &mut self.current });
        self.inflating =
            Some(Box::new(Inflating::new(encoding, length, input, self.max_message_bytes)));
    }

    /// The same for a message that has been refused, and so has no reservation to cover its inflater.
    pub fn start_inflating_refused(&mut self, prefix: Prefix) -> Result<()> {
        self.start_inflating(prefix);
        self.body.source.count_overhead(prefix.encoding.map_or(0, |_| INFLATER_BYTES))
    }

    pub fn expected_bytes(&self) -> usize {
        self.inflating.as_ref().map_or(0, |inflating| inflating.expected_bytes())
    }

    /// Inflates one more piece ahead of the reader. False at the end of the message.
    pub async fn inflate_more(&mut self) -> Result<bool> {
        let Some(inflating) = &mut self.inflating else { return Ok(false) };
        // Boxed, so that it does not swell the state of every call.
        let has_more = Box::pin(inflating.advance(&mut self.body)).await?;
        inflating.gather().map(|()| has_more)
    }

    pub fn inflated_bytes(&self) -> usize {
        self.inflating.as_ref().map_or(0, |inflating| inflating.inflated_bytes)
    }

    /// Goes back to the bytes on the wire. Returns how many of them are still the compressed message's.
    pub fn end_inflating(&mut self) -> Result<Option<usize>> {
        let Some(inflating) = self.inflating.take() else { return Ok(None) };
        (self.current, self.spare) = (inflating.input, Bytes::new());
        self.body.source.count_overhead(0).map(|()| Some(inflating.left_bytes))
    }

    /// Passes over a message that has been refused.
    pub async fn skip_message(&mut self, prefix: Prefix) -> Result<()> {
        let left_bytes = self.end_inflating()?.unwrap_or(prefix.length);
        self.skip(left_bytes).await
    }

    /// The next few bytes, without consuming them. There are fewer only at a compressed message's end.
    pub async fn peek(&mut self, mut count: usize) -> Result<&[u8]> {
        while let Some(inflating) = &self.inflating {
            let at_hand = self.current.len() + self.spare.len() + inflating.unread_bytes();
            if at_hand >= count || !self.inflate_more().await? {
                count = count.min(at_hand);
                break;
            }
        }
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
            self.body.source.expect(length);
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
        if length > self.current.len() {
            self.body.source.expect(length);
        }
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
        while self.current.is_empty() {
            let next = match &mut self.inflating {
                None => self.body.next(wanted).await?,
                Some(inflating) => match inflating.next_unread() {
                    None => Box::pin(inflating.advance(&mut self.body)).await?.then(Bytes::new),
                    unread => unread,
                },
            };
            let Some(bytes) = next else { return Ok(false) };
            self.current = bytes;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::wire::inflate::{PIECE_BYTES, compressed};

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
                let prefix = Prefix { length: expected.len(), encoding: None };
                assert_eq!(messages.next_prefix(0).await, Ok(Some(prefix)));
                for ahead in [3, 9].map(|count| expected.len().min(count)) {
                    assert_eq!(messages.peek(ahead).await, Ok(&expected[..ahead]));
                }
                assert_eq!(*messages.read(expected.len(), &Pool::new(0)).await.unwrap(), *expected);
            }
            assert_eq!(messages.next_prefix(0).await, Ok(None));
        }
    }

    /// The messages of a body, inflated.
    async fn inflate_all(
        encoding: Encoding,
        wire: &[u8],
        frame_bytes: usize,
    ) -> Result<Vec<Bytes>> {
        let frames = wire.chunks(frame_bytes).map(Bytes::copy_from_slice);
        let (mut messages, mut all) = (Messages::new(frames, 200_000, Duration::ZERO), Vec::new());
        messages.encoding = Some(encoding);
        while let Some(prefix) = messages.next_prefix(0).await? {
            messages.start_inflating(prefix);
            let start = messages.peek(prefix.length.min(9)).await?.to_vec();
            while messages.inflate_more().await? {}
            let length = prefix.encoding.map_or(prefix.length, |_| messages.inflated_bytes());
            all.push(messages.read(length, &Pool::new(0)).await?);
            assert!(all[all.len() - 1].starts_with(&start) && start.len() == length.min(9));
            assert_eq!(messages.end_inflating()?, prefix.encoding.map(|_| 0));
        }
        Ok(all)
    }

    #[tokio::test]
    async fn compressed_messages_are_the_same_however_the_frames_fall() {
        let mut rng = fastrand::Rng::with_seed(2);
        let sent = [0, 3, PIECE_BYTES, 40, 200_000, PIECE_BYTES + 1, 7]
            .map(|length| Bytes::from_iter((0..length).map(|_| rng.u8(..4))));
        for encoding in [Encoding::Gzip, Encoding::Deflate] {
            let on_wire = |message: &Bytes| match message.len() {
                40 => framed(message).to_vec(),
                _ => compressed(encoding, message),
            };
            let wire = sent.iter().flat_map(on_wire).collect::<Vec<u8>>();
            for size in [1, 2, 7, 4096, wire.len()] {
                assert!(inflate_all(encoding, &wire, size).await.unwrap() == sent);
            }
        }
    }

    #[tokio::test]
    async fn inflating_gives_other_calls_turns_whatever_it_gives() {
        let empty_members = compressed(Encoding::Gzip, b"")[5..].repeat(9000);
        for wire in [
            compressed(Encoding::Gzip, &[0; 199_000]).repeat(20),
            [&[1], &framed(&empty_members)[1..]].concat(),
        ] {
            let mut inflating = std::pin::pin!(inflate_all(Encoding::Gzip, &wire, wire.len()));
            let mut turns = 0;
            let counted = poll_fn(|cx| {
                turns += 1;
                inflating.as_mut().poll(cx)
            });
            counted.await.unwrap();
            assert!(turns >= 10, "{turns}");
        }
    }

    #[tokio::test]
    async fn a_compressed_message_that_is_damaged_or_too_long_is_refused() {
        let sound = compressed(Encoding::Gzip, &[7; 1000]);
        let with_body = |body: &[u8]| [&[1], &framed(body)[1..]].concat();
        let mut flipped = sound.clone();
        flipped[sound.len() - 6] ^= 1;
        for (wire, words) in [
            (flipped, "cannot be inflated"),
            (with_body(&sound[5..sound.len() - 1]), "cut short"),
            (with_body(&[&sound[5..], b"trailing"].concat()), "cannot be inflated"),
            (sound[..sound.len() - 1].to_vec(), "in the middle of a message"),
            (compressed(Encoding::Deflate, b"the other one"), "cannot be inflated"),
            (compressed(Encoding::Gzip, &[0; 200_001]), "--max-message-size"),
        ] {
            let refusal = inflate_all(Encoding::Gzip, &wire, 50).await.unwrap_err();
            assert!(refusal.message().contains(words), "{refusal}");
        }
        let twice = inflate_all(Encoding::Gzip, &with_body(&sound[5..].repeat(2)), 50).await;
        assert_eq!(twice.unwrap(), [&[7; 2000][..]]);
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
        assert_eq!(in_frames_of(2, &[0, 0, 0]).next_prefix(0).await, Err(cut_short()));
    }
}
