//! The bytes of a request body as they come, under the stall timer, and inflated if they are compressed.

use std::{
    collections::VecDeque,
    future::poll_fn,
    task::{Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use memmap2::MmapMut;

use super::inflate::{Encoding, Inflater, PIECE_BYTES};
use crate::{
    error::{Error, Result, ensure, error},
    metrics::{self, Side},
    server::transport::{Source, StallTimer},
};

/// Inflating this much takes a millisecond or so, and then the thread's other calls get a turn.
const TURN_BYTES: usize = 4 * PIECE_BYTES;
/// Input can take time and give nothing, so it is taken in small steps, and a byte of it counts as this many.
const STEP_BYTES: usize = 4096;
const INPUT_WEIGHT: usize = 16;

pub struct Body<S> {
    pub source: S,
    pub stall_timer: StallTimer,
    /// What the caller owes in messages to come.
    pub owed_bytes: u64,
    /// Since inflating last gave way to other calls, in this message or earlier ones.
    work_bytes: usize,
}

pub fn cut_short() -> Error {
    error!(BadRequest, "the request ended in the middle of a message")
}

impl<S: Source> Body<S> {
    pub fn new(source: S, stall_timeout: Duration) -> Self {
        Self { source, stall_timer: StallTimer::new(stall_timeout), owed_bytes: 0, work_bytes: 0 }
    }

    /// The next frame, towards `wanted` more bytes. `None` at the end of the body.
    pub async fn next(&mut self, wanted: usize) -> Result<Option<Bytes>> {
        let owed_bytes = self.owed_bytes.max(wanted as u64);
        let next = poll_fn(|cx| match self.source.poll_read(cx) {
            Poll::Pending if owed_bytes > 0 => {
                let link = || self.source.link();
                let timeout = ready!(self.stall_timer.poll_stalled(cx, owed_bytes, link));
                metrics::record_stall(Side::Sender);
                let why = "the caller stopped sending for --stall-timeout";
                Poll::Ready(Some(Err(error!(Stalled, "{why} ({timeout:?})"))))
            }
            polled => polled,
        });
        let bytes = next.await.transpose()?;
        self.stall_timer.moved(bytes.as_ref().map_or(0, Bytes::len) as u64);
        Ok(bytes)
    }
}

fn map_small_pages(bytes: usize) -> Result<MmapMut> {
    let block = MmapMut::map_anon(bytes)
        .map_err(|cause| error!(Overloaded, "the system has no room for {bytes} bytes: {cause}"))?;
    // A huge page would take more than has been charged. A kernel without them refuses the advice.
    #[cfg(target_os = "linux")]
    let _ = block.advise(memmap2::Advice::NoHugePage);
    Ok(block)
}

/// A compressed message that is being read.
pub struct Inflating {
    /// What is left of the frame at hand, which may reach past this message.
    pub input: Bytes,
    /// The compressed bytes that have not been taken.
    pub left_bytes: usize,
    length: usize,
    /// Pieces that have been inflated but not read.
    ahead: VecDeque<Bytes>,
    /// Earlier ones, and how many bytes they have, once [`Inflating::gather`] has joined them.
    gathered: Option<(MmapMut, usize)>,
    pub inflated_bytes: usize,
    /// `None` once the message has ended.
    inflater: Option<Inflater>,
    max_message_bytes: usize,
}

impl Inflating {
    pub fn new(encoding: Encoding, length: usize, input: Bytes, max_message_bytes: usize) -> Self {
        Self {
            input,
            left_bytes: length,
            length,
            ahead: VecDeque::new(),
            gathered: None,
            inflated_bytes: 0,
            inflater: Some(Inflater::new(encoding)),
            max_message_bytes,
        }
    }

    /// The message's length, if the rest of it inflates as the start has.
    pub fn expected_bytes(&self) -> usize {
        let taken_bytes = (self.length - self.left_bytes).max(1);
        (self.inflated_bytes * self.length / taken_bytes).min(self.max_message_bytes)
    }

    pub fn unread_bytes(&self) -> usize {
        let gathered_bytes = self.gathered.as_ref().map_or(0, |&(_, filled)| filled);
        gathered_bytes + self.ahead.iter().map(Bytes::len).sum::<usize>()
    }

    pub fn next_unread(&mut self) -> Option<Bytes> {
        let gathered = self.gathered.take();
        let gathered = gathered.map(|(block, filled)| Bytes::from_owner(block).slice(..filled));
        gathered.or_else(|| self.ahead.pop_front())
    }

    /// Joins the pieces of a long message, which the allocator would keep long after they were freed.
    /// The mapping has room for the longest message, but takes memory only where it is written.
    pub fn gather(&mut self) -> Result<()> {
        if self.gathered.is_none() && self.ahead.len() < 2 {
            return Ok(());
        }
        let (block, filled) = match &mut self.gathered {
            Some(gathered) => gathered,
            none => none.insert((map_small_pages(self.max_message_bytes)?, 0)),
        };
        for piece in self.ahead.drain(..) {
            block[*filled..][..piece.len()].copy_from_slice(&piece);
            *filled += piece.len();
        }
        Ok(())
    }

    /// Adds a piece to those ahead. False at the end of the message.
    pub async fn advance(&mut self, body: &mut Body<impl Source>) -> Result<bool> {
        let Some(inflater) = &mut self.inflater else { return Ok(false) };
        let piece = loop {
            if body.work_bytes >= TURN_BYTES {
                body.work_bytes = 0;
                tokio::task::yield_now().await;
            }
            let offered = self.input.len().min(self.left_bytes).min(STEP_BYTES);
            let mut rest = &self.input[..offered];
            let piece = inflater.next_piece(&mut rest)?;
            let taken = offered - rest.len();
            self.input.advance(taken);
            self.left_bytes -= taken;
            body.work_bytes += INPUT_WEIGHT * taken;
            match piece {
                Some(piece) => break piece,
                None if self.left_bytes == 0 => {
                    let last = inflater.finish()?;
                    self.inflater = None;
                    break last;
                }
                None if !self.input.is_empty() => {}
                None => self.input = body.next(self.left_bytes).await?.ok_or_else(cut_short)?,
            }
        };
        self.inflated_bytes += piece.len();
        let limit = self.max_message_bytes;
        ensure!(
            self.inflated_bytes <= limit,
            TooLarge,
            "a message inflates to more than --max-message-size ({limit}); send large inputs in chunks on Stream"
        );
        body.work_bytes += piece.len();
        self.ahead.push_back(piece);
        Ok(true)
    }
}
