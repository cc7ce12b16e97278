//! `Stream`, the writing half: turns outcomes into messages as the caller's window allows.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use foldhash::HashSet;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::{
    engine::{self, Recipient, Response},
    error::{Error, Result, error},
    limits::{MAX_CHUNK_BYTES, MAX_IDS_IN_FLIGHT},
    server::{record::Record, transport::trailers, wire::encode::Outbox},
};

/// An id, how it ended, and whether the reading half refused it. Boxed, since a channel has room for
/// 32 however few it holds.
type Outcome = Box<(u64, Result<Response>, bool)>;

/// The ids whose last message has not yet been written.
#[derive(Default)]
struct InFlight {
    ids: RefCell<HashSet<u64>>,
    one_ended: Notify,
    /// Those that the reading half has refused. They hold no reservation, so it bounds them apart.
    refused: Cell<usize>,
}

const MAX_UNSENT_REFUSALS: usize = 16;

/// The reading half's means of putting ids in flight. Their bound is what bounds the channel.
pub struct Tickets {
    in_flight: Rc<InFlight>,
    sender: mpsc::UnboundedSender<Outcome>,
}

/// The duty to end one id.
pub struct Ticket {
    id: u64,
    record: Record,
    sender: mpsc::UnboundedSender<Outcome>,
}

impl Tickets {
    pub fn issue(&self, id: u64, record: Record) -> Result<Ticket> {
        if !self.in_flight.ids.borrow_mut().insert(id) {
            let error =
                error!(BadRequest, "a second request came under id {id}, which is still in flight");
            return Err(record.fail(error));
        }
        Ok(Ticket { id, record, sender: self.sender.clone() })
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.ids.borrow().len()
    }

    /// Ends an id that never became a job.
    pub fn refuse(&self, Ticket { id, record, sender }: Ticket, error: Error) {
        self.in_flight.refused.update(|count| count + 1);
        // A stream that has gone wants nothing.
        let _ = sender.send(Box::new((id, Err(record.fail(error)), true)));
    }

    pub fn has_many_refusals(&self) -> bool {
        self.in_flight.refused.get() >= MAX_UNSENT_REFUSALS
    }

    pub async fn wait_for_refusals_to_go(&self) {
        while self.has_many_refusals() {
            self.in_flight.one_ended.notified().await;
        }
    }

    pub async fn wait_for_fewer_than(&self, most: usize) {
        while self.in_flight() >= most {
            self.in_flight.one_ended.notified().await;
        }
    }
}

impl Recipient for Ticket {
    fn is_waiting(&self) -> bool {
        !self.sender.is_closed()
    }

    fn deliver(self, outcome: Result<Response>) {
        self.record.finish(outcome.as_ref().err());
        // A stream that has gone wants nothing.
        let _ = self.sender.send(Box::new((self.id, outcome, false)));
    }
}

/// A result whose `chunked` outputs are still to be sent.
struct Download {
    id: u64,
    outputs: VecDeque<(usize, Bytes)>,
}

/// The reply's body. Dropping it stops the reading half and cancels the jobs.
pub struct Replies {
    in_flight: Rc<InFlight>,
    outcomes: mpsc::UnboundedReceiver<Outcome>,
    /// Outcomes that have left the channel, so that their bytes can be counted.
    unwritten: VecDeque<Outcome>,
    unwritten_bytes: u64,
    downloads: VecDeque<Download>,
    outbox: Outbox,
    /// `None` once the trailers have gone.
    reader: Option<AbortOnDropHandle<Result<()>>>,
}

