//! Lets many callers share one stream, each awaiting the reply to its own id.

use std::{cell::RefCell, rc::Rc};

use anyhow::{Context, Result, anyhow};
use foldhash::HashMap;
use tokio::sync::{mpsc, oneshot};

use super::scenario::Reply;
use crate::{
    client::{Client, refusal},
    server::proto::{
        RunRequest, StreamRequest, StreamResponse, stream_request, stream_response::Body,
    },
};

pub struct Shared {
    /// Bounded by the requests in flight.
    requests: mpsc::UnboundedSender<StreamRequest>,
    /// `None` once the stream has ended.
    waiting: RefCell<Option<HashMap<u64, oneshot::Sender<Result<Reply>>>>>,
}

impl Shared {
    pub fn open(client: Client) -> Rc<Self> {
        let (requests, unsent) = mpsc::unbounded_channel();
        let shared = Rc::new(Self { requests, waiting: RefCell::new(Some(HashMap::default())) });
        let reader = Rc::clone(&shared);
        tokio::task::spawn_local(async move {
            let cause = reader.read(client, unsent).await.err();
            let cause = cause.unwrap_or_else(|| anyhow!("the server ended the stream"));
            for (_, caller) in reader.waiting.take().unwrap_or_default() {
                let _ = caller.send(Err(anyhow!("{cause:#}")));
            }
        });
        shared
    }

    pub async fn call(&self, id: u64, request: RunRequest) -> Result<Reply> {
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().as_mut().context("the stream has ended")?.insert(id, sender);
        // If the stream has failed, the reader says why.
        let _ = self
            .requests
            .send(StreamRequest { id, body: Some(stream_request::Body::Run(request)) });
        receiver.await?
    }

    async fn read(
        &self,
        mut client: Client,
        mut unsent: mpsc::UnboundedReceiver<StreamRequest>,
    ) -> Result<()> {
        let requests = futures_util::stream::poll_fn(move |cx| unsent.poll_recv(cx));
        let mut replies = client.stream(requests).await.map_err(refusal)?.into_inner();
        let mut partial = HashMap::<u64, (Reply, Vec<u8>)>::default();
        while let Some(StreamResponse { id, body, last }) =
            replies.message().await.map_err(refusal)?
        {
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
            let caller = self.waiting.borrow_mut().as_mut().and_then(|waiting| waiting.remove(&id));
            let _ = caller.context("a reply came under an id that is not in flight")?.send(outcome);
        }
        Ok(())
    }
}
