//! What both servers do: a float32 concat, with no budget and no metrics.

use std::{env, error::Error, fs};

use tokio_stream::StreamExt;
use tonic::{
    Request, Response, Status, Streaming,
    codegen::BoxStream,
    transport::{Identity, Server, ServerTlsConfig},
};

use crate::v1::{
    self, Dtype, RunRequest, RunResponse, StreamRequest, StreamResponse, Tensor, op, run_request,
    stream_request, stream_response,
    tensor::Payload,
    tensor_service_server::{TensorService, TensorServiceServer},
};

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
    // The field is a `Vec` in one server and `Bytes` in the other. Neither conversion copies.
    #[allow(clippy::useless_conversion)]
    let output = Tensor {
        dtype: Dtype::Float32.into(),
        shape: vec![rows, columns],
        payload: Some(Payload::Data(joined.into())),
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

/// Serves on loopback at the port in the arguments, with TLS if a certificate and a key follow it.
pub async fn serve(mut server: Server) -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let port: u16 = match &arguments[..] {
        [port] => port.parse()?,
        [port, cert, key] => {
            let identity = Identity::from_pem(fs::read(cert)?, fs::read(key)?);
            server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
            port.parse()?
        }
        _ => return Err("the arguments are PORT [CERT KEY]".into()),
    };
    let service = TensorServiceServer::new(Service).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(server.add_service(service).serve(([127, 0, 0, 1], port).into()).await?)
}