impl Replies {
    pub fn start<F: Future<Output = Result<()>> + 'static>(
        reader: impl FnOnce(Tickets) -> F,
    ) -> Self {
        let in_flight = Rc::<InFlight>::default();
        let (sender, outcomes) = mpsc::unbounded_channel();
        let reader =
            tokio::task::spawn_local(reader(Tickets { in_flight: Rc::clone(&in_flight), sender }));
        Self {
            in_flight,
            outcomes,
            unwritten: VecDeque::new(),
            unwritten_bytes: 0,
            downloads: VecDeque::new(),
            outbox: Outbox::default(),
            reader: Some(AbortOnDropHandle::new(reader)),
        }
    }

    fn end(&self, id: u64) {
        let ids = &mut *self.in_flight.ids.borrow_mut();
        // The reading half waits for this only at the bound.
        if ids.len() >= MAX_IDS_IN_FLIGHT {
            self.in_flight.one_ended.notify_waiters();
        }
        ids.remove(&id);
    }

    /// Whether the channel has closed.
    fn take_outcomes(&mut self, cx: &mut Context<'_>) -> bool {
        while let Poll::Ready(outcome) = self.outcomes.poll_recv(cx) {
            let Some(outcome) = outcome else { return true };
            self.unwritten_bytes += held_bytes(&outcome);
            self.unwritten.push_back(outcome);
        }
        false
    }

    fn write_outcome(&mut self, outcome: Outcome) {
        self.unwritten_bytes -= held_bytes(&outcome);
        let (id, outcome, refused) = *outcome;
        if refused {
            self.in_flight.refused.update(|count| count - 1);
            self.in_flight.one_ended.notify_waiters();
        }
        match outcome {
            Err(error) => self.outbox.error(id, &error),
            Ok(response) => {
                let chunked = too_large_for_result(&response);
                self.outbox.result(id, &response, &chunked);
                if !chunked.is_empty() {
                    let outputs = chunked
                        .into_iter()
                        .map(|at| (at, response.outputs[at].data.clone()))
                        .collect();
                    return self.downloads.push_back(Download { id, outputs });
                }
            }
        }
        self.end(id);
    }

    /// Downloads take turns chunk by chunk, so a short one never waits for a long one.
    fn write_chunk(&mut self) {
        let Some(mut download) = self.downloads.pop_front() else { return };
        let Some((tensor, mut rest)) = download.outputs.pop_front() else { return };
        let data = rest.split_to(rest.len().min(MAX_CHUNK_BYTES));
        if !rest.is_empty() {
            download.outputs.push_front((tensor, rest));
        }
        let last = download.outputs.is_empty();
        self.outbox.chunk(download.id, tensor, data, last);
        if last { self.end(download.id) } else { self.downloads.push_back(download) }
    }
}

fn held_bytes(outcome: &Outcome) -> u64 {
    outcome.1.as_ref().map_or(0, |response| response.memory.len() as u64)
}

/// The positions of the outputs that are left when each in turn takes what room it can.
fn too_large_for_result(response: &Response) -> Vec<usize> {
    let mut room = MAX_CHUNK_BYTES;
    let mut fits = |bytes: usize| room.checked_sub(bytes).map(|left| room = left).is_some();
    (0..response.outputs.len()).filter(|&at| !fits(response.outputs[at].data.len())).collect()
}

impl Body for Replies {
    type Data = Bytes;
    type Error = Status;

    /// The results that are done but not sent, by which a slow reader is paced.
    fn size_hint(&self) -> SizeHint {
        let downloads = self.downloads.iter().flat_map(|download| &download.outputs);
        let chunk_bytes: u64 = downloads.map(|(_, rest)| rest.len() as u64).sum();
        let mut hint = SizeHint::new();
        hint.set_lower(self.unwritten_bytes + chunk_bytes + self.outbox.ready_bytes());
        hint
    }

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let all_answered = self.take_outcomes(cx);
        if !self.outbox.is_full() {
            let Self { outbox, unwritten, .. } = &mut *self;
            outbox.expect(unwritten.iter().map(|outcome| held_bytes(outcome) as usize));
            while !self.outbox.is_full()
                && let Some(outcome) = self.unwritten.pop_front()
            {
                self.write_outcome(outcome);
            }
            // One chunk a round, whatever else there is, so that neither kind starves the other.
            self.write_chunk();
        }
        if let Some(piece) = self.outbox.next_piece() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        if !all_answered {
            return Poll::Pending;
        }
        let Some(reader) = &mut self.reader else { return Poll::Ready(None) };
        let outcome = ready!(Pin::new(reader).poll(cx)).unwrap_or_else(|_| Err(engine::lost()));
        self.reader = None;
        Poll::Ready(Some(Ok(trailers(outcome.err().map(Status::from)))))
    }
}
