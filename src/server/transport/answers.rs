//! A reply's body, made of answers that each come whole, in pieces.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http_body::{Body, Frame, SizeHint};
use smallvec::SmallVec;
use tonic::Status;

pub type Pieces = SmallVec<[Bytes; 2]>;

pub struct Answers<S> {
    pieces: <Pieces as IntoIterator>::IntoIter,
    unsent_bytes: u64,
    later: S,
}

impl<S> Answers<S> {
    pub fn new(first: Pieces, later: S) -> Self {
        Self { unsent_bytes: bytes(&first), pieces: first.into_iter(), later }
    }
}

fn bytes(pieces: &Pieces) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

impl<S: Stream<Item = Result<Pieces, Status>> + Unpin> Body for Answers<S> {
    type Data = Bytes;
    type Error = Status;

    /// The rest of the answer at hand, by which a slow reader is paced.
    fn size_hint(&self) -> SizeHint {
        let mut hint = SizeHint::new();
        hint.set_lower(self.unsent_bytes);
        hint
    }

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        loop {
            if let Some(piece) = self.pieces.next() {
                self.unsent_bytes -= piece.len() as u64;
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            let Some(next) = ready!(self.later.poll_next_unpin(cx)?) else {
                return Poll::Ready(None);
            };
            (self.unsent_bytes, self.pieces) = (bytes(&next), next.into_iter());
        }
    }
}
