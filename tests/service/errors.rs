//! What a caller is told when a unary call fails.

use bytes::Bytes;
use prost::Message;
use tonic::{Code, Status};

use crate::{
    calls::*,
    proto::{op::Kind, run_request::Work, tensor::Payload, *},
    raw::assert_refusal,
    server::Server,
};

fn changed(change: impl FnOnce(&mut RunRequest)) -> RunRequest {
    let mut request = columns(2, &[3, 4]).0;
    change(&mut request);
    request
}

#[tokio::test]
async fn each_mistake_has_its_code_its_reason_and_a_message_that_names_it() {
    use Code::{FailedPrecondition, InvalidArgument as Invalid, NotFound, ResourceExhausted};
    let level = |offsets: &[i64], lengths: &[i64]| {
        vec![LodLevel { offsets: offsets.into(), lengths: lengths.into() }]
    };
    let gather = |missing| {
        request(
            Kind::GatherRows(GatherRows { missing, missing_row: 0 }),
            vec![random(&[3, 2]), int64s(&[0, -1])],
        )
    };
    let repeat =
        |count| request(Kind::RepeatRows(RepeatRows {}), vec![random(&[1, 4]), int64s(&[count])]);
    let nhwc = Tensor { layout: Layout::Nhwc.into(), ..random(&[1, 2, 2, 2]) };
    let cases = [
        (
            concat(1, vec![random(&[5, 3]), random(&[5, 1]), random(&[4, 7])]),
            (Invalid, "SHAPE_MISMATCH"),
            "concat: input 2 has shape [4, 7], but input 0 has [5, 3]; they must agree except on axis 1",
        ),
        (
            changed(|r| r.inputs[1].dtype = Dtype::Int8.into()),
            (Invalid, "DTYPE_MISMATCH"),
            "input 1 is int8, but input 0 is uint8",
        ),
        (changed(|r| r.inputs[1].dtype = 99), (Invalid, "BAD_TENSOR"), "input 1: dtype is 99"),
        (changed(|r| r.inputs[1].layout = 9), (Invalid, "BAD_REQUEST"), "input 1: layout is 9"),
        (
            changed(|r| r.inputs[1].payload = None),
            (Invalid, "BAD_TENSOR"),
            "needs 8 bytes, but 0 came",
        ),
        (
            changed(|r| r.inputs[1].payload = Some(Payload::Chunked(true))),
            (Invalid, "BAD_REQUEST"),
            "only Stream",
        ),
        (changed(|r| r.inputs[1].shape = vec![1; 100_000]), (Invalid, "BAD_REQUEST"), "limit of 9"),
        (
            changed(|r| r.inputs[0].lod = level(&[0, 2], &[2])),
            (Invalid, "BAD_LOD"),
            "input 0: LoD level 0: give offsets or lengths",
        ),
        (
            changed(|r| r.inputs[0].lod = level(&[], &[3, -1])),
            (Invalid, "BAD_LOD"),
            "length 1 is -1",
        ),
        (
            changed(|r| r.inputs[0].lod = level(&[], &[i64::MAX, i64::MAX, 4])),
            (Invalid, "BAD_LOD"),
            "2^63",
        ),
        (changed(|r| r.device = 7), (Invalid, "BAD_REQUEST"), "device is 7"),
        (changed(|r| r.work = None), (Invalid, "BAD_REQUEST"), "no op"),
        (gather(0), (Invalid, "INDEX_OUT_OF_RANGE"), "has -1 at position 1"),
        (gather(5), (Invalid, "BAD_REQUEST"), "missing is 5"),
        (
            request(Kind::Stack(Stack { axis: 0 }), vec![nhwc]),
            (Invalid, "BAD_REQUEST"),
            "one-input concat",
        ),
        (
            request(
                Kind::Split(Split { parts: 1 << 40, ..Default::default() }),
                vec![random(&[0])],
            ),
            (Invalid, "BAD_REQUEST"),
            "limit of 4096",
        ),
        (repeat(1 << 40), (ResourceExhausted, "TOO_LARGE"), "--memory-budget"),
        (repeat(1 << 20), (ResourceExhausted, "TOO_LARGE"), "Stream"),
        (columns(2, &[MIB]).0, (ResourceExhausted, "TOO_LARGE"), "--max-message-size"),
        (
            changed(|r| r.work = Some(Work::Recipe("\n".repeat(9000)))),
            (NotFound, "NOT_FOUND"),
            "no recipe \"\\n",
        ),
        (
            changed(|r| r.inputs[0].payload = Some(Payload::Table("t".into()))),
            (NotFound, "NOT_FOUND"),
            "no table \"t\"",
        ),
        (changed(|r| r.device = Device::Cuda.into()), (FailedPrecondition, "UNSUPPORTED"), "CUDA"),
        (
            changed(|r| r.inputs[0].payload = Some(Payload::Shared(Default::default()))),
            (FailedPrecondition, "UNSUPPORTED"),
            "shared memory",
        ),
    ];
    let server = Server::start(&["--max-message-size", "1MiB"]);
    let mut client = server.client().await;
    for (request, (code, reason), words) in cases {
        assert_refusal(&client.run(request).await.unwrap_err(), code, reason, words);
    }
    let status = client.register_region(RegisterRegionRequest::default()).await.unwrap_err();
    assert_refusal(&status, FailedPrecondition, "UNSUPPORTED", "shared memory");
    server.all_memory_returns().await;
}

