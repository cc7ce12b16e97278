//! Batches, and the metrics that show them.

use tokio::task::JoinSet;

use crate::{calls::*, server::Server};

#[tokio::test]
async fn a_lone_request_is_a_batch_of_one() {
    let server = Server::start(&[]);
    let mut client = server.client().await;
    for rows in [1, 1, 100, 20_000] {
        let (request, expected) = columns(rows, &[64, 64]);
        let response = client.run(request).await.unwrap().into_inner();
        assert!(response.outputs == expected);
        assert_eq!(response.stats.unwrap().batch_jobs, 1);
    }
}

#[tokio::test]
async fn a_backlog_on_a_stream_runs_in_batches() {
    let server = Server::start(&[]);
    pipeline(&server.client().await, vec![columns(1, &[256; 4]).0; 5000]).await;
    let (jobs, batches) = (
        server.metric("batch_jobs_sum{device=\"cpu\"}"),
        server.metric("batch_jobs_count{device=\"cpu\"}"),
    );
    assert!(jobs == 5000.0 && batches <= jobs / 4.0, "{jobs} jobs in {batches} batches");
}

#[tokio::test]
async fn concurrent_unary_calls_share_batches() {
    let server = Server::start(&[]);
    let (client, mut calls) = (server.client().await, JoinSet::new());
    for _ in 0..400 {
        let mut client = client.clone();
        calls.spawn(async move {
            client.run(columns(1, &[8, 8]).0).await.unwrap().into_inner().stats.unwrap().batch_jobs
        });
    }
    assert!(calls.join_all().await.into_iter().max() > Some(1));
}

#[tokio::test]
async fn the_metrics_count_each_request_once() {
    let server = Server::start(&["--memory-budget", "64MiB"]);
    let mut client = server.client().await;
    client.run(columns(10, &[3, 4]).0).await.unwrap();
    client.run(concat(5, vec![random(&[1])])).await.unwrap_err();
    client.run(crate::proto::RunRequest::default()).await.unwrap_err();
    let call = Call::open(&client).await;
    let mut request = columns(10, &[3]).0;
    let inputs = take_data(&mut request);
    call.run(1, request);
    call.upload(1, &inputs, 4);
    call.finish().await;
    let expected = [
        ("requests_total{op=\"concat\",code=\"OK\"}", 2),
        ("requests_total{op=\"concat\",code=\"INVALID_ARGUMENT\"}", 1),
        ("requests_total{op=\"unknown\",code=\"INVALID_ARGUMENT\"}", 1),
        ("request_duration_seconds_count{op=\"concat\"}", 3),
        ("queue_duration_seconds_bucket{device=\"cpu\",le=\"+Inf\"}", 2),
        ("queue_duration_seconds_bucket{device=\"cpu\",le=\"33.554432\"}", 2),
        ("batch_jobs_bucket{device=\"cpu\",le=\"1\"}", 2),
        ("batch_jobs_bucket{device=\"cpu\",le=\"256\"}", 2),
        ("kernel_duration_seconds_count{op=\"concat\",device=\"cpu\"}", 2),
        ("moved_bytes_total{op=\"concat\",device=\"cpu\"}", 100),
        ("primitive_cache_evictions_total{device=\"cpu\"}", 0),
        ("memory_budget_bytes", 64 << 20),
        (concat!("build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1),
    ];
    for (series, value) in expected {
        assert_eq!(server.metric(series), f64::from(value), "{series}");
    }
    let page = server.metrics();
    assert!(
        page.contains("le=\"0.000001\"")
            && !page.contains("summary")
            && !page.contains("CANCELLED"),
        "{page}"
    );
}
