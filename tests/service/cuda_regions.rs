//! Inputs and outputs in a caller's device memory, on the stand-in driver. None of this is a GPU result.
#![cfg(target_os = "linux")]

use std::fs;

use tonic::{Code, Status};
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    calls::*,
    catalog::{Folder, gather, npy},
    conformance,
    cuda::Watched,
    proto::{tensor::Payload, *},
    raw::assert_refusal,
    server::{Client, Server, eventually},
    shared::{Object, range, shared},
};

const SHARING: &str = "--allow-shared-memory";
const CANARY: u8 = 0xee;

/// To the stand-in, a file is an allocation on whichever GPU its handle says.
fn registration(memory: &Object, name: &str, gpu: u32, size: usize) -> RegisterRegionRequest {
    let mut handle = format!("{gpu} {}", memory.path().display()).into_bytes();
    handle.resize(64, 0);
    RegisterRegionRequest {
        name: name.into(),
        cuda_handle: handle.into(),
        cuda_device: gpu,
        size: size as u64,
        ..Default::default()
    }
}

async fn register(client: &Client, request: RegisterRegionRequest) -> Result<(), Status> {
    client.clone().register_region(request).await.map(drop)
}

async fn unregister(client: &Client, name: &str) {
    client.clone().unregister_region(UnregisterRegionRequest { name: name.into() }).await.unwrap();
}

/// A request whose output goes to the start of a region, and that output.
fn into_region(name: &str) -> (RunRequest, Vec<u8>) {
    let (request, expected) = columns(5, &[16, 32]);
    (RunRequest { output_regions: vec![range(name, 0, 240)], ..request }, data(&expected[0]).into())
}

