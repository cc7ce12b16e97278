//! Runs one request of any size on a stream, in chunks both ways.

use std::{future::poll_fn, mem};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use h2::SendStream;
use indicatif::ProgressBar;
use prost::Message;

use super::{Connection, Replies, STREAM, connection::Refusal, request_message};
use crate::{
    engine::Draft,
    server::{
        decode, frames,
        proto::{self, stream_request, stream_response, tensor::Payload as Sent},
    },
    tensor::{Payload, Spec, Tensor},
};

const CHUNK_BYTES: u64 = 1 << 20;
/// Smaller inputs travel in the request, where a recipe can tell their shapes from their sizes.
const INLINE_BYTES: usize = 64;

/// Returns each output with its name, which is empty for an op's. `bar` starts a bar for some bytes.
pub async fn run(
    connection: &Connection,
    draft: Draft,
    limits: proto::Limits,
    bar: impl Fn(&'static str, u64) -> ProgressBar,
) -> Result<Vec<(String, Tensor)>> {
    let chunk_bytes = (limits.max_message_bytes / 2).clamp(1, CHUNK_BYTES) as usize;
    let (mut request, mut uploads) = (request_message(draft)?, Vec::new());
    for (at, input) in (0..).zip(&mut request.inputs) {
        if let Some(Sent::Data(data)) = &mut input.payload
            && data.len() > INLINE_BYTES
        {
            uploads.push((at, mem::take(data)));
            input.payload = Some(Sent::Chunked(true));
        }
    }
    let (mut body, replies) = connection.call(STREAM).await?;
    let upload = async {
        let sending = bar("sending", uploads.iter().map(|(_, data)| data.len() as u64).sum());
        send(&mut body, stream_request::Body::Run(request)).await?;
        for (tensor, mut rest) in uploads {
            while !rest.is_empty() {
                let data = rest.split_to(chunk_bytes.min(rest.len()));
                sending.inc(data.len() as u64);
                send(&mut body, stream_request::Body::Chunk(proto::Chunk { tensor, data })).await?;
            }
        }
        anyhow::Ok(body.send_data(Bytes::new(), true)?)
    };
    // Why an upload failed is told in the reply, which may also come before the upload has ended.
    tokio::select! {
        outputs = receive(replies, &bar) => outputs,
        never = async { (upload.await.ok(), std::future::pending().await).1 } => never,
    }
}

async fn send(stream: &mut SendStream<Bytes>, body: stream_request::Body) -> Result<()> {
    let mut rest =
        frames::framed(&proto::StreamRequest { id: 1, body: Some(body) }.encode_to_vec());
    stream.reserve_capacity(rest.len());
    while !rest.is_empty() {
        let room = match stream.capacity() {
            0 => poll_fn(|cx| stream.poll_capacity(cx)).await.context("the call ended")??,
            room => room,
        };
        stream.send_data(rest.split_to(room.min(rest.len())), false)?;
    }
    Ok(())
}

async fn receive(
    mut replies: Replies,
    bar: &impl Fn(&'static str, u64) -> ProgressBar,
) -> Result<Vec<(String, Tensor)>> {
    let (mut outputs, mut receiving) =
        (Vec::<(String, Spec, Vec<u8>)>::new(), ProgressBar::hidden());
    loop {
        let proto::StreamResponse { body, last, .. } =
            replies.next().await?.context("the server ended the stream with no result")?;
        match body.context("the server sent an empty message")? {
            stream_response::Body::Error(proto::Error { code, message, .. }) => {
                bail!(Refusal { code: code.into(), message })
            }
            stream_response::Body::Result(result) => {
                outputs = result.outputs.into_iter().map(output).collect::<Result<_>>()?;
                let missing = outputs
                    .iter()
                    .map(|(_, spec, data)| spec.bytes().saturating_sub(data.len() as u64));
                receiving = bar("receiving", missing.sum());
            }
            stream_response::Body::Chunk(proto::Chunk { tensor, data }) => {
                let (_, _, bytes) =
                    outputs.get_mut(tensor as usize).context("a chunk came for no output")?;
                bytes.extend_from_slice(&data);
                receiving.inc(data.len() as u64);
            }
        }
        if last {
            let whole = |(name, spec, data): (String, Spec, Vec<u8>)| {
                ensure!(
                    spec.bytes() == data.len() as u64,
                    "an output came with the wrong number of bytes"
                );
                Ok((name, Tensor::new(spec, data.into())))
            };
            return outputs.into_iter().map(whole).collect();
        }
    }
}

fn output(tensor: proto::Tensor) -> Result<(String, Spec, Vec<u8>)> {
    let output = decode::input(tensor)?;
    let spec =
        Spec::new(output.dtype.context("an output has no dtype")?, output.shape, output.layout)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(spec.bytes() as usize).context("there is no memory for the result")?;
    if let Payload::Data(data) = output.payload {
        bytes.extend_from_slice(&data);
    }
    Ok((output.name, spec.with_lod(output.lod)?, bytes))
}
