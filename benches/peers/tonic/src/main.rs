//! The baseline: a float32 concat behind tonic, with every default but the size limit.

use std::{env, error::Error};

use tokio_stream::StreamExt;
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream, transport::Server};
use v1::{
    Dtype, RunRequest, RunResponse, StreamRequest, StreamResponse, Tensor, op, run_request,
    stream_request, stream_response,
    tensor::Payload,
    tensor_service_server::{TensorService, TensorServiceServer},
};

#[allow(dead_code, clippy::all)]
mod v1 {
    tonic::include_proto!("tensorsplice.v1");
}

const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Joins float32 matrices on axis 1, a row at a time.
fn concat(request: RunRequest) -> Result<RunResponse, Status> {
    let refusal = || Status::invalid_argument("only float32 matrices are joined, on axis 1");
    let Some(run_request::Work::Op(v1::Op { kind: Some(op::Kind::Concat(concat)) })) = request.work
    else {
        return Err(refusal());
    };
    let rows = *request.inputs.first().and_then(|first| first.shape.first()).ok_or_else(refusal)?;
    let (mut pieces, mut columns) = (Vec::new(), 0);
    for input in &request.inputs {
        match (concat.axis, input.dtype(), &input.shape[..], &input.payload) {
            (1, Dtype::Float32, &[height, width], Some(Payload::Data(data)))
                if height == rows && data.len() as i64 == rows * width * 4 =>
            {
                pieces.push((data, width as usize * 4));
                columns += width;
            }
            _ => return Err(refusal()),
        }
    }
    let mut joined = Vec::with_capacity((rows * columns * 4) as usize);
    for row in 0..rows as usize {
        for (data, row_bytes) in &pieces {
            joined.extend_from_slice(&data[row * row_bytes..][..*row_bytes]);
        }
    }
    let output = Tensor {
        dtype: Dtype::Float32.into(),
        shape: vec![rows, columns],
        payload: Some(Payload::Data(joined)),
        ..Tensor::default()
    };
    Ok(RunResponse { outputs: vec![output], stats: None })
}

fn answer(message: StreamRequest) -> Result<StreamResponse, Status> {
    let Some(stream_request::Body::Run(request)) = message.body else {
        return Err(Status::unimplemented("inputs must come inline"));
    };
    let body = Some(stream_response::Body::Result(concat(request)?));
    Ok(StreamResponse { id: message.id, body, last: true })
}

struct Service;

#[tonic::async_trait]
impl TensorService for Service {
    async fn run(&self, request: Request<RunRequest>) -> Result<Response<RunResponse>, Status> {
        concat(request.into_inner()).map(Response::new)
    }

    async fn stream(
        &self,
        request: Request<Streaming<StreamRequest>>,
    ) -> Result<Response<BoxStream<StreamResponse>>, Status> {
        Ok(Response::new(Box::pin(request.into_inner().map(|message| answer(message?)))))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let port: u16 = env::args().nth(1).ok_or("usage: stock-tonic PORT")?.parse()?;
    let service = TensorServiceServer::new(Service).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(Server::builder().add_service(service).serve(([127, 0, 0, 1], port).into()).await?)
}