/// Sends any bytes as a message.
#[derive(Clone, Debug, Default)]
struct Raw(Bytes);

impl Message for Raw {
    fn encode_raw(&self, buffer: &mut impl bytes::BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: prost::encoding::WireType,
        buffer: &mut impl bytes::Buf,
        context: prost::encoding::DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        prost::encoding::skip_field(kind, tag, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {}
}

async fn send_raw(
    channel: &tonic::transport::Channel,
    method: &str,
    message: Vec<u8>,
) -> Result<(), Status> {
    let mut grpc = tonic::client::Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
    grpc.ready().await.unwrap();
    let path = format!("/tensorsplice.v1.TensorService/{method}").parse().unwrap();
    grpc.unary(
        tonic::Request::new(Raw(message.into())),
        path,
        tonic_prost::ProstCodec::<Raw, Raw>::default(),
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn bad_protobuf_is_the_callers_fault_on_both_methods() {
    let server = Server::start(&[]);
    let channel = server.channel().await;
    for method in ["Run", "Stream"] {
        let status = send_raw(&channel, method, vec![0x12, 0x05, 0x01]).await.unwrap_err();
        assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", "not valid protobuf");
    }
    assert_eq!(send_raw(&channel, "Absent", vec![]).await.unwrap_err().code(), Code::Unimplemented);
}

#[tokio::test]
async fn damaged_requests_get_an_answer_and_never_an_internal_error() {
    let server = Server::start(&["--memory-budget", "8MiB"]);
    let (channel, mut rng) = (server.channel().await, fastrand::Rng::with_seed(3));
    for case in crate::conformance::cases() {
        for _ in 0..5 {
            let mut message = case.request.encode_to_vec();
            // The op comes last and the first input's shape first; damage to the data changes nothing.
            let near = rng.usize(..message.len().min(16));
            let at = if rng.bool() { near } else { message.len() - 1 - near };
            message[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..4) };
            let code = send_raw(&channel, "Run", message)
                .await
                .map_or_else(|status| status.code(), |()| Code::Ok);
            assert!(
                !matches!(
                    code,
                    Code::Internal | Code::Unknown | Code::Cancelled | Code::Unavailable
                ),
                "{}: {code}",
                case.name
            );
        }
    }
    server.all_memory_returns().await;
}

#[tokio::test]
async fn lengths_come_back_as_offsets() {
    let server = Server::start(&[]);
    let levels = |levels: &[&[i64]]| {
        levels
            .iter()
            .map(|&lengths| LodLevel { lengths: lengths.into(), offsets: vec![] })
            .collect()
    };
    let inputs = vec![
        Tensor { lod: levels(&[&[2, 1], &[1, 0, 2]]), ..random(&[3]) },
        Tensor { lod: levels(&[&[], &[]]), ..random(&[0]) },
    ];
    let lod = server
        .client()
        .await
        .run(concat(0, inputs))
        .await
        .unwrap()
        .into_inner()
        .outputs
        .remove(0)
        .lod;
    assert_eq!(
        lod,
        [&[0, 2, 3][..], &[0, 1, 1, 3]]
            .map(|offsets| LodLevel { offsets: offsets.into(), lengths: vec![] })
    );
}

#[tokio::test]
async fn a_burst_of_abandoned_calls_harms_no_other_on_the_connection() {
    let server = Server::start(&[]);
    let socket = tokio::net::TcpStream::connect(&server.address).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let mut open = || {
        let head = http::Request::post("http://localhost/tensorsplice.v1.TensorService/Stream");
        client
            .send_request(head.header("content-type", "application/grpc").body(()).unwrap(), false)
            .unwrap()
    };
    open().0.await.unwrap();
    // Stopped, the server finds all the calls and their resets waiting at once.
    server.signal("STOP");
    for _ in 0..100 {
        let (_reply, mut body) = open();
        tokio::task::yield_now().await;
        body.send_reset(h2::Reason::CANCEL);
    }
    let (reply, _body) = open();
    tokio::task::yield_now().await;
    server.signal("CONT");
    assert!(reply.await.unwrap().status().is_success());
}
