//! Lets many callers share one stream, each awaiting the reply to its own id.

use std::{cell::RefCell, mem, rc::Rc};

use anyhow::{Context, Result, anyhow};
use bytes::{BufMut, Bytes};
use foldhash::HashMap;
use h2::SendStream;
use prost::encoding::{encode_varint, encoded_len_varint};
use tokio::sync::{Notify, oneshot};

use super::Reply;
use crate::{
    client::{Connection, Replies, STREAM},
    server::proto::{StreamResponse, stream_response::Body},
};

/// Smaller requests are copied together into one frame, as gRPC's own libraries do.
const MAX_COPIED_BYTES: usize = 16 << 10;

pub struct Shared {
    state: RefCell<State>,
    written: Notify,
}

struct State {
    body: SendStream<Bytes>,
    unsent: Vec<u8>,
    /// `None` once the stream has ended.
    waiting: Option<HashMap<u64, oneshot::Sender<Result<Reply>>>>,
}

impl Shared {
    pub async fn open(connection: &Connection) -> Result<Rc<Self>> {
        let (body, replies) = connection.call(STREAM).await?;
        let state =
            RefCell::new(State { body, unsent: Vec::new(), waiting: Some(HashMap::default()) });
        let shared = Rc::new(Self { state, written: Notify::new() });
        let (reader, writer) = (Rc::clone(&shared), Rc::clone(&shared));
        tokio::task::spawn_local(async move {
            let cause = reader
                .read(replies)
                .await
                .err()
                .unwrap_or_else(|| anyhow!("the server ended the stream"));
            for (_, caller) in reader.state.borrow_mut().waiting.take().unwrap_or_default() {
                let _ = caller.send(Err(anyhow!("{cause:#}")));
            }
        });
        tokio::task::spawn_local(async move {
            loop {
                writer.written.notified().await;
                writer.state.borrow_mut().flush();
            }
        });
        Ok(shared)
    }

    /// Takes an encoded `RunRequest`.
    pub async fn call(&self, id: u64, request: Bytes) -> Result<Reply> {
        let (sender, receiver) = oneshot::channel();
        {
            let state = &mut *self.state.borrow_mut();
            state.waiting.as_mut().context("the stream has ended")?.insert(id, sender);
            let length = request.len() as u64;
            let unsent = &mut state.unsent;
            unsent.put_u8(0);
            unsent.put_u32(
                (2 + encoded_len_varint(id) + encoded_len_varint(length) + request.len()) as u32,
            );
            // The fields `id` and `run` of a StreamRequest.
            [0x08, id, 0x12, length].into_iter().for_each(|value| encode_varint(value, unsent));
            if request.len() <= MAX_COPIED_BYTES {
                unsent.extend_from_slice(&request);
                self.written.notify_one();
            } else {
                state.flush();
                state.send(request);
            }
        }
        receiver.await?
    }

    async fn read(&self, mut replies: Replies) -> Result<()> {
        let mut partial = HashMap::<u64, (Reply, Vec<u8>)>::default();
        while let Some(StreamResponse { id, body, last }) = replies.next().await? {
            let outcome = match body.context("a reply has no body")? {
                Body::Error(error) => Err(anyhow!("{} ({})", error.message, error.reason)),
                Body::Result(result) if last => Ok(Reply::from(result)),
                Body::Result(result) => {
                    partial.insert(id, (Reply::from(result), Vec::with_capacity(16 << 20)));
                    continue;
                }
                Body::Chunk(chunk) => {
                    let (_, data) =
                        partial.get_mut(&id).context("a chunk came before its result")?;
                    data.extend_from_slice(&chunk.data);
                    let Some((reply, data)) = last.then(|| partial.remove(&id)).flatten() else {
                        continue;
                    };
                    Ok(Reply { data: data.into(), ..reply })
                }
            };
            let caller =
                self.state.borrow_mut().waiting.as_mut().and_then(|waiting| waiting.remove(&id));
            let _ = caller.context("a reply came under an id that is not in flight")?.send(outcome);
        }
        Ok(())
    }
}

impl State {
    fn flush(&mut self) {
        let unsent = mem::take(&mut self.unsent);
        if !unsent.is_empty() {
            self.send(unsent.into());
        }
    }

    /// What h2 holds is bounded by the requests in flight. If the stream has failed, the reader says why.
    fn send(&mut self, bytes: Bytes) {
        let _ = self.body.send_data(bytes, false);
    }
}
