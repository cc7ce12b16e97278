//! Joins two matrices by `Run` and by `Stream`: `cargo run -- 127.0.0.1:50051`.

#[allow(dead_code, clippy::all)]
mod proto {
    tonic::include_proto!("tensorsplice.v1");
}

use proto::{tensor::Payload, tensor_service_client::TensorServiceClient, *};

fn matrix(rows: i64, values: &[f32]) -> Tensor {
    Tensor {
        dtype: Dtype::Float32.into(),
        shape: vec![rows, values.len() as i64 / rows],
        payload: Some(Payload::Data(values.iter().flat_map(|value| value.to_le_bytes()).collect())),
        ..Default::default()
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:50051".to_owned());
    let mut client = TensorServiceClient::connect(format!("http://{address}")).await?;
    let concat = op::Kind::Concat(Concat { axis: 1, ..Default::default() });
    let request = RunRequest {
        inputs: vec![matrix(2, &[1.0, 2.0]), matrix(2, &[3.0, 4.0, 5.0, 6.0])],
        work: Some(run_request::Work::Op(Op { kind: Some(concat) })),
        ..Default::default()
    };
    let expected = [matrix(2, &[1.0, 3.0, 4.0, 2.0, 5.0, 6.0])];

    let reply = client.run(request.clone()).await?.into_inner();
    assert_eq!(reply.outputs, expected);
    println!("Run gave shape {:?}", reply.outputs[0].shape);

    let body = Some(stream_request::Body::Run(request));
    let requests = (1..=3).map(move |id| StreamRequest { id, body: body.clone() });
    let mut replies = client.stream(tokio_stream::iter(requests)).await?.into_inner();
    for _ in 1..=3 {
        let reply = replies.message().await?.ok_or("the stream ended early")?;
        let Some(stream_response::Body::Result(result)) = reply.body else {
            return Err(format!("request {} gave {:?}", reply.id, reply.body).into());
        };
        assert_eq!(result.outputs, expected);
        println!("Stream gave shape {:?} for request {}", result.outputs[0].shape, reply.id);
    }
    Ok(())
}