/// Each tensor is at an aligned address in one round, and at an odd one in the other. The last input ends its allocation.
#[tokio::test]
async fn every_conformance_case_passes_on_the_device_and_writes_nothing_else() {
    let watched = Watched::start(None, &[SHARING]);
    let mut client = watched.server.client().await;
    for (number, case) in conformance::cases().into_iter().enumerate() {
        for skew in [0, 1 + number % 15] {
            let (mut request, mut image) = (case.request.clone(), vec![CANARY; 16]);
            let place = |image: &mut Vec<u8>, bytes: &[u8]| {
                let offset = (image.len() + 1).next_multiple_of(16) + skew;
                image.resize(offset, CANARY);
                image.extend_from_slice(bytes);
                range("r", offset, bytes.len())
            };
            let outputs = case.expected.iter().flat_map(|response| &response.outputs);
            let outputs = Vec::from_iter(outputs.map(data));
            request.output_regions =
                outputs.iter().map(|bytes| place(&mut image, &vec![CANARY; bytes.len()])).collect();
            let mut is_on_gpu = !outputs.is_empty();
            for input in &mut request.inputs {
                if let Some(Payload::Data(bytes)) = &input.payload {
                    (input.payload, is_on_gpu) =
                        (Some(Payload::Shared(place(&mut image, bytes))), true);
                }
            }
            let memory = Object::new(image.len());
            memory.write(0, &image);
            register(&client, registration(&memory, "r", 0, image.len())).await.unwrap();
            let outcome = client.run(request.clone()).await;
            if case.expected.is_some() {
                let response = outcome.unwrap_or_else(|status| panic!("{}: {status}", case.name));
                assert_eq!(response.get_ref().stats.unwrap().device() == Device::Cuda, is_on_gpu);
            } else {
                assert_eq!(outcome.unwrap_err().code(), Code::InvalidArgument, "{}", case.name);
            }
            for (bytes, place) in outputs.iter().zip(&request.output_regions) {
                image[place.offset as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            assert!(memory.read(0, image.len()) == image, "{} at a skew of {skew}", case.name);
            unregister(&client, "r").await;
        }
    }
    assert_eq!(watched.calls("cuIpcOpenMemHandle_v2"), watched.calls("cuIpcCloseMemHandle"));
    assert_eq!([watched.calls("cuMemcpyDtoHAsync_v2"), watched.calls("spin")], [0, 0]);
    watched.server.all_memory_returns().await;
}

#[tokio::test]
async fn with_its_table_on_the_gpu_only_a_lookups_ids_cross_the_bus() {
    let (folder, rows) = (Folder::new(), data(&random(&[100_000, 128])));
    folder.put("item.npy", npy("|u1", &[100_000, 128], &rows));
    let flags = [&folder.flags()[..], &["--gpu-tables", "item", SHARING]].concat();
    let watched = Watched::start_with(&[("STAND_IN_DEVICES", "2")], &flags);
    watched.server.ready().await;
    let (mut client, memory) = (watched.server.client().await, Object::new(1024));
    let request = RegisterRegionRequest { offset: 512, ..registration(&memory, "r", 1, 512) };
    register(&client, request).await.unwrap();
    let copies = || {
        ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemcpyDtoH_v2"]
            .map(|name| watched.calls(name))
    };
    let [uploads, ..] = copies();
    let mut request = gather("item", &[99_999, 0], Missing::Unspecified);
    request.output_regions = vec![range("r", 256, 256)];
    client.run(request.clone()).await.unwrap();
    assert_eq!(memory.read(768, 256), [&rows[99_999 * 128..], &rows[..128]].concat());
    assert_eq!(copies(), [uploads + 1, 0, 0, 0]);

    request.inputs[1] = shared(request.inputs[1].clone(), range("r", 0, 16));
    memory.write(512, &data(&int64s(&[1, 2])));
    client.run(request.clone()).await.unwrap();
    assert_eq!(memory.read(768, 256), rows[128..384]);
    memory.write(512, &data(&int64s(&[1, 1 << 40])));
    let status = client.run(request).await.unwrap_err();
    assert_refusal(&status, Code::InvalidArgument, "INDEX_OUT_OF_RANGE", "at position 1");
    assert_eq!(copies(), [uploads + 2, 0, 0, 2]);
}

#[tokio::test]
async fn a_request_runs_on_the_gpu_that_has_its_region_and_opens_no_other() {
    let watched = Watched::start_with(&[("STAND_IN_DEVICES", "3")], &[SHARING]);
    let (mut client, memory) = (watched.server.client().await, [(); 2].map(|()| Object::new(240)));
    register(&client, registration(&memory[0], "two", 2, 240)).await.unwrap();
    let (request, expected) = into_region("two");
    for _ in 0..4 {
        client.run(request.clone()).await.unwrap();
    }
    assert_eq!(memory[0].read(0, 240), expected);
    assert_eq!(watched.server.metric(r#"batch_jobs_count{device="cuda:2"}"#), 4.0);
    assert_eq!(watched.calls("cuDevicePrimaryCtxRetain"), 1);

    register(&client, registration(&memory[1], "zero", 0, 240)).await.unwrap();
    let mut on_both = request.clone();
    on_both.inputs[0] = shared(on_both.inputs[0].clone(), range("zero", 0, 80));
    let on_cpu = RunRequest { device: Device::Cpu.into(), ..request };
    for (request, words) in [(on_both, "both cuda:0 and cuda:2"), (on_cpu, "asks for the CPU")] {
        let status = client.run(request).await.unwrap_err();
        assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", words);
    }
}

#[tokio::test]
async fn bad_handles_and_ranges_are_refused_and_cost_the_gpu_nothing() {
    let watched = Watched::start_with(&[("STAND_IN_DEVICES", "2")], &[SHARING]);
    let (mut client, memory) = (watched.server.client().await, Object::new(240));
    let good = || registration(&memory, "r", 0, 240);
    for (request, words) in [
        (RegisterRegionRequest { size: 241, ..good() }, "outside its allocation, which has 240"),
        (RegisterRegionRequest { offset: u64::MAX, ..good() }, "outside its allocation"),
        (RegisterRegionRequest { size: 0, ..good() }, "its size must be"),
        (RegisterRegionRequest { cuda_device: 1, ..good() }, "is on cuda:0, and not on cuda:1"),
        (RegisterRegionRequest { cuda_device: 2, ..good() }, "there is no cuda:2"),
        (RegisterRegionRequest { cuda_handle: vec![7; 63].into(), ..good() }, "but 63 came"),
        (
            RegisterRegionRequest { cuda_handle: vec![7; 64].into(), ..good() },
            "cannot open its handle",
        ),
        (RegisterRegionRequest { key: "/both".into(), ..good() }, "not both"),
    ] {
        let status = register(&client, request).await.unwrap_err();
        assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", words);
    }
    assert_eq!(watched.calls("cuIpcCloseMemHandle"), 3);
    for name in ["r", "r", "again"] {
        register(&client, RegisterRegionRequest { name: name.into(), ..good() }).await.unwrap();
    }
    let (request, expected) = into_region("r");
    let mut overlapping = request.clone();
    overlapping.inputs[0] = shared(overlapping.inputs[0].clone(), range("again", 160, 80));
    let with = |place| RunRequest { output_regions: vec![place], ..request.clone() };
    for (request, words) in [
        (with(range("r", 0, 239)), "it has 240 bytes, but its range"),
        (with(range("r", 1, 240)), "are outside region"),
        (overlapping, "overlaps"),
    ] {
        let status = client.run(request).await.unwrap_err();
        assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", words);
    }
    assert_eq!(memory.read(0, 240), [0; 240]);
    client.run(request).await.unwrap();
    assert_eq!(memory.read(0, 240), expected);
    assert_eq!(watched.server.health().await, ServingStatus::Serving);
}

#[tokio::test]
async fn a_region_that_is_unregistered_during_a_call_stays_open_until_its_kernel_has_ended() {
    let watched = Watched::start(None, &[SHARING]);
    let (client, memory) = (watched.server.client().await, Object::new(240));
    register(&client, registration(&memory, "r", 0, 240)).await.unwrap();
    fs::write(watched.gate(), "").unwrap();
    let ((request, expected), mut caller) = (into_region("r"), client.clone());
    let call = tokio::spawn(async move { caller.run(request).await });
    eventually("it was launched", async || watched.calls("cuLaunchKernel") == 1).await;
    // A repeated registration's own handle is closed at once.
    register(&client, registration(&memory, "r", 0, 240)).await.unwrap();
    eventually("one was closed", async || watched.calls("cuIpcCloseMemHandle") == 1).await;
    let caller = client.clone();
    let unregistering = tokio::spawn(async move { unregister(&caller, "r").await });
    let outside = RunRequest { output_regions: vec![range("r", 1, 240)], ..into_region("r").0 };
    eventually("it is forgotten", async || {
        client.clone().run(outside.clone()).await.unwrap_err().code() == Code::NotFound
    })
    .await;
    assert!(!call.is_finished() && !unregistering.is_finished());
    assert_eq!(watched.calls("cuIpcCloseMemHandle"), 1);
    fs::remove_file(watched.gate()).unwrap();
    unregistering.await.unwrap();
    assert_eq!(watched.calls("cuIpcCloseMemHandle"), 2);
    assert_eq!(memory.read(0, 240), expected);
    call.await.unwrap().unwrap();
}

#[tokio::test]
async fn what_was_free_when_a_gpu_was_opened_limits_no_later_job() {
    let watched = Watched::start_with(&[("STAND_IN_CROWDED", "1")], &[SHARING]);
    let (mut client, memory) = (watched.server.client().await, Object::new(240));
    register(&client, registration(&memory, "r", 0, 240)).await.unwrap();
    let (request, expected) = into_region("r");
    client.run(request).await.unwrap();
    assert_eq!(memory.read(0, 240), expected);
}

#[tokio::test]
async fn jobs_of_one_batch_may_name_one_range_on_the_host_or_on_the_device() {
    let watched = Watched::start(None, &[SHARING]);
    let (client, memory) = (watched.server.client().await, [(); 2].map(|()| Object::new(240)));
    memory[0].register(&client, "host", 0, 240).await.unwrap();
    register(&client, registration(&memory[1], "device", 0, 240)).await.unwrap();
    let mut call = Call::open(&client).await;
    watched.occupy_workers(&call).await;
    let (request, expected) = into_region("");
    for (id, name) in (0..).zip(["host", "device", "host", "device"]) {
        let (output_regions, device) = (vec![range(name, 0, 240)], Device::Cuda.into());
        call.run(id, RunRequest { output_regions, device, ..request.clone() });
    }
    watched.release_workers(&mut call).await;
    let mut outcomes = call.finish().await;
    (0..4).for_each(|id| {
        assert_eq!(outcomes.remove(&id).unwrap().unwrap().stats.unwrap().batch_jobs, 4)
    });
    assert!(memory.iter().all(|each| each.read(0, 240) == expected));
}

#[tokio::test]
async fn a_region_on_a_gpu_needs_the_flag_and_a_gpu() {
    let (without_flag, memory) = (Watched::start(None, &[]), Object::new(8));
    for (server, words) in [
        (&without_flag.server, SHARING),
        (&Server::start(&[SHARING, "--device", "cpu"]), "--device cpu"),
    ] {
        let status = register(&server.client().await, registration(&memory, "r", 0, 8)).await;
        assert_refusal(&status.unwrap_err(), Code::FailedPrecondition, "UNSUPPORTED", words);
    }
}
